"""Evaluation metrics, and the drop of a model's score against a reference, in percentage points."""

from math import hypot
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binsum.quant.graph.dual_graph import Floats
from binsum.quant.graph.losses import softmax

# A drop must meet its limit with a margin of this many standard errors, so that most designs also
# meet it on new rows. The margin is capped, in points and at half the limit, since it would
# otherwise reject every design except a copy of the model.
MARGIN_STANDARD_ERRORS, MAX_MARGIN_POINTS = 0.5, 0.4
Z_95 = 1.96
# Class rates are compared as in a sample of at most this many rows, or as many as hold this many
# of the class. A closer match would copy the source model's errors.
RATE_SAMPLE_ROWS, RATE_CLASS_ROWS = 4000, 100


class Drop(NamedTuple):
    """The score lost, in percentage points, and the standard error of that estimate.

    For a rate, such as accuracy, ``row_weight`` is the most points that one row can contribute.
    """

    points: float
    error: float
    row_weight: float = 0.0

    @classmethod
    def from_losses(cls, losses: Floats, max_row_loss: float = 0.0) -> Drop:
        """Return the mean of the per-row ``losses`` and its standard error."""
        count = len(losses)
        return cls(float(losses.mean()), float(losses.std() / count**0.5), max_row_loss / count)

    def get_margin(self) -> float:
        return min(MARGIN_STANDARD_ERRORS * self.error, MAX_MARGIN_POINTS)

    def compute_excess(self, max_drop: float) -> float:
        """Return the points by which the drop and its safety margin exceed ``max_drop``."""
        return self.points + min(self.get_margin(), abs(max_drop) / 2) - max_drop

    def subtract_points(self, points: float) -> Drop:
        return self._replace(points=self.points - points)

    @property
    def confidence_interval(self) -> tuple[float, float]:
        """The 95% confidence interval.

        The standard error of a rate is too small if few rows differ, and 0 if none does. So the
        half-width also has Wilson's upper bound for a rate of 0, which dominates only then.
        """
        zero_bound = Z_95**2 * self.row_weight / (1 + Z_95**2 * self.row_weight / 100)
        half_width = hypot(Z_95 * self.error, zero_bound)
        return self.points - half_width, self.points + half_width


def compute_class_weights(classes: NDArray[Any]) -> Floats:
    """Return inverse-frequency row weights with mean 1: all present classes weigh equally."""
    counts = np.bincount(classes)
    weights: Floats = len(classes) / (np.count_nonzero(counts) * counts[classes])
    return weights


def _compute_row_scores(
    outputs: NDArray[Any], targets: NDArray[Any], *, classifier: bool
) -> Floats:
    """Return per-row scores whose mean is the accuracy in percent, or 100 R^2."""
    if classifier:
        correct: Floats = 100.0 * (outputs.argmax(axis=1) == targets)
        return correct
    variances = targets.var(axis=0, dtype=float)
    varying = variances > 0
    errors = np.square(outputs - targets)[:, varying] / variances[varying]
    contributions: Floats = 100 * (1 - errors.sum(axis=1) / max(varying.sum(), 1))
    return contributions


def score(
    outputs: NDArray[Any], targets: NDArray[Any], *, classifier: bool, balanced: bool = False
) -> float:
    """Return the plain or class-balanced accuracy in percent; for a regression, 100 R^2."""
    weights = compute_class_weights(targets) if classifier and balanced else None
    return float(
        np.average(_compute_row_scores(outputs, targets, classifier=classifier), weights=weights)
    )


def compute_drop(
    original: Floats, outputs: NDArray[Any], targets: NDArray[Any] | None, *, classifier: bool
) -> Drop:
    """Return the drop of ``outputs`` against the ``original`` outputs for the same rows.

    For a classifier this is the larger of the plain and the class-balanced drop. Without
    ``targets``, the original's probabilities serve as soft labels, or its values as regression
    targets.
    """
    return max(compute_drops(original, outputs, targets, classifier=classifier))


