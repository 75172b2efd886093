"""Kernels that keep a batch's outputs current, and compute how a one-bit signal changes its loss.

The loss is the cross-entropy of the softmax for a classifier, and half the squared error for a
regression.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from binsum.support.kernels import inlined_kernel, kernel

type Bits = NDArray[np.uint8]
type Singles = NDArray[np.float32]

ZERO, HALF, ONE, EPSILON = np.float32(0), np.float32(0.5), np.float32(1), np.float32(1e-6)
LOG_TWO, SQRT_HALF_WORD = np.float32(np.log(2)), np.float32(0.5**0.5).view(np.int32)
MAX_GAIN_CHANGE = 0.2


class LossState(NamedTuple):
    """A batch's outputs and targets, each with one row per output and one column per sample.

    For a classifier ``values`` holds the exponentials of the logits, and ``totals`` their sum for
    each sample. For a regression it holds the outputs, and ``totals`` is unused.
    """

    classifier: bool
    values: Singles
    totals: Singles
    targets: Singles


def create_loss_state(outputs: Singles, targets: Singles, *, classifier: bool) -> LossState:
    values = np.exp((outputs - outputs.max(axis=0)).clip(-40)) if classifier else outputs.copy()
    return LossState(classifier, values, values.sum(axis=0), targets)


class Effects(NamedTuple):
    """How much each score rises, in each sample, if one signal is 1 instead of 0.

    Only the rows of ``steps`` for which ``affected`` is true are valid; the other effects are 0.
    """

    steps: NDArray[np.int16]
    affected: NDArray[np.bool_]


def refit_gain_and_offsets(
    state: LossState, scores: Singles, gain: float
) -> tuple[float, NDArray[np.float64]]:
    """Return the gain, and the change of the offsets, after one damped Newton step."""
    if state.classifier:
        predictions = state.values / state.totals
        hessians = predictions * (1 - predictions)
    else:
        predictions, hessians = state.values, np.ones_like(state.values)
    gradients, curvatures = predictions - state.targets, hessians.sum(axis=1) + EPSILON
    means = np.einsum("kr,kr->k", hessians, scores) / curvatures
    centered = scores - means[:, None]
    weighted = predictions * centered if state.classifier else centered
    curvature = (weighted * centered).sum() + EPSILON
    if state.classifier:
        curvature -= np.square(weighted.sum(axis=0)).sum()
    step = float((gradients * centered).sum() / max(curvature, EPSILON))
    step = min(max(step, -MAX_GAIN_CHANGE * gain), MAX_GAIN_CHANGE * gain)
    # The offsets of two classes that compete both correct the same error.
    damping = 0.5 if state.classifier else 1
    changes = step * means - damping * (gradients.sum(axis=1) / curvatures).clip(-1, 1)
    return gain - step, changes.astype(np.float64)


@inlined_kernel
def approximate_exp(value: np.float32) -> np.float32:
    """Return ``exp(value)``, within 0.1% from -6 to 6, by operations that vectorize."""
    x = value * np.float32(1 / 16)
    result = ONE + x * (ONE + x * (HALF + x * (np.float32(1 / 6) + x * np.float32(1 / 24))))
    result *= result
    result *= result
    result *= result
    return result * result


@inlined_kernel
def approximate_log(value: np.float32) -> np.float32:
    """Return ``log(value)`` of a positive number, within 1e-5, by operations that vectorize."""
    word = np.float32(value).view(np.int32)
    exponent = np.int32(np.int32(word - SQRT_HALF_WORD) >> np.int32(23))
    mantissa = np.int32(word - np.int32(exponent << np.int32(23))).view(np.float32)
    ratio = (mantissa - ONE) / (mantissa + ONE)
    square = ratio * ratio
    series = np.float32(2) + square * (np.float32(2 / 3) + square * np.float32(2 / 5))
    return np.float32(exponent) * LOG_TWO + ratio * series


@kernel
def compute_deltas(
    state: LossState, effects: Effects, gain: float, bits: Bits, deltas: Singles
) -> None:
    """Set ``deltas`` to each sample's loss if a signal is 1, minus its loss if the signal is 0.

    The signal now has the values ``bits``.
    """
    deltas[:] = 0
    changes, scale = np.zeros_like(deltas), np.float32(gain)
    for output in range(len(effects.affected)):
        if not effects.affected[output]:
            continue
        steps, values, targets = effects.steps[output], state.values[output], state.targets[output]
        if state.classifier:
            for row in range(len(deltas)):
                step = scale * np.float32(steps[row])
                changes[row] += values[row] * (approximate_exp(-step if bits[row] else step) - ONE)
                deltas[row] -= step * targets[row]
        else:
            for row in range(len(deltas)):
                step = scale * np.float32(steps[row])
                deltas[row] += step * (
                    values[row] - targets[row] + HALF * (-step if bits[row] else step)
                )
    if state.classifier:
        totals = state.totals
        for row in range(len(deltas)):
            change = approximate_log(max(ONE + changes[row] / totals[row], EPSILON))
            deltas[row] += -change if bits[row] else change


@kernel
def apply_effects(
    state: LossState, effects: Effects, gain: float, bits: Bits, rows: NDArray[np.uint32]
) -> None:
    """Update ``state`` after a signal has been inverted in ``rows``, to the values ``bits``."""
    totals = state.totals
    for output in range(len(effects.affected)):
        if not effects.affected[output]:
            continue
        steps, values = effects.steps[output], state.values[output]
        for row in rows:
            old, step = values[row], np.float32(gain * steps[row] * (2 * bits[row] - 1))
            values[row] = new = old * approximate_exp(step) if state.classifier else old + step
            # Cancellation must not make the total smaller than one of its terms.
            totals[row] = max(totals[row] + (new - old), new)


@kernel
def shift_output(state: LossState, output: int, bits: Bits, step: float, offset: float) -> None:
    """Add ``step * bits + offset`` to one output."""
    values, totals, classifier = state.values[output], state.totals, state.classifier
    low, high = np.float32(offset), np.float32(offset + step)
    low_factor, high_factor = np.exp(low), np.exp(high)
    for row in range(len(values)):
        old = values[row]
        if classifier:
            new = old * (high_factor if bits[row] else low_factor)
        else:
            new = old + (high if bits[row] else low)
        values[row], totals[row] = new, max(totals[row] + (new - old), new)


@kernel
def compute_weight_derivatives(
    state: LossState, output: int, bits: Bits
) -> tuple[float, float, float]:
    """Return the loss's slope and curvature in the weight of ``bits`` in one output, and a mean.

    The derivatives are those of the signal minus this mean, which leaves the output's offset
    optimal.
    """
    values, targets, totals = state.values[output], state.targets[output], state.totals
    slope = curvature = total_slope = total_curvature = ZERO
    classifier = state.classifier
    for row in range(len(values)):
        bit, value = np.float32(bits[row]), values[row]
        probability = value / totals[row] if classifier else ZERO
        gradient = (probability if classifier else value) - targets[row]
        hessian = probability * (ONE - probability) if classifier else ONE
        slope += bit * gradient
        curvature += bit * hessian
        total_slope += gradient
        total_curvature += hessian
    mean = float(curvature) / (float(total_curvature) + 1e-9)
    return float(slope) - mean * float(total_slope), float(curvature) * (1 - mean), mean
