"""Data-flow analyses and statistics of a design, derived from the operands that nodes declare.

``node_index`` indexes ``design.nodes``; that node computes tensor ``node_index + 1``.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from binsum.quant.design.base import Integers
from binsum.quant.design.design import Design
from binsum.quant.design.lookup import Lookup
from binsum.quant.design.nodes import Concatenate, Requantize


class LayerStatistics(NamedTuple):
    """The size of one layer. A signal that is read at several precisions is one input."""

    input_count: int
    neuron_count: int
    weight_count: int
    adder_count: int
    addend_count: int
    addend_bits: int
    position_count: int
    table_count: int = 0


def list_source_channels(design: Design, node_index: int) -> list[tuple[int, int]]:
    """Return the ``(tensor, channel)`` that each operand index of a node refers to."""
    sources = design.nodes[node_index].sources
    return [(tensor, k) for tensor in sources for k in range(len(design.bounds[tensor]))]


def get_range_bits(design: Design, tensor: int) -> Integers:
    """Return ``Bounds.range_bits`` of each channel of ``tensor``."""
    return np.array([bounds.range_bits for bounds in design.bounds[tensor]], np.int64)


def select_varying_channels(design: Design, tensor: int, channels: Iterable[int]) -> list[int]:
    """Return those of ``channels`` that are not constant, in ascending order."""
    bounds = design.bounds[tensor]
    return [k for k in sorted(channels) if bounds[k].low < bounds[k].high]


def count_readers(design: Design) -> list[Counter[int]]:
    """Liveness analysis: return each tensor's live channels, with the fan-out of each.

    The output port reads every score once. A constant channel reads none of its operands.
    """
    readers: list[Counter[int]] = [Counter() for _ in design.bounds]
    readers[-1].update(range(len(design.output.names)))
    for node_index, node in reversed(list(enumerate(design.nodes))):
        bounds = design.bounds[node_index + 1]
        varying = (k for k in readers[node_index + 1] if bounds[k].range_bits)
        source_channels = list_source_channels(design, node_index)
        for operand, count in Counter(chain(*map(node.get_operands, varying))).items():
            tensor, channel = source_channels[operand]
            readers[tensor][channel] += count
    return readers


def resolve_channel(design: Design, tensor: int, channel: int) -> tuple[int, int]:
    """Return the ``(tensor, channel)`` that computes a channel, skipping concatenations."""
    while tensor and isinstance(node := design.nodes[tensor - 1], Concatenate):
        for tensor in node.sources:
            if channel < len(design.bounds[tensor]):
                break
            channel -= len(design.bounds[tensor])
    return tensor, channel


def count_used_input_bits(design: Design) -> Integers:
    """Return, for each input, the number of its bits that contribute to the scores.

    That is the width of its widest reader, or the number of distinct bits that comparators and
    lookups read, if that is more.
    """
    widths = [get_range_bits(design, tensor).tolist() for tensor in range(len(design.bounds))]
    used_bits = [*([0] * len(tensor) for tensor in widths[:-1]), widths[-1]]
    masks: Counter[tuple[int, int]] = Counter()

    def mark_used(tensor: int, k: int, bits: int) -> None:
        used_bits[tensor][k] = max(used_bits[tensor][k], min(bits, widths[tensor][k]))

    for node_index, node in reversed(list(enumerate(design.nodes))):
        live = [(bits, k) for k, bits in enumerate(used_bits[node_index + 1]) if bits]
        source_channels = list_source_channels(design, node_index)
        source_bounds = [design.bounds[tensor][k] for tensor, k in source_channels]
        # In ascending order, so that the widest reader of an operand is assigned last.
        reader_bits: dict[int, int] = {}
        for bits, k in sorted(live):
            if (operand_masks := node.get_operand_masks(k, source_bounds)) is None:
                reader_bits |= dict.fromkeys(node.get_operands(k), bits)
            for operand, mask in operand_masks or ():
                origin = resolve_channel(design, *source_channels[operand])
                masks[origin] |= mask
                mark_used(*origin, masks[origin].bit_count())
        for operand, bits in reader_bits.items():
            tensor, k = source_channels[operand]
            mark_used(tensor, k, bits if node.forwards_operand else widths[tensor][k])
    return np.array(used_bits[0], np.int64)


class InputDependencies:
    """A memoized search for the inputs that a value depends on.

    The search for a value stops once it has found more than ``max_count`` inputs.
    """

    def __init__(self, design: Design, *, max_count: int) -> None:
        self._design, self._max_count = design, max_count
        self._source_channels = [list_source_channels(design, k) for k in range(len(design.nodes))]
        self._cache: dict[tuple[int, int, int], frozenset[int]] = {}

    def find_inputs(self, tensor: int, channel: int, position: int = 0) -> frozenset[int]:
        """Return the input indices: all of them, or any more than ``max_count`` of them."""
        if tensor == 0:
            return frozenset([channel])
        key = tensor, channel, position
        if key not in self._cache:
            node = self._design.nodes[tensor - 1]
            source_channels = self._source_channels[tensor - 1]
            inputs: set[int] = set()
            for operand, source_position in node.get_operands_at(channel, position):
                inputs |= self.find_inputs(*source_channels[operand], source_position)
                if len(inputs) > self._max_count:
                    break
            self._cache[key] = frozenset(inputs)
        return self._cache[key]


def count_operands(design: Design, node_index: int) -> int:
    """Return the total operand count of a node's channels; for a sum, its nonzero weights."""
    return sum(1 for _ in _iterate_operands(design, node_index))


