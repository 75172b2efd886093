"""``binsum compile``, through the command line."""

import json
import subprocess
import sys
from dataclasses import replace
from importlib.metadata import version
from typing import get_args

import numpy as np
import onnx
import pandas as pd
import pytest

import binsum
from binsum import cli
from binsum.option_values import Method
from binsum.quant.exporting import export_onnx
from binsum.quant.graph.model import Model
from binsum.quant.methods.interface import QuantizationMethod
from binsum.quant.methods.registry import METHODS
from binsum.quant.settings import EFFORTS
from tests.problems import BRIEF, blobs, classification, regression, waves

LABELS = np.array(["cat", "dog", "</b> */ $(eel)"])


def create_table(rows):
    frame = pd.DataFrame(rows.inputs, columns=list("abcdef"))
    return frame.assign(kind=LABELS[rows.targets])


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Return a command runner for a directory with model.onnx, train.csv and test.csv."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(EFFORTS, "normal", BRIEF)
    problem = classification()
    model = Model(problem.network, (6,), classifier=True, labels=tuple(LABELS.tolist()))
    onnx.save(export_onnx(model), "model.onnx")
    create_table(problem.rows).to_csv("train.csv", index=False)
    create_table(blobs(2000, seed=1)).to_csv("test.csv", index=False)

    def run_command(line):
        monkeypatch.setattr(sys, "argv", ["binsum", *line.split()])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        if exit_info.value.code:
            raise CommandError(exit_info.value.code, capsys.readouterr().err)
        return capsys.readouterr().out

    return run_command


class CommandError(Exception):
    """A failed command's error message, and its standard error."""


COMPILE = "compile model.onnx --data train.csv -o out"


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_later_commands_need_only_the_build_directory(run_command, tmp_path):
    assert "Not verified" in run_command(f"{COMPILE} --test test.csv")
    (tmp_path / "model.onnx").unlink()
    (tmp_path / "out").rename("moved")
    assert "Verified" in run_command("verify moved")
    assert "LUTs" in run_command("report moved")
    report = json.loads((tmp_path / "moved" / "report.json").read_text())
    assert report["verification"]
    assert 0 < report["area"]["luts"] < report["baselines"][0]["estimated_luts"] / 3
    lines = run_command("predict moved --data test.csv")
    assert lines == run_command("predict moved --data test.csv --on rtl")
    correct = np.array(lines.splitlines()) == pd.read_csv("test.csv")["kind"]
    assert 100 * correct.mean() == pytest.approx(report["test"]["scores"]["binarized"])
    assert report["test"]["drop"] < 2


def test_test_rows_do_not_affect_the_design(run_command, tmp_path):
    run_command(COMPILE)
    run_command("compile model.onnx --data train.csv --test test.csv -o tested")
    for name in ("design.json", "model.v", "interface.json"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "tested" / name).read_bytes()


def test_rows_are_read_by_name_and_predicting_needs_no_label(run_command):
    run_command(COMPILE)
    design, rows = binsum.Build.open("out").design, pd.read_csv("test.csv")
    assert (design.encode(rows[list("fedcba")]) == rows[list("abcdef")].to_numpy()).all()
    rows.assign(kind=rows["kind"].mask(rows.index == 3)).to_csv("blank.csv", index=False)
    assert run_command("predict out --data blank.csv") == run_command("predict out --data test.csv")


def test_a_repeat_keeps_the_verification_and_restores_an_edited_file(run_command, tmp_path):
    run_command(COMPILE)
    run_command("verify out")
    verified = read_files(tmp_path / "out")
    assert "Verified" in run_command(COMPILE)
    assert read_files(tmp_path / "out") == verified
    (tmp_path / "out" / "model.v").write_text("// edited")
    assert "Not verified" in run_command(COMPILE)
    assert (tmp_path / "out" / "model.v").read_bytes() == verified["model.v"]
    run_command("verify out")
    assert "Not verified" in run_command(f"{COMPILE} --method round")


def test_training_rows_given_as_test_rows_are_reported(run_command):
    assert "--test are those of --data" in run_command(f"{COMPILE} --method round --test train.csv")
    assert "those of --data" not in run_command(f"{COMPILE} --method round --test test.csv")


def test_the_lut_budget_holds_after_synthesis(run_command):
    rows = waves(3000)
    model = Model(regression().network, (3,), classifier=False)
    build = binsum.compile(model, (rows.inputs, rows.targets), "out", luts=150, stages=0)
    assert 75 < build.report.area.luts == binsum.report(build).area.luts <= 150
    errors = binsum.predict(build, rows.inputs) - rows.targets
    assert (errors.std(axis=0) < 0.6 * rows.targets.std(axis=0)).all()


