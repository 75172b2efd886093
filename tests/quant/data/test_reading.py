import datetime
import io
import os
import subprocess
import sys
import tracemalloc
import zipfile
from threading import Thread

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binsum.quant.data import limits
from binsum.quant.data.datasets import read_datasets
from binsum.quant.data.reading import get_sample_shape, read_data
from binsum.quant.graph.model import Model
from binsum.support.errors import BinsumError
from tests.quant.networks import make_random_network

NAMES = ("width", "größe", "mass")
INPUTS = np.array([[7, 0.5, -1.25], [3, 12.75, 0], [9, 1.5, 2e-7], [4, -3.5, 1234.5]])
LABELS = ["cat", "None", "café", "big dog"]
FRAME = pd.DataFrame(INPUTS, columns=NAMES).assign(kind=LABELS)


@pytest.fixture
def read_csv(tmp_path):
    def read_csv(text, input_count=3, **options):
        (tmp_path / "rows.csv").write_text(text, encoding="utf-8")
        return read_data(tmp_path / "rows.csv", input_count=input_count, **options)

    return read_csv


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    marks=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", "|.", ",,", " ."]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from(["", "Measurements\n\n", "Run 7, 2024\n"]),
    quoting=st.sampled_from([0, 1]),
    flags=st.tuples(*[st.booleans()] * 5),
)
def test_every_dialect_gives_the_same_samples(
    tmp_path_factory, marks, encoding, newline, title, quoting, flags
):
    header, index, label_first, has_empty_rows, has_model = flags
    frame = FRAME[["kind", *NAMES]] if label_first else FRAME
    text = frame.to_csv(sep=marks[0], decimal=marks[1], header=header, index=index, quoting=quoting)
    if has_empty_rows:
        text = text.replace("\n", "\n\n", 1) + marks[0] * (3 + index) + "\n\n"
    if marks[0] == " " and (index or title):
        title, text = "", frame.to_csv(sep=" ", header=header, index=False)
    path = tmp_path_factory.getbasetemp() / "table.csv"
    path.write_text(title + text, encoding=encoding, newline=newline)
    samples = read_data(path, input_count=3 if has_model else None)
    np.testing.assert_allclose(samples.inputs, INPUTS, rtol=1e-15)
    assert samples.labels.tolist() == LABELS
    assert samples.input_names == (NAMES if header else None)


@pytest.mark.parametrize(
    "text",
    [
        "a,b,c\n5,6,7\n8,9,4\n",
        " a , b , c \n 5 , 6 , 7 \n 8 , 9 , 4 \n",
        "a,b,c,\n5,6,7,\n8,9,4,\n",
        "a,b,c\n5,6,7,\n8,9,4,\n",
        ",,,\n,a,b,c\n,5,6,7\n,8,9,4\n",
        'a,b,c\n"r1",5,6,7\n"r2",8,9,4\n',
        "Unnamed: 0,a,b,c\n31,5,6,7\n12,8,9,4\n",
        "id,a,b,c\n31,5,6,7\n12,8,9,4\n",
        "sep=;\na;b;c\n5;6;7\n8;9;4\n",
        "# a b c\n5.0e+00   6 7\n  8 9 4\n",
        "0,1,2\n5,6,7\n8,9,4\n",
        "a,b,c,label\n5,6,7,\n8,9,4,\n",
        "x,y,z\n5,6,7\n8,9,4",
        '"a","b","c"\n"31",5,6,7\n"12",8,9,4\n',
        "5,6,7,\n8,9,4,\n",
        "a,b,c\n5,6,7\n  \n8,9,4\n",
        "Na,Mg,Al\n5,6,7\n8,9,4\n",
        "2024\na,b,c\n5,6,7\n8,9,4\n",
    ],
)
def test_layout_detection(read_csv, text):
    samples = read_csv(text)
    assert samples.inputs.tolist() == [[5, 6, 7], [8, 9, 4]]
    assert samples.inputs.dtype == np.uint8
    assert samples.labels is None


