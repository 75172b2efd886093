"""RTL primitives: what they compute when emitted, and the cost that they record."""

import numpy as np
import pytest
from amaranth.hdl import Shape, Signal
from amaranth.sim import Simulator
from hypothesis import given
from hypothesis import strategies as st

from binsum.hdl.cost_model import CostAccumulator
from binsum.hdl.primitives.bus import make_constant_bus, shift_left, shift_right
from binsum.hdl.primitives.gate_area import add_graph_costs
from binsum.hdl.primitives.gate_graph import GateGraph
from binsum.hdl.primitives.rtl import RtlBuilder
from binsum.hdl.targets import TARGETS

shapes = st.builds(Shape, st.integers(1, 7), st.booleans())


def estimate_outputs(rtl, *outputs):
    costs = CostAccumulator()
    add_graph_costs(costs, rtl.graph, [bit for bus in outputs for bit in bus.bits])
    estimate = costs.build_estimate(depth=0, period=1)
    return estimate.luts, estimate.flip_flops


@given(st.data(), shapes, shapes, st.integers(0, 7))
def test_constants_propagate_to_the_value_of_the_operation(data, left_shape, right_shape, distance):
    graph = GateGraph(TARGETS["xc7"])

    def draw_bus(shape):
        low = -(1 << shape.width - 1) * shape.signed
        value = data.draw(st.integers(low, low + (1 << shape.width) - 1))
        return value, make_constant_bus(graph, value, shape)

    (left, left_bus), (right, right_bus) = draw_bus(left_shape), draw_bus(right_shape)
    # A slice hides that the distance is constant, and so gives a barrel shifter.
    amount = make_constant_bus(graph, distance, Shape(3))[:]
    for bus, expected in (
        (left_bus & right_bus, left & right),
        (left_bus | right_bus, left | right),
        (left_bus ^ right_bus, left ^ right),
        (left_bus > right_bus, left > right),
        (shift_left(left_bus, amount, 20), left << distance),
        (shift_right(left_bus, amount), left >> distance),
    ):
        assert bus.extend_bits(20) == [expected >> index & 1 for index in range(20)]
        assert bus.value.shape() == Shape(len(bus), bus.signed)


@pytest.mark.parametrize(
    ("family", "cycles", "reset", "expected"),
    [
        ("xc7", 2, False, (0, 8)),
        ("xc7", 5, False, (4, 0)),
        ("xc7", 5, True, (0, 20)),
        ("ecp5", 5, False, (0, 20)),
    ],
)
def test_only_a_long_delay_without_a_reset_is_a_shift_register(family, cycles, reset, expected):
    rtl = RtlBuilder(TARGETS[family])
    luts, flip_flops = estimate_outputs(
        rtl, rtl.add_delay("x", rtl.add_input("x", 4), cycles, reset=reset)
    )
    # One more LUT inverts the stall signal.
    assert (luts - 1, flip_flops) == expected


def test_duplicate_and_unused_registers_have_no_cost():
    rtl = RtlBuilder(TARGETS["ice40"])
    source = rtl.add_input("x", 8)
    first, second = rtl.add_delay("first", source), rtl.add_delay("second", source)
    assert estimate_outputs(rtl, first[:3], second[:5])[1] == 5


@pytest.mark.parametrize("family", TARGETS)
def test_gates_of_four_inputs_share_a_lut(family):
    rtl = RtlBuilder(TARGETS[family])
    a, b, c, d = (rtl.add_input(name) for name in "abcd")
    assert estimate_outputs(rtl, (a & b) ^ (c | d)) == (1, 0)


@pytest.mark.parametrize("length", [2, 3, 8])
def test_a_counter_addresses_a_rom_and_holds_during_a_stall(length):
    rtl, stall = RtlBuilder(TARGETS["ecp5"]), Signal()
    contents = np.random.default_rng(length).random((5, length)) < 0.5
    address, _ = rtl.add_counter("address", length, make_constant_bus(rtl.graph, 1))
    (data,) = rtl.add_rom("table", contents, address)
    simulator, words = Simulator(rtl.emit_circuit({"stall": stall})), []

    async def testbench(context):
        for stalled in [0, 1] * 2 * length:
            context.set(stall, stalled)
            await context.tick()
            words.append(context.get(data.value))

    simulator.add_clock(1e-6)
    simulator.add_testbench(testbench)
    simulator.run()
    assert words == np.tile((1 << np.arange(5)) @ contents, 2).repeat(2).tolist()
