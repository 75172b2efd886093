import json
import re

import numpy as np
import onnx
import pytest
from onnx import helper

from binsum.quant.exporting import export_onnx
from binsum.quant.graph.activations import Threshold
from binsum.quant.graph.layers import Layer, LayeredNetwork
from binsum.quant.graph.model import Model
from binsum.quant.graph.vertices import Adder, Products
from binsum.quant.importers import load_model
from binsum.support.errors import BinsumError
from tests.quant.importers.graphs import (
    INT64,
    OnnxGraphBuilder,
    assert_matches_onnxruntime,
    run_onnxruntime,
)


def add_perceptron(g, x):
    return g.dense(g.Relu(g.dense(x, 6, 5)), 5, 3)


@pytest.mark.parametrize("opset", range(7, onnx.defs.onnx_opset_version() + 1))
def test_every_opset_gives_the_same_network(opset):
    def build_export(opset):
        g = OnnxGraphBuilder(opset)
        x = g.input("n", 2, 4)
        x = g.Slice(x, [1], [4], [2]) if opset > 9 else g.Slice(x, starts=[1], ends=[4], axes=[2])
        x = g.Unsqueeze(x, [1]) if opset > 12 else g.Unsqueeze(x, axes=[1])
        x = g.Clip(x, -1.0, 2.0) if opset > 10 else g.Clip(x, min=-1.0, max=2.0)
        return g.model(g.Softmax(add_perceptron(g, g.Dropout(g.Flatten(x)))))

    rows = np.random.default_rng(0).normal(size=(5, 8))
    expected = assert_matches_onnxruntime(build_export(min(opset, 21))).network(rows)
    assert np.array_equal(load_model(build_export(opset)).network(rows), expected)


def test_an_older_opset_is_rejected():
    g = OnnxGraphBuilder(6)
    with pytest.raises(BinsumError, match="older than 7"):
        load_model(g.model(g.Add(g.input(1, 2, 2), [10.0, 20.0], broadcast=1, axis=1)))


def test_a_constant_as_long_as_the_batch_does_not_multiply_the_outputs():
    g = OnnxGraphBuilder()
    with pytest.raises(BinsumError, match="batch of 1"):
        load_model(g.model(g.Add(g.input(50_000, 2), np.ones((50_000, 2)))))


def test_binsums_own_exports_survive_a_round_trip():
    random = np.random.default_rng(0)

    def make_adder(*shape):
        return Adder(*(random.normal(size=x).astype(np.float32) for x in (shape, shape[1])))

    first = Layer((0,), make_adder(5, 4), Threshold(), Products([0, 1], [2, 1]))
    layers = [first, Layer((0, 1), make_adder(8, 2), None, Products([0], [5]))]
    model = Model(LayeredNetwork(3, layers), (3,), True, ("no", "yes"), ("a", "b", "c"))
    again = load_model(export_onnx(model))
    assert (again.labels, again.input_names) == (model.labels, model.input_names)
    for before, after in zip(layers, again.network.layers, strict=True):
        assert (after.sources, type(after.activation)) == (before.sources, type(before.activation))
        assert np.array_equal(after.adder.weights, before.adder.weights)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 1e-2), (np.float64, 1e-5)])
def test_other_precisions(dtype, tolerance):
    g = OnnxGraphBuilder(dtype=dtype)
    assert_matches_onnxruntime(g.model(add_perceptron(g, g.input("n", 6))), tolerance=tolerance)


def add_view(g, x):
    size = g.Unsqueeze(g.Gather(g.Shape(x), 0), [0])
    return g.Reshape(x, g.Concat(size, g.Constant(value_ints=[-1]), axis=0))


