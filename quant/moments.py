"""Weighted means and covariances: the sufficient statistics for selection and binarization."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from binsum.quant.graph.dual_graph import Floats
from binsum.support.errors import BinsumError

BLOCK_ROWS = 4096


class Moments(NamedTuple):
    """The weighted mean ``m`` of some features, and their covariance.

    With sample weights ``V``, the covariance is ``sum(V (x - m)(x - m)^T) / n``. It is not
    normalized by the sum of the weights, so it scales with the sensitivity that they express.
    """

    mean: Floats
    covariance: Floats


def check_rows(matrix: NDArray[Any], column_count: int | None = None) -> None:
    """Require a finite matrix with at least one row, and with ``column_count`` columns if given."""
    if matrix.ndim != 2 or not len(matrix):
        raise BinsumError(f"Expected a matrix with a row per sample, not shape {matrix.shape}.")
    if column_count not in (None, matrix.shape[1]):
        raise BinsumError(f"The rows have {matrix.shape[1]} columns; expected {column_count}.")
    if not np.isfinite([matrix.min(initial=0), matrix.max(initial=0)]).all():
        row, column = np.argwhere(~np.isfinite(matrix))[0]
        raise BinsumError(f"Feature {column} of sample {row} is {matrix[row, column]}.")


def moments(features: ArrayLike, sample_weights: ArrayLike | None = None) -> Moments:
    """Return the moments of a matrix with a row per sample. Products of float32 stay float32."""
    matrix = np.asarray(features)
    check_rows(matrix)
    weights = np.ones(len(matrix)) if sample_weights is None else np.asarray(sample_weights, float)
    if weights.shape != (len(matrix),):
        raise BinsumError(f"sample_weights has shape {weights.shape}, not ({len(matrix)},).")
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
        raise BinsumError("sample_weights must be finite, non-negative, and not all zero.")
    dtype = np.float32 if matrix.dtype == np.float32 else np.float64
    blocks = [slice(start, start + BLOCK_ROWS) for start in range(0, len(matrix), BLOCK_ROWS)]
    normalized_weights = (weights / weights.sum()).astype(dtype)
    # Subtracting one sample first keeps a constant feature's variance at exactly zero.
    origin = matrix[0].astype(dtype)
    mean = origin + np.sum(
        [normalized_weights[rows] @ (matrix[rows] - origin) for rows in blocks], axis=0
    )
    covariance = np.zeros((matrix.shape[1],) * 2)
    for rows in blocks:
        centred = matrix[rows] - mean
        centred *= np.sqrt(normalized_weights[rows])[:, None]
        covariance += centred.T @ centred
    return Moments(mean.astype(float), covariance * weights.mean())


def to_weight_matrix(statistics: Moments, weights: ArrayLike) -> Floats:
    """Validate ``weights`` against ``statistics``; return float64 with a column per adder."""
    matrix = np.asarray(weights, float)
    feature_count = len(statistics.mean)
    if statistics.covariance.shape != (feature_count, feature_count):
        raise BinsumError(
            f"statistics has {feature_count} means, "
            f"but a covariance of shape {statistics.covariance.shape}."
        )
    if matrix.ndim not in (1, 2) or len(matrix) != feature_count:
        raise BinsumError(
            f"There are {feature_count} features, but weights of shape {matrix.shape}. "
            "Give a row per feature and a column per adder."
        )
    arrays = {"weights": matrix, "means": statistics.mean, "covariances": statistics.covariance}
    for name, values in arrays.items():
        if not np.isfinite(values).all():
            raise BinsumError(f"The {name} must be finite, but contain NaN or infinity.")
    return matrix if matrix.ndim == 2 else matrix[:, None]


def compute_output_variances(statistics: Moments, weights: Floats) -> Floats:
    """Return the variance of each adder's output, for ``weights`` with a column per adder."""
    output_variances: Floats = np.maximum(
        (weights * (statistics.covariance @ weights)).sum(axis=0), 0
    )
    return output_variances
