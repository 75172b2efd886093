"""Operand declarations, and the analyses, builder and passes that are derived from them."""

from typing import ClassVar

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binsum.quant.design import Bounds, Design, DesignBuilder, Field, Product, analysis
from binsum.quant.design.base import BaseNode
from binsum.quant.design.passes import add_score_offsets, set_decision_threshold
from tests.images import make_random_image_design
from tests.strategies import (
    draw_designs,
    make_linear_design,
    make_output,
    make_random_codes,
    make_random_design,
)

all_designs = st.one_of(
    st.integers(0, 2**32).map(make) for make in (make_random_design, make_random_image_design)
)


class Parity(BaseNode):
    """A layer kind that the package does not define: the parity of each group of operands."""

    is_layer: ClassVar[bool] = True

    sources: tuple[int]
    groups: tuple[tuple[int, ...], ...]

    def infer_bounds(self, source):
        return [Bounds(0, 1)] * len(self.groups)

    def evaluate(self, source):
        return np.stack([source[:, group].sum(axis=1) & 1 for group in self.groups], axis=1)

    def get_operands(self, channel):
        return self.groups[channel]


def make_builder(input_count, bits=8):
    return DesignBuilder(Field(name=f"x{k}", bits=bits, signed=False) for k in range(input_count))


def make_truncated_layer():
    """Input 0 is read at 4 and 2 bits, 1 at 3 bits, 2 by a dead neuron, and 3 as a constant."""
    builder = make_builder(4)
    source = builder.add_requantize(
        0, channels=[0, 0, 1, 2, 3], shifts=[4, 6, 5, 0, 8], lows=0, highs=255
    )
    weights = np.array([[3, 1, 1, 0, 1], [0, 0, -2, 0, 0], [0, 0, 0, 1, 0]]).T
    builder.add_requantize(builder.add_sum(source, weights), channels=[0, 1], lows=-99, highs=99)
    return builder.build(make_output(2))


@settings(max_examples=60)
@given(all_designs)
def test_values_depend_only_on_declared_operands(design):
    first, second = (design.evaluate_tensors(make_random_codes(design, 1, seed)) for seed in (0, 1))
    rng = np.random.default_rng(0)
    for node, result in zip(design.nodes, first[1:], strict=True):
        source, mixed = (np.hstack([each[k] for k in node.sources]) for each in (first, second))
        position, channel = rng.integers(result.shape).tolist()
        operands = node.get_operands_at(channel, position)
        for operand, source_position in operands:
            mixed[source_position, operand] = source[source_position, operand]
        assert node.evaluate(mixed)[position, channel] == result[position, channel]
        assert {operand for operand, _ in operands} <= set(node.get_operands(channel))


@settings(max_examples=60)
@given(all_designs)
def test_scores_ignore_inputs_that_an_analysis_excludes(design):
    codes, other_codes = (make_random_codes(design, 8, seed) for seed in (0, 1))
    indices = np.arange(len(design.inputs))
    dependencies = analysis.InputDependencies(design, max_count=len(indices))
    masks = [
        np.isin(indices, list(analysis.count_readers(design)[0])),
        analysis.count_used_input_bits(design) > 0,
        np.isin(indices, list(dependencies.find_inputs(len(design.nodes), 0))),
    ]
    for mask in masks:
        scores = design.scores(np.where(mask, codes, other_codes))
        assert scores[:, 0].tolist() == design.scores(codes)[:, 0].tolist()


def test_liveness_excludes_dead_and_constant_channels():
    design = make_truncated_layer()
    assert analysis.count_readers(design)[:2] == [{0: 2, 1: 1}, {0: 1, 1: 1, 2: 2, 4: 1}]
    assert analysis.count_used_input_bits(design).tolist() == [4, 3, 0, 0]
    assert analysis.select_varying_channels(design, 1, {4, 2, 0}) == [0, 2]


def test_layer_statistics_count_a_signal_at_two_precisions_once():
    design = make_truncated_layer()
    assert analysis.find_layers(design) == [1]
    assert analysis.compute_layer_statistics(design, 1) == analysis.LayerStatistics(
        input_count=4,
        neuron_count=3,
        weight_count=5,
        adder_count=4,
        addend_count=7,
        addend_bits=24,
        position_count=1,
    )
    assert (analysis.count_operands(design, 1), analysis.count_operand_bits(design, 1)) == (6, 20)


@pytest.mark.parametrize(
    ("weights", "expected"), [([[1, 0], [0, 2]], False), ([[1, 1]], True), ([[1], [1]], True)]
)
def test_a_diagonal_sum_does_not_mix_channels(weights, expected):
    assert analysis.mixes_channels(make_linear_design(weights), 0) == expected


def test_dependency_search_stops_above_max_count():
    design = make_linear_design([[1, 0], [1, 0], [1, 1]])
    dependencies = analysis.InputDependencies(design, max_count=1)
    assert [dependencies.find_inputs(1, channel) for channel in (0, 1)] == [{0, 1}, {2}]


def test_a_new_node_kind_needs_no_change_to_evaluation_or_analyses():
    node = Parity(sources=(0,), groups=((0, 1), (1, 3)))
    inputs = make_builder(4, bits=2).inputs
    design = Design.model_construct(inputs=inputs, nodes=(node,), output=make_output(2))
    assert design.scores([[1, 2, 3, 0]]).tolist() == [[1, 0]]
    assert analysis.count_readers(design)[0] == {0: 1, 1: 2, 3: 1}
    assert analysis.count_used_input_bits(design).tolist() == [2, 2, 0, 2]
    assert analysis.find_layers(design) == [0]
    assert analysis.compute_layer_statistics(design, 0) == (3, 2, 4, 2, 4, 8, 1, 0)


def test_builder_is_unchanged_by_an_invalid_node():
    builder = make_builder(1, bits=32)
    with pytest.raises(ValueError, match=r"node 0: .* 62 bits"):
        builder.add_node(Product(sources=(0,), left=(0,), right=(0,)))
    assert builder.add_concatenate([0]) == builder.last_tensor == 0
    assert builder.add_concatenate([0, 0]) == 1
    assert builder.get_bounds_array(1).tolist() == [[0, 0], [2**32 - 1] * 2]


@given(draw_designs(), st.booleans())
def test_score_offsets_are_added_after_any_last_node(design, ends_with_table):
    if ends_with_table:
        builder = DesignBuilder.from_design(design)
        clipped = builder.add_requantize(builder.last_tensor, lows=0, highs=1)
        builder.add_table(clipped, 0, [(5, -5)] * len(design.output.names))
        design = builder.build(design.output)
    codes, offsets = make_random_codes(design, 5), range(-2, len(design.output.names) - 2)
    scores = add_score_offsets(design, offsets).scores(codes)
    assert scores.tolist() == (design.scores(codes) + offsets).tolist()


@pytest.mark.parametrize("positive_class", [0, 1])
@pytest.mark.parametrize("threshold", [-3, 0, 2])
def test_positive_class_requires_a_margin_above_the_threshold(positive_class, threshold):
    design = make_linear_design([[1 - positive_class, positive_class]], signed=True, kind="class")
    design = set_decision_threshold(design, positive_class=positive_class, threshold=threshold)
    margins = np.arange(-5, 6)[:, None]
    assert np.array_equal(design.evaluate(margins) == positive_class, margins > threshold)
