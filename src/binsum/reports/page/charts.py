"""The coordinates of a chart's marks, which the templates draw."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from binsum.reports.schema import Accuracy, Roc, ScatterPlot

MAX_TICK_COUNT, MAX_IMAGE_SIDE = 6, 128


@dataclass(frozen=True)
class ChartAxis:
    """Maps the values from ``low`` to ``high`` to the positions from 0 to 1."""

    low: float
    high: float
    ticks: dict[float, str]
    logarithmic: bool = False

    def __call__(self, value: float) -> float:
        scale = math.log if self.logarithmic else float
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))


@dataclass(frozen=True)
class Plot:
    """Two axes around an area of ``width`` by ``height`` SVG units."""

    x_axis: ChartAxis
    y_axis: ChartAxis
    width: int = 300
    height: int = 220

    def map_x(self, value: float) -> float:
        return round(self.width * self.x_axis(value), 1)

    def map_y(self, value: float) -> float:
        return round(self.height * (1 - self.y_axis(value)), 1)

    def format_polyline(self, xs: Sequence[float], ys: Sequence[float]) -> str:
        return " ".join(f"{self.map_x(x)},{self.map_y(y)}" for x, y in zip(xs, ys, strict=True))


def create_linear_axis(
    values: Iterable[float], unit: str = "", *, ceiling: float = math.inf
) -> ChartAxis:
    """Return an axis with a few round ticks that contains all ``values``, with a margin."""
    low, *_, high = sorted([*values] * 2)
    margin = max(high - low, 1e-4 * abs(high)) / 20 or 1
    low, high = low - margin, min(high + margin, ceiling)
    power = 10 ** math.floor(math.log10((high - low) / MAX_TICK_COUNT))
    step = next(
        power * each for each in (1, 2, 5, 10) if high - low <= power * each * MAX_TICK_COUNT
    )
    ticks = (step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1))
    return ChartAxis(low, high, {tick: f"{tick:z.7g}{unit}" for tick in ticks})


def create_log_axis(low: int, high: int) -> ChartAxis:
    """Return a logarithmic axis with round ticks, from at most ``low`` to above ``high``."""
    digits = (1, 2, 3, 5, 7) if high < 10 * low else (1, 2, 5)
    ticks = [digit * 10**power for power in range(len(str(high)) + 1) for digit in digits]
    first = max(tick for tick in ticks if tick <= max(low, 1))
    last = min(tick for tick in ticks if tick > max(high, 1))
    labels: dict[float, str] = {tick: f"{tick:,}" for tick in ticks if first <= tick <= last}
    return ChartAxis(first, last, labels, logarithmic=True)


def create_percent_axis(values: Iterable[float]) -> ChartAxis:
    """Return an axis that ends at 100%."""
    return create_linear_axis([*values, 95, 100], "%", ceiling=100)


def create_drop_axis(accuracies: Iterable[Accuracy], max_drop: float | None) -> ChartAxis:
    return create_linear_axis(
        [0, max_drop or 0, *(end for each in accuracies for end in each.interval)]
    )


def create_roc_plot(curve: Roc) -> Plot:
    """Detectors work at low rates of false positives, which a logarithmic axis spreads out."""
    decades = math.floor(-math.log10(curve.rates[0]) + 1e-9)
    ticks = {10.0**-decade: f"{100 / 10**decade:g}%" for decade in range(decades + 1)}
    return Plot(
        ChartAxis(curve.rates[0], 1, ticks, logarithmic=True),
        create_percent_axis([*curve.float_model, *curve.binarized]),
    )


def create_scatter_plot(sample: ScatterPlot) -> Plot:
    axis = create_linear_axis(value for point in sample.points for value in point)
    return Plot(axis, axis)


@dataclass(frozen=True)
class Picture:
    """An image of integers, as an SVG path around the cells of each value above 0."""

    height: int
    width: int
    paths: dict[int, str]


def create_picture(cells: NDArray[np.int64]) -> Picture:
    """Convert ``cells``. A large image is first downsampled by max pooling."""
    step = -(-max(cells.shape) // MAX_IMAGE_SIDE)
    for axis, size in enumerate(cells.shape):
        cells = np.maximum.reduceat(cells, np.arange(0, size, step), axis=axis)
    paths: dict[int, str] = {}
    for value in np.unique(cells[cells > 0]).tolist():
        rows, columns = np.nonzero(np.diff(cells == value, axis=1, prepend=False, append=False))
        runs = zip(rows[::2], columns[::2], columns[1::2], strict=True)
        paths[value] = "".join(f"M{start} {row}H{end}v1H{start}z" for row, start, end in runs)
    return Picture(len(cells), cells.shape[1], paths)
