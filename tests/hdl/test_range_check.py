"""The out-of-range flag: its logic, its cost, and its timing in each engine."""

from random import Random

import numpy as np
import pytest

from binsum.boards.synthesis import synthesize_area
from binsum.hdl import forecast
from binsum.hdl.interface import Slot
from binsum.hdl.layout import lay_out
from binsum.hdl.mapping.range_check import build_range_check
from binsum.hdl.netlist.netlist import Netlist
from binsum.hdl.schedule import Schedule
from binsum.hdl.targets import get_target
from binsum.quant.design import Grid
from binsum.support.errors import BinsumError
from tests.hdl.driving import check_engine, drive_engine, make_frames
from tests.images import make_sequential_design, make_square_window
from tests.strategies import (
    add_random_ranges,
    make_linear_design,
    make_random_codes,
    make_random_range,
    set_ranges,
)

FAMILIES = pytest.mark.parametrize("family", ["xc7", "ice40"])
# The last two inputs are not read.
DENSE = make_linear_design([[3, -1, 2, 5], [1, 4, -7, 2], [2, 1, 1, -3], [0] * 4, [0] * 4], bits=6)
IMAGE = make_sequential_design(Grid(3, 3), [(make_square_window(3, 2), 2)], classes=2)
ENGINES = {
    "combinational": (DENSE, Schedule(stages=0)),
    "pipelined": (DENSE, Schedule(stages=4)),
    "deserialized": (DENSE, Schedule(interval=3, fold=False)),
    "folded, many in flight": (DENSE, Schedule(interval=3, fold=True)),
    "folded, one in flight": (DENSE, Schedule(interval=80, fold=True)),
    "streaming": (IMAGE, Schedule(clock=400)),
    "rate-limited streaming": (IMAGE, Schedule(interval=40, fold=False)),
    "folded image": (IMAGE, Schedule(interval=30, fold=True)),
}


def make_sparse_design(input_count, **options):
    """Return a design that reads only its first input, and has almost no logic of its own."""
    return make_linear_design(np.eye(input_count, 1, dtype=int), **options)


def evaluate_check(family, slots, beats, words, beat_indices):
    """Return the range check's result for each of ``words``, by evaluating its LUTs."""
    width = max(slot.lsb + slot.bits for slot in slots)
    netlist = Netlist(get_target(family), width)
    index_bits = netlist.add_inputs((beats - 1).bit_length())
    result = build_range_check(netlist, slots, beats=beats, beat_index=index_bits)
    nets = [0 * words, *(words >> k & 1 for k in range(width))]
    nets += [beat_indices >> k & 1 for k in range(len(index_bits))]
    for cell in netlist.cells:
        inputs, table = cell.function
        assert len(inputs) <= netlist.target.lut_inputs
        rows = sum((nets[bit >> 1] ^ bit & 1) << k for k, bit in enumerate(inputs))
        nets.append(np.array([table >> row & 1 for row in range(1 << len(inputs))])[rows])
    return nets[result >> 1] ^ result & 1


def find_violations(slots, words, beat_indices):
    violations = np.zeros(len(words), bool)
    for slot in slots:
        codes = ((words >> slot.lsb) - slot.low) % (1 << slot.bits) + slot.low
        low, high = slot.range_codes
        violations |= (beat_indices == slot.beat) & ((codes < low) | (codes > high))
    return violations


@FAMILIES
@pytest.mark.parametrize("signed", [False, True])
def test_every_range_of_five_bits_is_exact(family, signed):
    field, words = Slot(name="x", bits=5, signed=signed, lsb=0), np.arange(32)
    for low in range(field.low, field.high + 1):
        for high in range(low, field.high + 1):
            slots = [field.model_copy(update={"range": (low, high)})]
            actual = evaluate_check(family, slots, 1, words, 0 * words)
            assert (actual == find_violations(slots, words, 0 * words)).all(), (low, high)


@FAMILIES
def test_random_ports_are_checked_exactly(family):
    rng = Random(0)
    for _ in range(60):
        beats, lane_count = rng.choice([1, 2, 3, 7, 20]), rng.randint(1, 3)
        formats = [{"bits": rng.randint(1, 20), "signed": rng.random() < 0.5} for _ in range(2)]
        slots, words = [], []
        for beat in range(beats):
            lanes = range(rng.choice([lane_count, lane_count, 1]))
            fields = [Slot(name="x", beat=beat, lsb=20 * k, **rng.choice(formats)) for k in lanes]
            fields = [f.model_copy(update={"range": make_random_range(f, rng)}) for f in fields]
            slots += fields
            for _ in range(200):
                word = sum(
                    (rng.choice(f.range_codes) + rng.choice([-1, 0, 0, 0, 1])) % 2**20 << f.lsb
                    for f in fields
                )
                words.append(word ^ rng.getrandbits(1) << rng.randrange(60))
        words, beat_indices = np.array(words), np.repeat(np.arange(beats), 200)
        np.testing.assert_array_equal(
            evaluate_check(family, slots, beats, words, beat_indices),
            find_violations(slots, words, beat_indices),
        )


