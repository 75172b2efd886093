"""Part 4 of the method: recursive binarization (greedy residual binary-coding quantization).

A *binary adder* is a scale times the sum of a subset of the inputs: a linear unit with 0/1 weights.
Each neuron is approximated by a sum of such terms.
"""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from binsum.quant.graph.dual_graph import Floats
from binsum.quant.moments import Moments, compute_output_variances, moments, to_weight_matrix
from binsum.support.choices import check_choice
from binsum.support.errors import BinsumError
from binsum.support.kernels import kernel

Masks = NDArray[np.bool_]
Order = Literal["natural", "significance"]

# A difference below this fraction of the variances that it is computed from is rounding error.
TOLERANCE = 1e-10
UNIT_CANDIDATE_COUNT = 32


@dataclass(frozen=True)
class BinaryAdders:
    """Neuron ``j`` is ``offsets[j] + sum over k of scales[j, k] * (masks[j, k] @ x)``.

    ``errors`` are the neurons' weighted mean squared errors. A neuron that needs fewer terms than
    the others has empty masks with scale 0 for the rest.
    """

    masks: Masks
    scales: Floats
    offsets: Floats
    errors: Floats

    @property
    def weights(self) -> Floats:
        """The effective weights of the summed terms, with a column per neuron."""
        return _combine_terms(self.masks, self.scales).T

    def __call__(self, features: ArrayLike) -> Floats:
        outputs: Floats = np.asarray(features) @ self.weights + self.offsets
        return outputs


@dataclass(frozen=True)
class IntegerAdders(BinaryAdders):
    """Binary adders whose ``scales[j]`` are the integers ``multiples[j]`` times ``units[j]``."""

    multiples: NDArray[np.int64]
    units: Floats


def binarize(
    statistics: Moments,
    weights: ArrayLike,
    bias: ArrayLike = 0.0,
    *,
    terms: int = 1,
    error: ArrayLike = 0.0,
    order: Order = "natural",
    refit: bool = False,
) -> BinaryAdders:
    """Approximate adders (linear units) that share their inputs by sums of binary adders.

    ``weights`` has a column per neuron, or is one neuron's vector. Residual terms are added until a
    neuron has ``terms`` of them, its squared error is at most the fraction ``error`` (a scalar, or
    one per neuron) of its output variance, or a further term does not reduce the error. ``order``
    is the order in which mask bits are decided: by input index, or by decreasing significance. With
    ``refit``, each new term is followed by alternating joint fits of all scales and single-bit
    flips, until convergence.
    """
    check_choice("order", order, Order)
    if terms < 1:
        raise BinsumError(f"terms must be at least 1, not {terms}.")
    matrix = to_weight_matrix(statistics, weights)
    input_count, neuron_count = matrix.shape
    bias = _validate_per_neuron("bias", bias, neuron_count)
    relative_errors = _validate_per_neuron("error", error, neuron_count)
    covariance = np.ascontiguousarray(statistics.covariance, float)
    deviations = np.sqrt(np.abs(covariance.diagonal()))
    masks = np.zeros((neuron_count, terms, input_count), bool)
    scales = np.zeros((neuron_count, terms))
    residual, errors = matrix.T.copy(), compute_output_variances(statistics, matrix)
    target_errors = np.maximum(relative_errors, TOLERANCE**2) * errors
    active, term_count = np.flatnonzero(errors > target_errors), 0
    while term_count < terms and len(active):
        ranks = -np.abs(residual[active]) * deviations * (order == "significance")
        orders = np.argsort(ranks, axis=1, kind="stable")
        masks[active, term_count], scales[active, term_count] = _fit_binary_term(
            covariance, residual[active], orders
        )
        term_count += 1
        if refit:
            masks[active, :term_count], scales[active, :term_count] = _refit_terms(
                covariance, matrix.T[active], masks[active, :term_count]
            )
        residual[active] = matrix.T[active] - _combine_terms(
            masks[active, :term_count], scales[active, :term_count]
        )
        previous_errors, errors[active] = (
            errors[active],
            compute_output_variances(statistics, residual[active].T),
        )
        improved = errors[active] < previous_errors * (1 - TOLERANCE)
        active = active[improved & (errors[active] > target_errors[active])]
    masks, scales = masks[:, :term_count], scales[:, :term_count]
    offsets = bias + residual @ statistics.mean
    return BinaryAdders(masks & (scales != 0)[:, :, None], scales, offsets, errors)


