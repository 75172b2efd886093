"""Allocation of a design's cells to layers, units and lanes, and their control stores."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from graphlib import TopologicalSorter
from itertools import accumulate, pairwise
from typing import NamedTuple

from binsum.hdl.folded.cells import CellView, FoldedCell, LinearForm
from binsum.hdl.folded.control_store import ControlStore
from binsum.hdl.folded.layers import LANE_CYCLES, ROM_CYCLES, Bank, FoldedLayer, Lane, NeuronUnit
from binsum.hdl.folded.microcode import CellProgram, Workload, allocate_lanes, plan_cell
from binsum.hdl.interface import Port
from binsum.hdl.targets.memories import Memories
from binsum.quant.design import Axis, Bounds, Geometry, Integers
from binsum.support.errors import BinsumError

Source = tuple[Bank, Geometry]
Columns = dict[Hashable, Sequence[int | None]]


class _Location(NamedTuple):
    bank: Bank
    unit: NeuronUnit
    word: int


class CellGraph:
    """The cells that the scores depend on, in groups that can each be a layer."""

    def __init__(self, scores: Sequence[FoldedCell]) -> None:
        self.scores = scores
        self.unused_bits: dict[
            FoldedCell, int
        ] = {}  # The low bits that no view reads, and none stores.
        reads: dict[FoldedCell, list[FoldedCell]] = {}
        pending = list(scores)
        while pending:
            cell = pending.pop()
            reads[cell] = [view.cell for view, _ in cell.form.terms]
            for view, _ in cell.form.terms:
                if view.cell not in self.unused_bits:
                    pending.append(view.cell)
                self.unused_bits[view.cell] = min(
                    self.unused_bits.get(view.cell, view.shift), view.shift
                )
        depths: dict[FoldedCell, int] = {}
        for cell in TopologicalSorter(reads).static_order():
            depths[cell] = max((depths[other] for other in reads[cell]), default=0) + (
                not cell.inputs
            )
        groups = defaultdict(list)
        for cell in self.unused_bits:
            if not cell.inputs:
                groups[depths[cell], cell.form.positions, cell.operation == "maximum"].append(cell)
        self.inputs = sorted(
            (cell for cell in self.unused_bits if cell.inputs), key=lambda c: c.inputs
        )
        self.hidden = [_sort_by_size(groups[key]) for key in sorted(groups)]

    @property
    def min_interval(self) -> int:
        """The interval with a unit per cell and a lane per addend. Only products take longer."""
        cells = (cell for group in [self.inputs, *self.hidden] for cell in group)
        return max((cell.form.positions * (1 + cell.gate_bits) for cell in cells), default=1)


def _sort_by_size(cells: Sequence[FoldedCell]) -> list[FoldedCell]:
    """Units run in lockstep, so put cells of similar size together, and cells of the same sum."""
    firsts: dict[int, int] = {}
    for cell in cells:
        firsts.setdefault(id(cell.form.terms), len(firsts))
    return sorted(cells, key=lambda cell: (len(cell.form.terms), firsts[id(cell.form.terms)]))


@cache
def _get_identity_geometry(positions: int) -> Geometry:
    return Geometry(columns=Axis(size=positions))


@dataclass(frozen=True)
class _LayerPlan:
    """One allocation of a layer: each unit's cells, workload and lanes, and each row's steps."""

    cells: list[list[FoldedCell | None]]
    workloads: list[Workload[Source]]
    lanes: list[Integers]
    steps: Integers

    @property
    def has_scaler(self) -> bool:
        return any(
            program.has_scaler for workload in self.workloads for program in workload.programs
        )

    @property
    def cost(self) -> float:
        """Lanes times steps. A unit's scaler counts as half a lane."""
        lanes = sum(int(counts.sum()) + self.has_scaler / 2 for counts in self.lanes)
        return lanes * int(self.steps.sum())