@pytest.mark.parametrize(
    ("text", "options", "labels"),
    [
        ("a,Label,b,c\n5,1,6,7\n", {}, [1]),
        ("a,Label,b,c\n5,1,6,7\n", {"input_count": None}, [1]),
        ("x,y,z,kind\n5,6,7,1\n", {"input_count": None}, [1]),
        ("y,a,b,c\n1,5,6,7\n", {"input_count": None}, [1]),
        ("k,a,b,c\n1,5,6,7\n", {"label": "k"}, [1]),
        ("1,5,6,7\n", {"label": "1"}, [1]),
        ("c,k,A,b\n7,1,5,6\n", {"input_names": ["a", "b", "c"]}, [1]),
        ("note,c,class,a,b\nhi,7,1,5,6\n", {"input_names": ["a", "b", "c"]}, [1]),
        ("x1,x2,x3,k\n5,6,7,1\n", {"input_names": ["x0", "x1", "x2"]}, [1]),
        ("id,a,b,c,class\nr1,5,6,7,1\n", {"input_count": None}, [1]),
        ("class,a,b,c\noak,5,6,7\n", {"input_count": None}, ["oak"]),
        ("a,,b,c,k\n5,,6,7,1\n", {"input_count": None}, [1]),
        ("a,,b,c,k\n5,,6,7,1\n", {"input_names": ["a", "b", "c"]}, [1]),
        ("30,10,20,k\n7,5,6,1\n", {"input_names": ["10", "20", "30"]}, [1]),
        ("a,b,c,p,q\n5,6,7,0,1\n", {}, [[0, 1]]),
        ("a,b,c,p,q\n5,6,7,2,3\n", {"output_count": 2}, [[2, 3]]),
        ("p,q,a,b,c\n2,3,5,6,7\n", {"label": "q,p"}, [[3, 2]]),
    ],
)
def test_label_detection(read_csv, text, options, labels):
    samples = read_csv(text, **options)
    assert (samples.inputs.tolist(), samples.labels.tolist()) == ([[5, 6, 7]], labels)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "no rows"),
        ("a,b,c\n", {}, "no rows"),
        ("a,b\n5,6\n", {}, "2 columns.*takes 3"),
        ("a,b,label\n5,6,1\n", {}, "2 columns beside the label 'label'.*takes 3"),
        ("a,b,c,d,e\n5,6,7,8,9\n", {}, "5 columns.*takes 3"),
        ("a,b,c\n5,6,7\n5,,7\n", {}, "row 2, column 'b' is empty"),
        ("a,b,c\n5,6,7\n5,6\n", {}, "row 2, column 'c' is empty"),
        ("5,,7\n5,6,7\n5,6,7\n", {}, "row 1, column 2 is empty"),
        ("a,b,c\n5,6,7\n5,NaN,7\n", {}, "row 2, column 'b'.*NaN"),
        ("a,b,c\n5,6,inf\n", {}, "row 1, column 'c' is infinite"),
        ("a,b,c\n5,oops,7\n5,6,7\n5,6,7\n", {}, "row 1, column 'b': 'oops'"),
        ('a,b,c\n5,"1,234",7\n', {}, "'1,234'.*thousands"),
        ("a;b;c\n5;2,5;7\n5;1.234;7\n", {}, r"row 2.*'1\.234'"),
        ("a,b,c\n5,6,7\n5,6,7,8\n", {}, "line 3"),
        ("a,b,c\n5,5,6,5,7,5\n", {}, "3 names.*6 values"),
        ("a,b,c,label\n5,6,7,cat\n5,6,7,\n", {}, "row 2, column 'label' is empty"),
        (".1,,.3,1.5\n.2,,.3,1.7\n", {}, "column 2 is empty"),
        (",.2,.3,1.5\n,.4,.3,1.7\n", {}, "column 1 is empty"),
        ("a,,c,k\n.1,,.3,1.5\n", {}, "column 2 is empty"),
        ("a,b,c\n5,6,7,1\n8,9,4,0\n", {}, "3 names.*4 values"),
        ("id,a,b\n1,6,7\n2,9,4\n3,5,5\n", {}, "'id' is a row index"),
        ("5 6 7 1\n5 7 1\n8 9 4 0\n", {"keep_labels": False}, "row 2.*3 of 4 fields"),
        ('5,6,7,"a\n8,9,4,b"\n1,1,1,c\n', {}, "quote in data row 1"),
        ("a\n5\n\n6\n", {"input_count": 1}, "row 2, column 'a' is empty"),
        ("a,b,c,k\n5,6,7,1\n5,6,7,0\n5,6,7,NA\n", {}, "row 3, column 'k'"),
        ("class,a,b,survived\n3,40,79,0\n", {"input_count": None}, "'class'.*'survived'.*--label"),
        ("class,a,b,survived\n3,40,79,0\n", {}, "'class'.*'survived'.*--label"),
        ("label,a,target\n3,40,0\n", {"input_count": None}, "'label'.*'target'.*--label"),
        ("sex,a,k\nf,40,0\nm,41,0\n", {"input_count": None}, "'sex'.*'k'.*--label"),
        ("day,a,k\n2024-05-01,4,0.5\n", {"input_count": None}, "'day'.*'k'.*--label"),
        ("a,b,c,k\n5,6,7,\n", {"label": "k"}, "--label k is empty"),
        ("a,b,c,k\n5,6,7,1\n", {"label": "k,k"}, "twice"),
        ("a,a,c\n5,6,7\n", {}, "two columns called 'a'"),
        ("a,b,c\n5,6,7\n", {"label": "kind"}, "no column 'kind'.*'a', 'b', 'c'"),
        ("a,b,d\n5,6,7\n", {"input_names": ["a", "b", "c"]}, "lacks 'c'"),
    ],
)
def test_invalid_table_is_rejected(read_csv, text, options, message):
    with pytest.raises(BinsumError, match=message):
        read_csv(text, **options)


