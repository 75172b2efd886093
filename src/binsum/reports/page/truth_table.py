"""A diagram of one truth table and the inputs that it reads."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from binsum.quant.design import Design, Lookup, Pin, Thresholds
from binsum.quant.design.analysis import InputDependencies, resolve_channel
from binsum.reports.page.charts import Picture, create_picture
from binsum.reports.page.inputs import get_pixel_indices
from binsum.reports.schema import ImageLayout


class PinLabel(NamedTuple):
    """The ``name`` of an input or of another signal, and the ``condition`` that makes the pin 1."""

    name: str
    condition: str


@dataclass(frozen=True)
class TableDiagram:
    """``entries`` is a grid of the table's values. ``mask`` marks its inputs on an image.

    The first ``column_pin_count`` pins select the column, and the others the row.
    """

    number: int
    table_count: int
    pins: list[PinLabel]
    column_pin_count: int
    entries: list[list[int]]
    mask: Picture | None


def number_tables(design: Design) -> dict[tuple[int, int], int]:
    """Return the number of each truth table, counted from 1, by its ``(tensor, channel)``."""
    tables = (
        (tensor, channel)
        for tensor, node in enumerate(design.nodes, 1)
        if isinstance(node, Lookup)
        for channel in range(len(node.tables))
    )
    return {table: number for number, table in enumerate(tables, 1)}


def create_table_diagram(design: Design, image: ImageLayout | None) -> TableDiagram | None:
    """Return a diagram of the widest table of the largest lookup, if the design has a table."""
    if not (numbers := number_tables(design)):
        return None
    tensor, node = max(
        ((tensor, node) for tensor, node in enumerate(design.nodes, 1) if isinstance(node, Lookup)),
        key=lambda each: len(each[1].tables),
    )

    def label_pin(pin: Pin) -> PinLabel:
        origin, k = resolve_channel(design, node.sources[0], pin.channel)
        if (origin, k) in numbers:
            return PinLabel(f"table {numbers[origin, k]}", "is 1")
        comparator = design.nodes[origin - 1] if origin else None
        if isinstance(comparator, Thresholds) and len(comparator.levels[k]) == 1:
            source, index = resolve_channel(design, comparator.sources[0], comparator.channels[k])
            if not source:
                field = design.inputs[index]
                level = field.scale * comparator.levels[k][0] + field.offset
                return PinLabel(field.name, f"\N{GREATER-THAN OR EQUAL TO} {level:z.6g}")
        name = f"channel {k}" if origin else design.inputs[k].name
        return PinLabel(name, f"has bit {pin.bit_index} set")

    def rank_table(k: int) -> tuple[int, int]:
        return len(node.tables[k].pins), len(set(node.channels[k]))

    channel = max(range(len(node.tables)), key=rank_table)
    table, pixel_indices, mask = node.tables[channel], get_pixel_indices(design, image), None
    if pixel_indices is not None:
        inputs = InputDependencies(design, max_count=len(design.inputs)).find_inputs(
            tensor, channel
        )
        mask = create_picture(np.isin(pixel_indices, list(inputs)).astype(np.int64).max(axis=0))
    column_pin_count = -(-len(table.pins) // 2)
    return TableDiagram(
        number=numbers[tensor, channel],
        table_count=len(numbers),
        pins=list(map(label_pin, table.pins)),
        column_pin_count=column_pin_count,
        entries=np.reshape(table.entries, (-1, 1 << column_pin_count)).tolist(),
        mask=mask,
    )
