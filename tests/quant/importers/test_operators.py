import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binsum.quant.importers import load_model
from tests.quant.importers.graphs import (
    BOOL,
    FLOAT,
    INT64,
    OnnxGraphBuilder,
    assert_matches_onnxruntime,
    get_activation_names,
)

ML = {"domain": "ai.onnx.ml"}


def add_batch_norm(g, x, width):
    return g.BatchNormalization(x, *g.normal(3, width), g.normal(width) ** 2 + 0.1, epsilon=0.01)


# Each takes and gives rows of six values.
SMOOTH = {
    **{
        kind: lambda g, x, kind=kind: getattr(g, kind)(x)
        for kind in (
            *("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "HardSwish", "Mish", "Abs", "Neg"),
            *("LeakyRelu", "Elu", "Celu", "Selu", "HardSigmoid", "Gelu", "Identity", "Dropout"),
        )
    },
    "LeakyRelu alpha": lambda g, x: g.LeakyRelu(x, alpha=0.3),
    "Elu alpha": lambda g, x: g.Elu(x, alpha=0.3),
    "Celu alpha": lambda g, x: g.Celu(x, alpha=2.0),
    "Selu alpha": lambda g, x: g.Selu(x, alpha=2.0, gamma=3.0),
    "HardSigmoid alpha": lambda g, x: g.HardSigmoid(x, alpha=1 / 6, beta=0.4),
    "Gelu tanh": lambda g, x: g.Gelu(x, approximate="tanh"),
    "PRelu": lambda g, x: g.PRelu(x, g.normal(6)),
    "PRelu shared": lambda g, x: g.PRelu(x, [0.25]),
    "Clip": lambda g, x: g.Clip(x, -0.5, 1.0),
    "Clip below": lambda g, x: g.Clip(x, -0.5),
    "Clip above": lambda g, x: g.Clip(x, "", 0.5),
    "Clip crossed": lambda g, x: g.Clip(x, 2.0, 1.0),
    "Max": lambda g, x: g.Max(g.normal(6), x, g.dense(x, 6, 6)),
    "Min": lambda g, x: g.Min(x, 0.5),
    "dense": lambda g, x: g.dense(x, 6, 6),
    "bottleneck": lambda g, x: g.dense(g.dense(x, 6, 1), 1, 6),
    "Gemm": lambda g, x: g.Gemm(x, g.normal(6, 6), g.normal(1, 6), alpha=0.5, beta=2.0, transB=1),
    "Gemm transA": lambda g, x: g.Gemm(g.Transpose(x), g.normal(6, 6), transA=1),
    "Gemm from the left": lambda g, x: g.Transpose(g.Gemm(g.normal(6, 6), x, transB=1)),
    "Gemm skip": lambda g, x: g.Gemm(g.Relu(x), g.normal(6, 6), x),
    "MatMul per row": lambda g, x: g.Flatten(g.dense(g.Reshape(x, [-1, 2, 3]), 3, 3)),
    "MatMul left": lambda g, x: g.Flatten(g.MatMul(g.normal(2, 2), g.Reshape(x, [0, 2, 3]))),
    "MatMul vector": lambda g, x: g.Add(x, g.Unsqueeze(g.MatMul(x, g.normal(6)), [1])),
    "Sub Div": lambda g, x: g.Div(g.Sub(g.normal(6), x), g.normal(6) ** 2 + 1),
    "Sum Mean": lambda g, x: g.Mean(g.Sum(x, g.Tanh(x), g.normal(6)), x),
    "gate": lambda g, x: g.Mul(g.Sigmoid(g.dense(x, 6, 6)), g.dense(x, 6, 6)),
    "Pow": lambda g, x: g.Pow(g.Add(g.Tanh(x), g.normal(6)), 2.0),
    "norm": lambda g, x: add_batch_norm(g, x, 6),
    "norm per channel": lambda g, x: g.Flatten(add_batch_norm(g, g.Reshape(x, [-1, 2, 3]), 2)),
    "Scaler": lambda g, x: g.Scaler(x, offset=g.normal(6).tolist(), scale=[0.5] * 6, **ML),
    "ReduceMean": lambda g, x: g.Sub(x, g.ReduceMean(x, [-1])),
    "ReduceSum": lambda g, x: g.Tile(
        g.ReduceSum(g.Reshape(x, [-1, 2, 3]), [1], keepdims=0), [1, 2]
    ),
    "Transpose": lambda g, x: g.Flatten(g.Transpose(g.Reshape(x, [-1, 2, 3]), perm=[0, 2, 1])),
    "Squeeze": lambda g, x: g.Squeeze(g.Unsqueeze(x, [1, 3]), [1, -1]),
    "Gather": lambda g, x: g.Gather(x, [5, 0, 0, -2, 1, 2], axis=1),
    "Slice": lambda g, x: g.Slice(x, [-1], [-100], [1], [-1]),
    "Split": lambda g, x: g.Concat(*g.Split(x, [2, 4], axis=1, outputs=2)[::-1], axis=-1),
    "Expand": lambda g, x: g.Expand(g.Slice(x, [1], [2], [1]), g.Shape(x)),
    "columns": lambda g, x: g.ArrayFeatureExtractor(x, [1, 0, 3, 3, 4, 5], **ML),
    "linear": lambda g, x: g.LinearRegressor(
        x, coefficients=g.normal(36).tolist(), intercepts=g.normal(6).tolist(), targets=6, **ML
    ),
    "zero": lambda g, x: g.Relu(g.Add(g.Mul(x, 0.0), g.normal(6))),
}
STEPS = {
    **{
        kind: lambda g, x, kind=kind: g.Cast(getattr(g, kind)(x, 0.0), to=FLOAT)
        for kind in ("Greater", "Less", "GreaterOrEqual", "LessOrEqual")
    },
    "Sign": lambda g, x: g.Sign(x),
    "Binarizer": lambda g, x: g.Binarizer(x, threshold=0.5, **ML),
    "Where": lambda g, x: g.Where(g.Not(g.Greater(x, g.normal(6))), -1.0, g.normal(6)),
    "Where of signals": lambda g, x: g.Where(g.Greater(x, 1.0), x, g.Tanh(x)),
    "Cast": lambda g, x: g.Cast(g.Cast(g.Cast(x, to=BOOL), to=INT64), to=FLOAT),
}


@pytest.mark.parametrize("name", SMOOTH | STEPS)
def test_operator_agrees_with_onnxruntime(name):
    g = OnnxGraphBuilder(opset=20)
    assert_matches_onnxruntime(g.model((SMOOTH | STEPS)[name](g, g.input("n", 6))))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(sorted(SMOOTH)),
            st.integers(1, 3),
            st.sampled_from(["none", "add", "concat"]),
        ),
        min_size=1,
        max_size=7,
    ),
    st.integers(0, 1000),
)
def test_random_graphs_agree_with_onnxruntime(steps, seed):
    g = OnnxGraphBuilder(opset=20, seed=seed)
    tensors = [g.Concat(g.input("n", 2, name="a"), g.input("n", 4, name="b"), axis=1)]
    for name, back, skip in steps:
        result, earlier = SMOOTH[name](g, tensors[-1]), tensors[-min(back, len(tensors))]
        if skip == "add":
            result = g.Add(result, earlier)
        if skip == "concat":
            result = g.dense(g.Concat(result, earlier, axis=1), 12, 6)
        tensors.append(result)
    assert_matches_onnxruntime(g.model(tensors[-1], tensors[len(steps) // 2]))


def add_tanh_gelu(g, x, cube):
    inner = g.Mul(g.Add(x, g.Mul(cube, 0.044715)), math.sqrt(2 / math.pi))
    return g.Mul(0.5, g.Mul(x, g.Add(1.0, g.Tanh(inner))))


@pytest.mark.parametrize(
    ("expected", "decompose"),
    [
        ("Silu", lambda g, x: g.Mul(x, g.Sigmoid(x))),
        ("Gelu", lambda g, x: g.Mul(g.Mul(x, g.Add(g.Erf(g.Div(x, g.Sqrt(2.0))), 1.0)), 0.5)),
        ("TanhGelu", lambda g, x: add_tanh_gelu(g, x, g.Pow(x, 3.0))),
        ("TanhGelu", lambda g, x: add_tanh_gelu(g, x, g.Mul(x, g.Mul(x, x)))),
        ("HardSwish", lambda g, x: g.Mul(x, g.HardSigmoid(x, alpha=1 / 6))),
        ("HardSwish", lambda g, x: g.Div(g.Mul(x, g.Clip(g.Add(x, 3.0), 0.0, 6.0)), 6.0)),
        ("Mish", lambda g, x: g.Mul(x, g.Tanh(g.Softplus(x)))),
        ("Elu", lambda g, x: g.Where(g.Greater(x, 0.0), x, g.Sub(g.Exp(x), 1.0))),
        ("Softsign", lambda g, x: g.Div(x, g.Add(g.Abs(x), g.CastLike(1, x)))),
        ("Softplus", lambda g, x: g.Where(g.Greater(x, 20.0), x, g.Softplus(x))),
        ("Relu", lambda g, x: g.Max(x, 0.0)),
        ("Threshold", lambda g, x: g.Cast(g.Greater(x, 0.0), to=FLOAT)),
    ],
)
def test_an_activation_decomposed_into_several_nodes_is_one_layer(expected, decompose):
    g = OnnxGraphBuilder()
    hidden = decompose(g, g.Mul(g.dense(g.input("n", 4), 4, 5), 2.0))
    assert get_activation_names(
        assert_matches_onnxruntime(g.model(g.dense(hidden, 5, 3)), tolerance=1e-5)
    ) == [expected]


def test_a_curve_that_differs_only_near_zero_is_not_taken_for_a_relu():
    g = OnnxGraphBuilder()
    x = g.input("n", 1)
    proto = g.model(g.Mul(g.Where(g.Greater(x, 1e-3), x, 0.0), 1e3))
    assert_matches_onnxruntime(proto, rows=np.array([[5e-4], [2e-3]]))


def test_swish():
    g = OnnxGraphBuilder(opset=24)
    network = load_model(g.model(g.Swish(g.input("n", 1), alpha=2.0))).network
    assert network(np.array([[1.0]]))[0, 0] == pytest.approx(1 / (1 + math.exp(-2)))


def evaluate_rows(proto, rows):
    return load_model(proto).network(np.array(rows, np.float32)).tolist()


def test_gemm_attributes():
    g = OnnxGraphBuilder()
    x, weights = g.input("n", 2), [[1.0, 2.0], [3.0, 4.0]]
    assert evaluate_rows(g.model(g.Gemm(x, weights, transB=1)), [[1, 0]]) == [[1, 3]]
    scaled = g.Gemm(x, weights, [1.0, 1.0], transB=1, alpha=2.0, beta=10.0)
    assert evaluate_rows(g.model(scaled), [[1, 0]]) == [[12, 16]]


def test_flatten_keeps_channels_together():
    g = OnnxGraphBuilder()
    total = g.MatMul(g.Flatten(g.input("n", 2, 2)), [[1.0], [10.0], [100.0], [1000.0]])
    assert evaluate_rows(g.model(total), [[1, 2, 3, 4]]) == [[4321]]


def test_sign_of_zero_is_zero():
    g = OnnxGraphBuilder()
    assert evaluate_rows(g.model(g.Sign(g.input("n", 3))), [[-2, 0, 2]]) == [[-1, 0, 1]]


@pytest.mark.parametrize(("gain", "expected"), [(-2.0, [1, 1, 1, 0, 0]), (0.0, [1] * 5)])
def test_batch_norm_with_a_negative_or_zero_gain(gain, expected):
    g = OnnxGraphBuilder()
    normal = g.BatchNormalization(g.input("n", 1), [gain], [1.0], [1.0], [1.0])
    proto = g.model(g.Cast(g.Greater(normal, 0.0), to=FLOAT))
    assert np.ravel(evaluate_rows(proto, [[-1], [0], [1], [2], [3]])).tolist() == expected


@pytest.mark.parametrize(("middle", "expected"), [(2, ["Identity"]), (16, [])])
def test_two_matrices_merge_only_if_that_saves_weights(middle, expected):
    g = OnnxGraphBuilder()
    proto = g.model(g.dense(g.dense(g.input("n", 16), 16, middle), middle, 16))
    assert get_activation_names(assert_matches_onnxruntime(proto)) == expected


def test_products_of_selections_make_a_quadratic_adder():
    g = OnnxGraphBuilder()
    x = g.Mul(g.Sub(g.input("n", 3), g.normal(3)), g.normal(3))
    products = g.Mul(g.Gather(x, [0, 0, 2, 1], axis=1), g.Gather(x, [0, 1, 1, 0], axis=1))
    model = assert_matches_onnxruntime(
        g.model(g.Gemm(g.Concat(x, products, axis=1), g.normal(7, 2)))
    )
    (layer,) = model.network.layers
    assert layer.products.left.tolist() == [0, 0, 1]
    assert layer.products.right.tolist() == [0, 1, 2]


def test_a_skip_connection_is_a_second_source():
    g = OnnxGraphBuilder()
    first = g.Relu(g.dense(g.input("n", 4), 4, 4))
    model = assert_matches_onnxruntime(
        g.model(g.dense(g.Add(first, g.Tanh(g.dense(first, 4, 4))), 4, 2))
    )
    assert [layer.sources for layer in model.network.layers] == [(0,), (1,), (1, 2)]
