"""The cost weights of a sweep's points, and the student from which each point starts.

One student is trained briefly through a schedule of doubling cost weights. That shows which weights
span the Pareto front, and leaves a warm start just below each point. The points depend only on that
schedule, so they can be trained in any order and on any worker, with the same result.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from binsum.quant.candidate import Candidate
from binsum.quant.context import QuantizationContext
from binsum.quant.cost_model import AddendCosts
from binsum.quant.methods.cost_aware import INITIAL_COST_WEIGHT, create_search
from binsum.quant.methods.cost_aware_training import (
    TrainingSetup,
    create_factory,
    prepare_training,
)
from binsum.quant.methods.interface import NEGLIGIBLE_DROP_FRACTION, SweepPlan
from binsum.quant.qat.student import Student
from binsum.support.errors import BinsumError
from binsum.support.progress import show_progress

MIN_COST_WEIGHT, GROWTH_FACTOR, MAX_SWEEP_STEPS = INITIAL_COST_WEIGHT / 10, 2.0, 20
# The minimum ratio between the cost weights of the last and the first point.
MIN_WEIGHT_RATIO = 8.0
# Short runs prune too aggressively, so a warm start's cost weight is lower by at least this factor.
WARM_START_MARGIN = 1.5
# With a warm start, a point gets at most this fraction of the steps of all a compile's candidates.
STEP_FRACTION = 1 / 6
# A point is trained again, more strictly, if it fails an acceptance test relative to its own drop.
RETRY_STRICTNESS, MAX_ATTEMPTS = 3, 5


class SweepStep(NamedTuple):
    cost_weight: float
    drop: float


class PointParameters(NamedTuple):
    costs: AddendCosts
    warm_start: Student | None
    rng_stream: int


def plan_sweep(
    context: QuantizationContext, point_count: int, max_drop: float
) -> SweepPlan[PointParameters]:
    """Return points whose drops range from about 0 to about ``max_drop``."""
    factory = create_factory(context, prepare_training(context))
    costs, steps = create_search(factory).costs, context.settings.budget.coarse_steps
    schedule, students = list[SweepStep](), list[Student | None]([None])
    with show_progress("Coarse search of the accuracy/area trade-off") as advance:
        for index in range(MAX_SWEEP_STEPS):
            cost_weight = MIN_COST_WEIGHT * GROWTH_FACTOR**index
            candidate = factory.train_candidate(
                costs.scale_by(cost_weight), steps, advance, warm_start=students[-1]
            )
            schedule.append(SweepStep(cost_weight, candidate.drop.points))
            students.append(candidate.pruned_student)
            has_addends = bool(candidate.student)
            if not has_addends or candidate.drop.points > _get_final_drop(schedule, max_drop):
                break
    cost_weights = np.geomspace(*select_weight_range(schedule, max_drop), point_count).tolist()
    points = [
        PointParameters(
            costs.scale_by(cost_weight),
            students[sum(WARM_START_MARGIN * step.cost_weight <= cost_weight for step in schedule)],
            rng_stream,
        )
        for rng_stream, cost_weight in enumerate(cost_weights, 1)
    ]
    # Each worker regenerates the distillation dataset, which is large but quick to generate.
    return SweepPlan(partial(_create_quantizer, factory.setup), points)


def _create_quantizer(
    setup: TrainingSetup, context: QuantizationContext
) -> Callable[[PointParameters], Candidate]:
    factory, budget = create_factory(context, setup), context.settings.budget
    max_steps = round(STEP_FRACTION * budget.candidate_count * budget.candidate_steps)

    def train_point(point: PointParameters) -> Candidate:
        train = partial(
            factory.train_candidate,
            steps=min(budget.candidate_steps, max_steps),
            advance=lambda _steps: None,
            rng_stream=point.rng_stream,
        )
        balancer, costs = factory.create_balancer(), point.costs
        candidates = [train(costs, warm_start=point.warm_start, balancer=balancer)]
        # Retries start afresh, since an input that the warm start has pruned cannot return.
        while candidates[-1].fidelity.list_failures() and len(candidates) < MAX_ATTEMPTS:
            if candidates[1:]:
                if not all(each.fidelity.has_violation for each in candidates):
                    break
                # Very coarse scores cannot be calibrated to the model's class rates.
                costs = costs.scale_by(1 / GROWTH_FACTOR)
            balancer = balancer.create_successor(RETRY_STRICTNESS)
            candidates.append(train(costs, balancer=balancer))
        best = min(
            candidates, key=lambda each: (each.fidelity.has_violation, each.fidelity.effective_drop)
        )
        if best.fidelity.has_violation:
            raise BinsumError(f"Its design fails on {', '.join(best.fidelity.list_failures())}.")
        return best

    return train_point


def select_weight_range(schedule: list[SweepStep], max_drop: float) -> tuple[float, float]:
    """Return the cost weights of the first and the last point."""
    cost_weights, drops = zip(*schedule[-2:], strict=True)
    high = np.exp(np.interp(_get_final_drop(schedule, max_drop), drops, np.log(cost_weights)))
    plateau = max(min(step.drop for step in schedule), 0) + NEGLIGIBLE_DROP_FRACTION * max_drop
    low = max(step.cost_weight for step in schedule if step.drop <= plateau)
    # If accuracy falls from the first step on, the best designs have still lower cost weights.
    low /= GROWTH_FACTOR**2 if low == schedule[0].cost_weight else GROWTH_FACTOR
    return min(low, high / MIN_WEIGHT_RATIO), float(high)


def _get_final_drop(schedule: list[SweepStep], max_drop: float) -> float:
    """The front spans at least ``max_drop / 2`` points, even if its best drop is large."""
    return max(max_drop, min(step.drop for step in schedule) + max_drop / 2)
