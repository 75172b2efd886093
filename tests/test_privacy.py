"""By default no row, target value or path of the user's enters a build directory or the cache."""

import gzip
import io
import json
import zipfile

import numpy as np
import onnx
import pandas as pd
import pytest

import binsum
from binsum.commands.verify import load_saved_codes
from binsum.quant.exporting import export_onnx
from binsum.quant.graph.model import Model
from binsum.quant.settings import EFFORTS
from tests.problems import BRIEF, regression, waves

DIRECTORY_NAME = "confidential_study"


@pytest.fixture
def inputs_directory(tmp_path, monkeypatch):
    """Holds model.onnx and rows.csv. The model scores poorly, so the report gets a note on that."""
    monkeypatch.setitem(EFFORTS, "normal", BRIEF)
    monkeypatch.setenv("BINSUM_CACHE", str(tmp_path / "cache"))
    (directory := tmp_path / DIRECTORY_NAME).mkdir()
    onnx.save(
        export_onnx(Model(regression().network, (3,), classifier=False)), directory / "model.onnx"
    )
    rows = waves(400)
    noise = np.random.default_rng(1).normal(size=rows.targets.shape) * 2 * rows.targets.std(axis=0)
    values = np.c_[rows.inputs, np.float32(rows.targets + noise)]
    frame = pd.DataFrame(values, columns=[*"abcyz"])
    (directory / "rows.csv").write_text("Patient Jane Roe\n" + frame.to_csv(index=False))
    return directory


def read_uncompressed(path):
    content = path.read_bytes()
    if path.suffix == ".npz":
        archive = zipfile.ZipFile(io.BytesIO(content))
        return b"".join(map(archive.read, archive.namelist()))
    return gzip.decompress(content) if path.suffix == ".gz" else content


def find_leaks(inputs_directory, design):
    """Return the kinds of the user's data that occur in any file outside ``inputs_directory``."""
    frame = pd.read_csv(inputs_directory / "rows.csv", skiprows=1).astype(np.float32)
    codes = design.encode(frame[list("abc")].to_numpy())
    patterns = {
        "path": [DIRECTORY_NAME.encode(), b"rows.csv"],
        "title": [b"Jane Roe"],
        "row": [pair.tobytes() for pair in codes.reshape(-1, 6)],
        "target": [repr(value)[:9].encode() for value in frame["y"].tolist() if value % 2**-8],
    }
    paths = [path for path in inputs_directory.parent.rglob("*") if path.is_file()]
    content = b"".join(read_uncompressed(path) for path in paths if path.parent != inputs_directory)
    return {kind for kind, texts in patterns.items() if any(text in content for text in texts)}


@pytest.mark.parametrize("command", ["compile", "sweep"])
@pytest.mark.parametrize(("save_rows", "expected"), [(False, set()), (True, {"row", "target"})])
def test_rows_are_saved_only_on_request(inputs_directory, command, save_rows, expected):
    model, rows = inputs_directory / "model.onnx", inputs_directory / "rows.csv"
    output = inputs_directory.with_name("output")
    options = {"test": rows, "label": "y,z", "method": "round", "save_rows": save_rows}
    if command == "sweep":
        binsum.sweep(model, rows, output, points=2, **options)
        build = binsum.Build.open(output / "point-1")
    else:
        build = binsum.compile(model, rows, output, **options)
    assert any("poorly" in note for note in build.report.notes)
    assert find_leaks(inputs_directory, build.design) == expected
    assert len(load_saved_codes(build)) == 400 * save_rows
    assert (json.loads(build.read_file("report.json"))["fit"] is not None) == save_rows


def test_a_new_compile_removes_the_saved_rows(inputs_directory):
    arguments = [inputs_directory / name for name in ("model.onnx", "rows.csv", "../output")]
    for save_rows in (True, False):
        build = binsum.compile(*arguments, label="y,z", method="round", save_rows=save_rows)
        assert (build.path / "rows.npz").exists() == save_rows
