import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binsum.quant.graph.quantizers import ROUNDINGS
from binsum.quant.methods.exact.ratios import find_integer_ratios
from binsum.support.errors import BinsumError
from tests.quant.importers.graphs import run_onnxruntime
from tests.quant.methods.exact.quantized import (
    QuantizedGraphBuilder,
    assert_exact,
    build_random_network,
    evaluate_design,
    translate_exactly,
)

BYTES = np.arange(-128.0, 128)[:, None]
PAIRS = np.mgrid[-32:32, -32:32].reshape(2, -1).T.astype(float)


def get_node_kinds(design):
    return [node.kind for node in design.nodes]


def generate_noise(*shape):
    """Rows on a coarse grid, so that many of them are ties."""
    return np.rint(np.random.default_rng(0).normal(size=shape) * 128) / 128


@pytest.mark.parametrize("images", [False, True])
@given(seed=st.integers(0, 10_000))
@settings(max_examples=40)
def test_random_networks_equal_onnxruntime(images, seed):
    rows = generate_noise(60, 40 if images else 5)
    kind = "scores" if seed % 2 else "values"
    assert_exact(lambda g: build_random_network(g, seed, images=images), rows, kind=kind)


@pytest.mark.parametrize("ports", [{}, {"bits": 8, "scale": 0.5}])
@pytest.mark.parametrize(
    ("quantize", "rows", "expected"),
    [
        (lambda g, x: g.add_quantizer(x, 1.0, 4), [0.5, 1.5, 2.5, -2.5], [0, 2, 2, -2]),
        (
            lambda g, x: g.add_quantize_linear(x, 1.0, np.int8(0)),
            [0.5, 1.5, 2.5, -2.5],
            [0, 2, 2, -2],
        ),
        (
            lambda g, x: g.add_quantize_linear(x, 1.0, np.uint8(3)),
            [0.5, 1.5, -2.5, -4],
            [0, 2, -2, -3],
        ),
        (lambda g, x: g.add_quantizer(x, 1.0, 4, zero=3.0), [0.5, 1.5, 2.5, -2.5], [1, 1, 3, -3]),
        (lambda g, x: g.add_quantizer(x, 1.0, 2, narrow=1), [-9, -1.5, 0.5, 9], [-1, -1, 0, 1]),
        (lambda g, x: g.add_quantizer(x, 1.0, 4, mode="FLOOR"), [-1, -0.5, 0, 1], [-1, -1, 0, 1]),
        (lambda g, x: g.add_quantizer(x, 1.0, 4, mode="CEIL"), [-1, 0, 0.5, 1], [-1, 0, 1, 1]),
        (lambda g, x: g.add_bipolar_quantizer(x), [-0.5, 0, 0.5], [-1, 1, 1]),
        (lambda g, x: g.Sign(g.add_quantizer(x, 0.5, 4)), [-0.5, 0, 0.5], [-1, 0, 1]),
    ],
)
def test_ties_and_zero_at_the_port_and_in_hardware(quantize, rows, expected, ports):
    g = QuantizedGraphBuilder()
    design = translate_exactly(g.model(quantize(g, g.input("n", 1))), **ports)
    assert evaluate_design(design, np.array(rows)[:, None]).ravel().tolist() == expected


@pytest.mark.parametrize("mode", ROUNDINGS)
@pytest.mark.parametrize("scale", [0.25, 1.0, 2.0, 8.0, 6.0, 7.3, 0.3])
def test_every_rounding_on_every_value(mode, scale):
    assert_exact(
        lambda g: g.add_quantizer(g.input("n", 1), scale, 6, mode=mode), BYTES, bits=8, dtype=float
    )


def test_tiny_and_unreachable_thresholds_on_every_value():
    levels = np.array([0, 1e-30, -1e-30, 1e-8, -1e-8, 3, 3 + 1e-6, 127, 128, -128, 1e30, -1e30])
    for sign in (1.0, -1.0):
        assert_exact(
            lambda g, s=sign: g.add_bipolar_quantizer(g.Sub(g.Mul(g.input("n", 1), s), levels)),
            BYTES,
            bits=8,
        )


@pytest.mark.parametrize(("gain", "fires"), [(-2, BYTES <= 1), (0, BYTES < 999), (2, BYTES >= 1)])
def test_batch_normalization_folds_into_one_threshold(gain, fires):
    g = QuantizedGraphBuilder()
    normal = g.BatchNormalization(g.input("n", 1), [float(gain)], [1.0], [1.0], [1.0])
    design = translate_exactly(g.model(g.add_bipolar_quantizer(normal)), bits=8)
    assert np.array_equal(evaluate_design(design, BYTES) > 0, fires)
    assert get_node_kinds(design).count("thresholds") == 1


@pytest.mark.parametrize("pool_first", [False, True])
def test_a_negative_gain_before_a_maximum(pool_first):
    def build_graph(g):
        x = g.Mul(g.input("n", 1, 4), -1.0)
        steps = [
            lambda x: g.add_quantizer(x, 1.0, 4),
            lambda x: g.MaxPool(x, kernel_shape=[2], strides=[2]),
        ]
        return steps[not pool_first](steps[pool_first](x))

    rows = np.array([[1.0, 3, -2, 5]])
    assert evaluate_design(assert_exact(build_graph, rows, bits=8), rows).tolist() == [[-1, 2]]


