"""The activations of models that were quantized before their import."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from binsum.quant.graph.activations import Activation, Clip, Threshold
from binsum.quant.graph.dual_graph import Floats
from binsum.quant.graph.layers import LayeredNetwork

# QONNX's names. UP and DOWN are away from zero and towards it.
ROUNDINGS: dict[str, Callable[[Floats], Floats]] = {
    "HALF_EVEN": np.rint,
    "FLOOR": np.floor,
    "CEIL": np.ceil,
    "DOWN": np.trunc,
    "UP": lambda sums: np.copysign(np.ceil(abs(sums)), sums),
    "HALF_UP": lambda sums: np.copysign(np.floor(abs(sums) + 0.5), sums),
    "HALF_DOWN": lambda sums: np.copysign(np.ceil(abs(sums) - 0.5), sums),
}


class Quantizer(Activation):
    """The sum, rounded and then clipped to the integers ``low`` and ``high``.

    The derivative is the straight-through estimator.
    """

    def __init__(self, low: float, high: float, rounding: str = "HALF_EVEN") -> None:
        super().__init__()
        self.low, self.high, self.rounding = float(low), float(high), rounding

    def value(self, sums: Floats) -> Floats:
        return np.clip(ROUNDINGS[self.rounding](sums), self.low, self.high)

    def derivative(self, sums: Floats, values: Floats) -> Floats:
        return ((sums > self.low - 0.5) & (sums < self.high + 0.5)).astype(sums.dtype)


class InclusiveThreshold(Threshold):
    """A threshold that is also 1 at 0."""

    def value(self, sums: Floats) -> Floats:
        return (sums >= 0).astype(sums.dtype)


def replace_quantizers_with_clips(network: LayeredNetwork) -> LayeredNetwork:
    """Return ``network`` with clips for quantizers, for a student that learns its bit widths."""
    layers = [
        replace(layer, activation=Clip(layer.activation.low, layer.activation.high))
        if isinstance(layer.activation, Quantizer)
        else layer
        for layer in network.layers
    ]
    return network.replace_layers(layers)
