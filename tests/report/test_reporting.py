"""The figures in ``report.json``, and how the ``report`` command updates them."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

import binsum
from binsum.boards.synthesis import synthesize_area
from binsum.commands.report import update_report
from binsum.hdl.layout import lay_out
from binsum.hdl.schedule import Schedule
from binsum.hdl.targets import TARGETS
from binsum.pipeline.comparison import measure_size
from binsum.pipeline.metrics import compute_details, measure_accuracy
from binsum.quant.design.digits import to_signed_digits
from binsum.quant.evaluation.evaluator import Evaluator
from binsum.quant.exporting import export_onnx
from binsum.quant.graph.model import Model
from binsum.quant.methods.rounding import create_fixed_point_student
from binsum.quant.methods.students import create_design
from binsum.quant.problem import Rows
from binsum.quant.settings import EFFORTS
from binsum.reports import baselines
from binsum.reports.schema import BASELINES_FILE, NetworkSize
from binsum.sim.verification import compute_digests
from tests.commands import edit_file
from tests.problems import BRIEF, blobs, classification, create_test_context
from tests.report.samples import VERDICT
from tests.strategies import make_linear_design

TEST = blobs(1500, seed=1)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    problem = classification()
    model = export_onnx(Model(problem.network, (6,), classifier=True))
    with patch.dict(EFFORTS, normal=BRIEF):
        return binsum.compile(
            model,
            (problem.rows.inputs, problem.rows.targets),
            tmp_path_factory.mktemp("compiled"),
            test=(TEST.inputs, TEST.targets),
            output="scores",
            stages=0,
        )


@pytest.fixture
def build(compiled, tmp_path):
    return binsum.Build.open(shutil.copytree(compiled, tmp_path / "build"))


def test_the_scores_are_those_of_the_model_and_of_the_saved_design(build):
    saved = json.loads(build.read_file("report.json"))
    outputs = {
        "float_model": classification().network(TEST.inputs),
        "binarized": build.design.scores(build.design.encode(TEST.inputs)),
    }
    for stage, scores in outputs.items():
        correct = 100 * (scores.argmax(axis=1) == TEST.targets)
        by_class = [correct[TEST.targets == index].mean() for index in range(3)]
        assert saved["test"]["scores"][stage] == pytest.approx(correct.mean())
        assert saved["test"]["balanced"][stage] == pytest.approx(np.mean(by_class))
        assert [each[stage] for each in saved["recalls"]] == pytest.approx(by_class)
    assert f"{correct.mean():.2f}%" in build.read_file("report.html").decode()
    assert (saved["area"], saved["verification"], saved["roc"]) == (None, None, None)


def test_each_step_reduces_the_area(build):
    report = build.report
    assert [each.name for each in report.baselines] == ["8-bit", "round", "shrunk", "design"]
    eight_bit, rounded, pruned, design = report.baselines
    assert eight_bit.estimated_luts > rounded.estimated_luts > design.estimated_luts
    # A baseline that is needlessly wide would overstate the saving from binarization.
    assert pruned.estimated_luts < eight_bit.estimated_luts / 2
    assert eight_bit.saving == eight_bit.estimated_luts / design.estimated_luts
    assert design.drop == report.test.drop
    assert sum(layer.estimated_luts for layer in report.layers) <= report.estimated_luts


def test_synthesis_counts_replace_estimates_of_the_same_family(build):
    eight_bit, *others = build.report.baselines
    large = NetworkSize(neurons=1, weights=1, digits=10**5, bits=10**6)
    update_report(build, baselines=(eight_bit.model_copy(update={"size": large}), *others))
    report = binsum.report(build, baselines=True)
    eight_bit, rounded, pruned, design = report.baselines
    assert (eight_bit.luts, design.luts) == (None, report.area.luts)
    assert (
        eight_bit.saving == baselines.estimate_luts_from_size(large, "xc7") / design.estimated_luts
    )
    assert pruned.saving == pruned.luts / design.luts
    # The estimate is of a layout with one trial, and the count of one with the default number.
    saved = baselines.deserialize_designs(build.read_file(BASELINES_FILE))["round"]
    quick_luts, default_luts = (
        synthesize_area(lay_out(saved, schedule).verilog("baseline"), "baseline", "xc7").luts
        for schedule in (Schedule(stages=0, trials=1), Schedule(stages=0))
    )
    assert rounded.luts == default_luts
    assert rounded.estimated_luts == pytest.approx(quick_luts, rel=0.25)
    assert "Counted by Yosys on xc7" in build.read_file("report.html").decode()
    other = binsum.report(build, family="ice40")
    assert {each.family for each in (other.area, *other.baselines)} == {"ice40"}
    assert (other.family, other.baselines[1].luts) == ("xc7", None)


def test_editing_the_verilog_invalidates_verification_and_area(build):
    digests = compute_digests(build.design, build.verilog_path.read_bytes())
    names = ("design_sha256", "verilog_sha256")
    assert update_report(build, verification=VERDICT).verification is None
    update_report(
        build, verification=VERDICT.model_copy(update=dict(zip(names, digests, strict=True)))
    )
    assert binsum.report(build).verification
    assert "✓ Verified" in binsum.Build.open(build)._repr_mimebundle_()["text/html"]
    build = binsum.Build.open(build)
    edit_file(build.verilog_path, "endmodule", "endmodule // edited")
    assert "✓ Verified" not in build._repr_mimebundle_()["text/html"]
    report = update_report(build)
    assert (report.verification, report.area, report.edited) == (None, None, ("network.v",))
    assert "network.v changed after compiling" in build.read_file("report.html").decode()


def test_corrupt_baselines_are_rejected(build):
    (build.path / BASELINES_FILE).write_bytes(b"\x1f\x8b")
    with pytest.raises(binsum.BinsumError, match="is damaged"):
        binsum.report(build, baselines=True)


def test_a_report_needs_no_slow_import():
    code = (
        "import sys, binsum.commands.report; print({'numba', 'scipy', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("positive", [0, 1])
def test_the_roc_curve_passes_through_the_score(positive):
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1], 1000)
    inputs = np.rint(rng.normal(100 + 20 * labels, 15, (2, 2000)).T)
    source_outputs = np.stack([np.zeros(2000), inputs.sum(axis=1) + rng.random(2000)], axis=1)
    evaluator = Evaluator(Rows(inputs, labels), source_outputs, True, 0.01, positive=positive)
    outputs, names = inputs @ [[0, 1], [0, 0]], ("y0", "y1")
    roc = compute_details(evaluator, outputs, names)["roc"]
    scores = measure_accuracy(evaluator, outputs).scores
    index = roc.rates.index(0.01)
    assert roc.label == f"y{positive}"
    assert roc.float_model[index] == pytest.approx(scores.float_model)
    assert roc.binarized[index] == pytest.approx(scores.binarized)
    assert list(roc.binarized) == sorted(roc.binarized)
    assert (roc.rates[0], roc.rates[-1], roc.binarized[-1]) == (0.001, 1, 100)
    single_class = replace(evaluator, rows=Rows(inputs, 0 * labels))
    assert compute_details(single_class, outputs, names)["roc"] is None


def test_a_regression_shows_its_worst_output():
    inputs = np.random.default_rng(0).integers(0, 256, (1000, 2)).astype(float)
    targets = np.column_stack([inputs @ [1, 0], inputs @ [1, 1], np.ones(1000)])
    outputs, names = inputs @ [[1, 1, 0], [0, 0, 0]], ("y0", "y1", "y2")
    fit = compute_details(Evaluator(Rows(inputs), targets, False), outputs, names, save_rows=True)[
        "fit"
    ]
    assert (fit.name, len(fit.points)) == ("y1", 250)
    assert fit.points[0] == (inputs[0].sum(), inputs[0, 0])


def test_a_students_size_is_that_of_its_design():
    context = create_test_context(classification())
    student = create_fixed_point_student(context)
    sums = [node for node in create_design(context, student).nodes if node.kind == "sum"]
    weights = [
        w for node in sums for neuron in node.neurons for w in neuron.compute_weights().values()
    ]
    size = measure_size(student)
    assert (size.weights, size.digits) == (
        len(weights),
        sum(map(len, map(to_signed_digits, weights))),
    )


@pytest.mark.parametrize("family", TARGETS)
def test_the_estimate_from_size_is_near_that_of_a_layout(family):
    weights = np.random.default_rng(0).normal(0, 20, (40, 24)).round().astype(int)
    digits = sum(len(to_signed_digits(weight)) for weight in weights.ravel().tolist())
    size = NetworkSize(neurons=24, weights=weights.size, digits=digits, bits=8 * digits)
    engine = lay_out(make_linear_design(weights), Schedule(family=family, stages=0, trials=1))
    assert baselines.estimate_luts_from_size(size, family) == pytest.approx(
        engine.estimate().luts, rel=0.2
    )
