"""Generators of small random convolutional designs."""

from random import Random

import numpy as np

from binsum.quant.design import (
    FLAT,
    Axis,
    Concatenate,
    Field,
    Geometry,
    Grid,
    Pixels,
    Pool,
    Sum,
    Window,
)
from tests.strategies import KINDS, RandomDesignBuilder, add_random_ranges, make_output


def _make_random_axis(rng, size, *, same=False):
    """Return a window on ``size`` positions; with ``same``, one that preserves the size."""
    kernel, dilation = rng.randint(1, 3), rng.choice([1, 1, 2])
    same_padding = (kernel - 1) * dilation
    before = rng.randint(0, same_padding) if same else rng.choice([0, 0, 0, 1, 1, 2])
    after = (
        same_padding - before
        if same
        else max(rng.choice([0, 0, 0, 1, 2]), same_padding + 1 - size - before)
    )
    stride = 1 if same else rng.choice([1, 1, 2, 3])
    return Axis(
        size=size, kernel=kernel, stride=stride, dilation=dilation, before=before, after=after
    )


def make_random_geometry(rng, grid, *, same=False):
    is_sequence = grid.height == 1 and rng.random() < 0.9
    rows = Axis() if is_sequence else _make_random_axis(rng, grid.height, same=same)
    return Geometry(rows=rows, columns=_make_random_axis(rng, grid.width, same=same))


def make_random_image_design(seed, *, kind=None, steps=None):
    """Return a valid design with ``steps`` convolutions, pools and skip connections."""
    rng = Random(seed)
    grid = Grid(rng.choice([1, 1, 2, 4, 5, 7]), rng.randint(2, 8))
    formats = [
        {"bits": rng.choice([1, 3, 4, 8]), "signed": rng.random() < 0.4}
        for _ in range(rng.randint(1, 3))
    ]
    order = list(range(grid.positions * len(formats)))
    rng.shuffle(order)
    inputs = [
        Field(name=f"x{index}", **formats[order.index(index) % len(formats)])
        for index in range(len(order))
    ]
    builder = _RandomImageBuilder(
        rng, inputs, Pixels(height=grid.height, width=grid.width, inputs=order)
    )
    for _ in range(rng.randint(1, 3) if steps is None else steps):
        rng.choice(
            [
                builder.add_random_convolution,
                builder.add_random_convolution,
                builder.add_random_pool,
                builder.add_skip_connection,
                builder.add_strided_branches,
            ]
        )()
    if builder.grid != FLAT:
        rng.choice([builder.add_random_window, builder.add_random_window, builder.add_random_pool])(
            Geometry.make_global(builder.grid)
        )
    builder.add_random_sum()
    design = builder.build(make_output(len(builder.bounds[-1]), kind or rng.choice(KINDS)))
    return add_random_ranges(design, rng) if rng.random() < 0.8 else design


def make_lookup_image_design(seed):
    """Return truth tables on a sliding window, and then on the pooled sums of those tables."""
    inputs = [Field(name=f"x{k}", bits=4, signed=seed % 2) for k in range(16)]
    builder = _RandomImageBuilder(Random(seed), inputs, Pixels(height=4, width=4, inputs=range(16)))
    builder.add_random_window(make_square_window(4, 2, padding=seed % 2))
    builder.add_random_lookup()
    builder.add_random_pool(Geometry.make_global(builder.grid), "sum")
    sums = builder.last_tensor
    builder.add_random_lookup()
    builder.add_concatenate([sums, builder.last_tensor])
    return builder.build(make_output(len(builder.bounds[-1])))


def make_sequential_design(
    grid, layers, *, classes=4, bits=4, signed=False, density=0.5, kind="scores"
):
    """Return a sequential CNN like the compiler's, with random weights and a dense last layer.

    Each of ``layers`` is a geometry, and either a filter count or a pooling operation.
    """
    inputs = [Field(name=f"x{k}", bits=8, signed=signed) for k in range(grid.positions)]
    pixels = Pixels(height=grid.height, width=grid.width, inputs=range(grid.positions))
    builder = _RandomImageBuilder(Random(0), inputs, pixels)
    builder.add_activation(bits)
    for geometry, operation_or_count in layers:
        if isinstance(operation_or_count, str):
            builder.add_random_pool(geometry, operation_or_count)
        else:
            builder.add_sparse_convolution(geometry, operation_or_count, density)
        builder.add_activation(bits)
    builder.add_sparse_convolution(Geometry.make_global(builder.grid), classes, density)
    return builder.build(make_output(classes, kind))


