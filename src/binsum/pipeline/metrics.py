"""The report's accuracy figures: scores by stage, recall by class, ROC curve and regression fit."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binsum.quant.accuracy import Drop, compute_decision_thresholds, compute_log_odds, score
from binsum.quant.evaluation.evaluator import Evaluator
from binsum.quant.graph.dual_graph import Floats
from binsum.reports.schema import Accuracy, Recall, Roc, ScatterPlot, StageScores

FIT_POINTS, ROC_POINTS, MAX_ROC_CLASSES = 300, 60, 32


def measure_accuracy(
    evaluator: Evaluator,
    outputs: Floats,
    pruned_outputs: Floats | None = None,
    estimate: Drop | None = None,
) -> Accuracy:
    """Score the design's ``outputs`` for ``evaluator.rows``, and the pruned student's if given.

    An ``estimate`` of the drop on new rows replaces the measured drop, and keeps its interval's
    width.
    """
    targets = evaluator.rows.targets

    def compute_balanced_accuracy(outputs: Floats) -> float | None:
        if targets is None or evaluator.metric_name != "accuracy":
            return None
        return score(outputs, targets, classifier=True, balanced=True)

    def score_stages(compute_score: Callable[[Floats], float | None]) -> StageScores | None:
        source, quantized = compute_score(evaluator.source_outputs), compute_score(outputs)
        if source is None or quantized is None:
            return None
        pruned = None if pruned_outputs is None else compute_score(pruned_outputs)
        return StageScores(float_model=source, shrunk=pruned, binarized=quantized)

    measured = evaluator.measure_drop(outputs)
    correction = 0.0 if estimate is None else measured.points - estimate.points
    drop = measured if estimate is None else measured._replace(points=estimate.points)
    return Accuracy(
        rows=len(evaluator.rows),
        scores=score_stages(evaluator.compute_score),
        balanced=score_stages(compute_balanced_accuracy),
        drop=drop.points,
        interval=drop.confidence_interval,
        flattery=0.0 if targets is None else correction,
        made_up_anomalies=evaluator.has_synthetic_anomalies,
    )


def compute_details(
    evaluator: Evaluator, outputs: Floats, names: tuple[str, ...], *, save_rows: bool = False
) -> dict[str, object]:
    """Return the report fields that name the metric and break down the design's errors."""
    fields: dict[str, object] = {
        "metric": evaluator.metric_name,
        "false_positives": evaluator.false_positives,
    }
    if not evaluator.classifier:
        # The scatter plot holds target values of single rows.
        return fields | {"fit": _sample_fit(evaluator, outputs, names) if save_rows else None}
    logits, labels = (
        (evaluator.to_logits(evaluator.source_outputs), evaluator.to_logits(outputs)),
        evaluator.rows.targets,
    )
    # A detector outputs a reconstruction error, and leaves the decision to its user.
    if len(names) == evaluator.class_count:
        fields["recalls"] = _compute_recalls(*logits, labels, names)
    if labels is not None and evaluator.class_count <= (
        MAX_ROC_CLASSES if evaluator.false_positives else 2
    ):
        fields["roc"] = _compute_roc(evaluator, *logits, labels, names)
    return fields


def _compute_recalls(
    source: Floats, quantized: Floats, labels: NDArray[Any] | None, names: tuple[str, ...]
) -> tuple[Recall, ...]:
    classes = source.argmax(axis=1) if labels is None else labels
    counts = np.bincount(classes)
    source_recalls, design_recalls = (
        100 * np.bincount(classes, logits.argmax(axis=1) == classes) / counts.clip(1)
        for logits in (source, quantized)
    )
    return tuple(
        Recall(
            label=names[index],
            rows=int(counts[index]),
            float_model=source_recalls[index],
            binarized=design_recalls[index],
        )
        for index in np.flatnonzero(counts)
    )


def _compute_roc(
    evaluator: Evaluator,
    source: Floats,
    quantized: Floats,
    labels: NDArray[Any],
    names: tuple[str, ...],
) -> Roc | None:
    """With two classes, the curve is the positive one's. With more, it is the macro average."""
    present = np.unique(labels).tolist()
    if len(present) < 2:
        return None
    detected = [evaluator.positive] if evaluator.class_count == 2 else present
    min_rate = 1 / max(np.count_nonzero(labels != index) for index in detected)
    rates = np.union1d(
        np.geomspace(min(min_rate, 0.1), 1, ROC_POINTS), evaluator.false_positives or 1
    )

    def compute_curve(logits: Floats) -> tuple[float, ...]:
        curves = [
            _compute_efficiencies(compute_log_odds(logits, index), labels == index, rates)
            for index in detected
        ]
        return tuple(np.mean(curves, axis=0).tolist())

    return Roc(
        label=names[evaluator.positive] if len(names) == 2 else None,
        rates=tuple(rates.tolist()),
        float_model=compute_curve(source),
        binarized=compute_curve(quantized),
    )


def _compute_efficiencies(odds: Floats, positive: NDArray[np.bool_], rates: Floats) -> Floats:
    """Return the true positive rate in percent at each of the false positive ``rates``."""
    thresholds = compute_decision_thresholds(odds, ~positive, rates)
    missed = np.searchsorted(np.sort(odds[positive]), thresholds, side="right")
    return np.where(rates < 1, 100 * (1 - missed / positive.sum()), 100)


def _sample_fit(evaluator: Evaluator, outputs: Floats, names: tuple[str, ...]) -> ScatterPlot:
    """Return (target, output) pairs of the output that has the largest relative error."""
    targets = evaluator.source_outputs if evaluator.rows.targets is None else evaluator.rows.targets
    variances = targets.var(axis=0)
    errors = np.square(outputs - targets).mean(axis=0) / np.where(variances > 0, variances, np.inf)
    worst, step = int(errors.argmax()), -(-len(targets) // FIT_POINTS)
    points = zip(targets[::step, worst].tolist(), outputs[::step, worst].tolist(), strict=True)
    return ScatterPlot(name=names[worst], points=tuple(points))
