"""Part 3 of the method: orthogonal selection (forward selection by orthogonal least squares)."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.linalg import solve_triangular

from binsum.quant.graph.dual_graph import Floats
from binsum.quant.moments import Moments, moments, to_weight_matrix
from binsum.support.errors import BinsumError
from binsum.support.kernels import kernel

# A feature is linearly dependent on the chosen ones if at most this fraction of its variance is
# unexplained by them.
RANK_TOLERANCE = 1e-9


class LeastSquaresFit(NamedTuple):
    """New ``weights``, zero outside the chosen features, and the ``shift`` of each adder's bias."""

    weights: Floats
    shift: Floats


@dataclass(frozen=True)
class Selection:
    """Feature indices in the order in which they were ``chosen``.

    ``errors[k]`` is the weighted mean squared error of the fit on an intercept and the first ``k``
    features, summed over the adders.
    """

    chosen: NDArray[np.intp]
    errors: Floats
    _mean: Floats
    _target_mean: Floats
    _triangle: Floats
    _projections: Floats

    def fit(self, count: int | None = None) -> LeastSquaresFit:
        """Return the least-squares fit on the first ``count`` chosen features, by default all."""
        weights = np.zeros((len(self._mean), len(self._target_mean)))
        if len(chosen := self.chosen[:count]):
            triangle, projections = self._triangle[:count, :count], self._projections[:count]
            weights[chosen] = solve_triangular(triangle, projections, check_finite=False)
        return LeastSquaresFit(weights, self._target_mean - self._mean @ weights)


def select(
    statistics: Moments,
    weights: ArrayLike,
    *,
    count: int | None = None,
    error: float = 0.0,
    candidates: NDArray[np.bool_] | None = None,
    rank_tolerance: float = RANK_TOLERANCE,
) -> Selection:
    """Greedily select the features that best reproduce an adder, or several adders jointly.

    ``weights`` is a vector, or has a column per adder. Selection stops at ``count`` features, at a
    mean squared error of at most ``error``, or when no feature reduces the error. A feature is
    excluded as linearly dependent when at most the fraction ``rank_tolerance`` of its variance is
    unexplained. ``candidates`` masks the features to consider, by default all.
    """
    matrix = to_weight_matrix(statistics, weights)
    return _run_selection(
        statistics,
        *_compute_target_moments(statistics, matrix),
        count,
        error,
        rank_tolerance,
        candidates,
    )


def select_each(
    statistics: Moments,
    weights: ArrayLike,
    *,
    count: int | None = None,
    candidates: NDArray[np.bool_] | None = None,
    rank_tolerance: float = RANK_TOLERANCE,
) -> list[Selection]:
    """Run ``select`` for each adder separately; ``candidates`` has a mask column per adder."""
    matrix = to_weight_matrix(statistics, weights)
    means, cross_covariances, target_variances = _compute_target_moments(statistics, matrix)
    allowed = np.ones(matrix.shape, bool) if candidates is None else candidates
    if allowed.shape != matrix.shape:
        raise BinsumError(f"candidates has shape {allowed.shape}, not {matrix.shape}.")
    return [
        _run_selection(
            statistics,
            means[[adder]],
            cross_covariances[[adder]],
            target_variances[[adder]],
            count,
            0.0,
            rank_tolerance,
            adder_candidates,
        )
        for adder, adder_candidates in enumerate(allowed.T)
    ]


def select_features(
    features: ArrayLike,
    targets: ArrayLike,
    *,
    sample_weights: ArrayLike | None = None,
    count: int | None = None,
    error: float = 0.0,
) -> Selection:
    """Run ``select`` for any ``targets``, a row per sample. The fit's ``shift`` is its bias."""
    matrix, target_matrix = np.asarray(features, float), np.asarray(targets, float)
    if matrix.ndim != 2 or target_matrix.ndim not in (1, 2) or len(target_matrix) != len(matrix):
        raise BinsumError(
            f"features and targets need a row per sample, not shapes {matrix.shape} "
            f"and {target_matrix.shape}."
        )
    mean, covariance = moments(np.column_stack([matrix, target_matrix]), sample_weights)
    feature_count = matrix.shape[1]
    statistics = Moments(mean[:feature_count], covariance[:feature_count, :feature_count])
    cross_covariances = covariance[feature_count:, :feature_count]
    target_variances = covariance.diagonal()[feature_count:]
    return _run_selection(
        statistics,
        mean[feature_count:],
        cross_covariances,
        target_variances,
        count,
        error,
        RANK_TOLERANCE,
    )


