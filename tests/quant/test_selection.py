import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from binsum.quant.graph.vertices import Adder
from binsum.quant.moments import moments
from binsum.quant.selection import select, select_each, select_features
from binsum.quant.significance import input_significance
from binsum.support.errors import BinsumError
from tests.quant.networks import make_correlated_rows

generators = st.integers(0, 2**32).map(np.random.default_rng)


def solve_least_squares(features, targets, row_weights):
    roots = np.sqrt(row_weights)[:, None]
    columns = np.column_stack([np.ones(len(features)), features]) * roots
    solution, *_ = np.linalg.lstsq(columns, targets * roots)
    return solution, np.square(columns @ solution - targets * roots).sum() / len(features)


@given(generators, st.integers(1, 3))
def test_each_step_is_greedy_optimal_and_fits_by_least_squares(rng, adder_count):
    features, row_weights = make_correlated_rows(rng, 50, 7), rng.uniform(0, 3, 50)
    weights = rng.normal(size=(7, adder_count))
    targets, selection = features @ weights, select(moments(features, row_weights), weights)
    for count in range(1, 8):
        *earlier, last = chosen = selection.chosen[:count]
        errors = [
            solve_least_squares(features[:, [*earlier, k]], targets, row_weights)[1]
            for k in range(7)
        ]
        assert last == np.argmin(errors)
        solution, error = solve_least_squares(features[:, chosen], targets, row_weights)
        fit = selection.fit(count)
        assert np.allclose(np.vstack([fit.shift, fit.weights[chosen]]), solution, atol=1e-6)
        assert np.count_nonzero(fit.weights) == count * adder_count
        assert selection.errors[count] == pytest.approx(error, abs=1e-8)


def test_a_duplicate_that_significance_keeps_is_dropped():
    features = np.random.default_rng(0).normal(size=(200, 3))
    features[:, 1], weights = features[:, 0], np.array([[2.0], [2.0], [1.0]])
    assert input_significance(Adder(weights, np.zeros(1)), features).argmin() == 2
    selection = select(moments(features), weights)
    assert selection.chosen.tolist() == [0, 2]
    assert np.allclose(selection.fit().weights[:, 0], [4, 0, 1])


@given(generators, st.integers(1, 30))
def test_dependent_columns_of_any_magnitude_are_stable(rng, row_count):
    features = rng.normal(size=(row_count, 4)) @ rng.normal(size=(4, 12))
    features *= 10.0 ** rng.integers(-3, 4, 12)
    features[:, 3], weights = 7.7, rng.normal(size=(12, 1))
    selection = select(moments(features), weights)
    assert len(selection.chosen) <= min(4, row_count - 1)
    fit = selection.fit()
    assert np.allclose(features @ fit.weights + fit.shift, features @ weights, atol=1e-3)


def test_any_targets_are_fitted_until_the_error_is_small():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(500, 6))
    targets = 3 * features[:, 4] - features[:, 1] + 5 + rng.normal(size=500) / 10
    selection = select_features(features, targets, error=0.02)
    assert selection.chosen.tolist() == [4, 1]
    assert selection.fit().shift == pytest.approx(5, abs=0.02)


def test_each_adder_chooses_among_its_own_candidates():
    statistics = moments(np.random.default_rng(0).normal(size=(500, 3)))
    weights = np.array([[1, 1], [5, 5], [9, 9]])
    candidates = np.array([[True, True], [True, True], [True, False]])
    selections = select_each(statistics, weights, count=1, candidates=candidates)
    assert [each.chosen.tolist() for each in selections] == [[2], [1]]


def test_invalid_arguments_are_rejected():
    with pytest.raises(BinsumError, match="count=-1"):
        select(moments(np.eye(2)), [1, 2], count=-1)
    with pytest.raises(BinsumError, match=r"\(2, 2\) and \(3,\)"):
        select_features(np.eye(2), [1, 2, 3])
