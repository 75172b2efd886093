from itertools import product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from binsum.quant.design import Concatenate, Design, Field, Requantize, Sum, Table, Thresholds
from binsum.sim import stimulus
from binsum.sim.first_layer import FirstLayer
from tests.images import make_random_image_design
from tests.strategies import draw_designs, make_linear_design, make_random_codes


@given(
    draw_designs() | st.builds(make_random_image_design, st.integers(0, 999)),
    st.sampled_from([0, 5]),
)
def test_all_rows_fit_the_ports(design, real_row_count):
    real_rows = make_random_codes(design, real_row_count)
    groups = stimulus.generate_row_groups(
        design, real_rows, row_count=20, border_row_count=4, seed=0
    )
    assert [len(groups[name]) for name in ("coverage", "uniform", "nearby")] == [20] * 3
    rows = np.concatenate(list(groups.values()))
    assert list(zip(rows.min(axis=0), rows.max(axis=0), strict=True)) == design.bounds[0]


def test_corners_set_each_bit_alone():
    design = make_linear_design([[1], [1]], bits=3, signed=True)
    rows = set(map(tuple, stimulus.generate_corner_rows(design).tolist()))
    assert rows >= {(-4, 0), (2, 0), (1, 0), (0, -4), (0, 2), (0, 1), (-1, -1), (-4, 3), (3, 3)}


def test_extremes_reach_the_bounds_of_a_linear_layer():
    design = make_linear_design(
        np.random.default_rng(0).integers(-9, 9, (30, 4)), bits=32, signed=True
    )
    scores = design.scores(FirstLayer(design).generate_extreme_rows())
    assert list(zip(scores.min(axis=0), scores.max(axis=0), strict=True)) == design.bounds[-1]


def test_extremes_account_for_shifts_and_tables():
    nodes = (
        Requantize(sources=(0,), channels=(2, 0), shifts=(1, 2), lows=(0, 0), highs=(3, 3)),
        Table(sources=(1,), firsts=(0, 0), entries=((0, 9, -9, 1), (2, -5, 7, 0))),
        Concatenate(sources=(0, 1, 2)),
        Sum.from_matrix(3, np.random.default_rng(1).integers(-6, 7, (7, 3)), np.zeros(3, int)),
    )
    inputs = tuple(Field(name=name, bits=4, signed=name == "b") for name in "abc")
    design = Design(inputs=inputs, nodes=nodes, output=make_linear_design([[1, 1, 1]]).output)
    all_scores = design.scores(list(product(range(16), range(-8, 8), range(16))))
    extreme_scores = design.scores(FirstLayer(design).generate_extreme_rows())
    assert extreme_scores[0::2].diagonal().tolist() == all_scores.min(axis=0).tolist()
    assert extreme_scores[1::2].diagonal().tolist() == all_scores.max(axis=0).tolist()


def test_step_rows_lie_on_both_sides_of_each_threshold_of_a_wide_field():
    levels = (-(10**9), 12_345, 12_400, 10**9)
    node = Thresholds(sources=(0,), channels=(0,), levels=(levels,))
    design = make_linear_design([[1]], bits=32, signed=True).model_copy(update={"nodes": (node,)})
    rows = FirstLayer(design).generate_step_rows(100, np.random.default_rng(0))
    assert set(rows.ravel()) == {level - step for level in levels for step in (0, 1)}


def test_a_sample_has_the_best_coverage_rows_and_evenly_spaced_other_rows():
    rows = np.arange(9)[:, None]
    assert stimulus.sample_row_group("coverage", rows, 3).ravel().tolist() == [0, 1, 2]
    assert stimulus.sample_row_group("corner", rows, 3).ravel().tolist() == [0, 4, 8]


@given(draw_designs(kind="class"))
def test_borders_are_adjacent_rows_of_different_classes(design):
    rows = stimulus.generate_border_rows(
        design, make_random_codes(design, 30), 20, np.random.default_rng(0)
    )
    near, far = np.split(rows, 2)
    assert (abs(near - far).sum(axis=1) == 1).all()
    assert (design.evaluate(near) != design.evaluate(far)).all()
    assert len(rows) or len(np.unique(design.evaluate(make_random_codes(design, 30)))) < 3
