"""The estimated area of a streaming engine's parts."""

from collections.abc import Iterable
from typing import assert_never

from binsum.hdl.cost_model import CostAccumulator, CostTag, Estimate
from binsum.hdl.netlist.area import add_netlist_costs, compute_logic_depth
from binsum.hdl.primitives.counter import ModuloCounter
from binsum.hdl.primitives.memory import Ram
from binsum.hdl.resources import Resources
from binsum.hdl.streaming.parts import (
    Accumulator,
    DelayLine,
    EventCounter,
    Fifo,
    LogicBlock,
    PaddingMask,
    Reduction,
    StreamPart,
    WeightRom,
)
from binsum.hdl.targets import Target


def estimate_ring_buffer(ram: Ram) -> Resources:
    """Return the cells of ``ram`` and of the two addresses that make it a delay line."""
    address_bits = (ram.depth - 1).bit_length()
    return ram.mapping.resources + Resources(luts=address_bits + 2, flip_flops=2 * address_bits)


def estimate_reduction(target: Target, reduction: Reduction, *, in_place: bool = True) -> Resources:
    width, carry = len(reduction.bits), target.carry
    if reduction.operation == "maximum":
        # In place, the register's enable replaces the multiplexer.
        return Resources(-(-2 * width // target.lut_inputs) + (1 if in_place else width), width)
    carries = carry.count_cells(width) * (width >= carry.min_width)
    return Resources(width * (1 if carry.fused else 2), width, carries=carries)


def estimate_parts(
    parts: Iterable[tuple[int | None, StreamPart]], control: Resources, target: Target
) -> Estimate:
    """Return the area of ``parts``, each given with its design node, plus that of ``control``."""
    costs, depth, period, accumulator_bits = CostAccumulator(), 0, 0.0, 0
    costs.add_resources(CostTag(None, "control"), control)
    for node, part in parts:
        match part:
            case LogicBlock():
                add_netlist_costs(costs, part.cells, [*part.wires.values()], part.pipeline, target)
                depth = max(depth, compute_logic_depth(part.cells, part.pipeline, target))
                period = max(period, part.pipeline.period)
                continue
            case DelayLine():
                shift_register = target.estimate_shift_register(part.length, len(part.wires))
                kind = "line buffers"
                resources = estimate_ring_buffer(part.ram) if part.ram else shift_register
            case PaddingMask():
                has_gate = min(part.inside) > 0 and max(part.inside) > 1
                kind, resources = "padding", Resources(int(has_gate), len(part.wires))
            case EventCounter():
                kind, resources = "control", ModuloCounter(part.length).estimate_resources(target)
            case Fifo():
                kind, resources = "queues", part.ram.mapping.resources
            case WeightRom():
                kind, resources = "weights", part.rom.mapping.resources
                costs.parameter_bits += part.rom.contents.size
            case Accumulator():
                in_place = part.previous == part.reduction.bits
                kind = "accumulators"
                resources = estimate_reduction(target, part.reduction, in_place=in_place)
                accumulator_bits = max(accumulator_bits, len(part.reduction.bits))
            case _:
                assert_never(part)
        costs.add_resources(CostTag(node, kind), resources)
    # An accumulator's loop cannot be pipelined.
    delays = target.delays
    loop = delays.lut + delays.chain + delays.carry * accumulator_bits
    return costs.build_estimate(depth=depth, period=max(period, loop + delays.register))