def _compute_target_moments(statistics: Moments, weights: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the adders' means, their covariances with the features, and their variances."""
    cross_covariances = weights.T @ statistics.covariance
    return statistics.mean @ weights, cross_covariances, (cross_covariances * weights.T).sum(axis=1)


def _run_selection(
    statistics: Moments,
    means: Floats,
    cross_covariances: Floats,
    target_variances: Floats,
    count: int | None,
    error: float,
    rank_tolerance: float,
    candidates: NDArray[np.bool_] | None = None,
) -> Selection:
    if (count is not None and count < 0) or not error >= 0:
        raise BinsumError(f"count={count} and error={error} must be non-negative.")
    if candidates is not None and candidates.shape != statistics.mean.shape:
        raise BinsumError(f"candidates has shape {candidates.shape}, not {statistics.mean.shape}.")
    candidate_indices = (
        np.arange(len(statistics.mean)) if candidates is None else np.flatnonzero(candidates)
    )
    total_variance = max(float(target_variances.sum()), 0.0)
    pivots, basis, projections = _factorize_with_pivoting(
        np.ascontiguousarray(statistics.covariance, float),
        candidate_indices,
        cross_covariances.take(candidate_indices, axis=1),
        len(candidate_indices) if count is None else min(count, len(candidate_indices)),
        total_variance - max(error, total_variance * 1e-14),
        rank_tolerance,
    )
    errors = total_variance - np.append(0, np.square(projections).sum(axis=1).cumsum())
    return Selection(
        candidate_indices[pivots],
        errors.clip(0),
        statistics.mean,
        means,
        basis[:, pivots],
        projections,
    )


@kernel
def _factorize_with_pivoting(
    covariance: Floats,
    candidate_indices: NDArray[np.intp],
    cross_covariances: Floats,
    count: int,
    variance_to_explain: float,
    rank_tolerance: float,
) -> tuple[NDArray[np.intp], Floats, Floats]:
    """Run Gram-Schmidt on inner products, which is a pivoted Cholesky factorization.

    Returns the pivots, as indices into ``candidate_indices``, and the coordinates of the features
    and of the targets in the orthonormal basis that the pivots span. Overwrites
    ``cross_covariances``.
    """
    target_count, candidate_count = cross_covariances.shape
    pivots, basis = np.zeros(count, np.intp), np.zeros((count, candidate_count))
    projections, squared_covariances = np.zeros((count, target_count)), np.zeros(candidate_count)
    residuals, min_residuals = np.zeros(candidate_count), np.zeros(candidate_count)
    for index in range(candidate_count):
        residuals[index] = covariance[candidate_indices[index], candidate_indices[index]]
        min_residuals[index] = max(rank_tolerance * residuals[index], 0.0)
    step = 0
    while step < count and variance_to_explain > 0:
        squared_covariances[:] = 0
        for target in range(target_count):
            for index in range(candidate_count):
                squared_covariances[index] += cross_covariances[target, index] ** 2
        best, gain = -1, 0.0
        for index in range(candidate_count):
            # The margin breaks ties in favour of the first feature, regardless of rounding.
            if residuals[index] > min_residuals[index] and squared_covariances[
                index
            ] > gain * residuals[index] * (1 + 1e-12):
                best, gain = index, squared_covariances[index] / residuals[index]
        if best < 0:
            break
        vector, row, norm = (
            basis[step],
            covariance[candidate_indices[best]],
            np.sqrt(residuals[best]),
        )
        for index in range(candidate_count):
            vector[index] = row[candidate_indices[index]]
        if step:
            vector -= basis[:step, best].copy() @ basis[:step]
        for index in range(candidate_count):
            vector[index] /= norm
            residuals[index] -= vector[index] ** 2
        for target in range(target_count):
            projections[step, target] = projection = cross_covariances[target, best] / norm
            for index in range(candidate_count):
                cross_covariances[target, index] -= projection * vector[index]
        pivots[step], residuals[best] = best, 0.0
        variance_to_explain -= gain
        step += 1
    return pivots[:step], basis[:step], projections[:step]
