from itertools import repeat

import numpy as np
import onnx
import onnxruntime
import pytest

from binsum.quant.accuracy import score
from binsum.quant.exporting import export_onnx
from binsum.quant.graph.activations import Relu, Tanh, Threshold
from binsum.quant.graph.losses import SquaredError
from binsum.quant.graph.model import Model
from binsum.quant.problem import Rows
from binsum.quant.training import descend, fit, make_rate_schedule, retrain
from binsum.support.errors import BinsumError
from tests.quant.networks import make_quadrant_rows, make_random_network


@pytest.fixture(name="rng")
def create_rng():
    return np.random.default_rng(0)


def test_descent_reaches_the_least_squares_solution(rng):
    network, batch = make_random_network(rng, (3, 2)), rng.normal(size=(50, 5))
    descend(
        network, repeat((batch[:, :3], batch[:, 3:])), SquaredError(), make_rate_schedule(0.05, 800)
    )
    solution, *_ = np.linalg.lstsq(np.column_stack([batch[:, :3], np.ones(50)]), batch[:, 3:])
    assert np.allclose(network.steps[0].vertex.weights, solution[:3], atol=1e-3)


def test_descent_can_be_stopped_and_resumed(rng):
    network, batches = make_random_network(rng), repeat((np.ones((2, 5)), np.ones((2, 3))))
    adam = descend(network, batches, SquaredError(), repeat(0.1), after_step=lambda step: step == 7)
    assert descend(network, batches, SquaredError(), [0.1] * 2, optimizer=adam).step_count == 9


@pytest.mark.parametrize("activation", ["relu", "tanh", "threshold"])
def test_every_activation_trains(rng, activation):
    rows, test_rows = make_quadrant_rows(rng), make_quadrant_rows(rng)
    network = fit(rows, classifier=True, hidden=(12,), activation=activation, steps=500)
    assert score(network(test_rows.inputs), test_rows.targets, classifier=True) > 97


def test_quadratic_features_fit_a_product(rng):
    inputs = rng.normal(size=(500, 3)) * [1, 100, 0] + [5, -300, 7]
    rows = Rows(inputs, 1e4 * (inputs[:, :1] - 5) * (inputs[:, 1:2] + 300) + 1e7)
    linear, quadratic = (
        score(network(inputs), rows.targets, classifier=False)
        for network in (
            fit(rows, classifier=False, hidden=(), quadratic=enabled) for enabled in (0, 1)
        )
    )
    assert linear < 10
    assert quadratic > 99.5


def test_a_constant_column_gets_no_weight(rng):
    rows = make_quadrant_rows(rng)
    rows.inputs[:, 0] = 3.3
    assert not fit(rows, classifier=True, steps=20).steps[0].vertex.weights[0].any()


def test_balancing_preserves_rare_class_recall(rng):
    classes = (np.arange(3000) < 30).astype(int)
    rows = Rows(rng.normal(size=(3000, 2)) + classes[:, None], classes)
    unbalanced, balanced = (
        fit(rows, classifier=True, hidden=(), balance=enabled)(rows.inputs[:30])
        .argmax(axis=1)
        .mean()
        for enabled in (False, True)
    )
    assert unbalanced < 0.2 < 0.6 < balanced


def test_weight_noise_reduces_the_sharpness_of_the_minimum(rng):
    inputs = rng.normal(size=(256, 4))
    rows, sensitivities = Rows(inputs, np.sin(2 * inputs[:, :1]) * inputs[:, 1:2]), []
    for noise in (0, 0.1):
        network, changes = fit(rows, classifier=False, hidden=(32,), noise=noise), []
        weights, original_outputs = network.steps[0].vertex.weights, network(inputs)
        original = weights.copy()
        for _ in range(50):
            weights[:] = original * rng.normal(1, 0.05, weights.shape)
            changes.append(np.var(network(inputs) - original_outputs))
        sensitivities.append(np.mean(changes))
    assert sensitivities[1] < 0.7 * sensitivities[0]


def test_training_is_seeded_and_a_callback_stops_it(rng):
    rows, fractions = make_quadrant_rows(rng), []
    first, repeated, other = (
        fit(rows, classifier=True, steps=9, seed=seed)(rows.inputs) for seed in (1, 1, 2)
    )
    assert np.array_equal(first, repeated)
    assert not np.allclose(first, other)
    fit(
        rows,
        classifier=True,
        steps=30,
        stop=lambda fraction, _: fractions.append(fraction) or fraction > 0.25,
    )
    assert fractions == pytest.approx([0.1, 0.2, 0.3])


@pytest.mark.parametrize("tangled", [False, True])
def test_retraining_starts_from_the_same_function_and_keeps_zeros(rng, tangled):
    network, inputs = (
        make_random_network(rng, with_skips_and_products=tangled),
        rng.normal(2, 1, size=(99, 5)),
    )
    targets = network(inputs)
    for layer in network.layers:
        layer.adder.weights[rng.random(layer.adder.weights.shape) < 0.3] = 0
    unchanged = retrain(network, inputs, targets, classifier=False, steps=1, rate=0)
    assert np.allclose(unchanged(inputs), network(inputs), atol=1e-3)
    retrained = retrain(network, inputs, targets, classifier=False, steps=300)
    assert (
        np.square(retrained(inputs) - targets).sum()
        < np.square(network(inputs) - targets).sum() / 4
    )
    for old, new in zip(network.layers, retrained.layers, strict=True):
        assert np.array_equal(old.adder.weights == 0, new.adder.weights == 0)


@pytest.mark.parametrize("activation", [Relu, Tanh, Threshold])
@pytest.mark.parametrize("tangled", [False, True])
def test_onnxruntime_runs_the_export_with_the_same_results(rng, activation, tangled):
    network = make_random_network(rng, activation=activation, with_skips_and_products=tangled)
    exported, rows = export_onnx(Model(network, (5,))), rng.standard_normal((20, 5), np.float32)
    onnx.checker.check_model(exported, full_check=True)
    (outputs,) = onnxruntime.InferenceSession(exported.SerializeToString()).run([], {"input": rows})
    assert np.allclose(outputs, network(rows), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden": (4, 0)}, r"hidden=\[4, 0\]"),
        ({"hidden": (10**5, 10**5)}, "hidden=.* 50,000,000"),
        ({"activation": "gelu"}, "relu, tanh, threshold"),
        (
            {"rows": Rows(np.eye(300), np.arange(300) % 2), "quadratic": True},
            "quadratic .* 256 inputs, not 300",
        ),
        ({"steps": 0}, "steps .* 1"),
        ({"rows": Rows(np.ones((3, 2)))}, "--label"),
    ],
)
def test_invalid_options_are_rejected(rng, options, message):
    with pytest.raises(BinsumError, match=message):
        fit(**({"rows": make_quadrant_rows(rng), "classifier": True} | options))