def test_every_source_type_gives_the_same_samples(tmp_path):
    FRAME.to_parquet(tmp_path / "rows.parquet")
    np.savez(tmp_path / "rows.npz", X=INPUTS, y=np.char.encode(LABELS))
    np.save(tmp_path / "rows.npy", INPUTS.astype(">f8"))
    FRAME.to_excel(tmp_path / "rows.xlsx")
    (tmp_path / "parts.parquet").mkdir()
    FRAME.to_parquet(tmp_path / "parts.parquet" / "0.parquet")
    paths = [tmp_path / name for name in ("rows.parquet", "parts.parquet", "rows.xlsx")]
    pairs = (INPUTS.tolist(), LABELS), (FRAME[list(NAMES)], FRAME["kind"])
    for source in (*paths, str(tmp_path / "rows.npz"), FRAME, *pairs):
        samples = read_data(source, input_count=3)
        assert np.array_equal(samples.inputs, INPUTS)
        assert samples.labels.tolist() == LABELS
    unlabelled = read_data(tmp_path / "rows.npy", input_count=None)
    assert np.array_equal(unlabelled.inputs, INPUTS)
    assert unlabelled.inputs.dtype.isnative
    assert unlabelled.labels is None


def test_invalid_source_is_rejected(tmp_path, monkeypatch):
    with_nan = np.zeros((200_000, 3))
    with_nan[150_000, 1] = np.nan
    np.savez(tmp_path / "objects.npz", x=np.array([{}], object))
    np.savez(tmp_path / "keys.npz", a=INPUTS, b=INPUTS)
    for name in ("cut.npz", "cut.parquet", "book.xlsx"):
        (tmp_path / name).write_bytes((tmp_path / "keys.npz").read_bytes()[:100])
    (tmp_path / "keys.xlsx").write_bytes((tmp_path / "keys.npz").read_bytes())
    for source, message in [
        (pd.DataFrame([[1, 2, 3], [None] * 3]), "row 2, column 1"),
        (with_nan, "row 150001, column 2"),
        (np.zeros((5, 4)), "4 values.*takes 3"),
        ((INPUTS, [1, 2]), r"4 rows.*\(2,\)"),
        ([[1, 2, 3], [1]], "as an array"),
        (None, "no rows"),
        (tmp_path / "absent.csv", "No such file"),
        (tmp_path / "objects.npz", "Python objects"),
        (tmp_path / "keys.npz", "none called 'x'"),
        (tmp_path / "cut.npz", "damaged"),
        (tmp_path / "cut.parquet", "damaged"),
        (tmp_path / "book.xlsx", "damaged"),
        (tmp_path / "keys.xlsx", "damaged"),
        (tmp_path / "book.xls", "Save it as CSV"),
    ]:
        with pytest.raises(BinsumError, match=message):
            read_data(source, input_count=3)
    monkeypatch.setattr(limits, "MAX_ROWS", 3)
    with pytest.raises(BinsumError, match="more than 3 rows"):
        read_data(INPUTS, input_count=3)