def test_a_pinned_interface_survives_a_new_model(run_command, tmp_path):
    run_command(f"{COMPILE} --input-format s12.2 --method round")
    run_command("compile model.onnx --data train.csv -o again --input-format out/interface.json")
    first, second = (binsum.Build.open(name).interface.input for name in ("out", "again"))
    assert first == second
    assert {(field.bits, field.signed, field.scale) for field in second.fields} == {
        (12, True, 0.25)
    }


def test_quadratic_adders_reach_verified_verilog(run_command):
    rows = waves(3000)
    model = Model(regression(quadratic=True, hidden=()).network, (3,), classifier=False)
    build = binsum.compile(model, (rows.inputs, rows.targets), "out")
    assert "product" in {node.kind for node in build.design.nodes}
    assert binsum.verify(build).vectors > 750


def test_a_method_without_a_student_gets_a_full_report(run_command, monkeypatch):
    quantize = METHODS["round"].quantize

    def quantize_without_student(context, goal):
        return replace(quantize(context, goal), method="classical", student=None)

    monkeypatch.setitem(METHODS, "classical", QuantizationMethod(quantize=quantize_without_student))
    # No other test makes this request, so none can read its result from the cache.
    run_command(f"{COMPILE} --method classical --name no_student")
    report = binsum.Build.open("out").report
    assert [baseline.name for baseline in report.baselines] == ["8-bit", "round", "design"]
    assert report.baselines[-1].size is None
    assert report.baselines[-1].estimated_luts > 0
    assert report.held_out.drop <= 1


def test_every_method_option_is_in_the_registry():
    assert {*get_args(Method), "exact"} == set(METHODS)


def test_invalid_input_is_rejected_early_and_keeps_the_previous_build(run_command, tmp_path):
    run_command(f"{COMPILE} --method round")
    before, rows = read_files(tmp_path / "out"), pd.read_csv("train.csv")
    (tmp_path / "broken.onnx").write_bytes((tmp_path / "model.onnx").read_bytes()[:200])
    unsupported = onnx.load("model.onnx")
    next(node for node in unsupported.graph.node if node.op_type == "Relu").op_type = "Hardmax"
    onnx.save(unsupported, "odd.onnx")
    rows.drop(columns=["a", "b"]).to_csv("narrow.csv", index=False)
    rows.assign(c=rows["c"].mask(rows.index == 4)).to_csv("gap.csv", index=False)
    rows[:5].to_csv("short.csv", index=False)
    invalid_commands = {
        "compile absent.onnx --data train.csv -o out": "absent.onnx",
        "compile broken.onnx --data train.csv -o out": "broken.onnx",
        "compile odd.onnx --data train.csv -o out": "Hardmax",
        "compile model.onnx -o out": "--data",
        "compile model.onnx --data absent.csv -o out": "absent.csv",
        "compile model.onnx --data narrow.csv -o out": r"(?s)(?=.*\b6\b)(?=.*\b[45]\b)",
        "compile model.onnx --data gap.csv -o out": r"(?i)(?=.*row 5)(?=.*'c')",
        "compile model.onnx --data short.csv -o out": "only 5 rows",
        "compile model.onnx --data train.csv -o train.csv": "train.csv",
        f"{COMPILE} --test gap.csv": "gap.csv",
        f"{COMPILE} --input-format q8": "q8",
        f"{COMPILE} --input-format u4": "clip",
        f"{COMPILE} --input-mean abc": "--input-mean",
        f"{COMPILE} --max-drop nan": "--max-drop",
        f"{COMPILE} --max-drop 1 --luts 100": "not both",
        f"{COMPILE} --luts 0": "--luts",
        f"{COMPILE} --stages -1": "--stages -1",
        f"{COMPILE} --name module": "module",
        f"{COMPILE} --board kettle": "kettle",
        f"{COMPILE} --board ulx3s --family xc7": "--family",
        f"{COMPILE} --false-positives 5": "--false-positives 5.0",
        f"{COMPILE} --output error": "autoencoder",
        f"{COMPILE} --exact --luts 100": "--luts",
        f"{COMPILE} --effort huge": "huge",
    }
    for line, cause in invalid_commands.items():
        with pytest.raises(CommandError, match=cause) as rejection:
            run_command(line)
        assert "float model's accuracy" not in rejection.value.args[1], line
    assert read_files(tmp_path / "out") == before


def test_a_file_of_the_user_is_never_replaced(run_command, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "model.v").write_text("mine")
    with pytest.raises(CommandError, match=r"model\.v"):
        run_command(COMPILE)
    assert read_files(tmp_path / "out") == {"model.v": b"mine"}


def test_the_version_is_that_of_the_package(run_command):
    assert run_command("--version").split() == ["binsum", version("binsum")]


def test_help_imports_no_large_library():
    script = "import sys, binsum.cli; print({'numpy', 'pydantic', 'onnx'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