def binarize_features(
    features: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike = 0.0,
    *,
    sample_weights: ArrayLike | None = None,
    **options: Any,
) -> BinaryAdders:
    """Run ``binarize`` on ``features``, a row per sample, of any model linear in its weights."""
    return binarize(moments(features, sample_weights), weights, bias, **options)


def round_scales(
    adders: BinaryAdders,
    statistics: Moments,
    weights: ArrayLike,
    *,
    bits: int = 6,
    shared: bool = False,
    binary: bool = False,
) -> IntegerAdders:
    """Round each scale to one positive unit per neuron times an integer below ``2**bits``.

    ``statistics`` and ``weights`` are the arguments that produced ``adders``. The candidate unit
    with the lowest error is kept, and the offsets absorb the mean error. With ``shared`` all
    neurons have the same unit, as outputs that are compared require. With ``binary`` every unit is
    a power of two.
    """
    if not 1 <= bits <= 52:
        raise BinsumError(f"bits must be from 1 to 52, not {bits}.")
    matrix = to_weight_matrix(statistics, weights)
    term_covariances = _compute_term_covariances(statistics.covariance, adders.masks)
    gram, right_sides = _build_normal_equations(term_covariances, adders.masks, matrix.T)
    max_scales = np.abs(adders.scales).max(axis=None if shared else 1, keepdims=True, initial=0)
    max_multiples = np.unique(
        np.linspace(2 ** (bits - 1), 2**bits - 1, UNIT_CANDIDATE_COUNT).round()
    )
    units = (
        np.where(max_scales > 0, max_scales, 1)
        / max_multiples[:, None, None]
        * np.ones((len(gram), 1))
    )
    units = np.exp2(np.ceil(np.log2(units))) if binary else units
    candidate_scales = np.rint(adders.scales / units) * units
    losses = np.einsum("tjk,jkl,tjl->tj", candidate_scales, gram, candidate_scales) - 2 * (
        candidate_scales * right_sides
    ).sum(axis=2)
    best = (losses.sum(axis=1, keepdims=True) if shared else losses).argmin(axis=0)
    unit = units[best, np.arange(len(gram))]
    multiples = np.rint(adders.scales / unit).astype(np.int64)
    masks, scales = adders.masks & (multiples != 0)[:, :, None], multiples * unit
    rounded = _combine_terms(masks, scales).T
    offsets = adders.offsets + statistics.mean @ (adders.weights - rounded)
    errors = compute_output_variances(statistics, matrix - rounded)
    return IntegerAdders(masks, scales, offsets, errors, multiples, unit[:, 0])


def _validate_per_neuron(name: str, values: ArrayLike, neuron_count: int) -> Floats:
    array = np.asarray(values, float)
    if array.shape not in ((), (neuron_count,)) or not np.isfinite(array).all():
        raise BinsumError(f"{name} must be a finite scalar or have shape ({neuron_count},).")
    return array


def _combine_terms(masks: Masks, scales: Floats) -> Floats:
    combined: Floats = np.einsum("jk,jki->ji", scales, masks)
    return combined


def _compute_term_covariances(covariance: Floats, masks: Masks) -> Floats:
    """Return the covariance of each term's sum with each input."""
    flat = masks.reshape(masks.shape[0] * masks.shape[1], masks.shape[2])
    return np.reshape(flat @ covariance, masks.shape)


def _build_normal_equations(
    term_covariances: Floats, masks: Masks, weights: Floats
) -> tuple[Floats, Floats]:
    """Return each neuron's covariances of its terms with each other and with its output."""
    return term_covariances @ masks.transpose(0, 2, 1), np.einsum(
        "jki,ji->jk", term_covariances, weights
    )