def make_square_window(size, kernel, stride=1, padding=0, dilation=1):
    """Return a square window on a square image."""
    axis = Axis(
        size=size, kernel=kernel, stride=stride, dilation=dilation, before=padding, after=padding
    )
    return Geometry(rows=axis, columns=axis)


class _RandomImageBuilder(RandomDesignBuilder):
    def __init__(self, rng, inputs, pixels):
        super().__init__(rng, inputs)
        self.add_node(pixels)

    @property
    def grid(self):
        return self.grids[-1]

    def add_random_window(self, geometry):
        count = self.rng.randint(2, 7)
        taps = self.rng.choices(range(geometry.taps), k=count)
        channels = self.rng.choices(range(len(self.bounds[-1])), k=count)
        self.add_node(Window(**self._make_window_fields(geometry), taps=taps, channels=channels))

    def add_random_convolution(self, geometry=None):
        self.add_random_window(geometry or make_random_geometry(self.rng, self.grid))
        self.add_random_sum()
        self._add_truncation()

    def add_sparse_convolution(self, geometry, filter_count, density):
        """Add sparse sums over all taps of a window, in which some addends are truncated."""
        rng, channel_count = self.rng, len(self.bounds[-1])
        taps, source_channels = np.divmod(np.arange(geometry.taps * channel_count), channel_count)
        window = {
            "sources": (self.last_tensor,),
            "geometry": geometry,
            "padding": [0] * channel_count,
        }
        self.add_node(Window(**window, taps=taps.tolist(), channels=source_channels.tolist()))
        truncations = [(k, shift) for k in range(len(taps)) for shift in range(3)]
        self._add_requantize_columns(
            self.last_tensor, [(k, shift, -(1 << 20), 1 << 20) for k, shift in truncations]
        )
        weights = np.zeros((len(truncations), filter_count), np.int64)
        for column, k in np.ndindex(filter_count, len(taps)):
            if rng.random() < density:
                shift = rng.randrange(3)
                magnitudes = [1] if shift else [1, 1, 2, 3, 4]
                weights[3 * k + shift, column] = rng.choice([-1, 1]) * rng.choice(magnitudes)
        offsets = np.array([rng.randint(-9, 9) for _ in range(filter_count)])
        self.add_sum(self.last_tensor, weights, offsets)

    def add_activation(self, bits):
        """Truncate pixels or a pool to ``bits``; after a sum, add a ReLU that often saturates."""
        follows_sum, columns = isinstance(self.nodes[-1], Sum), []
        for channel, (low, high) in enumerate(self.bounds[-1]):
            shift = max((high - low).bit_length() - bits - 3 * follows_sum, 0)
            clip = (0, (1 << bits) - 1) if follows_sum else (low >> shift, high >> shift)
            columns.append((channel, shift, *clip))
        self._add_requantize_columns(self.last_tensor, columns)

    def add_random_pool(self, geometry=None, operation=None):
        geometry = geometry or make_random_geometry(self.rng, self.grid)
        sliding = self._make_window_fields(geometry)
        self.add_node(Pool(**sliding, operation=operation or self.rng.choice(["maximum", "sum"])))

    def add_skip_connection(self):
        start = self.last_tensor
        self.add_random_convolution(make_random_geometry(self.rng, self.grid, same=True))
        self.add_node(Concatenate(sources=(start, self.last_tensor)))

    def add_strided_branches(self):
        """Add two paths to one smaller image, as in a strided residual block."""
        start, grid = self.last_tensor, self.grid
        geometry = make_random_geometry(self.rng, grid)
        self.add_random_pool(geometry)
        end = self.last_tensor
        self.add_node(Concatenate(sources=(start,)))
        self.add_random_convolution(make_random_geometry(self.rng, grid, same=True))
        self.add_random_window(geometry)
        self.add_node(Concatenate(sources=(end, self.last_tensor)))

    def _add_truncation(self):
        """Narrow the sums without saturation, which would mask most of their values."""
        columns = []
        for channel, (low, high) in enumerate(self.bounds[-1]):
            shift = max((high - low).bit_length() - self.rng.randint(3, 6), 0)
            columns.append((channel, shift, low >> shift, high >> shift))
        self._add_requantize_columns(self.last_tensor, columns)

    def _make_window_fields(self, geometry):
        padding = [
            self.rng.choice([0, low, self.rng.randint(low - 3, high + 3)])
            for low, high in self.bounds[-1]
        ]
        return {"sources": (self.last_tensor,), "geometry": geometry, "padding": padding}

    def _choose_source(self):
        return self.last_tensor
