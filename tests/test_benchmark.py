"""The benchmark scripts' imports, and the arithmetic of the comparison with other tools."""

import importlib
from pathlib import Path

import pytest

from benchmarks.formatting import CaseResults, format_tables
from benchmarks.fronts import Point, interpolate_at_accuracy
from binsum.boards.synthesis import Area

# torch_step needs PyTorch, and the scripts in peers/ need their own environment.
MODULES = sorted(
    {path.stem for path in (Path(__file__).parents[1] / "benchmarks").glob("*.py")} - {"torch_step"}
)


@pytest.mark.parametrize("name", MODULES)
def test_module_imports(name):
    assert importlib.import_module(f"benchmarks.{name}").__name__ == f"benchmarks.{name}"


def make_point(accuracy, luts):
    area = Area(luts=luts, carries=luts // 2, flip_flops=0, rams=0, depth=9, family="xc7", yosys="")
    return Point(accuracy, area, 1.0)


def interpolate_luts(front, accuracy):
    return interpolate_at_accuracy(front, [each.area.luts for each in front], accuracy)


def test_front_is_interpolated_logarithmically_and_not_extrapolated():
    front = [make_point(92, 400), make_point(90, 100)]
    assert interpolate_luts(front, 91) == pytest.approx(200)
    assert interpolate_luts(front, 80) == pytest.approx(100)
    assert interpolate_luts(front, 92.01) is None


def test_outlier_does_not_define_the_front():
    front = [make_point(90, 100), make_point(93, 200), make_point(91, 800)]
    assert interpolate_luts(front, 92) == pytest.approx(400)
    assert interpolate_luts(front, 92.5) is None


def test_accuracy_that_one_seed_does_not_reach_is_reported_as_miss():
    fronts = [
        [make_point(90, 100), make_point(92, 400)],
        [make_point(90, 100), make_point(94, 1600)],
    ]
    text = format_tables(
        [CaseResults("case", fronts, [make_point(91, 600), make_point(93, 900)], [])]
    )
    assert "| 91.00% | 600 | 200 (200-200) | 3.00 | 3.00 |" in text
    assert "| 93.00% | 900 | miss |" in text
    assert "over the 1 of HGQ2's 2 points" in text
