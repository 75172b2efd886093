"""Optional skip connections from narrow earlier signals to each layer.

Reading an existing signal again costs only addends, while passing the same information through a
neuron also costs that neuron's sum and saturation.
"""

from dataclasses import replace

import numpy as np

from binsum.quant.graph.layers import (
    LayeredNetwork,
    replace_weights,
)

MAX_SOURCE_WIDTH = 128
INITIAL_WEIGHT = 1e-9


def add_skip_connections(network: LayeredNetwork) -> LayeredNetwork:
    """Return an equivalent network with near-zero skip weights, which training grows or prunes."""
    layers = list(network.layers)
    if network.positions > 1 or any(layer.products for layer in layers):
        return network
    sizes = network.channel_counts
    is_read = [np.zeros(size, bool) for size in sizes]
    for layer in layers:
        ends = np.cumsum([sizes[source] for source in layer.sources])
        used = np.split(layer.adder.weights.any(axis=1), ends[:-1])
        for source, channels in zip(layer.sources, used, strict=True):
            is_read[source] |= channels
    for index, layer in enumerate(layers):
        # Without this limit, the number of connections would be quadratic in the depth.
        earlier = range(max(index - 2, 0), index)
        if new_sources := [
            source
            for source in earlier
            if source not in layer.sources and sizes[source] <= MAX_SOURCE_WIDTH
        ]:
            available = np.concatenate([is_read[source] for source in new_sources])
            skip_weights = INITIAL_WEIGHT * np.outer(available, layer.adder.weights.any(axis=0))
            layer = replace(layer, sources=(*layer.sources, *new_sources))
            weights = np.concatenate([layer.adder.weights, skip_weights])
            layers[index] = replace_weights(layer, weights, layer.adder.bias)
    return network.replace_layers(layers)
