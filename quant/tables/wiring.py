"""Kernels that choose a table's pins and entries to minimize the sum of deltas where it is 1."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from binsum.quant.tables.losses import Bits, Singles
from binsum.support.kernels import kernel

type Bytes = NDArray[np.uint8]
type Addresses = NDArray[np.uint16]
type Indices = NDArray[np.int64]

SHORTLIST_SIZE = 3
GROUP_ROWS = 15  # The largest count of a 4-bit counter.
GROUPS_PER_FLUSH = 17  # 17 * 15 is the largest count of an 8-bit counter.
LOW_BITS, LOW_NIBBLES = np.uint64(0x1111111111111111), np.uint64(0x0F0F0F0F0F0F0F0F)


class Signals(NamedTuple):
    """The one-bit signals of a batch, bit-packed in two layouts.

    With ``P`` planes, signal ``f`` of row ``r`` is bit ``f // P`` of ``planes[f % P, r]``.
    ``words`` is the transpose of ``planes`` as 64-bit words, with a last row of zeros.
    """

    planes: Bytes
    words: NDArray[np.uint64]


@kernel
def _transpose_planes(planes: Bytes) -> Bytes:
    plane_count, row_count = planes.shape
    result = np.zeros((row_count + 1, plane_count), np.uint8)
    for start in range(0, row_count, 64):
        for plane in range(plane_count):
            for row in range(start, min(start + 64, row_count)):
                result[row, plane] = planes[plane, row]
    return result


def create_signals(planes: Bytes) -> Signals:
    """Return both layouts of ``planes``, whose length must be a multiple of 8."""
    return Signals(planes, _transpose_planes(planes).view(np.uint64))


@kernel
def invert_signal(signals: Signals, signal: int, rows: NDArray[np.uint32]) -> None:
    bit, plane = divmod(signal, len(signals.planes))
    transposed = signals.words.view(np.uint8)
    for row in rows:
        signals.planes[plane, row] ^= 1 << bit
        transposed[row, plane] ^= 1 << bit


@kernel
def compute_addresses(planes: Bytes, pins: Indices, addresses: Addresses) -> None:
    """Set each row's address, whose bit ``k`` is signal ``pins[k]``."""
    addresses[:] = 0
    for pin in range(len(pins)):
        plane = planes[pins[pin] % len(planes)]
        mask, bit = np.uint8(1 << (pins[pin] // len(planes))), np.uint16(1 << pin)
        for row in range(len(addresses)):
            addresses[row] |= bit if np.uint8(plane[row] & mask) else np.uint16(0)


@kernel
def look_up_bits(entries: Bits, addresses: Addresses, bits: Bits) -> None:
    """Set ``bits`` to ``entries[addresses]``, with shifts, which vectorize."""
    packed = np.uint64(0)
    for address in range(len(entries)):
        packed |= np.uint64(entries[address]) << np.uint64(address)
    low, high = np.uint32(packed), np.uint32(packed >> np.uint64(32))
    for row in range(len(bits)):
        index = np.uint32(addresses[row])
        word = high if np.uint32(index & np.uint32(32)) else low
        bits[row] = np.uint32(word >> np.uint32(index & np.uint32(31))) & np.uint32(1)


@kernel
def _sample_rows(
    deltas: Singles, thresholds: Singles, sample_size: int, selected: NDArray[np.uint32]
) -> tuple[int, np.float32]:
    """Select each row with probability ``abs(delta) / unit``. Return their count and ``unit``."""
    total = np.float32(1e-20)
    for row in range(len(deltas)):
        total += abs(deltas[row])
    unit, count = np.float32(total / sample_size), np.uint64(0)
    for row in range(len(deltas)):
        selected[count] = row
        count += np.uint64(abs(deltas[row]) > unit * thresholds[row])
    return int(np.int64(count)), unit


@kernel
def _count_group(
    words: NDArray[np.uint64], rows: NDArray[np.uint32], counters: NDArray[np.uint64]
) -> None:
    """Add the signals of ``GROUP_ROWS`` rows to ``counters``, which hold a byte per signal."""
    for column in range(words.shape[1]):
        first = second = third = fourth = np.uint64(0)
        for index in range(GROUP_ROWS):
            word = words[rows[index], column]
            first += word & LOW_BITS
            second += word >> np.uint64(1) & LOW_BITS
            third += word >> np.uint64(2) & LOW_BITS
            fourth += word >> np.uint64(3) & LOW_BITS
        for bit, nibbles in enumerate((first, second, third, fourth)):
            counters[bit, column] += nibbles & LOW_NIBBLES
            counters[bit + 4, column] += nibbles >> np.uint64(4) & LOW_NIBBLES


@kernel
def build_histogram(
    signals: Signals,
    addresses: Addresses,
    deltas: Singles,
    cell_count: int,
    sample_size: int,
    thresholds: Singles,
) -> tuple[NDArray[np.int16], NDArray[np.int16], np.float32]:
    """Estimate the sums of ``deltas`` by address where each signal is 1, and by address alone.

    The sums are integer multiples of the third result. ``sample_size`` must be below 2**14.
    """
    words, row_count = signals.words, len(deltas)
    selected = np.empty(row_count + 1, np.uint32)
    count, unit = _sample_rows(deltas, thresholds, sample_size, selected)
    # A counting sort by address and sign. A row with a large delta is repeated.
    buckets, repeats = np.empty(count, np.uint32), np.empty(count, np.uint32)
    sizes = np.zeros(2 * cell_count, np.int64)
    for index in range(count):
        row = selected[index]
        buckets[index] = 2 * addresses[row] + (deltas[row] < 0)
        repeats[index] = np.ceil(abs(deltas[row]) / unit - thresholds[row])
        sizes[buckets[index]] += repeats[index]
    group_counts = (sizes + GROUP_ROWS - 1) // GROUP_ROWS
    ends = np.cumsum(group_counts) * GROUP_ROWS
    cursors = ends - group_counts * GROUP_ROWS
    ordered = np.full(ends[-1], row_count, np.uint32)
    for index in range(count):
        for _ in range(repeats[index]):
            ordered[cursors[buckets[index]]] = selected[index]
            cursors[buckets[index]] += 1
    counters = np.zeros((8, words.shape[1]), np.uint64)
    counts = counters.reshape(-1).view(np.uint8)
    histogram = np.zeros((cell_count, len(counts)), np.int16)
    for bucket in range(2 * cell_count):
        cell, sign = histogram[bucket >> 1], np.int16(1 - 2 * (bucket & 1))
        for remaining in range(group_counts[bucket], 0, -1):
            _count_group(words, ordered[ends[bucket] - remaining * GROUP_ROWS :], counters)
            if remaining % GROUPS_PER_FLUSH == 1:
                for signal in range(len(counts)):
                    cell[signal] += np.int16(sign * np.int16(counts[signal]))
                    counts[signal] = 0
    return histogram, (sizes[::2] - sizes[1::2]).astype(np.int16), unit


@kernel
def _shortlist_signals(
    signals: Signals,
    addresses: Addresses,
    deltas: Singles,
    pins: Indices,
    pin_costs: Singles,
    sample_size: int,
    thresholds: Singles,
) -> Indices:
    """Return ``pins`` followed by the signals that best replace one, on a sample of the rows."""
    histogram, sums, unit = build_histogram(
        signals, addresses, deltas, 1 << len(pins), sample_size, thresholds
    )
    best_costs = np.full(len(pin_costs), np.inf, np.float32)
    losses = np.empty(len(pin_costs), np.int16)
    for pin in range(len(pins)):
        losses[:] = 0
        for address in range(len(sums)):
            if address >> pin & 1:
                continue
            low, high = histogram[address], histogram[address | 1 << pin]
            both = np.int16(sums[address] + sums[address | 1 << pin])
            for signal in range(len(losses)):
                ones = np.int16(low[signal] + high[signal])
                losses[signal] += min(ones, np.int16(0)) + min(np.int16(both - ones), np.int16(0))
        refund = pin_costs[pins[pin]]
        for signal in range(len(losses)):
            cost = unit * np.float32(losses[signal]) + pin_costs[signal] - refund
            best_costs[signal] = min(best_costs[signal], cost)
    shortlist = np.empty(len(pins) + SHORTLIST_SIZE, np.int64)
    for index in range(len(shortlist)):
        shortlist[index] = pins[index] if index < len(pins) else best_costs.argmin()
        best_costs[shortlist[index]] = np.inf
    return shortlist


@kernel
def _sum_by_address(addresses: Addresses, deltas: Singles, size: int) -> Singles:
    # Interleaved accumulators, so that consecutive rows with one address do not stall.
    partial = np.zeros(4 * size, np.float32)
    for row in range(len(deltas)):
        partial[np.uint64(4 * addresses[row] + (row & 3))] += deltas[row]
    sums = np.zeros(size, np.float32)
    for index in range(len(partial)):
        sums[index >> 2] += partial[index]
    return sums


@kernel
def _remove_address_bit(sums: Singles, bit: int) -> Singles:
    result = np.empty(len(sums) // 2, np.float32)
    for address in range(len(result)):
        source = address + (address >> bit << bit)
        result[address] = sums[source] + sums[source + (1 << bit)]
    return result


@kernel
def rewire_table(
    signals: Signals,
    addresses: Addresses,
    deltas: Singles,
    pins: Indices,
    entries: Bits,
    pin_costs: Singles,
    sample_size: int,
    thresholds: Singles,
) -> None:
    """Update ``pins``, ``entries`` and ``addresses`` in place.

    A pin is replaced if that lowers the sum over all rows, plus the ``pin_costs`` of the pins. With
    a ``sample_size`` of 0, only the entries change. ``thresholds`` holds a uniform random number
    per row, for sampling.
    """
    pin_count = len(pins)
    shortlist = pins.copy()
    if sample_size:
        shortlist = _shortlist_signals(
            signals, addresses, deltas, pins, pin_costs, sample_size, thresholds
        )
        compute_addresses(signals.planes, shortlist, addresses)
    sums = _sum_by_address(addresses, deltas, 1 << len(shortlist))
    # Each step adds the next signal to the pins, and removes the least useful one of them.
    for _ in range(len(shortlist) - pin_count):
        extended = sums
        while len(extended) > 2 << pin_count:
            extended = _remove_address_bit(extended, pin_count + 1)
        best_cost, removed = np.inf, pin_count
        for pin in range(pin_count, -1, -1):
            cost = -np.float64(pin_costs[shortlist[pin]])
            for total in _remove_address_bit(extended, pin):
                cost += min(total, 0)
            if cost < best_cost:
                best_cost, removed = cost, pin
        sums = _remove_address_bit(sums, removed)
        for index in range(removed, len(shortlist) - 1):
            shortlist[index] = shortlist[index + 1]
    for pin in range(pin_count):
        pins[pin] = shortlist[pin]
    for address in range(len(entries)):
        entries[address] = sums[address] < 0
    compute_addresses(signals.planes, pins, addresses)
