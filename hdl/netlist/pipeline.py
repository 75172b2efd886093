"""Pipelining: the assignment of a netlist's cells to stages."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from binsum.hdl.netlist.cells import Cell, Chain
from binsum.hdl.schedule import Schedule
from binsum.hdl.targets import Target

PERIOD_TOLERANCE = 0.05  # Nanoseconds.


@dataclass(frozen=True)
class Pipeline:
    """Cell ``k`` follows ``stages[k]`` register stages, and the last of those drives the outputs.

    ``period`` is the estimated minimum clock period, in nanoseconds.
    """

    latency: int
    stages: list[int]
    period: float

    def compute_live_ranges(
        self, cells: Sequence[Cell], outputs: Iterable[int]
    ) -> dict[int, range]:
        """Return, for each net that is read, the stages from its driver's to its last reader's."""
        first: dict[int, int] = {}
        last: dict[int, int] = {}
        for cell, stage in zip(cells, self.stages, strict=True):
            first.update(dict.fromkeys(cell.outputs, stage))
            for literal in cell.get_input_literals():
                if last.get(literal >> 1, -1) < stage:
                    last[literal >> 1] = stage
        last.update((literal >> 1, self.latency) for literal in outputs)
        return {net: range(first.get(net, 0), end) for net, end in last.items() if net}


def cut_pipeline(cells: Sequence[Cell], schedule: Schedule) -> Pipeline:
    """Balance the delay over ``schedule.stages`` stages, or as many as ``schedule.clock`` needs.

    Cells are scheduled as early as possible, since an adder has fewer outputs to register than
    inputs. No cell is split, so a clock that is faster than the slowest cell gets one stage per
    logic level.
    """
    target = schedule.target
    drivers = {net: index for index, cell in enumerate(cells) for net in cell.outputs}
    sources = [
        {drivers[literal >> 1] for literal in cell.get_input_literals() if literal >> 1 in drivers}
        for cell in cells
    ]
    delays = [_estimate_delay(cell, target) for cell in cells]

    def assign_stages(budget: float) -> tuple[list[int], float]:
        ends: list[tuple[int, float]] = []
        for predecessors, delay in zip(sources, delays, strict=True):
            stage, time = max([ends[index] for index in predecessors], default=(0, 0.0))
            ends.append((stage + 1, delay) if time + delay > budget else (stage, time + delay))
        return [stage for stage, _ in ends], max((time for _, time in ends), default=0.0)

    shortest = max(delays, default=0.0)
    if schedule.stages is None:
        stages, longest = assign_stages(
            max(1000 / schedule.clock - target.delays.register, shortest)
        )
        latency = max(stages, default=0) + 1
    else:
        stages, longest = assign_stages(float("inf"))
        latency = schedule.stages
    while latency > 1 and longest - shortest > PERIOD_TOLERANCE:
        budget = (shortest + longest) / 2
        trial, reached = assign_stages(budget)
        if max(trial) < latency:
            stages, longest = trial, reached
        else:
            shortest = budget
    return Pipeline(latency, stages, longest + target.delays.register)


def _estimate_delay(cell: Cell, target: Target) -> float:
    if not isinstance(cell, Chain):
        return target.delays.lut
    literals = [*cell.direct, *(function.as_literal() for function in cell.operand)]
    # Without fusion, a counter or an inverter is a LUT in front of the chain.
    has_input_lut = not target.carry.fused and any(
        bit is None or (bit > 1 and bit & 1) for bit in literals
    )
    return (
        has_input_lut * target.delays.lut
        + target.delays.chain
        + target.delays.carry * len(cell.outputs)
    )
