"""Folds input normalization into a network's weights."""

import numpy as np
from numpy.typing import ArrayLike

from binsum.quant.graph.dual_graph import Floats
from binsum.quant.graph.layers import (
    LayeredNetwork,
    concatenate_source_values,
    fold_input_affine,
)
from binsum.support.errors import BinsumError


def fold_normalization(
    network: LayeredNetwork,
    shape: tuple[int, ...],
    mean: ArrayLike | None,
    deviation: ArrayLike | None,
) -> LayeredNetwork:
    """Return a network that computes ``network((x - mean) / deviation)`` from ``x``."""
    if mean is None and deviation is None:
        return network
    means, deviations = parse_normalization(shape, mean, deviation)
    gain, shift = 1 / deviations, -means / deviations
    if pixels := network.pixels:
        if np.ptp(gain[pixels.table], axis=0).any() or np.ptp(shift[pixels.table], axis=0).any():
            raise BinsumError(
                "A convolution treats all positions alike, so --input-mean and --input-std must "
                "be one value, or one for each channel."
            )
        gain, shift = gain[pixels.table[0]], shift[pixels.table[0]]
    hidden = network.channel_counts[1:]
    gains, shifts = [gain, *map(np.ones, hidden)], [shift, *map(np.zeros, hidden)]
    folded = [
        fold_input_affine(
            layer, concatenate_source_values(layer, gains), concatenate_source_values(layer, shifts)
        )
        for layer in network.layers
    ]
    return network.replace_layers(folded)


def parse_normalization(
    shape: tuple[int, ...], mean: ArrayLike | None, deviation: ArrayLike | None
) -> tuple[Floats, Floats]:
    """Return the mean and the standard deviation of each input."""
    means = _broadcast_to_inputs(0 if mean is None else mean, shape, "--input-mean")
    deviations = _broadcast_to_inputs(1 if deviation is None else deviation, shape, "--input-std")
    if (deviations <= 0).any():
        raise BinsumError("--input-std must be above 0. For an input that is constant, give 1.")
    return means, deviations


def _broadcast_to_inputs(given: ArrayLike, shape: tuple[int, ...], option: str) -> Floats:
    try:
        values = np.asarray(given.split(",") if isinstance(given, str) else given, float).ravel()
    except TypeError, ValueError:
        values = np.array([np.nan])
    if not np.isfinite(values).all():
        raise BinsumError(f"{option} takes numbers, such as 127.5 or 124,116,104, not {given!r}.")
    count = int(np.prod(shape))
    if len(values) in (1, count):
        return np.broadcast_to(values, count)
    first, last = len(values) == shape[0], len(values) == shape[-1]
    if first == last:
        raise BinsumError(
            f"{option} has {len(values)} values, and the model's input has shape {shape}. Give "
            f"one value, one for each of the {count} inputs, or one per channel if only the first "
            "or only the last axis has that length."
        )
    copies = count // len(values)
    return np.repeat(values, copies) if first else np.tile(values, copies)
