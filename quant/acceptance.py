"""Selects the rows and the labels on which candidates are accepted.

The source model has usually been trained on the validation rows, and a few hundred labels cannot
resolve one point anyway. So a design that is derived from the source model is evaluated on
synthetic rows around them, with the source model's calibrated outputs as labels. Real labels are
for what only they can show, such as the gain from a better teacher.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binsum.quant.candidate import AccuracyGoal, Goal
from binsum.quant.context import QuantizationContext
from binsum.quant.evaluation.evaluator import Evaluator
from binsum.quant.evaluation.fidelity import AcceptanceTests, RangeRows
from binsum.quant.evaluation.leakage import LeakageEstimate, fit_calibration_temperature
from binsum.quant.graph.dependence import remove_unused_weights
from binsum.quant.problem import Rows

# With fewer labeled validation rows, the sampling error of a drop is about a point or more.
MIN_LABELED_ROWS = 1000
SYNTHETIC_ROWS, MIN_SYNTHETIC_ROWS, MAX_VALUES = 8192, 1024, 1 << 22
# Rows that are perturbed afterwards move less, which keeps their labels sharp.
PERTURBED_STRENGTH = 0.6
ROWS_PER_SEGMENT, MAX_TESTED_SEGMENTS, MIN_TESTED_SEGMENTS = 192, 192, 16
# A class that the rows lack is tested if the source model predicts it for this many swept rows.
MIN_CLASS_ROWS = 16
# Generators that no training uses.
SYNTHETIC_STREAM, PERTURBATION_STREAM, RANGE_STREAM = 1001, 1002, 1003


def needs_labels(goal: Goal | None) -> bool:
    """Return whether ``goal`` allows no loss, which the source model's outputs always show."""
    return isinstance(goal, AccuracyGoal) and goal.max_drop <= 0


def create_leakage_estimate(context: QuantizationContext) -> LeakageEstimate | None:
    """Return None unless the source model may have been trained on labeled validation rows."""
    training, validation, may_leak = context.data
    if not may_leak or validation.targets is None:
        return None
    inputs, rng = context.calibration_inputs, context.create_rng()
    probe_inputs = context.create_synthetic_rows(inputs, _get_synthetic_row_count(context), rng)
    network = remove_unused_weights(context.network, context.input_space.is_used)
    return LeakageEstimate(
        network, training, context.validation_evaluator, probe_inputs, context.settings.seed
    )


def create_acceptance_tests(
    context: QuantizationContext, goal: Goal | None, leakage: LeakageEstimate | None = None
) -> AcceptanceTests:
    """Return the tests for a design that is derived from the source model.

    Without ``leakage``, its outputs are never softened, which can overestimate the drop.
    """
    validation = context.validation_evaluator
    has_labels = validation.rows.targets is not None
    is_unseen = has_labels and not context.data.may_leak
    if (is_unseen and len(validation.rows) >= MIN_LABELED_ROWS) or (
        has_labels and (needs_labels(goal) or validation.false_positives is not None)
    ):
        return _create_tests(context, validation)
    rng, row_count = context.create_rng(SYNTHETIC_STREAM), _get_synthetic_row_count(context)
    temperature = leakage.temperature if leakage else _fit_seen_temperature(validation)

    def create_evaluator(centers: NDArray[Any], strength: float) -> Evaluator:
        inputs = context.create_synthetic_rows(centers, row_count, rng, strength)
        outputs = context.network(inputs)
        return replace(
            validation, rows=Rows(inputs), source_outputs=outputs, soft_labels=outputs / temperature
        )

    clean, consensus = create_evaluator(validation.rows.inputs, 1), None
    if leakage and validation.classifier and leakage.counted_fraction < 1:
        consensus = replace(clean, soft_labels=leakage.predict_consensus(clean.rows.inputs))
    # What a perturbation adds to the drop varies too much among a few validation rows.
    centers = np.concatenate([validation.rows.inputs, context.calibration_inputs])
    return replace(
        _create_tests(context, clean, create_evaluator(centers, PERTURBED_STRENGTH)),
        held_out=validation if is_unseen else None,
        consensus=consensus,
        counted_fraction=leakage.counted_fraction if leakage else 1.0,
    )


def create_labeled_tests(
    context: QuantizationContext, leakage: LeakageEstimate | None
) -> AcceptanceTests:
    """Return the tests for a design whose teacher has not seen the validation rows."""
    tests = _create_tests(context, context.validation_evaluator)
    if leakage is None or not any(
        bias := leakage.estimate_bias(tests.clean, leakage.training_evaluator)
    ):
        return tests
    perturbed, training = {}, _create_perturbed_copies(context, leakage.training_evaluator)
    for name, evaluator in tests.perturbed.items():
        # Memorization cannot help more on a perturbed copy than on the rows themselves.
        points = np.minimum(leakage.estimate_bias(evaluator, training[name]), bias)
        perturbed[name] = replace(evaluator, bias_correction=tuple(points.tolist()))
    return replace(tests, clean=replace(tests.clean, bias_correction=bias), perturbed=perturbed)


def _fit_seen_temperature(validation: Evaluator) -> float:
    """Sharpen logits that are too small even for these rows, such as those from a hinge loss."""
    if not validation.classifier or validation.rows.targets is None:
        return 1
    return min(fit_calibration_temperature(validation.source_outputs, validation.rows.targets), 1)


def _get_synthetic_row_count(context: QuantizationContext) -> int:
    return min(max(MAX_VALUES // context.network.inputs, MIN_SYNTHETIC_ROWS), SYNTHETIC_ROWS)


def _create_tests(
    context: QuantizationContext, clean: Evaluator, unperturbed: Evaluator | None = None
) -> AcceptanceTests:
    return AcceptanceTests(
        validation=context.validation_evaluator,
        clean=clean,
        perturbed=_create_perturbed_copies(context, unperturbed or clean),
        unperturbed=unperturbed,
        range_rows=_create_range_rows(context),
        calibration_rows=context.calibration_rows,
        max_disagreement=context.settings.max_disagreement,
    )


def _create_perturbed_copies(
    context: QuantizationContext, clean: Evaluator
) -> dict[str, Evaluator]:
    return context.perturb_evaluator(clean, context.create_rng(PERTURBATION_STREAM))


def _create_range_rows(context: QuantizationContext) -> RangeRows | None:
    """Test the most sensitive segments, and each class that only swept rows have."""
    sweep, inputs = context.input_space.sweep, context.validation_evaluator.rows.inputs
    affordable = max(2 * MAX_VALUES // (ROWS_PER_SEGMENT * inputs.shape[1]), MIN_TESTED_SEGMENTS)
    if not (count := min(len(sweep.segments), affordable, MAX_TESTED_SEGMENTS)):
        return None
    rng, segments = context.create_rng(RANGE_STREAM), np.arange(count).repeat(ROWS_PER_SEGMENT)
    swept = sweep.sweep_rows(inputs[rng.integers(len(inputs), size=len(segments))], segments, rng)
    swept = sweep.domain.round_rows(swept)
    outputs, groups = context.constrained_network(swept), []
    if context.task.classifier:
        classes = outputs.argmax(axis=1)
        absent = np.setdiff1d(classes, context.calibration_rows.outputs.argmax(axis=1))
        groups = [np.flatnonzero(classes == index) for index in absent]
    groups = [group for group in groups if len(group) >= MIN_CLASS_ROWS]
    return RangeRows(
        swept,
        outputs,
        np.split(np.arange(len(swept)), count),
        groups,
        sweep.instability,
        sweep.segments["input"][:count].tolist(),
    )