@pytest.mark.parametrize(
    ("shape", "flatten", "sample"),
    [
        (("n", 2, 3), add_view, (2, 3)),
        ((None, 2, 3), lambda g, x: g.Reshape(x, [-1, 6]), (2, 3)),
        ((789_444, 2, 3), add_view, (2, 3)),
        ((789_444, 2, 3), lambda g, x: g.Reshape(x, [789_444, 6]), (2, 3)),
        ((4, 2, 3), lambda g, x: g.Flatten(g.Reshape(g.Reshape(x, [8, 3]), [4, 6])), (2, 3)),
        ((6,), lambda g, x: x, (6,)),
        ((2, 3), lambda g, x: g.Reshape(x, [6]), (2, 3)),
    ],
)
def test_every_kind_of_batch_is_the_same_as_flatten(shape, flatten, sample):
    g, plain = OnnxGraphBuilder(), OnnxGraphBuilder()
    model = load_model(g.model(add_perceptron(g, flatten(g, g.input(*shape)))))
    expected = plain.model(add_perceptron(plain, plain.Flatten(plain.input("n", 2, 3))))
    rows = g.normal(5, 6)
    assert model.input_shape == sample
    np.testing.assert_allclose(model.network(rows), run_onnxruntime(expected, rows), atol=1e-5)


def test_weights_in_a_second_file(tmp_path):
    g = OnnxGraphBuilder()
    proto, rows = g.model(add_perceptron(g, g.input("n", 6))), g.normal(5, 6)
    expected, path = run_onnxruntime(proto, rows), tmp_path / "net.onnx"
    onnx.save(proto, path, save_as_external_data=True, location="net.onnx.data", size_threshold=0)
    np.testing.assert_allclose(load_model(path).network(rows), expected, atol=1e-5)
    with pytest.raises(BinsumError, match="second file"):
        load_model(onnx.load(path, load_external_data=False))
    (tmp_path / "net.onnx.data").unlink()
    with pytest.raises(BinsumError, match=r"net\.onnx\.data"):
        load_model(str(path))


def test_local_functions_are_inlined():
    g = OnnxGraphBuilder()
    proto = g.model(g.Block(g.input("n", 3), domain="local"))
    body = [helper.make_node("Relu", ["a"], ["b"])]
    proto.functions.append(
        helper.make_function("local", "Block", ["a"], ["b"], body, proto.opset_import)
    )
    proto.opset_import.append(helper.make_opsetid("local", 1))
    assert_matches_onnxruntime(proto)


@pytest.mark.parametrize(
    "end",
    [
        lambda g, z: [g.Softmax(z)],
        lambda g, z: [g.LogSoftmax(z, axis=1)],
        lambda g, z: [g.Identity(g.Log(g.Softmax(z)))],
        lambda g, z: [g.Cast(g.ArgMax(z, axis=1, keepdims=0), to=INT64)],
        lambda g, z: [z, g.Softmax(g.Identity(z)), g.ArgMax(z, axis=-1)],
        lambda g, z: [g.Reshape(g.Softmax(z), g.Shape(z))],
    ],
)
def test_a_classifiers_postprocessing_is_dropped_with_a_note(end):
    g = OnnxGraphBuilder()
    model = load_model(g.model(*end(g, g.input("n", 3))))
    assert model.classifier
    assert "dropped" in model.notes[0]
    assert model.network(np.array([[100.0, 101, -100]])).tolist() == [[100, 101, -100]]


def test_labels_come_from_a_lookup_behind_the_argmax():
    g = OnnxGraphBuilder()
    labels = np.array(["<b>", "é", "a,b"], object)
    model = load_model(g.model(g.Gather(labels, g.ArgMax(g.input("n", 3), axis=1))))
    assert model.labels == ("<b>", "é", "a,b")


def test_inputs_of_one_value_each_give_their_names():
    g = OnnxGraphBuilder()
    proto = g.model(g.Sub(g.input("n", 1, name="age"), g.input("n", 1, name="mass")))
    assert assert_matches_onnxruntime(proto).input_names == ("age", "mass")


def test_names_come_from_the_metadata_unless_it_is_malformed():
    g = OnnxGraphBuilder()
    proto = g.model(g.Softmax(g.input("n", 2)))
    helper.set_model_props(proto, {"labels": json.dumps(["no", "yes"]), "input_names": '["a","b"]'})
    model = load_model(proto)
    assert (model.labels, model.input_names) == (("no", "yes"), ("a", "b"))
    helper.set_model_props(proto, {"labels": "no yes", "input_names": '["input_1"]'})
    model = load_model(proto)
    assert (model.labels, model.input_names) == (None, None)
    assert load_model(model) is model