def test_images_are_flattened_without_a_copy():
    images = np.zeros((100_000, 8, 8), np.uint8)
    tracemalloc.start()
    samples = read_data(images, input_count=64)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.shares_memory(samples.inputs, images)
    assert peak < images.nbytes / 10


@settings(max_examples=80, derandomize=True, deadline=None)
@given(
    damaged_columns=st.sets(st.integers(0, 3), min_size=1, max_size=3),
    marker=st.sampled_from(["", "#N/A", "NA", "?", "-", "#DIV/0!", "null", "(2)"]),
    label=st.sampled_from(["", ",oak", ",1"]),
    title=st.sampled_from(["", "Measurements\n"]),
)
def test_incomplete_first_row_is_never_a_title_or_header(
    tmp_path_factory, damaged_columns, marker, label, title
):
    first = ",".join(marker if index in damaged_columns else "0.5" for index in range(4))
    rows = [first, "0.1,0.2,0.3,0.4", "0.5,-0.5,0.1,0.2", "-0.7,0.3,0.2,0.1"]
    path = tmp_path_factory.getbasetemp() / "incomplete.csv"
    path.write_text(title + "".join(f"{row}{label}\n" for row in rows))
    with pytest.raises(BinsumError, match=r"row 1\b"):
        read_data(path, input_count=4)


@pytest.mark.parametrize("first_row", ["0.1,0.4", "0.1", "0.1,oops,0.3,0.4"])
def test_short_or_malformed_first_row_is_rejected(read_csv, first_row):
    with pytest.raises(BinsumError, match=r"row 1\b"):
        read_csv(f"{first_row}\n" + "0.1,0.2,0.3,0.4\n" * 3, input_count=4)


def format_spectra(labels):
    values = np.random.default_rng(0).random((20, 4)).round(4)
    return pd.DataFrame(values).assign(kind=labels * 10).to_csv(header=False, index=False)


@pytest.mark.parametrize("labels", [["oak", "elm"], [0, 1]])
@pytest.mark.parametrize("names", ["400,410,420,430", "1,2,3,4", "400.5,455.1,431.9,702.3"])
def test_numeric_column_names_are_a_header(read_csv, names, labels):
    samples = read_csv(f"{names},species\n{format_spectra(labels)}", input_count=None)
    assert samples.input_names == tuple(names.split(","))
    assert samples.labels.tolist() == labels * 10


@pytest.mark.parametrize(
    "first_row", ["0.1,0.7,0.3,0.2,rare", "400,410,420,430,oak", "0,0,0,0,ash"]
)
def test_unusual_first_row_is_data(read_csv, first_row):
    samples = read_csv(f"{first_row}\n{format_spectra(['oak', 'elm'])}", input_count=None)
    assert (len(samples.inputs), samples.input_names) == (21, None)


def test_ambiguous_numeric_first_row_is_rejected(read_csv):
    with pytest.raises(BinsumError, match=r"line 1 may be a header.*data row 1"):
        read_csv(f"400,410,420,430,440\n{format_spectra([0, 1])}", input_count=5)


