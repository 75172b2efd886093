"""Verification of the out-of-range flag."""

import numpy as np
import pytest

from binsum.boards.synthesis import synthesize_netlist
from binsum.hdl.layout import lay_out
from binsum.hdl.schedule import Schedule
from binsum.sim import run_with_flags, verify, verify_gates
from binsum.sim.cells import append_cell_models
from binsum.sim.stimulus import generate_range_rows
from binsum.support.errors import BinsumError
from tests.images import make_random_image_design
from tests.strategies import make_linear_design, make_random_codes, make_random_design, set_ranges

RANGES = np.array([[-700, 1234], [5, 9000], [-32768, 19], [-64, 63]])
# The last input is not read.
DESIGN = set_ranges(
    make_linear_design([[1, 2, 0], [3, 0, -1], [0, 1, 1], [0, 0, 0]], bits=16, signed=True), RANGES
)
FOLDED = Schedule(interval=9, fold=True)
MISMATCH = r"range row \d+: the output 'out_of_range' in m_axis_tuser"


def write_verilog(directory, design, schedule):
    engine = lay_out(design, schedule)
    (directory / "net.v").write_text(engine.verilog("net"))
    return directory / "net.v", engine.interface("net")


def move_bound(design, indices, side, step):
    ranges = np.array([field.range_codes for field in design.inputs])
    ranges[indices, side] += step
    return set_ranges(design, ranges)


@pytest.mark.parametrize("make_design", [make_random_design, make_random_image_design])
def test_the_stimulus_is_just_outside_and_just_inside_every_bound(make_design):
    bound_count = 0
    for seed in range(25):
        design = make_design(seed, steps=0)
        rows = generate_range_rows(design, 0, np.random.default_rng(seed))
        lows, highs = np.array([field.range_codes for field in design.inputs]).T
        assert (((rows < lows) | (rows > highs)).sum(axis=1) == 1 - np.arange(len(rows)) % 2).all()
        for index, field in enumerate(design.inputs):
            if lows[index] > field.low:
                assert {lows[index] - 1, lows[index]} <= set(rows[:, index].tolist())
                bound_count += 1
            if highs[index] < field.high:
                assert {highs[index], highs[index] + 1} <= set(rows[:, index].tolist())
                bound_count += 1
    assert bound_count > 40


@pytest.mark.parametrize(
    ("index", "side", "step", "schedule"),
    [
        (0, 0, -1, Schedule(stages=0)),
        (1, 1, -1, Schedule(stages=2)),
        (3, 1, 1, FOLDED),
        (1, 0, 1, FOLDED),
    ],
)
def test_verilog_with_one_wrong_bound_fails(tmp_path, index, side, step, schedule):
    verilog, _ = write_verilog(tmp_path, move_bound(DESIGN, index, side, step), schedule)
    interface = lay_out(DESIGN, schedule).interface("net")
    with pytest.raises(BinsumError, match=MISMATCH):
        verify(DESIGN, verilog, interface, random_rows=0, four_state=True)


def test_a_netlist_passes_only_with_the_right_bounds():
    schedule = Schedule(family="ice40", stages=1)
    engine = lay_out(DESIGN, schedule)
    gates = append_cell_models(synthesize_netlist(engine.verilog("net"), "net", "ice40"), "ice40")
    options = {"name": "The netlist", "random_rows": 0, "four_state": True}
    assert verify_gates(DESIGN, gates, engine.interface("net"), **options).rows["range"] == 14
    other = move_bound(DESIGN, 2, 1, 1)
    with pytest.raises(BinsumError, match=MISMATCH):
        verify_gates(other, gates, lay_out(other, schedule).interface("net"), **options)


def test_the_flag_is_checked_on_every_beat(tmp_path):
    verilog, interface = write_verilog(tmp_path, DESIGN, FOLDED)
    assert interface.output.beats > 1
    codes = make_random_codes(DESIGN, 100)
    outputs, flags = run_with_flags(verilog, interface, codes)
    np.testing.assert_array_equal(outputs, DESIGN.evaluate(codes))
    np.testing.assert_array_equal(flags, DESIGN.is_out_of_range(codes))
    assert verify(DESIGN, verilog, interface, random_rows=50).dropped

    assignment = "assign m_axis_tuser ="
    verilog.write_text(verilog.read_text().replace(assignment, f"{assignment} m_axis_tlast &"))
    with pytest.raises(BinsumError, match="m_axis_tuser changed within a frame"):
        verify(DESIGN, verilog, interface, random_rows=0, four_state=True)
