"""Cost-aware quantization: the search for the cost weight, which multiplies the area penalty."""

from dataclasses import dataclass, field, replace
from functools import partial
from math import exp, log

import numpy as np

from binsum.quant.candidate import AccuracyGoal, AreaGoal, Candidate, Goal
from binsum.quant.context import QuantizationContext
from binsum.quant.cost_model import AddendCosts
from binsum.quant.design import Design
from binsum.quant.distillation.balancing import Balancer
from binsum.quant.methods.baselines import compare_with_baselines
from binsum.quant.methods.cost_aware_training import (
    CandidateFactory,
    create_factory,
    prepare_training,
)
from binsum.quant.methods.post_training import PostTrainingSetup, create_full_precision_student
from binsum.quant.methods.rounding import create_rounded_candidate
from binsum.quant.methods.students import sort_by_cost
from binsum.quant.search import (
    Objective,
    Trial,
    create_accuracy_objective,
    create_rejection_error,
    fit_lut_budget,
    log_candidate,
    propose_position,
    select_smallest,
)
from binsum.support.progress import log_info, show_progress

INITIAL_COST_WEIGHT = 1e-5
MAX_COARSE_TRIALS, MAX_EXTRA_CANDIDATES, REFINEMENT_CANDIDATES = 7, 3, 2
RETRY_LEARNING_RATE_SCALE, MAX_STRICTNESS = 0.25, 3
# How far the search backs off after a candidate that is accurate enough but fails another test.
RETRY_STEP = log(1.3)
FALLBACK_NOTE = (
    "No trained candidate passes, so the design is the rounded model, which is far larger. More "
    "rows, a higher --effort or an --input-range without outliers may help."
)


def quantize(context: QuantizationContext, goal: Goal) -> Candidate:
    factory = create_factory(context, prepare_training(context, goal), goal)
    search = create_search(factory)
    if isinstance(goal, AreaGoal):
        return fit_lut_budget(goal, partial(search.extend_search, goal=goal))
    if selected := search.find_smallest(goal):
        with show_progress("Comparing with the rounded networks"):
            return compare_with_baselines(context, goal, selected)
    log_info(FALLBACK_NOTE)
    student, tests = create_full_precision_student(context), factory.tests.remove_corrections()
    rounded = create_rounded_candidate(PostTrainingSetup(context, student, tests), goal)
    if goal.compute_excess(rounded) > 0:
        raise create_rejection_error(context, goal, [*search.candidates, rounded])
    return replace(rounded, notes=(FALLBACK_NOTE,))


def create_search(factory: CandidateFactory) -> CostWeightSearch:
    """Return a search with the addend costs of the engine that the design is likely to use."""
    cost_model = factory.context.cost_model
    search = CostWeightSearch(factory, cost_model.default_costs)
    costs = cost_model.select_costs(search.create_preview)
    return search if costs == search.costs else CostWeightSearch(factory, costs)


