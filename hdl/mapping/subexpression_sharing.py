"""Builds once the partial sums that several neurons have in common."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from binsum.hdl.mapping import compressor_tree
from binsum.hdl.mapping.arithmetic import ArithmeticBuilder
from binsum.hdl.mapping.bit_heap import Pools, build_chain, describe_chains
from binsum.hdl.mapping.common_subexpressions import (
    COLUMN,
    HEADROOM,
    HEAP,
    LITERAL,
    IndexArray,
    find_shared_chains,
)
from binsum.hdl.mapping.words import Word, make_constant, to_bit_heap
from binsum.hdl.netlist.netlist import Netlist
from binsum.quant.design import Bounds

# The search is quadratic, so it takes a layer in blocks of at most so many neurons and bits.
BLOCK_NEURONS, BLOCK_BITS = 64, 20_000
# The most chains on a path through the shared sums of a layer.
MAX_SHARED_LEVELS = 3

Terms = list[tuple[Word, int]]


def share_sums(
    arithmetic: ArithmeticBuilder, words: dict[int, Word], neurons: list[dict[int, int]]
) -> list[Terms]:
    """Return terms that add up to each neuron's weights times ``words``, both keyed by channel."""
    netlist = arithmetic.netlist
    unshared = [[(words[k], weight) for k, weight in weights.items()] for weights in neurons]
    if not arithmetic.sharing:
        return unshared
    sums: list[Terms] = []
    with netlist.tag_cells(netlist.tag._replace(kind="shared sums")):
        for start in range(0, len(neurons), BLOCK_NEURONS):
            heaps = [
                to_bit_heap(arithmetic.make_sum(terms))
                for terms in unshared[start:][:BLOCK_NEURONS]
            ]
            terms: list[Terms] = [[(make_constant(offset), 1)] for _, offset in heaps]
            for entries in _split_into_blocks([columns for columns, _ in heaps]):
                _build_shared_chains(netlist, entries, terms)
            sums += terms
    return sums


def _split_into_blocks(heaps: list[list[list[int]]]) -> Iterator[IndexArray]:
    """Yield the heaps' bits as entries for ``find_shared_chains``, in blocks of similar size."""
    rows = [
        (heap, literal, column)
        for heap, columns in enumerate(heaps)
        for column, literals in enumerate(columns)
        for literal in literals
    ]
    if rows:
        entries = np.array(sorted(rows, key=lambda row: row[LITERAL]))
        yield from np.array_split(entries, -(-len(rows) // BLOCK_BITS))


def _build_shared_chains(netlist: Netlist, entries: IndexArray, sums: list[Terms]) -> None:
    """Build the chains that ``entries`` share, and append the remaining bits to ``sums``."""
    nets, numbers = np.unique(entries[:, LITERAL] >> 1, return_inverse=True)
    entries[:, LITERAL] = 2 * numbers + (entries[:, LITERAL] & 1)
    bits = (2 * nets).tolist()
    levels = np.array([netlist.levels[net] for net in nets])
    target = netlist.target
    remaining, chains = find_shared_chains(
        entries,
        levels,
        *describe_chains(
            target, int(entries[:, COLUMN].max()) + (MAX_SHARED_LEVELS + 1) * HEADROOM
        ),
        np.array(target.costs.sharing_rounds),
        target.carry.group_cost,
        levels.max() + MAX_SHARED_LEVELS,
    )
    for chain, inputs, uses in chains:
        step, width = chain.tolist(), chain.shape[1]
        pools: Pools = [[deque() for _ in range(width)] for _ in range(2)]
        # Inverting the inputs gives the inverted outputs plus this constant.
        excess = 0
        for _, literal, column in inputs.tolist():
            pools[literal & 1][column].append(bits[literal >> 1] ^ (literal & 1))
            excess += 1 << column
        for column, literal in build_chain(netlist, step, pools, [0] * width):
            bits.append(literal ^ step[compressor_tree.POLARITY][0])
            excess -= 1 << column
        for heap, lowest, inverted in uses.tolist():
            sums[heap].append((make_constant(excess << lowest), inverted))
    for heap, literal, column in remaining[:, (HEAP, LITERAL, COLUMN)].tolist():
        bit = bits[literal >> 1] ^ (literal & 1)
        sums[heap].append((Word((bit,), 0, Bounds(0, 1)), 1 << column))
