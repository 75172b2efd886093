import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binsum.quant.data.formats import choose_input_fields
from binsum.quant.design.encoding import encode_rows
from binsum.quant.design.ports import Field
from binsum.quant.graph.dual_graph import Network
from binsum.quant.problem import Problem, Rows
from binsum.support.errors import BinsumError

NORMAL = np.random.default_rng(0).normal(size=2000)


def choose_field(column, input_format=None):
    problem = Problem(Network(1), Rows(np.asarray(column)[:, None]), False, ("a",), ("y",), (1,))
    (field,) = choose_input_fields(problem, input_format)
    return field


@pytest.mark.parametrize(
    ("column", "bits", "signed"),
    [
        ([0, 0], 8, False),
        ([0, 15], 8, False),
        (np.array([0, 255], np.uint8), 8, False),
        ([0.0, 256.0], 16, False),
        (np.array([-128, 127], np.int8), 8, True),
        ([-1, 128], 16, True),
        ([-200, -100], 16, True),
        ([0, 2**32 - 1], 32, False),
    ],
)
def test_integers_reach_the_port_as_they_are(column, bits, signed):
    assert choose_field(column) == Field(name="a", bits=bits, signed=signed)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(-20, 20), st.sampled_from([0, -3, 1e3, 1e5]), st.sampled_from([0, 1, 2, 3]))
def test_real_columns_keep_their_range_and_resolution(exponent, centre, tail):
    column = (centre + (np.exp(tail * NORMAL) if tail else NORMAL)) * 10.0**exponent
    field = choose_field(column)
    codes, clipped = encode_rows([field], 1.99 * column[:, None])
    assert not clipped.any()
    assert (field.bits, field.offset) in [(16, 0), (24, 0), (32, 0)]
    assert math.log2(field.scale).is_integer()
    assert field.scale <= np.ptp(np.quantile(column, [0.25, 0.75])) / 64
    assert np.abs(codes[:, 0] * field.scale - 1.99 * column).max() <= field.scale / 2


def test_ordinary_sparse_and_constant_columns_take_16_bits():
    for column in (NORMAL, np.maximum(NORMAL - 2, 0), np.full(30, 0.1)):
        assert choose_field(column).bits == 16


def test_an_outlier_saturates_and_the_rest_keep_their_resolution():
    assert choose_field(np.append(NORMAL, 1e30)).scale <= 1 / 64


def test_declared_formats():
    assert choose_field([0, 15], "u4") == Field(name="a", bits=4, signed=False)
    assert choose_field(NORMAL, "s16.10") == Field(name="a", bits=16, signed=True, scale=2**-10)
    assert choose_field(np.clip(128 + 40 * NORMAL, 0, 255), "u8").scale == 1


@pytest.mark.parametrize(
    ("column", "input_format", "message"),
    [
        *[([1], text, "not an input format") for text in ("", "8", "u0", "u33", "s8.", "f32")],
        ([0, 255], "u4", "clip 50% of the input 'a'.*0 to 15.*0 to 255"),
        (NORMAL, "u16.10", "clip"),
        (NORMAL, "s8", "look normalized"),
        (np.arange(256) / 255, "u8", "look normalized"),
        (1e12 + NORMAL, None, "cannot resolve"),
        ([1], "absent.json", "No such file"),
    ],
)
def test_invalid_inputs_are_rejected(column, input_format, message):
    with pytest.raises(BinsumError, match=message):
        choose_field(column, input_format)


def test_an_interface_file_pins_the_fields(tmp_path):
    path = tmp_path / "interface.json"
    entry = {"name": "a", "bits": 12, "signed": False, "scale": 0.01, "offset": -20.0}
    path.write_text(json.dumps({"input": {"fields": [{**entry, "beat": 0, "lsb": 0}]}}))
    assert choose_field(NORMAL, str(path)) == Field(**entry)
    for fields, message in [([entry] * 2, "2 input fields.*1 inputs"), ([{}], "not an interface")]:
        path.write_text(json.dumps({"input": {"fields": fields}}))
        with pytest.raises(BinsumError, match=message):
            choose_field(NORMAL, path)


def make_problem(rows, names, input_ranges=()):
    network, shape = Network(len(names)), (len(names),)
    return Problem(network, Rows(rows), False, names, ("y",), shape, (), input_ranges)


@pytest.mark.parametrize(
    ("pinned", "names", "message"),
    [
        ("temp humidity fan", "humidity temp fan_on", "'humidity' is its field 2, but input 1"),
        ("temp humidity fan", "humidity temp fan", "another order"),
        ("temp humidity fan", "Humidity Temp fan", "'temp' and 'humidity'"),
        ("temp humidity fan", "temp humidity fan_on", None),
        ("x0 x1 x2", "temp humidity fan", None),
    ],
)
def test_pinned_fields_are_matched_by_name(tmp_path, pinned, names, message):
    fields = [{"name": x, "bits": 8 + k, "signed": True} for k, x in enumerate(pinned.split())]
    path = tmp_path / "interface.json"
    path.write_text(json.dumps({"input": {"fields": fields}}))
    problem = make_problem(np.ones((2, 3)), tuple(names.split()))
    if message:
        with pytest.raises(BinsumError, match=message):
            choose_input_fields(problem, path)
    else:
        actual = [(field.name, field.bits) for field in choose_input_fields(problem, path)]
        assert actual == list(zip(names.split(), [8, 9, 10], strict=True))


def test_a_narrow_integer_type_gives_the_format_and_must_hold_the_rows():
    rows, ranges = np.tile([[0], [100]], 4), ((-128, 127), (0, 65535), (-(2**31), 2**31 - 1), None)
    fields = choose_input_fields(make_problem(rows, tuple("abcd"), ranges), None)
    assert [(x.bits, x.signed) for x in fields] == [(8, True), (16, False), (8, False), (8, False)]
    with pytest.raises(BinsumError, match="clip 50% of the input 'a'"):
        choose_input_fields(make_problem(2 * rows, tuple("abcd"), ranges), None)
