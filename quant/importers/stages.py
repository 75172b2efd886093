"""The stages of a traced network, before they are converted to layers."""

from typing import Literal, NamedTuple

import numpy as np

from binsum.quant.design.geometry import Geometry
from binsum.quant.graph.activations import Activation
from binsum.quant.graph.vertices import Adder
from binsum.quant.importers.affine import Affine, Array
from binsum.support.errors import BinsumError


class WindowOp(NamedTuple):
    """The convolution or pooling of ``node``. A kernel has the axes tap, channel and output."""

    node: str
    geometry: Geometry
    kernel: Array | Literal["maximum", "sum"]
    layer_name: str | None = None


class TracedStage(NamedTuple):
    """Signals that are an ``activation`` of ``sums``, or the result of a ``window_op`` on them.

    With a ``window_op``, the sums and the signals both have the axes row, column and channel.
    """

    sums: Affine
    activation: Activation | None
    window_op: WindowOp | None = None


def create_finite_adder(weights: Array, bias: Array) -> Adder:
    largest = np.finfo(np.float32).max
    if not all((np.abs(values) <= largest).all() for values in (weights, bias)):
        raise BinsumError(
            "Some of the model's weights are NaN or infinite. Either its training diverged, or "
            "it divides by zero, as a scaler does on a constant column. Fix that and export again."
        )
    return Adder(np.ascontiguousarray(weights, float), bias.astype(float).ravel())
