from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binsum.quant.design import (
    Design,
    Field,
    PointwiseNode,
    Product,
    Requantize,
    Table,
    Thresholds,
    get_bit_width,
)
from binsum.quant.design.design import BLOCK_POSITIONS
from binsum.quant.design.digits import to_signed_digits
from binsum.quant.design.encoding import encode_rows
from binsum.support.errors import BinsumError
from tests.strategies import draw_designs, make_linear_design, make_random_codes, make_random_design


def evaluate_with_python_ints(design, row):
    """Return every tensor for one row, in arbitrary-precision integers."""
    tensors = [row]
    for node in design.nodes:
        x = [value for source in node.sources for value in tensors[source]]
        match node.kind:
            case "sum":
                x = [
                    n.offset + sum(adder.scale * x[k] for adder in n.adders for k in adder.members)
                    for n in node.neurons
                ]
            case "requantize":
                columns = zip(node.channels, node.shifts, node.lows, node.highs, strict=True)
                x = [sorted([low, x[k] // 2**shift, high])[1] for k, shift, low, high in columns]
            case "thresholds":
                columns = zip(node.channels, node.levels, strict=True)
                x = [len([level for level in levels if level <= x[k]]) for k, levels in columns]
            case "table":
                x = [node.entries[k][value - node.firsts[k]] for k, value in enumerate(x)]
            case "lookup":
                addresses = [
                    sum(
                        x[k] // 2**bit % 2 * 2**j
                        for j, (k, bit) in enumerate(zip(*pins, strict=True))
                    )
                    for pins in zip(node.channels, node.bits, strict=True)
                ]
                x = [int(node.contents[k], 16) // 2**a % 2 for k, a in enumerate(addresses)]
            case "product":
                x = [x[left] * x[right] for left, right in zip(node.left, node.right, strict=True)]
        tensors.append(x)
    return tensors


def make_single_node_design(node, *, bits=4):
    return make_linear_design([[1]], bits=bits, signed=True).model_copy(update={"nodes": (node,)})


@settings(max_examples=200)
@given(draw_designs())
def test_values_match_python_ints_and_stay_within_bounds(design):
    codes = make_random_codes(design, 12)
    tensors = design.evaluate_tensors(codes)
    for index, row in enumerate(codes.tolist()):
        expected = evaluate_with_python_ints(design, row)
        assert [tensor[index].tolist() for tensor in tensors] == expected
        for values, bounds in zip(expected, design.bounds, strict=True):
            assert all(b.low <= value <= b.high for value, b in zip(values, bounds, strict=True))


def test_random_designs_cover_every_pointwise_kind():
    assert set(map(type, make_random_design(0, steps=6).nodes)) == set(get_args(PointwiseNode))


@pytest.mark.parametrize("bits", [8, 12, 24, 32])
@pytest.mark.parametrize("weight_bits", [4, 13, 21, 27])
def test_sums_are_exact_beyond_float_mantissas(bits, weight_bits):
    weights = np.random.default_rng(bits).integers(-(2**weight_bits), 2**weight_bits, (5, 3))
    design = make_linear_design(weights, bits=bits, signed=True)
    codes = make_random_codes(design, BLOCK_POSITIONS + 2)
    assert design.scores(codes).tolist() == (codes.astype(object) @ weights.astype(object)).tolist()


def test_accumulators_do_not_wrap():
    assert make_linear_design([[1]] * 256).scores(np.full((1, 256), 255, np.uint8)).item() == 65_280
    assert make_linear_design([[-1]], signed=True).scores(np.array([[-128]], np.int8)).item() == 128


def test_overflowing_nodes_are_rejected():
    with pytest.raises(ValueError, match=r"sum .* 62 bits"):
        make_linear_design([[2**31]], bits=32)
    with pytest.raises(ValueError, match=r"product .* 62 bits"):
        make_single_node_design(Product(sources=(0,), left=(0,), right=(0,)), bits=32)


def test_model_copy_discards_cached_attributes():
    design = make_linear_design([[1]])
    assert design.scores([[5]]).item() == 5
    node = design.nodes[0].model_copy(
        update={"neurons": make_linear_design([[3]]).nodes[0].neurons}
    )
    changed = design.model_copy(update={"nodes": (node,)})
    assert (changed.scores([[5]]).item(), changed.bounds[-1]) == (15, [(0, 765)])


def test_thresholds_at_every_value():
    design = make_single_node_design(
        Thresholds(sources=(0,), channels=(0,), levels=((99, 0, -99, 0, 7),))
    )
    assert design.scores(np.arange(-8, 8)[:, None]).ravel().tolist() == [1] * 8 + [3] * 7 + [4]
    assert design.bounds[-1] == [(1, 4)]


def test_shifts_round_down():
    design = make_single_node_design(
        Requantize(sources=(0,), channels=(0,), shifts=(1,), lows=(-2,), highs=(1,))
    )
    assert design.scores([[-8], [-3], [-1], [1], [7]]).ravel().tolist() == [-2, -2, -1, 0, 1]


def test_a_table_must_cover_its_input():
    with pytest.raises(ValueError, match=r"table .* -8 to 7"):
        make_single_node_design(Table(sources=(0,), firsts=(-8,), entries=((0,) * 15,)))


def test_argmax_ties_select_the_lowest_index():
    design = make_linear_design(np.eye(3, dtype=int), signed=True, kind="class")
    assert design.evaluate([[100, 101, -100], [-1, 5, 5], [0, 0, 0]]).tolist() == [[1], [1], [0]]


@pytest.mark.parametrize("codes", [[[256]], [[-1]], [[1, 2]], [1], [[1.0]]])
def test_invalid_codes_are_rejected(codes):
    with pytest.raises(BinsumError, match=r"Design\.encode"):
        make_linear_design([[1]]).scores(codes)


@given(st.integers(-(2**62), 2**62))
def test_signed_digits_are_minimal(value):
    digits = to_signed_digits(value)
    assert sum(digits) == value
    assert all(digit.bit_count() == 1 for digit in digits)
    assert len(digits) == (3 * abs(value) ^ abs(value)).bit_count()


@pytest.mark.parametrize(
    ("low", "high", "bits"),
    [(0, 0, 0), (0, 255, 8), (0, 256, 9), (-1, 0, 1), (-128, 127, 8), (-1, 128, 9), (-129, -5, 9)],
)
def test_bit_width_of_a_range(low, high, bits):
    assert get_bit_width(low, high) == bits


def test_encoding_rounds_saturates_and_counts():
    fields = [
        Field(name="a", bits=8, signed=False),
        Field(name="b", bits=4, signed=True, scale=0.5),
    ]
    rows = np.array([[0.4, -0.3], [254.6, 3.4], [25_500, -np.inf], [-3, 1.0]])
    codes, clipped_counts = encode_rows(fields, rows)
    assert codes.tolist() == [[0, -1], [255, 7], [255, -8], [0, 2]]
    assert clipped_counts.tolist() == [2, 1]
    with pytest.raises(BinsumError, match="Row 2, input 'b' is NaN"):
        encode_rows(fields, np.array([[0, 0], [0, np.nan]]))


@given(st.lists(st.tuples(st.integers(1, 32), st.booleans()), min_size=1, max_size=3))
def test_encoding_dtype_holds_the_bounds_of_all_fields(formats):
    fields = [Field(name="x", bits=bits, signed=signed) for bits, signed in formats]
    codes, _ = encode_rows(fields, np.array([[-1e30], [1e30]]).repeat(len(fields), axis=1))
    assert codes.T.tolist() == [[field.low, field.high] for field in fields]


@given(design=draw_designs())
def test_save_and_load_round_trip(tmp_path_factory, design):
    path, codes = tmp_path_factory.getbasetemp() / "design.json", make_random_codes(design, 10)
    scores = design.scores(codes)
    design.save(path)
    loaded = Design.load(path)
    assert loaded.scores(codes).tolist() == scores.tolist()
    assert loaded == design


def test_values_at_dtype_limits_do_not_wrap():
    limit = 2**40
    wide = Requantize(sources=(0,), channels=(0,), shifts=(0,), lows=(-limit,), highs=(limit,))
    cases = [
        (wide, [-64, 63]),
        (wide.model_copy(update={"shifts": (62,)}), [-1, 0]),
        (wide.model_copy(update={"lows": (limit,)}), [limit, limit]),
        (Product(sources=(0,), left=(0,), right=(0,)), [4096, 3969]),
        (Table(sources=(0,), firsts=(-200,), entries=((0,) * 263 + (1,),)), [0, 1]),
    ]
    for node, scores in cases:
        assert make_single_node_design(node, bits=7).scores([[-64], [63]])[:, 0].tolist() == scores


@pytest.mark.parametrize("bits", [1, 10, 11, 19, 20, 32])
@pytest.mark.parametrize("scale", [1, 2**20 + 1])
def test_sparse_sums_are_exact_in_every_dtype(bits, scale):
    weights = scale * sum(np.roll(np.eye(80, dtype=int), k, 0) * (5 + 2 * k) for k in range(3))
    design = make_linear_design(weights, bits=bits)
    codes = np.vstack([make_random_codes(design, 5), [2**bits - 1] * 80])
    assert design.scores(codes).tolist() == (codes.astype(object) @ weights).tolist()
