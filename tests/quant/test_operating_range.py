"""Spans, perturbations, operating ranges, and the inputs that a network depends on."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from binsum.options import parse_options
from binsum.quant.data.formats import choose_input_fields
from binsum.quant.data.operating_range import (
    assign_ranges,
    remove_flagged_rows,
    resolve_requested_ranges,
)
from binsum.quant.data.spans import measure_spans
from binsum.quant.design import Field
from binsum.quant.evaluation.evaluator import Evaluator
from binsum.quant.evaluation.perturbation import PERTURBATIONS, create_domain, select_perturbations
from binsum.quant.graph.activations import Relu
from binsum.quant.graph.dependence import find_used_inputs, remove_unused_weights
from binsum.quant.graph.layers import Layer, LayeredNetwork
from binsum.quant.graph.vertices import Adder, Products
from binsum.quant.problem import Rows
from binsum.support.errors import BinsumError
from tests.problems import create_problem

BYTE = Field(name="x", bits=8, signed=False)


def perturb_rows(inputs, fields, channels=None):
    domain, rng = create_domain(fields, measure_spans(inputs, channels)), np.random.default_rng(0)
    return {
        each.name: domain.round_rows(domain.perturb_rows(inputs, each, rng))
        for each in PERTURBATIONS
    }


def create_linear_problem(inputs, weights=None):
    inputs = np.array(inputs)
    weights = np.ones((inputs.shape[1], 1)) if weights is None else np.array(weights, float)
    network = LayeredNetwork(inputs.shape[1], [Layer((0,), Adder(weights, np.zeros(1)), None)])
    return create_problem(network, Rows(inputs), classifier=False)


def select_fields(problem, input_range=None, input_format=None, is_exact=False):
    options = parse_options({"input_range": input_range}, data=(), test=None, validation=None)
    ranges = resolve_requested_ranges(problem, options.input_range or {})
    fields = choose_input_fields(problem, input_format, ranges)
    return assign_ranges(fields, problem, ranges, is_exact=is_exact)


def test_perturbations_scale_with_the_span_and_leave_flags_unchanged():
    inputs = np.tile([[100, -200, 0, 7], [300, 600, 1, 7], [200, 0, 1, 7]], (2000, 1))
    copies = perturb_rows(inputs, [Field(name="x", bits=16, signed=True)] * 4)
    assert copies["offset +5%"][:2].tolist() == [[110, -160, 0, 7], [310, 640, 1, 7]]
    assert copies["offset -5%"][:2].tolist() == [[90, -240, 0, 7], [290, 560, 1, 7]]
    assert copies["gain +15%"][:2].tolist() == [[100, -230, 0, 7], [330, 690, 1, 7]]
    assert copies["gain -15%"][:2].tolist() == [[100, -170, 0, 7], [270, 510, 1, 7]]
    assert (copies["noise 5%"] - inputs).std(axis=0) == pytest.approx([10, 40, 0, 0], rel=0.05)


def test_pixels_share_a_span_and_are_clipped_to_the_operating_range():
    inputs = np.array([[0, 0, 200], [0, 1, 55]], np.uint8)
    field = BYTE.model_copy(update={"range": (0, 207)})
    copies = perturb_rows(inputs, [field] * 3, np.array([[0, 1, 2]]))
    assert copies["offset +5%"].tolist() == [[10, 10, 207], [10, 11, 65]]
    assert copies["offset -5%"].tolist() == [[0, 0, 190], [0, 0, 45]]


@pytest.mark.parametrize(
    ("high", "period", "names"), [(2, 100, []), (201, 20, ["offset +5%", "offset -5%"])]
)
def test_a_perturbation_that_changes_nothing_or_destroys_the_label_is_omitted(high, period, names):
    inputs = np.arange(4000)[:, None] % high

    def compute_logits(rows):
        return np.outer(np.cos(np.pi * (rows[:, 0] + 0.5) / (period / 4)), [0, 1])

    evaluator = Evaluator(Rows(inputs), compute_logits(inputs), classifier=True)
    domain, rng = create_domain([BYTE], measure_spans(inputs)), np.random.default_rng(0)
    assert [
        each.name for each in select_perturbations(evaluator, compute_logits, domain, rng)
    ] == names


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, 1], (0, 1)),
        ([0, 0], (0, 1)),
        ([1, 1], (0, 2)),
        ([0, 7, 15], (0, 19)),
        ([100, 120, 140], (88, 151)),
        ([-8, 0, 8], (-12, 15)),
        ([0, 9, 255], (0, 255)),
    ],
)
def test_default_ranges_of_integer_columns(values, expected):
    assert select_fields(create_linear_problem(np.c_[values]))[0].range == expected


@given(
    st.lists(st.integers(-(10**6), 10**6), min_size=3, max_size=6, unique=True),
    st.sampled_from([1, 0.37, 1e-5]),
)
def test_a_default_range_holds_the_widened_span_and_little_more(values, unit):
    column = unit * np.c_[values]
    (field,), span = select_fields(create_linear_problem(column)), np.ptp(column)
    port_low, port_high = field.scale * field.low, field.scale * field.high
    low = max(column.min() - span / 4, port_low if column.min() < 0 else 0)
    high, slack = min(column.max() + span / 4, port_high), 0.4 * span + 3 * field.scale
    assert max(low - slack, port_low) <= field.range[0] <= low + field.scale
    assert high - field.scale <= field.range[1] <= high + slack


def test_an_unused_input_and_an_exact_design_have_the_whole_port():
    problem = create_linear_problem([[0, 0], [7, 7], [15, 15]], [[1], [0]])
    assert [field.range for field in select_fields(problem)] == [(0, 19), (0, 255)]
    assert [field.range for field in select_fields(problem, is_exact=True)] == [(0, 255)] * 2


@pytest.mark.parametrize(
    ("input_range", "expected"),
    [
        ((-5, 300), [(-5, 300), (-5, 300)]),
        ("0:20", [(0, 20), (0, 20)]),
        ({"x1": [0, 40]}, [(0, 19), (0, 40)]),
        (["x1=-1:1e3", "0:16"], [(0, 16), (-1, 1000)]),
    ],
)
def test_a_requested_range_is_kept_and_widens_the_port(input_range, expected):
    problem = create_linear_problem([[0, 0], [7, 7], [15, 15]])
    assert [field.range for field in select_fields(problem, input_range)] == expected


@pytest.mark.parametrize(
    ("input_range", "message"),
    [
        ("5", "LOW:HIGH"),
        ("9:1", "above"),
        ("0:inf", "finite"),
        ("a:b", "number"),
        (["0:1", "0:2"], "two ranges"),
        ("y=0:1", "'y'.*'x0'"),
        ("0:300", "'x0'.* 0 to 255"),
    ],
)
def test_an_invalid_range_is_rejected_with_its_cause(input_range, message):
    with pytest.raises(BinsumError, match=f"--input-range.*{message}"):
        select_fields(create_linear_problem([[0], [7], [15]]), input_range, "u8")


def test_a_range_that_flags_rows_is_noted_or_rejected():
    problem = create_linear_problem(np.c_[np.arange(100)])
    assert remove_flagged_rows(select_fields(problem, "0:99"), problem.rows) == (problem.rows, ())
    rows, (note,) = remove_flagged_rows(select_fields(problem, "0:89"), problem.rows)
    assert rows.inputs.ravel().tolist() == list(range(90))
    assert "10 of the 100" in note
    with pytest.raises(BinsumError, match="98 of the 100"):
        remove_flagged_rows(select_fields(problem, "0:1"), problem.rows)


def test_only_inputs_with_a_path_to_an_output_are_used():
    # The inputs reach: a live neuron, an unread neuron, a product, nothing, and a negligible
    # weight.
    weights = np.array([[1, 0], [0, 1], [0, 0], [0, 0], [1e-20, 0], [2, 0]])
    first = Layer((0,), Adder(weights, np.zeros(2)), Relu(), products=Products([0], [2]))
    network = LayeredNetwork(
        5, [first, Layer((1,), Adder(np.array([[1.0], [0]]), np.zeros(1)), None)]
    )
    is_used = find_used_inputs(network, np.ones(5))
    assert is_used.tolist() == [True, False, True, False, False]
    pruned = remove_unused_weights(network, is_used)
    inputs = np.random.default_rng(0).random((9, 5))
    assert pruned.layers[0].adder.weights.any(axis=1).tolist() == [
        True,
        False,
        False,
        False,
        False,
        True,
    ]
    np.testing.assert_allclose(pruned(inputs), network(inputs))
