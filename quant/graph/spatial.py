"""The vertices that move signals between the positions of an image.

After ``PixelsVertex``, a signal has a row for each sample at each position, so every other vertex
works at all positions with the same parameters. Unlike in a design, the samples of one position are
contiguous: the inner loops run over those, and so vectorize for any window geometry.
"""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from binsum.quant.design.geometry import Geometry, Grid
from binsum.quant.graph.dual_graph import Duals, Floats, Network, Pullback, Vertex
from binsum.quant.graph.vertices import concatenate_signals, split_dual
from binsum.support.kernels import kernel

TapIndices = NDArray[np.intp]


def to_planes(image: Floats, positions: int) -> Floats:
    """Return ``image`` with the axes channel, position and sample."""
    shape = image.shape[1], positions, len(image) // positions
    return np.ascontiguousarray(image.T).reshape(shape)


def from_planes(planes: Floats) -> Floats:
    """The inverse of ``to_planes``."""
    return planes.reshape(len(planes), planes.shape[1] * planes.shape[2]).T


class PixelsVertex(Vertex):
    """Turns flat rows into images. ``table`` has the input index for each position and channel."""

    def __init__(self, grid: Grid, table: ArrayLike) -> None:
        super().__init__()
        self.grid, self.positions = grid, grid.positions
        self.table = np.asarray(table, np.intp).reshape(grid.positions, -1)

    @property
    def channels(self) -> int:
        return int(self.table.shape[1])

    def rule(self, *arguments: Floats) -> tuple[Floats, Pullback]:
        (rows,) = arguments

        def pullback(dual: Floats, requires_grad: bool) -> Duals:
            if not requires_grad:
                return Duals((), {})
            return Duals((dual.T.reshape(rows.T.shape)[np.argsort(self.table.T, None)].T,), {})

        return from_planes(rows.T.take(self.table.T, axis=0)), pullback


def get_input_layout(network: Network) -> PixelsVertex | None:
    """Return the input layout of a convolutional network."""
    return next((vertex for vertex, _ in network.steps if isinstance(vertex, PixelsVertex)), None)


class WindowVertex(Vertex):
    """Concatenates what each tap reads (im2col), so that an adder on it is a convolution.

    Column ``tap * channels + channel`` is the channel's ``padding`` where the tap lies outside the
    image.
    """

    def __init__(self, geometry: Geometry, padding: ArrayLike) -> None:
        super().__init__()
        self.geometry, self.padding = geometry, np.asarray(padding, float)
        self.positions, self.tap_positions = geometry.grid.positions, geometry.tap_positions

    def rule(self, *arguments: Floats) -> tuple[Floats, Pullback]:
        planes = to_planes(concatenate_signals(arguments), self.geometry.source.positions)
        columns = np.arange(self.geometry.taps * len(planes))
        gathered = self.gather_columns(planes, columns)

        def pullback(dual: Floats, requires_grad: bool) -> Duals:
            if not requires_grad:
                return Duals((), {})
            total = np.zeros(planes.shape, dual.dtype)
            scatter_taps(to_planes(dual, self.positions), self.tap_positions, 0, columns, total)
            return Duals(split_dual(from_planes(total), arguments), {})

        return from_planes(gathered), pullback

    def gather_columns(self, planes: Floats, columns: TapIndices) -> Floats:
        """Return the planes of these ``columns``."""
        gathered = np.empty((len(columns), self.positions, planes.shape[2]), planes.dtype)
        gather_taps(planes, self.padding, self.tap_positions, 0, columns, gathered)
        return gathered


