"""Generators of small random designs and of input codes for them."""

from random import Random

import numpy as np
from hypothesis import strategies as st

from binsum.quant.design import (
    BinaryAdder,
    Concatenate,
    DesignBuilder,
    Field,
    Lookup,
    Neuron,
    Output,
    Pin,
    Product,
    Sum,
    Thresholds,
    TruthTable,
    get_bit_width,
)

KINDS = ("class", "scores", "values")


def draw_designs(*, kind=None):
    """Return a Hypothesis strategy of random designs."""
    return st.builds(make_random_design, st.integers(0, 2**32), kind=st.just(kind))


def make_random_design(seed, *, kind=None, steps=None):
    """Return a valid design with ``steps`` random steps before its last sum.

    With six or more steps it has every pointwise node kind. Some channels are dead or constant.
    Most designs have operating ranges.
    """
    rng = Random(seed)
    inputs = [
        Field(
            name=f"x{index}",
            bits=rng.choice([1, 2, 3, 4, 5, 8, 8, 12]),
            signed=rng.random() < 0.5,
            scale=2.0 ** rng.randint(-4, 0),
        )
        for index in range(rng.randint(1, 6))
    ]
    builder = RandomDesignBuilder(rng, inputs)
    add_methods = [
        builder.add_random_sum,
        builder.add_random_requantize,
        builder.add_random_thresholds,
        builder.add_random_table,
        builder.add_random_product,
        builder.add_random_lookup,
    ]
    rng.shuffle(add_methods)
    for step in range(rng.randint(0, 6) if steps is None else steps):
        add_methods[step % len(add_methods)]()
    if rng.random() < 0.85 or steps:
        builder.add_random_concatenate()
        builder.add_random_sum()
    output = make_output(len(builder.bounds[-1]), kind or rng.choice(KINDS), scale=0.25)
    design = builder.build(output)
    return add_random_ranges(design, rng) if rng.random() < 0.8 else design


def make_random_range(field, rng):
    """Return inclusive codes: the port's ends, multiples of a power of two, or any others."""
    magnitude = rng.randint(1, field.bits)
    step = 1 << rng.choice([0, max(magnitude - rng.randint(1, 4), 0)])
    limits = (max(field.low, -(1 << magnitude)), min(field.high, (1 << magnitude) - 1))
    low, high = sorted(rng.randint(*limits) for _ in range(2))
    low, high = max(low & -step, field.low), min(high | step - 1, field.high)
    return rng.choice([low, low, field.low]), rng.choice([high, high, high, field.high])


def add_random_ranges(design, rng):
    """Return ``design`` with a random range for each input, or for each channel of its image."""
    groups = design.pixels.table.T if design.pixels else np.arange(len(design.inputs))[:, None]
    ranges = np.empty((len(design.inputs), 2), np.int64)
    for indices in groups:
        ranges[indices] = make_random_range(design.inputs[indices[0]], rng)
    return set_ranges(design, ranges)


def set_ranges(design, range_codes):
    """Return ``design`` with the inclusive ``range_codes``: one pair, or a pair for each input."""
    ranges = np.broadcast_to(range_codes, (len(design.inputs), 2)).tolist()
    inputs = tuple(
        field.model_copy(update={"range": tuple(field.scale * k + field.offset for k in codes)})
        for field, codes in zip(design.inputs, ranges, strict=True)
    )
    return design.model_copy(update={"inputs": inputs})


def make_random_codes(design, row_count, seed=0):
    """Return rows of port integers. About a third of the values are at a bound of their field.

    Two thirds of the rows are then clipped to the operating ranges. In half of those, one input
    moves just outside its range, if its port allows.
    """
    generator = np.random.default_rng(seed)
    lows, highs = np.array(design.bounds[0]).T
    codes = generator.integers(lows, highs, (row_count, len(lows)), endpoint=True)
    codes = np.choose(generator.integers(0, 6, codes.shape), [lows, highs, *[codes] * 4])
    if any(field.needs_range_check for field in design.inputs):
        ranges = np.array([field.range_codes for field in design.inputs])
        for row, mode in zip(codes, generator.integers(0, 3, row_count), strict=True):
            if mode:
                row[:] = row.clip(*ranges.T)
            if mode == 2:
                index = generator.integers(len(row))
                row[index] = generator.choice(ranges[index] + [-1, 1])
    return codes.clip(lows, highs)


def make_linear_design(weights, *, offsets=None, bits=8, signed=False, kind="scores"):
    """Return the design ``x @ weights + offsets``."""
    weights = np.array(weights)
    builder = DesignBuilder(
        Field(name=f"x{k}", bits=bits, signed=signed) for k in range(len(weights))
    )
    builder.add_sum(0, weights, offsets or 0)
    return builder.build(make_output(weights.shape[1], kind))


