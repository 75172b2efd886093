"""What designs keep of their source models, measured on new rows, and the tests that enforce it."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from binsum.quant.acceptance import create_acceptance_tests
from binsum.quant.accuracy import compute_count_errors, compute_logit_slope
from binsum.quant.calibration import fit_class_offsets
from binsum.quant.candidate import AccuracyGoal
from binsum.quant.design.analysis import count_used_input_bits
from binsum.quant.design.passes import add_score_offsets
from binsum.quant.distillation.balancing import STEPS_PER_UPDATE, Balancer, RowGroups
from binsum.quant.distillation.dataset import DistillationDataset
from binsum.quant.evaluation.evaluator import predict_outputs
from binsum.quant.evaluation.perturbation import perturb_evaluator
from binsum.quant.graph.activations import Relu
from binsum.quant.graph.layers import Layer, LayeredNetwork, replace_weights
from binsum.quant.graph.losses import CrossEntropy
from binsum.quant.graph.vertices import Adder
from binsum.quant.methods.baselines import compare_with_baselines
from binsum.quant.methods.cost_aware_training import (
    create_factory,
    create_initial_student,
    prepare_training,
)
from binsum.quant.methods.students import predict_student_outputs
from binsum.quant.problem import Rows
from tests.problems import (
    COSTS,
    blobs,
    classification,
    create_problem,
    create_test_context,
    quantize_to_drop,
)

METHOD_NAMES = [
    pytest.param("priced", marks=pytest.mark.heavy),
    pytest.param("tables", marks=pytest.mark.heavy),
    pytest.param("classical", marks=pytest.mark.heavy),
    "round",
]


def create_network(*layers):
    *hidden, last = (Adder(np.float32(weights), np.float32(bias)) for weights, bias in layers)
    steps = [Layer((index,), adder, Relu()) for index, adder in enumerate(hidden)]
    return LayeredNetwork(len(layers[0][0]), [*steps, Layer((len(hidden),), last, None)])


def draw_tank_rows(level=(40, 90), leak=0, seed=0):
    rng = np.random.default_rng(seed)
    return np.float32(np.c_[rng.uniform(*level, 2000), rng.normal(size=2000), np.full(2000, leak)])


@cache
def create_tank_context():
    """A level above 75 or a leak is class 1. A level below 35, which no row has, is class 2."""
    hidden = [[0.5, 0, -0.5], [0, 0, 0], [0, 9, 0]], [-35, 0, 20]
    network = create_network(hidden, ([[0, 2, 0], [0, 2, 0], [0, 0, 2]], [5, 0, 0]))
    inputs = draw_tank_rows()
    rows = Rows(inputs, network(inputs).argmax(axis=1))
    return create_test_context(create_problem(network, rows, classifier=True))


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_a_constant_input_and_an_absent_class_are_followed_or_flagged(method):
    context = create_tank_context()
    design = quantize_to_drop(context, 1, method).design
    for inputs in (draw_tank_rows(leak=1, seed=1), draw_tank_rows(level=(28, 33), seed=1)):
        assert not design.is_out_of_range(design.encode(inputs)).any()
        classes = predict_outputs(design, inputs).argmax(axis=1)
        assert np.mean(classes == context.network(inputs).argmax(axis=1)) > 0.95
    assert design.is_out_of_range(design.encode(draw_tank_rows(level=(0, 10)))).all()
    assert count_used_input_bits(design)[1] == 0
    assert not design.inputs[1].needs_range_check


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_a_cautious_model_keeps_its_threshold_and_its_unused_input(method):
    rng, network = np.random.default_rng(0), create_network(([[0, 2], [0, 1], [0, 0]], [0, -2.5]))
    inputs = np.float32(rng.normal(size=(24_000, 3)))
    labels = (rng.logistic(size=len(inputs)) < inputs @ [2, 1, 3]).astype(int)
    problem = create_problem(network, Rows(inputs[:4000], labels[:4000]), classifier=True)
    design = quantize_to_drop(create_test_context(problem), 1, method).design
    new_inputs = inputs[4000:]
    outputs, logits = predict_outputs(design, new_inputs), network(new_inputs)
    assert outputs.argmax(axis=1).mean() == pytest.approx(logits.argmax(axis=1).mean(), abs=0.012)
    assert count_used_input_bits(design)[2] == 0
    assert 0.9 < compute_logit_slope(logits, outputs) < 1.1


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_a_regression_does_not_saturate_within_its_range(method):
    rng = np.random.default_rng(0)
    network = create_network(([[2, -2], [1, -1]], [0, 0]), ([[1], [-1]], [0]))
    problem = create_problem(
        network, Rows(np.float32(rng.uniform(-1, 1, (2000, 2)))), classifier=False
    )
    design = quantize_to_drop(create_test_context(problem), 1, method).design
    inputs = np.c_[rng.uniform(1.2, 1.45, 500), rng.uniform(-1, 1, 500)]
    assert not design.is_out_of_range(design.encode(inputs)).any()
    assert (predict_outputs(design, inputs) - network(inputs)).std() < 0.3
    assert predict_outputs(design, inputs).mean() == pytest.approx(network(inputs).mean(), rel=0.1)


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_perturbed_copies_of_new_rows_keep_the_limit(method):
    context = create_test_context(classification())
    design, rng = quantize_to_drop(context, 1, method).design, np.random.default_rng(0)
    evaluator, space = context.create_evaluator(blobs(20_000, seed=1)), context.input_space
    assert len(space.perturbations) == 5
    for perturbation in space.perturbations:
        copy = perturb_evaluator(evaluator, context.network, space.domain, perturbation, rng)
        assert copy.measure_drop(predict_outputs(design, copy.rows.inputs)).points < 2


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_small_logits_do_not_hide_a_drop(method):
    problem = classification()
    *hidden, last = problem.network.layers
    scaled = replace_weights(last, last.adder.weights / 100, last.adder.bias / 100)
    context = create_test_context(
        replace(problem, network=problem.network.replace_layers([*hidden, scaled]))
    )
    design, rows = quantize_to_drop(context, 1, method).design, blobs(20_000, seed=1)
    assert (
        context.create_evaluator(rows).measure_drop(predict_outputs(design, rows.inputs)).points
        < 1.3
    )


def test_an_input_limit_can_remove_a_redundant_input_on_which_the_model_depends():
    values = np.random.default_rng(0).normal(size=(2000, 1))
    network = create_network(([[0, 4], [0, 4]], [0, 0]))
    context = create_test_context(
        create_problem(network, Rows(np.float32(np.tile(values, 2))), classifier=True), max_inputs=1
    )
    assert (
        np.count_nonzero(count_used_input_bits(quantize_to_drop(context, 3, "round").design)) == 1
    )


def test_a_sentinel_does_not_cost_the_other_rows_their_resolution():
    problem = classification()
    inputs = problem.rows.inputs.astype(np.float32)
    inputs[::100, 0] = -99_999
    context = create_test_context(replace(problem, rows=replace(problem.rows, inputs=inputs)))
    student, rows = create_initial_student(context), blobs(2000, seed=1)
    outputs = predict_student_outputs(context, student, rows.inputs)
    assert context.create_evaluator(rows).measure_drop(outputs).points < 3


def test_each_acceptance_test_fails_a_design_that_lacks_its_property():
    context = create_tank_context()
    tests = create_acceptance_tests(context, None)
    design = quantize_to_drop(context, 0.2, "round").design
    assert tests.run(design).list_failures(0.2) == []
    shifted = add_score_offsets(design, [0, round(8 / design.output.scales[0]), 0])
    assert "operating point" in tests.run(shifted).list_failures()
    output = design.output.model_copy(
        update={"scales": tuple(0.8 * scale for scale in design.output.scales)}
    )
    assert tests.run(design.model_copy(update={"output": output})).list_failures(1) == [
        "score slope"
    ]
    # These tests expect other outputs only on the swept rows, or on one perturbed copy.
    rows = replace(tests.range_rows, source_outputs=tests.range_rows.source_outputs[:, ::-1])
    assert replace(tests, range_rows=rows).run(design).list_failures(1) == ["operating range"]
    copy = tests.perturbed["gain -15%"]
    perturbed = {"gain -15%": replace(copy, source_outputs=copy.soft_labels)}
    assert replace(tests, perturbed=perturbed).run(design).list_failures(1) == [
        "robustness to gain -15%"
    ]


def test_a_smaller_baseline_that_passes_replaces_the_design():
    context, goal = create_test_context(classification()), AccuracyGoal(5)
    factory = create_factory(context, prepare_training(context), goal)
    large = factory.train_candidate(COSTS.scale_by(1e-9), 1000, lambda _steps: None)
    best = compare_with_baselines(context, goal, large)
    estimate_luts = context.cost_model.estimate_luts
    assert estimate_luts(best.design) < estimate_luts(large.design)
    assert goal.compute_excess(best) <= 0


@given(st.integers(0, 1000), st.integers(2, 12), st.booleans())
def test_class_offsets_restore_the_class_counts(seed, class_count, is_integer):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(2000, class_count))
    scores = 100 * (logits + rng.normal(0, 0.3, logits.shape) + rng.normal(size=class_count))
    scores = scores.astype(int) if is_integer else scores
    offsets = fit_class_offsets(scores, logits.argmax(axis=1))
    expected, counts = (
        np.bincount(each.argmax(axis=1), minlength=class_count)
        for each in (logits, scores + offsets)
    )
    assert (abs(counts - expected) <= 1.25 * compute_count_errors(expected)).all()
    assert not is_integer or (offsets % 1 == 0).all()
    assert not fit_class_offsets(logits, logits.argmax(axis=1)).any()


def test_only_a_group_above_its_limit_gets_extra_rows_until_it_recovers():
    excesses, rng = np.array([-1.0, 1.0]), np.random.default_rng(0)
    base = DistillationDataset([(np.full((8, 1), -1), np.zeros((8, 2)))] * 100, CrossEntropy())
    groups = RowGroups(
        np.full(2, 0.05),
        lambda *_: excesses,
        lambda indices, _: (indices[:, None], np.zeros((8, 2))),
    )
    balancer, sizes = Balancer(base, groups), []
    for _ in range(3):
        balancer.record_steps(STEPS_PER_UPDATE, None, rng)
        sizes.append(len(balancer.dataset.batches))
    assert 100 < sizes[0] < sizes[1] < sizes[2]
    assert np.unique([inputs for inputs, _ in balancer.dataset.batches]).tolist() == [-1, 1]
    excesses[1] = -1
    for _ in range(10):
        balancer.record_steps(STEPS_PER_UPDATE, None, rng)
    assert len(balancer.dataset.batches) == 100
