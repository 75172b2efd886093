"""Layers carry the source model's names from the importer to the report."""

import json

import numpy as np
import onnx
import pytest
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline

import binsum
from binsum.explaining import explain
from binsum.quant.importers import load_model
from binsum.training import train
from tests.quant.methods.exact.quantized import QuantizedGraphBuilder


def generate_rows(*shape):
    return np.random.default_rng(0).normal(size=(600, *shape)).astype(np.float32)


def set_node_name(graph, name, tensor):
    graph.nodes[-1].name = name
    return tensor


def add_dense(graph, name, tensor, weights):
    return set_node_name(graph, name, graph.MatMul(tensor, weights))


def build_model(*, convolutional=False, quantized=False):
    """Return a model whose layers are ``first`` and ``last``, and rows for it."""
    graph = QuantizedGraphBuilder()

    def quantize_tensor(tensor, scale):
        return graph.add_quantizer(tensor, scale, 4) if quantized else tensor

    def draw_weights(*shape):
        return quantize_tensor(graph.normal(*shape), 0.25)

    shape = (1, 6, 6) if convolutional else (5,)
    tensor = quantize_tensor(graph.input("rows", *shape), 0.5)
    if convolutional:
        tensor = set_node_name(graph, "first", graph.Conv(tensor, draw_weights(4, 1, 3, 3)))
        tensor = quantize_tensor(graph.Relu(tensor), 0.7)
        tensor = graph.Flatten(graph.GlobalAveragePool(tensor))
    else:
        tensor = graph.Relu(add_dense(graph, "first", tensor, draw_weights(5, 4)))
        tensor = quantize_tensor(tensor, 0.7)
    return graph.model(add_dense(graph, "last", tensor, draw_weights(4, 3))), generate_rows(*shape)


def compile_layer_names(model, rows, directory, **options):
    """Return the name and the neuron count of each layer in the report."""
    binsum.compile(model, rows, directory / "build", effort="low", **options)
    layers = json.loads((directory / "build" / "report.json").read_text())["layers"]
    return [(layer.get("name"), layer["neurons"]) for layer in layers]


def import_layer_names(model):
    return [layer.name for layer in load_model(model).network.layers]


@pytest.mark.parametrize("convolutional", [False, True])
@pytest.mark.parametrize("method", ["priced", "round", "exact"])
def test_report_has_the_source_names(method, convolutional, tmp_path):
    model, rows = build_model(convolutional=convolutional, quantized=method == "exact")
    options = {"exact": True} if method == "exact" else {"method": method, "task": "regress"}
    layers = compile_layer_names(model, rows, tmp_path, **options)
    assert [name for name, _ in layers if name] == ["first", "last"]
    assert layers[0][0] == "first"
    assert dict(layers)["last"] == 3
    assert "first" not in (tmp_path / "build" / "design.json").read_text().replace("firsts", "")


def test_a_removed_layer_does_not_pass_its_name_to_another(tmp_path):
    graph = QuantizedGraphBuilder()
    inputs = graph.input("rows", 5)
    hidden = graph.Relu(add_dense(graph, "constant", inputs, np.zeros((5, 2))))
    hidden = graph.Concat(hidden, inputs, axis=1)
    model = graph.model(add_dense(graph, "last", hidden, graph.normal(7, 3)))
    assert compile_layer_names(model, generate_rows(5), tmp_path, method="round") == [("last", 3)]


def test_the_sum_of_squares_of_a_detector_has_no_name(tmp_path):
    graph = QuantizedGraphBuilder()
    basis = np.array([[1.0, 1, 0, 0], [0, 0, 1, 1]])
    hidden = graph.Relu(add_dense(graph, "encoder", graph.input("rows", 4), basis.T / 2))
    model = graph.model(add_dense(graph, "decoder", hidden, basis))
    rows = abs(generate_rows(2)) @ basis + generate_rows(4) / 20
    options = {"method": "round", "output": "error", "max_drop": 5}
    layers = compile_layer_names(model, rows, tmp_path, **options)
    assert layers == [("encoder", 2), ("decoder", 4), (None, 1)]


@pytest.mark.parametrize(
    ("node_name", "expected"), [("a", "a + b"), ("", "c0 + b"), ("a\n", "'a\\n' + b")]
)
def test_merged_layers_have_both_names(node_name, expected):
    graph = QuantizedGraphBuilder()
    tensor = add_dense(graph, node_name, graph.input("rows", 3), graph.normal(3, 8))
    model = graph.model(add_dense(graph, "b", tensor, graph.normal(8, 2)))
    assert import_layer_names(model) == [expected]


def test_a_flattened_image_keeps_the_name_of_its_dense_layer():
    graph = QuantizedGraphBuilder()
    tensor = graph.Conv(graph.input("rows", 1, 6, 6), graph.normal(2, 1, 3, 3))
    tensor = graph.Relu(set_node_name(graph, "edges", tensor))
    tensor = graph.Flatten(graph.MaxPool(tensor, kernel_shape=[2, 2], strides=[2, 2]))
    model = graph.model(add_dense(graph, "head", tensor, graph.normal(8, 3)))
    assert import_layer_names(model) == ["edges", "head"]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_estimators_and_trained_models_have_default_names(tmp_path):
    rows = generate_rows(3)
    labels = rows.argmax(axis=1)
    perceptron = MLPClassifier((4, 4), max_iter=2, random_state=0).fit(rows, labels)
    assert import_layer_names(perceptron) == ["hidden_1", "hidden_2", "output"]
    pipeline = make_pipeline(PCA(3), LogisticRegression()).fit(rows, labels)
    assert import_layer_names(pipeline) == ["PCA + LogisticRegression"]
    train((rows, labels), tmp_path / "model.onnx", hidden=(4,), steps=10)
    onnx.checker.check_model(tmp_path / "model.onnx")
    assert import_layer_names(tmp_path / "model.onnx") == ["hidden_1", "output"]


def test_explanation_names_the_layer_of_a_dead_neuron():
    graph = QuantizedGraphBuilder()
    weights = graph.normal(2, 3) * [1, 0, 1]
    hidden = graph.Relu(add_dense(graph, "first", graph.input("rows", 2), weights))
    model = graph.model(add_dense(graph, "last", hidden, graph.normal(3, 2)))
    explanation = explain(model, generate_rows(2))
    assert "1 in layer 1 (first)" in str(explanation)
    assert json.loads(explanation.to_json())["layer_names"] == ["first"]
