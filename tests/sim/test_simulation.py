from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from binsum.sim import run, toolchain
from binsum.sim.harness import Harness
from binsum.sim.model_builder import build_simulator
from binsum.support.errors import BinsumError
from tests.sim.two_class_design import CODES, DESIGN, INTERFACE, VERILOG, write_verilog
from tests.strategies import make_random_codes


@pytest.mark.parametrize("row_count", [0, 1, 2, 100_000])
def test_run_matches_the_reference(tmp_path, row_count):
    codes = make_random_codes(DESIGN, row_count)
    outputs = run(write_verilog(tmp_path), INTERFACE, codes)
    np.testing.assert_array_equal(outputs, DESIGN.evaluate(codes), strict=True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("valid = valid[1]", "valid = 0", "the design hangs"),
        (
            "advance;\n  assign m_axis_tvalid =",
            "0;\n  assign m_axis_tvalid = 1 ||",
            "no frame is pending",
        ),
        ("if (rst)", "if (a == 255) $finish; if (rst)", "the design ended the simulation"),
    ],
)
def test_run_fails_on_a_broken_stream(tmp_path, old, new, message):
    with pytest.raises(BinsumError, match=message):
        run(write_verilog(tmp_path, old, new), INTERFACE, CODES)


def test_builds_are_cached_by_content(tmp_path, capsys):
    path = write_verilog(tmp_path)
    first = build_simulator(Harness.from_file(path, INTERFACE))
    capsys.readouterr()
    moved = path.rename(tmp_path / "moved.v")
    assert build_simulator(Harness.from_file(moved, INTERFACE)) == first
    assert not capsys.readouterr().err

    moved.write_text(VERILOG.replace("second > first", "1'b1"))
    assert run(moved, INTERFACE, [[255, 0]]).tolist() == [[1]]


def test_two_concurrent_runs_fill_an_empty_cache_whose_path_has_spaces(
    tmp_path, monkeypatch, capsys
):
    for name, tool in (
        ("find_verilator", toolchain.find_verilator()),
        ("find_compiler", toolchain.find_compiler()),
    ):
        monkeypatch.setattr(toolchain, name, lambda tool=tool: tool)
    monkeypatch.setenv("BINSUM_CACHE", str(tmp_path / "my cache"))
    path = write_verilog(tmp_path)
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: run(path, INTERFACE, CODES), range(2)))
    assert [rows.tolist() for rows in results] == [DESIGN.evaluate(CODES).tolist()] * 2
    assert capsys.readouterr().err.count("Running Verilator") == 1
