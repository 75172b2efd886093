"""The unrolled engine: its pipeline, its component, its Verilog and its area."""

import numpy as np
import pytest
from amaranth.hdl import Module, Signal
from amaranth.sim import Simulator
from hypothesis import given
from hypothesis import strategies as st

from binsum.boards.synthesis import synthesize_area
from binsum.hdl.interface import Interface
from binsum.hdl.schedule import Schedule
from binsum.hdl.targets import TARGETS
from binsum.hdl.unrolled.engine import UnrolledEngine
from binsum.quant.design import Design, Requantize, Sum
from binsum.sim.toolchain import find_icarus, find_verilator
from binsum.support.errors import BinsumError
from tests.hdl.driving import check_engine
from tests.strategies import draw_designs, make_linear_design, make_random_codes, make_random_design


def make_network(kind="scores"):
    """Return two layers with a clipped ReLU between them, as the compiler makes them."""
    rng = np.random.default_rng(0)
    first, second = (rng.choice([-2, -1, 0, 1, 2, 4], shape) for shape in ((12, 6), (6, 3)))
    relu = Requantize(
        sources=(1,), channels=tuple(range(6)), shifts=(1,) * 6, lows=(0,) * 6, highs=(15,) * 6
    )
    return Design(
        inputs=make_linear_design(first, bits=3).inputs,
        nodes=(
            Sum.from_matrix(0, first, rng.integers(-20, 0, 6)),
            relu,
            Sum.from_matrix(2, second, np.arange(3)),
        ),
        output=make_linear_design(second, kind=kind).output,
    )


def make_engine(design, **schedule):
    return UnrolledEngine(design, Schedule(trials=10, **schedule))


@given(draw_designs(), st.sampled_from(list(TARGETS)), st.integers(0, 12))
def test_stages_are_exact_and_in_order(design, family, stages):
    engine = make_engine(design, family=family, stages=stages)
    assert engine.latency == stages
    driver_stages = {}
    for cell, stage in zip(engine.cells, engine.pipeline.stages, strict=True):
        assert (
            max(driver_stages.get(literal >> 1, 0) for literal in cell.get_input_literals())
            <= stage
            < max(stages, 1)
        )
        driver_stages.update(dict.fromkeys(cell.outputs, stage))


@pytest.mark.parametrize("family", TARGETS)
@pytest.mark.parametrize("clock", [60, 70])
def test_a_clock_gets_the_fewest_stages_that_meet_it(family, clock):
    engine = make_engine(make_network("class"), family=family, clock=clock)
    shorter = make_engine(make_network("class"), family=family, stages=engine.latency - 1)
    assert engine.estimate().clock >= clock > shorter.estimate().clock


@pytest.mark.parametrize(("stages", "stalls"), [(0, 0.4), (1, 0), (5, 0), (5, 0.4), (30, 0)])
def test_the_component_keeps_its_timing(stages, stalls):
    design = make_network("class")
    check_engine(
        design, make_engine(design, stages=stages), make_random_codes(design, 12), stalls=stalls
    )


def test_a_pinned_port_is_kept():
    design = make_linear_design([[1, -2], [10, 3], [100, 0]], bits=5, signed=True)
    unrolled = Interface.from_design(design, module="net", latency=0).input
    positions = zip(unrolled.fields, (19, 2, 11), strict=True)
    fields = tuple(field.model_copy(update={"lsb": lsb}) for field, lsb in positions)
    pinned = unrolled.model_copy(update={"width": 32, "fields": fields})
    engine = make_engine(design, input=pinned)
    assert engine.interface("net").input == pinned
    check_engine(design, engine, make_random_codes(design, 20))
    with pytest.raises(BinsumError, match=r"Schedule\.input"):
        make_engine(make_linear_design([[1], [2], [3]]), input=pinned)


def test_the_top_bit_of_a_wide_port_is_connected():
    weights, codes = np.zeros((784, 1), int), np.zeros((2, 784), int)
    weights[-1], codes[0, -1] = 3, 128
    design = make_linear_design(weights)
    assert design.evaluate(codes).tolist() == [[384], [0]]
    check_engine(design, make_engine(design), codes)


def test_a_port_too_wide_for_amaranth_is_rejected():
    with pytest.raises(BinsumError, match="65,600 bits for its input"):
        make_engine(make_linear_design(np.zeros((8200, 1), int))).component()


def test_components_work_as_submodules():
    design = make_network()
    engine, codes = make_engine(design, stages=2), make_random_codes(design, 5)
    ports, m, output_count = engine.interface("net"), Module(), Signal(8)
    m.submodules.first = first = engine.component()
    m.submodules.second = second = engine.component()
    m.d.comb += [
        second.input.payload.eq(~first.input.payload),
        *(one.input.valid.eq(1) for one in (first, second)),
        *(one.output.ready.eq(1) for one in (first, second)),
    ]
    m.d.sync += output_count.eq(output_count + first.output.valid)
    payloads = []

    async def testbench(context):
        for frame in ports.input.pack(codes):
            context.set(first.input.payload, int.from_bytes(frame, "little"))
            await context.tick().repeat(engine.latency)
            payloads.extend(context.get(one.output.payload) for one in (first, second))
        assert context.get(output_count) == 8

    simulator = Simulator(m)
    simulator.add_clock(1e-6)
    simulator.add_testbench(testbench)
    simulator.run()
    expected = ports.output.pack(design.evaluate(np.c_[codes, 7 - codes].reshape(10, -1)))
    assert payloads == [int.from_bytes(frame, "little") for frame in expected]


LINTED = {
    "network": (make_network("class"), None),
    "combinational": (make_network(), 0),
    "a dead layer": (make_linear_design(np.zeros((2, 2), int), offsets=[0, -3]), 2),
    "dead and equal neurons": (make_linear_design([[0, 3, 3], [0, 0, 0]], kind="class"), 1),
    "one class": (make_linear_design([[1]], kind="class"), 0),
    **{f"random {seed}": (make_random_design(seed, steps=6), seed) for seed in range(4)},
}


@pytest.mark.parametrize("name", LINTED)
def test_the_verilog_passes_lint(tmp_path, name):
    design, stages = LINTED[name]
    engine, file = make_engine(design, stages=stages), tmp_path / "net.v"
    file.write_text(engine.verilog("net"))
    lint = find_verilator().run("--lint-only", "-Wall", file)
    assert (lint.exit_code, lint.output.count("%")) == (0, 0), lint.output
    compiled = find_icarus().run("-g2005", "-o", tmp_path / "net.vvp", file)
    assert (compiled.exit_code, compiled.output) == (0, "")
    check_engine(design, engine, make_random_codes(design, 4))


@pytest.mark.parametrize(
    ("family", "stages"), [("xc7", 0), ("ecp5", 3), ("ice40", 0), ("gowin", 0)]
)
def test_the_estimate_is_near_yosys(family, stages):
    engine = make_engine(make_network(), family=family, stages=stages)
    estimate, area = engine.estimate(), synthesize_area(engine.verilog("net"), "net", family)
    for cells in ("luts", "carries", "flip_flops"):
        assert getattr(estimate, cells) == pytest.approx(getattr(area, cells), rel=0.1)
    for split in (estimate.by_node, estimate.by_kind):
        assert sum(cost.luts for cost in split.values()) == estimate.luts