class PoolVertex(Vertex):
    """Each channel's maximum over the taps inside the image, or its sum over an unpadded window."""

    def __init__(self, geometry: Geometry, operation: Literal["maximum", "sum"]) -> None:
        super().__init__()
        if operation == "sum" and geometry.padded:
            raise ValueError("a padded sum must be written as a convolution")
        self.geometry, self.operation = geometry, operation
        self.positions, tap_positions = geometry.grid.positions, geometry.tap_positions
        # A tap outside the image reads the window's last position again, which changes no maximum.
        self.tap_positions = np.where(tap_positions < 0, tap_positions.max(axis=0), tap_positions)

    def rule(self, *arguments: Floats) -> tuple[Floats, Pullback]:
        planes = to_planes(arguments[0], self.geometry.source.positions)
        if self.operation == "maximum":
            pooled, argmax_taps = _pool_maxima(planes, self.tap_positions)
        else:
            pooled, argmax_taps = (
                _pool_sums(planes, self.tap_positions),
                np.empty((0, 0, 0), np.int32),
            )

        def pullback(dual: Floats, requires_grad: bool) -> Duals:
            total = np.zeros(planes.shape, dual.dtype)
            _backpropagate_pool(
                to_planes(dual, self.positions), self.tap_positions, argmax_taps, total
            )
            return Duals((from_planes(total),), {})

        return from_planes(pooled), pullback


@kernel
def gather_taps(
    planes: Floats,
    padding: Floats,
    tap_positions: TapIndices,
    first: int,
    columns: TapIndices,
    gathered: Floats,
) -> None:
    """Fill ``gathered`` with a window's ``columns``, at the outputs from ``first`` on."""
    for index in range(len(columns)):
        tap, channel = columns[index] // len(planes), np.uint32(columns[index] % len(planes))
        for output in range(gathered.shape[1]):
            position = tap_positions[tap, first + output]
            if position < 0:
                gathered[index, output] = padding[channel]
            else:
                for sample in range(gathered.shape[2]):
                    gathered[index, output, sample] = planes[channel, np.uint32(position), sample]


@kernel
def scatter_taps(
    duals: Floats, tap_positions: TapIndices, first: int, columns: TapIndices, total: Floats
) -> None:
    """Add the adjoint of ``gather_taps`` to ``total``."""
    for index in range(len(columns)):
        tap, channel = columns[index] // len(total), np.uint32(columns[index] % len(total))
        for output in range(duals.shape[1]):
            position = tap_positions[tap, first + output]
            if position >= 0:
                for sample in range(duals.shape[2]):
                    total[channel, np.uint32(position), sample] += duals[index, output, sample]


@kernel
def _pool_maxima(planes: Floats, tap_positions: TapIndices) -> tuple[Floats, NDArray[np.int32]]:
    """Return the maxima, and the first tap that holds each."""
    maxima = np.full((len(planes), tap_positions.shape[1], planes.shape[2]), -np.inf, planes.dtype)
    argmax_taps = np.zeros(maxima.shape, np.int32)
    for channel in range(len(planes)):
        for output in range(tap_positions.shape[1]):
            for tap in range(len(tap_positions)):
                position = np.uint32(tap_positions[tap, output])
                for sample in range(planes.shape[2]):
                    value = planes[channel, position, sample]
                    if value > maxima[channel, output, sample]:
                        maxima[channel, output, sample] = value
                        argmax_taps[channel, output, sample] = tap
    return maxima, argmax_taps


@kernel
def _pool_sums(planes: Floats, tap_positions: TapIndices) -> Floats:
    sums = np.zeros((len(planes), tap_positions.shape[1], planes.shape[2]), planes.dtype)
    for channel in range(len(planes)):
        for output in range(tap_positions.shape[1]):
            for tap in range(len(tap_positions)):
                position = np.uint32(tap_positions[tap, output])
                for sample in range(planes.shape[2]):
                    sums[channel, output, sample] += planes[channel, position, sample]
    return sums


@kernel
def _backpropagate_pool(
    duals: Floats, tap_positions: TapIndices, argmax_taps: NDArray[np.int32], total: Floats
) -> None:
    """Add each dual to the tap of its maximum, or to all taps if ``argmax_taps`` is empty."""
    for channel in range(len(duals)):
        for output in range(tap_positions.shape[1]):
            for tap in range(len(tap_positions)):
                position = np.uint32(tap_positions[tap, output])
                for sample in range(duals.shape[2]):
                    if not len(argmax_taps) or argmax_taps[channel, output, sample] == tap:
                        total[channel, position, sample] += duals[channel, output, sample]
