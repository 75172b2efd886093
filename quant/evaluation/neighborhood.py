"""Synthetic rows that resemble new rows: real ones, moved as their nearest neighbors vary."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binsum.quant.data.spans import InputSpans
from binsum.quant.graph.dual_graph import Floats

NEIGHBOR_COUNT = 10
# Distances are in standard deviations, but in at least this fraction of an input's span.
MIN_SPAN_FRACTION = 0.05


@dataclass(frozen=True)
class Neighborhoods:
    """``rows`` are the population in which neighbors are found."""

    rows: Floats
    spans: InputSpans

    def move_rows(
        self, inputs: NDArray[Any], rng: np.random.Generator, strength: float = 1.0
    ) -> Floats:
        """Add Gaussian noise with the covariance of each row's nearest neighbors."""
        spans, count = self.spans, min(NEIGHBOR_COUNT, len(self.rows))
        neighbors, moved = self._find_neighbors(inputs, count), inputs.astype(np.float32)
        weights = rng.standard_normal(neighbors.shape, np.float32) * (strength / count**0.5)
        weights -= weights.mean(axis=1, keepdims=True)
        for indices, factors in zip(neighbors.T, weights.T, strict=True):
            moved += factors[:, None] * self.rows[indices]
        flags = np.where(2 * moved > spans.lows + spans.highs, spans.highs, spans.lows)
        return np.where(spans.is_flag, flags, moved.clip(spans.lows, spans.highs)).astype(
            np.float32
        )

    def _find_neighbors(self, inputs: NDArray[Any], count: int) -> NDArray[np.intp]:
        means, spans = self.rows.mean(axis=0), self.spans
        units = np.maximum(self.rows.std(axis=0), MIN_SPAN_FRACTION * (spans.highs - spans.lows))
        gains = np.divide(1, units, out=np.zeros(len(units)), where=units > 0).astype(np.float32)
        population = (self.rows - means) * gains
        half_norms = np.square(population).sum(axis=1) / 2
        blocks = np.array_split((inputs - means).astype(np.float32) * gains, len(inputs) // 512 + 1)
        return np.concatenate(
            [
                np.argpartition(half_norms - block @ population.T, count - 1, axis=1)[:, :count]
                for block in blocks
            ]
        )
