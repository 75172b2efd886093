"""The stages that an image passes through.

A stage has its bits from the start. Only ``add_parts`` determines the cycles in which they are
valid, and selects the parts, so that one set of stages can be scheduled for any clock.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from binsum.hdl.netlist.cells import Cell
from binsum.hdl.netlist.netlist import Netlist
from binsum.hdl.netlist.pipeline import cut_pipeline
from binsum.hdl.primitives.memory import Rom
from binsum.hdl.streaming.control import Cycles
from binsum.hdl.streaming.datapath import FIFO_LATENCY, StreamDatapath
from binsum.hdl.streaming.parts import Accumulator, Connections, LogicBlock, Reduction, WeightRom


class StreamStage(ABC):
    """Processes the outputs of ``sources``, for the design node ``node``."""

    min_period = 1

    def __init__(self, node: int | None, *sources: StreamStage) -> None:
        self.node, self.sources = node, sources

    @abstractmethod
    def prune_outputs(self, live: set[int]) -> Iterable[int]:
        """Remove the outputs that are not ``live``, and return the bits that the others read."""

    @abstractmethod
    def add_parts(self, datapath: StreamDatapath, arrivals: Sequence[Cycles]) -> Cycles:
        """Add the parts, given the cycle of each source's positions. Return this stage's cycles."""


class StageCrossing:
    """Bits that pass through a stage, where each gets a new net."""

    def __init__(self, netlist: Netlist) -> None:
        self.netlist = netlist
        self.copies: dict[int, int] = {}

    @property
    def wires(self) -> Connections:
        return {copy: bit for bit, copy in self.copies.items()}

    def connect_bit(self, literal: int) -> int:
        if literal > 1 and literal & -2 not in self.copies:
            self.copies[literal & -2] = self.netlist.add_inputs(1)[0]
        return self.copies.get(literal & -2, 0) | literal & 1

    def prune_outputs(self, live: set[int]) -> Iterable[int]:
        self.copies = {bit: copy for bit, copy in self.copies.items() if copy in live}
        return self.copies


class InputStage(StreamStage):
    """The input port, which delivers one position in every cycle."""

    def __init__(self, positions: int) -> None:
        super().__init__(None)
        self.min_period = positions

    def prune_outputs(self, live: set[int]) -> Iterable[int]:
        return ()

    def add_parts(self, datapath: StreamDatapath, arrivals: Sequence[Cycles]) -> Cycles:
        return np.arange(self.min_period)


class ComputeStage(StreamStage):
    """All arithmetic between the outputs of one stage and the bits that other stages read."""

    def __init__(self, source: StreamStage, netlist: Netlist) -> None:
        super().__init__(source.node, source)
        self.results = StageCrossing(netlist)
        self.cells: list[Cell] = []

    def prune_outputs(self, live: set[int]) -> Iterable[int]:
        results = self.results.prune_outputs(live)
        self.cells = self.results.netlist.find_live_cells(results)
        return [*results, *(bit for cell in self.cells for bit in cell.get_input_literals())]

    def add_parts(self, datapath: StreamDatapath, arrivals: Sequence[Cycles]) -> Cycles:
        if not self.cells:
            datapath.add_delay_line(self.results.wires, 0)
            return arrivals[0]
        pipeline = cut_pipeline(self.cells, datapath.schedule)
        datapath.add_part(LogicBlock(self.results.wires, self.cells, pipeline))
        return arrivals[0] + pipeline.latency


class Join(StreamStage):
    """Delays each position until the slowest of the branches has delivered it."""

    def __init__(self, node: int, sources: Sequence[StreamStage], netlist: Netlist) -> None:
        super().__init__(node, *sources)
        self.branches = {source: StageCrossing(netlist) for source in sources}

    def prune_outputs(self, live: set[int]) -> Iterable[int]:
        return [bit for branch in self.branches.values() for bit in branch.prune_outputs(live)]

    def add_parts(self, datapath: StreamDatapath, arrivals: Sequence[Cycles]) -> Cycles:
        cycles: Cycles = np.max(arrivals, axis=0)
        if any(np.ptp(cycles - branch_arrivals) for branch_arrivals in arrivals):
            cycles += FIFO_LATENCY
        for branch, branch_arrivals in zip(self.branches.values(), arrivals, strict=True):
            datapath.add_buffer(branch.wires, branch_arrivals, cycles)
        return cycles


class WindowReducer(StreamStage):
    """Computes ``reductions`` over each column of ``groups``, which lists some positions.

    The groups arrive one after another, or ``interleaving`` at a time: the columns of an image.
    """

    def __init__(
        self, node: int | None, source: StreamStage, groups: NDArray[np.intp], interleaving: int = 1
    ) -> None:
        super().__init__(node, source)
        self.groups, self.interleaving = groups, interleaving
        self.reductions: list[Reduction] = []

    def prune_outputs(self, live: set[int]) -> Iterable[int]:
        self.reductions = [
            reduction for reduction in self.reductions if live.intersection(reduction.bits)
        ]
        return [bit for reduction in self.reductions for bit in reduction.addend]

    def add_parts(self, datapath: StreamDatapath, arrivals: Sequence[Cycles]) -> Cycles:
        members = arrivals[0][self.groups]
        spans = (
            members[0, :: self.interleaving],
            members[-1, self.interleaving - 1 :: self.interleaving] + 1,
        )
        busy = np.concatenate(list(map(np.arange, *spans, strict=True)))
        enable = datapath.control.make_signal(members, among=busy)
        first = datapath.control.make_signal(members[0], among=members)
        lag = self.interleaving - 1
        line = datapath.add_taps(
            ((bit, lag) for reduction in self.reductions for bit in reduction.bits), enable
        )
        for reduction in self.reductions:
            datapath.add_part(
                Accumulator(reduction, [line[bit, lag] for bit in reduction.bits], enable, first)
            )
        ends: Cycles = members[-1] + 1
        return ends


class Serializer(StreamStage):
    """Presents position ``k`` for ``time_slots[k]`` cycles, beside each time slot's ROM word."""

    def __init__(
        self, node: int, source: StreamStage, time_slots: Cycles, netlist: Netlist
    ) -> None:
        super().__init__(node, source)
        self.time_slots, self.min_period = time_slots, int(time_slots.sum())
        self.values = StageCrossing(netlist)
        self.columns: dict[int, NDArray[np.bool_]] = {}

    def prune_outputs(self, live: set[int]) -> Iterable[int]:
        self.columns = {bit: column for bit, column in self.columns.items() if bit in live}
        return self.values.prune_outputs(live)

    def add_parts(self, datapath: StreamDatapath, arrivals: Sequence[Cycles]) -> Cycles:
        word_arrivals = arrivals[0][self.time_slots > 0]
        time_slots = self.time_slots[self.time_slots > 0]
        starts = datapath.control.schedule_jobs(word_arrivals + 1, time_slots)
        if datapath.find_delay_length(word_arrivals, starts, time_slots) is None:
            starts += FIFO_LATENCY - 1
        datapath.add_buffer(self.values.wires, word_arrivals, starts, time_slots)
        depth = self.min_period
        cycles: Cycles = np.repeat(
            starts + time_slots - np.cumsum(time_slots), time_slots
        ) + np.arange(depth)
        if self.columns:
            rom = Rom.for_target(datapath.target, np.array([*self.columns.values()]))
            reader = datapath.add_counter(depth, cycles - 1)
            datapath.add_part(WeightRom([*self.columns], reader, rom))
        return cycles
