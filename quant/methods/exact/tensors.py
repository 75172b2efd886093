"""The integer tensors of a design under construction, and sums that are not yet added to it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from binsum.quant.design import Integers
from binsum.quant.design.builder import DesignBuilder
from binsum.quant.graph.dual_graph import Floats
from binsum.support.errors import BinsumError

# Thresholds are found in double precision, which must hold every value of a sum.
MAX_SUM_BITS = 52


class ScaledTensor(NamedTuple):
    """A tensor whose channels represent ``scales * integer + offsets``. Scales are positive."""

    tensor: int
    scales: Floats
    offsets: Floats


class PendingSums(NamedTuple):
    """``tensor @ weights``, deferred so that the consumer's offset needs no second adder."""

    tensor: int
    weights: Integers
    layer_name: str | None = None

    @property
    def is_identity(self) -> bool:
        """Whether the weights are the identity matrix."""
        count = len(self.weights)
        diagonal = self.weights.shape == (count, count) and (self.weights.diagonal() == 1).all()
        return bool(diagonal and np.count_nonzero(self.weights) == count)

    def select_channels(self, channels: Sequence[int] | Integers) -> PendingSums:
        return self._replace(weights=self.weights[:, channels])


class SumWidthError(BinsumError):
    def __str__(self) -> str:
        return (
            f"An exact design would need sums of more than {MAX_SUM_BITS} bits. Give a narrower "
            "--input-format, quantize between the layers, or leave out --exact."
        )


def compute_sum_bounds(builder: DesignBuilder, sums: PendingSums) -> Integers:
    """Return an array of two rows: the minima and the maxima of ``sums``."""
    bounds, weights = builder.get_bounds_array(sums.tensor), sums.weights
    if (abs(bounds).max(axis=0).astype(float) @ abs(weights) >= 2**MAX_SUM_BITS).any():
        raise SumWidthError
    return np.asarray(bounds @ weights.clip(min=0) + bounds[::-1] @ weights.clip(max=0))


def add_sums(builder: DesignBuilder, sums: PendingSums, offsets: ArrayLike = 0) -> int:
    """Add ``sums`` plus ``offsets`` to the design, unless that is the source tensor itself."""
    if sums.is_identity and not np.any(offsets):
        return sums.tensor
    tensor = builder.add_sum(sums.tensor, sums.weights, offsets)
    builder.set_layer_name(tensor, sums.layer_name)
    return tensor


def add_scaling(
    builder: DesignBuilder, tensor: int, factors: Integers, offsets: ArrayLike = 0
) -> int:
    """Add ``tensor * factors + offsets``, with a factor for each channel."""
    return add_sums(builder, PendingSums(tensor, np.diag(factors)), offsets)


def add_selection(builder: DesignBuilder, tensor: int, channels: Integers) -> int:
    """Add the tensor that holds these ``channels`` of ``tensor``, unchanged."""
    lows, highs = builder.get_bounds_array(tensor)[:, channels]
    return builder.add_requantize(tensor, lows=lows, highs=highs, channels=channels)
