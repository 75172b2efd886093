"""The comparison with the source model catches injected importer faults, and tolerates ties."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from binsum.quant.anomalies.loading import load_autoencoder
from binsum.quant.graph import activations
from binsum.quant.graph.quantizers import ROUNDINGS
from binsum.quant.graph.vertices import Adder
from binsum.quant.importers import builder, estimators, load_model, operators, quantizers
from binsum.quant.importers.checking.comparison import ImportMismatchError
from binsum.quant.importers.checking.runtime import Session
from binsum.quant.problem_loading import load_problem
from tests.quant.importers.graphs import OnnxGraphBuilder, run_onnxruntime
from tests.quant.methods.exact.quantized import QuantizedGraphBuilder


def build_quantized_cnn(batch_size="n"):
    g = QuantizedGraphBuilder()
    x = g.add_quantizer(g.input(batch_size, 2, 6, 6), 0.25, 4)
    x = g.Conv(x, g.add_quantizer(g.normal(3, 2, 3, 3), 0.5, 3), pads=[1] * 4)
    x = g.add_quantize_linear(g.LeakyRelu(x, alpha=0.25), 0.3, np.int8(3))
    x = g.add_quantize_linear(
        g.AveragePool(x, kernel_shape=[2, 2], strides=[2, 2]), 0.3, np.int8(3)
    )
    x = g.add_bipolar_quantizer(g.MatMul(g.Flatten(x), g.add_bipolar_quantizer(g.normal(27, 8))))
    return g.model(g.Softmax(g.dense(x, 8, 3)))


def scale_operator(monkeypatch, name, factor):
    original = operators.OPERATORS[name]
    monkeypatch.setitem(operators.OPERATORS, name, lambda call: original(call).scale_by(factor))


@pytest.mark.parametrize("batch_size", ["n", 1, 5])
def test_ties_that_round_differently_are_accepted(batch_size):
    """The average of four codes is a tie for a quarter of all elements."""
    assert load_model(build_quantized_cnn(batch_size)).input_shape == (2, 6, 6)


@pytest.mark.parametrize("batch_size", ["n", 5])
@pytest.mark.parametrize("operator", ["Conv", "LeakyRelu", "AveragePool", "Add"])
def test_the_first_wrong_node_is_named(monkeypatch, operator, batch_size):
    for name in {operator, "Add"}:
        scale_operator(monkeypatch, name, 1.02)
    with pytest.raises(ImportMismatchError, match=rf"node '\w+' \({operator}\)"):
        load_model(build_quantized_cnn(batch_size))


@pytest.mark.parametrize(
    ("name", "replacement"),
    [
        ("_get_code_range", lambda arguments, bits: (-7, 7)),
        ("_get_rounding_mode", lambda arguments, default: "FLOOR"),
    ],
)
def test_a_quantizer_that_is_off_by_one_step_is_named(monkeypatch, name, replacement):
    monkeypatch.setattr(quantizers, name, replacement)
    with pytest.raises(ImportMismatchError, match=r"'quant0' \(Quant\)"):
        load_model(build_quantized_cnn())


def test_a_wrongly_quantized_weight_is_named(monkeypatch):
    monkeypatch.setattr(quantizers, "_get_rounding_mode", lambda arguments, default: "CEIL")
    g = QuantizedGraphBuilder()
    with pytest.raises(ImportMismatchError, match=r"'quant0' \(Quant\)"):
        load_model(g.model(g.MatMul(g.input("n", 3), g.add_quantizer(g.normal(3, 2), 0.5, 4))))


def test_a_fault_after_tracing_is_caught_despite_ties(monkeypatch):
    merge_layers = builder.merge_layers

    def merge_with_reversed_taps(layers):
        layers = merge_layers(layers)
        index = next(index for index, layer in enumerate(layers) if layer.window)
        adder = layers[index].adder
        layers[index] = replace(layers[index], adder=Adder(adder.weights[::-1], adder.bias))
        return layers

    monkeypatch.setattr(builder, "merge_layers", merge_with_reversed_taps)
    with pytest.raises(ImportMismatchError, match="output of node"):
        load_model(build_quantized_cnn())


def test_cancellation_in_float32_is_caught(monkeypatch):
    monkeypatch.setattr(operators, "MAX_CANCELLED_CONSTANT", np.inf)
    g = OnnxGraphBuilder()
    with pytest.raises(ImportMismatchError, match="float32"):
        load_model(g.model(g.Clip(g.dense(g.input("n", 4), 4, 3), -1e9)))


@pytest.mark.parametrize("load", [load_problem, load_autoencoder])
def test_a_fault_that_only_the_real_rows_reach_is_caught(monkeypatch, load):
    saturated = activations.Clip(0, 1e4)
    monkeypatch.setitem(operators.OPERATORS, "Relu", lambda call: call.apply_activation(saturated))
    g = OnnxGraphBuilder()
    model, rows = load_model(g.model(g.Relu(g.input("n", 3)))), 1e5 * g.normal(30, 3)
    load(model, rows, input_std=1e5)
    with pytest.raises(ImportMismatchError, match="Relu"):
        load(model, rows)
    with pytest.raises(ImportMismatchError, match="Relu"):
        load(model, rows / 1e5, test=rows)


def test_an_ill_conditioned_model_is_accepted():
    g = OnnxGraphBuilder()
    standardized = g.Div(g.Sub(g.input("n", 1), 1e6), 3.0)
    proto = g.model(g.dense(g.Tanh(g.dense(standardized, 1, 4)), 4, 2))
    rows = 1e6 + 3 * g.normal(30, 1)
    problem, *_ = load_problem(load_model(proto), rows, task="regress")
    np.testing.assert_allclose(problem.network(rows), run_onnxruntime(proto, rows), atol=0.1)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_wrong_step_of_a_pipeline_is_named(monkeypatch):
    rows = np.random.default_rng(0).normal(5, 2, (40, 3))
    pipeline = make_pipeline(StandardScaler(), MLPRegressor(max_iter=2, random_state=0)).fit(
        rows, rows[:, 0]
    )
    monkeypatch.setitem(estimators.ACTIVATIONS, "relu", activations.Tanh)
    with pytest.raises(ImportMismatchError, match="MLPRegressor"):
        load_model(pipeline)
    monkeypatch.setattr(
        estimators, "_trace_transformer", lambda builder, tensor, step, mask: tensor
    )
    with pytest.raises(ImportMismatchError, match="StandardScaler"):
        load_model(pipeline)


@pytest.mark.parametrize("mode", ROUNDINGS)
@pytest.mark.parametrize(("bits", "signed", "narrow"), [(4, 1, 0), (4, 1, 1), (3, 0, 1), (1, 1, 0)])
def test_the_qonnx_expansion_is_exact_at_ties(mode, bits, signed, narrow):
    rows = np.arange(-80, 80, dtype=np.float32)[:, None] / 8
    qonnx, standard = (
        g.model(
            g.add_quantizer(
                g.input("n", 1), 0.5, bits, zero=1.0, signed=signed, narrow=narrow, mode=mode
            )
        )
        for g in (QuantizedGraphBuilder(), QuantizedGraphBuilder(True))
    )
    parameters = dict(
        zip(qonnx.graph.node[0].input[1:], np.float32([[0.5], [1], [bits]]), strict=True)
    )
    session = Session(qonnx.graph.node, {"": 7}, parameters, {"x": rows.dtype}, ["quant0.0"])
    assert np.array_equal(session.run({"x": rows})["quant0.0"], run_onnxruntime(standard, rows))
