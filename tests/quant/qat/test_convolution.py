from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binsum.quant.cost_model import AddendCosts
from binsum.quant.data.formats import choose_input_fields
from binsum.quant.design import Grid, Output
from binsum.quant.evaluation.evaluator import predict_outputs
from binsum.quant.graph.spatial import WindowVertex
from binsum.quant.importers import load_model
from binsum.quant.problem import Rows
from binsum.quant.qat.addends import Addends
from binsum.quant.qat.bit_widths import round_student
from binsum.quant.qat.conversion import convert_to_student
from binsum.quant.qat.convolution import ConvolutionAddends
from binsum.quant.qat.emission import emit_design
from tests.images import make_random_geometry
from tests.problems import create_problem
from tests.quant.importers.convolutional import build_random_cnn
from tests.quant.importers.graphs import OnnxGraphBuilder


def import_student(proto, rows, *, bits=14, **options):
    network = load_model(proto).network
    fields = choose_input_fields(create_problem(network, Rows(rows), classifier=False), None)
    return network, convert_to_student(
        network, fields, rows, classifier=False, bits=bits, **options
    )


def create_design(student):
    count = student.stages[-1].channels
    names = tuple(map(str, range(count)))
    return emit_design(
        student, Output(kind="values", names=names, scales=[1] * count, offsets=[0] * count)
    ).design


def round_to_widths(student, rows, *widths):
    return round_student(
        student, widths * len(student.stages), student.input_windows.encode_signals(rows)
    )


@settings(max_examples=15)
@given(st.integers(0, 2**32))
def test_a_kernel_is_a_layer_of_addends_on_a_window(seed):
    rng = np.random.default_rng(seed)
    geometry = make_random_geometry(Random(seed), Grid(9, 8))
    window, columns = WindowVertex(geometry, rng.random(2)), 2 * geometry.taps
    weights = rng.normal(size=(columns, 4)) * (rng.random((columns, 4)) < 0.5)
    shared = {"bits": 2.4, "max_bits": np.full(columns, 8), "sum_deviations": np.ones(4)}
    kernel = ConvolutionAddends(window, weights, np.arange(4), has_padding_flag=False, **shared)
    dense = Addends(weights, np.arange(4), **shared)
    image = rng.random((72 * 48, 2), np.float32)
    gathered, window_pullback = window.rule(image)
    kernel.recenter_signals(image)
    dense.recenter_signals(gathered)
    np.testing.assert_allclose(kernel.centers, dense.centers, atol=1e-4)
    (sums, pullback), (expected, expected_pullback) = kernel.rule(image), dense.rule(gathered)
    np.testing.assert_allclose(sums, expected, atol=1e-4)
    dual = rng.standard_normal(sums.shape, np.float32)
    duals, expected = pullback(dual, True), expected_pullback(dual, True)
    for name, gradient in expected.parameters.items():
        np.testing.assert_allclose(duals.parameters[name], gradient, rtol=1e-3, atol=2e-2)
    expected_dual = window_pullback(expected.arguments[0], True).arguments[0]
    np.testing.assert_allclose(duals.arguments[0], expected_dual, atol=1e-4)


@settings(max_examples=40)
@given(st.integers(0, 2**32))
def test_a_fine_design_equals_the_float_network_and_a_coarse_one_its_student(seed):
    proto = build_random_cnn(seed)
    inputs = load_model(proto).network.inputs
    rows = np.random.default_rng(seed).normal(size=(64, inputs)).astype(np.float32)
    network, student = import_student(proto, rows, bits=12, thresholds=False)
    expected = network(rows)
    outputs = predict_outputs(create_design(round_to_widths(student, rows, 14, 14)), rows)
    errors, largest = outputs - expected, abs(expected).max()
    assert (errors.std(axis=0) <= 0.02 * expected.std(axis=0) + 1e-3 * largest).all()
    assert abs(errors).max() <= 0.05 * largest
    student = import_student(proto, rows, bits=4, thresholds=seed % 3 == 0)[1]
    coarse = round_to_widths(student, rows, 3, 2 + seed % 2)
    differences = abs(predict_outputs(create_design(coarse), rows) - coarse(rows))
    # The output offsets are exact, so only a sum on a quantization boundary can differ.
    assert np.median(differences) < 1e-4 * (1 + abs(expected).max())


@pytest.mark.parametrize("signs", ["scaled", "threshold"])
def test_zero_padding_is_exact_for_a_signal_that_is_never_zero(signs):
    graph = OnnxGraphBuilder()
    x = graph.input("n", 1, 3, 3)
    x = graph.Cast(graph.Greater(x, 0.5), to=1) if signs == "threshold" else x
    proto = graph.model(
        graph.Conv(graph.Sub(graph.Mul(x, 2.0), 1.0), np.ones((1, 1, 3, 3)), pads=[1] * 4)
    )
    rows = (np.arange(512)[:, None] >> np.arange(9) & 1).astype(np.float32)
    design = create_design(round_to_widths(import_student(proto, rows)[1], rows, 10, 10))
    outputs = predict_outputs(design, np.ones((1, 9)))[0]
    np.testing.assert_allclose(outputs, [4, 6, 4, 6, 9, 6, 4, 6, 4], atol=0.06)


def test_flatten_order():
    graph = OnnxGraphBuilder()
    x = graph.Conv(graph.input("n", 2, 2), np.eye(2)[:, :, None])
    proto = graph.model(
        graph.MatMul(graph.Flatten(graph.Relu(x)), [[1.0], [10.0], [100.0], [1000.0]])
    )
    rows = np.random.default_rng(0).integers(0, 6, (200, 4))
    design = create_design(round_to_widths(import_student(proto, rows)[1], rows, 14, 14))
    assert predict_outputs(design, np.array([[1, 2, 3, 4]])).item() == pytest.approx(4321, abs=2)


@pytest.mark.parametrize(
    ("operator", "gain", "row", "expected"),
    [("MaxPool", -1.0, [1, 3], -1), ("MaxPool", 0.0, [1, 3], 0), ("AveragePool", 1.0, [7, 7], 7)],
)
def test_pooling_after_batch_normalization(operator, gain, row, expected):
    graph = OnnxGraphBuilder()
    x = graph.Relu(graph.Conv(graph.input("n", 1, 2), np.ones((2, 1, 1))))
    x = graph.BatchNormalization(x, [gain, 1.0], [0.0] * 2, [0.0] * 2, [1.0] * 2, epsilon=0.0)
    proto, rows = (
        graph.model(getattr(graph, operator)(x, kernel_shape=[2])),
        np.argwhere(np.ones((8, 8))),
    )
    design = create_design(round_to_widths(import_student(proto, rows)[1], rows, 12, 12))
    assert predict_outputs(design, np.array([row]))[0, 0] == pytest.approx(expected, abs=0.02)


def test_a_kernel_is_charged_once_unless_costs_are_per_position():
    graph = OnnxGraphBuilder()
    x = graph.Flatten(graph.Relu(graph.Conv(graph.input("n", 1, 32), graph.normal(2, 1, 3))))
    rows = np.random.default_rng(0).normal(size=(64, 32))
    student = import_student(graph.model(graph.dense(x, 60, 1)), rows)[1]
    assert student.compute_cost(
        AddendCosts(0, 1, datapath_positions=3, storage_fraction=0.2)
    ) == pytest.approx(6 + 60 * 0.3)
    assert student.compute_cost(AddendCosts(0, 1, per_position=True)) == pytest.approx(6 * 30 + 60)
