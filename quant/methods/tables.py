"""Sums of truth tables, distilled without gradients, with a search for their size."""

from dataclasses import dataclass, field
from math import exp, log

import numpy as np
from numpy.typing import NDArray

from binsum.quant.acceptance import create_leakage_estimate
from binsum.quant.candidate import AreaGoal, Candidate, Goal
from binsum.quant.context import QuantizationContext
from binsum.quant.data.operating_range import find_used_fields
from binsum.quant.design.encoding import encode_rows
from binsum.quant.distillation.teacher import Teacher
from binsum.quant.evaluation.fidelity import AcceptanceTests
from binsum.quant.graph.dual_graph import Floats
from binsum.quant.methods.distillation import TrainingRows
from binsum.quant.methods.outputs import add_output_stages, create_output, evaluate_design
from binsum.quant.methods.teachers import create_student_tests, select_teacher
from binsum.quant.search import (
    AREA_SLOPE,
    Objective,
    Trial,
    create_accuracy_objective,
    create_rejection_error,
    fit_lut_budget,
    log_candidate,
    propose_position,
    select_smallest,
)
from binsum.quant.tables.emission import emit_design
from binsum.quant.tables.model import TableModel
from binsum.quant.tables.pool import TEMPERATURE, TablePool, create_pool
from binsum.quant.tables.training import MIN_SWEEPS, fit_tables
from binsum.support.progress import show_progress

NAME = "tables"
# The first size that is tried for a drop limit, in LUTs per output on six-input LUTs.
INITIAL_LUTS_PER_OUTPUT = 50
# The fraction of a LUT budget that the tables and their sums get at first.
INITIAL_BUDGET_FRACTION = 0.9
MIN_LUTS, MAX_LUTS = 2, 20_000
MAX_EXTRA_CANDIDATES, REFINEMENT_CANDIDATES = 3, 2
# The effort's steps per candidate give the sweeps of the first one, and the rows of a sweep.
STEPS_PER_SWEEP, MAX_SWEEPS, STEPS_PER_BATCH_SCALE = 700, 36, 25_000
# Tables fit their rows closely, so they get this many times as many as a student.
POOL_RATIO = 2
MIN_LOGIT_DEVIATION = 1.0


def quantize(context: QuantizationContext, goal: Goal) -> Candidate:
    leakage = create_leakage_estimate(context)
    teacher = select_teacher(context, leakage, goal)
    tests = create_student_tests(context, teacher, leakage, goal)
    pool = _create_table_pool(context, teacher)
    if isinstance(goal, AreaGoal):
        search = _SizeSearch(context, teacher, tests, pool, INITIAL_BUDGET_FRACTION * goal.max_luts)
        return fit_lut_budget(goal, search.extend_search)
    luts = INITIAL_LUTS_PER_OUTPUT * len(pool.targets) * (6 / pool.costs.lut_size) ** 2
    search = _SizeSearch(context, teacher, tests, pool, luts)
    candidates = search.extend_search(create_accuracy_objective(context, goal))
    order = np.argsort(search.sizes, kind="stable").tolist()
    if selected := select_smallest(goal, [candidates[index] for index in order]):
        return selected
    raise create_rejection_error(context, goal, candidates, "use --method priced")


def _create_table_pool(context: QuantizationContext, teacher: Teacher) -> TablePool:
    fields, classifier = context.input_fields, context.task.classifier

    def encode_inputs(rows: Floats) -> NDArray[np.generic]:
        return encode_rows(fields, rows)[0]

    rows = TrainingRows(context, encode_inputs, teacher, is_balanced=False)
    batches = rows.create_dataset(POOL_RATIO * context.settings.budget.batch_count).batches
    codes, targets = map(np.concatenate, zip(*batches, strict=True))
    del batches
    return create_pool(
        codes,
        fields,
        _convert_to_logits(targets) if classifier else targets,
        context.cost_model.table_costs,
        classifier=classifier,
        used_inputs=np.flatnonzero(find_used_fields(context.constrained_network, fields)).tolist(),
        seed=context.settings.seed,
    )


def _convert_to_logits(probabilities: Floats) -> Floats:
    """Return logits for the pool. Flat ones are sharpened, since one table would outweigh them."""
    logits = np.log(probabilities.clip(1e-30))
    deviation = float(logits.std(axis=1).mean()) or 1
    return np.asarray(TEMPERATURE * max(MIN_LOGIT_DEVIATION / deviation, 1) * logits)


@dataclass(frozen=True)
class _SizeSearch:
    """Accumulates ``candidates``, and the LUTs that their ``models`` were given, as ``sizes``.

    A position stands for the size that a cost weight would give, so that objectives' slopes apply.
    """

    context: QuantizationContext
    teacher: Teacher
    tests: AcceptanceTests
    pool: TablePool
    initial_size: float
    candidates: list[Candidate] = field(default_factory=list)
    models: list[TableModel] = field(default_factory=list)
    sizes: list[float] = field(default_factory=list)

    def extend_search(self, objective: Objective) -> list[Candidate]:
        """Fit models near the root of ``objective``, and return all candidates so far."""
        total = self.context.settings.budget.candidate_count
        total = len(self.candidates) + REFINEMENT_CANDIDATES if self.candidates else total
        factor = -objective.direction * AREA_SLOPE
        for number in range(len(self.candidates) + 1, total + MAX_EXTRA_CANDIDATES + 1):
            trials = [
                Trial(log(size) / factor, objective.compute_excess(candidate))
                for size, candidate in zip(self.sizes, self.candidates, strict=True)
            ]
            if number > total and min(trial.excess for trial in trials) <= 0:
                break
            size = (
                exp(factor * propose_position(trials, objective.slope))
                if trials
                else self.initial_size
            )
            label = f"{number}/{total}" if number <= total else f"{number} (extra)"
            self._add_candidate(min(max(size, MIN_LUTS), MAX_LUTS), label)
            log_candidate(self.context, objective, f"Candidate {label}", self.candidates[-1])
        return self.candidates

    def _add_candidate(self, size: float, label: str) -> None:
        """All but the first model start from the latest, which has had the most training."""
        context, steps = self.context, self.context.settings.budget.candidate_steps
        sweep_count = min(steps // STEPS_PER_SWEEP, MAX_SWEEPS) // (1 + bool(self.models))
        sweep_count = max(sweep_count, MIN_SWEEPS)
        with show_progress(f"Fitting the tables of candidate {label}", sweep_count) as advance:
            model = fit_tables(
                self.pool,
                size,
                sweep_count=sweep_count,
                batch_scale=max(steps / STEPS_PER_BATCH_SCALE, 1),
                initial=self.models[-1] if self.models else None,
                seed=int(context.create_rng(len(self.models)).integers(1 << 32)),
                stop=lambda _fraction: advance(1),
            )
        design = add_output_stages(context, emit_design(model, create_output(context)))
        design, fidelity = evaluate_design(context, design, self.tests)
        is_source = self.teacher.network is context.network
        self.candidates.append(
            Candidate(
                design=design,
                method=NAME,
                fidelity=fidelity,
                tests=self.tests,
                teacher="source" if is_source else "auxiliary",
            )
        )
        self.models.append(model)
        self.sizes.append(size)
