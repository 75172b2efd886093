"""Build directories that a released binsum wrote keep working. Never regenerate them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import binsum
from binsum.boards.serial.protocol import compute_identity

FIXTURES = Path(__file__).parent / "format_1"
IDENTITIES = {
    "unrolled": "b858e7e27a0736d6",
    "folded": "717492da1506567c",
    "streamed": "7f2235e6a9b4dc3d",
    "exact": "1c74868f48eb1fdd",
}


@pytest.fixture(params=["unrolled", "folded", "streamed", "exact"])
def directory(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param, tmp_path / request.param)


@pytest.mark.parametrize("backend", ["reference", "rtl"])
def test_predict_gives_the_saved_outputs(directory, backend):
    outputs = binsum.predict(directory, FIXTURES / f"{directory.name}.inputs.csv", on=backend)
    expected = np.loadtxt(FIXTURES / f"{directory.name}.outputs.csv", delimiter=",")
    assert len(np.unique(expected)) > 1
    np.testing.assert_array_equal(outputs.astype(float), expected)


def test_verify_uses_the_saved_rows_and_report_keeps_the_saved_results(directory):
    saved = binsum.Build.open(directory).report
    assert saved.verification is not None
    assert binsum.verify(directory).rows["real"] == saved.verification.rows["real"]
    report = binsum.report(directory, baselines=bool(saved.baselines))
    assert report.verification is not None
    assert report.area.luts == pytest.approx(saved.area.luts, rel=0.1)
    assert (report.held_out, report.layers) == (saved.held_out, saved.layers)
    assert (directory / "report.html").read_text("utf-8").count(directory.name)


def test_the_serial_identity_is_that_in_released_bitstreams(directory):
    build = binsum.Build.open(directory)
    assert compute_identity(build.design, build.interface).hex() == IDENTITIES[directory.name]


def test_a_design_without_ranges_is_still_written_as_format_1(directory):
    build = binsum.Build.open(directory)
    for name, record in (("design.json", build.design), ("interface.json", build.interface)):
        assert json.loads(record.to_json()) == json.loads((directory / name).read_bytes())
