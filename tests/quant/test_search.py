"""Quantization of a float network by every method, for every kind of neuron."""

import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from binsum.quant.accuracy import compute_class_weights
from binsum.quant.candidate import AreaGoal
from binsum.quant.design import Product, Sum, Table, Thresholds
from binsum.quant.evaluation.evaluator import predict_outputs
from binsum.quant.graph.activations import Relu
from binsum.quant.graph.layers import Layer, LayeredNetwork, replace_weights
from binsum.quant.graph.vertices import Adder
from binsum.quant.methods.cost_aware_training import (
    CandidateFactory,
    create_factory,
    create_initial_student,
    prepare_training,
)
from binsum.quant.methods.registry import METHODS
from binsum.quant.methods.students import predict_student_outputs
from binsum.quant.problem import Rows
from binsum.quant.qat.skip_connections import add_skip_connections
from binsum.quant.search import Trial, propose_position
from binsum.quant.tasks import Classification
from binsum.quant.training import fit
from binsum.support.errors import BinsumError
from tests.problems import (
    BRIEF,
    COSTS,
    blobs,
    classification,
    create_problem,
    create_test_context,
    emit_uncalibrated_design,
    quantize_to_drop,
    regression,
    waves,
)


def read_logged_candidates(capsys):
    """Return the LUT estimate and the drop from each progress line."""
    pairs = re.findall(r"about ([\d,]+) LUTs .* drop (-?[\d.]+) points", capsys.readouterr().err)
    return [(int(luts.replace(",", "")), float(drop)) for luts, drop in pairs]


def quantize_and_check(problem, method="priced", max_drop=1.0, **settings):
    """Return a candidate, after checking its drop on new rows and that it matches its student."""
    context = create_test_context(problem, **settings)
    candidate = quantize_to_drop(context, max_drop, method)
    rows = blobs(6000, seed=1) if problem.classifier else waves(6000, seed=1)
    outputs = predict_outputs(candidate.design, rows.inputs)
    assert (
        context.create_evaluator(rows).measure_drop(outputs).points < max_drop + 0.8 * max_drop**0.5
    )
    emitted = emit_uncalibrated_design(context, candidate)
    outputs = predict_outputs(emitted, rows.inputs)
    differences = abs(outputs - predict_student_outputs(context, candidate.student, rows.inputs))
    # Only the design rounds the offsets of a product's factors.
    tolerance = outputs.std(axis=0) / 5 if Product in get_node_types(candidate) else 0
    assert (np.quantile(differences, 0.99, axis=0) - tolerance <= emitted.output.scales).all()
    return candidate


def get_node_types(candidate):
    return {type(node) for node in candidate.design.nodes}


def test_cost_aware_training_needs_the_fewest_bits():
    priced, classical, rounded = (
        quantize_and_check(classification(), method).student
        for method in ("priced", "classical", "round")
    )
    assert priced.compute_cost(COSTS) < classical.compute_cost(COSTS) / 2
    assert priced.compute_cost(COSTS) < rounded.compute_cost(COSTS)


def test_cost_aware_scales_are_powers_of_two():
    context = create_test_context(classification())
    factory = create_factory(context, prepare_training(context))
    design = factory.train_candidate(COSTS.scale_by(1e-4), 1000, lambda _steps: None).design
    sums = [node for node in design.nodes if isinstance(node, Sum)]
    scales = {abs(adder.scale) for node in sums for each in node.neurons for adder in each.adders}
    assert {scale.bit_count() for scale in scales} == {1}


def test_the_same_seed_gives_the_same_design_and_another_seed_does_not():
    first, repeated, other = (
        quantize_and_check(classification(), seed=seed).design for seed in (0, 0, 1)
    )
    assert first.to_json() == repeated.to_json() != other.to_json()


def test_neurons_become_thresholds():
    candidate = quantize_and_check(regression(), max_drop=6, thresholds=True)
    assert Thresholds in get_node_types(candidate)
    assert all((bits <= 1).all() for bits in candidate.student.count_bits_read()[1:])


@pytest.mark.parametrize("method", ["priced", "classical", "round"])
def test_step_neurons_stay_thresholds(method):
    assert Thresholds in get_node_types(
        quantize_and_check(classification(activation="threshold"), method)
    )


@pytest.mark.parametrize("method", ["priced", "classical", "round"])
def test_smooth_neurons_become_tables(method):
    assert Table in get_node_types(quantize_and_check(regression(activation="tanh"), method))


@pytest.mark.parametrize("method", ["priced", "classical", "round"])
def test_quadratic_adders_keep_their_products(method):
    assert Product in get_node_types(
        quantize_and_check(regression(quadratic=True, hidden=()), method)
    )


