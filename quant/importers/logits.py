"""A classifier's outputs as one logit per class."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from binsum.quant.graph.activations import Sigmoid
from binsum.quant.graph.layers import Layer, LayeredNetwork
from binsum.quant.graph.quantizers import Quantizer
from binsum.quant.graph.vertices import Adder


def ends_in_sigmoid(network: LayeredNetwork) -> bool:
    """Return whether the outputs are a sigmoid's ``p``, or the pair ``[1 - p, p]``."""
    *hidden, last = _drop_output_quantizer(network.layers)
    if not hidden or not isinstance(hidden[-1].activation, Sigmoid):
        return False
    if last.sources != (len(hidden),) or last.products or last.window or hidden[-1].pool:
        return False
    weights, bias = last.adder.weights, last.adder.bias
    if weights.shape == (1, 2):
        return np.array_equal(weights, [[-1, 1]]) and np.array_equal(bias, [1, 0])
    return np.array_equal(weights, np.eye(len(bias))) and not bias.any()


def _drop_output_quantizer(layers: Sequence[Layer]) -> Sequence[Layer]:
    """Return the layers without a final quantizer that only rounds the outputs."""
    if len(layers) < 3 or not isinstance(layers[-2].activation, Quantizer):
        return layers
    *earlier, rounding, last = layers
    if last.sources != (len(layers) - 1,) or last.products or last.window or rounding.pool:
        return layers
    weights = rounding.adder.weights @ last.adder.weights
    bias = rounding.adder.bias @ last.adder.weights + last.adder.bias
    adder = Adder(weights.round(5), bias.round(5))
    return [*earlier, replace(rounding, adder=adder, activation=None)]


def convert_to_logits(network: LayeredNetwork) -> tuple[LayeredNetwork, tuple[str, ...]]:
    """Drop a final sigmoid and turn a lone logit ``z`` into ``[0, z]``. Also returns notes."""
    layers, notes = list(network.layers), []
    if ends_in_sigmoid(network):
        *earlier, sigmoid, _ = _drop_output_quantizer(layers)
        layers = [*earlier, replace(sigmoid, activation=None)]
        notes.append("The final Sigmoid was dropped: it does not change which class wins.")
    adder = layers[-1].adder
    if len(adder.bias) == 1:
        pair = Adder(np.pad(adder.weights, ((0, 0), (1, 0))), np.pad(adder.bias, (1, 0)))
        layers[-1] = replace(layers[-1], adder=pair)
        notes.append("The model's one logit z became the scores [0, z] of two classes.")
    return network.replace_layers(layers), tuple(notes)