def count_operand_bits(design: Design, node_index: int) -> int:
    """Return the total ``range_bits`` of the operands of a node's channels, at one position."""
    widths = _list_operand_widths(design, node_index)
    return sum(map(widths.__getitem__, _iterate_operands(design, node_index)))


def find_layers(design: Design) -> list[int]:
    """Return the indices of the layer nodes, except those that only define constants."""
    return [
        node_index
        for node_index, node in enumerate(design.nodes)
        if node.is_layer and any(map(node.get_addend_groups, _get_channels(design, node_index)))
    ]


def mixes_channels(design: Design, node_index: int) -> bool:
    """Return whether two channels share an operand, or the only channel has several operands."""
    operands = list(_iterate_operands(design, node_index))
    channel_count = len(_get_channels(design, node_index))
    return len(set(operands)) < len(operands) or channel_count == 1 < len(operands)


def compute_layer_statistics(design: Design, node_index: int) -> LayerStatistics:
    node, channels = design.nodes[node_index], _get_channels(design, node_index)
    signals = [_get_signal(design, *each) for each in list_source_channels(design, node_index)]
    widths = _list_operand_widths(design, node_index)
    groups = [group for k in channels for group in node.get_addend_groups(k)]
    addends = list(chain(*groups))
    input_count = len({signals[operand] for operand in set(addends)})
    position_count = design.grids[node_index + 1].positions
    if isinstance(node, Lookup):
        return LayerStatistics(input_count, 0, 0, 0, 0, 0, position_count, len(channels))
    return LayerStatistics(
        input_count=input_count,
        neuron_count=len(channels),
        weight_count=sum(len({signals[j] for j in node.get_operands(k)}) for k in channels),
        adder_count=len(groups),
        addend_count=len(addends),
        addend_bits=sum(map(widths.__getitem__, addends)),
        position_count=position_count,
    )


def _get_channels(design: Design, node_index: int) -> range:
    return range(len(design.bounds[node_index + 1]))


def _iterate_operands(design: Design, node_index: int) -> Iterator[int]:
    return chain(*map(design.nodes[node_index].get_operands, _get_channels(design, node_index)))


def _list_operand_widths(design: Design, node_index: int) -> list[int]:
    sources = design.nodes[node_index].sources
    return [bounds.range_bits for tensor in sources for bounds in design.bounds[tensor]]


def _get_signal(design: Design, tensor: int, channel: int) -> tuple[int, int]:
    """Return the ``(tensor, channel)`` of a signal before its requantization, if it has one."""
    if tensor and isinstance(node := design.nodes[tensor - 1], Requantize):
        return node.sources[0], node.channels[channel]
    return tensor, channel
