"""Common-subexpression elimination across bit heaps, on integer arrays.

Two heaps *overlap* in the bits that both contain, at one column distance and with one relation of
signs. A chain that adds such bits is built once, and its outputs replace them in each heap.

The search starts from one heap, intersects its bits with one more heap after another, and plans the
best chain for each intersection. The chain with the highest gain is built first.
"""

import heapq
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binsum.hdl.mapping import compressor_tree
from binsum.support.kernels import inlined_kernel, strict_kernel

IndexArray = NDArray[np.int64]

HEAP, LITERAL, COLUMN = range(3)  # The columns of an entry. A consumed one has the heap -1.
MAX_DISTANCE = 7  # Heaps are never matched at a greater distance.
RELATIONS = 2 * (2 * MAX_DISTANCE + 1)
HEADROOM = 5  # Columns above the highest bit, so that no chain reaches the top column.
MIN_OVERLAP = 3  # Fewer bits cannot be compressed.
SEARCH_BREADTH = 8  # The largest overlaps of a heap that each search tries.
MAX_GROWTH = 4  # The search stops at this many new entries per original entry.


class _SharedChain(NamedTuple):
    """A chain on some of the entries in ``rows``, whose ``step`` starts in their column ``lowest``.

    ``keys`` has an encoded relation for each heap that uses the chain.
    """

    merit: float
    rows: IndexArray
    keys: IndexArray
    step: IndexArray
    lowest: int


@strict_kernel
def find_shared_chains(
    entries: IndexArray,
    levels: IndexArray,
    overheads: compressor_tree.Costs,
    counters: IndexArray,
    group_positions: int,
    fused: bool,
    bit_costs: compressor_tree.Costs,
    group_cost: float,
    max_level: int,
) -> tuple[IndexArray, list[tuple[IndexArray, IndexArray, IndexArray]]]:
    """Replace overlaps with the outputs of shared chains, until no chain has a gain.

    ``entries`` are sorted by their bit, and bit ``k`` is ready after ``levels[k]`` chains. No
    output exceeds ``max_level``. There is a round for each of ``bit_costs``: the LUTs that one bit
    costs in a heap.

    Return the remaining entries, and for each chain its step, the entries that it consumes, and its
    uses as rows ``(heap, lowest column, inverted)``. Its outputs are new bits, numbered in order.
    """
    count, bits, heaps = len(entries), len(levels), entries[:, HEAP].max() + 1
    entries = np.concatenate((entries, np.empty((MAX_GROWTH * count, 3), np.int64)))
    levels = np.concatenate((levels, np.empty(MAX_GROWTH * count, np.int64)))
    starts = np.zeros(len(levels) + 1, np.int64)  # Of each bit's entries.
    for row in range(count):
        starts[(entries[row, LITERAL] >> 1) + 1] = row + 1
    # Each heap's entries, the earliest first.
    members = [[0][:0] for _ in range(heaps)]
    for row in np.argsort(levels[entries[:count, LITERAL] >> 1], kind="mergesort"):
        members[entries[row, HEAP]].append(row)

    chains = []
    for bit_cost in bit_costs:
        # A heap's merit mostly falls as others consume its bits, so it is recomputed only at the
        # head of the queue.
        queue = [(-np.inf, heap) for heap in range(heaps)]
        while queue:
            heap = heapq.heappop(queue)[1]
            members[heap] = [
                row
                for row in members[heap]
                if entries[row, HEAP] >= 0 and levels[entries[row, LITERAL] >> 1] < max_level
            ]
            own_rows = np.array(members[heap])
            best = _search_overlaps(
                entries,
                starts,
                own_rows,
                heap,
                int(heaps),
                overheads,
                counters,
                group_positions,
                fused,
                bit_cost,
                group_cost,
            )
            outputs = np.flatnonzero(best.step[compressor_tree.OUTPUT])
            if best.merit <= 0 or count + len(outputs) * len(best.keys) > len(entries):
                continue
            heapq.heappush(queue, (-best.merit, heap))
            if queue[0][0] < -best.merit:
                continue
            inputs, uses = _consume_entries(entries, starts, best)
            level = levels[inputs[:, LITERAL] >> 1].max() + 1
            for column in outputs:
                for other, lowest, inverted in uses:
                    entries[count, HEAP], entries[count, COLUMN] = other, lowest + column
                    entries[count, LITERAL] = 2 * bits + (
                        best.step[compressor_tree.POLARITY, 0] ^ inverted
                    )
                    members[other].append(count)
                    count += 1
                levels[bits], starts[bits + 1] = level, count
                bits += 1
            chains.append((best.step, inputs, uses))
    return entries[:count][entries[:count, HEAP] >= 0], chains


@strict_kernel
def _search_overlaps(
    entries: IndexArray,
    starts: IndexArray,
    own_rows: IndexArray,
    heap: int,
    heaps: int,
    overheads: compressor_tree.Costs,
    counters: IndexArray,
    group_positions: int,
    fused: bool,
    bit_cost: float,
    group_cost: float,
) -> _SharedChain:
    """Return the best chain that the entries ``own_rows`` of ``heap`` can share."""
    best = _SharedChain(
        0.0, own_rows, own_rows, np.zeros((compressor_tree.STEP_ROWS, 0), np.int64), 0
    )
    path = np.full(heaps, heap * RELATIONS + 2 * MAX_DISTANCE)
    seeds = _count_overlaps(entries, starts, own_rows, path[:1], heaps)
    for _ in range(SEARCH_BREADTH):
        key = int(seeds.argmax())
        size, seeds[key], rows, uses = seeds[key], 0, own_rows.copy(), 1
        while size >= MIN_OVERLAP:
            rows = rows[: _filter_rows(entries, starts, rows, key)]
            path[uses] = key
            uses += 1
            counts = _count_overlaps(entries, starts, rows, path[:uses], heaps)
            key = int(counts.argmax())
            size = counts[key]
            if size < len(rows):
                merit, step, lowest = _plan_chain(
                    entries,
                    rows,
                    overheads,
                    counters,
                    group_positions,
                    fused,
                    uses,
                    bit_cost,
                    group_cost,
                )
                if merit > best.merit:
                    best = _SharedChain(merit, rows.copy(), path[:uses].copy(), step, lowest)
    return best


