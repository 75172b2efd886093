from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from binsum.quant.binarization import binarize, binarize_features, round_scales
from binsum.quant.moments import Moments, moments
from binsum.support.errors import BinsumError
from tests.quant.networks import make_correlated_rows

generators = st.integers(0, 2**32).map(np.random.default_rng)


def fit_line(sums, targets, row_weights):
    """Return the offset, scale and error of the weighted least-squares line."""
    roots = np.sqrt(row_weights)
    columns = np.column_stack([np.ones(len(sums)), sums - sums[0]]) * roots[:, None]
    (offset, scale), *_ = np.linalg.lstsq(columns, targets * roots)
    error = np.mean(np.square(columns @ [offset, scale] - targets * roots))
    return offset - scale * sums[0], scale, error


def binarize_by_definition(features, weights, bias, row_weights):
    """Binarize directly on the samples; yield the mask, offset and scale after every step."""
    targets, mask = features @ weights + bias, []
    for step in range(1, len(weights) + 1):
        residual = targets - features[:, step:] @ weights[step:]
        fits = [
            fit_line(features[:, :step] @ [*mask, bit], residual, row_weights) for bit in (0, 1)
        ]
        mask.append(int(fits[1][2] < fits[0][2] - 1e-12))
        yield list(mask), *fits[mask[-1]][:2]


@given(generators, st.integers(1, 9))
def test_recursion_matches_its_definition_at_every_step(rng, inputs):
    features, row_weights = make_correlated_rows(rng, 40, inputs), rng.uniform(0, 2, 40)
    weights = rng.normal(size=inputs)
    for step, (mask, offset, scale) in enumerate(
        binarize_by_definition(features, weights, 0.5, row_weights), 1
    ):
        result = binarize_features(
            features[:, :step], weights[:step], 0.5, sample_weights=row_weights
        )
        assert result.masks[0, 0].tolist() == mask
        assert np.allclose([result.offsets[0], result.scales[0, 0]], [offset, scale])


@given(generators, st.sampled_from(["natural", "significance"]))
def test_residual_terms_match_their_definition(rng, order):
    features, weights = make_correlated_rows(rng, 40, 8), rng.normal(size=(8, 3))
    result = binarize_features(features, weights, terms=3, order=order)
    for neuron, residual in enumerate(weights.T.copy()):
        for term in range(3):
            saliencies = np.abs(residual) * features.std(axis=0) * (order == "significance")
            permutation = np.argsort(-saliencies, kind="stable")
            *_, (mask, _, scale) = binarize_by_definition(
                features[:, permutation], residual[permutation], 0, np.ones(40)
            )
            assert result.masks[neuron, term, permutation].tolist() == mask
            residual[permutation] -= scale * np.array(mask)
    assert np.allclose(result.errors, np.square(result(features) - features @ weights).mean(axis=0))


@given(generators, st.sampled_from(["natural", "significance"]), st.booleans())
def test_a_planted_binary_adder_is_recovered(rng, order, refit):
    mask, scale = np.append(rng.random(19) < 0.5, True), rng.choice([-2.5, 1e-6, 300])
    features = make_correlated_rows(rng, 100, 20)
    result = binarize_features(features, scale * mask, 7, terms=4, order=order, refit=refit)
    assert result.masks.tolist() == [[mask.tolist()]]
    assert (result.scales[0, 0], result.offsets[0]) == pytest.approx((scale, 7))


def test_a_quadratic_adder_is_binarized_on_its_features():
    x, y, z = np.random.default_rng(0).normal(size=(3, 50))
    result = binarize_features(np.column_stack([x, y, z, x * y, y * z]), [0, 0, 3, 3, 0], 1)
    assert np.allclose(result.weights[:, 0], [0, 0, 3, 3, 0])


def test_the_gap_to_exhaustive_search_is_small():
    rng, gaps = np.random.default_rng(0), []
    masks = np.array(list(product([0, 1], repeat=12))[1:])
    for _ in range(40):
        statistics, weights = moments(make_correlated_rows(rng, 200, 12)), rng.normal(size=12)
        mask_covariances = masks @ statistics.covariance
        total = weights @ statistics.covariance @ weights
        best = total - np.max(
            (mask_covariances @ weights) ** 2 / (mask_covariances * masks).sum(axis=1)
        )
        result = [
            binarize(statistics, weights, order="significance", refit=refit).errors[0]
            for refit in (False, True)
        ]
        assert best * (1 - 1e-9) <= result[1] <= result[0] * (1 + 1e-9)
        gaps.append(np.array(result) / best)
    assert (np.median(gaps, axis=0) < [1.3, 1.15]).all()


