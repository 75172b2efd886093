"""Functional coverage of a design: the range of each signal, divided into bins.

The model needs only a design's bounds and tensor values, so it applies to every node kind.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from binsum.quant.design import Design, Integers
from binsum.quant.design.analysis import count_readers, select_varying_channels

# A signal with at most this many values has one bin per value.
MAX_EXACT_BINS = 256
# A wider signal has 2 ** MANTISSA_BITS bins per power of two and sign, and one for each bound.
MANTISSA_BITS = 2
# A tensor with more values per row is monitored at a random sample of them.
MAX_SIGNALS_PER_TENSOR = 512
# The number of tensor values that are held in memory at once.
BATCH_VALUE_COUNT = 1 << 22


def count_values_per_row(design: Design) -> int:
    """Return the number of values in all tensors for one input row: the cost of evaluating it."""
    shapes = zip(design.grids, design.bounds, strict=True)
    return sum(grid.positions * len(bounds) for grid, bounds in shapes)


@dataclass(frozen=True)
class Signals:
    """Some values of one tensor. ``positions`` and ``channels`` have one element per value."""

    tensor: int
    positions: Integers
    channels: Integers


def evaluate_signals(design: Design, signals: Sequence[Signals], codes: Integers) -> Integers:
    """Return the values of ``signals``, in order, with one row per row of ``codes``."""
    batch_size = BATCH_VALUE_COUNT // count_values_per_row(design) + 1
    values = np.empty((len(codes), sum(len(group.channels) for group in signals)), np.int64)
    for start in range(0, len(codes), batch_size):
        batch = codes[start : start + batch_size]
        tensors, row_indices, column = (
            design.evaluate_tensors(batch),
            np.arange(len(batch))[:, None],
            0,
        )
        for group in signals:
            tensor, position_count = tensors[group.tensor], design.grids[group.tensor].positions
            values[start : start + batch_size, column : column + len(group.channels)] = (
                tensor[row_indices * position_count + group.positions, group.channels]
                if position_count > 1
                else tensor[:, group.channels]
            )
            column += len(group.channels)
    return values


class CoverageModel:
    """The monitored signals of ``design`` and their bins.

    The signals are the inputs, the live channels of every other tensor and, for a classifier, each
    score's margin over the highest other score. A positive margin means that the class wins, and a
    small one is a near-tie. ``weights`` has one element per signal, and adds up to 1 per tensor.
    ``tensors`` has the tensor of each signal except the margins, which come last.
    """

    def __init__(self, design: Design, generator: np.random.Generator) -> None:
        self._design = design
        live_channels = [range(len(design.inputs)), *count_readers(design)[1:]]
        self._signals = [
            _sample_signals(design, tensor, channels, generator)
            for tensor, channels in enumerate(live_channels)
        ]
        bounds = [design.bounds[each.tensor][k] for each in self._signals for k in each.channels]
        score_bounds = design.bounds[-1]
        is_classifier = design.output.kind != "values" and len(score_bounds) > 1
        self._margin_count = len(score_bounds) if is_classifier else 0
        classes = np.arange(self._margin_count)
        self._signals.append(Signals(len(design.nodes), np.zeros_like(classes), classes))
        max_margin = max(high for _, high in score_bounds) - min(low for low, _ in score_bounds)
        margin_bounds = [(-max_margin, max_margin)] * self._margin_count
        self._lows, self._highs = np.array([*bounds, *margin_bounds], np.int64).T
        sizes = [len(group.channels) for group in self._signals]
        self.tensors = np.repeat([group.tensor for group in self._signals[:-1]], sizes[:-1])
        self.weights = (1 / np.repeat(sizes, sizes)).astype(np.float32)

        self._wide = np.flatnonzero(self._highs >= self._lows + MAX_EXACT_BINS)
        self._origins = np.clip(0, self._lows, self._highs)[self._wide]
        self._low_bins = _to_logarithmic_scale(self._lows[self._wide] - self._origins) - 1
        self._high_bins = _to_logarithmic_scale(self._highs[self._wide] - self._origins) + 1
        bin_counts = self._highs - self._lows + 1
        bin_counts[self._wide] = self._high_bins - self._low_bins + 1
        self._first_bins = np.cumsum(bin_counts) - bin_counts
        self.bin_count = int(bin_counts.sum())

    def evaluate_signals(self, codes: Integers) -> Integers:
        """Return the value of each signal for each row of ``codes``."""
        values = evaluate_signals(self._design, self._signals, codes)
        if self._margin_count:
            scores = values[:, -self._margin_count :]
            second, highest = np.split(np.sort(scores, axis=1)[:, -2:], 2, axis=1)
            scores -= np.where(scores == highest, second, highest)
        return values

    def assign_bins(self, values: Integers) -> NDArray[np.int32]:
        """Return the index of the bin, among those of all signals, for each of ``values``."""
        bins = values - self._lows
        wide = values[:, self._wide]
        wide_bins = _to_logarithmic_scale(wide - self._origins) - self._low_bins
        wide_bins += wide == self._highs[self._wide]
        wide_bins -= wide == self._lows[self._wide]
        bins[:, self._wide] = wide_bins
        bins += self._first_bins
        return np.asarray(bins, np.int32)


def _sample_signals(
    design: Design, tensor: int, live_channels: Iterable[int], generator: np.random.Generator
) -> Signals:
    channels = np.array(select_varying_channels(design, tensor, live_channels), np.int64)
    position_count = design.grids[tensor].positions
    signal_count = min(position_count * len(channels), MAX_SIGNALS_PER_TENSOR)
    positions = generator.integers(position_count, size=signal_count)
    return Signals(tensor, positions, np.resize(generator.permutation(channels), signal_count))


def _to_logarithmic_scale(values: Integers) -> Integers:
    """Map ``values`` monotonically to their sign, exponent and ``MANTISSA_BITS`` leading bits."""
    float_bits = np.abs(values).astype(np.float32).view(np.int32) - np.float32(0.5).view(np.int32)
    compressed: Integers = np.sign(values) * (float_bits >> (23 - MANTISSA_BITS))
    return compressed
