"""Transformations of a design. Each is a function that returns a new design."""

from collections.abc import Sequence

from binsum.quant.design.builder import DesignBuilder
from binsum.quant.design.design import Design
from binsum.quant.design.nodes import Neuron, Sum


def add_score_offsets(design: Design, offsets: Sequence[int]) -> Design:
    """Add ``offsets[k]`` to integer score ``k``. A final sum absorbs them without a new node."""
    match design.nodes:
        case (*nodes, Sum() as last):
            neurons = tuple(
                neuron.model_copy(update={"offset": neuron.offset + offset})
                for neuron, offset in zip(last.neurons, offsets, strict=True)
            )
            last = last.model_copy(update={"neurons": neurons})
            return design.model_copy(update={"nodes": (*nodes, last)})
    builder = DesignBuilder.from_design(design)
    neurons = tuple(Neuron.from_terms([(k, 1)], offset) for k, offset in enumerate(offsets))
    builder.add_node(Sum(sources=(builder.last_tensor,), neurons=neurons))
    return builder.build(design.output)


def set_decision_threshold(design: Design, *, positive_class: int, threshold: int) -> Design:
    """Make a binary classifier predict ``positive_class`` only at margins above ``threshold``.

    The margin is the integer score of ``positive_class`` minus that of the other class.
    """
    # A tie selects class 0, so class 1 needs one more to win at a margin equal to the threshold.
    offsets = (threshold, 0) if positive_class else (0, threshold + 1)
    return add_score_offsets(design, offsets)
