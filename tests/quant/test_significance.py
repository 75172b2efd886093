import copy

import numpy as np
import pytest

from binsum.quant import significance as module
from binsum.quant.graph.activations import Tanh, Threshold
from binsum.quant.graph.dual_graph import Network
from binsum.quant.graph.losses import CrossEntropy, SquaredError, softmax
from binsum.quant.graph.vertices import Adder
from binsum.quant.significance import (
    input_significance,
    sample_gradients,
    sensitivities,
    significance,
)
from binsum.support.errors import BinsumError
from tests.quant.networks import (
    SineGate,
    make_correlated_rows,
    make_random_adder,
    make_random_network,
)

NORMS = {"sum": 1, "maximum": np.inf, "euclidean": 2}


@pytest.fixture(name="rng")
def create_rng(monkeypatch):
    monkeypatch.setattr(module, "BLOCK_ROWS", 4)
    return np.random.default_rng(0)


def make_mixed_network(rng):
    network = Network(3)
    network.add(make_random_adder(rng, 3, 3))
    network.add(SineGate(gain=rng.normal(size=3)), 1, 0)
    network.add(make_random_adder(rng, 6, 2), 2, 0)
    return network


def estimate_gradient_norms(network, rows, targets, values):
    """Return the per-row gradient norm for each of ``values``, by central differences."""
    norms = np.zeros((len(rows), *values.shape))
    for index in np.ndindex(values.shape):
        perturbed, original = [], values[index]
        for step in (1e-6, -1e-6):
            values[index] = original + step
            outputs = network(rows)
            perturbed.append(
                outputs if targets is None else CrossEntropy().compute_value(outputs, targets)
            )
        values[index] = original
        change = (perturbed[0] - perturbed[1]).reshape(len(rows), -1)
        norms[:, *index] = np.linalg.norm(change, axis=1) / 2e-6
    return norms


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("kind", ["loss", "output"])
@pytest.mark.parametrize("path_length", [0, 2])
def test_every_kind_and_norm_follows_its_definition(rng, norm, kind, path_length):
    *path, network = checkpoints = [make_mixed_network(rng) for _ in range(path_length + 1)]
    rows = rng.normal(size=(10, 3))
    targets = softmax(rng.normal(size=(10, 2))) if kind == "loss" else None
    result = significance(
        network, rows, targets, kind=kind, loss=CrossEntropy(), norm=norm, path=path
    )
    for index, step in enumerate(network.steps):
        for name, values in step.vertex.parameters.items():
            norms = [
                estimate_gradient_norms(
                    checkpoint, rows, targets, checkpoint.steps[index].vertex.parameters[name]
                )
                for checkpoint in checkpoints
            ]
            expected = np.linalg.norm(np.mean(norms, axis=0) * values, NORMS[norm], axis=0)
            assert np.allclose(result.parameters[index][name], expected)
    norms = np.mean(
        [
            estimate_gradient_norms(checkpoint, rows, targets, rows).sum(axis=1)
            for checkpoint in checkpoints
        ],
        axis=0,
    )
    expected = np.linalg.norm(norms * (rows - rows.mean(axis=0)), NORMS[norm], axis=0)
    assert np.allclose(result.signals[0], expected)


def test_the_references_are_zero_the_mean_or_the_nearest_allowed_value():
    network = Network(2)
    network.add(Adder(np.array([[0.75], [-3.0]]), np.zeros(1)))

    def compute_max_significance(**references):
        result = significance(network, np.array([[1.0, 2], [3, 2]]), norm="maximum", **references)
        return result.parameters[0]["weights"].ravel().tolist(), result.signals[0].tolist()

    assert compute_max_significance() == ([2.25, 6], [0.75, 0])
    assert compute_max_significance(weight_reference=[1, 0, -1], signal_reference="zero") == (
        [0.75, 4],
        [2.25, 6],
    )
    assert compute_max_significance(weight_reference="mean", signal_reference=[0, 3]) == (
        [5.625, 3.75],
        [0.75, 3],
    )


