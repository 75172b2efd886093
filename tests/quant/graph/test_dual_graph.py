import inspect

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from binsum.quant.graph import activations
from binsum.quant.graph.activations import Sign, Tanh, Threshold
from binsum.quant.graph.checking import check_rule
from binsum.quant.graph.dual_graph import Duals, Network, Vertex
from binsum.quant.graph.layers import (
    LayeredNetwork,
    concatenate_source_values,
    fold_input_affine,
)
from binsum.quant.graph.losses import CrossEntropy, SquaredError, softmax
from binsum.quant.graph.vertices import Adder, Products
from binsum.support.errors import BinsumError
from tests.quant.networks import SineGate, make_random_adder, make_random_network

generators = st.integers(0, 2**32).map(np.random.default_rng)
# Steps are left out: they have a surrogate gradient, not a derivative.
ACTIVATIONS = [
    kind(*(0.3, 2.0)[: len(inspect.signature(kind).parameters.keys() - {"parameters"})])
    for _, kind in inspect.getmembers(activations, inspect.isclass)
    if issubclass(kind, activations.Activation)
    and not inspect.isabstract(kind)
    and kind not in (Sign, Threshold)
]


class NetworkVertex(Vertex):
    """A network as one vertex, so that the checker of rules checks the dual graph itself."""

    def __init__(self, network):
        self.network = network
        self.parameters = {
            (index, name): values
            for index, step in enumerate(network.steps)
            for name, values in step.vertex.parameters.items()
        }

    def rule(self, rows):
        for (index, name), values in self.parameters.items():
            self.network.steps[index].vertex.parameters[name] = values
        trace = self.network.forward(rows)

        def pullback(dual, requires_grad):
            found = trace.backward(dual)
            named = {key: found.parameters[key[0]].get(key[1]) for key in self.parameters}
            return Duals(found.signals[:1], named)

        return trace.output, pullback


@given(generators)
def test_every_rule_agrees_with_differences(random):
    left, right = random.normal(size=(2, 4, 3))
    check_rule(make_random_adder(random, 6, 2), left, right)
    check_rule(Products([0, 1, 5, 5], [0, 4, 2, 2]), left, right)
    check_rule(SineGate(gain=random.normal(size=3)), left, right)
    for activation in ACTIVATIONS:
        check_rule(activation, 3 * left)


@given(generators, st.integers(1, 8))
def test_any_acyclic_graph_has_the_right_gradients(random, steps):
    network = Network(3)
    for count in range(1, steps + 1):
        vertex, arguments = [
            (make_random_adder(random, 6, 3), 2),
            (Products([0, 1, 2], [3, 1, 5]), 2),
            (SineGate(gain=random.normal(size=3)), 2),
            (Tanh(), 1),
        ][random.integers(4)]
        network.add(vertex, *random.integers(count, size=arguments))
    check_rule(NetworkVertex(network), random.uniform(-1, 1, (4, 3)))


def test_a_repeated_argument_gets_both_duals():
    network = Network(1)
    network.add(Products([0], [1]), 0, 0)
    assert network.forward(np.array([[3.0]])).backward(np.ones((1, 1))).signals[0] == 6


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda a, p: ([a[0] * 1.001], p), "argument 0"),
        (lambda a, p: ([a[0][::-1]], p), "argument 0"),
        (lambda a, p: ([a[0] * np.nan], p), "argument 0"),
        (lambda a, p: ([], p), "argument 0"),
        (lambda a, p: (a, p | {"weights": p["weights"].T}), "parameter 'weights'"),
        (lambda a, p: (a, p | {"bias": p["bias"] / 4}), "parameter 'bias'"),
        (lambda a, p: (a, p | {"bias": p["bias"][None]}), r"shape \(1, 3\)"),
        (lambda a, p: (a, {"weights": p["weights"]}), "parameter 'bias'"),
    ],
)
def test_an_injected_wrong_derivative_fails_the_check(damage, message):
    class Faulty(Adder):
        def rule(self, inputs):
            output, pullback = super().rule(inputs)
            return output, lambda dual, requires_grad: Duals(
                *damage(*pullback(dual, requires_grad))
            )

    random = np.random.default_rng(0)
    with pytest.raises(BinsumError, match=message):
        check_rule(Faulty(random.normal(size=(3, 3)), np.zeros(3)), random.normal(size=(4, 3)))


def test_a_rule_that_changes_its_dual_fails_the_check():
    class MutatingVertex(Vertex):
        def rule(self, inputs):
            return 2 * inputs, lambda dual, _: Duals([np.multiply(dual, 2, out=dual)], {})

    with pytest.raises(BinsumError, match="changes the dual"):
        check_rule(MutatingVertex(), np.ones((2, 2)))


def test_a_threshold_has_its_surrogate_gradient():
    values, pullback = Threshold(floor=0.5).rule(np.array([[-4.0, 0.0, 0.25, 2.0]]))
    assert values.tolist() == [[0, 0, 1, 1]]
    assert pullback(np.ones((1, 4)), True).arguments[0].tolist() == [[0.25, 2, 2, 0.5]]


@pytest.mark.parametrize("loss", [CrossEntropy(), SquaredError()])
def test_a_loss_has_correct_first_and_second_derivatives(loss):
    random = np.random.default_rng(0)
    outputs = np.tile(random.normal(size=4), (4, 1))
    targets = np.tile(3 * softmax(random.normal(size=(1, 4))), (4, 1))
    up, down = outputs + 1e-6 * np.eye(4), outputs - 1e-6 * np.eye(4)
    slopes = (loss.compute_value(up, targets) - loss.compute_value(down, targets)) / 2e-6
    assert np.allclose(slopes, loss.compute_dual(outputs, targets)[0])
    probes = loss.compute_probe(outputs, targets, np.eye(4))
    assert np.allclose(
        probes.T @ probes,
        (loss.compute_dual(up, targets) - loss.compute_dual(down, targets)) / 2e-6,
    )


@given(generators)
def test_substitution_is_exact_through_products(random):
    network = make_random_network(random, with_skips_and_products=True)
    scales = [random.normal(size=5) * [1, 0, 1, 1, 1], np.ones(6), np.ones(4)]
    offsets = [random.normal(size=5), np.zeros(6), np.zeros(4)]
    layers = [
        fold_input_affine(
            a, concatenate_source_values(a, scales), concatenate_source_values(a, offsets)
        )
        for a in network.layers
    ]
    rows = random.normal(size=(9, 5))
    assert np.allclose(LayeredNetwork(5, layers)(rows), network(rows * scales[0] + offsets[0]))


@given(generators)
def test_only_a_hand_built_graph_is_matched_against_the_layer_pattern(random):
    network = make_random_network(random, with_skips_and_products=True)
    assert LayeredNetwork.from_graph(network) is network
    matched = LayeredNetwork.from_graph(Network(network.inputs, network.steps))
    assert matched.layers == network.layers


def test_edited_steps_take_precedence_over_the_layers():
    network = make_random_network(np.random.default_rng(0))
    network.add(Tanh())
    with pytest.raises(BinsumError, match="activation"):
        LayeredNetwork.from_graph(network)
    network.add(adder := Adder(np.ones((3, 1)), np.zeros(1)))
    assert LayeredNetwork.from_graph(network).layers[-1].adder is adder
