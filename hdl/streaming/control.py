"""The control signals. Cycle 0 of a frame is the enabled cycle that accepts its first pixel."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
from numpy.typing import ArrayLike, NDArray

from binsum.hdl.cost_model import CostTag
from binsum.hdl.netlist.logic import build_lookup
from binsum.hdl.netlist.netlist import Netlist
from binsum.hdl.netlist.pipeline import cut_pipeline
from binsum.hdl.schedule import Schedule
from binsum.hdl.streaming.parts import LogicBlock

# Increasing cycle indices that span less than a period. They repeat with every frame.
Cycles = NDArray[np.int64]

DONT_CARE = -1


class ControlSchedule:
    """Control bits that repeat every ``period`` cycles.

    Each is a register that is decoded from one counter, the phase. The phase counts in rows of
    ``radix`` cycles, because most control signals of an image repeat from row to row.
    """

    def __init__(self, period: int, radix: int, literals: Iterator[int]) -> None:
        self.period, self.radix, self.literals = period, radix, literals
        self.tables: dict[int, NDArray[np.int8]] = {}
        self._known: dict[bytes, int] = {}
        self.column = list(islice(literals, (radix - 1).bit_length()))
        self.row_count = -(-period // radix)
        self.row = list(islice(literals, (self.row_count - 1).bit_length()))
        self.starts, self.ends = self.make_signal(0), self.make_signal(period - 1)
        self.row_ends = self.make_signal([*range(radix - 1, period, radix), period - 1])

    def make_signal(self, high: ArrayLike, among: ArrayLike | None = None) -> int:
        """Return a bit that is 1 in the cycles ``high``, and otherwise 0 (only ``among`` those)."""
        table = np.full(self.period, 0 if among is None else DONT_CARE, np.int8)
        if among is not None:
            table[np.mod(among, self.period)] = 0
        table[np.mod(high, self.period)] = 1
        if 0 not in table or 1 not in table:
            return int(1 in table)
        literal = self._known.setdefault(table.tobytes(), next(self.literals))
        self.tables[literal] = table
        return literal

    def schedule_jobs(self, earliest: Cycles, durations: Cycles) -> Cycles:
        """Return the earliest starts of sequential jobs that follow those of the previous frame."""
        twice = np.concatenate([earliest - self.period, earliest])
        before = np.cumsum(np.tile(durations, 2)) - np.tile(durations, 2)
        starts: Cycles = np.maximum.accumulate(twice - before) + before
        return starts[len(earliest) :]

    def count_events_before(self, events: Cycles, cycles: Cycles) -> Cycles:
        """Return the number of ``events`` before each cycle, counting on through later frames."""
        frames, rest = np.divmod(cycles - events[0], self.period)
        counts: Cycles = frames * len(events) + np.searchsorted(events, rest + events[0])
        return counts

    def build_decoder(self, schedule: Schedule) -> LogicBlock:
        """Return the logic from the phase to the next value of each control bit."""
        # Its own nets are numbered after all others.
        netlist = Netlist(schedule.target, next(self.literals) // 2)
        phase = [*self.column, *self.row]
        rows, columns = np.divmod(np.arange(self.period), self.radix)
        next_values = {}
        with netlist.tag_cells(CostTag(None, "control")):
            for literal, table in self.tables.items():
                entries = np.full(1 << len(phase), DONT_CARE, np.int8)
                entries[rows << len(self.column) | columns] = np.roll(table, -1)
                known = [None if entry == DONT_CARE else entry for entry in entries.tolist()]
                next_values[literal] = netlist.add_lut(build_lookup(netlist, phase, known))
        cells = netlist.find_live_cells(next_values.values())
        return LogicBlock(
            next_values, cells, cut_pipeline(cells, Schedule(schedule.family, stages=0))
        )
