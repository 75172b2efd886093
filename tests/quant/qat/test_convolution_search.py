"""From a trained convolutional network to a small design."""

from functools import cache

import numpy as np
import pytest

from binsum.quant.design import Pool, Thresholds
from binsum.quant.evaluation.evaluator import predict_outputs
from binsum.quant.importers import load_model
from binsum.quant.methods.cost_aware_training import create_factory, prepare_training
from binsum.quant.methods.post_training import create_full_precision_student
from binsum.quant.methods.students import predict_student_outputs
from binsum.quant.problem import Rows
from binsum.quant.qat.curvature import estimate_curvature
from binsum.quant.training import retrain, scale_step_count
from tests.problems import (
    COSTS,
    create_problem,
    create_test_context,
    emit_uncalibrated_design,
    quantize_to_drop,
)
from tests.quant.importers.graphs import OnnxGraphBuilder


def create_pulses(count, seed=0):
    """Sequences of 12 bytes, with one of three pulse patterns at a random position."""
    rng, patterns = np.random.default_rng(seed), np.array([[1, 1, 1], [1, -1, 1], [-1, 1, -1]])
    classes, starts = rng.integers(3, size=count), rng.integers(10, size=(count, 1))
    inputs = rng.normal(128, 14, (count, 12))
    inputs[np.arange(count)[:, None], starts + np.arange(3)] += 60 * patterns[classes]
    return Rows(inputs.round().clip(0, 255).astype(np.uint8), classes)


@cache
def train_problem(pool):
    graph, rows = OnnxGraphBuilder(), create_pulses(3000)
    x = graph.Relu(graph.Conv(graph.input("n", 1, 12), graph.normal(6, 1, 3), pads=[1, 1]))
    x = graph.Flatten(getattr(graph, pool)(x, kernel_shape=[6], strides=[6]))
    network, targets = (
        load_model(graph.model(graph.dense(x, 12, 3))).network,
        np.eye(3)[rows.targets],
    )
    options = {"classifier": True, "steps": 600, "rate": 3e-2, "reinitialize": True}
    return create_problem(retrain(network, rows.inputs, targets, **options), rows, classifier=True)


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
def test_a_kernel_learns_from_random_weights(pool):
    rows = create_pulses(2000, seed=1)
    assert np.mean(train_problem(pool).network(rows.inputs).argmax(axis=1) == rows.targets) > 0.85


@pytest.mark.parametrize(
    ("pool", "method", "thresholds"),
    [
        ("MaxPool", "priced", False),
        ("MaxPool", "priced", True),
        ("MaxPool", "classical", False),
        ("AveragePool", "priced", False),
        ("AveragePool", "round", False),
    ],
)
def test_the_drop_limit_holds_on_new_rows(pool, method, thresholds):
    context, rows = (
        create_test_context(train_problem(pool), thresholds=thresholds),
        create_pulses(4000, seed=1),
    )
    candidate = quantize_to_drop(context, 3.0, method)
    outputs = predict_outputs(candidate.design, rows.inputs)
    assert context.create_evaluator(rows).measure_drop(outputs).points < 4.5
    design = emit_uncalibrated_design(context, candidate)
    outputs = predict_outputs(design, rows.inputs)
    differences = abs(outputs - predict_student_outputs(context, candidate.student, rows.inputs))
    assert (np.quantile(differences, 0.98, axis=0) <= design.output.scales).all()
    node_types = {type(node) for node in candidate.design.nodes}
    assert Pool in node_types
    assert (Thresholds in node_types) == thresholds


def test_a_student_without_addends_is_still_a_design():
    context = create_test_context(train_problem("AveragePool"))
    factory = create_factory(context, prepare_training(context))
    candidate = factory.train_candidate(COSTS.scale_by(10), 3000, lambda _: None)
    assert len(candidate.student) == 0
    assert np.ptp(predict_outputs(candidate.design, create_pulses(9).inputs), axis=0).max() == 0


def test_the_curvature_of_a_kernel_predicts_the_loss_of_a_weight_change():
    context, rng = create_test_context(train_problem("AveragePool")), np.random.default_rng(0)
    student = create_full_precision_student(context)
    dataset = create_factory(context, prepare_training(context)).dataset
    kernel, (signals, _) = student.layers[0], dataset.sample_batches(40, rng)
    indices = np.flatnonzero(kernel.targets == 0)
    mean, covariance = estimate_curvature(student, dataset, 0, rng).compute_moments(0, indices)
    change, before = 0.05 * kernel.weights[indices], student.network(signals).astype(float)
    kernel.fix_weights(indices, kernel.weights[indices] + change)
    kernel.add_to_offsets(-(mean @ change) * (np.arange(6) == 0))
    probabilities = np.exp(before) / np.exp(before).sum(axis=1, keepdims=True)
    loss_increase = dataset.loss.compute_value(
        student.network(signals), probabilities
    ) - dataset.loss.compute_value(before, probabilities)
    assert loss_increase.mean() == pytest.approx(change @ covariance @ change / 2, rel=0.3)


def test_only_expensive_networks_get_fewer_steps():
    graph = OnnxGraphBuilder()
    x = graph.Relu(
        graph.Conv(graph.input("n", 32, 16, 16), graph.normal(32, 32, 3, 3), pads=[1] * 4)
    )
    expensive = load_model(graph.model(graph.GlobalMaxPool(x))).network
    assert expensive.layers[0].window.positions == 256
    assert scale_step_count(train_problem("MaxPool").network, 1000, min_steps=10) == 1000
    assert 10 < scale_step_count(expensive, 1000, min_steps=10) < 200
    assert scale_step_count(expensive, 1000, min_steps=500) == 500
