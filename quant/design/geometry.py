"""Sliding-window geometry, shared by the float model and the design.

An image is stored with a row for each position of each sample, in row-major order, and a column for
each channel. A sequence is an image of height 1. A *tap* is one element of a window.
"""

from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import pydantic
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

from binsum.quant.design.ports import Record

MAX_POSITIONS = 1 << 22

Count = Annotated[int, pydantic.Field(ge=1, le=MAX_POSITIONS)]
Padding = Annotated[int, pydantic.Field(ge=0, le=MAX_POSITIONS)]


class Grid(NamedTuple):
    """The spatial shape of one sample."""

    height: int = 1
    width: int = 1

    @classmethod
    def from_size(cls, height: int, width: int) -> Grid:
        """Return the canonical grid, in which a single column is represented as a single row."""
        return cls(1, height) if width == 1 else cls(height, width)

    @property
    def positions(self) -> int:
        return self.height * self.width


FLAT = Grid()


class Axis(Record):
    """A window along one axis of ``size`` positions, with padding ``before`` and ``after``."""

    size: Count = 1
    kernel: Count = 1
    stride: Count = 1
    dilation: Count = 1
    before: Padding = 0
    after: Padding = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        return (self.before + self.size + self.after - self.span) // self.stride + 1

    @property
    def tap_positions(self) -> NDArray[np.intp]:
        """The source position of each tap for each output. Padding is outside ``range(size)``."""
        taps = np.arange(self.kernel) * self.dilation - self.before
        return np.add.outer(taps, np.arange(self.outputs) * self.stride)

    @property
    def has_trailing_padding(self) -> bool:
        """Whether any tap reads padding after the last position."""
        return (self.outputs - 1) * self.stride + self.span - self.before > self.size

    @property
    def padded(self) -> bool:
        return self.before > 0 or self.has_trailing_padding


class Geometry(Record):
    """A window on an image. Its taps are numbered in row-major order."""

    rows: Axis = Axis()
    columns: Axis = Axis()

    @pydantic.model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        if min(self.rows.outputs, self.columns.outputs) < 1:
            raise ValueError("a window is larger than its padded image")
        if max(self.source.positions, self.grid.positions, self.taps) > MAX_POSITIONS:
            raise ValueError(f"an image has more than {MAX_POSITIONS:,} positions")
        return self

    @classmethod
    def make_global(cls, grid: Grid) -> Self:
        """Return the global window, which has a tap for every position and flattens an image."""
        rows, columns = (Axis(size=size, kernel=size) for size in grid)
        return cls(rows=rows, columns=columns)

    @property
    def source(self) -> Grid:
        return Grid(self.rows.size, self.columns.size)

    @property
    def grid(self) -> Grid:
        return Grid.from_size(self.rows.outputs, self.columns.outputs)

    @property
    def taps(self) -> int:
        return self.rows.kernel * self.columns.kernel

    @property
    def padded(self) -> bool:
        return self.rows.padded or self.columns.padded

    @property
    def tap_positions(self) -> NDArray[np.intp]:
        """The source position of each tap for each output, or -1 for padding."""
        rows, columns = (
            self.rows.tap_positions[:, None, :, None],
            self.columns.tap_positions[None, :, None, :],
        )
        height, width = self.source
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        return np.where(inside, rows * width + columns, -1).reshape(self.taps, -1)

    def locate_tap(self, tap: int, position: int) -> int | None:
        """Return the source position that ``tap`` reads for an output, or ``None`` for padding."""
        row, column = (
            output * axis.stride + offset * axis.dilation - axis.before
            for axis, output, offset in zip(
                (self.rows, self.columns),
                divmod(position, self.columns.outputs),
                divmod(tap, self.columns.kernel),
                strict=True,
            )
        )
        height, width = self.source
        return row * width + column if 0 <= row < height and 0 <= column < width else None

    def view_taps(self, image: NDArray[Any], padding: ArrayLike) -> NDArray[Any]:
        """Return the taps, indexed by channel, tap row and column, sample, output row and column.

        ``padding`` is a scalar, or has one value per channel.
        """
        rows, columns, channel_count = self.rows, self.columns, image.shape[1]
        sample_count = len(image) // self.source.positions
        planes = image.T.reshape(channel_count, sample_count, *self.source)
        if rows.before or rows.after or columns.before or columns.after:
            sizes = (axis.before + axis.size + axis.after for axis in (rows, columns))
            padded = np.empty((channel_count, sample_count, *sizes), image.dtype)
            padded[...] = np.reshape(padding, (-1, 1, 1, 1))
            padded[:, :, rows.before :, columns.before :][:, :, : rows.size, : columns.size] = (
                planes
            )
            planes = padded
        windows: Any = sliding_window_view(planes, (rows.span, columns.span), (2, 3))
        steps = (rows.stride, columns.stride, rows.dilation, columns.dilation)
        taps: NDArray[Any] = windows[(..., *(slice(None, None, step) for step in steps))]
        return taps.transpose(0, 4, 5, 1, 2, 3)

    def gather_taps(
        self, image: NDArray[Any], padding: ArrayLike, taps: ArrayLike, channels: ArrayLike
    ) -> NDArray[Any]:
        """Return the image whose channel ``k`` is ``channels[k]`` at the tap ``taps[k]``."""
        rows, columns = np.divmod(np.asarray(taps, np.intp), self.columns.kernel)
        selected = self.view_taps(image, padding)[np.asarray(channels, np.intp), rows, columns]
        return np.ascontiguousarray(selected).reshape(len(rows), int(np.prod(selected.shape[1:]))).T
