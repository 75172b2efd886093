"""Small trained networks with their rows, cached for all tests."""

from functools import cache

import numpy as np

from binsum.quant.candidate import AccuracyGoal
from binsum.quant.context import create_context
from binsum.quant.cost_model import AddendCosts
from binsum.quant.data.formats import choose_input_fields
from binsum.quant.data.operating_range import assign_ranges
from binsum.quant.design import Output, Sum
from binsum.quant.methods.registry import METHODS
from binsum.quant.problem import Problem, Rows
from binsum.quant.qat.emission import emit_design
from binsum.quant.settings import Settings, TrainingBudget
from binsum.quant.tables.model import TableCosts
from binsum.quant.tasks import Classification, Regression
from binsum.quant.training import fit

BRIEF = TrainingBudget(
    coarse_steps=300, candidate_steps=1000, teacher_steps=300, candidate_count=2, batch_count=40
)
COSTS = AddendCosts(per_bit=1, per_addend=0.2)


def blobs(count, seed=0, shares=(1, 1, 1)):
    """Bytes around one center per class. Only the first four of six columns are informative."""
    centers = np.random.default_rng(7).integers(70, 190, (len(shares), 6))
    centers[:, 4:] = 128
    rng = np.random.default_rng(seed)
    classes = rng.choice(len(shares), count, p=np.array(shares) / sum(shares))
    inputs = (centers[classes] + rng.normal(0, 22, (count, 6))).round().clip(0, 255)
    return Rows(inputs.astype(np.uint8), classes)


def waves(count, seed=0):
    """Two smooth functions of three real numbers."""
    inputs = np.random.default_rng(seed).normal(0, 1, (count, 3)).astype(np.float32)
    first, second, third = inputs.T
    return Rows(inputs, np.stack([1000 + 50 * np.tanh(first - second), third * first / 100], 1))


def create_problem(network, rows, *, classifier):
    names = tuple(f"x{index}" for index in range(network.inputs))
    outputs = tuple(f"y{index}" for index in range(network(rows.inputs[:1]).shape[1]))
    return Problem(network, rows, classifier, names, outputs, (network.inputs,))


@cache
def classification(shares=(1, 1, 1), count=3000, **options):
    rows = blobs(count, shares=shares)
    network = fit(rows, classifier=True, **{"hidden": (10,), "steps": 400} | options)
    return create_problem(network, rows, classifier=True)


@cache
def regression(**options):
    rows = waves(3000)
    network = fit(rows, classifier=False, **{"hidden": (16,), "steps": 1500} | options)
    return create_problem(network, rows, classifier=False)


class AddendCountModel:
    """A cost model without hardware, in which each weight of a design is one LUT."""

    default_costs = COSTS
    table_costs = TableCosts(6, 1, 0.55, lambda bits: -(-(bits - 1) // 5))

    def select_costs(self, create_preview):
        return COSTS

    def estimate_luts(self, design):
        sums = [node for node in design.nodes if isinstance(node, Sum)]
        return sum(len(neuron.compute_weights()) for node in sums for neuron in node.neurons)


def create_test_context(problem, task=None, **settings):
    defaults = {"output_kind": "scores" if problem.classifier else "values", "budget": BRIEF}
    return create_context(
        problem,
        assign_ranges(choose_input_fields(problem, None), problem, {}, is_exact=False),
        None,
        task=task or (Classification() if problem.classifier else Regression()),
        settings=Settings(**defaults | settings),
        cost_model=AddendCountModel(),
    )


def quantize_to_drop(context, max_drop, method="priced"):
    return METHODS[method].quantize(context, AccuracyGoal(max_drop))


def emit_uncalibrated_design(context, candidate):
    """Return the design of the candidate's student, which differs from its own only in offsets."""
    scales, offsets = (tuple(each.tolist()) for each in context.output_scaling)
    output = Output(
        kind="values", names=context.problem.output_names, scales=scales, offsets=offsets
    )
    design = emit_design(candidate.student, output).design
    codes = design.encode(context.calibration_inputs)
    assert not np.ptp(design.scores(codes) - candidate.design.scores(codes), axis=0).any()
    return design
