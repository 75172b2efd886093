"""Recursive binarization without retraining, with a search for its error tolerance."""

from dataclasses import dataclass, field
from math import exp, log

from binsum.quant.candidate import AreaGoal, Candidate, Goal
from binsum.quant.context import QuantizationContext
from binsum.quant.distillation.dataset import DistillationDataset
from binsum.quant.distillation.teacher import Teacher
from binsum.quant.methods.distillation import TrainingRows
from binsum.quant.methods.post_training import PostTrainingSetup, prepare_post_training
from binsum.quant.methods.students import sort_by_cost
from binsum.quant.qat.recursive_binarization import binarize_recursively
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

NAME = "classical"
INITIAL_TOLERANCE, TOLERANCE_SLOPE = 1e-3, 0.3
TRIAL_COUNT, BATCH_COUNT = 7, 64


def quantize(context: QuantizationContext, goal: Goal) -> Candidate:
    setup = prepare_post_training(context, goal)
    rows = TrainingRows(
        context, setup.student.input_windows.encode_signals, Teacher(context.network)
    )
    dataset = rows.create_dataset(BATCH_COUNT)
    if isinstance(goal, AreaGoal):
        return fit_lut_budget(goal, _ToleranceSearch(setup, dataset, log_trials=True).extend_search)
    # A LUT estimate is slower than a trial, and this goal needs none: only the result gets one.
    objective = create_accuracy_objective(context, goal)
    candidates = _ToleranceSearch(setup, dataset, log_trials=False).extend_search(objective)
    candidates = sort_by_cost(candidates, context.cost_model.select_costs(None))
    if not (selected := select_smallest(goal, candidates)):
        raise create_rejection_error(context, goal, candidates)
    log_candidate(context, objective, f"Best of {len(candidates)} candidates", selected)
    return selected


@dataclass(frozen=True)
class _ToleranceSearch:
    setup: PostTrainingSetup
    dataset: DistillationDataset
    log_trials: bool
    candidates: list[Candidate] = field(default_factory=list)

    def extend_search(self, objective: Objective) -> list[Candidate]:
        if not self._run_trials(objective, refit=False):
            log_info("The recursion stalls on correlated inputs. Retrying with refitted scales.")
            self._run_trials(objective, refit=True)
        return self.candidates

    def _run_trials(self, objective: Objective, *, refit: bool) -> bool:
        """Add ``TRIAL_COUNT`` candidates, and return whether any of them meets the objective."""
        setup, context, total = self.setup, self.setup.context, len(self.candidates) + TRIAL_COUNT
        position, trials = objective.direction * log(INITIAL_TOLERANCE), []
        with show_progress("Binarizing (fitting sums of binary adders)", TRIAL_COUNT) as advance:
            for _ in range(TRIAL_COUNT):
                tolerance = exp(objective.direction * position)
                student = binarize_recursively(
                    setup.student, self.dataset, tolerance, context.create_rng(), refit=refit
                )
                self.candidates.append(candidate := setup.evaluate_student(student, NAME))
                if self.log_trials:
                    title = f"Candidate {len(self.candidates)}/{total}"
                    log_candidate(context, objective, title, candidate)
                trials.append(Trial(position, objective.compute_excess(candidate)))
                position = propose_position(trials, TOLERANCE_SLOPE)
                advance(1)
        return any(trial.excess <= 0 for trial in trials)