def compute_drops(
    original: Floats,
    outputs: NDArray[Any],
    targets: NDArray[Any] | None,
    *,
    classifier: bool,
    soft_labels: Floats | None = None,
) -> list[Drop]:
    """Return the plain drop and, for a classifier, the class-balanced drop.

    Without ``targets``, the logits or values ``soft_labels`` stand in, by default ``original``.
    """
    soft_labels = original if soft_labels is None else soft_labels
    classes: NDArray[Any]
    losses: Floats
    if classifier and targets is None:
        losses = compute_regrets(soft_labels, outputs) - compute_regrets(soft_labels, original)
        classes = soft_labels.argmax(axis=1)
    else:
        classes = soft_labels if targets is None else targets
        losses = _compute_row_scores(original, classes, classifier=classifier)
        losses = losses - _compute_row_scores(outputs, classes, classifier=classifier)
    if not classifier:
        return [Drop.from_losses(losses)]
    weights = compute_class_weights(classes)
    return [
        Drop.from_losses(losses, 100),
        Drop.from_losses(losses * weights, 100 * float(weights.max())),
    ]


def compute_regrets(logits: Floats, outputs: NDArray[Any]) -> Floats:
    """Return the points of accuracy that ``outputs`` lose on each row, if ``logits`` are true."""
    probabilities = softmax(logits)
    predicted_probabilities = probabilities[np.arange(len(outputs)), outputs.argmax(axis=1)]
    regrets: Floats = 100 * (probabilities.max(axis=1) - predicted_probabilities)
    return regrets


def compute_count_errors(counts: NDArray[Any]) -> Floats:
    """Return the sampling error of each class's count of predictions."""
    total = counts.sum()
    inflations = np.minimum(total / RATE_SAMPLE_ROWS, counts / RATE_CLASS_ROWS).clip(1)
    errors: Floats = np.sqrt(inflations * counts * (1 - counts / total) + 1)
    return errors


def compute_logit_slope(logits: Floats, outputs: Floats) -> float:
    """Return the least-squares slope of ``outputs`` on ``logits``, up to a constant per row."""
    logits = logits - logits.mean(axis=1, keepdims=True, dtype=float)
    energy = float(np.vdot(logits, logits))
    return float(np.vdot(outputs, logits)) / energy if energy else 1.0


def compute_log_odds(logits: NDArray[Any], index: int) -> Floats:
    """Return the one-vs-rest log-odds of class ``index``."""
    odds: Floats = logits[:, index] - np.logaddexp.reduce(np.delete(logits, index, axis=1), axis=1)
    return odds


def compute_decision_thresholds(scores: Floats, negatives: NDArray[Any], rates: Floats) -> Floats:
    """Return the decision threshold for each of the false positive ``rates``."""
    return np.quantile(scores, 1 - rates, weights=negatives + 1e-12, method="inverted_cdf")


def compute_decision_threshold(scores: Floats, negatives: Floats, rate: float) -> float:
    """Return the lowest threshold with a false positive rate of at most ``rate``.

    ``negatives`` is each row's probability of being a negative.
    """
    return float(compute_decision_thresholds(scores, negatives, np.array([rate]))[0])


def compute_row_efficiencies(
    logits: NDArray[Any], truth: Floats, rate: float, positive: int = 1
) -> Floats:
    """Return per-row terms whose mean is the true positive rate (efficiency), in percent.

    ``rate`` is the false positive rate, and ``truth`` has each row's probability of each class.
    With two classes, ``positive`` is the one to detect. With more, the one-vs-rest rates are
    macro-averaged.
    """
    classes = [positive] if truth.shape[1] == 2 else np.flatnonzero(truth.any(axis=0)).tolist()
    contributions = np.zeros(len(logits))
    for index in classes:
        odds = compute_log_odds(logits, index)
        positives, negatives = (
            each / np.maximum(each.mean(), 1e-12) for each in (truth[:, index], 1 - truth[:, index])
        )
        rates = np.array([rate / 2, rate, min(2 * rate, 1)])
        thresholds = compute_decision_thresholds(odds, negatives, rates)
        detected_at_lower_rate, detected, detected_at_higher_rate = odds > thresholds[:, None]
        # The threshold is itself estimated, so each false positive costs true positives. These
        # terms sum to zero, and propagate that uncertainty into the standard error.
        slope = np.mean((detected_at_higher_rate ^ detected_at_lower_rate) * positives) / (
            rates[2] - rates[0]
        )
        false_positives = negatives * (detected - np.mean(detected * negatives))
        contributions += 100 * (detected * positives - slope * false_positives)
    return contributions / len(classes)
