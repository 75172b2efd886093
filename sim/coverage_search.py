"""Coverage-directed stimulus: an evolutionary search for input rows, from the design alone.

Uniform rows saturate most neurons, and a saturated neuron masks every error before it. The search
keeps the rows that hit rare bins of the ``CoverageModel``, and derives new rows from them.
"""

from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from binsum.quant.design import Design, Integers, Pixels
from binsum.quant.design.analysis import find_layers
from binsum.sim.coverage import CoverageModel, count_values_per_row
from binsum.sim.first_layer import FirstLayer

GENERATION_COUNT = 12
# The new rows per generation: as many as take GENERATION_VALUE_COUNT values, within these limits.
MIN_GENERATION_SIZE, MAX_GENERATION_SIZE, GENERATION_VALUE_COUNT = 32, 512, 1 << 22
# The size of the population, in generations.
POPULATION_RATIO = 4
# A gradient step starts from the best of this many random rows.
TOURNAMENT_SIZE = 64
RIDGE_PENALTY = 1e-6

type _Floats = NDArray[np.float64]


def search_coverage_rows(
    design: Design, first_layer: FirstLayer, max_row_count: int, generator: np.random.Generator
) -> Integers:
    """Return up to ``max_row_count`` rows. Those that add the most coverage come first."""
    size = min(GENERATION_VALUE_COUNT // count_values_per_row(design), max_row_count)
    size = min(max(size, MIN_GENERATION_SIZE), MAX_GENERATION_SIZE)
    population_size = min(max(max_row_count, size), POPULATION_RATIO * size)
    model = CoverageModel(design, generator)
    step_rows = first_layer.generate_step_rows(size, generator)
    initial_rows = _generate_initial_rows(design, step_rows, generator)
    population = _Population.from_rows(design, model, initial_rows)
    layers = [np.flatnonzero(model.tensors == index + 1) for index in find_layers(design)]
    for layer_signals in islice(cycle(layers or [np.arange(0)]), GENERATION_COUNT):
        population = population.select_fittest(model, population_size)
        operators = _VariationOperators(population, generator)
        offspring = [
            operators.cross_over(operators.draw_parents(size // 8)),
            operators.cross_over(generator.choice(step_rows, size // 8).astype(float)),
            operators.interpolate_parents(size // 8),
            operators.add_difference(size // 8),
            operators.add_noise(size // 8),
            operators.desaturate_layer(size // 8, layer_signals),
            operators.follow_gradient(size // 4, model.weights),
        ]
        new_population = _Population.from_rows(design, model, np.concatenate(offspring))
        population = population.merge_with(new_population)
    return population.select_fittest(model, min(population_size, max_row_count)).codes


def _generate_initial_rows(
    design: Design, step_rows: Integers, generator: np.random.Generator
) -> _Floats:
    """Return ``step_rows``, sparse copies of them, and random rows at every order of magnitude."""
    lows, highs = np.array(design.bounds[0]).T
    row_count = len(step_rows)
    is_kept = generator.random(step_rows.shape) < generator.random((row_count, 1))
    uniform_rows = generator.uniform(lows, highs, step_rows.shape)
    scales = 2 ** -generator.uniform(-2, np.log2((highs - lows).max()), (row_count, 1))
    rows: list[NDArray[Any]] = [step_rows, step_rows * is_kept, uniform_rows * scales]
    if design.pixels:
        # Natural images have edges and flat areas, to which kernels respond more than to noise.
        rows.append(lows + (highs - lows) * (generator.random(step_rows.shape) < 0.5))
        rows = [_pixelate_images(design.pixels, each, generator) for each in rows]
    return np.concatenate(rows)


def _pixelate_images(pixels: Pixels, rows: NDArray[Any], generator: np.random.Generator) -> _Floats:
    """Return ``rows`` with each image divided into constant rectangles of random sizes."""
    result = np.empty(rows.shape)
    columns = pixels.table.reshape(*pixels.grid, -1)
    for source, target in zip(rows, result, strict=True):
        # For each axis, the first index of the rectangle that each index is in.
        starts = (
            np.maximum.accumulate(np.arange(size) * (generator.random(size) < generator.random()))
            for size in pixels.grid
        )
        target[columns] = source[columns[np.ix_(*starts)]]
    return result


@dataclass(frozen=True)
class _Population:
    """Input rows, with the value and the bin of each monitored signal."""

    codes: Integers
    values: NDArray[np.float32]
    bins: NDArray[np.int32]

    @classmethod
    def from_rows(cls, design: Design, model: CoverageModel, rows: _Floats) -> Self:
        codes = np.rint(rows).clip(*np.array(design.bounds[0]).T).astype(np.int64)
        values = model.evaluate_signals(codes)
        return cls(codes, values.astype(np.float32), model.assign_bins(values))

    def merge_with(self, other: Self) -> Self:
        return type(self)(
            np.concatenate([self.codes, other.codes]),
            np.concatenate([self.values, other.values]),
            np.concatenate([self.bins, other.bins]),
        )

    def select_fittest(self, model: CoverageModel, row_count: int) -> Self:
        """Return the best ``row_count`` rows in descending order of fitness.

        A row's fitness is the weighted rarity of its bins. Rows that hit a bin that no fitter row
        hits go before all others, so that coverage is not lost between generations.
        """
        hit_counts = np.bincount(self.bins.ravel(), minlength=model.bin_count)
        rarities = (1 / np.maximum(hit_counts, 1)).astype(np.float32)
        ranking = np.argsort(-(rarities[self.bins] @ model.weights), kind="stable")
        is_covered, is_redundant = np.zeros(model.bin_count, bool), np.zeros(len(ranking), bool)
        for rank, row in enumerate(ranking):
            bins = self.bins[row].astype(np.intp)
            is_redundant[rank] = is_covered[bins].all()
            is_covered[bins] = True
        selected = ranking[np.argsort(is_redundant, kind="stable")[:row_count]]
        return type(self)(self.codes[selected], self.values[selected], self.bins[selected])


class _VariationOperators:
    """Ways to derive new rows from a population that is sorted by fitness.

    Step sizes are relative to the population's spread, so they adapt to the range of each input
    in which the design is not saturated.
    """

    def __init__(self, population: _Population, generator: np.random.Generator) -> None:
        self._rows, self._values = population.codes.astype(float), population.values
        self._generator = generator
        best_rows = self._rows[:MAX_GENERATION_SIZE]
        lower, self._median, upper = np.quantile(best_rows, [0.25, 0.5, 0.75], axis=0)
        self._spread = upper - lower + 1

    def draw_parents(self, row_count: int) -> _Floats:
        """Return random rows, with a preference for the fitter ones."""
        ranks = self._generator.random(row_count) ** 2 * len(self._rows)
        return self._rows.take(ranks.astype(int), axis=0)

    def cross_over(self, donors: _Floats) -> _Floats:
        """Return parents in which between one and half of the inputs come from ``donors``."""
        row_count, input_count = donors.shape
        rates = self._draw_scales(row_count, -np.log2(input_count) - 1, -1)
        draws = self._generator.random(donors.shape)
        is_replaced = draws <= np.maximum(rates, draws.min(axis=1, keepdims=True))
        return np.where(is_replaced, donors, self.draw_parents(row_count))

    def interpolate_parents(self, row_count: int) -> _Floats:
        first, second = self.draw_parents(row_count), self.draw_parents(row_count)
        return first + self._generator.uniform(-0.5, 1, (row_count, 1)) * (second - first)

    def add_difference(self, row_count: int) -> _Floats:
        """Return parents plus a scaled difference of two others, as in differential evolution."""
        base, first, second = (self.draw_parents(row_count) for _ in range(3))
        return base + self._draw_scales(row_count, -4, 0) * (first - second)

    def add_noise(self, row_count: int) -> _Floats:
        deviations = self._draw_scales(row_count, -5, 0) * self._spread
        return self._generator.normal(self.draw_parents(row_count), deviations)

    def desaturate_layer(self, row_count: int, signals: NDArray[np.intp]) -> _Floats:
        """Return rows that move all ``signals`` of a layer towards 0, where activations change.

        The inverse of the layer is estimated by a ridge regression of the inputs on the signals.
        """
        values = self._values[:, signals].astype(float)
        values /= values.std(axis=0) + 1
        centered = values - values.mean(axis=0)
        gram = centered.T @ centered + RIDGE_PENALTY * np.eye(len(signals))
        inverse = np.linalg.solve(gram, centered.T @ self._rows)
        parents = self._generator.integers(len(values), size=row_count)
        remaining_fractions = self._draw_scales(row_count, -10, 0)
        rows: _Floats = self._rows[parents] - (1 - remaining_fractions) * values[parents] @ inverse
        return rows

    def follow_gradient(self, row_count: int, weights: NDArray[np.float32]) -> _Floats:
        """Return rows that each push one signal, drawn by ``weights``, towards one of its bounds.

        The gradient is estimated as the covariance of the signal and the inputs.
        """
        generator = self._generator
        signals = generator.choice(len(weights), row_count, p=weights / weights.sum(dtype=float))
        objectives = self._values[:, signals] * generator.choice([-1.0, 1.0], row_count)
        normalized = ((self._rows - self._median) / self._spread).clip(-2, 2)
        gradients = (objectives - objectives.mean(axis=0)).T @ normalized
        gradients /= abs(gradients).max(axis=1, keepdims=True) + np.finfo(float).tiny
        candidates = generator.integers(len(self._rows), size=(TOURNAMENT_SIZE, row_count))
        winners = np.take_along_axis(objectives, candidates, axis=0).argmax(axis=0)
        steps = gradients * self._spread * self._draw_scales(row_count, -3, 2)
        rows: _Floats = self._rows[candidates[winners, np.arange(row_count)]] + steps
        return rows

    def _draw_scales(self, row_count: int, min_exponent: float, max_exponent: float) -> _Floats:
        """Return a column of log-uniform factors between the two powers of 2."""
        return 2 ** self._generator.uniform(min_exponent, max_exponent, (row_count, 1))
