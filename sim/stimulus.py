"""The groups of input rows that a design is simulated on. All but ``real`` are generated."""

from collections import Counter

import numpy as np

from binsum.quant.design import Design, Integers
from binsum.quant.design.encoding import get_code_dtype
from binsum.sim.coverage_search import search_coverage_rows
from binsum.sim.first_layer import FirstLayer
from binsum.sim.lookup_coverage import generate_lookup_rows

type RowGroups = dict[str, Integers]

# The groups whose rows are sorted by their usefulness, so that a prefix is their best sample.
RANKED_GROUPS = ("coverage", "range", "lookup")


def generate_row_groups(
    design: Design, real_rows: Integers, *, row_count: int, border_row_count: int, seed: int
) -> RowGroups:
    """Return the rows of each group by its name. ``real_rows`` may be empty.

    The random groups have up to ``row_count`` rows. ``border`` has up to ``border_row_count``, and
    is present only if the output is a class and the rows reach several classes. ``range`` is
    present only if an input can be outside its operating range, and ``lookup`` only if the design
    has truth tables.
    """
    generator, first_layer = np.random.default_rng(seed), FirstLayer(design)
    coverage_rows = search_coverage_rows(design, first_layer, max(row_count, 1), generator)
    base_rows = real_rows if len(real_rows) else coverage_rows
    groups = {
        "real": real_rows,
        "coverage": coverage_rows[:row_count],
        "corner": generate_corner_rows(design),
        "extreme": first_layer.generate_extreme_rows(),
        "uniform": generate_uniform_rows(design, row_count, generator),
        "nearby": generate_nearby_rows(design, base_rows, row_count, generator),
    }
    if design.output.kind == "class":
        endpoints = np.concatenate([real_rows[:row_count], coverage_rows])
        if len(rows := generate_border_rows(design, endpoints, border_row_count, generator)):
            groups["border"] = rows
    if len(rows := generate_range_rows(design, row_count, generator)):
        groups["range"] = rows
    if len(rows := generate_lookup_rows(design, coverage_rows, generator)):
        groups["lookup"] = rows
    return groups


def generate_coverage_rows(design: Design, max_row_count: int, *, seed: int) -> Integers:
    """Return only a ``coverage`` group: up to ``max_row_count`` rows, the most useful first."""
    generator = np.random.default_rng(seed)
    return search_coverage_rows(design, FirstLayer(design), max_row_count, generator)


def sample_row_group(name: str, rows: Integers, max_row_count: int) -> Integers:
    """Return up to ``max_row_count`` rows of the group ``name``: its best, or evenly spaced."""
    if name in RANKED_GROUPS or len(rows) <= max_row_count:
        return rows[:max_row_count]
    sample: Integers = rows[np.linspace(0, len(rows) - 1, max_row_count).astype(int)]
    return sample


def generate_corner_rows(design: Design) -> Integers:
    """Return rows with all fields at a bound, then one row per bound and per bit of each field."""
    lows, highs = np.array(design.bounds[0]).T
    is_even = np.arange(len(lows)) % 2 == 0
    full_rows = [lows, highs, 0 * lows, lows | highs]
    full_rows += [np.where(is_even, lows, highs), np.where(is_even, highs, lows)]
    single_values = [
        (column, value)
        for column, field in enumerate(design.inputs)
        for value in sorted({field.low, field.high, *(1 << bit for bit in range(field.bits))})
        if value and value <= field.high
    ]
    # The narrowest type, since the size is quadratic in the input count.
    rows = np.zeros((len(full_rows) + len(single_values), len(lows)), get_code_dtype(design.inputs))
    rows[: len(full_rows)] = full_rows
    for row, (column, value) in zip(rows[len(full_rows) :], single_values, strict=True):
        row[column] = value
    return rows


