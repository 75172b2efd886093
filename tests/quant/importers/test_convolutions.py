from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binsum.explaining import explain
from binsum.quant.contrasting import Contrasting
from binsum.quant.cutting import remove_dead_neurons
from binsum.quant.data.formats import choose_input_fields
from binsum.quant.design import Grid
from binsum.quant.exporting import export_onnx
from binsum.quant.graph.checking import check_rule
from binsum.quant.graph.spatial import PixelsVertex, PoolVertex, WindowVertex
from binsum.quant.importers import load_model
from binsum.quant.problem import Rows
from binsum.quant.problem_loading import load_problem
from binsum.quant.significance import significance
from binsum.support.errors import BinsumError
from tests.images import make_random_geometry
from tests.quant.importers.convolutional import build_random_cnn
from tests.quant.importers.graphs import (
    OnnxGraphBuilder,
    assert_matches_onnxruntime,
    get_activation_names,
    run_onnxruntime,
)


@settings(max_examples=250)
@given(st.integers(0, 2**32))
def test_random_exports_equal_onnxruntime(seed):
    assert assert_matches_onnxruntime(build_random_cnn(seed)).network.positions > 1


@given(st.integers(0, 2**32))
def test_the_rules_of_the_vertices(seed):
    draw, random = Random(seed), np.random.default_rng(seed)
    grid = Grid(draw.choice([1, 4]), 5)
    geometry, image = make_random_geometry(draw, grid), random.normal(size=(2 * grid.positions, 3))
    check_rule(PixelsVertex(grid, random.permutation(3 * grid.positions)), image.reshape(2, -1))
    check_rule(WindowVertex(geometry, random.normal(size=3)), image[:, :1], image[:, 1:])
    if not geometry.padded:
        check_rule(PoolVertex(geometry, "sum"), image)
    if (geometry.tap_positions >= 0).any(axis=0).all():
        check_rule(PoolVertex(geometry, "maximum"), image)


def evaluate_row(proto, *row):
    return assert_matches_onnxruntime(proto).network(np.array([row], float)).ravel().tolist()


def test_flatten_order():
    g = OnnxGraphBuilder()
    x = g.Conv(g.input("n", 2, 2), np.eye(2)[:, :, None])
    proto = g.model(g.MatMul(g.Flatten(g.Relu(x)), [[1.0], [10.0], [100.0], [1000.0]]))
    assert evaluate_row(proto, 1, 2, 3, 4) == [4321]


def test_padding_is_zero_although_the_signal_has_an_offset():
    g = OnnxGraphBuilder()
    signs = g.Sub(g.Mul(g.input("n", 1, 3, 3), 2.0), 1.0)
    proto = g.model(g.Conv(signs, np.ones((1, 1, 3, 3)), pads=[1] * 4))
    assert evaluate_row(proto, *[1] * 9) == [4, 6, 4, 6, 9, 6, 4, 6, 4]


@pytest.mark.parametrize(("gain", "expected"), [(-1.0, -1), (0.0, 0), (2.0, 6)])
def test_the_gain_of_batch_normalization_before_a_maximum(gain, expected):
    g = OnnxGraphBuilder()
    x = g.Relu(g.input("n", 2, 2))
    x = g.BatchNormalization(x, [gain, 1.0], [0.0] * 2, [0.0] * 2, [1.0] * 2, epsilon=0.0)
    assert evaluate_row(g.model(g.MaxPool(x, kernel_shape=[2])), 1, 3, 1, 3) == [expected, 3]


def add_normalization(g, x, channels):
    return g.BatchNormalization(x, *g.normal(3, channels), np.ones(channels))


def test_the_usual_blocks_are_one_layer_each():
    g = OnnxGraphBuilder()
    x = g.Transpose(g.Div(g.Sub(g.input("n", 9, 9, 2), [1.0, 2.0]), 3.0), perm=[0, 3, 1, 2])
    x = add_normalization(g, g.Conv(g.Pad(x, [0, 0, 1, 1] * 2), g.normal(3, 2, 3, 3)), 3)
    x = g.MaxPool(g.Pad(g.Relu(x), [0, 0, 1, 0] * 2), kernel_shape=[2, 2])
    x = add_normalization(g, g.Conv(x, g.normal(4, 3, 3, 3), g.normal(4), auto_pad="SAME_UPPER"), 4)
    x = g.Tanh(g.MaxPool(x, kernel_shape=[3, 3], strides=[3, 3]))
    x = g.ReduceMean(
        g.Relu(g.Conv(add_normalization(g, x, 4), g.normal(5, 4, 2, 2), pads=[1] * 4)), [2, 3]
    )
    x = g.Conv(x, g.normal(3, 5, 3, 3), pads=[1] * 4)
    model = assert_matches_onnxruntime(g.model(g.Softmax(g.Flatten(x))))
    assert get_activation_names(model) == ["Relu", "Tanh", "Relu"]
    layers = model.network.layers
    assert [layer.pool.operation for layer in layers[:3]] == ["maximum", "maximum", "sum"]
    assert layers[1].window.geometry.grid == (9, 7)
    assert layers[0].pixels.table[1].tolist() == [2, 3]


