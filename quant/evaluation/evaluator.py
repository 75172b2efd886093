"""Comparison of any model's outputs with the source model's, on fixed rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from binsum.quant.accuracy import (
    Drop,
    compute_drops,
    compute_regrets,
    compute_row_efficiencies,
    score,
)
from binsum.quant.design import Design
from binsum.quant.graph.dual_graph import Floats
from binsum.quant.graph.losses import softmax
from binsum.quant.problem import Rows

# Maps real-valued input rows to outputs in the source model's units.
type Predictor = Callable[[NDArray[Any]], Floats]

# On a scale from 0 at chance to 1 without an error.
MIN_SKILL = 0.1


class ScoredRows(NamedTuple):
    """Rows, and the source model's outputs for them."""

    inputs: NDArray[Any]
    outputs: Floats


def predict_outputs(design: Design, inputs: NDArray[Any]) -> Floats:
    """Return the decoded scores of ``design`` for real-valued ``inputs``."""
    return design.decode(design.scores(design.encode(inputs)))


@dataclass(frozen=True)
class Evaluator:
    """Measures the drop from ``source_outputs``, the source model's outputs for ``rows``.

    With ``false_positives``, the metric is the efficiency (true positive rate) at that false
    positive rate; of two classes, ``positive`` is the one to detect. ``bias_correction`` is
    subtracted from the drops of ``measure_raw_drops``, in their order. Without labels,
    ``soft_labels`` stand in for them: logits or values, by default ``source_outputs``.
    """

    rows: Rows
    source_outputs: Floats
    classifier: bool
    false_positives: float | None = None
    bias_correction: tuple[float, ...] = (0.0, 0.0)
    positive: int = 1
    has_synthetic_anomalies: bool = False
    soft_labels: Floats | None = None

    @property
    def class_count(self) -> int:
        return int(self.source_outputs.shape[1])

    @property
    def class_probabilities(self) -> Floats:
        """The one-hot labels, or without labels the probabilities that stand in."""
        if self.rows.targets is None:
            return softmax(self.source_outputs if self.soft_labels is None else self.soft_labels)
        one_hot: Floats = np.eye(self.class_count)[self.rows.targets]
        return one_hot

    @property
    def metric_name(self) -> str:
        if self.false_positives is not None:
            return f"efficiency at {100 * self.false_positives:g}% false positives"
        return "accuracy" if self.classifier else "R^2"

    def to_logits(self, outputs: NDArray[Any]) -> Floats:
        """Convert a classifier's ``outputs`` to one logit per class."""
        return outputs

    def evaluate_model(self, model: Predictor) -> Drop:
        """Run ``model`` on ``rows`` and return its drop."""
        return self.measure_drop(model(self.rows.inputs))

    def measure_drop(self, outputs: NDArray[Any]) -> Drop:
        """Return the largest of the raw drops after their bias correction."""
        pairs = zip(self.measure_raw_drops(outputs), self.bias_correction, strict=False)
        return max(drop.subtract_points(correction) for drop, correction in pairs)

    def measure_raw_drops(self, outputs: NDArray[Any]) -> list[Drop]:
        """Return the uncorrected drop of the metric and, for accuracy, of balanced accuracy."""
        source = self.source_outputs
        if self.false_positives is None:
            return compute_drops(
                source,
                outputs,
                self.rows.targets,
                classifier=self.classifier,
                soft_labels=self.soft_labels,
            )
        losses = self._compute_efficiencies(source) - self._compute_efficiencies(outputs)
        fractions = self.class_probabilities.mean(axis=0)
        detected = fractions[[self.positive]] if self.class_count == 2 else fractions[fractions > 0]
        return [Drop.from_losses(losses, 100 / (len(detected) * max(float(detected.min()), 1e-12)))]

    def compute_deviations(self, expected: Floats, outputs: Floats) -> Floats:
        """Return the points that ``outputs`` lose on each of any rows, judged by ``expected``.

        A regression's error is relative to the outputs' deviation, or to a larger expected value.
        """
        if self.classifier:
            return compute_regrets(expected, outputs)
        source = self.source_outputs
        variances = np.maximum(source.var(axis=0), np.square(expected - source.mean(axis=0)))
        return np.asarray(
            100 * (np.square(outputs - expected) / variances.clip(1e-30)).mean(axis=1)
        )

    @property
    def is_near_chance(self) -> bool:
        """Whether the source model has lost nearly all its skill on ``rows``, which have labels."""
        if self.false_positives is not None:
            chance = 100 * self.false_positives
        else:
            chance = 100 / self.class_count if self.classifier else 0
        score = self.compute_score(self.source_outputs)
        return score is not None and score < chance + MIN_SKILL * (100 - chance)

    def compute_score(self, outputs: NDArray[Any]) -> float | None:
        """Return the accuracy or efficiency in percent, or 100 R^2; None without labels."""
        if self.rows.targets is None:
            return None
        if self.false_positives is not None:
            return float(self._compute_efficiencies(outputs).mean())
        return score(outputs, self.rows.targets, classifier=self.classifier)

    def sample_rows(self, max_count: int, rng: np.random.Generator) -> Self:
        """Return the evaluator of at most ``max_count`` random rows."""
        indices = np.sort(rng.permutation(len(self.rows))[:max_count])
        soft_labels = None if self.soft_labels is None else self.soft_labels[indices]
        rows, outputs = self.rows.take(indices), self.source_outputs[indices]
        return replace(self, rows=rows, source_outputs=outputs, soft_labels=soft_labels)

    def _compute_efficiencies(self, outputs: NDArray[Any]) -> Floats:
        assert self.false_positives is not None
        return compute_row_efficiencies(
            self.to_logits(outputs), self.class_probabilities, self.false_positives, self.positive
        )
