"""A solver for input values that put chosen values on the pins of a design's lookups.

It knows three kinds of signal: input bits, comparators on an input, and tables. It treats any
other signal as a free variable, so that a solution which involves one may be wrong.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from random import Random
from typing import NamedTuple

from binsum.quant.design import Design, Lookup, Thresholds
from binsum.quant.design.analysis import resolve_channel

# The decisions that each restart of a search may make.
DECISION_LIMITS = (50, 100, 200, 2000)


class Bit(NamedTuple):
    """One bit of a channel in two's complement."""

    tensor: int
    channel: int
    bit_index: int = 0


class Clause(NamedTuple):
    """The address on ``pins`` must be the index of a 1 in ``allowed``."""

    pins: tuple[Bit, ...]
    allowed: int


class CodeSet(NamedTuple):
    """The integers from ``low`` to ``high`` whose bits in ``mask`` equal those of ``pattern``."""

    low: int
    high: int
    mask: int = 0
    pattern: int = 0

    def intersect_with(self, other: CodeSet) -> CodeSet | None:
        """Return the intersection, whose ``low`` is a member, or None if it is empty."""
        if (self.pattern ^ other.pattern) & self.mask & other.mask:
            return None
        mask, pattern = self.mask | other.mask, self.pattern | other.pattern
        low, high = max(self.low, other.low), min(self.high, other.high)
        while wrong_bits := (low ^ pattern) & mask:
            shift = wrong_bits.bit_length() - 1
            low = (low >> shift) + 1 << shift
        return CodeSet(low, high, mask, pattern) if low <= high else None


class _Assignment(NamedTuple):
    values: dict[Bit, int]
    codes: dict[int, CodeSet]  # By input index.
    clauses: list[Clause]

    def copy_state(self) -> _Assignment:
        return _Assignment(dict(self.values), dict(self.codes), list(self.clauses))