@inlined_kernel
def _encode_relation(entries: IndexArray, row: int, other: int) -> int:
    """Return the heap, distance and sign of ``other`` relative to ``row`` as one key, or -1."""
    heap, distance = entries[other, HEAP], entries[other, COLUMN] - entries[row, COLUMN]
    if heap < 0 or abs(distance) > MAX_DISTANCE:
        return -1
    inverted = entries[row, LITERAL] ^ entries[other, LITERAL]
    key: int = heap * RELATIONS + 2 * (distance + MAX_DISTANCE) + inverted
    return key


@strict_kernel
def _count_overlaps(
    entries: IndexArray, starts: IndexArray, rows: IndexArray, path: IndexArray, heaps: int
) -> IndexArray:
    """Return, by relation key, how many ``rows`` overlap with each heap that is not in ``path``."""
    counts = np.zeros(heaps * RELATIONS, np.int64)
    for row in rows:
        bit = entries[row, LITERAL] >> 1
        for other in range(starts[bit], starts[bit + 1]):
            key = _encode_relation(entries, row, other)
            if key >= 0:
                counts[key] += 1
    for key in path:
        for relation in range(RELATIONS):
            counts[key - key % RELATIONS + relation] = 0
    return counts


@strict_kernel
def _find_partner(entries: IndexArray, starts: IndexArray, row: int, key: int) -> int:
    bit = entries[row, LITERAL] >> 1
    for other in range(starts[bit], starts[bit + 1]):
        if _encode_relation(entries, row, other) == key:
            return other
    return -1


@strict_kernel
def _filter_rows(entries: IndexArray, starts: IndexArray, rows: IndexArray, key: int) -> int:
    """Move the rows that are in the overlap ``key`` to the front, and return their count."""
    size = 0
    for row in rows:
        if _find_partner(entries, starts, row, key) >= 0:
            rows[size] = row
            size += 1
    return size


@strict_kernel
def _plan_chain(
    entries: IndexArray,
    rows: IndexArray,
    overheads: compressor_tree.Costs,
    counters: IndexArray,
    group_positions: int,
    fused: bool,
    uses: int,
    bit_cost: float,
    group_cost: float,
) -> tuple[float, IndexArray, int]:
    """Return the merit of the best chain on ``rows``, its step, and its first column."""
    lowest, highest = entries[rows[0], COLUMN], 0
    for row in rows:
        lowest, highest = min(lowest, entries[row, COLUMN]), max(highest, entries[row, COLUMN])
    width = highest - lowest + HEADROOM
    state = np.zeros((compressor_tree.STATE_ROWS, width), np.int64)
    step = np.zeros((compressor_tree.STEP_ROWS, width), np.int64)
    # Every column holds other bits too, so each output is one more bit to add.
    state[compressor_tree.TOTAL] = 2
    for row in rows:
        state[
            compressor_tree.READY + (entries[row, LITERAL] & 1), entries[row, COLUMN] - lowest
        ] += 1
    gains = np.empty((2, width + 1, group_positions))
    backpointers = np.empty(gains.shape, np.int64)
    values = np.full(width, uses * bit_cost)
    unused_bits: Any = np.int64(0)  # A literal 0 would make Numba compile a second time.
    luts = compressor_tree.find_best_chain(
        state, step, backpointers, gains, counters, fused, unused_bits, values, group_cost, 0.0
    )
    if luts < 0:
        return 0.0, step, lowest
    cost = luts + overheads[compressor_tree.apply_chain(state, step)]
    removed = uses * (2 * width - state[compressor_tree.TOTAL].sum())
    # Between the total gain and the gain per bit: a large chain consumes bits that other chains
    # could use.
    return (bit_cost * removed - cost) / max(removed, 1) ** 0.5, step, lowest


@strict_kernel
def _consume_entries(
    entries: IndexArray, starts: IndexArray, choice: _SharedChain
) -> tuple[IndexArray, IndexArray]:
    """Remove the earliest entries that fill a chain from its heaps. Return its inputs and uses."""
    step = choice.step
    required = step[compressor_tree.TAKEN : compressor_tree.TAKEN + 2].copy()
    for column in range(step.shape[1]):
        for wire in (compressor_tree.DIRECT, compressor_tree.CARRY_IN):
            required[step[compressor_tree.POLARITY, 0], column] += (
                step[wire, column] == compressor_tree.BIT
            )
    inputs, count = np.zeros((required.sum(), 3), np.int64), 0
    for row in choice.rows:
        literal, column = entries[row, LITERAL], entries[row, COLUMN] - choice.lowest
        if required[literal & 1, column]:
            required[literal & 1, column] -= 1
            inputs[count, LITERAL], inputs[count, COLUMN] = literal, column
            count += 1
            for key in choice.keys:
                entries[_find_partner(entries, starts, row, key), HEAP] = -1
    uses = np.empty((len(choice.keys), 3), np.int64)
    for use, key in enumerate(choice.keys):
        lowest = choice.lowest + key % RELATIONS // 2 - MAX_DISTANCE
        uses[use, 0], uses[use, 1], uses[use, 2] = key // RELATIONS, lowest, key & 1
    return inputs, uses