def test_summary_lists_everything_that_was_read_or_skipped(read_csv, tmp_path, capsys):
    text = "Survey\n\nid,c,a,b,note,class,\n7,1,2,3,hi,oak,\n,,,,,,\n9,4,5,6,ho,elm,\n"
    read_csv(text, input_names=["a", "b", "c"])
    output = capsys.readouterr()
    (line,) = output.err.splitlines()
    read, skipped = line.split("skipped")
    for expected in (str(tmp_path), "2 rows", "3 input columns ('a', 'b', 'c')", "column 'class'"):
        assert expected in read
    for expected in ("1 title line", "2 empty rows", "1 trailing", "index column 'id'", "'note'"):
        assert expected in skipped
    assert not output.out


def test_summary_lists_unused_arrays_and_a_named_index(tmp_path, capsys):
    np.savez(tmp_path / "rows.npz", x=INPUTS, labels=LABELS)
    read_data(tmp_path / "rows.npz", input_count=3)
    assert "unused array 'labels'" in capsys.readouterr().err
    read_data(FRAME.set_index("kind"), input_count=3)
    assert "index 'kind'" in capsys.readouterr().err


def test_notes_contain_no_path_or_value(read_csv, tmp_path):
    (note,) = read_csv("id,p,q,r,k\n31,555,666,777,oak\n", input_names=["a", "b", "c"]).notes
    assert not any(text in note for text in (tmp_path.name, "rows.csv", "555", "oak"))


@pytest.mark.parametrize("source", [INPUTS, (INPUTS, LABELS), (FRAME[list(NAMES)], LABELS)])
def test_label_is_rejected_without_a_label_column(source):
    with pytest.raises(BinsumError, match="--label kind has no effect"):
        read_data(source, input_count=3, label="kind")


def write_workbook(path, sheets, replacements=()):
    """Write ``sheets``, and then apply ``(old, new)`` byte replacements to their XML."""
    workbook, buffer = openpyxl.Workbook(), io.BytesIO()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    workbook.save(buffer)
    with zipfile.ZipFile(buffer) as original, zipfile.ZipFile(path, "w") as archive:
        members = {name: original.read(name) for name in original.namelist()}
        for old, new in replacements:
            assert any(old in content for content in members.values())
            members = {name: content.replace(old, new) for name, content in members.items()}
        for name, content in members.items():
            archive.writestr(name, content)
    return path


SHEET = [["a", "b", "c"], [5, 6, 7], [8, 9, 4]]
FORMULA_SHEET = [*SHEET[:2], [8, 9, "=2+2"]]
DATE = datetime.date(2024, 5, 1)


@pytest.mark.parametrize(
    ("sheets", "replacements"),
    [
        ({"notes": [["About"], ["Version", 2], ["By us"]], "data": SHEET, "hidden": SHEET}, []),
        ({"data": [["Survey"], [DATE], [], *([None, *row] for row in SHEET)]}, []),
        ({"data": [SHEET[0], ["5", " 6 ", 7], [], SHEET[2]]}, []),
        ({"data": [["day", *SHEET[0]], *([DATE, *row] for row in SHEET[1:])]}, []),
        ({"data": FORMULA_SHEET}, [(b"<f>2+2</f>", b"<f>2+2</f><v>4</v>")]),
        ({"data": [*SHEET, ['=""']]}, [(b'<c r="A4">', b'<c r="A4" t="str">')]),
        ({"data": SHEET}, [(b'ref="A1:C3"', b'ref="A1:B2"')]),
    ],
)
def test_workbook_layouts(tmp_path, sheets, replacements):
    samples = read_data(write_workbook(tmp_path / "rows.xlsx", sheets, replacements), input_count=3)
    assert (samples.input_names, samples.inputs.tolist()) == (("a", "b", "c"), SHEET[1:])


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"train": SHEET, "test": SHEET}, "2 visible sheets.*'train', 'test'"),
        ({"data": [*SHEET, ["=1", "=2", "=3"]]}, "cell A4 has no cached"),
        ({"data": [*SHEET, [1, DATE, 3]]}, "row 3, column 'b'.*2024-05-01"),
        ({"data": [*SHEET, [1, "#DIV/0!", 3]]}, "row 3, column 'b'.*#DIV/0!"),
        ({"data": []}, "no rows"),
    ],
)
def test_invalid_workbook_is_rejected(tmp_path, sheets, message):
    with pytest.raises(BinsumError, match=message):
        read_data(write_workbook(tmp_path / "rows.xlsx", sheets), input_count=3)


