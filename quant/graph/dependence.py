"""Which inputs a network's outputs depend on."""

import numpy as np
from numpy.typing import NDArray

from binsum.quant.graph.dual_graph import Floats
from binsum.quant.graph.layers import LayeredNetwork, replace_weights

# An input whose influence is below this fraction of the largest is lost in float32's rounding.
MIN_RELATIVE_INFLUENCE = 2.0**-24


def find_used_inputs(network: LayeredNetwork, magnitudes: Floats) -> NDArray[np.bool_]:
    """Return which inputs reach an output through the weights, if they vary by ``magnitudes``.

    An input's influence is the sum of the absolute weights' products over all its paths.
    """
    widths = _get_source_widths(network)
    influences = [np.zeros(width) for width in widths[:-1]] + [np.ones(widths[-1])]
    for index, layer in reversed(list(enumerate(network.layers))):
        totals = abs(layer.adder.weights) @ influences[index + 1]
        ends = np.cumsum([widths[source] for source in layer.sources])
        if products := layer.products:
            totals, product_totals = np.split(totals, [ends[-1]])
            np.add.at(totals, products.left, product_totals)
            np.add.at(totals, products.right, product_totals)
        totals = totals.reshape(-1, ends[-1]).sum(axis=0)
        for source, part in zip(layer.sources, np.split(totals, ends[:-1]), strict=True):
            influences[source] += part
    by_input = influences[0]
    if pixels := network.pixels:
        by_input = np.empty(network.inputs)
        by_input[pixels.table] = influences[0]
    by_input = by_input * magnitudes
    return np.asarray(by_input > MIN_RELATIVE_INFLUENCE * by_input.max())


def remove_unused_weights(network: LayeredNetwork, is_used: NDArray[np.bool_]) -> LayeredNetwork:
    """Return ``network`` with zero weights on the other inputs, so that training adds none."""
    if is_used.all():
        return network
    masks = [np.ones(width, bool) for width in _get_source_widths(network)]
    masks[0] = is_used[network.pixels.table].any(axis=0) if network.pixels else is_used
    layers = []
    for layer in network.layers:
        mask = np.concatenate([masks[source] for source in layer.sources])
        if products := layer.products:
            mask = np.concatenate([mask, mask[products.left] & mask[products.right]])
        weights = layer.adder.weights * np.resize(mask, len(layer.adder.weights))[:, None]
        layers.append(replace_weights(layer, weights, layer.adder.bias))
    return network.replace_layers(layers)


def _get_source_widths(network: LayeredNetwork) -> list[int]:
    first, *others = network.channel_counts
    return [network.pixels.channels if network.pixels else first, *others]
