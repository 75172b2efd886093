"""Generated rows cover a design, and detect its mutants, at least as well as real rows do."""

import numpy as np
import pytest

from binsum.quant.design import DesignBuilder, Field, Grid, Output, Thresholds
from binsum.sim.coverage import CoverageModel
from binsum.sim.stimulus import generate_coverage_rows, generate_row_groups, generate_uniform_rows
from tests.images import make_sequential_design, make_square_window
from tests.mutations import generate_mutants
from tests.strategies import make_linear_design

INPUT_COUNT, CLASS_COUNT = 6, 5


def make_sensor_classifier(front_end):
    """Return a classifier of 16-bit fields and its real rows, which use 1% of the fields' range."""
    generator = np.random.default_rng(0)
    means = generator.integers(5000, 60_000, INPUT_COUNT)
    real_rows = np.rint(generator.normal(means, 100, (2000, INPUT_COUNT))).astype(np.int64)
    inputs = [Field(name=f"x{k}", bits=16, signed=False) for k in range(INPUT_COUNT)]
    builder = DesignBuilder(inputs)

    def build_design():
        count = len(builder.bounds[-1])
        names, scales, offsets = tuple(map(str, range(count))), (1.0,) * count, (0.0,) * count
        return builder.build(Output(kind="class", names=names, scales=scales, offsets=offsets))

    def add_centered_layer(neuron_count):
        """Add sums whose mean on the real rows is zero, and return their standard deviation."""
        features = build_design().scores(real_rows)
        weights = generator.integers(-7, 8, (features.shape[1], neuron_count))
        sums = features @ weights
        builder.add_sum(builder.last_tensor, weights, -sums.mean(axis=0).astype(np.int64))
        return sums.std(axis=0).mean()

    if front_end == "clip":
        builder.add_requantize(0, shifts=4, lows=(means - 250) >> 4, highs=(means + 250) >> 4)
    if front_end == "thresholds":
        levels = np.add.outer(means, [-130, -60, -7, 0, 55, 140]).tolist()
        builder.add_node(Thresholds(sources=(0,), channels=range(INPUT_COUNT), levels=levels))
    shift = max(int(np.log2(add_centered_layer(8))) - 3, 0)
    builder.add_requantize(builder.last_tensor, shifts=shift, lows=0, highs=15)
    builder.add_table(builder.last_tensor, [0] * 8, generator.integers(0, 30, (8, 16)))
    add_centered_layer(CLASS_COUNT)
    return build_design(), real_rows


def generate_rows(design, seed=0):
    no_rows = np.empty((0, len(design.inputs)), np.int64)
    groups = generate_row_groups(design, no_rows, row_count=1000, border_row_count=200, seed=seed)
    return np.concatenate(list(groups.values()))


def find_toggled_bits(design, rows):
    """Return a mask of the bits that take both values, for each channel of each tensor."""
    masks = (
        np.bitwise_or.reduce(each) & np.bitwise_or.reduce(~each)
        for each in design.evaluate_tensors(rows)
    )
    return np.concatenate(list(masks))


def detect_mutants(design, mutants, rows):
    expected = design.scores(rows)
    return np.array([(mutant.scores(rows) != expected).any() for mutant in mutants])


@pytest.mark.parametrize("front_end", ["none", "clip", "thresholds"])
def test_generated_rows_replace_real_rows_on_wide_ports(front_end):
    design, real_rows = make_sensor_classifier(front_end)
    rows, mutants = generate_rows(design), list(generate_mutants(design))
    uniform_rows = generate_uniform_rows(design, len(rows), np.random.default_rng(0))
    by_generated, by_real, by_uniform = (
        detect_mutants(design, mutants, each) for each in (rows, real_rows, uniform_rows)
    )
    assert by_uniform.mean() < 0.9 < by_real.mean()
    assert not (by_real & ~by_generated).any()
    assert not (find_toggled_bits(design, real_rows) & ~find_toggled_bits(design, rows)).any()

    scores = design.scores(rows)
    second, highest = np.sort(scores, axis=1)[:, -2:].T
    assert set(scores[highest - second == 1].argmax(axis=1)) == set(range(CLASS_COUNT))
    assert (highest == second).any()


def test_generated_rows_reach_more_activations_of_a_convolutional_design_than_uniform_rows():
    layers = [
        (make_square_window(8, 3), 4),
        (make_square_window(6, 2, stride=2), "maximum"),
        (make_square_window(3, 2), 6),
    ]
    design = make_sequential_design(Grid(8, 8), layers)
    coverage_rows = generate_coverage_rows(design, 200, seed=0)
    uniform_rows = generate_uniform_rows(design, 200, np.random.default_rng(0))

    def count_activations(rows):
        return sum(len(np.unique(channel)) for channel in design.evaluate_tensors(rows)[-4].T)

    assert count_activations(coverage_rows) > 1.5 * count_activations(uniform_rows)


def test_generation_is_seeded():
    design = make_linear_design([[3, -1], [-2, 1]], kind="class")
    assert np.array_equal(generate_rows(design, seed=1), generate_rows(design, seed=1))
    assert not np.array_equal(generate_rows(design, seed=1), generate_rows(design, seed=2))


@pytest.mark.parametrize(("bits", "signed"), [(8, True), (12, True), (12, False)])
def test_bins_are_ordered_and_separate_the_bounds(bits, signed):
    design = make_linear_design([[1]], offsets=[100_000], bits=bits, signed=signed, kind="values")
    model = CoverageModel(design, np.random.default_rng(0))
    low, high = design.bounds[0][0]
    bins = model.assign_bins(model.evaluate_signals(np.arange(low, high + 1)[:, None]))
    assert bins.min() == 0
    assert bins.max() == model.bin_count - 1
    assert bins[-1, 0] < bins[0, 1]
    steps = np.diff(bins, axis=0)
    assert (steps >= 0).all()
    assert steps[[0, -1]].all()
    assert steps.all() == (bits == 8)