def serialize_frame(file_format):
    buffer = io.BytesIO()
    if file_format == "npz":
        np.savez(buffer, x=INPUTS, y=LABELS)
    elif file_format == "npy":
        np.save(buffer, INPUTS)
    else:
        getattr(FRAME, f"to_{file_format}")(buffer, index=False)
    return buffer.getvalue()


def start_named_pipe(path, content):
    os.mkfifo(path)
    Thread(target=path.write_bytes, args=[content], daemon=True).start()
    return path


@pytest.mark.parametrize("file_format", ["csv", "parquet", "excel", "npz", "npy"])
def test_pipe_format_is_detected_from_its_content(tmp_path, monkeypatch, file_format):
    content = serialize_frame(file_format)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "-").write_text("1,2,3\n")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    for source in ("-", start_named_pipe(tmp_path / "pipe", content)):
        assert np.array_equal(read_data(source, input_count=3).inputs, INPUTS)


def test_pipe_is_read_once_for_several_datasets(tmp_path, capsys):
    np.save(buffer := io.BytesIO(), inputs := np.tile(INPUTS, (5, 1)))
    path = start_named_pipe(tmp_path / "pipe.npy", buffer.getvalue())
    model = Model(make_random_network(np.random.default_rng(0), (3, 2)), (3,))
    assert get_sample_shape(path) is None
    training, (test,), _, _ = read_datasets(model, path, [str(path)], None, None)
    assert np.array_equal(training.inputs, inputs)
    assert np.array_equal(test.inputs, inputs)
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_oversized_pipe_is_rejected(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 1 << 21)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"1,2,3\n" * 400_000)))
    with pytest.raises(BinsumError, match="2,097,152 bytes"):
        read_data("-", input_count=3)


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"a": [0] * 60, "b": 1}, "more than 100 values"), ({"a": [[0] * 50] * 3}, "'a'.*lists")],
)
def test_parquet_value_limit(tmp_path, monkeypatch, columns, message):
    pd.DataFrame(columns).to_parquet(tmp_path / "rows.parquet")
    monkeypatch.setattr(limits, "MAX_TABLE_VALUES", 100)
    with pytest.raises(BinsumError, match=message):
        read_data(tmp_path / "rows.parquet", input_count=1)


MEASURE_REJECTIONS = """
import sys, tracemalloc
import pyarrow
import binsum.quant.data.parquet, binsum.quant.data.workbooks
from binsum.quant.data.reading import read_data
from binsum.support.errors import BinsumError

tracemalloc.start()
for path in sys.argv[1:]:
    try:
        read_data(path, input_count=1)
    except BinsumError as error:
        print(error)
print(tracemalloc.get_traced_memory()[1] + pyarrow.default_memory_pool().max_memory())
"""


def test_oversized_files_are_rejected_from_their_metadata(tmp_path):
    group = pa.table({"a": pa.nulls(1_000_000, pa.float64())})
    with pq.ParquetWriter(tmp_path / "rows.parquet", group.schema) as writer:
        for _ in range(51):
            writer.write_table(group)
    for name, shape in (("rows.npy", (60_000_000, 1)), ("bytes.npy", (1_000, 2_000_000))):
        with (tmp_path / name).open("wb") as file:
            header = {"descr": "<f8", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
    with zipfile.ZipFile(tmp_path / "rows.npz", "w") as archive:
        archive.write(tmp_path / "rows.npy", "x.npy")
    write_workbook(tmp_path / "cells.xlsx", {"data": SHEET}, [(b"A1:C3", b"A1:XFD1048576")])
    paths = sorted(tmp_path.iterdir())
    command = [sys.executable, "-c", MEASURE_REJECTIONS, *paths]
    *messages, peak = subprocess.check_output(command, text=True).splitlines()
    for path, message in zip(paths, messages, strict=True):
        assert "more than" in message
        assert f" {path.stem}." in message
    assert int(peak) < 20 << 20
