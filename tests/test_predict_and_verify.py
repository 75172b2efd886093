"""``binsum predict`` and ``binsum verify``, through the command line."""

import csv
import io
import json
import shutil

import numpy as np
import pytest

import binsum
from binsum import sim
from binsum.commands.predict import write_predictions
from binsum.hdl.schedule import Schedule
from tests.boards.builds import create_test_build
from tests.commands import edit_file, run_command
from tests.strategies import make_linear_design, set_ranges

LABELS = ("plain", 'with "quotes", commas\nand lines')


def create_linear_build(directory, weights, kind, **output):
    design = make_linear_design(weights, kind=kind)
    design = design.model_copy(update={"output": design.output.model_copy(update=output)})
    return create_test_build(directory, design, Schedule(stages=1)).path


@pytest.fixture(scope="module")
def verified_directory(tmp_path_factory):
    directory = create_linear_build(
        tmp_path_factory.mktemp("net"), [[3, 0], [0, 2]], "class", names=LABELS
    )
    assert run_command("verify", directory).out.startswith("Verified")
    return directory


@pytest.fixture
def directory(verified_directory, tmp_path):
    return shutil.copytree(verified_directory, tmp_path / "copy")


def write_rows_file(directory, text):
    (directory / "rows.csv").write_text(text)
    return directory / "rows.csv"


def is_saved_as_verified(directory):
    return json.loads((directory / "report.json").read_text())["verification"] is not None


@pytest.mark.parametrize("on", ["reference", "rtl"])
def test_each_row_gets_its_label(directory, on):
    rows = write_rows_file(directory, "x1,label,x0\n1,a,5\n5,b,1\n3,a,2\n999,b,171\n")
    result = run_command("predict", directory, "--data", rows, "--on", on)
    assert list(csv.reader(io.StringIO(result.out))) == [[LABELS[k]] for k in (0, 1, 0, 0)]
    assert "were clipped, most of them in the input 'x1'" in result.err


@pytest.mark.parametrize(
    ("kind", "on", "expected"),
    [
        ("class", "rtl", "y0,0\ny0,1\ny1,1\ny0,0\n"),
        ("values", "reference", "19,2,0\n20,2,1\n0,2,1\n0,0,0\n"),
    ],
)
def test_rows_outside_the_operating_range_are_flagged(tmp_path, kind, on, expected):
    design = set_ranges(make_linear_design([[1, 0], [0, 2]], kind=kind), (0, 19))
    directory = create_test_build(tmp_path / "build", design, Schedule(stages=1)).path
    # The port clips -3 to 0, which is in range. It only rounds -0.4 and 19.4.
    rows = write_rows_file(tmp_path, "x0,x1\n19.4,1\n20,1\n-3,1\n-0.4,0\n")
    write_predictions(binsum.predict(directory, rows, on=on, flags=True), text := io.StringIO())
    assert text.getvalue() == expected
    result = run_command("predict", directory, "--data", rows, "--on", on)
    assert result.out.splitlines() == [line[:-2] for line in expected.splitlines()]
    assert "operating range: 2 of 4" in result.err
    assert "On 1 of them m_axis_tuser is 0" in result.err


def test_flags_are_rejected_for_a_build_without_ranges(directory):
    with pytest.raises(binsum.BinsumError, match="--flags needs operating ranges"):
        binsum.predict(directory, np.array([[1, 2]]), flags=True)


def test_values_are_real_and_have_commas(tmp_path):
    directory = create_linear_build(
        tmp_path, [[1, -2]], "values", scales=(0.5, 1.0), offsets=(100.0, 0.25)
    )
    result = run_command("predict", directory, "--data", write_rows_file(directory, "x0\n3\n0\n"))
    assert result.out == "101.5,-5.75\n100,0.25\n"
    assert binsum.predict(directory, np.array([[3]])).tolist() == [[101.5, -5.75]]


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        ("1\n2\n", (), "takes 2 inputs"),
        ("x0,x1\n1,2\n3,\n", (), "row 2, column 'x1' is empty"),
        ("1,2\n", ("--on", "board"), "--port"),
    ],
)
def test_bad_rows_are_named_and_nothing_is_predicted(directory, text, arguments, message):
    result = run_command(
        "predict", directory, "--data", write_rows_file(directory, text), *arguments
    )
    assert message in result.error
    assert not result.out


