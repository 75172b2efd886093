import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from binsum.hdl.interface import BLOCK_ROWS, Interface, Port, Slot
from binsum.support.errors import BinsumError
from tests.strategies import draw_designs, make_linear_design, make_random_codes, set_ranges


@st.composite
def draw_port_and_rows(draw):
    """Fields of any width, with gaps, in any order."""
    fields, end = [], 0
    for index in range(draw(st.integers(1, 6))):
        signed = draw(st.booleans())
        bits, lsb = draw(st.integers(1, 63 + signed)), end + draw(st.sampled_from([0, 0, 3, 70]))
        fields.append(Slot(name=f"f{index}", bits=bits, signed=signed, lsb=lsb))
        end = lsb + bits
    port = Port(width=-(-end // 8) * 8, fields=draw(st.permutations(fields)))
    values = [st.integers(f.low, f.high) | st.sampled_from([f.low, f.high]) for f in port.fields]
    return port, draw(st.lists(st.tuples(*values), min_size=1, max_size=4))


@given(draw_port_and_rows())
def test_packing_agrees_with_python_integers(case):
    port, rows = case
    frames = port.pack(rows)
    for row, frame in zip(rows, frames, strict=True):
        word = sum(value % 2**f.bits << f.lsb for value, f in zip(row, port.fields, strict=True))
        assert frame.tobytes() == word.to_bytes(port.width // 8, "little")
    assert list(map(tuple, port.unpack(frames).tolist())) == rows


def test_beats_follow_each_other():
    fields = [Slot(name="a", bits=4, signed=True, lsb=2, beat=beat) for beat in (1, 0)]
    assert Port(beats=2, width=8, fields=fields).pack([[-1, 1]]).tolist() == [[0b100, 0b111100]]


@pytest.mark.parametrize("rows", [0, 2 * BLOCK_ROWS + 1])
def test_any_number_of_rows_in_a_narrow_type(rows):
    design = make_linear_design([[1]] * 20, bits=7, signed=True)
    port = Interface.from_design(design, module="net", latency=0).input
    codes = make_random_codes(design, rows).astype(np.int8)
    np.testing.assert_array_equal(port.unpack(port.pack(codes)), codes)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[0, 256]], "256 does not fit the field 'x1', which holds 0 to 255"),
        ([[-1, 0]], "-1 does not fit the field 'x0'"),
        ([[1]], r"rows of 2 integers.*\(1, 1\)"),
        ([[1.0, 2.0]], "float64"),
    ],
)
def test_rows_that_do_not_fit_are_rejected(rows, message):
    with pytest.raises(BinsumError, match=message):
        Interface.from_design(make_linear_design([[1], [1]]), module="net", latency=0).input.pack(
            rows
        )


@pytest.mark.parametrize(
    ("offset", "bits"),
    [(0, 8), (127, 8), (128, 16), (-128, 8), (-129, 16), (2**23, 32), (1 - 2**62, 64)],
)
def test_scores_take_the_fewest_whole_bytes(offset, bits):
    design = make_linear_design([[0, 0]], offsets=[0, offset])
    port = Interface.from_design(design, module="net", latency=0).output
    assert [(f.lsb, f.bits, f.signed) for f in port.fields] == [(0, bits, True), (bits, bits, True)]


@pytest.mark.parametrize(("classes", "bits"), [(1, 8), (256, 8), (257, 16)])
def test_a_class_is_unsigned(classes, bits):
    interface = Interface.from_design(
        make_linear_design([[1] * classes], kind="class"), module="a", latency=0
    )
    assert [(f.bits, f.signed) for f in interface.output.fields] == [(bits, False)]
    assert len(interface.output.labels) == len(interface.scores.fields) == classes


@given(design=draw_designs())
def test_the_file_alone_drives_a_design(tmp_path_factory, design):
    path = tmp_path_factory.getbasetemp() / "interface.json"
    Interface.from_design(design, module="net", latency=3).save(path)
    interface, codes = Interface.load(path), make_random_codes(design, 20)
    assert interface == Interface.from_design(design, module="net", latency=3)
    assert 0 <= interface.input.width - sum(field.bits for field in design.inputs) < 8
    for port, rows in (
        (interface.input, codes),
        (interface.output, design.evaluate(codes)),
        (interface.scores, design.scores(codes)),
    ):
        np.testing.assert_array_equal(port.unpack(port.pack(rows)), rows)


def make_contract():
    field = {"beat": 0, "lsb": 0, "bits": 8, "signed": False, "scale": 1.0, "offset": 0.0}
    inputs = [{**field, "name": "x0"}, {**field, "name": "x1", "lsb": 8}]
    output = {"beats": 1, "width": 8, "fields": [{**field, "name": "class"}]}
    return {
        **{"format": 1, "module": "net", "latency": 3, "interval": 1},
        "input": {"beats": 1, "width": 16, "fields": inputs},
        "output": {"kind": "class", "labels": ["y0", "y1"], **output},
    }


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_file_keeps_its_contract(tmp_path, encoding):
    path = tmp_path / "interface.json"
    Interface.from_design(
        make_linear_design([[1, 2], [3, 4]], kind="class"), module="net", latency=3
    ).save(path)
    assert json.loads(path.read_text()).items() >= make_contract().items()
    path.write_text(json.dumps(make_contract()), encoding=encoding)
    assert Interface.load(path).input.pack([[1, 2]]).tobytes() == b"\x01\x02"


def test_ranges_and_their_flag_are_format_2():
    design = set_ranges(make_linear_design([[1], [2]]), [(0, 19), (4, 255)])
    content = json.loads(Interface.from_design(design, module="net", latency=3).to_json())
    assert content["format"] == 2
    assert [field["range"] for field in content["input"]["fields"]] == [[0, 19], [4, 255]]
    assert content.pop("out_of_range") == {"signal": "m_axis_tuser", "bit": 0}
    with pytest.raises(BinsumError, match="out_of_range must be present"):
        Interface.parse_json(json.dumps(content).encode(), "interface.json")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 1', '"format": 3', "has format 3.*Upgrade"),
        ('"lsb": 8', '"lsb": 7', "'x0' and 'x1' overlap"),
        ('"lsb": 8', '"lsb": 9', "'x1' lies outside its port"),
        ('"beat": 0', '"beat": 1', "'x0' lies outside its port"),
        ('"width": 16', '"width": 17', "input.width"),
        ('"net"', '"net work"', "at module"),
        ('"latency": 3', '"latency": -1', "at latency"),
        ("}", "", "Invalid JSON"),
    ],
)
def test_damaged_files_are_rejected(tmp_path, old, new, message):
    path = tmp_path / "interface.json"
    path.write_text(json.dumps(make_contract()).replace(old, new, 1))
    with pytest.raises(BinsumError, match=message):
        Interface.load(path)
