"""What the report and the exit status say about a design's differences from its model."""

import numpy as np
import onnx
import pytest
from scipy.stats import binomtest

import binsum
from binsum.quant.accuracy import Drop, compute_drop
from binsum.quant.candidate import AccuracyGoal, Candidate
from binsum.quant.evaluation.fidelity import Fidelity
from binsum.quant.exporting import export_onnx
from binsum.quant.graph.layers import Layer, LayeredNetwork
from binsum.quant.graph.model import Model
from binsum.quant.graph.vertices import Adder
from binsum.quant.search import select_smallest
from tests.commands import run_command
from tests.problems import blobs, classification
from tests.strategies import make_linear_design


def test_no_observed_difference_gives_the_wilson_bound():
    labels = np.arange(500) % 2
    outputs = np.eye(2)[labels]
    bound = 100 * binomtest(0, 500).proportion_ci(method="wilson").high
    interval = compute_drop(outputs, outputs, labels, classifier=True).confidence_interval
    assert interval == pytest.approx((-bound, bound), rel=1e-3)


@pytest.mark.parametrize(("row_count", "loss_rate"), [(100, 0.01), (500, 0.002), (2000, 0.05)])
def test_the_interval_covers_the_true_drop(row_count, loss_rate):
    losses = 100.0 * (np.random.default_rng(0).random((1000, row_count)) < loss_rate)
    lows, highs = np.array([Drop.from_losses(each, 100).confidence_interval for each in losses]).T
    assert np.mean((lows <= 100 * loss_rate) & (100 * loss_rate <= highs)) > 0.93


def test_a_validation_drop_above_the_limit_is_never_selected():
    design = make_linear_design([[1]])
    above, within = (
        Candidate(design=design, method="priced", fidelity=Fidelity(Drop(x, 2.0)))
        for x in (1.1, 0.5)
    )
    assert select_smallest(AccuracyGoal(1), [above]) is None
    assert select_smallest(AccuracyGoal(1), [above, within]) is within


def test_the_report_compares_decisions_on_the_test_rows(tmp_path):
    problem, test = classification(), blobs(1500, seed=1)
    model = Model(problem.network, (6,), classifier=True)
    rows = [(each.inputs, each.targets) for each in (problem.rows, test)]
    build = binsum.compile(model, rows[0], tmp_path, test=rows[1], method="round", max_drop=5)
    report, expected = build.report, problem.network(test.inputs).argmax(axis=1)
    predicted = binsum.predict(build, test.inputs).astype(int)
    assert 0 < report.disagreement == pytest.approx(100 * np.mean(predicted != expected))
    assert [rate.binarized for rate in report.class_rates] == pytest.approx(
        np.bincount(predicted) / 15
    )
    assert [rate.float_model for rate in report.class_rates] == pytest.approx(
        np.bincount(expected) / 15
    )
    spans = np.ptp(problem.rows.inputs, axis=0)
    shifted = np.rint(test.inputs + 0.05 * spans).clip(0, 255)
    scores = {each.name: each.accuracy.scores for each in report.robustness}["offset +5%"]
    hits = binsum.predict(build, shifted).astype(int) == test.targets
    assert scores.binarized == pytest.approx(100 * hits.mean(), abs=0.3)
    assert report.teacher is None


@pytest.mark.parametrize(("fault_flag", "status"), [(0, None), (1, 3)])
def test_a_significant_test_drop_has_its_own_status_and_keeps_the_build(
    tmp_path, fault_flag, status
):
    # The second input is 0 in the training rows and in its range, so the design does not read it.
    weights, bias = np.float32([[0, 1], [0, 200]]), np.float32([0, -50.5])
    network = LayeredNetwork(2, [Layer((0,), Adder(weights, bias), None)])
    onnx.save(export_onnx(Model(network, (2,), classifier=True)), tmp_path / "model.onnx")
    for name, flag, seed in (("train", 0, 0), ("test", fault_flag, 1)):
        inputs = np.c_[np.random.default_rng(seed).integers(0, 100, 800), np.full(800, flag)]
        np.savez(tmp_path / name, x=inputs, y=network(inputs).argmax(axis=1))
    model, train, test = (tmp_path / name for name in ("model.onnx", "train.npz", "test.npz"))
    options = (
        "--data",
        train,
        "--test",
        test,
        "--method",
        "round",
        "--max-inputs",
        1,
        "--input-range",
        "x1=0:0",
        "-o",
        tmp_path / "out",
    )
    for _ in ("compiled", "cached"):
        result = run_command("compile", model, *options)
        assert result.error == status
        assert ("--max-drop" in result.out.split("Accuracy")[0]) == bool(status)
    report = binsum.Build.open(tmp_path / "out").report
    assert report.exceeds_max_drop == bool(status)
    assert report.unused_inputs == ("x1",)
