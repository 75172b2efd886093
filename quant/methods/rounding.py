"""Post-training rounding, at the smallest bit widths that meet the goal."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binsum.quant.candidate import AccuracyGoal, AreaGoal, Candidate, Goal
from binsum.quant.context import QuantizationContext
from binsum.quant.graph.dual_graph import Floats
from binsum.quant.methods.interface import NEGLIGIBLE_DROP_FRACTION, SweepPlan
from binsum.quant.methods.post_training import PostTrainingSetup, prepare_post_training
from binsum.quant.methods.students import create_student
from binsum.quant.qat.bit_widths import DEFAULT_BITS, minimize_bit_widths, round_student
from binsum.quant.qat.student import Student
from binsum.quant.search import (
    Objective,
    create_accuracy_objective,
    create_rejection_error,
    fit_lut_budget,
    log_candidate,
)
from binsum.support.progress import show_progress

NAME = "round"
# The drop limits that are tried in turn until a design fits a LUT budget.
BUDGET_DROPS = tuple(0.125 * 2**power for power in range(10))
CALIBRATION_ROWS = 512


def quantize(context: QuantizationContext, goal: Goal) -> Candidate:
    if isinstance(goal, AreaGoal):
        return fit_lut_budget(goal, partial(_extend_search, prepare_post_training(context), []))
    candidate = create_rounded_candidate(prepare_post_training(context, goal), goal)
    if goal.compute_excess(candidate) > 0:
        raise create_rejection_error(context, goal, [candidate])
    return candidate


def create_rounded_candidate(setup: PostTrainingSetup, goal: AccuracyGoal) -> Candidate:
    with show_progress("Searching for bit widths"):
        candidate = round_network(setup, goal)
    objective = create_accuracy_objective(setup.context, goal)
    log_candidate(setup.context, objective, "Rounded network", candidate)
    return candidate


def plan_sweep(
    context: QuantizationContext, point_count: int, max_drop: float
) -> SweepPlan[AccuracyGoal]:
    drops = np.geomspace(NEGLIGIBLE_DROP_FRACTION * max_drop, max_drop, point_count).tolist()
    return SweepPlan(_create_sweep_quantizer, list(map(AccuracyGoal, drops)))


def _create_sweep_quantizer(context: QuantizationContext) -> Callable[[AccuracyGoal], Candidate]:
    return partial(round_network, prepare_post_training(context))


def create_fixed_point_student(context: QuantizationContext) -> Student:
    """Return the unconstrained source network with 8-bit weights and signals."""
    student = create_student(context, context.network, DEFAULT_BITS, thresholds=False)
    return round_to_default_bits(context, student)


def round_to_default_bits(context: QuantizationContext, student: Student) -> Student:
    widths = [DEFAULT_BITS] * (2 * len(student.stages))
    return round_student(student, widths, _encode_calibration_rows(context, student))


def round_within_drop(setup: PostTrainingSetup, max_drop: float) -> Student:
    """Round to the smallest widths whose drop is within ``max_drop``, without the other tests."""
    context, student = setup.context, setup.student
    inputs = setup.tests.clean.rows.inputs
    signals = student.input_windows.encode_signals(inputs)

    def is_acceptable(rounded: Student) -> bool:
        def predict_outputs(rows: NDArray[Any]) -> Floats:
            outputs = rounded.network(signals) if rows is inputs else rounded(rows)
            return context.output_scaling.denormalize_outputs(outputs)

        return setup.tests.estimate_drop(predict_outputs).compute_excess(max_drop) <= 0

    return minimize_bit_widths(student, _encode_calibration_rows(context, student), is_acceptable)


def round_network(setup: PostTrainingSetup, goal: AccuracyGoal) -> Candidate:
    """Return the narrowest rounding that meets ``goal``, or the widest if none does."""
    candidate = setup.evaluate_student(round_within_drop(setup, goal.max_drop), NAME)
    if goal.compute_excess(candidate) <= 0:
        return candidate

    # This slower search runs all tests on the design of every trial.
    def is_acceptable(trial: Student) -> bool:
        return goal.compute_excess(setup.evaluate_student(trial, NAME)) <= 0

    sample = _encode_calibration_rows(setup.context, setup.student)
    return setup.evaluate_student(minimize_bit_widths(setup.student, sample, is_acceptable), NAME)


def _extend_search(
    setup: PostTrainingSetup, candidates: list[Candidate], objective: Objective
) -> list[Candidate]:
    """Continue through ``BUDGET_DROPS`` until a candidate fits."""
    with show_progress("Searching for bit widths"):
        for max_drop in BUDGET_DROPS[len(candidates) :]:
            if candidates and objective.compute_excess(candidates[-1]) <= 0:
                break
            candidates.append(round_network(setup, AccuracyGoal(max_drop)))
            log_candidate(setup.context, objective, f"Candidate {len(candidates)}", candidates[-1])
    return candidates


def _encode_calibration_rows(context: QuantizationContext, student: Student) -> Floats:
    return student.input_windows.encode_signals(context.coverage.rows[:CALIBRATION_ROWS])
