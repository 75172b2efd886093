"""Autoencoders with their reconstruction error in hardware."""

from functools import cache

import numpy as np
import pytest

from binsum.quant.anomalies.detection import AnomalyDetection
from binsum.quant.anomalies.loading import load_autoencoder
from binsum.quant.evaluation.evaluator import predict_outputs
from binsum.quant.graph.model import Model
from binsum.quant.problem import Rows
from binsum.quant.training import fit
from tests.problems import create_test_context, quantize_to_drop

MEAN, DEVIATION = 100, 20


def create_sensor_rows(count, seed, faults=0.0):
    """Eight sensors driven by two latent variables. A fault perturbs one sensor."""
    rng = np.random.default_rng(seed)
    mixing = np.random.default_rng(5).normal(size=(2, 8)) / 2
    values = rng.normal(size=(count, 2)) @ mixing + rng.normal(0, 0.1, (count, 8))
    faulty = rng.random(count) < faults
    values[faulty, rng.integers(8, size=faulty.sum())] += rng.normal(0, 2, faulty.sum())
    return (MEAN + DEVIATION * values).round().clip(0, 255), faulty


@cache
def train_autoencoder():
    values = ((create_sensor_rows(4000, 0)[0] - MEAN) / DEVIATION).astype(np.float32)
    return Model(fit(Rows(values, values), classifier=False, hidden=(4,), steps=1500), (8,))


@pytest.mark.parametrize("labeled", [False, True])
def test_the_summed_error_keeps_the_detections(labeled):
    inputs, faulty = create_sensor_rows(8000, 1, faults=0.2 * labeled)
    data = (inputs, np.where(faulty, "fault", "ok")) if labeled else inputs
    problem, _, _ = load_autoencoder(
        train_autoencoder(), data, input_mean=MEAN, input_std=DEVIATION
    )
    assert any(("most frequent label" if labeled else "swapped") in note for note in problem.notes)
    design = quantize_to_drop(create_test_context(problem, AnomalyDetection()), 1).design

    inputs, faulty = create_sensor_rows(20_000, 2, faults=0.3)
    standardized = (inputs - MEAN) / DEVIATION
    expected = np.square(train_autoencoder().network(standardized) - standardized).sum(axis=1)
    (errors,) = predict_outputs(design, inputs).T
    before, after = (
        (each[faulty] > np.quantile(each[~faulty], 0.99)).mean() for each in (expected, errors)
    )
    assert after > before - 0.03 > 0.5
    assert np.median(errors[faulty] / expected[faulty]) == pytest.approx(1, abs=0.25)
