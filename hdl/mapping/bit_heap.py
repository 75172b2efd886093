"""Builds the compressor tree that adds up a bit heap."""

from collections import deque
from collections.abc import Sequence
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from binsum.hdl.mapping import compressor_tree
from binsum.hdl.netlist.cells import BooleanFunction
from binsum.hdl.netlist.logic import FALSE, combine_functions
from binsum.hdl.netlist.netlist import Netlist
from binsum.hdl.targets import Target

# The LUTs that are spent to save one level of chains.
LEVEL_COST = 1.0
# Bits that arrive more than this many levels before the last one are treated alike.
ARRIVAL_LEVELS = 2

# Literals, by polarity and column, the earliest first.
Pools = list[list[deque[int]]]


def compress_heap(
    netlist: Netlist,
    columns: Sequence[Sequence[int]],
    constant: int,
    *,
    unused_bits: int,
    avoid_inverted: bool,
    trials: int,
    first_open_column: int | None = None,
) -> list[list[int]]:
    """Return columns of at most one literal, with the same sum as ``columns`` plus ``constant``.

    The lowest ``unused_bits`` bits of the sum are undefined. ``avoid_inverted`` gives inverted
    result bits a cost. With ``first_open_column``, the upper columns may keep several literals,
    provided that one LUT can read all of them from the lowest such column (or from
    ``first_open_column``) upwards, and any lower bit that is used.
    """
    width, levels = len(columns), netlist.levels
    ones = [constant >> column & 1 for column in range(width)]
    if all(len(bits) + one < 2 for bits, one in zip(columns, ones, strict=True)):
        return [[*bits, *[1] * one] for bits, one in zip(columns, ones, strict=True)]
    early = max(levels[bit >> 1] for bits in columns for bit in bits) - ARRIVAL_LEVELS
    arrivals = [[[0] * width, [0] * width] for _ in range(ARRIVAL_LEVELS + 1)]
    pools: Pools = [[deque() for _ in columns] for _ in range(2)]
    for column, bits in enumerate(columns):
        for bit in sorted(bits, key=lambda bit: levels[bit >> 1]):
            pools[bit & 1][column].append(bit)
            arrivals[max(levels[bit >> 1] - early, 0)][bit & 1][column] += 1
    target, carry = netlist.target, netlist.target.carry
    heights, chains = np.array(arrivals), describe_chains(target, width)
    readers = (width, 0) if first_open_column is None else (first_open_column, target.lut_inputs)
    costs = (float(avoid_inverted), carry.group_cost, LEVEL_COST)
    steps = compressor_tree.plan_compressor_tree(
        heights, np.array(ones), *chains, unused_bits, *readers, *costs, trials
    )
    for step in steps.tolist():
        for column, bit in build_chain(netlist, step, pools, ones):
            pool = pools[step[compressor_tree.POLARITY][0]][column]
            # The plan expects bits of later levels to come after this one.
            index = len(pool)
            while index and levels[pool[index - 1] >> 1] > levels[bit >> 1]:
                index -= 1
            pool.insert(index, bit)
    return [
        [*bits, *inverted, *[1] * one] for bits, inverted, one in zip(*pools, ones, strict=True)
    ]


@cache
def describe_chains(
    target: Target, width: int
) -> tuple[NDArray[np.float64], NDArray[np.int64], int, bool]:
    """Return the kernels' ``overheads``, ``counters``, ``group_positions`` and ``fused``."""
    carry = target.carry
    overheads = _compute_chain_overheads(target, width)
    return overheads, np.array(carry.counters, np.int64), carry.group_positions, carry.fused


def _compute_chain_overheads(target: Target, width: int) -> NDArray[np.float64]:
    """Return a chain's cost beyond one LUT per position, by its number of outputs."""
    outputs = np.arange(width + 1.0)
    cells = np.ceil(outputs / target.carry.cell_positions)
    chained = target.carry.group_cost * np.ceil(outputs / target.carry.group_positions)
    if target.carry.cell_has_luts:
        chained += cells * target.carry.cell_positions - outputs + 1
    return np.where(outputs < target.carry.min_width, outputs - 1, chained)


def build_chain(
    netlist: Netlist, step: list[list[int]], pools: Pools, ones: list[int]
) -> list[tuple[int, int]]:
    """Build ``step`` from ``pools`` and ``ones``, and return its outputs as (column, literal)."""
    polarity, outputs = step[compressor_tree.POLARITY][0], step[compressor_tree.OUTPUT]

    def take_wired_bit(kind: int, column: int) -> int:
        if kind == compressor_tree.BIT:
            return pools[polarity][column].popleft() ^ polarity
        ones[column] -= kind == compressor_tree.ONE
        return (kind == compressor_tree.ONE) ^ polarity

    operand: list[BooleanFunction] = []
    for start, counter in enumerate(step[compressor_tree.COUNTER]):
        if not counter:
            continue
        low, high, count = netlist.target.carry.counters[counter - 1]
        span = range(start, min(start + count, len(ones)))
        inputs = tuple(
            [
                pools[sign][column].popleft()
                for column in span[:2]
                for sign in (0, 1)
                for _ in range(step[compressor_tree.TAKEN + sign][column])
            ]
        )
        constant = 0
        for column in span:
            if step[compressor_tree.ABSORBED][column]:
                constant, ones[column] = constant + (1 << (column - start)), 0
        for column, (used, table) in zip(
            span, _compute_counter_tables(low, high, constant, polarity), strict=False
        ):
            if outputs[column]:
                operand.append(BooleanFunction(inputs[:used], table))
    first, width = outputs.index(1), sum(outputs)
    direct = [
        take_wired_bit(step[compressor_tree.DIRECT][first + k], first + k)
        for k in range(len(operand))
    ]
    carry_in = take_wired_bit(step[compressor_tree.CARRY_IN][first], first)
    add = (
        netlist.add_chain
        if width >= netlist.target.carry.min_width
        else partial(_add_in_luts, netlist)
    )
    bits = add(direct, operand, carry_in, width)
    return [(column, bit ^ polarity) for column, bit in enumerate(bits, first)]


@cache
def _compute_counter_tables(
    low: int, high: int, constant: int, polarity: int
) -> list[tuple[int, int]]:
    """Return each counter output's number of inputs and truth table."""
    tables = []
    for index in range(3):
        used = low + high if index else low
        totals = (
            constant + (row % (1 << low)).bit_count() + 2 * (row >> low).bit_count()
            for row in range(1 << used)
        )
        table = sum((total >> index & 1 ^ polarity) << row for row, total in enumerate(totals))
        tables.append((used, table))
    return tables


def _add_in_luts(
    netlist: Netlist, direct: list[int], operand: list[BooleanFunction], carry_in: int, width: int
) -> list[int]:
    bits, carry = [], BooleanFunction.from_literal(carry_in)
    for take_wired_bit, function in zip([*direct, 0][:width], [*operand, FALSE], strict=False):
        parts = (BooleanFunction.from_literal(take_wired_bit), function, carry)
        bits.append(netlist.add_lut(combine_functions(netlist, lambda a, b, c: a ^ b ^ c, *parts)))
        carry = combine_functions(netlist, lambda a, b, c: a & b | c & (a | b), *parts)
    return bits