@pytest.mark.parametrize("name", ENGINES)
def test_each_sample_gets_its_own_flag(name):
    design, schedule = ENGINES[name]
    design = set_ranges(design, (3, 40)) if design.pixels else add_random_ranges(design, Random(1))
    engine, codes = lay_out(design, schedule), make_random_codes(design, 24)
    flags = design.is_out_of_range(codes)
    assert 4 < flags.sum() < 20
    check_engine(design, engine, codes)
    check_engine(design, engine, codes, stalls=0.4)
    if engine.ports.input.beats > 1:
        frames = make_frames(engine.ports, codes)
        inside, outside = frames[flags.argmin()], [2**engine.ports.input.width - 1]
        sent = [inside, outside, inside, inside + outside, inside, outside * 30, inside]
        trace = drive_engine(engine, sent, stalls=0.2)
        assert (trace.flags, trace.errors) == ([False] * 4, 3)


@pytest.mark.parametrize("name", ENGINES)
def test_ranges_that_are_the_whole_port_cost_nothing(name):
    design, schedule = ENGINES[name]
    ranged = set_ranges(design, (design.inputs[0].low, design.inputs[0].high))
    engine, plain = lay_out(ranged, schedule), lay_out(design, schedule)
    assert (engine.estimate(), engine.latency) == (plain.estimate(), plain.latency)
    assert engine.ports.out_of_range
    assert not plain.ports.out_of_range


@FAMILIES
def test_a_deep_check_keeps_the_timing_of_a_folded_engine(family):
    plain, rng = make_linear_design(np.eye(4, 3, dtype=int), bits=32), Random(0)
    design = set_ranges(
        plain, [sorted([rng.getrandbits(32), rng.getrandbits(32)]) for _ in range(4)]
    )
    schedule = Schedule(family=family, interval=4, fold=True)
    engine, plain_engine = lay_out(design, schedule), lay_out(plain, schedule)
    assert engine.ports.output.beats > 1
    check_engine(design, engine, make_random_codes(design, 20))
    assert engine.latency == plain_engine.latency
    assert engine.estimate().clock == plain_engine.estimate().clock


@pytest.mark.parametrize("name", ["pipelined", "deserialized", "folded image", "streaming"])
def test_a_pinned_port_takes_the_ranges_of_the_design(name):
    design, schedule = ENGINES[name]
    new_design = set_ranges(design, (2, 9))
    for old_design in (design, set_ranges(design, (0, 31))):
        pinned = Schedule(**vars(schedule) | {"input": lay_out(old_design, schedule).ports.input})
        assert lay_out(new_design, pinned).ports.input.formats == new_design.inputs
    with pytest.raises(BinsumError, match="formats of the design's own input fields"):
        lay_out(make_sparse_design(2), pinned)


def test_the_flag_follows_all_other_ports():
    def list_ports(design):
        verilog = lay_out(design, Schedule(interval=3, fold=False)).verilog("net")
        return verilog.partition("module net(")[2].partition(")")[0].split(", ")

    assert list_ports(set_ranges(DENSE, (0, 9))) == [*list_ports(DENSE), "m_axis_tuser"]


@pytest.mark.parametrize(("family", "lut_count"), [("xc7", 19), ("ice40", 32)])
def test_the_check_has_the_fewest_luts_that_can_read_its_bits(family, lut_count):
    """Each range depends on six bits. Reading all 96 takes 95 / (K - 1) LUTs of K inputs."""
    engine = lay_out(set_ranges(make_sparse_design(16), (0, 19)), Schedule(family, stages=0))
    assert engine.estimate().by_kind["range check"].luts == lut_count
    assert synthesize_area(engine.verilog("net"), "net", family).luts <= lut_count + 1


@pytest.mark.parametrize("block_bits", [forecast.BLOCK_BITS, 7])
def test_the_forecast_includes_the_check(monkeypatch, block_bits):
    monkeypatch.setattr(forecast, "BLOCK_BITS", block_bits)
    design = make_sparse_design(16)
    luts = [forecast.forecast_luts(each, "xc7") for each in (design, set_ranges(design, (0, 19)))]
    assert luts[1] - luts[0] == 19
