"""The netlists of sums and clips, evaluated without Amaranth."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binsum.hdl.cost_model import count_addend_bits
from binsum.hdl.forecast import forecast_luts
from binsum.hdl.layout import lay_out
from binsum.hdl.mapping.bit_heap import compress_heap
from binsum.hdl.mapping.subexpression_sharing import BLOCK_BITS, BLOCK_NEURONS
from binsum.hdl.netlist.netlist import Netlist
from binsum.hdl.schedule import Schedule
from binsum.hdl.targets import TARGETS
from binsum.hdl.unrolled.engine import UnrolledEngine
from binsum.quant.design import Design, Requantize, Thresholds
from binsum.support.errors import BinsumError
from tests.hdl.netlists import compute_outputs, evaluate_cells
from tests.images import make_random_image_design
from tests.strategies import draw_designs, make_linear_design, make_random_codes

families = st.sampled_from(list(TARGETS))
seeds = st.integers(0, 2**32)


def make_engine(design, **schedule):
    return UnrolledEngine(design, Schedule(**{"stages": 0, "trials": 10, **schedule}))


def assert_exact(design, codes, **schedule):
    outputs = compute_outputs(make_engine(design, **schedule), codes)
    np.testing.assert_array_equal(outputs, design.evaluate(codes))


def append_node(design, node):
    return Design(inputs=design.inputs, nodes=(*design.nodes, node), output=design.output)


@given(st.lists(st.integers(0, 14), min_size=1, max_size=8), families, seeds, st.booleans())
def test_a_heap_keeps_its_sum(heights, family, seed, avoid_inverted):
    rng, width = np.random.default_rng(seed), len(heights)
    netlist = Netlist(TARGETS[family], 1)
    columns = [[bit ^ int(rng.integers(2)) for bit in netlist.add_inputs(n)] for n in heights]
    constant, unused_bits = int(rng.integers(1 << width)), int(rng.integers(width))
    result = compress_heap(
        netlist, columns, constant, unused_bits=unused_bits, avoid_inverted=avoid_inverted, trials=5
    )
    bits = rng.integers(0, 2, (sum(heights) + 1, 64))

    def evaluate_heap(heap):
        rows = (evaluate_cells(netlist.cells, bits, [0, *column]).sum(axis=0) for column in heap)
        return sum(row << bit_index for bit_index, row in enumerate(rows))

    assert max(map(len, result)) <= 1
    expected = (evaluate_heap(columns) + constant) % (1 << width)
    np.testing.assert_array_equal(evaluate_heap(result) >> unused_bits, expected >> unused_bits)


def test_fused_counters_remove_about_five_bits_for_three_luts():
    design = make_linear_design(np.ones((100, 1), int), bits=4)
    removed = 400 - 11
    assert 0.6 * removed <= make_engine(design).estimate().luts <= 0.65 * removed


@settings(max_examples=150)
@given(draw_designs(), families)
def test_random_designs_match_the_reference(design, family):
    assert_exact(design, make_random_codes(design, 60), family=family)


@settings(max_examples=20)
@given(seeds, families, st.integers(1, 5), st.booleans())
def test_shared_sums_match_the_reference(seed, family, bits, signed):
    weights = np.random.default_rng(seed).choice([-4, -3, -1, 0, 1, 2, 5], (14, 12))
    design = make_linear_design(weights, bits=bits, signed=signed)
    assert_exact(design, make_random_codes(design, 60), family=family)


def test_a_layer_of_several_blocks(monkeypatch):
    monkeypatch.setattr("binsum.hdl.mapping.subexpression_sharing.BLOCK_BITS", 500)
    weights = np.random.default_rng(0).integers(-3, 4, (9, BLOCK_NEURONS + 5))
    design = make_linear_design(weights, bits=3)
    assert_exact(design, make_random_codes(design, 60))


@pytest.mark.parametrize("family", TARGETS)
def test_shifted_and_negated_copies_of_a_neuron_are_shared(family):
    column = np.random.default_rng(0).choice([-2, -1, 1, 2], (40, 1))
    design = make_linear_design(column * [1, -1, 2, -4], bits=3)
    shared, unshared = (make_engine(design, family=family, sharing=on) for on in (True, False))
    assert shared.estimate().luts < 0.7 * unshared.estimate().luts
    assert "shared sums" not in unshared.estimate().by_kind
    assert_exact(design, make_random_codes(design, 60), family=family)


@settings(max_examples=150)
@given(
    st.lists(st.integers(-12, 12), min_size=4, max_size=4),
    st.integers(-40, 40),
    st.integers(0, 3),
    st.sampled_from([(0, 1), (0, 3), (0, 7), (0, 5), (0, 255), (-4, 3), (-8, 7), (3, 9)]),
    families,
)
def test_a_clip_at_every_input(weights, offset, shift, ends, family):
    clip = Requantize(sources=(1,), channels=(0,), shifts=(shift,), lows=ends[:1], highs=ends[1:])
    design = append_node(make_linear_design(np.c_[weights], offsets=[offset], bits=2), clip)
    assert_exact(design, list(product(range(4), repeat=4)), family=family)


@pytest.mark.parametrize("levels", [(-99,), (-24,), (-23,), (0,), (35,), (36,), (-5, 0, 0, 7, 99)])
def test_thresholds_at_every_input(levels):
    steps = Thresholds(sources=(1,), channels=(0,), levels=(levels,))
    design = append_node(make_linear_design([[1], [4], [-3]], offsets=[-3], bits=3), steps)
    assert_exact(design, list(product(range(8), repeat=3)))


def test_no_sum_overflows():
    many = make_engine(make_linear_design(np.ones((256, 1), int)))
    assert compute_outputs(many, [[255] * 256]).tolist() == [[65_280]]
    negated = make_engine(make_linear_design([[-1]], signed=True))
    assert compute_outputs(negated, [[-128]]).tolist() == [[128]]


def test_the_lowest_index_wins_a_tie():
    engine = make_engine(
        make_linear_design(np.eye(5, dtype=int), bits=2, signed=True, kind="class")
    )
    scores = np.array(list(product(range(-2, 2), repeat=5)))
    np.testing.assert_array_equal(compute_outputs(engine, scores)[:, 0], scores.argmax(axis=1))


def test_a_forecast_from_one_block_is_near_the_full_estimate():
    design = make_linear_design(np.random.default_rng(0).integers(-20, 21, (40, 70)), bits=4)
    assert count_addend_bits(design) > BLOCK_BITS
    assert forecast_luts(design, "xc7") == pytest.approx(make_engine(design).estimate().luts, 0.1)


def test_the_forecast_of_an_image_design_is_that_of_its_streaming_engine():
    design = make_random_image_design(0)
    assert (
        forecast_luts(design, "ecp5") == lay_out(design, Schedule("ecp5", trials=1)).estimate().luts
    )


def test_a_design_too_large_to_unroll_is_rejected():
    design = make_linear_design(np.full((200, 100), 85))
    with pytest.raises(BinsumError, match=r"adds up 640,000 bits.*--interval or --board"):
        UnrolledEngine(design)
