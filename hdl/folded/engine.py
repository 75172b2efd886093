# amaranth: UnusedElaboratable=no
"""The folded engine of a design."""

from functools import cached_property

from binsum.hdl.cost_model import Estimate
from binsum.hdl.engine import Engine
from binsum.hdl.folded.cells import lower_to_cells
from binsum.hdl.folded.component import FoldedComponent, compute_folded_costs
from binsum.hdl.folded.program import CellGraph, FoldedProgram
from binsum.hdl.folded.range_flag import BeatCheck
from binsum.hdl.interface import Interface
from binsum.hdl.schedule import Schedule
from binsum.quant.design import Design
from binsum.support.errors import BinsumError

# The LUTs before and after the carry chain on the critical path, with their control fan-out.
PATH_LUTS = 3


class FoldingPlan:
    """What the folded engines of ``design`` have in common, at any interval."""

    def __init__(self, design: Design) -> None:
        self.design = design
        self.graph = CellGraph(lower_to_cells(design))
        self.ports = Interface.from_design(design, module="network", latency=0)

    @cached_property
    def min_interval(self) -> int:
        """An image takes one beat per pixel, even if the design does not read that pixel."""
        beats = self.design.grids[1].positions if self.design.pixels else 1
        return max(self.graph.min_interval, beats)


class FoldedEngine(Engine):
    """An engine that accepts a sample every ``schedule.interval`` cycles, with few lanes."""

    def __init__(self, plan: FoldingPlan, schedule: Schedule) -> None:
        design, unrolled = plan.design, plan.ports
        self.schedule, interval = schedule, schedule.interval
        port = schedule.get_input_port(design)
        min_interval = max(plan.min_interval, port.beats)
        if interval < min_interval:
            raise BinsumError(
                f"interval={interval} is too short: folded, this design takes at least "
                f"{min_interval:,} cycles per sample. Raise --interval."
            )
        # A filler score must never win the argmax, and unused bits of a port are zero.
        filler = min(low for low, _ in design.bounds[-1]) if unrolled.score_signal else 0
        program = FoldedProgram(plan.graph, port, interval, schedule.target.memories, filler=filler)
        self.layers, latency = program.layers, program.latency
        unit_count, output = len(self.layers[-1].units), unrolled.output
        if unrolled.score_signal:
            latency += (unit_count - 1).bit_length() + 1
        else:
            output = output.spread_over_beats(unit_count)
        timing = {"latency": latency, "interval": interval}
        self.ports = unrolled.model_copy(update={"input": port, "output": output, **timing})

    @property
    def ram_luts(self) -> int:
        """The LUTs that are used as RAM, which only some of a device's LUTs support."""
        map_ram = self.schedule.target.memories.map_ram
        lanes = (lane for layer in self.layers for lane in layer.lanes)
        return sum(map_ram(lane.depth, lane.word_bits).ram_luts for lane in lanes)

    def component(self) -> FoldedComponent:
        return FoldedComponent(self.layers, self._beat_check, self.ports, self.schedule.target)

    @cached_property
    def _accumulator_bits(self) -> int:
        return max(unit.width for layer in self.layers for unit in layer.units)

    @property
    def _datapath_period(self) -> float:
        """The minimum clock period of the layers, in nanoseconds."""
        delays, width = self.schedule.target.delays, self._accumulator_bits
        return delays.register + delays.chain + width * delays.carry + PATH_LUTS * delays.lut

    @cached_property
    def _beat_check(self) -> BeatCheck | None:
        # The first output beat follows the last input beat by more than the last layer's delay.
        return BeatCheck.for_port(
            self.ports.input,
            self.schedule.family,
            period=self._datapath_period,
            max_latency=self.layers[-1].delay,
        )

    @cached_property
    def _estimate(self) -> Estimate:
        target, check = self.schedule.target, self._beat_check
        costs = compute_folded_costs(self.layers, check, self.ports, target)
        return costs.build_estimate(
            depth=PATH_LUTS + target.carry.count_cells(self._accumulator_bits),
            period=max(self._datapath_period, check.pipeline.period if check else 0),
        )