def generate_range_rows(
    design: Design, max_flipped_count: int, generator: np.random.Generator
) -> Integers:
    """Return rows that each put one input to a chosen value, with all others in their ranges.

    First, each bound that is not an end of its port gets a row just outside and a row just inside,
    starting with one of each distinct bound. Up to ``max_flipped_count`` further rows have a bound
    with one bit inverted.
    """
    fields, dtype = design.inputs, get_code_dtype(design.inputs)
    occurrences: Counter[tuple[int, ...]] = Counter()
    ranked_pairs, flipped = [], []
    for column in generator.permutation(len(fields)).tolist():
        field = fields[column]
        for bound, step in zip(field.range_codes, (-1, 1), strict=True):
            if field.low <= bound + step <= field.high:
                occurrences[key := (field.low, field.high, bound, step)] += 1
                ranked_pairs.append((occurrences[key], (column, bound + step), (column, bound)))
            if field.needs_range_check:
                offsets = ((bound - field.low) ^ 1 << bit for bit in range(field.bits))
                flipped += [(column, field.low + offset) for offset in offsets]
    ranked_pairs.sort(key=lambda ranked: ranked[0])
    choices = [choice for _, *pair in ranked_pairs for choice in pair]
    choices += [flipped[index] for index in generator.permutation(len(flipped))[:max_flipped_count]]
    lows, highs = np.array([field.range_codes for field in fields]).T
    rows: Integers = generator.integers(lows, highs, (len(choices), len(lows)), dtype, True)
    for row, (column, value) in zip(rows, choices, strict=True):
        row[column] = value
    return rows


def generate_uniform_rows(
    design: Design, row_count: int, generator: np.random.Generator
) -> Integers:
    """Return uniform random rows. In every fourth row, each field is at one of its bounds."""
    lows, highs = np.array(design.bounds[0]).T
    rows: Integers = generator.integers(lows, highs, (row_count, len(lows)), endpoint=True)
    rows[::4] = np.where(rows[::4] & 1, lows, highs)
    return rows


def generate_nearby_rows(
    design: Design, base_rows: Integers, row_count: int, generator: np.random.Generator
) -> Integers:
    """Return random ``base_rows`` plus Gaussian noise of 1/16 to 4 standard deviations."""
    lows, highs = np.array(design.bounds[0]).T
    rows = base_rows[generator.integers(len(base_rows), size=max(row_count, 1))]
    deviations = 2 ** generator.uniform(-4, 2, (len(rows), 1)) * (rows.std(axis=0) + 1)
    noisy_rows: Integers = np.rint(generator.normal(rows, deviations)).clip(lows, highs)
    return noisy_rows[:row_count].astype(np.int64)


def generate_border_rows(
    design: Design, endpoints: Integers, max_row_count: int, generator: np.random.Generator
) -> Integers:
    """Return pairs of adjacent rows of different classes, by bisection between ``endpoints``.

    Two scores nearly tie at such a row, so that a small error in either one changes the class.
    Row ``k`` of the first half is paired with row ``k`` of the second half.
    """
    classes = design.evaluate(endpoints)[:, 0]
    weights = 1 / np.bincount(classes)[classes]  # A rare class gets as many rows as a common one.
    pairs = generator.choice(len(endpoints), (2, 4 * max_row_count), p=weights / weights.sum())
    first, second = pairs[:, classes[pairs[0]] != classes[pairs[1]]][:, : max_row_count // 2]
    near, far = endpoints[first].astype(np.int64), endpoints[second].astype(np.int64)
    while len(active := np.flatnonzero(np.abs(far - near).sum(axis=1) > 1)):
        gaps = far[active] - near[active]
        # Every second odd gap rounds up, so that gaps of 1 are also split between the two halves.
        steps = np.sign(gaps) * ((abs(gaps) + np.cumsum(gaps & 1, axis=1) % 2) // 2)
        middle = near[active] + steps
        is_same = design.evaluate(middle)[:, 0] == classes[first[active]]
        near[active[is_same]], far[active[~is_same]] = middle[is_same], middle[~is_same]
    return np.concatenate([near, far])
