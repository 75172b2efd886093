"""A convolution as an addend layer: one kernel, whose addends are applied at every position."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binsum.quant.cost_model import AddendCosts
from binsum.quant.design import Integers
from binsum.quant.graph.dual_graph import Floats
from binsum.quant.graph.spatial import (
    TapIndices,
    WindowVertex,
    from_planes,
    gather_taps,
    scatter_taps,
    to_planes,
)
from binsum.quant.graph.vertices import concatenate_signals, split_dual
from binsum.quant.qat import kernels
from binsum.quant.qat.addends import NO_NOISE, Addends, Backpropagator
from binsum.quant.qat.kernels import Indices, allocate_aligned
from binsum.support.kernels import kernel

# The two values of the one-bit padding flag.
INSIDE, OUTSIDE = 0.25, 0.75
# Window columns are gathered for this many rows at a time, so that they stay in the CPU cache.
BLOCK_ROWS = 1024


class ConvolutionAddends(Addends):
    """Addends whose ``sources`` are the columns of a sliding window.

    The padding must be a value that its signal can take. Where the source model's padding is not,
    ``has_padding_flag`` is set: the layer reads one more channel after those of its arguments,
    which marks the taps outside the image and whose weights correct the difference.
    """

    def __init__(
        self,
        window: WindowVertex,
        weights: Floats,
        offsets: Floats,
        *,
        has_padding_flag: bool,
        **table_options: Any,
    ) -> None:
        super().__init__(weights, offsets, **table_options)
        self.window, self.has_padding_flag, self.positions = (
            window,
            has_padding_flag,
            window.positions,
        )

    def get_cost_multiplier(self, costs: AddendCosts) -> float:
        if costs.per_position:
            return self.positions
        if self.positions > 1:
            return 1
        taps = self.window.geometry.taps
        return min(costs.storage_fraction + costs.datapath_positions / taps, 1)

    def to_planes(self, signals: Floats) -> Floats:
        """Return the channel planes that the window slides over, the padding flag included."""
        if self.has_padding_flag:
            signals = concatenate_signals(
                [signals, np.full((len(signals), 1), INSIDE, signals.dtype)]
            )
        return to_planes(signals, self.window.geometry.source.positions)

    def count_bits_read(self) -> Integers:
        bit_counts: Integers = (
            super().count_bits_read().reshape(self.window.geometry.taps, -1).max(axis=0)
        )
        return bit_counts

    def _select_columns(self, signals: Floats, columns: Indices) -> Floats:
        return from_planes(
            self.window.gather_columns(self.to_planes(signals), columns.astype(np.intp))
        )

    def _compute_statistics(self, signals: Floats) -> tuple[Floats, Floats]:
        planes, window = self.to_planes(signals), self.window
        # The padding is appended as a last position, which the source index -1 selects.
        means = np.vstack([planes.mean(axis=2).T, window.padding])[window.tap_positions]
        variances = np.vstack([planes.var(axis=2).T, 0 * window.padding])[window.tap_positions]
        deviations = np.sqrt(variances.mean(axis=1) + means.var(axis=1))
        return means.mean(axis=1).ravel().astype(np.float32), deviations.ravel().astype(np.float32)

    def _compute_sums(
        self, arguments: Sequence[Floats], weight_variances: Floats
    ) -> tuple[Floats, Backpropagator]:
        planes, window = self.to_planes(concatenate_signals(arguments)), self.window
        # Only columns that are read are gathered, and only sums that have addends are computed.
        columns, sources = _compact_indices(self.sources, len(self.centers))
        active_sums, targets = _compact_indices(self.targets, len(self.sum_deviations))
        layer = sources, targets, self.weights, self.bits, weight_variances, self.centers[columns]
        window_arrays = planes, window.padding, window.tap_positions, columns
        count = len(active_sums) * self.positions * planes.shape[2]
        noise = self.noise.draw_values(count) if self.noise else NO_NOISE
        sums, variance_derivatives = _compute_sums(
            window_arrays, layer, active_sums, self.offsets, noise
        )

        def backpropagate(
            dual: Floats, requires_grad: bool
        ) -> tuple[Floats, Floats, Sequence[Floats]]:
            duals = np.ascontiguousarray(dual.T)
            gradient, offset_gradient, plane_duals = _backpropagate_sums(
                window_arrays, layer, active_sums, duals, variance_derivatives, requires_grad
            )
            image = from_planes(plane_duals[: len(planes) - self.has_padding_flag])
            return gradient, offset_gradient, split_dual(image, arguments) if requires_grad else ()

        return sums.T, backpropagate


WindowArrays = tuple[Floats, Floats, TapIndices, TapIndices]
KernelArrays = tuple[Indices, Indices, Floats, Floats, Floats, Floats]


@kernel
def _compact_indices(indices: Indices, count: int) -> tuple[NDArray[np.intp], Indices]:
    """Return the distinct ``indices``, and the position of each index among them."""
    present = np.zeros(count, np.bool_)
    present[indices] = True
    return np.flatnonzero(present), (np.cumsum(present) - 1)[indices].astype(np.uint32)


@kernel
def _get_block_positions(samples: int) -> int:
    """Return the number of output positions in a block."""
    return BLOCK_ROWS // (samples + 1) + 1


@kernel
def _gather_block(window_arrays: WindowArrays, first: int, outputs: int) -> Floats:
    planes, padding, source_indices, columns = window_arrays
    samples = planes.shape[2]
    gathered = allocate_aligned(len(columns), outputs * samples)
    gather_taps(
        planes,
        padding,
        source_indices,
        first,
        columns,
        gathered.reshape(len(columns), outputs, samples),
    )
    return gathered


@kernel
def _compute_sums(
    window_arrays: WindowArrays,
    layer: KernelArrays,
    active_sums: TapIndices,
    offsets: Floats,
    noise: Floats,
) -> tuple[Floats, Floats]:
    """Apply ``kernels.compute_sums`` to each block of positions."""
    samples, positions = window_arrays[0].shape[2], window_arrays[2].shape[1]
    step, variance_derivatives = (
        _get_block_positions(samples),
        np.empty(len(active_sums) * positions * samples, np.float32),
    )
    sums = np.empty((len(offsets), positions * samples), np.float32)
    for target in range(len(offsets)):
        if target not in active_sums:
            sums[target] = offsets[target]
    for first in range(0, positions, step):
        gathered, start = (
            _gather_block(window_arrays, first, min(step, positions - first)),
            first * samples,
        )
        block, slopes = kernels.compute_sums(
            gathered, *layer, offsets[active_sums], noise[start * len(active_sums) :]
        )
        _copy_values(slopes.ravel(), variance_derivatives[start * len(active_sums) :])
        for index in range(len(active_sums)):
            _copy_values(block[index], sums[active_sums[index], start : start + gathered.shape[1]])
    return sums, variance_derivatives


@kernel
def _backpropagate_sums(
    window_arrays: WindowArrays,
    layer: KernelArrays,
    active_sums: TapIndices,
    duals: Floats,
    variance_derivatives: Floats,
    requires_grad: bool,
) -> tuple[Floats, Floats, Floats]:
    """Apply ``kernels.backpropagate_sums`` to each block of positions."""
    planes, _, source_indices, columns = window_arrays
    samples, positions = planes.shape[2], source_indices.shape[1]
    gradient, offset_gradient = (
        np.zeros((3, len(layer[0])), np.float32),
        np.zeros(len(duals), np.float32),
    )
    plane_duals = np.zeros((len(planes) * requires_grad, planes.shape[1], samples), np.float32)
    for target in range(len(duals)):
        offset_gradient[target] = duals[target].sum()
    for first in range(0, positions, _get_block_positions(samples)):
        outputs = min(_get_block_positions(samples), positions - first)
        rows, start = outputs * samples, first * samples
        block = allocate_aligned(len(active_sums), rows)
        slopes = variance_derivatives[start * len(active_sums) :][: block.size].reshape(block.shape)
        for index in range(len(active_sums)):
            _copy_values(duals[active_sums[index], start : start + rows], block[index])
        gathered = _gather_block(window_arrays, first, outputs)
        block_gradient, _, gathered_duals = kernels.backpropagate_sums(
            gathered, *layer, block, slopes, requires_grad
        )
        gradient += block_gradient
        if requires_grad:
            scatter_taps(
                gathered_duals.reshape(len(columns), outputs, samples),
                source_indices,
                first,
                columns,
                plane_duals,
            )
    return gradient, offset_gradient, plane_duals


@kernel
def _copy_values(source: Floats, target: Floats) -> None:
    """Copy element by element, which is many times faster than Numba's slice assignment."""
    for index in range(len(source)):
        target[index] = source[index]
