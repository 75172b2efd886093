"""One backfitting sweep: each table in turn is refitted to the loss that the others leave."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from binsum.quant.tables.losses import (
    Bits,
    Effects,
    LossState,
    Singles,
    apply_effects,
    compute_deltas,
    compute_weight_derivatives,
    shift_output,
)
from binsum.quant.tables.wiring import (
    Bytes,
    Indices,
    Signals,
    compute_addresses,
    invert_signal,
    look_up_bits,
    rewire_table,
)
from binsum.support.kernels import kernel

MAX_WEIGHT = 32
NEW_TABLE_ROUNDS = 3
THRESHOLD_MARGIN = 4093


class TableArrays(NamedTuple):
    """The tables during training, one per row of each array.

    ``signals`` is the index by which pins read a table, or -1 if none may. Such a table reads only
    features. ``importances`` is the loss per sample that replacing a table's addend by its value in
    ``means`` would add. A sweep sets both, and clears ``is_new``.
    """

    pins: Indices
    entries: Bits
    outputs: Indices
    weights: Indices
    signals: Indices
    is_new: NDArray[np.bool_]
    importances: NDArray[np.float64]
    means: NDArray[np.float64]

    def take(self, selection: NDArray[np.bool_] | Indices) -> TableArrays:
        return TableArrays._make(array[selection] for array in self)

    def concatenate(self, other: TableArrays) -> TableArrays:
        return TableArrays._make(np.concatenate([self[k], other[k]]) for k in range(len(self)))


class SweepSettings(NamedTuple):
    """The parameters of one sweep. Costs are in units of the batch's total loss.

    A pin pays its signal's value in ``signal_costs`` divided by the number of pins that read the
    signal, so that tables come to share few. Signals from ``feature_count`` on are tables. A table
    that others read loses its addend if that is worth less than ``addend_cost``. Its deltas are
    computed at ``step_scale`` times the gain, which lets it leave local minima if below 1.
    ``thresholds`` holds ``THRESHOLD_MARGIN`` more uniform random numbers than the batch has rows.
    """

    gain: float
    signal_costs: Singles
    feature_count: int
    addend_cost: float
    step_scale: float
    sample_size: int
    order: Indices
    thresholds: Singles


@kernel
def evaluate_tables(planes: Bytes, tables: TableArrays, order: Indices, scores: Singles) -> None:
    """Add the tables to ``scores`` in ``order``, and store the signals of the readable ones."""
    addresses, bits = np.empty(planes.shape[1], np.uint16), np.empty(planes.shape[1], np.uint8)
    for table in order:
        compute_addresses(planes, tables.pins[table], addresses)
        look_up_bits(tables.entries[table], addresses, bits)
        signal = tables.signals[table]
        if signal >= 0:
            plane, mask = planes[signal % len(planes)], np.uint8(1 << signal // len(planes))
            for row in range(len(bits)):
                plane[row] |= np.uint8(mask * bits[row])
        totals, weight = scores[tables.outputs[table]], np.float32(tables.weights[table])
        for row in range(len(bits)):
            totals[row] += weight * np.float32(bits[row])


@kernel
def compute_effects(planes: Bytes, tables: TableArrays, table: int, effects: Effects) -> None:
    """Set ``effects`` to those of a table: its own addend, and those of the tables that read it."""
    effects.affected[:] = False
    if tables.weights[table]:
        effects.affected[tables.outputs[table]] = True
        effects.steps[tables.outputs[table]].fill(tables.weights[table])
    if tables.signals[table] < 0:
        return
    addresses = np.empty(planes.shape[1], np.uint16)
    bits, entries = np.empty(len(addresses), np.uint8), np.empty_like(tables.entries[table])
    for reader in range(len(tables.pins)):
        mask = 0
        for pin in range(tables.pins.shape[1]):
            mask |= (tables.pins[reader, pin] == tables.signals[table]) << pin
        if not mask:
            continue
        steps = effects.steps[tables.outputs[reader]]
        if not effects.affected[tables.outputs[reader]]:
            effects.affected[tables.outputs[reader]] = True
            steps.fill(0)
        compute_addresses(planes, tables.pins[reader], addresses)
        for value in range(2):
            for address in range(len(entries)):
                entries[address] = tables.entries[reader, address & ~mask | mask * value]
            look_up_bits(entries, addresses, bits)
            weight = np.int16(tables.weights[reader] * (2 * value - 1))
            for row in range(len(bits)):
                steps[row] += np.int16(weight * np.int16(bits[row]))


@kernel
def _refit_weight(
    state: LossState,
    tables: TableArrays,
    table: int,
    bits: Bits,
    offsets: NDArray[np.float64],
    gain: float,
    addend_cost: float,
) -> None:
    """Halve or double a table's weight, or zero it to save a positive ``addend_cost``."""
    output, old = tables.outputs[table], tables.weights[table]
    slope, curvature, mean = compute_weight_derivatives(state, output, bits)
    slope, curvature = slope * gain, curvature * gain * gain / 2
    removal_loss = old * (old * curvature - slope)
    new, best_loss = old, 0.0
    for weight in (max(old // 2, 1), min(2 * old, MAX_WEIGHT)):
        loss = (weight - old) * (slope + (weight - old) * curvature)
        if loss < best_loss:
            new, best_loss = weight, loss
    if addend_cost > 0 and removal_loss - best_loss < addend_cost:
        new, best_loss = 0, removal_loss
    if new != old:
        step = gain * (new - old)
        shift_output(state, output, bits, step, -step * mean)
        offsets[output] -= step * mean
    tables.weights[table], tables.means[table] = new, mean
    tables.importances[table] = (removal_loss - best_loss) / len(bits)


@kernel
def run_sweep(
    signals: Signals,
    state: LossState,
    tables: TableArrays,
    offsets: NDArray[np.float64],
    settings: SweepSettings,
) -> None:
    """Refit the pins, entries and weight of each table. All arguments but ``settings`` change."""
    (output_count, row_count), gain = state.values.shape, settings.gain
    effects = Effects(
        np.empty((output_count, row_count), np.int16), np.empty(output_count, np.bool_)
    )
    addresses, deltas = np.empty(row_count, np.uint16), np.empty(row_count, np.float32)
    old_bits, bits = np.empty(row_count, np.uint8), np.empty(row_count, np.uint8)
    changed_rows = np.empty(row_count + 1, np.uint32)
    pin_costs = np.empty_like(settings.signal_costs)
    reader_counts = np.zeros(len(pin_costs), np.int32)
    for pin in tables.pins.ravel():
        reader_counts[pin] += 1
    for table in settings.order:
        pins, entries, signal = tables.pins[table], tables.entries[table], tables.signals[table]
        compute_addresses(signals.planes, pins, addresses)
        look_up_bits(entries, addresses, old_bits)
        if tables.is_new[table]:
            # Centered, a new table can both raise and lower its output.
            offset = -gain * tables.weights[table] / 2
            shift_output(state, tables.outputs[table], old_bits, 0.0, offset)
            offsets[tables.outputs[table]] += offset
        is_read = signal >= 0 and reader_counts[signal] > 0
        compute_effects(signals.planes, tables, table, effects)
        compute_deltas(
            state, effects, gain * settings.step_scale if is_read else gain, old_bits, deltas
        )

        for pin in pins:
            reader_counts[pin] -= 1
        for source in range(len(pin_costs)):
            is_allowed = signal < 0 or source < settings.feature_count
            cost = settings.signal_costs[source] / (reader_counts[source] + 1)
            pin_costs[source] = cost if is_allowed else np.inf
        for repeat in range(NEW_TABLE_ROUNDS if tables.is_new[table] else 1):
            thresholds = settings.thresholds[
                (NEW_TABLE_ROUNDS * table + repeat) % THRESHOLD_MARGIN :
            ]
            rewire_table(
                signals,
                addresses,
                deltas,
                pins,
                entries,
                pin_costs,
                settings.sample_size,
                thresholds,
            )
        for pin in pins:
            reader_counts[pin] += 1
        tables.is_new[table] = False

        look_up_bits(entries, addresses, bits)
        count = np.uint64(0)
        for row in range(row_count):
            changed_rows[count] = row
            count += np.uint64(bits[row] != old_bits[row])
        apply_effects(state, effects, gain, bits, changed_rows[:count])
        if signal >= 0:
            invert_signal(signals, signal, changed_rows[:count])
        if tables.weights[table]:
            _refit_weight(state, tables, table, bits, offsets, gain, settings.addend_cost * is_read)