class FoldedProgram:
    """The layers that accept a sample from ``port`` every ``interval`` cycles.

    The last layer's unused slots compute ``filler``. ``latency`` ends with its last result.
    """

    def __init__(
        self, graph: CellGraph, port: Port, interval: int, memories: Memories, *, filler: int
    ) -> None:
        self.graph, self.interval, self.memories = graph, interval, memories
        self.locations: dict[FoldedCell, _Location] = {}
        self.layers = [
            self._plan_input_stage(port),
            *(self._plan_layer(cells) for cells in graph.hidden),
        ]
        self.layers.append(
            self._plan_layer(
                graph.scores, FoldedCell(LinearForm((), filler, Bounds(filler, filler), 1))
            )
        )
        # Each layer starts so that its first read comes a cycle after the last write before it.
        starts = [1 - port.beats]
        for layer in self.layers[:-1]:
            starts.append(starts[-1] + layer.cycles + layer.delay - ROM_CYCLES)
        timeline = list(zip(self.layers, starts, strict=True))
        first_writes = {b: start + layer.delay for layer, start in timeline for b in layer.banks}
        for layer, start in timeline:
            last_read = start + layer.cycles - 1 + ROM_CYCLES
            for lane in layer.lanes:
                lane.frames = (
                    1 << ((last_read - first_writes[lane.source]) // interval).bit_length()
                )
        self.latency = starts[-1] + self.layers[-1].cycles - 1 + self.layers[-1].delay

    def _plan_input_stage(self, port: Port) -> FoldedLayer:
        """Return a layer with a unit for each slot of a beat, or for each channel of an image."""
        slots: dict[int, list[list[FoldedCell | None]]] = defaultdict(list)
        for cell in self.graph.inputs:
            fields = [port.fields[index] for index in cell.inputs]
            if any(a.lsb != b.lsb or a.beat >= b.beat for a, b in pairwise(fields)):
                raise BinsumError(
                    "A folded image must arrive pixel by pixel and row by row, with each channel "
                    f"at one bit offset in its beats. The pinned field {fields[0].name!r} begins a "
                    "channel that does not. Pin only the format, such as u8."
                )
            rows = slots[fields[0].lsb]
            free = [row for row in rows if len(fields) == 1 and not row[fields[0].beat]]
            if not free:
                free.append([None] * port.beats)
                rows += free
            for field in fields:
                free[0][field.beat] = cell
        units = []
        columns: Columns = {"beat": [0] * port.beats}
        for lsb, cells in ((lsb, row) for lsb, rows in slots.items() for row in rows):
            unit = NeuronUnit(cells, lsb=lsb)
            formats = [port.fields[cell.inputs[0]] if cell else None for cell in cells]
            columns[unit, "mask"] = [field.high - field.low if field else None for field in formats]
            columns[unit, "sign"] = [-field.low if field else None for field in formats]
            columns |= self._encode_activation(unit, [0] * port.beats)
            units.append(unit)
        # An image's channels share words only if they arrive in the same beats.
        groups_by_beats: dict[tuple[bool, ...], list[NeuronUnit]] = defaultdict(list)
        image = any(cell.form.positions > 1 for cell in self.graph.inputs)
        for unit in units:
            groups_by_beats[tuple(map(bool, unit.cells)) if image else ()].append(unit)
        banks = []
        for group in (
            group for each in groups_by_beats.values() for group in self._group_into_words(each)
        ):
            write_rows = tuple(map(any, zip(*(unit.cells for unit in group), strict=True)))
            pitch = 1 if image else sum(write_rows)
            banks.append(
                self._locate_cells(Bank(group, write_rows, pitch, sum(write_rows) // pitch))
            )
            columns[banks[-1], "write"] = write_rows
        return FoldedLayer(units, banks, ControlStore(columns))

    def _group_into_words(self, units: Sequence[NeuronUnit]) -> list[list[NeuronUnit]]:
        """Split ``units`` into groups of similar size whose results each fit a block RAM's word."""
        max_units = max(self.memories.max_word_bits // max(unit.bits for unit in units), 1)
        count = -(-len(units) // max_units)
        return [list(units[first::count]) for first in range(count)]

    def _locate_cells(self, bank: Bank) -> Bank:
        """Record the location of each of the bank's cells, for the layers that read them."""
        for unit in bank.units:
            for cell, word in zip(unit.cells, accumulate(bank.write_rows, initial=0), strict=False):
                if cell:
                    self.locations.setdefault(cell, _Location(bank, unit, word))
        return bank

    def _plan_layer(
        self, cells: Sequence[FoldedCell], filler: FoldedCell | None = None
    ) -> FoldedLayer:
        positions = cells[0].form.positions
        budget = self.interval // positions
        # With fewer than two steps for a row, most lanes would mostly idle.
        count = min(-(-2 * len(cells) // budget), len(cells))
        while not (plans := self._list_plans(cells, count, budget, filler)):
            count = min(2 * count, len(cells))
        plan = min(plans, key=lambda plan: plan.cost)
        units, lengths = [], plan.steps.tolist()
        rows: Columns = {}
        steps: Columns = {"ends": [step == n - 1 for n in lengths for step in range(n)]}
        for unit_cells, workload, counts in zip(
            plan.cells, plan.workloads, plan.lanes, strict=True
        ):
            unit = NeuronUnit(unit_cells)
            lanes = {
                source: [Lane(*source) for _ in range(count)]
                for source, count in zip(workload.sources, counts, strict=True)
            }
            unit.lanes = [lane for group in lanes.values() for lane in group]
            steps |= self._encode_steps(
                unit, lanes, workload.programs, lengths, has_scaler=plan.has_scaler
            )
            rows |= self._encode_activation(
                unit, [program.correction for program in workload.programs]
            )
            units.append(unit)
        maximum = cells[0].operation == "maximum"
        write_rows = (True,) * len(lengths)
        groups = [] if filler else self._group_into_words(units)
        return FoldedLayer(
            units,
            [
                self._locate_cells(Bank(group, write_rows, len(write_rows), positions))
                for group in groups
            ],
            ControlStore(rows),
            ControlStore(steps),
            positions,
            maximum,
            plan.has_scaler,
            is_output=bool(filler),
            lane_cycles=LANE_CYCLES + self.memories.slow_reads,
        )

    def _list_plans(
        self, cells: Sequence[FoldedCell], count: int, budget: int, filler: FoldedCell | None
    ) -> list[_LayerPlan]:
        """Return the plans in which ``count`` units meet ``budget``, without and with a scaler."""
        padded = [*cells, *[filler] * (-len(cells) % count)]
        cells_by_unit = [padded[unit::count] for unit in range(count)]
        odd = any(abs(weight).bit_count() > 1 for cell in cells for _, weight in cell.form.terms)
        plans = []
        for grouped in (False, True)[: 1 + odd]:
            workloads = [
                Workload(_plan_cells(unit_cells, grouped), self._get_source)
                for unit_cells in cells_by_unit
            ]
            if allocation := allocate_lanes(workloads, budget):
                plans.append(_LayerPlan(cells_by_unit, workloads, *allocation))
        return plans

    def _get_source(self, view: CellView) -> Source:
        bank = self.locations[view.cell].bank
        return bank, view.geometry or _get_identity_geometry(bank.positions)

    def _encode_steps(
        self,
        unit: NeuronUnit,
        lanes: dict[Source, list[Lane]],
        programs: Sequence[CellProgram],
        lengths: Sequence[int],
        *,
        has_scaler: bool,
    ) -> Columns:
        total = sum(lengths)
        restart, fresh, scaling = ([0] * total for _ in range(3))
        digit: list[int | None] = [None] * total
        slots: dict[Lane, list[tuple[CellView, int] | None]] = {
            k: [None] * total for k in unit.lanes
        }
        start = 0
        for program, length in zip(programs, lengths, strict=True):
            step, start = start, start + length
            fresh[step] = bool(program.groups)
            for group in program.groups:
                restart[step], end = group.restarts, step
                assigned: dict[Source, int] = defaultdict(int)
                for addend in group.addends:
                    source = self._get_source(addend[0])
                    time_slot, index = divmod(assigned[source], len(lanes[source]))
                    slots[lanes[source][index]][step + time_slot] = addend
                    assigned[source] += 1
                    end = max(end, step + time_slot)
                for step, shift in enumerate(group.shifts, end):
                    scaling[step], digit[step] = shift
                step = end + max(len(group.shifts), 1)
        columns: Columns = {(unit, "restart"): restart}
        if has_scaler:
            columns |= {(unit, "fresh"): fresh, (unit, "scaling"): scaling, (unit, "digit"): digit}
        for lane, addends in slots.items():
            read = {self.locations[view.cell].unit for view, _ in filter(None, addends)}
            lane.fields = [unit for unit in lane.source.units if unit in read]
            entries = [self._encode_addend(lane, addend) for addend in addends]
            names = dict.fromkeys(name for entry in entries for name in entry)
            columns |= {(lane, name): [entry.get(name) for entry in entries] for name in names}
        return columns

    def _encode_addend(self, lane: Lane, addend: tuple[CellView, int] | None) -> dict[str, int]:
        rows, columns = lane.geometry.rows, lane.geometry.columns
        padded = lane.geometry.padded
        if addend is None:
            # An idle lane shifts out all that it reads.
            return {"right": lane.bits, "negative": 0} | ({"padding": 0} if padded else {})
        view, power = addend
        row, column = divmod(view.tap, columns.kernel)
        position = (row * rows.dilation - rows.before) * columns.size
        position += column * columns.dilation - columns.before
        return {
            "address": position * lane.source.pitch + self.locations[view.cell].word,
            "field": lane.fields.index(self.locations[view.cell].unit),
            "right": min(view.shift - self.graph.unused_bits[view.cell], lane.bits),
            "left": power.bit_length() - 1,
            "negative": power < 0,
            **({"padding": view.padding} if padded else {}),
            **({"row": row} if rows.padded else {}),
            **({"column": column} if columns.padded else {}),
        }

    def _encode_activation(self, unit: NeuronUnit, corrections: Sequence[int]) -> Columns:
        """Return the columns that turn each row's total into its result, and set ``unit.bits``."""
        half = 1 << (unit.width - 1)
        entries: list[dict[str, int]] = []
        tables: dict[tuple[int, ...], int] = {}
        for cell, correction in zip(unit.cells, corrections, strict=True):
            entries.append(entry := {})
            if cell:
                entry["offset"] = (cell.form.offset + correction + half) % (2 * half) - half
            if not cell or cell.top is None:
                continue
            unused_bits = self.graph.unused_bits[cell]
            unit.bits = max(unit.bits, (cell.high >> unused_bits).bit_length())
            entry["tabled"] = bool(cell.table)
            if cell.table:
                table = tuple(value >> unused_bits for value in cell.table)
                entry["base"], unused_bits = tables.setdefault(table, sum(map(len, tables))), 0
            entry["shift"] = min(cell.shift + unused_bits, unit.width)
            if unit.clips:
                entry["top"] = cell.top >> unused_bits
        if tables:
            unit.table = ControlStore({"entry": [value for table in tables for value in table]})
        names = dict.fromkeys(name for entry in entries for name in entry)
        return {(unit, name): [entry.get(name) for entry in entries] for name in names}


def _plan_cells(cells: Sequence[FoldedCell | None], grouped: bool) -> list[CellProgram]:
    """Plan each cell. One that has the terms of its predecessor reuses that total."""
    programs: list[CellProgram] = []
    for earlier, cell in pairwise([None, *cells]):
        if not cell:
            programs.append(CellProgram([]))
        elif earlier and earlier.form.terms is cell.form.terms:
            programs.append(CellProgram([], programs[-1].correction))
        else:
            programs.append(plan_cell(cell, grouped=grouped))
    return programs
