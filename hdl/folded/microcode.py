"""The steps that compute a cell, and the number of lanes that finish them within a budget.

A weight is an odd scale times a signed power of two. Lanes apply the power of two. Addends of one
odd scale form a group, and the groups enter one running sum in order of decreasing scale. After
each group, the running sum times the difference to the next scale is added to a total, at one
signed digit per cycle.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from binsum.hdl.folded.cells import CellView, FoldedCell
from binsum.quant.design import Integers
from binsum.quant.design.digits import to_signed_digits


class Scaling(IntEnum):
    """What a step does to the total with the shifted running sum."""

    NOTHING = 0
    ADD = 1
    SUBTRACT = 2
    GATED = 3  # Add if the next bit is set in the sum that preceded this run of gated steps.


class AddendGroup(NamedTuple):
    """Views with signed powers of two, and then the shifts that scale the running sum."""

    addends: Sequence[tuple[CellView, int]]
    shifts: Sequence[tuple[Scaling, int]]
    restarts: bool


@dataclass(frozen=True)
class CellProgram:
    """Hardware negates by inverting, which gives 1 too little. ``correction`` makes up for that."""

    groups: Sequence[AddendGroup]
    correction: int = 0

    @property
    def has_scaler(self) -> bool:
        """Whether the running sum alone is not the result."""
        return any(addend_group.shifts != [(Scaling.ADD, 0)] for addend_group in self.groups)


def plan_cell(cell: FoldedCell, *, grouped: bool) -> CellProgram:
    """Return the steps for ``cell``. Unless ``grouped``, weights are split into signed digits."""
    terms = cell.form.terms
    if cell.operation == "product":
        gates = [(Scaling.GATED, bit) for bit in range(cell.gate_bits)]
        return CellProgram(
            [
                AddendGroup(terms[:1], [], restarts=True),
                AddendGroup(terms[1:], gates, restarts=True),
            ]
        )
    members = defaultdict(list)
    for view, weight in terms:
        members[abs(weight) // (weight & -weight)].append((view, weight))
    groups: dict[int, list[tuple[CellView, int]]] = defaultdict(list)
    for scale, group in members.items():
        if grouped and len(group) > 1:
            groups[scale] += [(view, weight // scale) for view, weight in group]
        else:
            groups[1] += [(view, d) for view, weight in group for d in to_signed_digits(weight)]
    scales = sorted(groups, reverse=True) or [1]
    addend_groups: list[AddendGroup] = []
    correction = 0
    for scale, following in zip(scales, [*scales[1:], 0], strict=True):
        digits = to_signed_digits(scale - following)
        shifts = [(Scaling.ADD if d > 0 else Scaling.SUBTRACT, d.bit_length() - 1) for d in digits]
        addend_groups.append(AddendGroup(groups[scale], shifts, restarts=not addend_groups))
        correction += scale * sum(power < 0 for _, power in groups[scale])
        correction += sum(digit < 0 for digit in digits)
    return CellProgram(addend_groups, correction)


class Workload[Source: Hashable]:
    """The programs of one unit, one per row. A lane reads only one source."""

    def __init__(
        self, programs: Sequence[CellProgram], get_source: Callable[[CellView], Source]
    ) -> None:
        self.programs = programs
        addend_groups = [
            (row, addend_group)
            for row, program in enumerate(programs)
            for addend_group in program.groups
        ]
        columns: dict[Source, int] = {}
        indices = [
            (index, columns.setdefault(get_source(view), len(columns)))
            for index, (_, addend_group) in enumerate(addend_groups)
            for view, _ in addend_group.addends
        ]
        self.sources = list(columns)
        self.counts = np.zeros((len(addend_groups), len(columns)), np.int64)
        np.add.at(self.counts, tuple(np.array(indices, np.intp).reshape(-1, 2).T), 1)
        self.rows = np.array([row for row, _ in addend_groups], np.intp)
        self.waits = np.array(
            [max(len(addend_group.shifts) - 1, 0) for _, addend_group in addend_groups], np.int64
        )

    def count_lanes(self, load: float) -> Integers:
        """Return the lanes for each source, if one lane takes about ``load`` addends in total."""
        required: Integers = np.ceil(self.counts.sum(axis=0) / load).astype(np.int64)
        useful: Integers = self.counts.max(axis=0, initial=0)
        return np.minimum(required, useful)

    def count_steps(self, lanes: Integers) -> Integers:
        """Return the steps that each row takes."""
        steps = (-(-self.counts // lanes)).max(axis=1, initial=1) + self.waits
        return np.maximum(np.bincount(self.rows, steps, len(self.programs)).astype(np.int64), 1)


def allocate_lanes[Source: Hashable](
    workloads: Sequence[Workload[Source]], budget: int
) -> tuple[list[Integers], Integers] | None:
    """Find few lanes with which units in lockstep finish all rows in ``budget`` steps.

    Return each unit's lanes and each row's steps, or None if no number of lanes suffices.
    """

    def try_load(load: float) -> tuple[list[Integers], Integers]:
        lanes = [workload.count_lanes(load) for workload in workloads]
        cycles = np.array(list(map(Workload.count_steps, workloads, lanes, strict=True)), np.int64)
        return lanes, cycles.max(axis=0)

    feasible, infeasible = 1.0, budget + 1.0
    if try_load(feasible)[1].sum() > budget:
        return None
    while infeasible - feasible > 0.05:
        load = (feasible + infeasible) / 2
        if try_load(load)[1].sum() <= budget:
            feasible = load
        else:
            infeasible = load
    return try_load(feasible)