@dataclass(frozen=True)
class CostWeightSearch:
    """Accumulates fully trained ``candidates`` and their cost weights, as ``log_weights``."""

    factory: CandidateFactory
    costs: AddendCosts
    candidates: list[Candidate] = field(default_factory=list)
    log_weights: list[float] = field(default_factory=list)
    _balancers: list[Balancer] = field(default_factory=list)
    _coarse_results: dict[Goal, tuple[float, Candidate]] = field(default_factory=dict)

    @property
    def context(self) -> QuantizationContext:
        return self.factory.context

    @property
    def sorted_candidates(self) -> list[Candidate]:
        return sort_by_cost(self.candidates, self.costs)

    def create_preview(self, max_drop: float) -> Design:
        """Return a briefly trained design with a drop of about ``max_drop`` points."""
        goal = AccuracyGoal(max_drop)
        objective = create_accuracy_objective(self.context, goal)
        return self._get_coarse_result(objective, goal)[1].design

    def find_smallest(self, goal: AccuracyGoal) -> Candidate | None:
        objective = create_accuracy_objective(self.context, goal)
        self.extend_search(objective, goal)
        selected = select_smallest(goal, self.sorted_candidates)
        # A student that stays close to the source model cannot outperform it.
        if selected or goal.max_drop <= 0:
            return selected
        self._retry_with_lower_learning_rate(objective)
        return select_smallest(goal, self.sorted_candidates)

    def extend_search(self, objective: Objective, goal: Goal) -> list[Candidate]:
        """Train candidates near the root of ``objective``, and return all candidates so far."""
        trials = [
            Trial(objective.direction * log_weight, objective.compute_excess(candidate))
            for log_weight, candidate in zip(self.log_weights, self.candidates, strict=True)
        ]
        if trials:
            total = len(trials) + REFINEMENT_CANDIDATES
            position = propose_position(trials, objective.slope)
        else:
            total = self.context.settings.budget.candidate_count
            position = self._get_coarse_result(objective, goal)[0]
        for number in range(len(trials) + 1, total + MAX_EXTRA_CANDIDATES + 1):
            excesses = [trial.excess for trial in trials]
            # Extra candidates are for a search that still misses the goal but is improving.
            # Any LUT budget is met in the end, so that search need not improve at each step.
            is_improving = objective.direction < 0 or excesses[-1:] == [min(excesses, default=0)]
            if number > total and not (is_improving and min(excesses) > 0):
                break
            label = f"{number}/{total}" if number <= total else f"{number} (extra)"
            trials.append(self._add_candidate(objective, position, label))
            position = self._propose_position(objective, trials)
        return self.candidates

    def _propose_position(self, objective: Objective, trials: list[Trial]) -> float:
        """A candidate that fails only another test bounds nothing, since the next is stricter."""
        if objective.direction < 0 or self._count_failures(objective) > MAX_STRICTNESS:
            return propose_position(trials, objective.slope)
        kept = [
            trial
            for trial, candidate in zip(trials, self.candidates, strict=True)
            if trial.excess <= 0 or candidate.drop.compute_excess(objective.max_drop) > 0
        ]
        if kept[-1:] == trials[-1:]:
            return propose_position(kept, objective.slope)
        passed = [trial.position for trial in kept if trial.excess <= 0]
        position = trials[-1].position - RETRY_STEP
        return max(position, (trials[-1].position + max(passed)) / 2) if passed else position

    def _count_failures(self, objective: Objective) -> int:
        return sum(
            bool(each.fidelity.list_failures(objective.max_drop)) for each in self.candidates
        )

    def _create_balancer(self, strictness: int) -> Balancer:
        previous = self._balancers.pop() if self._balancers else self.factory.create_balancer()
        self._balancers.append(previous.create_successor(min(strictness, MAX_STRICTNESS)))
        return self._balancers[-1]

    def _retry_with_lower_learning_rate(self, objective: Objective) -> None:
        """If no cost weight is low enough, training itself loses too much accuracy."""
        position, trials = float(np.median(self.log_weights)), []
        for _ in range(MAX_EXTRA_CANDIDATES):
            label = f"{len(self.candidates) + 1} (lower learning rate)"
            trials.append(
                self._add_candidate(objective, position, label, RETRY_LEARNING_RATE_SCALE)
            )
            passed = [trial.excess <= 0 for trial in trials]
            if any(passed) and (not all(passed) or trials[-1].excess > -objective.slope / 3):
                break
            position = propose_position(trials, objective.slope / 2)

    def _add_candidate(
        self, objective: Objective, position: float, label: str, learning_rate_scale: float = 1.0
    ) -> Trial:
        log_weight = objective.direction * position
        steps = self.context.settings.budget.candidate_steps
        with show_progress(f"Training candidate {label}", steps) as advance:
            candidate = self.factory.train_candidate(
                self.costs.scale_by(exp(log_weight)),
                steps,
                advance,
                rng_stream=len(self.candidates),
                learning_rate_scale=learning_rate_scale,
                balancer=self._create_balancer(self._count_failures(objective)),
            )
        self.candidates.append(candidate)
        self.log_weights.append(log_weight)
        log_candidate(self.context, objective, f"Candidate {label}", candidate)
        return Trial(position, objective.compute_excess(candidate))

    def _get_coarse_result(self, objective: Objective, goal: Goal) -> tuple[float, Candidate]:
        """The preview usually has the search's own goal, and its result is then reused."""
        if goal not in self._coarse_results:
            self._coarse_results[goal] = self._run_coarse_search(objective)
        return self._coarse_results[goal]

    def _run_coarse_search(self, objective: Objective) -> tuple[float, Candidate]:
        """Return a first estimate of the root from short training runs, and the last run."""
        steps, direction = self.context.settings.budget.coarse_steps, objective.direction
        position, trials = direction * log(INITIAL_COST_WEIGHT), list[Trial]()
        with show_progress("Coarse search of the accuracy/area trade-off") as advance:
            while True:
                costs = self.costs.scale_by(exp(direction * position))
                candidate = self.factory.train_candidate(
                    costs, steps, advance, balancer=self._create_balancer(0)
                )
                trials.append(Trial(position, objective.compute_excess(candidate)))
                # The accuracy of short runs is limited by their length, not by the cost weight.
                if len(trials) == 2 and direction > 0 and min(trial.excess for trial in trials) > 0:
                    return position, candidate
                position = propose_position(trials, objective.slope)
                has_converged = abs(position - trials[-1].position) < log(1.6)
                if has_converged or len(trials) == MAX_COARSE_TRIALS:
                    return position, candidate
