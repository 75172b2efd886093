"""The logic that detects an input outside its operating range.

The result is an OR of many narrow terms. A bound's leading bits each give a term of one or two
inputs, its trailing zeros or ones give none, and only the bits between them are compared.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import NamedTuple

from binsum.hdl.cost_model import RANGE_CHECK_TAG
from binsum.hdl.interface import Slot
from binsum.hdl.netlist.cells import BooleanFunction
from binsum.hdl.netlist.logic import FALSE, TRUE, build_lookup, combine_functions
from binsum.hdl.netlist.netlist import Netlist

# Each level of the OR tree defers at most one in this many LUTs, to fill their spare inputs with
# the outputs of the others. Deferring more would save few LUTs, and make the tree deeper.
DEFERRAL_RATIO = 3


class _Column(NamedTuple):
    """One bit of a field in offset binary, and the same bit of its two bounds."""

    bit: BooleanFunction
    low: BooleanFunction
    high: BooleanFunction


def build_range_check(
    netlist: Netlist, slots: Iterable[Slot], *, beats: int = 1, beat_index: Sequence[int] = ()
) -> int:
    """Return the literal that is 1 if a field of the current beat is outside its range.

    Bit ``k`` of the beat is the net ``k + 1``. ``beat_index`` has the literals of the beat's index,
    which is below ``beats``. Fields of one format and position in different beats share a
    comparator, whose bounds are looked up by that index.
    """
    lanes: dict[tuple[int, int, bool], dict[int, Slot]] = defaultdict(dict)
    for slot in slots:
        if slot.needs_range_check:
            lanes[slot.lsb, slot.bits, slot.signed][slot.beat] = slot
    with netlist.tag_cells(RANGE_CHECK_TAG):
        terms_by_beats: dict[frozenset[int], list[BooleanFunction]] = defaultdict(list)
        for lane in lanes.values():
            columns = _build_columns(netlist, lane, beat_index)
            terms_by_beats[frozenset(lane)] += _build_terms(netlist, columns)
        terms = []
        for used_beats, lane_terms in terms_by_beats.items():
            entries = [k in used_beats if k < beats else None for k in range(1 << len(beat_index))]
            is_used = build_lookup(netlist, beat_index, entries)
            violation = _build_or_tree(netlist, lane_terms)
            terms.append(combine_functions(netlist, int.__and__, is_used, violation))
        return netlist.add_lut(_build_or_tree(netlist, terms))


def _build_columns(
    netlist: Netlist, lane: dict[int, Slot], beat_index: Sequence[int]
) -> list[_Column]:
    """Return the columns of the slots that ``lane`` has by beat, least significant first."""
    slot = next(iter(lane.values()))
    bounds = {beat: [code - slot.low for code in each.range_codes] for beat, each in lane.items()}

    def build_bound_bit(side: int, bit_index: int) -> BooleanFunction:
        entries = [
            bounds[beat][side] >> bit_index & 1 if beat in bounds else None
            for beat in range(1 << len(beat_index))
        ]
        return build_lookup(netlist, beat_index, entries)

    literals = [2 * (slot.lsb + bit_index + 1) for bit_index in range(slot.bits)]
    literals[-1] ^= slot.signed
    return [
        _Column(BooleanFunction.from_literal(bit), build_bound_bit(0, k), build_bound_bit(1, k))
        for k, bit in enumerate(literals)
    ]


def _build_terms(netlist: Netlist, columns: list[_Column]) -> list[BooleanFunction]:
    """Return functions whose OR is whether the field in ``columns`` is outside its bounds."""
    columns, terms = [*columns], []
    # Every value in the range starts with the bounds' common prefix.
    while columns and columns[-1].low == columns[-1].high:
        column = columns.pop()
        terms.append(combine_functions(netlist, int.__xor__, column.bit, column.low))
    # Bounds of the forms 011... and 100... are followed by a sign extension of the first bit.
    if columns and columns[-1][1:] == (FALSE, TRUE):
        while len(columns) > 1 and columns[-2][1:] == (TRUE, FALSE):
            pair = columns.pop(-2).bit, columns[-1].bit
            terms.append(combine_functions(netlist, lambda one, other: ~(one ^ other), *pair))

    def compare_bits(left: int, right: int, is_rest_greater: int) -> int:
        return left & ~right | ~(left ^ right) & is_rest_greater

    above = below = FALSE
    for bit, low, high in columns:
        above = combine_functions(netlist, compare_bits, bit, high, above)
        below = combine_functions(netlist, compare_bits, low, bit, below)
    return [*terms, above, below]


def _build_or_tree(netlist: Netlist, terms: Iterable[BooleanFunction]) -> BooleanFunction:
    """Return the OR of ``terms`` as a function that fits a LUT, and has none yet."""
    functions = _pack_terms(netlist, terms)
    while len(functions) > 1:
        functions.sort(key=lambda function: len(function.inputs))
        spare_count = sum(len(each.inputs) < netlist.target.lut_inputs for each in functions)
        deferred_count = min(spare_count, -(-len(functions) // DEFERRAL_RATIO))
        outputs = map(netlist.add_lut, functions[deferred_count:])
        functions = _pack_terms(
            netlist, [*functions[:deferred_count], *map(BooleanFunction.from_literal, outputs)]
        )
    return functions[0] if functions else FALSE


def _pack_terms(netlist: Netlist, terms: Iterable[BooleanFunction]) -> list[BooleanFunction]:
    """Merge ``terms`` into few functions that each fit a LUT, by first-fit decreasing.

    Terms with common inputs are merged first, since they take fewer inputs together.
    """
    lut_inputs = netlist.target.lut_inputs

    def merge_terms(*operands: BooleanFunction) -> BooleanFunction:
        return reduce(lambda a, b: combine_functions(netlist, int.__or__, a, b), operands)

    clusters: list[BooleanFunction] = []
    for term in terms:
        nets = {literal >> 1 for literal in term.inputs}
        previous = {literal >> 1 for literal in clusters[-1].inputs} if clusters else set()
        if nets & previous and len(nets | previous) <= lut_inputs:
            clusters[-1] = merge_terms(clusters[-1], term)
        elif term != FALSE:
            clusters.append(term)
    by_width: list[list[BooleanFunction]] = [[] for _ in range(lut_inputs + 1)]
    for cluster in reversed(clusters):
        by_width[len(cluster.inputs)].append(cluster)
    functions = []
    while any(by_width):
        members, spare_inputs = [], lut_inputs
        for width in reversed(range(lut_inputs + 1)):
            while by_width[width] and width <= spare_inputs:
                members.append(by_width[width].pop())
                spare_inputs -= width
        functions.append(merge_terms(*members))
    return functions