@kernel
def _fit_binary_term(
    covariance: Floats, weights: Floats, orders: NDArray[np.intp]
) -> tuple[Masks, Floats]:
    """Fit one binary adder to each row of ``weights``, deciding the mask bits in ``orders``.

    The undecided inputs appear on both sides of the fit and cancel. It remains to fit the decided
    part ``u`` of the adder by ``b`` times the sum ``s``, with the error ``var(u) - cov(s, u)^2 /
    var(s)``. Each bit therefore maximizes the last term.
    """
    neuron_count, input_count = weights.shape
    masks, scales = np.zeros((neuron_count, input_count), np.bool_), np.zeros(neuron_count)
    for neuron in range(neuron_count):
        decided, members = np.zeros(input_count), np.zeros(input_count)
        cross_covariance = variance = decided_energy = members_energy = 0.0
        for index in orders[neuron]:
            row, weight = covariance[index], weights[neuron, index]
            decided_covariance = members_covariance = 0.0
            for other in range(input_count):
                decided_covariance += row[other] * decided[other]
                members_covariance += row[other] * members[other]
            input_variance = row[index]
            decided[index] = weight
            decided_energy += weight * weight * input_variance
            cross_covariance += weight * members_covariance
            new_cross_covariance = cross_covariance + decided_covariance + weight * input_variance
            new_variance = variance + 2 * members_covariance + input_variance
            if new_variance <= TOLERANCE * (members_energy + input_variance):
                continue
            explained = cross_covariance * cross_covariance / variance if variance > 0 else 0.0
            if (
                new_cross_covariance * new_cross_covariance / new_variance
                > explained + TOLERANCE * decided_energy
            ):
                masks[neuron, index], members[index] = True, 1.0
                cross_covariance, variance = new_cross_covariance, new_variance
                members_energy += input_variance
        scales[neuron] = cross_covariance / variance if variance > 0 else 0.0
    return masks, scales


def _refit_terms(covariance: Floats, weights: Floats, masks: Masks) -> tuple[Masks, Floats]:
    """Alternate joint least-squares fits of the scales with bit flips, until convergence."""
    term_covariances = _compute_term_covariances(covariance, masks)
    target_covariances = weights @ covariance
    min_improvements = TOLERANCE * np.square(weights) @ covariance.diagonal()
    scales, active = np.zeros(masks.shape[:2]), np.arange(len(masks))
    while len(active):
        gram, right_sides = _build_normal_equations(
            term_covariances[active], masks[active], weights[active]
        )
        # Without this scaling, sums of very different magnitudes appear linearly dependent.
        norms = np.sqrt(masks[active] @ covariance.diagonal())
        norms[norms == 0] = 1
        gram /= norms[:, :, None] * norms[:, None, :]
        inverse = np.linalg.pinv(gram, TOLERANCE, hermitian=True)
        scales[active] = np.einsum("jkl,jl->jk", inverse, right_sides / norms) / norms
        active = active[
            _flip_mask_bits(
                covariance,
                target_covariances,
                min_improvements,
                masks,
                scales,
                term_covariances,
                active,
            )
        ]
    return masks, scales


@kernel
def _flip_mask_bits(
    covariance: Floats,
    target_covariances: Floats,
    min_improvements: Floats,
    masks: Masks,
    scales: Floats,
    term_covariances: Floats,
    neurons: NDArray[np.intp],
) -> Masks:
    """Run one in-place sweep of error-reducing flips; return which of ``neurons`` changed."""
    term_count, input_count = masks.shape[1:]
    changed, residual_covariance = np.zeros(len(neurons), np.bool_), np.zeros(input_count)
    for neuron_index, neuron in enumerate(neurons):
        for index in range(input_count):
            residual_covariance[index] = target_covariances[neuron, index]
            for term in range(term_count):
                residual_covariance[index] -= (
                    scales[neuron, term] * term_covariances[neuron, term, index]
                )
        for index in range(input_count):
            row = covariance[index]
            for term in range(term_count):
                sign = -1.0 if masks[neuron, term, index] else 1.0
                weight_change = sign * scales[neuron, term]
                if (
                    weight_change * (2 * residual_covariance[index] - weight_change * row[index])
                    > min_improvements[neuron]
                ):
                    masks[neuron, term, index], changed[neuron_index] = sign > 0, True
                    term_covariance = term_covariances[neuron, term]
                    for other in range(input_count):
                        residual_covariance[other] -= weight_change * row[other]
                        term_covariance[other] += sign * row[other]
    return changed