def test_a_verdict_moves_with_its_directory_and_is_not_simulated_twice(directory, monkeypatch):
    assert binsum.Build.open(directory).report.verification.rows["real"] == 50
    monkeypatch.delattr(sim, "verify")
    result = run_command("verify", directory)
    assert result.out.startswith("Verified")
    assert "were simulated before" in result.err
    for options in ({"seed": 1}, {"four_state": True}, {"data": np.ones((50, 2))}):
        with pytest.raises(AttributeError, match="verify"):
            binsum.verify(directory, **options)


def test_given_rows_are_simulated(directory):
    assert (
        "3 real"
        in run_command("verify", directory, "--data", write_rows_file(directory, "1,2\n" * 3)).out
    )


def test_a_file_that_has_passed_is_not_parsed_again_unless_it_has_changed(directory, monkeypatch):
    rows = write_rows_file(directory, "1,2\n" * 4)
    first = binsum.verify(directory, rows)
    with monkeypatch.context() as patch:
        patch.delattr("binsum.commands.verify.read_codes")
        assert binsum.verify(directory, rows) == first
    assert binsum.verify(directory, write_rows_file(directory, "1,2\n" * 5)).rows["real"] == 5
    assert (
        "takes 2 inputs"
        in run_command("verify", directory, "--data", write_rows_file(directory, "1\n")).error
    )
    assert binsum.Build.open(directory).report.verification.rows["real"] == 5


def test_edited_rows_are_named(directory):
    np.savez(directory / "rows.npz", codes=np.ones((3, 2), int))
    result = run_command("verify", directory)
    assert "rows.npz has been edited" in result.err
    assert "(3 real" in result.out


def copy_other_verilog(directory):
    other = create_linear_build(directory.parent / "other", [[3, 0], [0, 3]], "class", names=LABELS)
    shutil.copy(other / "net.v", directory)


@pytest.mark.parametrize(
    ("change", "name", "message"),
    [
        (copy_other_verilog, "net.v", "differs from the reference"),
        (
            lambda directory: edit_file(directory / "design.json", '"offset":0,', '"offset":1,'),
            "design",
            "differs",
        ),
        (
            lambda directory: edit_file(directory / "design.json", "plain", "fancy"),
            "design",
            "does not describe",
        ),
        (
            lambda directory: edit_file(directory / "design.json", "{", "{ "),
            "design",
            "No mismatch",
        ),
        (
            lambda directory: edit_file(directory / "interface.json", "{", "{ "),
            "interface",
            "No mismatch",
        ),
        (lambda directory: edit_file(directory / "net.v", "\n", " \n"), "net.v", "No mismatch"),
        (lambda directory: (directory / "net.v").write_text(""), "net.v", "net.v"),
    ],
)
def test_an_edited_build_is_never_verified(directory, change, name, message):
    assert is_saved_as_verified(directory)
    change(directory)
    assert binsum.Build.open(directory).report.verification is None
    stderr = run_command("predict", directory, "--data", write_rows_file(directory, "1,2\n")).err
    assert name in stderr.partition("has been edited")[0]
    result = run_command("verify", directory)
    assert message in result.error
    assert not result.out
    assert not is_saved_as_verified(directory)


def test_a_missing_verilog_file_is_named(directory):
    (directory / "net.v").unlink()
    for name in ("verify", "report"):
        assert "net.v: No such file" in run_command(name, directory).error


def test_saved_rows_are_never_unpickled(directory):
    np.savez(directory / "rows.npz", codes=np.array([[1, None]], object))
    assert "rows.npz is damaged" in run_command("verify", directory).error
