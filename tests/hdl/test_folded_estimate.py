"""The folded engine's estimate against Yosys's count."""

from itertools import pairwise

import numpy as np
import pytest

from binsum.boards.synthesis import synthesize_area
from binsum.hdl.layout import lay_out
from binsum.hdl.schedule import Schedule
from binsum.hdl.targets import TARGETS
from binsum.quant.design import DesignBuilder, Grid
from tests.images import make_sequential_design, make_square_window
from tests.strategies import make_linear_design


def make_perceptron(sizes, max_weight, kind):
    rng = np.random.default_rng(7)
    *hidden, last = (rng.integers(-max_weight, max_weight + 1, shape) for shape in pairwise(sizes))
    builder = DesignBuilder(make_linear_design(np.ones((sizes[0], 1), int), bits=5).inputs)
    for weights in hidden:
        total = builder.add_sum(builder.last_tensor, weights, rng.integers(-20, 20, len(weights.T)))
        builder.add_requantize(total, lows=0, highs=15, shifts=rng.integers(2, 5, len(weights.T)))
    builder.add_sum(builder.last_tensor, last)
    return builder.build(make_linear_design(last, kind=kind).output)


CONVOLUTION = [
    (make_square_window(6, 3, padding=1), 2),
    (make_square_window(6, 2, stride=2), "maximum"),
]
CASES = {
    "perceptron": (make_perceptron((24, 10, 4), 2, "class"), 90),
    "odd weights": (make_perceptron((12, 8, 3), 20, "scores"), 150),
    "linear": (make_perceptron((64, 32), 2, "scores"), 500),
    "convolution": (make_sequential_design(Grid(6, 6), CONVOLUTION, density=0.8), 400),
}
LIGHT = [
    ("perceptron", "xc7"),
    ("odd weights", "ecp5"),
    ("linear", "ice40"),
    ("convolution", "gowin"),
]


@pytest.mark.parametrize(
    ("name", "family"),
    [
        pytest.param(name, family, marks=() if (name, family) in LIGHT else pytest.mark.heavy)
        for name in CASES
        for family in TARGETS
    ],
)
def test_the_estimate_is_within_ten_percent_of_yosys(name, family):
    design, interval = CASES[name]
    engine = lay_out(design, Schedule(family=family, interval=interval, fold=True))
    area, estimate = synthesize_area(engine.verilog("net"), "net", family), engine.estimate()
    assert estimate.luts == pytest.approx(area.luts, rel=0.1)
    assert estimate.flip_flops == pytest.approx(area.flip_flops, rel=0.1)
    # Yosys counts a pair of xc7 blocks, a RAMB36, as one.
    assert area.rams <= estimate.rams <= area.rams * (2 if family == "xc7" else 1)
