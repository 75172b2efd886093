"""Small quantized graphs, and onnxruntime as their reference."""

from random import Random

import numpy as np
from onnx import helper

from binsum.quant.design import Field
from binsum.quant.graph.quantizers import ROUNDINGS
from binsum.quant.importers import load_model
from binsum.quant.methods.exact.ports import get_quantizer_fields
from binsum.quant.methods.exact.translation import translate_network
from tests.quant.importers.graphs import OnnxGraphBuilder, run_onnxruntime

QONNX = "qonnx.custom_op.general"


class QuantizedGraphBuilder(OnnxGraphBuilder):
    """With ``expanded``, each QONNX node is written in standard ONNX operators."""

    def __init__(self, expanded=False, *, opset=21, dtype=np.float32, seed=0):
        super().__init__(opset, dtype, seed)
        self.expanded = expanded

    def add_quantizer(self, x, scale, bits, *, zero=0.0, signed=1, narrow=0, mode="ROUND"):
        if not self.expanded:
            options = {"signed": signed, "narrow": narrow, "rounding_mode": mode}
            return self.Quant(x, scale, zero, float(bits), domain=QONNX, **options)
        x, half = self.Add(self.Div(x, scale), zero), 2.0 ** (bits - 1)
        if signed and bits == 1:
            codes = self.add_bipolar_quantizer(x)
        else:
            ends = (narrow - half, half - 1) if signed else (0.0, 2 * half - 1 - narrow)
            codes = self._add_rounding(self.Clip(x, *ends), mode)
        return self.Mul(self.Sub(codes, zero), scale)

    def add_bipolar_quantizer(self, x, scale=1.0):
        if not self.expanded:
            return self.BipolarQuant(x, scale, domain=QONNX)
        return self.Mul(self.Where(self.GreaterOrEqual(x, 0.0), 1.0, -1.0), scale)

    def add_quantize_linear(self, x, scale, zero, **options):
        codes = self.QuantizeLinear(x, scale, zero, **options)
        return self.DequantizeLinear(codes, scale, zero, **options)

    def model(self, *outputs):
        model = super().model(*outputs)
        model.opset_import.append(helper.make_opsetid(QONNX, 1))
        return model

    def _add_rounding(self, x, mode):
        if mode in ("ROUND", "HALF_EVEN", "FLOOR", "CEIL"):
            return {"FLOOR": self.Floor, "CEIL": self.Ceil}.get(mode, self.Round)(x)
        shift = {"HALF_UP": 0.5, "HALF_DOWN": -0.5}.get(mode, 0.0)
        round_operator = self.Ceil if mode in ("UP", "HALF_DOWN") else self.Floor
        return self.Mul(self.Sign(x), round_operator(self.Add(self.Abs(x), shift)))


def translate_exactly(proto, *, bits=None, signed=True, scale=1.0, kind="values"):
    """Return the exact design, with this port format or else the input quantizer's."""
    network = load_model(proto, precision=np.float64).network
    names = [f"x{index}" for index in range(network.inputs)]
    fields = None if bits else get_quantizer_fields(network, names)
    if not fields:
        # Only a network that reads nothing of its input may have lost its input quantizer.
        assert bits or not np.ptp(network(np.eye(network.inputs)), axis=0).any()
        fields = [Field(name=name, bits=bits or 1, signed=signed, scale=scale) for name in names]
    outputs = len(network.layers[-1].adder.bias)
    return translate_network(network, fields, kind, tuple(map(str, range(outputs)))).design


def evaluate_design(design, rows):
    return design.decode(design.scores(design.encode(rows)))


def assert_exact(build, rows, *, dtype=np.float32, **ports):
    """Check the exact design of ``build(graph)`` against onnxruntime, and return it."""
    qonnx_proto, standard_proto = (
        graph.model(build(graph))
        for graph in (QuantizedGraphBuilder(x, dtype=dtype) for x in (False, True))
    )
    design, rows = translate_exactly(qonnx_proto, **ports), np.reshape(rows, (len(rows), -1))
    expected = run_onnxruntime(standard_proto, rows)
    tolerance = 1e-6 * abs(expected).max()
    np.testing.assert_allclose(evaluate_design(design, rows), expected, rtol=0, atol=tolerance)
    return design


def build_random_network(graph, seed, *, images=False):
    """Quantized layers with random widths, roundings, scales and batch normalization."""
    g, draw = graph, Random(seed)
    g.random = np.random.default_rng(seed)
    dyadic = draw.random() < 0.5

    def draw_scale(bits, *shape):
        scales = g.random.uniform(2, 6, shape) / 2**bits
        return np.exp2(np.rint(np.log2(scales))) if dyadic else scales

    def draw_weights(*shape, axis):
        values, bits = g.normal(*shape) * 0.7, draw.choice([1, 2, 4, 6])
        each = [size if index == axis else 1 for index, size in enumerate(shape)]
        scales = draw_scale(max(bits, 3), *each * draw.randint(0, 1))
        return g.add_quantizer(values, scales, bits, narrow=draw.randint(0, 1))

    def add_quantizer(x, modes=tuple(ROUNDINGS), rectified=False):
        if (bits := draw.choice([1, 2, 3, 5, 8][rectified:])) == 1:
            return g.add_bipolar_quantizer(x, draw_scale(2))
        options = {"signed": draw.randint(0, 1), "narrow": draw.randint(0, 1)}
        zero = draw.choice([0.0, 0.0, 1.0])
        return g.add_quantizer(
            x, draw_scale(bits), bits, zero=zero, mode=draw.choice(modes), **options
        )

    def add_activation(x, channels, pool=False):
        # Unrelated scales alone would leave sums of zero within rounding of a step.
        if not dyadic or draw.random() < 0.4:
            gains, *others = g.normal(3, channels)
            gains[1] *= draw.random() < 0.7
            x = g.BatchNormalization(x, gains, *others, np.ones(channels))
        rectified = draw.random() < 0.5
        steps = [
            g.Relu if rectified else g.Identity,
            lambda x: add_quantizer(x, rectified=rectified),
        ]
        if pool:
            steps.insert(draw.randint(0, 2), lambda x: g.MaxPool(x, kernel_shape=[2, 2]))
        for step in steps:
            x = step(x)
        return x

    width, shape = (2, (2, 5, 4)) if images else (5, (5,))
    x = add_quantizer(g.input("n", *shape), ["ROUND", "FLOOR", "CEIL"])
    if images:
        x = add_activation(g.Conv(x, draw_weights(3, 2, 3, 3, axis=0), pads=[1] * 4), 3, pool=True)
        x = add_activation(g.Conv(x, draw_weights(2, 3, 2, 2, axis=0), pads=[1, 0, 0, 0]), 2)
        x, width = (g.Flatten(x), 16) if draw.random() < 0.5 else (g.ReduceSum(x, [2, 3]), 2)
        x = g.Flatten(x)
    for _ in range(draw.randint(1 - images, 2 - images)):
        total = g.Add(g.MatMul(x, draw_weights(width, 6, axis=1)), draw_weights(6, axis=None))
        x, width = add_activation(total, 6), 6
    return g.Add(g.MatMul(x, draw_weights(width, 4, axis=1)), g.normal(4))
