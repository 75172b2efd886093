"""Graphs whose meaning is easy to lose: batch axes, integer types, large constants, endings."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

from binsum.quant.importers import load_model
from binsum.quant.importers.checking import source_model
from binsum.support.errors import BinsumError
from tests.quant.importers.graphs import FLOAT, INT64, OnnxGraphBuilder, assert_matches_onnxruntime
from tests.quant.methods.exact.quantized import QONNX, QuantizedGraphBuilder

BATCH_MIXING = {
    "Gather": lambda g, x: g.Gather(x, -1, axis=0),
    "Slice": lambda g, x: g.Slice(x, [0], [2], [0]),
    "reversal": lambda g, x: g.Slice(x, [-1], [-100], [0], [-1]),
    "Concat": lambda g, x: g.Concat(x, g.Neg(x), axis=0),
    "Tile": lambda g, x: g.Tile(x, [2, 1]),
    "ReduceSum": lambda g, x: g.ReduceSum(x),
    "centering": lambda g, x: g.Sub(x, g.ReduceMean(x, [0, 1])),
}


@pytest.mark.parametrize("name", [*BATCH_MIXING, "Transpose"])
def test_a_fixed_first_axis_that_is_mixed_is_part_of_the_sample(name):
    g = OnnxGraphBuilder()
    mix = BATCH_MIXING.get(name, lambda g, x: g.Transpose(x))
    proto = g.model(mix(g, g.Relu(g.dense(g.input(5, 4), 4, 3))))
    model, sample = load_model(proto), g.normal(5, 4)
    assert model.input_shape == (5, 4)
    expected = run_on_batch(proto, sample).reshape(1, -1)
    np.testing.assert_allclose(model.network(sample.reshape(1, -1)), expected, atol=1e-5)


def run_on_batch(proto, batch):
    return onnxruntime.InferenceSession(proto.SerializeToString()).run(
        None, {"x": np.float32(batch)}
    )[0]


@pytest.mark.parametrize("name", BATCH_MIXING)
def test_an_open_first_axis_that_is_mixed_is_rejected(name):
    g = OnnxGraphBuilder()
    with pytest.raises(BinsumError, match="mixes the samples"):
        load_model(g.model(BATCH_MIXING[name](g, g.input("n", 4))))


def test_a_batch_that_is_too_large_to_evaluate_may_not_be_sliced(monkeypatch):
    monkeypatch.setattr(source_model, "MAX_BATCH_ELEMENTS", 1000)
    g = OnnxGraphBuilder()
    with pytest.raises(BinsumError, match="mixes the samples"):
        load_model(g.model(g.Slice(g.input(10**6, 4), [0], [5000], [0])))


def test_an_open_batch_may_be_transposed_or_work_only_for_one_sample():
    g = OnnxGraphBuilder()
    x, row = g.input("n", 4), g.normal(1, 4)
    for output in (g.Transpose(x), g.Reshape(x, [1, 4])):
        assert np.array_equal(load_model(g.model(output)).network(row), row)


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x: g.Clip(x, -1e9),
        lambda g, x: g.Clip(x, "", 1e9),
        lambda g, x: g.Max(x, [-1e9, 0.5, -1e30]),
        lambda g, x: g.Min(1e7, x),
        lambda g, x: g.Max(x, -np.inf),
        lambda g, x: g.Relu(g.Where(g.Greater(x, -1.0), x, -1e9)),
    ],
)
def test_a_large_bound_does_not_cancel(build):
    g = OnnxGraphBuilder()
    assert_matches_onnxruntime(g.model(build(g, g.dense(g.input("n", 4), 4, 3))))


def test_a_quantizer_is_not_narrow_by_default():
    g = QuantizedGraphBuilder()
    proto = g.model(g.Quant(g.input("n", 1), 1.0, 0.0, 4.0, signed=1, domain=QONNX))
    assert load_model(proto).network(np.array([[-8.0], [-9]])).tolist() == [[-8], [-8]]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: g.Cast(x, to=TensorProto.INT8), r"(?s)Cast.*overflow int8"),
        (lambda g, x: g.Sub(x, np.uint8(3)), r"(?s)Sub.*overflow uint8"),
        (lambda g, x: g.Add(x, x), r"(?s)Add.*overflow uint8"),
        (lambda g, x: g.Mul(x, x), r"(?s)Mul.*overflow uint8"),
        (lambda g, x: g.ReduceMean(g.Cast(x, to=INT64), [1]), r"(?s)ReduceMean.*rounds"),
    ],
)
def test_integer_arithmetic_that_wraps_or_rounds_is_rejected(build, message):
    g = OnnxGraphBuilder()
    codes = g.QuantizeLinear(g.input("n", 4), 1.0, np.uint8(0))
    with pytest.raises(BinsumError, match=message):
        load_model(g.model(g.Cast(build(g, codes), to=FLOAT)))


@pytest.mark.parametrize(
    "build",
    [
        lambda g, x: g.Cast(g.Clip(x, np.uint8(0), np.uint8(127)), to=TensorProto.INT8),
        lambda g, x: g.Sub(np.uint8(255), x),
        lambda g, x: g.Sub(g.Cast(x, to=INT64), 200),
        lambda g, x: g.Mul(g.Cast(x, to=INT64), g.CastLike(2.7, g.Cast(x, to=INT64))),
    ],
)
def test_integer_arithmetic_that_fits_its_type_is_imported(build):
    g = OnnxGraphBuilder()
    codes = g.QuantizeLinear(g.input("n", 1), 1.0, np.uint8(0))
    assert_matches_onnxruntime(
        g.model(g.Cast(build(g, codes), to=FLOAT)), rows=np.arange(-5.0, 300)[:, None], tolerance=0
    )


@pytest.mark.parametrize(
    ("sizes", "kernel", "options"),
    [
        ((5, 5), [3, 3], {"auto_pad": "SAME_UPPER"}),
        ((6, 7), [2, 5], {"auto_pad": "SAME_LOWER"}),
        ((7, 6), [2, 2], {"strides": [2, 2], "ceil_mode": 1}),
        ((9,), [4], {"pads": [3, 2], "strides": [2]}),
    ],
)
def test_an_average_that_excludes_its_padding_can_precede_a_convolution(sizes, kernel, options):
    g = OnnxGraphBuilder()
    x = g.AveragePool(g.Sigmoid(g.input("n", 2, *sizes)), kernel_shape=kernel, **options)
    x = g.Conv(g.Tanh(x), g.normal(3, 2, *[3] * len(sizes)), auto_pad="SAME_UPPER")
    assert assert_matches_onnxruntime(g.model(g.Flatten(x))).network.positions > 1


@pytest.mark.parametrize(("input_channels", "parameter_channels"), [(1, 3), (3, 1), (3, 2)])
def test_batch_normalization_must_match_its_channels(input_channels, parameter_channels):
    g = OnnxGraphBuilder()
    x = g.BatchNormalization(g.input("n", input_channels), *np.ones((4, parameter_channels)))
    with pytest.raises(BinsumError, match=rf"(?s)'batchnormalization0'.*{input_channels} channels"):
        load_model(g.model(x))


@pytest.mark.parametrize("batch_size", ["n", 1, 3])
@pytest.mark.parametrize(
    ("build", "node"),
    [
        (lambda g, p: g.ArgMax(p, axis=0), "ArgMax"),
        (lambda g, p: g.Softmax(p, axis=0), "Softmax"),
        (lambda g, p: g.Gather(np.arange(6).reshape(3, 2), g.ArgMax(p, axis=1)), "Gather"),
        (lambda g, p: g.Gather([7, 8, 9], g.Gather([2, 0, 1], g.ArgMax(p, axis=1))), "Gather"),
        (lambda g, p: g.ArgMax(g.Cast(p, to=INT64), axis=1), "Cast"),
    ],
)
def test_postprocessing_that_changes_the_class_is_rejected(batch_size, build, node):
    g = OnnxGraphBuilder()
    with pytest.raises(BinsumError, match=rf"\({node}\)"):
        load_model(g.model(build(g, g.Softmax(g.input(batch_size, 3)))))


def test_automatic_padding_counts_the_dilation():
    g = OnnxGraphBuilder()
    x = g.Conv(g.input("n", 1, 5), np.ones((1, 1, 3)), dilations=[2], auto_pad="SAME_UPPER")
    assert load_model(g.model(x)).network(np.ones((1, 5))).tolist() == [[2, 2, 3, 2, 2]]