@given(generators)
def test_refit_reaches_a_local_optimum(rng):
    features, weights = make_correlated_rows(rng, 60, 10), rng.normal(size=10)
    result = binarize_features(features, weights, terms=3, refit=True)
    centred, masks, scales = features - features.mean(axis=0), result.masks[0], result.scales[0]
    best, *_ = np.linalg.lstsq(centred @ masks.T, centred @ weights)
    assert np.allclose(best @ masks, scales @ masks)
    for index in np.ndindex(masks.shape):
        flipped = masks.copy()
        flipped[index] ^= True
        assert np.var(centred @ (weights - scales @ flipped)) > result.errors[0] - 1e-7


def test_terms_stop_at_the_target_error():
    rng = np.random.default_rng(0)
    features, weights = rng.normal(size=(300, 20)), np.tile(rng.normal(size=(20, 1)), 2)
    result = binarize_features(features, weights, terms=30, error=[0.1, 0.001], refit=True)
    assert (result.errors <= np.var(features @ weights, axis=0) * [0.1, 0.001]).all()
    coarse_term_count, fine_term_count = np.count_nonzero(result.scales, axis=1)
    assert coarse_term_count < fine_term_count < 30


@given(generators, st.integers(1, 12), st.booleans())
def test_degenerate_features_and_few_rows_give_a_result(rng, row_count, refit):
    features = make_correlated_rows(rng, row_count, 8)
    features[:, 2], features[:, 5], features[:, 6] = 0.1, features[:, 4], -features[:, 4]
    weights = rng.normal(size=(8, 3)) * [1, 1, 0]
    result = binarize_features(features, weights, [1, 2, 3], terms=5, refit=refit)
    errors = np.square(result(features) - features @ weights - [1, 2, 3]).mean(axis=0)
    assert np.allclose(result.errors, errors)
    assert (errors <= np.var(features @ weights, axis=0) + 1e-12).all()
    assert not result.masks[:, :, 2].any()
    assert not result.masks[2].any()
    assert np.isfinite(round_scales(result, moments(features), weights).offsets).all()


@given(generators, st.booleans())
def test_rounded_scales_are_multiples_of_one_unit(rng, shared):
    features, weights = make_correlated_rows(rng, 50, 8), rng.normal(size=(8, 3))
    statistics = moments(features)
    unrounded = binarize(statistics, weights, 2, terms=4, refit=True)
    result = round_scales(unrounded, statistics, weights, bits=3, shared=shared)
    assert np.abs(result.multiples).max() < 8
    assert (result.units > 0).all()
    assert np.array_equal(result.scales, result.multiples * result.units[:, None])
    assert len(set(result.units)) == (1 if shared else 3)
    differences = result(features) - features @ weights - 2
    assert np.allclose(differences.mean(axis=0), 0)
    assert np.allclose(differences.var(axis=0), result.errors)
    assert np.allclose(
        round_scales(unrounded, statistics, weights, bits=24).errors, unrounded.errors
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: binarize_features(np.eye(3), [1, 2]), r"3 features, but weights of shape \(2,\)"),
        (lambda: binarize_features(np.eye(2), [1, np.nan]), "weights must be finite"),
        (lambda: binarize_features([[1, 2], [np.inf, 0]], [1, 2]), "Feature 0 of sample 1 is inf"),
        (lambda: binarize_features([1, 2], [1, 2]), "a row per sample"),
        (lambda: binarize_features(np.eye(2), [1, 2], [0, 0]), "bias"),
        (
            lambda: binarize_features(np.eye(2), [1, 2], sample_weights=[1, -1]),
            "sample_weights .* non-negative",
        ),
        (lambda: binarize_features(np.eye(2), [1, 2], order="best"), "natural, significance"),
        (lambda: binarize_features(np.eye(2), [1, 2], terms=0), "terms .* 1, not 0"),
        (lambda: binarize(Moments(np.zeros(2), np.eye(3)), [1, 2]), "2 means"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(BinsumError, match=message):
        call()
