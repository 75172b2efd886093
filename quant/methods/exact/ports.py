"""Ports that carry the codes of a model's own input quantizer."""

import math
from collections.abc import Sequence

import numpy as np

from binsum.quant.design.ports import MAX_FIELD_BITS, Field, get_bit_width
from binsum.quant.graph.activations import Activation, Threshold
from binsum.quant.graph.layers import LayeredNetwork
from binsum.quant.graph.quantizers import InclusiveThreshold, Quantizer

# A sender rounds to the nearest. For another rounding, the middle of a code's step lies this many
# steps from the code, and a small bias to this side keeps the step's closed end within it.
STEP_CENTERS = {"HALF_EVEN": (0, 0), "FLOOR": (0.5, -1), "CEIL": (-0.5, 1)}
TIE_BIAS = 2.0**-48


def get_quantizer_fields(network: LayeredNetwork, names: Sequence[str]) -> tuple[Field, ...] | None:
    """Return fields whose encoding is the model's input quantizer, if it has one."""
    first, *others = (layer for layer in network.layers if 0 in layer.sources)
    weights = first.adder.weights
    if others or first.sources != (0,) or first.window or first.products:
        return None
    is_elementwise = all(np.count_nonzero(weights, axis=axis).max() <= 1 for axis in (0, 1))
    if (
        not is_elementwise
        or (weights < 0).any()
        or not (steps := _get_quantizer_steps(first.activation))
    ):
        return None
    low, high, center, side = steps
    if (bits := max(get_bit_width(low, max(high, 0)), 1)) > MAX_FIELD_BITS:
        return None
    gains, shifts = weights.sum(axis=1), first.adder.bias[weights.argmax(axis=1)]
    scales = 1 / np.where(gains > 0, gains, 1)
    offsets = (center + side * TIE_BIAS * 2**bits - shifts) * scales + 0.0
    channels = np.arange(len(names))
    if first.pixels:
        channels[first.pixels.table] = np.arange(first.pixels.channels)
    return tuple(
        Field(name=name, bits=bits, signed=low < 0, scale=scales[k], offset=offsets[k])
        for name, k in zip(names, channels, strict=True)
    )


def _get_quantizer_steps(activation: Activation | None) -> tuple[int, int, float, int] | None:
    if isinstance(activation, Threshold):
        return 0, 1, -0.5, -1 if isinstance(activation, InclusiveThreshold) else 1
    if not isinstance(activation, Quantizer) or activation.rounding not in STEP_CENTERS:
        return None
    if math.isinf(activation.high - activation.low):
        return None
    return int(activation.low), int(activation.high), *STEP_CENTERS[activation.rounding]
