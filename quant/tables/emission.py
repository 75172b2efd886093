"""Conversion of a ``TableModel`` to the integer design that computes the same scores."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from binsum.quant.design import (
    Design,
    DesignBuilder,
    Lookup,
    Neuron,
    Output,
    Pin,
    Sum,
    Thresholds,
    TruthTable,
)
from binsum.quant.design.lookup import MAX_PINS
from binsum.quant.tables.model import Comparator, InputBit, TableModel


class _Location(NamedTuple):
    """The bit of the design that holds one of the model's signals."""

    tensor: int
    channel: int
    bit_index: int = 0


def emit_design(model: TableModel, output: Output) -> Design:
    """Return the design whose decoded scores are ``model.predict``, rescaled by ``output``."""
    builder = DesignBuilder(model.fields)
    locations = _emit_features(builder, model)
    tables = dict(enumerate(model.tables, len(model.features)))
    while ready := {
        signal: table
        for signal, table in tables.items()
        if signal not in locations and all(pin in locations for pin in table.pins)
    }:
        read = {pin: locations[pin] for table in ready.values() for pin in table.pins}
        source, pins = _gather_signals(builder, read)
        level = {
            signal: TruthTable(tuple(pins[pin] for pin in table.pins), table.contents)
            for signal, table in ready.items()
        }
        locations |= _emit_lookup(builder, source, level)

    addends = {signal: locations[signal] for signal, table in tables.items() if table.weight}
    source, pins = _gather_signals(builder, addends)
    terms = defaultdict(list)
    for signal, pin in pins.items():
        terms[tables[signal].output].append((pin.channel, tables[signal].weight))
    neurons = (Neuron.from_terms(terms[k], offset) for k, offset in enumerate(model.offsets))
    builder.add_node(Sum(sources=(source,), neurons=tuple(neurons)))
    scales = tuple(float(model.gain * scale) for scale in output.scales)
    return builder.build(output.model_copy(update={"scales": scales}))


def _emit_features(builder: DesignBuilder, model: TableModel) -> dict[int, _Location]:
    """Add the comparators, and return the location of each feature by its signal."""
    channels: list[int] = []
    locations, levels, tables = {}, [], {}
    for signal, feature in enumerate(model.features):
        match feature:
            case InputBit(index, bit_index):
                locations[signal] = _Location(0, index, bit_index)
            case Comparator([(index, shift, 1)], threshold):
                locations[signal] = _Location(builder.last_tensor + 1, len(channels))
                channels.append(index)
                levels.append((threshold << shift,))
            case _:
                tables[signal] = _tabulate_comparator(feature, model)
    if channels:
        builder.add_node(Thresholds(sources=(0,), channels=tuple(channels), levels=tuple(levels)))
    return locations | (_emit_lookup(builder, 0, tables) if tables else {})


def _tabulate_comparator(comparator: Comparator, model: TableModel) -> TruthTable:
    """Return ``comparator`` as a truth table over the input bits that its terms keep."""
    pins = sorted(
        {
            Pin(index, bit_index)
            for index, shift, _ in comparator.terms
            for width in [model.fields[index].bits]
            for bit_index in range(min(shift, width - 1), width)
        }
    )
    if len(pins) > MAX_PINS:
        raise ValueError(f"{comparator} reads {len(pins)} bits, and a table has at most {MAX_PINS}")
    addresses = np.arange(1 << len(pins))
    columns = np.zeros((len(model.fields), len(addresses)), np.int64)
    for address_bit, (index, bit_index) in enumerate(pins):
        field = model.fields[index]
        weight = field.low if field.signed and bit_index == field.bits - 1 else 1 << bit_index
        columns[index] += weight * (addresses >> address_bit & 1)
    ones = np.flatnonzero(comparator.evaluate(columns)).tolist()
    return TruthTable(tuple(pins), sum(1 << address for address in ones))


def _emit_lookup(
    builder: DesignBuilder, source: int, tables: Mapping[int, TruthTable]
) -> dict[int, _Location]:
    tensor = builder.add_node(Lookup.from_tables(source, list(tables.values())))
    return {signal: _Location(tensor, channel) for channel, signal in enumerate(tables)}


def _gather_signals(
    builder: DesignBuilder, locations: Mapping[int, _Location]
) -> tuple[int, dict[int, Pin]]:
    """Return one tensor that holds all ``locations``, and each signal's pin in it."""
    tensors = sorted({location.tensor for location in locations.values()}) or [0]
    sizes = [len(builder.bounds[tensor]) for tensor in tensors]
    starts = {tensor: sum(sizes[:index]) for index, tensor in enumerate(tensors)}
    return builder.add_concatenate(tensors), {
        signal: Pin(starts[tensor] + channel, bit_index)
        for signal, (tensor, channel, bit_index) in locations.items()
    }
