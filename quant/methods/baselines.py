"""Simpler quantizations that a design is compared with, and that replace it if they are smaller."""

from dataclasses import replace
from functools import partial

from binsum.quant.candidate import AccuracyGoal, BaselineName, Candidate
from binsum.quant.context import QuantizationContext
from binsum.quant.methods import rounding
from binsum.quant.methods.post_training import PostTrainingSetup, create_full_precision_student
from binsum.quant.methods.students import predict_student_outputs
from binsum.quant.qat.student import Student
from binsum.quant.search import create_accuracy_objective, log_candidate

# A baseline may lose this many points, even if the design loses fewer.
MIN_BASELINE_DROP = 0.5
# A baseline whose addends cost more than this many times the design's cannot have fewer LUTs.
MAX_COST_RATIO = 2.5


def create_baseline_students(
    context: QuantizationContext, candidate: Candidate
) -> dict[BaselineName, Student]:
    """Return the narrowest roundings with the drop of ``candidate``. Other tests are not run."""
    return _round_setups(context, candidate, _create_setups(context, candidate))


def _round_setups(
    context: QuantizationContext,
    candidate: Candidate,
    setups: dict[BaselineName, PostTrainingSetup],
) -> dict[BaselineName, Student]:
    students: dict[BaselineName, Student] = {"8-bit": rounding.create_fixed_point_student(context)}
    for name, setup in setups.items():
        max_drop = max(candidate.drop.points, MIN_BASELINE_DROP)
        if name == "shrunk":
            # A drop limit below what 8 bits reach would make this baseline needlessly wide.
            eight_bit = rounding.round_to_default_bits(context, setup.student)
            drop = setup.tests.estimate_drop(partial(predict_student_outputs, context, eight_bit))
            max_drop = max(candidate.drop.points, drop.points + MIN_BASELINE_DROP)
        students[name] = rounding.round_within_drop(setup, max_drop + candidate.drop.get_margin())
    return students


def compare_with_baselines(
    context: QuantizationContext, goal: AccuracyGoal, candidate: Candidate
) -> Candidate:
    """Return the smallest of ``candidate`` and its baselines that meet ``goal``.

    A baseline that comes close is rounded again under all acceptance tests.
    """
    assert candidate.student is not None
    setups, cost_model = _create_setups(context, candidate), context.cost_model
    students = _round_setups(context, candidate, setups)
    max_cost = MAX_COST_RATIO * (candidate.student.compute_cost(cost_model.default_costs) + 10)
    candidates = [candidate]
    for name, setup in setups.items():
        if students[name].compute_cost(cost_model.default_costs) > max_cost:
            continue
        rounded = rounding.round_network(setup, goal)
        assert rounded.student is not None
        students[name] = rounded.student
        if name == "shrunk":
            rounded = replace(
                rounded,
                method=candidate.method,
                pruned_student=setup.student,
                teacher=candidate.teacher,
            )
        if goal.compute_excess(rounded) <= 0:
            candidates.append(rounded)

    def estimate_luts(each: Candidate) -> float:
        return float("inf") if (luts := cost_model.estimate_luts(each.design)) is None else luts

    best = min(candidates, key=estimate_luts) if candidates[1:] else candidate
    if best is not candidate:
        log_candidate(
            context, create_accuracy_objective(context, goal), "A rounded network is smaller", best
        )
    return replace(
        best, baselines={"8-bit": students["8-bit"]} if best.method == rounding.NAME else students
    )


def _create_setups(
    context: QuantizationContext, candidate: Candidate
) -> dict[BaselineName, PostTrainingSetup]:
    assert candidate.tests is not None
    setups: dict[BaselineName, PostTrainingSetup] = {}
    if candidate.method != rounding.NAME:
        student = create_full_precision_student(context)
        tests = candidate.tests.remove_corrections()
        setups["round"] = PostTrainingSetup(context, student, tests)
    if candidate.pruned_student is not None:
        setups["shrunk"] = PostTrainingSetup(context, candidate.pruned_student, candidate.tests)
    return setups