def test_a_set_is_a_sequence():
    g = OnnxGraphBuilder()
    x = g.ReduceMax(g.Relu(g.dense(g.input("n", 6, 3), 3, 4)), [1], keepdims=0)
    model = assert_matches_onnxruntime(g.model(g.dense(x, 4, 2)))
    assert [layer.adder.weights.shape for layer in model.network.layers] == [(3, 4), (4, 2)]


def test_branches_of_several_sizes_and_on_some_channels():
    g = OnnxGraphBuilder()
    left, right = g.Split(g.input("n", 6, 2), axis=2, num_outputs=2, outputs=2)
    left, right = (g.Transpose(x, perm=[0, 2, 1]) for x in (left, right))
    parts = g.Relu(g.Conv(left, g.normal(2, 1, 3))), g.GlobalMaxPool(right), right
    assert_matches_onnxruntime(g.model(g.dense(g.Concat(*map(g.Flatten, parts), axis=1), 15, 2)))


def test_convolutions_of_one_position_are_dense():
    g = OnnxGraphBuilder()
    x = g.Relu(g.Conv(g.input("n", 3, 1), g.normal(4, 3, 3), pads=[1, 1]))
    assert assert_matches_onnxruntime(g.model(g.GlobalMaxPool(x))).network.positions == 1


@pytest.mark.parametrize(
    ("before", "message"),
    [
        (lambda g, x: g.Reshape(g.Relu(g.dense(g.Flatten(x), 8, 8)), [-1, 2, 4]), "not one image"),
        (lambda g, x: g.Add(x, g.normal(4)), "not computed alike at each position"),
        (lambda g, x: g.Pad(x, [0, 0, 1] * 2, mode="reflect"), "not one image"),
        (lambda g, x: g.Pad(x, [0, 0, 1] * 2, 5.0), "padded with several values"),
        (lambda g, x: g.MaxPool(g.Pad(x, [0, 0, 1] * 2), kernel_shape=[2]), "can be a maximum"),
        (lambda g, x: g.Mul(x, g.Sigmoid(g.GlobalAveragePool(x))), "multiplies two signals"),
        (lambda g, x: g.MaxPool(x, kernel_shape=[5]), "larger than its padded image"),
        (lambda g, x: g.Reshape(x, [1, 2, 1, 2, 2]), "not over one sequence or one image"),
    ],
)
def test_what_cannot_stream_is_rejected(before, message):
    g = OnnxGraphBuilder()
    x = g.Conv(before(g, g.input("n", 2, 4)), g.normal(1, 2, 2), pads=[1, 0])
    with pytest.raises(BinsumError, match=message):
        load_model(g.model(x))


def build_padded_export():
    g = OnnxGraphBuilder()
    return g.model(g.Conv(g.input("n", 2, 4), g.normal(1, 2, 3), pads=[1, 1]))


def test_normalization_moves_the_padding_and_each_channel_has_one_format():
    rows = np.random.default_rng(0).integers(0, 200, (20, 8)).astype(np.float32)
    rows[0, 5] = -1
    model = load_model(build_padded_export())
    problem = load_problem(model, rows, input_mean=[100, 50], input_std=[2, 4])[0]
    expected = run_onnxruntime(
        build_padded_export(), (rows - np.repeat([100, 50], 4)) / np.repeat([2, 4], 4)
    )
    np.testing.assert_allclose(problem.network(rows), expected, atol=1e-3)
    assert [field.bits for field in choose_input_fields(problem, None)] == [8] * 4 + [16] * 4
    with pytest.raises(BinsumError, match="one for each channel"):
        load_problem(model, rows, input_mean=np.arange(8))


@pytest.mark.parametrize(
    "operation",
    [
        lambda model, rows: export_onnx(model),
        lambda model, rows: explain(model, rows),
        lambda model, rows: remove_dead_neurons(model.network),
        lambda model, rows: significance(model.network, rows),
        lambda model, rows: Contrasting(model.network, Rows(rows), False),
    ],
)
def test_dense_only_operations_reject_a_convolution(operation):
    with pytest.raises(BinsumError, match="takes only dense networks"):
        operation(load_model(build_padded_export()), np.ones((4, 8)))
