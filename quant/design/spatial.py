"""The node kinds that move values between the positions of an image."""

from collections.abc import Sequence
from math import prod
from typing import ClassVar, Literal

import numpy as np

from binsum.quant.design.base import MAGNITUDE_LIMIT, BaseNode, Bounds, Index, Int63, Integers
from binsum.quant.design.geometry import FLAT, MAX_POSITIONS, Count, Geometry, Grid


class Pixels(BaseNode):
    """The inputs as an image. ``inputs`` lists their indices by position, then by channel.

    It can only be a design's first node, and is then the only reader of the inputs.
    """

    forwards_operand: ClassVar[bool] = True

    kind: Literal["pixels"] = "pixels"
    sources: tuple[Literal[0]] = (0,)
    height: Count
    width: Count
    inputs: tuple[Index, ...]

    @property
    def grid(self) -> Grid:
        return Grid.from_size(self.height, self.width)

    @property
    def table(self) -> Integers:
        """``inputs``, with a row for each position."""
        return np.array(self.inputs, np.int64).reshape(self.grid.positions, -1)

    def infer_bounds(self, source: Sequence[Bounds]) -> list[Bounds]:
        if sorted(self.inputs) != list(range(len(source))) or len(source) % self.grid.positions:
            raise ValueError("inputs does not list every input once, at equally many per position")
        if self.grid == FLAT:
            raise ValueError("an image has only one position")
        channels = [{source[index] for index in column} for column in self.table.T.tolist()]
        if any(len(channel) > 1 for channel in channels):
            raise ValueError("the inputs of one channel differ in their format")
        return [channel.pop() for channel in channels]

    def infer_shape(self, source: Grid) -> Grid:
        return self.grid

    def evaluate(self, source: Integers) -> Integers:
        planes = source[:, self.table.T].transpose(1, 0, 2)
        return planes.reshape(len(planes), len(source) * self.grid.positions).T

    def get_operands(self, channel: int) -> Sequence[int]:
        return self.inputs[channel :: len(self.inputs) // self.grid.positions]

    def get_operands_at(self, channel: int, position: int) -> Sequence[tuple[int, int]]:
        return [(self.inputs[position * len(self.inputs) // self.grid.positions + channel], 0)]


class Window(BaseNode):
    """Channel ``k`` is ``source[channels[k]]`` at the window tap ``taps[k]`` (im2col).

    A tap outside the image reads the channel's ``padding``. A sum of a window is a convolution.
    """

    forwards_operand: ClassVar[bool] = True

    kind: Literal["window"] = "window"
    sources: tuple[Index]
    geometry: Geometry
    padding: tuple[Int63, ...]
    taps: tuple[Index, ...]
    channels: tuple[Index, ...]

    def infer_bounds(self, source: Sequence[Bounds]) -> list[Bounds]:
        if len(self.taps) != len(self.channels) or max(self.taps, default=0) >= self.geometry.taps:
            raise ValueError(f"taps must be below {self.geometry.taps}, one for each of channels")
        tap_bounds = _infer_tap_bounds(source, self.padding, self.geometry)
        return [tap_bounds[channel] for channel in self.channels]

    def infer_shape(self, source: Grid) -> Grid:
        return _infer_window_shape(self.geometry, source)

    def evaluate(self, source: Integers) -> Integers:
        return self.geometry.gather_taps(source, self.padding, self.taps, self.channels)

    def get_operands(self, channel: int) -> Sequence[int]:
        return (self.channels[channel],)

    def get_operands_at(self, channel: int, position: int) -> Sequence[tuple[int, int]]:
        source_position = self.geometry.locate_tap(self.taps[channel], position)
        return [] if source_position is None else [(self.channels[channel], source_position)]


class Pool(BaseNode):
    """Each channel's maximum or sum over the taps of a window, with ``padding`` outside."""

    kind: Literal["pool"] = "pool"
    sources: tuple[Index]
    geometry: Geometry
    padding: tuple[Int63, ...]
    operation: Literal["maximum", "sum"]

    def infer_bounds(self, source: Sequence[Bounds]) -> list[Bounds]:
        count = self.geometry.taps if self.operation == "sum" else 1
        tap_bounds = _infer_tap_bounds(source, self.padding, self.geometry)
        if any(count * channel.magnitude >= MAGNITUDE_LIMIT for channel in tap_bounds):
            raise ValueError("a pooled sum needs more than 62 bits")
        return [Bounds(count * low, count * high) for low, high in tap_bounds]

    def infer_shape(self, source: Grid) -> Grid:
        return _infer_window_shape(self.geometry, source)

    def evaluate(self, source: Integers) -> Integers:
        taps = self.geometry.view_taps(source, self.padding)
        combine = np.add if self.operation == "sum" else np.maximum
        # A contiguous copy with the taps on outer axes reduces many times faster than the view.
        pooled: Integers = combine.reduce(np.ascontiguousarray(taps), axis=(1, 2))
        return pooled.reshape(len(pooled), int(np.prod(pooled.shape[1:]))).T

    def get_operands(self, channel: int) -> Sequence[int]:
        return (channel,)

    def get_operands_at(self, channel: int, position: int) -> Sequence[tuple[int, int]]:
        positions = (self.geometry.locate_tap(tap, position) for tap in range(self.geometry.taps))
        return [(channel, each) for each in positions if each is not None]


SpatialNode = Pixels | Window | Pool


def _infer_window_shape(geometry: Geometry, source: Grid) -> Grid:
    if source != geometry.source:
        raise ValueError(f"the window expects {geometry.source}, but its source is {source}")
    axes = (geometry.rows, geometry.columns)
    if prod(axis.before + axis.size + axis.after for axis in axes) > MAX_POSITIONS:
        raise ValueError(f"the padded image has more than {MAX_POSITIONS:,} positions")
    return geometry.grid


def _infer_tap_bounds(
    source: Sequence[Bounds], padding: Sequence[int], geometry: Geometry
) -> list[Bounds]:
    """Return the bounds of each channel including its padding value."""
    if len(padding) != len(source):
        raise ValueError(f"a window has padding for {len(padding)} of {len(source)} channels")
    if not geometry.padded:
        return list(source)
    return [
        Bounds(min(low, value), max(high, value))
        for (low, high), value in zip(source, padding, strict=True)
    ]
