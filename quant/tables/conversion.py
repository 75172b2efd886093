"""Conversion between a ``TableModel`` and the arrays that training changes.

In the arrays, signal 0 is the constant 0, the candidate features follow, and then the tables.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from binsum.quant.design import Field
from binsum.quant.tables.backfitting import TableArrays
from binsum.quant.tables.model import Feature, Table, TableModel

MAX_COMMON_WEIGHT = 4


def create_table_arrays(count: int, lut_size: int) -> TableArrays:
    """Return ``count`` tables that are constant 0, unreadable, and of weight 0."""
    return TableArrays(
        pins=np.zeros((count, lut_size), np.int64),
        entries=np.zeros((count, 1 << lut_size), np.uint8),
        outputs=np.zeros(count, np.int64),
        weights=np.zeros(count, np.int64),
        signals=np.full(count, -1, np.int64),
        is_new=np.zeros(count, np.bool_),
        importances=np.zeros(count),
        means=np.zeros(count),
    )


def import_tables(model: TableModel, features: Sequence[Feature], lut_size: int) -> TableArrays:
    """Return the tables of ``model``, all of whose features must be among ``features``."""
    indices = {feature: signal for signal, feature in enumerate(features, 1)}
    signals = [indices[feature] for feature in model.features]
    signals += range(len(features) + 1, len(features) + 1 + len(model.tables))
    read, arrays = model.read_tables, create_table_arrays(len(model.tables), lut_size)
    for index, table in enumerate(model.tables):
        arrays.pins[index, : len(table.pins)] = [signals[pin] for pin in table.pins]
        arrays.entries[index, : 1 << len(table.pins)] = table.entries
        arrays.outputs[index], arrays.weights[index] = table.output, table.weight
        if index in read:
            arrays.signals[index] = signals[len(model.features) + index]
    return arrays


def export_model(
    arrays: TableArrays,
    features: Sequence[Feature],
    fields: tuple[Field, ...],
    offsets: NDArray[np.float64],
    gain: float,
) -> TableModel:
    """Return the model, without constant tables and without what no score depends on.

    ``offsets`` are in units of the scores, and are rounded.
    """
    # Lower bits would only widen the scores.
    divisor = max(int(np.gcd.reduce(arrays.weights)) // MAX_COMMON_WEIGHT, 1)
    arrays = arrays._replace(weights=arrays.weights // divisor)
    offsets, gain, constants = np.rint(offsets / divisor), gain * divisor, {0: 0}
    tables: dict[int, Table] = {}
    for index in np.argsort(arrays.signals < 0, kind="stable").tolist():
        signal = int(arrays.signals[index]) if arrays.signals[index] >= 0 else -1 - index
        pins, contents = _simplify_table(
            arrays.pins[index].tolist(), arrays.entries[index], constants
        )
        table = Table(pins, contents, int(arrays.outputs[index]), int(arrays.weights[index]))
        if pins:
            tables[signal] = table
        else:
            constants[signal] = contents
            offsets[table.output] += table.weight * contents
    read = {pin for table in tables.values() if table.weight for pin in table.pins}
    tables = {signal: table for signal, table in tables.items() if table.weight or signal in read}
    used = sorted({pin for table in tables.values() for pin in table.pins} - tables.keys())
    indices = {signal: index for index, signal in enumerate([*used, *tables])}
    return TableModel(
        fields,
        tuple(features[signal - 1] for signal in used),
        tuple(
            table._replace(pins=tuple(indices[pin] for pin in table.pins))
            for table in tables.values()
        ),
        tuple(map(int, offsets)),
        gain,
    )


def _simplify_table(
    pins: list[int], entries: NDArray[np.uint8], constants: dict[int, int]
) -> tuple[tuple[int, ...], int]:
    """Return pins and contents without constant, repeated or irrelevant pins."""
    distinct = [pin for pin in dict.fromkeys(pins) if pin not in constants]
    addresses = np.arange(1 << len(distinct))
    bits = constants | {pin: addresses >> index & 1 for index, pin in enumerate(distinct)}
    entries = entries[sum((bits[pin] << index for index, pin in enumerate(pins)), 0 * addresses)]
    for index in reversed(range(len(distinct))):
        low, high = entries.reshape(-1, 2, 1 << index).swapaxes(0, 1)
        if np.array_equal(low, high):
            entries = low.ravel()
            del distinct[index]
    return tuple(distinct), sum(entry << address for address, entry in enumerate(entries.tolist()))