def test_significance_predicts_the_change_of_the_loss_for_small_weights(rng):
    network, rows = make_random_network(rng), rng.normal(size=(30, 5))
    targets, loss = np.eye(3)[rng.integers(3, size=30)], CrossEntropy()
    network.steps[0].vertex.weights[2] *= 1e-3
    result = significance(network, rows, targets, kind="loss", loss=loss, norm="sum")
    for neuron in range(6):
        pruned = copy.deepcopy(network)
        pruned.steps[0].vertex.weights[2, neuron] = 0
        change = np.abs(
            loss.compute_value(pruned(rows), targets) - loss.compute_value(network(rows), targets)
        ).sum()
        assert result.parameters[0]["weights"][2, neuron] == pytest.approx(change, rel=0.01)


@pytest.mark.parametrize(
    ("activation", "slope"),
    [
        (None, np.ones_like),
        (Tanh(), lambda sums: np.cosh(sums) ** -2),
        (Threshold(floor=0.3), lambda sums: 1 / np.maximum(abs(sums), 0.3)),
    ],
)
def test_the_closed_forms_equal_the_general_one(rng, activation, slope):
    adder, rows, network = (
        make_random_adder(rng, 4, 1),
        make_correlated_rows(rng, 30, 4),
        Network(4),
    )
    network.add(adder)
    terms = slope(network(rows)) * (rows - rows.mean(axis=0))
    if activation:
        network.add(activation)
    closed, general = input_significance(adder, rows, activation), significance(network, rows)
    assert np.allclose(closed.ravel(), abs(adder.weights.ravel()) * np.linalg.norm(terms, axis=0))
    assert np.allclose(closed.ravel(), general.signals[0])
    assert np.allclose(closed, significance(network, rows, centred=True).parameters[0]["weights"])


def test_sample_gradients_match_single_row_batches(rng):
    network, rows, seed = make_mixed_network(rng), rng.normal(size=(5, 3)), rng.random((5, 2))
    trace = network.forward(rows)
    gradients = trace.backward(seed)
    for row, step in np.ndindex(5, 3):
        expected = network.forward(rows[[row]]).backward(seed[[row]]).parameters[step]
        result = sample_gradients(trace, gradients, step)
        assert all(np.allclose(result[name][row], expected[name]) for name in expected)


def test_sample_weights_are_the_curvature_of_the_loss(rng):
    network, rows = make_random_network(rng, (5, 6, 8)), rng.normal(size=(3, 5))
    hidden, last = sensitivities(network, rows, CrossEntropy(), probes=8)
    trace = network.forward(rows)
    for row, probabilities in enumerate(softmax(trace.output)):
        jacobian = network.steps[2].vertex.weights.T * (1 - trace.signals[2][row] ** 2)
        curvature = np.diag(probabilities) - np.outer(probabilities, probabilities)
        assert np.allclose(hidden[row], np.diag(jacobian.T @ curvature @ jacobian))
        assert np.allclose(last[row], np.diag(curvature))
    estimates, _ = sensitivities(network, np.repeat(rows[:1], 5000, 0), CrossEntropy(), probes=2)
    assert np.allclose(estimates.mean(axis=0), hidden[0], rtol=0.06)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "loss", "loss": SquaredError()}, "kind='loss' requires loss and targets"),
        ({"kind": "loss", "loss": SquaredError(), "targets": np.ones((2, 1))}, "3 columns"),
        ({"norm": "l3"}, "sum, maximum, euclidean"),
        ({"weight_reference": []}, "allowed values"),
        ({"inputs": np.ones((2, 4))}, "4 columns; expected 5"),
        ({"inputs": np.full((2, 5), np.nan)}, "sample 0 is nan"),
    ],
)
def test_invalid_arguments_are_rejected(rng, options, message):
    with pytest.raises(BinsumError, match=message):
        significance(make_random_network(rng), **({"inputs": np.ones((2, 5))} | options))
