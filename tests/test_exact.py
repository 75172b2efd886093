"""``compile --exact``, from a file to verified Verilog."""

import numpy as np
import onnx
import pytest

import binsum
from binsum import BinsumError
from tests.quant.importers.graphs import run_onnxruntime
from tests.quant.methods.exact.quantized import QuantizedGraphBuilder

ROWS = np.random.default_rng(0).normal(size=(200, 20))


def build_dense_graph(g):
    """Its quantizers become a clip, a tie-breaking shift, a product, a table and thresholds."""
    x = g.add_quantizer(g.input("n", 3), 0.25, 4, narrow=1)
    total = g.MatMul(x, g.add_quantizer(g.normal(3, 2), 0.125, 5))
    normal = g.BatchNormalization(total, [-1.3, 0.0], [0.2, 1.0], [0.1, 0.0], [1.0, 1.0])
    hidden = [
        g.add_quantizer(g.Relu(total), 0.25, 4, signed=0),
        g.add_quantizer(normal, 0.25, 4),
        g.add_bipolar_quantizer(normal),
    ]
    hidden.append(g.add_quantizer(g.Abs(x), 0.5, 3))
    scores = g.MatMul(g.Concat(*hidden, axis=1), g.add_quantizer(g.normal(9, 3), 0.5, 3))
    return g.Softmax(g.Add(scores, [0.0, 0.01, 0.3]))


def build_convolutional_graph(g):
    x = g.Conv(
        g.add_bipolar_quantizer(g.input("n", 1, 4, 5)),
        g.add_bipolar_quantizer(g.normal(2, 1, 3, 3)),
        pads=[1] * 4,
    )
    x = g.add_quantizer(g.MaxPool(g.Mul(x, -1.0), kernel_shape=[2, 2], strides=[2, 2]), 2.0, 4)
    return g.Softmax(g.MatMul(g.Flatten(x), g.add_quantizer(g.normal(8, 3), 0.5, 3)))


def build_unquantized_input(g):
    return g.MatMul(g.input("n", 3), g.add_quantizer(g.normal(3, 1), 0.125, 5))


def build_both_graphs(build):
    return [g.model(build(g)) for g in (QuantizedGraphBuilder(), QuantizedGraphBuilder(True))]


@pytest.mark.parametrize(
    ("build", "inputs", "options"),
    [
        (build_dense_graph, 3, {}),
        (build_dense_graph, 3, {"interval": 400}),
        (build_convolutional_graph, 20, {}),
    ],
)
def test_an_exact_build_needs_no_rows_and_verifies(tmp_path, build, inputs, options):
    qonnx_proto, standard_proto = build_both_graphs(build)
    onnx.save(qonnx_proto, tmp_path / "model.onnx")
    result = binsum.compile(
        tmp_path / "model.onnx", None, tmp_path / "build", exact=True, **options
    )
    assert any("codes of the model's own input quantizer" in note for note in result.report.notes)
    rows = ROWS[:, :inputs]
    classes = binsum.predict(result.path, rows).astype(int)
    assert np.array_equal(classes, run_onnxruntime(standard_proto, rows).argmax(axis=1))
    assert binsum.verify(result.path, rows).vectors >= len(rows)


def test_raw_bytes_are_quantized_in_hardware_and_rows_are_scored(tmp_path):
    qonnx_proto, standard_proto = build_both_graphs(build_dense_graph)
    rows = np.random.default_rng(0).integers(256, size=(200, 3))
    labels = np.array(["a", "b", "c"])[
        run_onnxruntime(standard_proto, (rows - 128) / 64).argmax(axis=1)
    ]
    options = {"exact": True, "input_format": "u8", "input_mean": 128, "input_std": 64}
    result = binsum.compile(qonnx_proto, None, tmp_path, test=(rows, labels), **options)
    assert not any("codes" in note for note in result.report.notes)
    assert {(field.bits, field.scale) for field in result.design.inputs} == {(8, 1)}
    assert result.report.test.scores.binarized == 100


def test_an_unquantized_input_takes_a_format_or_rows(tmp_path):
    qonnx_proto, standard_proto = build_both_graphs(build_unquantized_input)
    with pytest.raises(BinsumError, match="--input-format"):
        binsum.compile(qonnx_proto, None, tmp_path, exact=True)
    rows = np.rint(ROWS[:, :3] * 16) / 16
    for data, given in ((None, "s8.4"), (rows, None)):
        binsum.compile(qonnx_proto, data, tmp_path, exact=True, input_format=given)
        assert np.array_equal(
            binsum.predict(tmp_path, rows).ravel(), run_onnxruntime(standard_proto, rows).ravel()
        )


def test_softmax_is_dropped_and_a_tie_goes_to_the_lowest_class(tmp_path):
    g = QuantizedGraphBuilder()
    proto = g.model(g.Softmax(g.input("n", 3)))
    result = binsum.compile(proto, None, tmp_path, exact=True, input_format="s8")
    assert binsum.predict(tmp_path, np.array([[100, 101, -100], [3, 7, 7]])).tolist() == ["1", "1"]
    assert "Softmax was dropped" in result.report.notes[0]


@pytest.mark.parametrize("select_last_index", [0, 1])
def test_a_tie_goes_to_the_class_that_the_model_selects(tmp_path, select_last_index):
    g = QuantizedGraphBuilder()
    scores = g.Add(g.Mul(g.input("n", 4), [1.0, 2, 1, 1]), [0.0, 0, 0.5, 0])
    proto = g.model(g.ArgMax(scores, axis=1, select_last_index=select_last_index))
    rows = np.mgrid[-2:2, -2:2, -2:2, -2:2].reshape(4, -1).T
    design = binsum.compile(proto, None, tmp_path, exact=True, input_format="s2").design
    assert design.output.names == ("0", "1", "2", "3")
    assert np.array_equal(design.evaluate(rows), run_onnxruntime(proto, rows))


@pytest.mark.parametrize(("dtype", "bits", "signed"), [("i1", 8, True), ("u2", 16, False)])
def test_an_integer_input_gives_the_port_format(tmp_path, dtype, bits, signed):
    g = QuantizedGraphBuilder(dtype=dtype)
    x = g.input("n", 3)
    g.dtype = np.dtype(np.float32)
    x = g.DequantizeLinear(x, 0.25, np.array(5, dtype))
    proto = g.model(g.MatMul(x, np.array([[1.0], [-2], [3]])))
    design = binsum.compile(proto, None, tmp_path, exact=True).design
    assert {(x.bits, x.signed, x.scale, x.offset) for x in design.inputs} == {(bits, signed, 1, 0)}
    rows = g.random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (50, 3))
    assert np.array_equal(design.decode(design.scores(rows)), run_onnxruntime(proto, rows))
