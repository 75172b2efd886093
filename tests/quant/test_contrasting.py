import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from binsum.quant.accuracy import compute_drop, score
from binsum.quant.contrasting import Contrasting, size
from binsum.quant.cutting import (
    find_live_signals,
    prune_signals,
    prune_weights,
    remove_dead_neurons,
)
from binsum.quant.graph.activations import Relu
from binsum.quant.graph.layers import Layer, LayeredNetwork
from binsum.quant.graph.losses import SquaredError
from binsum.quant.graph.vertices import Adder
from binsum.quant.problem import Rows
from binsum.quant.training import fit
from binsum.support.errors import BinsumError
from tests.quant.networks import make_correlated_rows, make_quadrant_rows, make_random_network

generators = st.integers(0, 2**32).map(np.random.default_rng)
methods = st.sampled_from(["selection", "significance"])
both_methods = pytest.mark.parametrize("method", ["selection", "significance"])


@pytest.fixture(scope="module", name="trained_task")
def train_task():
    rng = np.random.default_rng(0)
    rows = make_quadrant_rows(rng)
    return fit(rows, classifier=True, hidden=(24, 12), steps=600), rows, make_quadrant_rows(rng)


@given(generators, st.booleans(), st.floats(0, 1))
def test_removing_dead_neurons_preserves_outputs(rng, tangled, sparsity):
    network, rows = (
        make_random_network(rng, with_skips_and_products=tangled),
        rng.normal(size=(9, 5)),
    )
    for layer in network.layers:
        layer.adder.weights[rng.random(layer.adder.weights.shape) < sparsity] = 0
    compacted = remove_dead_neurons(network)
    assert np.allclose(compacted(rows), network(rows))
    assert all(mask.all() or len(mask) == 1 for mask in find_live_signals(compacted)[1:])


@given(generators, st.booleans(), methods, st.sampled_from(["weights", "neurons", "inputs"]))
def test_pruning_meets_count_and_fan_in_limits(rng, tangled, method, part):
    network, rows = (
        make_random_network(rng, with_skips_and_products=tangled),
        Rows(make_correlated_rows(rng, 40, 5)),
    )
    original_outputs, count = network(rows.inputs), int(rng.integers(2, 5))
    contrasting = Contrasting(network, rows, classifier=False, method=method, steps=3)
    pruned = contrasting.to_count(part, count)
    assert size(pruned, part) <= count
    assert np.isfinite(pruned(rows.inputs)).all()
    pruned_layers = contrasting.to_fan_in(count).layers
    assert (
        max(np.count_nonzero(layer.adder.weights, axis=0).max() for layer in pruned_layers) <= count
    )
    assert np.array_equal(network(rows.inputs), original_outputs)


@given(generators, st.booleans())
def test_a_removed_input_becomes_its_mean(rng, tangled):
    network, rows = (
        make_random_network(rng, with_skips_and_products=tangled),
        make_correlated_rows(rng, 40, 5),
    )
    pruned_network = prune_signals(
        network, rows, SquaredError(), count=3, hidden=False, method="significance"
    )
    replaced = np.where(find_live_signals(pruned_network)[0], rows, rows.mean(axis=0))
    assert size(pruned_network, "inputs") == 3
    assert np.allclose(pruned_network(rows), network(replaced), atol=1e-4)


@both_methods
def test_a_removed_connection_leaves_its_mean_in_the_bias(method):
    rows = np.random.default_rng(0).normal(size=(500, 2)) * [1, 0.001] + [0, 100]
    network = LayeredNetwork(2, [Layer((0,), Adder(np.array([[1.0], [5.0]]), np.zeros(1)), None)])
    (layer,) = prune_weights(network, rows, SquaredError(), count=1, method=method).layers
    assert np.allclose([*layer.adder.weights[:, 0], *layer.adder.bias], [1, 0, 500], atol=0.01)


def test_selection_merges_duplicate_neurons_without_loss():
    rng = np.random.default_rng(0)
    network, rows = make_random_network(rng, (5, 6, 3), Relu), rng.normal(size=(200, 5))
    adder = network.steps[0].vertex
    adder.weights[:, 3:], adder.bias[3:] = 2 * adder.weights[:, :3], 2 * adder.bias[:3]
    pruned_network = prune_signals(network, rows, SquaredError(), count=3, hidden=True)
    assert size(pruned_network, "neurons") == 3
    assert np.allclose(pruned_network(rows), network(rows), atol=1e-4)


@both_methods
def test_to_accuracy_keeps_only_informative_inputs(trained_task, method):
    network, rows, held_out = trained_task
    pruned_network = Contrasting(network, rows, True, method, steps=60).to_accuracy(
        "inputs", held_out
    )
    assert np.flatnonzero(find_live_signals(pruned_network)[0]).tolist() == [1, 3]
    outputs = network(held_out.inputs), pruned_network(held_out.inputs)
    assert compute_drop(*outputs, held_out.targets, classifier=True).points <= 1


def test_shrink_removes_neurons_and_preserves_accuracy(trained_task):
    network, rows, held_out = trained_task
    pruned_network = Contrasting(network, rows, classifier=True, steps=100).shrink(90)
    assert size(pruned_network, "weights") <= 90
    assert size(pruned_network, "neurons") < 30
    assert score(pruned_network(held_out.inputs), held_out.targets, classifier=True) > 98


def test_infeasible_counts_are_rejected(trained_task):
    contrasting = Contrasting(*trained_task[:2], classifier=True)
    with pytest.raises(BinsumError, match=r"neurons .* 2, not 1"):
        contrasting.to_count("neurons", 1)
    with pytest.raises(BinsumError, match="at least 1, not 0"):
        contrasting.to_fan_in(0)