def make_output(score_count, kind="scores", *, scale=1.0):
    return Output(
        kind=kind,
        names=tuple(f"y{index}" for index in range(score_count)),
        scales=(scale,) * score_count,
        offsets=(0.0,) * score_count,
    )


class RandomDesignBuilder(DesignBuilder):
    """Each ``add_random_*`` method adds one node, after any that bound its operand widths."""

    def __init__(self, rng, inputs):
        super().__init__(inputs)
        self.rng = rng

    def add_random_sum(self):
        rng, source = self.rng, self._choose_source()
        channels = range(len(self.bounds[source]))
        neurons = []
        for _ in range(rng.randint(1, 5)):
            offset = rng.choice([0, rng.randint(-300, 300)])
            if rng.random() < 0.5:
                terms = [(k, rng.randint(-20, 20)) for k in channels if rng.random() < 0.8]
                neurons.append(Neuron.from_terms(terms, offset))
                continue
            adders = (
                BinaryAdder(
                    scale=rng.randint(-9, 9),
                    members=tuple(k for k in channels if rng.random() < 0.6),
                )
                for _ in range(rng.randint(0, 4))
            )
            neurons.append(Neuron(offset=offset, adders=tuple(adders)))
        self.add_node(Sum(sources=(source,), neurons=tuple(neurons)))

    def add_random_requantize(self, max_bits=8):
        rng, source = self.rng, self._choose_source()
        columns = []
        for channel in self._choose_channels(source):
            low, high = self.bounds[source][channel]
            bits, range_bits = rng.randint(1, max_bits), (high - low).bit_length()
            shift = rng.randint(0, max(range_bits - bits + 1, 1))
            start = rng.randint(low >> shift, high >> shift)
            clips = [
                (0, (1 << bits) - 1),
                (-(1 << (bits - 1)), (1 << (bits - 1)) - 1),
                (start, start + rng.randrange(1 << bits)),
            ]
            if (high - low) >> shift < 1 << max_bits:
                clips.append((low >> shift, high >> shift))
            columns.append((channel, shift, *rng.choice(clips)))
        self._add_requantize_columns(source, columns)

    def add_random_thresholds(self):
        rng, source = self.rng, self._choose_source()
        channels = self._choose_channels(source)
        levels = tuple(
            tuple(rng.randint(low - 1, high + 2) for _ in range(rng.choice([0, 1, 1, 1, 2, 5])))
            for low, high in (self.bounds[source][channel] for channel in channels)
        )
        self.add_node(Thresholds(sources=(source,), channels=channels, levels=levels))

    def add_random_table(self):
        self.add_random_requantize(max_bits=5)
        rng, firsts, entries = self.rng, [], []
        for low, high in self.bounds[-1]:
            firsts.append(low - rng.randint(0, 2))
            min_entry, count = rng.choice([0, -20]), high - firsts[-1] + rng.randint(1, 3)
            entries.append(tuple(rng.randint(min_entry, 20) for _ in range(count)))
        self.add_table(self.last_tensor, firsts, entries)

    def add_random_product(self):
        self.add_random_requantize(max_bits=6)
        source = self.last_tensor
        left = self._choose_channels(source)
        right = tuple(self.rng.randrange(len(self.bounds[source])) for _ in left)
        self.add_node(Product(sources=(source,), left=left, right=right))

    def add_random_lookup(self):
        rng, source, tables = self.rng, self._choose_source(), []
        widths = [max(get_bit_width(*bounds), 1) for bounds in self.bounds[source]]
        for _ in range(rng.randint(1, 5)):
            channels = rng.choices(range(len(widths)), k=rng.choice([0, 1, 2, 3, 4, 4, 6, 6, 8]))
            pins = tuple(Pin(k, rng.randrange(widths[k])) for k in channels)
            tables.append(TruthTable(pins, rng.getrandbits(1 << len(pins))))
        self.add_node(Lookup.from_tables(source, tables))

    def add_random_concatenate(self):
        earlier = [k for k in range(len(self.bounds)) if self.rng.random() < 0.6]
        self.add_node(Concatenate(sources=(self.last_tensor, *earlier)))

    def _choose_source(self):
        last = self.last_tensor
        return last if self.rng.random() < 0.75 else self.rng.randint(0, last)

    def _choose_channels(self, source):
        return tuple(self.rng.choices(range(len(self.bounds[source])), k=self.rng.randint(1, 5)))

    def _add_requantize_columns(self, source, columns):
        """``columns`` has a ``(channel, shift, low, high)`` for each output channel."""
        channels, shifts, lows, highs = zip(*columns, strict=True)
        self.add_requantize(source, channels=channels, shifts=shifts, lows=lows, highs=highs)
