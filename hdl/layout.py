"""Selection of the engine for a design and a schedule."""

from dataclasses import replace
from functools import cached_property

from binsum.hdl.cost_model import compute_lut_lower_bound
from binsum.hdl.engine import Engine
from binsum.hdl.folded.engine import FoldedEngine, FoldingPlan
from binsum.hdl.rate_limiting.engine import RateLimitedEngine
from binsum.hdl.schedule import MAX_PORT_BITS, Schedule
from binsum.hdl.streaming.engine import StreamedCircuit
from binsum.hdl.unrolled.engine import UnrolledEngine
from binsum.quant.design import Design
from binsum.support.errors import BinsumError

__all__ = ["Engine", "EngineFactory", "lay_out"]

# Enough compressor-tree trials to determine which engine is smaller.
QUICK_TRIALS = 2


def lay_out(design: Design, schedule: Schedule) -> Engine:
    """Return the engine for ``design`` and ``schedule``. The result is deterministic."""
    interval, factory = schedule.interval, EngineFactory(design, schedule)
    if interval == 1 or schedule.fold is False:
        return factory.make_unfolded(interval)
    if not schedule.fold and interval < factory.folding_plan.min_interval:
        return factory.make_unfolded(interval)
    folded = factory.make_folded(interval)
    quick_factory = EngineFactory(design, replace(schedule, trials=QUICK_TRIALS))

    def weigh_area(engine: Engine) -> int:
        area = engine.estimate()
        return area.luts + area.rams * schedule.target.memories.block_cost

    # Every lane has a memory and shifters, so many lanes are larger than an unfolded engine.
    if (
        schedule.fold
        or weigh_area(folded) < factory.min_unfolded_luts
        or not quick_factory.can_unfold(interval)
    ):
        return folded
    if weigh_area(folded) < weigh_area(quick_factory.make_unfolded(interval)):
        return folded
    return factory.make_unfolded(interval)


class EngineFactory:
    """Makes the engines of ``design`` at any interval, with the other fields of ``schedule``."""

    def __init__(self, design: Design, schedule: Schedule) -> None:
        self.design, self.schedule = design, replace(schedule, interval=1, fold=None)

    @cached_property
    def folding_plan(self) -> FoldingPlan:
        return FoldingPlan(self.design)

    @cached_property
    def min_unfolded_luts(self) -> int:
        return compute_lut_lower_bound(self.design)

    def make_folded(self, interval: int) -> FoldedEngine:
        return FoldedEngine(self.folding_plan, replace(self.schedule, interval=interval))

    def can_unfold(self, interval: int) -> bool:
        """Return whether ``make_unfolded`` supports ``interval`` with the schedule's input port."""
        pixels, pinned = self.design.pixels, self.schedule.input
        if pixels and pinned and pinned.beats != pixels.grid.positions:
            return False
        if not pixels and sum(field.bits for field in self.design.inputs) > MAX_PORT_BITS:
            return interval == 1
        return not pixels or not 1 < interval < self._full_rate_engine.interval

    def make_unfolded(self, interval: int) -> Engine:
        """Return the unrolled engine, or the streaming one if the design has images."""
        engine = self._full_rate_engine
        port, bits = replace(self.schedule, interval=interval).get_input_port(self.design), 0
        if isinstance(engine, UnrolledEngine):
            read = {literal >> 1 for cell in engine.cells for literal in cell.get_input_literals()}
            bits = len(read.intersection(range(1, engine.ports.input.width + 1)))
        elif 1 < interval < engine.interval:
            raise BinsumError(
                f"interval={interval} is too short: at one pixel per cycle, this design takes at "
                f"least {engine.interval:,} cycles per image. Raise --interval."
            )
        elif interval < port.beats + engine.latency:
            # Until its last output has left, it starts a frame only at multiples of its period.
            interval -= interval % engine.interval
        if interval <= engine.interval and port == engine.ports.input:
            return engine
        return RateLimitedEngine(engine, port, interval, read_bits=bits)

    @cached_property
    def _full_rate_engine(self) -> UnrolledEngine | StreamedCircuit:
        if self.design.pixels:
            return StreamedCircuit(self.design, self.schedule)
        is_deserialized = self.schedule.input and self.schedule.input.beats > 1
        return UnrolledEngine(
            self.design, replace(self.schedule, input=None) if is_deserialized else self.schedule
        )
