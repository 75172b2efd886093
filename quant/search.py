"""What the methods' searches share: root finding, candidate selection and the LUT budget.

A method has one parameter that trades accuracy for area, such as a cost weight or a tolerance. A
search looks for the value at which a candidate just meets its goal.
"""

from collections.abc import Callable, Sequence
from math import log
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

from binsum.quant.candidate import AccuracyGoal, AreaGoal, Candidate
from binsum.quant.context import QuantizationContext
from binsum.quant.design import Design
from binsum.support.errors import BinsumError
from binsum.support.progress import log_info, show_progress

MAX_STEP, MIN_STEP = log(5), log(1.08)
# The typical decrease in log(area) when the parameter rises by a factor of e.
AREA_SLOPE = 0.55
MAX_SYNTHESIS_RUNS = 5
# A design that leaves at most this fraction of the LUT budget unused is not refined further.
BUDGET_SLACK = 0.06


class Objective(NamedTuple):
    """A root-finding problem over the position ``direction * log(parameter)``.

    ``compute_excess`` is positive for a candidate that misses the goal, and typically rises by
    ``slope`` per unit of position. ``estimate_luts`` and ``max_drop`` are for the progress
    messages.
    """

    compute_excess: Callable[[Candidate], float]
    direction: int
    slope: float
    estimate_luts: Callable[[Design], int | None]
    max_drop: float = 0.0


class Trial(NamedTuple):
    """The excess of the candidate that was made at ``position``."""

    position: float
    excess: float


def create_accuracy_objective(context: QuantizationContext, goal: AccuracyGoal) -> Objective:
    slope = 0.7 * max(abs(goal.max_drop), 0.5)
    return Objective(goal.compute_excess, 1, slope, context.cost_model.estimate_luts, goal.max_drop)


def propose_position(trials: Sequence[Trial], slope: float) -> float:
    """Interpolate the root between a pass and a failure, or extrapolate along ``slope``."""
    low = max((trial for trial in trials if trial.excess <= 0), default=None)
    higher = (trial for trial in trials if low is None or trial.position > low.position)
    high = min(higher, default=None)
    if low and high:
        fraction = min(max(low.excess / (low.excess - high.excess), 0.2), 0.8)
        return low.position + fraction * (high.position - low.position)
    nearest = low or high
    assert nearest is not None
    step = min(max(abs(nearest.excess) / slope, MIN_STEP * 1.8 ** (len(trials) - 1)), MAX_STEP)
    return nearest.position + (step if nearest is low else -step)


def log_candidate(
    context: QuantizationContext, objective: Objective, title: str, candidate: Candidate
) -> None:
    luts = objective.estimate_luts(candidate.design)
    area = "too large to lay out" if luts is None else f"about {luts:,} LUTs (estimate)"
    metric = context.validation_evaluator.metric_name
    text = f"{title}: {area}, estimated {metric} drop {candidate.drop.points:z.2f} points"
    failed = candidate.fidelity.list_failures(objective.max_drop)
    log_info(text + f"; fails on {', '.join(failed)}" * bool(failed))


def select_smallest(goal: AccuracyGoal, candidates: Sequence[Candidate]) -> Candidate | None:
    """Of ``candidates`` in order of increasing area, return the first that meets ``goal``.

    A candidate that is more accurate than larger ones is so by chance. It is passed over if their
    average misses the goal, unless no other candidate meets it.
    """
    if not (passing := [goal.compute_excess(candidate) <= 0 for candidate in candidates]):
        return None
    excesses = [candidate.drop.compute_excess(goal.max_drop) for candidate in candidates]
    is_lucky = isotonic_regression(excesses, increasing=False).x > 0
    index = min(np.flatnonzero(passing), key=lambda index: is_lucky[index], default=None)
    return None if index is None else candidates[int(index)]


def create_rejection_error(
    context: QuantizationContext,
    goal: AccuracyGoal,
    candidates: Sequence[Candidate],
    hint: str = "give more rows",
) -> BinsumError:
    """Return the error that names the test in which the best of ``candidates`` fails most."""
    best, settings = min(candidates, key=goal.compute_excess), context.settings
    excesses = best.fidelity.compute_excesses(goal.max_drop)
    worst = max(excesses, key=excesses.__getitem__)
    is_constrained = settings.max_inputs or settings.max_fan_in
    hint = "raise --max-inputs or --max-fan-in" if is_constrained else hint
    hint += ", or narrow --input-range" * (worst == "operating range")
    return BinsumError(
        f"No design meets --max-drop {goal.max_drop:g}. The best has a drop of "
        f"{best.drop.points:.2f} points, and fails most on {worst}. Raise "
        f"{worst if worst.startswith('--') else '--max-drop'} or --effort, or {hint}."
    )


def fit_lut_budget(
    goal: AreaGoal, extend_search: Callable[[Objective], Sequence[Candidate]]
) -> Candidate:
    """Search by estimates, and calibrate them by synthesizing the best candidate so far.

    ``extend_search`` makes candidates near an objective's root, and returns all that it has made.
    """
    estimates: dict[str, int] = {}

    def estimate_luts(design: Design) -> int:
        if (key := design.model_dump_json()) not in estimates:
            estimates[key] = goal.estimate_luts(design)
        return estimates[key]

    def find_best(limit: float) -> Candidate | None:
        def compute_excess(candidate: Candidate) -> float:
            return log(max(estimate_luts(candidate.design), 1) / limit)

        candidates = extend_search(Objective(compute_excess, -1, AREA_SLOPE, estimate_luts))
        fitting = [candidate for candidate in candidates if compute_excess(candidate) <= 0]
        accepted = [candidate for candidate in fitting if not candidate.fidelity.has_violation]
        if fitting and not accepted and not counted:
            violations = min(fitting, key=_get_effective_drop).fidelity.violations
            failed = " and ".join(name for name, points in violations.items() if points > 0)
            raise BinsumError(
                f"The best design within {goal.max_luts:,} LUTs fails on {failed}. Raise --luts."
            )
        return min(accepted, key=_get_effective_drop, default=None)

    ratio, counted = 1.0, list[tuple[Candidate, int]]()
    for _ in range(MAX_SYNTHESIS_RUNS):
        best = find_best(goal.max_luts / ratio)
        if best is None or any(best is candidate for candidate, _luts in counted):
            break
        with show_progress("Synthesizing the best candidate"):
            luts = goal.count_luts(best.design)
        log_info(f"Synthesis: {luts:,} LUTs, for a budget of {goal.max_luts:,}")
        counted.append((best, luts))
        # The extra 1% makes the next design smaller even after a narrow overrun.
        fits = luts <= goal.max_luts
        ratio = max(luts, 1) / max(estimate_luts(best.design), 1) * (1 if fits else 1.01)
        if fits and (len(counted) > 1 or ratio > 1 - BUDGET_SLACK):
            break
    if not (within_budget := [candidate for candidate, luts in counted if luts <= goal.max_luts]):
        min_luts = min(luts for _, luts in counted) if counted else min(estimates.values())
        raise BinsumError(
            f"No design fits in {goal.max_luts:,} LUTs. The smallest candidate needs about "
            f"{min_luts:,}. Raise --luts."
        )
    return min(within_budget, key=_get_effective_drop)


def _get_effective_drop(candidate: Candidate) -> float:
    return candidate.fidelity.effective_drop