def test_nodes_that_are_used_wrongly_are_named_with_the_unsupported_ones():
    g = OnnxGraphBuilder()
    x = g.Pow(g.Sin(g.dense(g.input("n", 3), 3, 4)), 3.0)
    x = g.Cos(g.Div(g.dense(x, 4, 4), x))
    with pytest.raises(BinsumError) as caught:
        load_model(g.model(x))
    message = str(caught.value)
    assert re.findall(r"\((\w+)\)", message) == ["Sin", "Cos", "Pow", "Div"]
    assert "the exponent must be 1 or 2" in message


def test_every_unsupported_node_is_named_at_once():
    g = OnnxGraphBuilder()
    x = g.LpPool(g.ConvTranspose(g.input("n", 1, 4), g.Quant(g.normal(1, 1, 2), domain="qonnx")))
    with pytest.raises(BinsumError) as caught:
        load_model(g.model(g.Relu(g.Softmax(g.Cos(x)))))
    for part in ("'quant0'", "'convtranspose1'", "'lppool2'", "'cos3'", "'softmax4'", "plain conv"):
        assert part in str(caught.value)
    assert "relu" not in str(caught.value)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: [g.Div(1.0, x)], r"(?s)'div0'.*must be a constant"),
        (lambda g, x: [g.Pow(x, 3.0)], "exponent"),
        (lambda g, x: [g.Cast(x, to=INT64)], "rounds"),
        (lambda g, x: [g.MatMul(x, g.Transpose(x))], "must be a constant"),
        (lambda g, x: [g.MatMul(x, g.normal(5, 2))], r"\(1, 4\).*\(5, 2\)"),
        (lambda g, x: [g.Dropout(x, 0.5, True)], "training mode"),
        (lambda g, x: [g.BatchNormalization(x, *np.ones((4, 4)), training_mode=1)], "training"),
        (lambda g, x: [g.Softmax(x, axis=0)], "axis"),
        (lambda g, x: [g.Softmax(g.Reshape(x, [-1, 2, 2]))], "axis"),
        (lambda g, x: [g.Softmax(x), g.Relu(x)], "other outputs"),
        (lambda g, x: [g.Sub(x, g.ReduceMean(x, [0]))], "across the batch"),
        (lambda g, x: [g.Add(x, g.RandomNormal(shape=[4]))], "RandomNormal"),
        (lambda g, x: [g.Mul(x, np.nan)], "NaN"),
        (lambda g, x: [g.Div(x, 0.0)], "divides by zero"),
        (lambda g, x: [g.Add(x, "nowhere")], "nowhere"),
        (lambda g, x: [g.Add(x, g.input("n", "length", name="y"))], "size of its input 'y'"),
        (lambda g, x: [g.Add(x, g.ConstantOfShape([10**6, 10**6]))], "limit is 20,000,000"),
    ],
)
def test_invalid_inputs_are_rejected(build, message):
    g = OnnxGraphBuilder()
    with pytest.raises(BinsumError, match=message):
        load_model(g.model(*build(g, g.input("n", 4))))


def test_files_that_are_no_model(tmp_path):
    g = OnnxGraphBuilder()
    content = g.model(add_perceptron(g, g.input("n", 6))).SerializeToString()
    path = tmp_path / "model.onnx"
    with pytest.raises(BinsumError, match="No such file"):
        load_model(path)
    for invalid in (b"", b"PK\x03\x04 a zip", b"a,b\n1,2\n", content[: len(content) // 2]):
        path.write_bytes(invalid)
        with pytest.raises(BinsumError, match=r"torch\.onnx\.export"):
            load_model(path)
    with pytest.raises(BinsumError, match="dict is not a model"):
        load_model({})


def test_a_damaged_file_imports_or_is_rejected_but_never_crashes(tmp_path):
    g = OnnxGraphBuilder()
    proto = g.model(g.Softmax(add_perceptron(g, add_view(g, g.input("n", 2, 3)))))
    content, rejected_count = proto.SerializeToString(), 0
    for index in range(0, len(content), 2):
        damaged = bytearray(content)
        damaged[index] ^= 1 << (index // 2 % 8)
        (tmp_path / "model.onnx").write_bytes(damaged)
        try:
            load_model(tmp_path / "model.onnx")
        except BinsumError:
            rejected_count += 1
    assert rejected_count
