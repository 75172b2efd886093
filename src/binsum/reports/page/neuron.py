"""A diagram of one first-layer neuron as its binary adders."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from binsum.quant.design import Design, Neuron, Sum, Window
from binsum.quant.design.analysis import get_range_bits, list_source_channels
from binsum.reports.page.charts import Picture, create_picture
from binsum.reports.page.inputs import get_pixel_indices
from binsum.reports.page.truth_table import number_tables
from binsum.reports.schema import ImageLayout

MAX_DRAWN_ADDERS, MAX_DRAWN_ADDENDS = 12, 8
# A neuron with about this many adders shows the principle and is still easy to read.
PREFERRED_ADDER_COUNT = 5


class AddendLabel(NamedTuple):
    """A signal of ``bits`` bits, which may carry the input ``input_index``."""

    name: str
    bits: int
    input_index: int | None


@dataclass(frozen=True)
class AdderDiagram:
    """``addends`` are the first of ``addend_count``. ``mask`` marks all of them on an image."""

    scale: int
    addend_count: int
    addends: list[AddendLabel]
    mask: Picture | None


@dataclass(frozen=True)
class NeuronDiagram:
    """``adders`` are the first of ``adder_count``, by descending scale."""

    number: int
    offset: int
    adder_count: int
    adders: list[AdderDiagram]


def create_neuron_diagram(design: Design, image: ImageLayout | None) -> NeuronDiagram | None:
    """Return a diagram of a representative neuron, unless the design has no binary adder."""
    sums = (node for node in design.nodes if isinstance(node, Sum))
    layer = next((node for node in sums if any(map(_count_addends, node.neurons))), None)
    if layer is None:
        return None
    number, neuron = min(
        (each for each in enumerate(layer.neurons, 1) if _count_addends(each[1])),
        key=lambda each: (
            abs(len(each[1].adders) - PREFERRED_ADDER_COUNT),
            -_count_addends(each[1]),
        ),
    )
    (source,), pixel_indices = layer.sources, get_pixel_indices(design, image)
    bits, adders = get_range_bits(design, source), []
    source_channels = [list_source_channels(design, index) for index in range(source)]
    table_numbers = number_tables(design)

    def trace_origin(tensor: int, channel: int) -> tuple[str, int | None]:
        """Return a channel's name, and the index of the input that it carries, if any."""
        if tensor == 0:
            return design.inputs[channel].name, channel
        if (tensor, channel) in table_numbers:
            return f"table {table_numbers[tensor, channel]}", None
        node = design.nodes[tensor - 1]
        if not node.forwards_operand or node is design.pixels:
            return f"channel {channel}", None
        (operand,) = node.get_operands(channel)
        name, index = trace_origin(*source_channels[tensor - 1][operand])
        if isinstance(node, Window):
            tap = "tap ({}, {})".format(*divmod(node.taps[channel], node.geometry.columns.kernel))
            return tap if len(node.padding) == 1 else f"{tap} of {name}", None
        return name, index

    for adder in sorted(neuron.adders, key=lambda adder: -adder.scale)[:MAX_DRAWN_ADDERS]:
        origins = (trace_origin(source, member) for member in adder.members)
        addends = [
            AddendLabel(name, int(bits[member]), index)
            for member, (name, index) in zip(adder.members, origins, strict=True)
        ]
        indices, mask = [each.input_index for each in addends if each.input_index is not None], None
        if pixel_indices is not None and indices:
            mask = create_picture(np.isin(pixel_indices, indices).astype(np.int64).max(axis=0))
        adders.append(AdderDiagram(adder.scale, len(addends), addends[:MAX_DRAWN_ADDENDS], mask))
    return NeuronDiagram(number, neuron.offset, len(neuron.adders), adders)


def _count_addends(neuron: Neuron) -> int:
    return sum(len(adder.members) for adder in neuron.adders)