def test_bipolar_signals_are_padded_with_zero():
    def build_graph(g):
        kernel = g.add_bipolar_quantizer(np.ones((1, 1, 3, 3)))
        return g.Conv(g.add_bipolar_quantizer(g.input("n", 1, 3, 3)), kernel, pads=[1] * 4)

    rows = np.ones((1, 9))
    assert evaluate_design(assert_exact(build_graph, rows), rows).tolist() == [
        [4, 6, 4, 6, 9, 6, 4, 6, 4]
    ]


def test_no_accumulator_overflows():
    design = assert_exact(
        lambda g: g.MatMul(g.input("n", 256), np.ones((256, 1))),
        np.full((1, 256), 255.0),
        bits=8,
        signed=False,
    )
    assert design.scores(np.full((1, 256), 255)).tolist() == [[65_280]]


@pytest.mark.parametrize(
    ("activation", "scale", "mode", "expected"),
    [
        ("Relu", 4.0, "FLOOR", ["sum", "requantize"]),
        ("Relu", 7.3, "ROUND", ["sum", "sum", "requantize"]),
        ("Relu", 8.0, "ROUND", ["sum", "requantize", "concatenate", "sum", "thresholds"]),
        ("Softplus", 7.3, "ROUND", ["sum"]),
        ("Abs", 64.0, "ROUND", ["sum", "thresholds", "table"]),
    ],
)
def test_many_levels_need_no_comparison_each(activation, scale, mode, expected):
    def build_graph(g):
        total = g.MatMul(g.input("n", 2), np.array([[5.0], [-23]]))
        return g.add_quantizer(getattr(g, activation)(total), scale, 6, signed=0, mode=mode)

    design = assert_exact(build_graph, PAIRS, bits=6)
    assert get_node_kinds(design)[: len(expected)] == expected


@pytest.mark.parametrize("activation", ["Tanh", "Sigmoid", "Gelu", "HardSwish", "LeakyRelu"])
def test_an_activation_between_quantizers_is_exact(activation):
    def build_graph(g):
        x = g.add_quantize_linear(g.input("n", 1), 0.04, np.int8(-6))
        return g.add_quantize_linear(getattr(g, activation)(x), 0.0213, np.uint8(31))

    assert_exact(build_graph, BYTES / 21)


def test_skips_with_unrelated_scales_and_products():
    def build_graph(g):
        x = g.add_quantizer(g.input("n", 3), 0.0317, 6)
        hidden = g.add_quantizer(g.MatMul(x, g.add_quantizer(g.normal(3, 3), 0.171, 4)), 0.0931, 5)
        both = g.Concat(x, hidden, g.add_quantizer(g.Mul(x, hidden), 0.0417, 6), axis=1)
        return g.MatMul(both, g.add_quantizer(g.normal(9, 2), 0.0123, 8))

    assert_exact(build_graph, generate_noise(500, 3))


def test_a_relu_needs_no_quantizer_if_its_bias_has_one():
    def build_graph(g):
        total = g.MatMul(g.input("n", 2), np.array([[1.0, 0.5, 0], [-3, 2, 0]]))
        return g.MatMul(g.Relu(g.Add(total, [0.125, -7, 0.3])), np.array([[1.0], [-2], [4]]))

    assert_exact(build_graph, PAIRS, bits=6)


@pytest.mark.parametrize(
    ("gains", "offsets"),
    [
        ([1.0, 1, 1], [0.25, 0, 0.25]),
        ([-0.5, 2, 0], [0.3, -7.1, 0.3]),
        ([0.371, 0.9, 1.13], [0.0] * 3),
    ],
)
def test_the_class_is_the_highest_real_score_and_a_tie_the_lowest_index(gains, offsets):
    g = QuantizedGraphBuilder()
    total = g.MatMul(g.input("n", 2), np.array([[1.0, 0, 1], [0, 1, -1]]))
    proto = g.model(g.Add(g.Mul(total, gains), offsets))
    design = translate_exactly(proto, bits=6, kind="class")
    classes = design.evaluate(design.encode(PAIRS)).ravel()
    assert np.array_equal(classes, run_onnxruntime(proto, PAIRS).argmax(axis=1))


@given(st.lists(st.integers(-32768, 32767), min_size=1, max_size=30), st.floats(1e-9, 1e9))
def test_integer_ratios_are_the_smallest_integers(integers, unit):
    found, _ = find_integer_ratios(np.array(integers) * unit)
    assert np.array_equal(found * np.gcd.reduce(integers), integers)


def test_weights_that_were_saved_already_scaled():
    integers = np.random.default_rng(0).integers(-127, 128, 50)
    found, _ = find_integer_ratios((integers * 0.0173).astype(np.float32).astype(float))
    assert np.array_equal(found, integers)


@pytest.mark.parametrize(
    ("build_graph", "message"),
    [
        (lambda g, x: g.dense(x, 16, 2), "layer 1 of 1, with 2 outputs, has weights that are not"),
        (lambda g, x: g.ReduceSum(g.Tanh(x), [1]), "layer 2 of 2.* a Tanh that no quantizer"),
        (lambda g, x: g.Relu(g.Add(x, g.normal(16) / 9)), "whose bias is not quantized"),
        (lambda g, x: g.add_quantizer(x, 1.0, 24), "more than 262,144 levels"),
        (lambda g, x: g.add_quantizer(g.Abs(x), 2.0**20, 4), "is not monotonic"),
        (lambda g, x: g.Mul(x, x), "more than 52 bits"),
    ],
)
def test_what_cannot_be_exact_is_rejected(build_graph, message):
    g = QuantizedGraphBuilder()
    with pytest.raises(BinsumError, match=message):
        translate_exactly(g.model(build_graph(g, g.input("n", 16))), bits=32)
