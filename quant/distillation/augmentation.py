"""Synthetic rows for the teacher to label: near the real ones, perturbed, and range-sweeping."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binsum.quant.evaluation.input_space import InputSpace
from binsum.quant.graph.dual_graph import Floats
from binsum.quant.images import ImageShape, warp_images
from binsum.quant.training import BATCH_ROWS

WARP_PIXELS = 0.4
# Few real rows cover the input space poorly, so more of them are varied, and further.
ROW_COUNTS, JITTER_STRENGTHS, VARIED_FRACTIONS = (500, 8000), (0.8, 0.4), (0.85, 0.5)
WARPED_FRACTION = 0.75
# Of every BATCH_ROWS rows.
PERTURBED_ROWS, SWEPT_ROWS = 24, 12
UNBALANCED_SCALE, UNBALANCED_VARIED_FRACTION = 2, 0.95
# A perturbed row's strength is uniform in this interval, relative to that of the acceptance test.
PERTURBATION_STRENGTHS = 0.3, 1.3


class Augmentation(NamedTuple):
    """``transform`` changes the ``rows`` of every batch. The teacher labels them, or the source."""

    rows: slice
    transform: Callable[[Floats, np.random.Generator], Floats]
    is_labeled_by_source: bool = False


@dataclass(frozen=True)
class Augmenter:
    """Makes rows around the training ``inputs``, which are images if ``layout`` is given.

    ``is_balanced`` is whether a ``Balancer`` adds rows where they are needed.
    """

    space: InputSpace
    inputs: NDArray[Any]
    layout: ImageShape | None = None
    is_balanced: bool = True

    def list_augmentations(self) -> list[Augmentation]:
        """Return the steps that make a batch's synthetic rows, in order."""
        scale = 1 if self.is_balanced else UNBALANCED_SCALE
        perturbed = scale * PERTURBED_ROWS * bool(self.space.perturbations)
        swept = scale * SWEPT_ROWS * bool(len(self.space.sweep.segments))
        fraction = max(self._interpolate(VARIED_FRACTIONS), WARPED_FRACTION * bool(self.layout))
        fraction = fraction if self.is_balanced else UNBALANCED_VARIED_FRACTION
        first = round((1 - fraction) * perturbed)
        last = perturbed + round(fraction * (BATCH_ROWS - perturbed - swept))
        augmentations = [
            Augmentation(slice(first, last), self.vary_rows),
            Augmentation(slice(0, perturbed), self.perturb_rows),
            Augmentation(slice(last, last + swept), self.space.sweep.sweep_random_segments, True),
            # Some rows have two or three inputs far from the data.
            Augmentation(
                slice(last, last + swept // 3), self.space.sweep.sweep_random_segments, True
            ),
            Augmentation(
                slice(last, last + swept // 6), self.space.sweep.sweep_random_segments, True
            ),
        ]
        return [each for each in augmentations if each.rows.stop > each.rows.start]

    def vary_rows(self, rows: NDArray[Any], rng: np.random.Generator) -> Floats:
        """Warp images, and jitter other rows within their spans. Few images get both."""
        if self.layout:
            rows = warp_images(rows, self.layout, WARP_PIXELS, rng)
            if len(self.inputs) >= ROW_COUNTS[-1]:
                return rows
        spans = self.space.domain.spans
        rows = jitter_rows(rows, self.inputs, self._interpolate(JITTER_STRENGTHS), rng)
        return rows.clip(spans.lows, spans.highs, out=rows)

    def perturb_rows(
        self, rows: NDArray[Any], rng: np.random.Generator, indices: NDArray[np.intp] | None = None
    ) -> Floats:
        """Apply perturbation ``indices[k]``, or a random one, to row ``k`` at a random strength."""
        space, rows = self.space, rows.astype(np.float32)
        if indices is None:
            indices = rng.integers(len(space.perturbations), size=len(rows))
        strengths = rng.uniform(*PERTURBATION_STRENGTHS, (len(rows), 1)).astype(np.float32)
        for index, perturbation in enumerate(space.perturbations):
            selected = indices == index
            rows[selected] = space.domain.perturb_rows(
                rows[selected], perturbation, rng, strengths[selected]
            )
        return rows

    def _interpolate(self, values: tuple[float, float]) -> float:
        return float(np.interp(np.log(len(self.inputs)), np.log(ROW_COUNTS), values))


def jitter_rows(
    rows: NDArray[Any], population: NDArray[Any], strength: float, rng: np.random.Generator
) -> Floats:
    """Add to each row up to ``strength`` times the difference of two rows of ``population``."""
    first, second = population[rng.integers(len(population), size=(2, len(rows)))].astype(
        np.float32
    )
    jittered: Floats = rows + strength * rng.random((len(rows), 1), np.float32) * (first - second)
    return jittered
