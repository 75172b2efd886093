"""Cost-aware training of one candidate: distillation with an area penalty, then binarization."""

from copy import deepcopy
from dataclasses import dataclass, replace

from binsum.quant.acceptance import (
    create_leakage_estimate,
)
from binsum.quant.candidate import Candidate, Goal
from binsum.quant.context import QuantizationContext
from binsum.quant.contrasting import size
from binsum.quant.cost_model import AddendCosts
from binsum.quant.distillation.balancing import Balancer, RowGroups
from binsum.quant.distillation.dataset import DistillationDataset
from binsum.quant.distillation.teacher import Teacher
from binsum.quant.evaluation.fidelity import AcceptanceTests
from binsum.quant.evaluation.leakage import LeakageEstimate
from binsum.quant.graph.quantizers import replace_quantizers_with_clips
from binsum.quant.methods.distillation import TrainingRows
from binsum.quant.methods.students import (
    create_candidate,
    create_student,
)
from binsum.quant.methods.teachers import create_student_tests, select_teacher
from binsum.quant.qat.binarization import binarize_student
from binsum.quant.qat.pruning import anneal_student, prune_student
from binsum.quant.qat.skip_connections import add_skip_connections
from binsum.quant.qat.student import Student
from binsum.quant.qat.trainer import Trainer
from binsum.support.progress import ProgressCallback, show_progress

NAME = "priced"
# Contrasting prunes a larger network to this many weights much faster than training does.
MAX_INITIAL_WEIGHTS = 60_000
# The factor by which the area penalty ramps up, for a new student and for an already pruned one.
COLD_START_RAMP, WARM_START_RAMP = 20, 2


@dataclass(frozen=True)
class TrainingSetup:
    """What all candidates share and is slow to compute."""

    initial_student: Student
    teacher: Teacher
    leakage: LeakageEstimate | None


def prepare_training(context: QuantizationContext, goal: Goal | None = None) -> TrainingSetup:
    initial_student, leakage = create_initial_student(context), create_leakage_estimate(context)
    return TrainingSetup(initial_student, select_teacher(context, leakage, goal), leakage)


def create_initial_student(context: QuantizationContext) -> Student:
    network, settings = replace_quantizers_with_clips(context.constrained_network), context.settings
    if network.positions == 1 and size(network, "weights") > MAX_INITIAL_WEIGHTS:
        with show_progress(f"Pruning (contrasting) to {MAX_INITIAL_WEIGHTS:,} weights"):
            network = context.create_pruner().shrink(MAX_INITIAL_WEIGHTS, start=network)
    if settings.max_fan_in is None:
        network = add_skip_connections(network)
    bits = context.task.initial_bits
    return create_student(context, network, bits, thresholds=settings.thresholds)


@dataclass(frozen=True)
class CandidateFactory:
    context: QuantizationContext
    setup: TrainingSetup
    dataset: DistillationDataset
    groups: RowGroups
    tests: AcceptanceTests

    def create_balancer(self) -> Balancer:
        return Balancer(self.dataset, self.groups)

    def train_candidate(
        self,
        costs: AddendCosts,
        steps: int,
        advance: ProgressCallback,
        *,
        warm_start: Student | None = None,
        rng_stream: int = 0,
        learning_rate_scale: float = 1.0,
        balancer: Balancer | None = None,
    ) -> Candidate:
        """Prune and binarize for ``steps`` steps. ``warm_start`` was pruned at lower ``costs``.

        A ``learning_rate_scale`` below 1 keeps the student closer to the source model, and larger.
        """
        context, student = self.context, deepcopy(warm_start or self.setup.initial_student)
        rng, tenth = context.create_rng(rng_stream), steps // 10
        trainer = Trainer(
            student,
            balancer or self.create_balancer(),
            rng,
            advance,
            learning_rate_scale,
        )
        ramp = WARM_START_RAMP if warm_start else COLD_START_RAMP
        prune_student(trainer, costs, steps=3 * tenth, ramp=ramp)
        prune_student(trainer, costs, steps=tenth)
        anneal_student(trainer, costs, steps=3 * tenth)
        pruned_student = deepcopy(student)
        binarize_student(trainer, costs, steps=3 * tenth)
        candidate = create_candidate(context, student, self.tests, NAME)
        is_source = self.setup.teacher.network is context.network
        return replace(
            candidate, pruned_student=pruned_student, teacher="source" if is_source else "auxiliary"
        )


def create_factory(
    context: QuantizationContext, setup: TrainingSetup, goal: Goal | None = None
) -> CandidateFactory:
    tests = create_student_tests(context, setup.teacher, setup.leakage, goal)
    rows = TrainingRows(context, setup.initial_student.input_windows.encode_signals, setup.teacher)
    dataset = rows.create_dataset(context.settings.budget.batch_count)
    return CandidateFactory(context, setup, dataset, rows.create_groups(), tests)
