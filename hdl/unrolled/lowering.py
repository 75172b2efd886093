"""Lowering of a design's per-position nodes to a netlist. The streaming engine reuses it."""

from collections import Counter
from collections.abc import Callable
from itertools import accumulate
from typing import assert_never

from binsum.hdl.cost_model import LOOKUP_KIND, CostTag
from binsum.hdl.mapping.arithmetic import ArithmeticBuilder
from binsum.hdl.mapping.subexpression_sharing import share_sums
from binsum.hdl.mapping.words import Operand, Word, make_constant, word_from_bits
from binsum.quant.design import Design, Lookup, SpatialNode
from binsum.quant.design.analysis import (
    count_readers,
    list_source_channels,
    select_varying_channels,
)
from binsum.quant.design.nodes import Concatenate, Product, Requantize, Sum, Table, Thresholds

# The live channels of a tensor.
Tensor = dict[int, Operand]


def lower_design(design: Design, arithmetic: ArithmeticBuilder) -> list[Word]:
    """Build a design without images, and return its scores in two's complement."""
    readers = count_readers(design)
    tensors = [_make_input_tensor(design)]
    for index in range(len(design.nodes)):
        tensors.append(lower_node(design, index, arithmetic, tensors, readers[index + 1]))
    return build_scores(design, arithmetic, tensors[-1])


def build_scores(design: Design, arithmetic: ArithmeticBuilder, tensor: Tensor) -> list[Word]:
    """Return the last ``tensor`` in two's complement. On a port, inverted bits would cost LUTs."""
    on_port = design.output.kind != "class"
    scores = (tensor[channel] for channel in range(len(design.output.names)))
    return [arithmetic.build_twos_complement(score, avoid_inverted=on_port) for score in scores]


def lower_node(
    design: Design,
    index: int,
    arithmetic: ArithmeticBuilder,
    tensors: list[Tensor],
    readers: Counter[int],
) -> Tensor:
    """Build those channels of the per-position node ``index`` that have ``readers``."""
    bounds, channels = design.bounds[index + 1], select_varying_channels(design, index + 1, readers)
    kind, build_channel = _make_channel_builder(design, index, arithmetic, tensors, channels)
    with arithmetic.netlist.tag_cells(CostTag(index, kind)):
        tensor = {channel: build_channel(channel) for channel in channels}
        for channel, reader_count in readers.items():
            value = tensor.setdefault(channel, make_constant(bounds[channel].low))
            if reader_count > 1 and not isinstance(value, Word):
                tensor[channel] = arithmetic.build_twos_complement(value)
    return tensor


def _make_channel_builder(
    design: Design,
    index: int,
    arithmetic: ArithmeticBuilder,
    tensors: list[Tensor],
    channels: list[int],
) -> tuple[str, Callable[[int], Operand]]:
    """Return the node's cost category, and a function that builds one of its ``channels``."""
    node, bounds = design.nodes[index], design.bounds[index + 1]
    if isinstance(node, SpatialNode):
        raise TypeError(f"node {index} is a {node.kind} node, which works across positions")
    source = {
        operand: tensors[tensor][channel]
        for operand, (tensor, channel) in enumerate(list_source_channels(design, index))
        if channel in tensors[tensor]
    }
    match node:
        case Sum():
            with arithmetic.netlist.tag_cells(CostTag(index, "sums")):
                weights = [node.neurons[k].compute_weights() for k in channels]
                words = {k: arithmetic.build_word(source[k]) for k in sorted(set().union(*weights))}
                terms = dict(zip(channels, share_sums(arithmetic, words, weights), strict=True))
            return "sums", lambda k: arithmetic.make_sum(terms[k], node.neurons[k].offset)._replace(
                bounds=bounds[k]
            )
        case Requantize():
            return "saturation", lambda k: arithmetic.build_requantize(
                source[node.channels[k]], node.shifts[k], bounds[k]
            )
        case Thresholds():
            return "thresholds", lambda k: arithmetic.build_thresholds(
                source[node.channels[k]], node.levels[k], bounds[k]
            )
        case Table():
            return "tables", lambda k: arithmetic.build_table(
                source[k], node.firsts[k], node.entries[k], bounds[k]
            )
        case Lookup():
            with arithmetic.netlist.tag_cells(CostTag(index, LOOKUP_KIND)):
                operands = sorted({j for k in channels for j in node.channels[k]})
                words = {j: arithmetic.build_twos_complement(source[j]) for j in operands}
            return LOOKUP_KIND, lambda k: arithmetic.build_truth_table(words, node.tables[k])
        case Product():
            return "products", lambda k: arithmetic.build_product(
                arithmetic.build_word(source[node.left[k]]),
                arithmetic.build_word(source[node.right[k]]),
                bounds[k],
            )
        case Concatenate():
            return "wiring", lambda k: source[k]
        case _:
            assert_never(node)


def _make_input_tensor(design: Design) -> Tensor:
    starts = accumulate((field.bits for field in design.inputs), initial=1)
    return {
        channel: word_from_bits(range(2 * start, 2 * (start + field.bits), 2), bounds)
        for channel, (field, bounds, start) in enumerate(
            zip(design.inputs, design.bounds[0], starts, strict=False)
        )
    }
