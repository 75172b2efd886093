import numpy as np
import pytest
from onnx import TensorProto

from binsum.quant.design import Field
from binsum.quant.importers import load_model
from binsum.quant.importers.logits import convert_to_logits
from binsum.quant.qat.conversion import convert_to_student
from binsum.support.errors import BinsumError
from tests.quant.importers.graphs import (
    assert_matches_onnxruntime,
    get_activation_names,
    run_onnxruntime,
)
from tests.quant.methods.exact.quantized import (
    QONNX,
    QuantizedGraphBuilder,
    build_random_network,
    evaluate_design,
    translate_exactly,
)

HALVES = np.arange(-600, 600)[:, None] / 2


@pytest.mark.parametrize("seed", range(12))
def test_the_float_network_equals_onnxruntime(seed):
    qonnx_proto, standard_proto = (
        g.model(build_random_network(g, seed, images=seed % 2))
        for g in (QuantizedGraphBuilder(), QuantizedGraphBuilder(True))
    )
    network = load_model(qonnx_proto).network
    rows = np.random.default_rng(0).normal(size=(30, network.inputs)).astype(np.float32)
    np.testing.assert_allclose(network(rows), run_onnxruntime(standard_proto, rows), atol=1e-4)


@pytest.mark.parametrize(
    ("scale", "zero"),
    [
        (1.0, np.uint8(128)),
        (1.0, np.uint8(7)),
        (2.0, np.int8(-3)),
        (0.25, np.int16(5)),
        ([1.0, 2, 4], np.uint8([0, 2, 200])),
        ([1.0, 2, 4], np.int8([0, 1, -128])),
    ],
)
def test_quantize_linear_rounds_before_its_zero_point(scale, zero):
    g, rows = QuantizedGraphBuilder(), np.tile(HALVES, 3)
    proto = g.model(g.add_quantize_linear(g.input("n", 3), scale, zero))
    assert_matches_onnxruntime(proto, rows=rows, tolerance=0)
    assert np.array_equal(
        evaluate_design(translate_exactly(proto), rows), run_onnxruntime(proto, rows)
    )


@pytest.mark.parametrize(
    ("shape", "options"), [((), {}), ((4,), {"axis": 0}), ((2, 3), {"axis": 0, "block_size": 2})]
)
def test_weights_by_tensor_axis_and_block(shape, options):
    g = QuantizedGraphBuilder()
    scale, zero = g.random.uniform(0.01, 0.03, shape), g.random.integers(-9, 9, shape, np.int8)
    weights = g.Transpose(g.add_quantize_linear(g.normal(4, 3), scale, zero, **options))
    assert_matches_onnxruntime(g.model(g.MatMul(g.input("n", 3), g.Mul(weights, 0.5))))


def test_a_relu_a_clip_and_a_second_quantizer_are_one_layer():
    g = QuantizedGraphBuilder()
    x = g.add_quantize_linear(g.Relu(g.dense(g.input("n", 3), 3, 4)), 0.03, np.int8(-4))
    codes = g.Clip(g.QuantizeLinear(x, 0.03, np.int8(-4)), np.int8(-8), np.int8(7))
    model = assert_matches_onnxruntime(g.model(g.DequantizeLinear(codes, 0.03, np.int8(-4))))
    assert get_activation_names(model) == ["Quantizer"]
    quantizer = model.network.layers[0].activation
    assert (quantizer.low, quantizer.high) == (-4, 7)


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [((1.0, 0.0, 8.0, 6.0), [-2, 0, 1, 25]), ((1.0, 0.0, 8.0, 4.0, 4.0), [-8, 0, 4, 28])],
)
def test_both_versions_of_trunc(parameters, expected):
    g, rows = QuantizedGraphBuilder(), np.array([[-5], [3], [3.5], [100]])
    proto = g.model(g.Trunc(g.input("n", 1), *parameters, rounding_mode="FLOOR", domain=QONNX))
    assert load_model(proto).network(rows).ravel().tolist() == expected
    assert (
        evaluate_design(translate_exactly(proto, bits=9, scale=0.5), rows).ravel().tolist()
        == expected
    )


@pytest.mark.parametrize(
    "options", [{"narrow": 1}, {"narrow": 0}, {"signed": 0, "narrow": 1}, {"mode": "FLOOR"}]
)
def test_a_student_keeps_the_outer_steps_of_a_coarse_quantizer(options):
    g, rows = QuantizedGraphBuilder(), np.arange(-128, 128)[:, None]
    network = load_model(g.model(g.add_quantizer(g.input("n", 1), 40.0, 2, **options))).network
    student = convert_to_student(
        network, [Field(name="x", bits=8, signed=True)], rows, classifier=False
    )
    student.stages[0].activation.fix_precision(np.array([1]))
    ends = rows[[0, -1]]
    np.testing.assert_allclose(student(ends), network(ends), atol=40 / 10)


@pytest.mark.parametrize(("ending", "outputs"), [("Softmax", 3), ("Sigmoid", 1)])
def test_quantized_probabilities_still_end_a_classifier(ending, outputs):
    g, rows = QuantizedGraphBuilder(), np.random.default_rng(0).normal(size=(9, 2))
    logits = g.dense(g.input("n", 2), 2, outputs)
    proto = g.model(g.add_quantize_linear(getattr(g, ending)(logits), 1 / 255, np.uint8(0)))
    network, _ = convert_to_logits(load_model(proto).network)
    np.testing.assert_allclose(
        network(rows)[:, -outputs:], run_onnxruntime(g.model(logits), rows), 1e-5
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: g.add_quantizer(x, 1.0, 4, mode="SIDEWAYS"), "no rounding mode 'SIDEWAYS'"),
        (lambda g, x: g.Quant(x, 1.0, 0.0, [2.0, 3], domain=QONNX), "one integer"),
        (lambda g, x: g.add_quantizer(x, 0.0, 4), "its scale is 0"),
        (lambda g, x: g.add_quantizer(x, x, 4), "input 2 must be a constant"),
        (lambda g, x: g.QuantizeLinear(x, 1.0, output_dtype=TensorProto.FLOAT8E5M2), "FLOAT8E5M2"),
        (lambda g, x: g.DynamicQuantizeLinear(x, outputs=3)[0], "static quantization"),
        (lambda g, x: g.FloatQuant(x, domain=QONNX), "general.FloatQuant"),
    ],
)
def test_invalid_inputs_are_rejected(build, message):
    g = QuantizedGraphBuilder()
    with pytest.raises(BinsumError, match=message):
        load_model(g.model(build(g, g.input("n", 2))))