def test_limits_on_inputs_and_fan_in():
    read = quantize_and_check(classification(), max_drop=4, max_inputs=3).student.count_bits_read()[
        0
    ]
    assert 0 < np.count_nonzero(read) <= 3
    for addends in quantize_and_check(classification(), max_drop=4, max_fan_in=2).student.layers:
        pairs = np.unique(np.stack([addends.targets, addends.sources]), axis=1)
        assert np.bincount(pairs[0]).max() <= 2


def test_without_labels_the_source_outputs_are_the_targets():
    problem = classification()
    quantize_and_check(replace(problem, rows=Rows(problem.rows.inputs[:400])))


def test_a_class_of_one_percent_keeps_its_recall():
    problem, rows = classification((99, 1), 12_000), blobs(60_000, seed=1, shares=(99, 1))
    design = quantize_to_drop(create_test_context(problem), 1).design
    before, after = (
        np.average(
            outputs.argmax(axis=1) == rows.targets, weights=compute_class_weights(rows.targets)
        )
        for outputs in (problem.network(rows.inputs), predict_outputs(design, rows.inputs))
    )
    assert before > 0.7
    assert after > before - 0.02


@pytest.mark.parametrize(
    ("names", "shares", "positive"), [(("0", "1"), (1, 4), 1), (("fault", "normal"), (1, 4), 0)]
)
def test_a_binary_class_output_meets_the_false_positive_rate(names, shares, positive):
    problem = replace(classification(shares), output_names=names)
    context = create_test_context(
        problem, Classification(0.1, problem.positive_class), output_kind="class"
    )
    design, rows = quantize_to_drop(context, 1).design, blobs(20_000, 1, shares)
    alarms, evaluator = (
        design.evaluate(design.encode(rows.inputs)) == positive,
        context.create_evaluator(rows),
    )
    assert alarms[rows.targets != positive].mean() < 0.15
    assert (
        100 * alarms[rows.targets == positive].mean()
        > evaluator.compute_score(evaluator.source_outputs) - 3
    )


@pytest.mark.parametrize("method", ["priced", "classical", "round"])
@pytest.mark.parametrize("zero_layer", [0, 1])
def test_a_layer_of_zeros_gives_a_constant(method, zero_layer):
    problem = classification()
    layers = list(problem.network.layers)
    layers[zero_layer] = replace_weights(
        layers[zero_layer], 0 * layers[zero_layer].adder.weights, layers[zero_layer].adder.bias
    )
    network, inputs = LayeredNetwork(6, layers), problem.rows.inputs
    context = create_test_context(replace(problem, network=network, rows=Rows(inputs)))
    outputs = predict_outputs(quantize_to_drop(context, 1, method).design, inputs)
    assert (outputs.argmax(axis=1) == network(inputs).argmax(axis=1)).all()


def test_sparse_neurons_keep_their_large_values():
    rng = np.random.default_rng(0)
    inputs = rng.integers(0, 256, (3000, 12)).astype(np.uint8)
    first = rng.normal(0, 1, (12, 60))
    levels = np.quantile(inputs @ first, 0.97, axis=0)
    layers = [
        Layer((0,), Adder(first, -levels), Relu()),
        Layer((1,), Adder(rng.normal(0, 1, (60, 2)), np.zeros(2)), None),
    ]
    network = LayeredNetwork(12, layers)
    context = create_test_context(create_problem(network, Rows(inputs), classifier=False))
    errors = predict_student_outputs(context, create_initial_student(context), inputs) - network(
        inputs
    )
    assert errors.var() < 0.05 * network(inputs).var()


def test_the_learning_rate_is_lowered_if_training_loses_too_much(monkeypatch, capsys):
    train = CandidateFactory.train_candidate

    def overprune_at_full_rate(self, costs, *arguments, learning_rate_scale=1.0, **options):
        costs = COSTS if learning_rate_scale == 1 else costs
        return train(self, costs, *arguments, learning_rate_scale=learning_rate_scale, **options)

    monkeypatch.setattr(CandidateFactory, "train_candidate", overprune_at_full_rate)
    assert quantize_and_check(classification()).method == "priced"
    assert "lower learning rate" in capsys.readouterr().err