class LookupSolver:
    """``tables`` has, for the output of each lookup channel, the clause that makes it 1."""

    def __init__(self, design: Design, seed: int) -> None:
        self._design, self._random = design, Random(seed)
        self._decisions_left = 0
        self._feasible_pairs: dict[tuple[tuple[Bit, int], ...], bool] = {}
        self.tables: dict[Bit, Clause] = {}
        for tensor, node in enumerate(design.nodes, 1):
            for k, table in enumerate(node.tables if isinstance(node, Lookup) else ()):
                pins = (
                    Bit(*resolve_channel(design, node.sources[0], channel), bit_index)
                    for channel, bit_index in table.pins
                )
                self.tables[Bit(tensor, k)] = Clause(tuple(pins), table.contents)
        all_pins = sorted({pin for clause in self.tables.values() for pin in clause.pins})
        # For an input bit or a comparator: its input, and the codes that make it 0 and 1.
        self.leaves = {pin: leaf for pin in all_pins if (leaf := self._describe_leaf(pin))}

    def solve_address(
        self, table: Bit, address: int, clauses: Sequence[Clause] = ()
    ) -> dict[int, int] | None:
        """Return codes by input index that meet ``clauses`` and make ``table`` read ``address``.

        The other inputs may have any value. None means that there is no solution, or that the
        search reached ``DECISION_LIMITS``.
        """
        goals = [(pin, address >> k & 1) for k, pin in enumerate(self.tables[table].pins)]
        # Two tables that conflict do so for many addresses, and the full search is slow to see it.
        for first in (goal for goal in goals if goal[0] in self.tables):
            for second in goals:
                if (pair := (min(first, second), max(first, second))) not in self._feasible_pairs:
                    self._feasible_pairs[pair] = self._solve_goals(pair, ()) is not None
                if not self._feasible_pairs[pair]:
                    return None
        codes = self._solve_goals(goals, clauses)
        return None if codes is None else {index: each.low for index, each in codes.items()}

    def make_sensitivity_clause(self, reader: Bit, signal: Bit) -> Clause:
        """Return the clause under which inverting ``signal`` inverts the table ``reader``."""
        pins, contents = self.tables[reader]
        flip = sum(1 << k for k, pin in enumerate(pins) if pin == signal)
        inverted = sum((contents >> (row ^ flip) & 1) << row for row in range(1 << len(pins)))
        return Clause(pins, contents ^ inverted)

    def _describe_leaf(self, bit: Bit) -> tuple[int, tuple[CodeSet, CodeSet]] | None:
        design, (tensor, index, bit_index) = self._design, bit
        if not tensor:
            low, high = design.bounds[0][index]
            mask = 1 << bit_index
            return index, (CodeSet(low, high, mask, 0), CodeSet(low, high, mask, mask))
        node = design.nodes[tensor - 1]
        if not isinstance(node, Thresholds) or len(node.levels[index]) != 1:
            return None
        (level,) = node.levels[index]
        tensor, index = resolve_channel(design, node.sources[0], node.channels[index])
        if tensor:
            return None
        low, high = design.bounds[0][index]
        return index, (CodeSet(low, min(level - 1, high)), CodeSet(max(level, low), high))

    def _solve_goals(
        self, goals: Iterable[tuple[Bit, int]], clauses: Sequence[Clause]
    ) -> dict[int, CodeSet] | None:
        state = _Assignment({}, {}, list(clauses))
        if not all(self._assign_value(state, *goal) for goal in goals):
            return None
        for self._decisions_left in DECISION_LIMITS:
            codes = self._search_assignment(state.copy_state())
            if codes is not None or self._decisions_left:
                return codes
        return None

    def _assign_value(self, state: _Assignment, bit: Bit, value: int) -> bool:
        """Add ``bit == value`` to ``state``, and return whether that causes no conflict."""
        if bit in state.values:
            return state.values[bit] == value
        state.values[bit] = value
        if leaf := self.leaves.get(bit):
            index, required = leaf[0], leaf[1][value]
            codes = state.codes.get(index, required).intersect_with(required)
            if codes is None:
                return False
            state.codes[index] = codes
        elif table := self.tables.get(bit):
            state.clauses.append(table if value else Clause(table.pins, ~table.allowed))
        return True

    def _search_assignment(self, state: _Assignment) -> dict[int, CodeSet] | None:
        """Backtrack over the pins of the clause that has the fewest allowed addresses left."""
        while True:
            open_clauses = []
            for clause in state.clauses:
                possible = _mask_addresses(clause.pins, state.values)
                if not possible & clause.allowed:
                    return None
                if possible & ~clause.allowed:
                    open_clauses.append((possible & clause.allowed, clause))
            if not open_clauses:
                return state.codes
            state.clauses[:] = [clause for _, clause in open_clauses]
            allowed, (pins, _) = min(open_clauses, key=lambda each: each[0].bit_count())
            choices = [
                (pin, [value for value in (0, 1) if allowed & masks[value]])
                for pin, masks in zip(pins, _get_pin_masks(len(pins)), strict=True)
                if pin not in state.values
            ]
            self._random.shuffle(choices)
            pin, values = min(choices, key=lambda choice: len(choice[1]))
            self._random.shuffle(values)
            if len(values) == 2:
                if not self._decisions_left:
                    return None
                self._decisions_left -= 1
                branch = state.copy_state()
                if self._assign_value(branch, pin, values[0]) and (
                    (codes := self._search_assignment(branch)) is not None
                ):
                    return codes
            if not self._assign_value(state, pin, values[-1]):
                return None


def _mask_addresses(pins: Sequence[Bit], values: Mapping[Bit, int]) -> int:
    """Return a 1 for each address on ``pins`` that agrees with ``values``."""
    possible = (1 << (1 << len(pins))) - 1
    for pin, masks in zip(pins, _get_pin_masks(len(pins)), strict=True):
        if pin in values:
            possible &= masks[values[pin]]
    return possible


@cache
def _get_pin_masks(pin_count: int) -> list[list[int]]:
    """Return, for each pin and each of its values, a 1 for each address in which it has that."""
    addresses = range(1 << pin_count)
    return [
        [sum(1 << row for row in addresses if row >> k & 1 == value) for value in (0, 1)]
        for k in range(pin_count)
    ]
