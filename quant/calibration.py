"""Calibration of a design's operating point and score scale to its source model's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from binsum.quant.accuracy import (
    compute_count_errors,
    compute_decision_threshold,
    compute_logit_slope,
)
from binsum.quant.design import Design
from binsum.quant.design.passes import add_score_offsets, set_decision_threshold
from binsum.quant.evaluation.evaluator import Evaluator, predict_outputs
from binsum.quant.graph.dual_graph import Floats

MAX_PASSES = 8
# A class's count is corrected to within this many standard errors. A closer fit would fit noise.
COUNT_TOLERANCE = 0.75
# A regression's slope is corrected to within this distance from 1. A slope below 1 lowers its
# error.
SLOPE_TOLERANCE = 0.05


def fit_class_offsets(
    scores: NDArray[Any], classes: NDArray[np.intp], tolerance: float = COUNT_TOLERANCE
) -> Floats:
    """Return the offsets with which ``scores`` predict each class as often as ``classes`` has it.

    ``tolerance`` is in standard errors. The offsets of integer scores are integers.
    """
    class_count, is_integer = scores.shape[1], scores.dtype.kind == "i"
    expected_counts = np.bincount(classes, minlength=class_count)
    tolerances = tolerance * compute_count_errors(expected_counts)
    # A tie selects the lowest index.
    shifted = scores - is_integer * np.arange(class_count) / (2 * class_count)
    offsets = np.zeros(class_count)
    for _ in range(MAX_PASSES):
        previous = offsets.copy()
        errors = np.bincount(shifted.argmax(axis=1), minlength=class_count) - expected_counts
        for index in np.argsort(-abs(errors))[: np.count_nonzero(abs(errors) > tolerances)]:
            # The class wins a row if its offset rises by more than the row's deficit.
            deficits = np.sort(np.delete(shifted, index, axis=1).max(axis=1) - shifted[:, index])
            steps = np.append(np.floor(deficits) + 1 if is_integer else deficits, 0)
            steps = np.append(steps, steps[0] - is_integer)
            misses = abs(np.searchsorted(deficits, steps) - expected_counts[index])
            step = steps[np.lexsort((abs(steps), np.maximum(misses, tolerances[index])))[0]]
            shifted[:, index] += step
            offsets[index] += step
        if (offsets == previous).all():
            break
    return offsets


def calibrate_scores(design: Design, inputs: NDArray[Any], logits: Floats) -> Design:
    """Match the class rates of the source model's ``logits``, and decode the scores at slope 1."""
    scores = design.scores(design.encode(inputs))
    offsets = fit_class_offsets(scores, logits.argmax(axis=1)).astype(np.int64)
    if offsets.any():
        design = add_score_offsets(design, offsets.tolist())
    slope = compute_logit_slope(logits, design.decode(scores + offsets))
    return _transform_outputs(design, 1 / slope, 0) if slope > 0 else design


def calibrate_values(design: Design, inputs: NDArray[Any], values: Floats) -> Design:
    """Decode a regression's outputs with the mean and slope of the source model's ``values``."""
    outputs, means = predict_outputs(design, inputs), values.mean(axis=0, dtype=float)
    covariances = (outputs * (values - means)).mean(axis=0)
    variances = values.var(axis=0, dtype=float)
    is_correlated = (covariances > 1e-3 * variances) & (variances > 0)
    slopes = np.divide(covariances, variances, out=np.ones(len(means)), where=is_correlated)
    gains = slopes.clip(1 - SLOPE_TOLERANCE, 1 + SLOPE_TOLERANCE) / slopes
    return _transform_outputs(design, gains, means - gains * outputs.mean(axis=0))


def _transform_outputs(design: Design, gains: Floats | float, shifts: Floats | float) -> Design:
    """Change only how the port is decoded, which costs no logic."""
    scales, offsets = np.array([design.output.scales, design.output.offsets]) * gains
    update = {"scales": tuple(scales.tolist()), "offsets": tuple((offsets + shifts).tolist())}
    return design.model_copy(update={"output": design.output.model_copy(update=update)})


def calibrate_decision_threshold(design: Design, evaluator: Evaluator) -> Design:
    """Set a binary classifier's threshold for the evaluator's false positive rate."""
    assert evaluator.false_positives is not None
    scores, negative = design.scores(design.encode(evaluator.rows.inputs)), 1 - evaluator.positive
    margins = scores[:, evaluator.positive] - scores[:, negative]
    threshold = compute_decision_threshold(
        margins.astype(float), evaluator.class_probabilities[:, negative], evaluator.false_positives
    )
    return set_decision_threshold(
        design, positive_class=evaluator.positive, threshold=int(threshold)
    )