@pytest.mark.parametrize("method", ["classical", "round"])
def test_post_training_quantization_of_an_overfitted_model_generalizes(method):
    rows, unseen = (blobs(count, seed, shares=(1,) * 12) for count, seed in ((300, 0), (20_000, 1)))
    network = fit(rows, classifier=True, hidden=(64,), steps=6000, noise=0)
    assert (network(rows.inputs).argmax(axis=1) == rows.targets).all()
    context = create_test_context(create_problem(network, rows, classifier=True))
    design = quantize_to_drop(context, 1, method).design
    outputs = predict_outputs(design, unseen.inputs)
    assert context.create_evaluator(Rows(unseen.inputs)).measure_drop(outputs).points < 1.5


def test_an_unreachable_drop_is_rejected_with_the_lowest_drop():
    with pytest.raises(BinsumError, match=r"--max-drop -20\b.* -?\d+\.\d\d points"):
        quantize_to_drop(create_test_context(classification()), -20)


def test_a_lut_budget_gives_the_lowest_effective_drop_within_it(monkeypatch):
    context = create_test_context(regression())
    candidates = []
    train = CandidateFactory.train_candidate

    def record_candidate(self, costs, steps, *arguments, **options):
        candidates.append((steps, candidate := train(self, costs, steps, *arguments, **options)))
        return candidate

    monkeypatch.setattr(CandidateFactory, "train_candidate", record_candidate)
    count_luts = context.cost_model.estimate_luts
    best = METHODS["priced"].quantize(context, AreaGoal(30, count_luts, count_luts))
    assert 15 < count_luts(best.design) <= 30
    assert best.fidelity.effective_drop == min(
        each.fidelity.effective_drop
        for steps, each in candidates
        if steps == BRIEF.candidate_steps and count_luts(each.design) <= 30
    )


@pytest.mark.parametrize("method", ["classical", "round"])
def test_a_lut_budget_applies_to_the_count_and_not_the_estimate(method):
    context = create_test_context(classification())
    estimate_luts = context.cost_model.estimate_luts
    max_luts = 2 * estimate_luts(quantize_to_drop(context, 0.125, method).design) - 1
    goal = AreaGoal(max_luts, estimate_luts, lambda design: 2 * estimate_luts(design))
    assert goal.count_luts(METHODS[method].quantize(context, goal).design) <= max_luts


@pytest.mark.parametrize("method", ["priced", "classical", "round"])
def test_progress_gives_the_luts_and_drop_of_the_selected_candidate(method, capsys):
    context = create_test_context(classification())
    candidate = quantize_to_drop(context, 1, method)
    expected = context.cost_model.estimate_luts(candidate.design), round(candidate.drop.points, 2)
    assert expected in read_logged_candidates(capsys)


@pytest.mark.parametrize("method", ["priced", "classical", "round"])
def test_the_disagreement_is_limited_on_new_rows(method):
    problem, inputs = classification(), blobs(10_000, seed=2).inputs

    def measure_disagreement(**settings):
        design = quantize_to_drop(create_test_context(problem, **settings), 30, method).design
        classes = predict_outputs(design, inputs).argmax(axis=1)
        return 100 * np.mean(classes != problem.network(inputs).argmax(axis=1))

    assert measure_disagreement(max_disagreement=2) < 2.3 < measure_disagreement()


def test_a_budget_that_cannot_meet_the_disagreement_limit_names_it():
    context = create_test_context(classification(), max_disagreement=0.5)
    count_luts = context.cost_model.estimate_luts
    with pytest.raises(BinsumError, match="--max-disagreement"):
        METHODS["priced"].quantize(context, AreaGoal(6, count_luts, count_luts))


def test_a_context_gives_the_same_design_after_other_methods_have_used_it():
    context = create_test_context(classification(), max_inputs=4)
    designs = [quantize_to_drop(context, 2, name).design for name in ("priced", "round", "priced")]
    assert designs[0].to_json() == designs[2].to_json()


def test_skip_connections_keep_the_function_and_read_no_pruned_input():
    network, rows = classification(hidden=(6, 5)).network, blobs(50).inputs
    first, *others = network.layers
    weights = first.adder.weights * (np.arange(6) != 2)[:, None]
    network = LayeredNetwork(6, [replace_weights(first, weights, first.adder.bias), *others])
    with_skips = add_skip_connections(network)
    assert [layer.sources for layer in with_skips.layers] == [(0,), (1, 0), (2, 0, 1)]
    assert not with_skips.layers[1].adder.weights[6 + 2].any()
    np.testing.assert_allclose(with_skips(rows), network(rows), atol=1e-4)


@given(st.floats(-8, 8), st.floats(0.2, 5))
def test_the_search_converges_to_a_root(root, slope):
    position, trials = 0.0, []
    for _ in range(40):
        trials.append(Trial(position, slope * (position - root)))
        position = propose_position(trials, 1.0)
    assert abs(position - root) < 0.05
