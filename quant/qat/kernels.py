"""The Numba kernels of an addend layer.

Signals are stored channel-major, so that the loops over rows vectorize. The loops index whole
arrays with unsigned integers, because a view per addend is three times slower.
"""

import numpy as np
from numpy.typing import NDArray

from binsum.quant.graph.dual_graph import Floats
from binsum.support.kernels import kernel

Indices = NDArray[np.uint32]

ZERO, HALF, ONE, TWO = np.float32(0), np.float32(0.5), np.float32(1), np.float32(2)
BELOW_ONE = np.float32(1 - 2**-20)

# Row indices of a layer's parameter table. Bit widths are stored divided by BIT_UNIT, which
# multiplies their learning rate by it. Tolerances are stored as logarithms.
WEIGHT, BITS, TOLERANCE = 0, 1, 2
BIT_UNIT = np.float32(4)
# The straight-through gradient is 1, except within this fraction of a step of the range's ends.
MARGIN = np.float32(0.25)


@kernel
def allocate_aligned(channels: int, rows: int) -> Floats:
    """Return zeros that start on a cache line, which saves a quarter of the kernels' time."""
    buffer = np.zeros(channels * rows + 16, np.float32)
    start = (16 - np.int64(buffer.ctypes.data // 4 % 16)) % 16
    return buffer[start : start + channels * rows].reshape(channels, rows)


@kernel
def clip_to_unit_interval(values: Floats) -> Floats:
    """Clip ``values`` to [0, 1)."""
    signals = allocate_aligned(values.shape[0], values.shape[1])
    for channel in range(values.shape[0]):
        for row in range(values.shape[1]):
            value = values[channel, row] if values[channel, row] > ZERO else ZERO
            signals[channel, row] = value if value < BELOW_ONE else BELOW_ONE
    return signals


@kernel
def clamp_bits(table: Floats, sources: Indices, max_bits: Floats) -> None:
    """Clamp each addend's bit width, in place, between 1 and ``max_bits`` of its source."""
    for addend in range(len(sources)):
        limit = max_bits[sources[addend]] / BIT_UNIT
        table[BITS, addend] = min(max(table[BITS, addend], ONE / BIT_UNIT), limit)


@kernel
def compute_sums(
    signals: Floats,
    sources: Indices,
    targets: Indices,
    weights: Floats,
    bits: Floats,
    weight_variances: Floats,
    centers: Floats,
    offsets: Floats,
    noise: Floats,
) -> tuple[Floats, Floats]:
    """Return the sums and their derivatives with respect to the variance of their noise.

    An addend of ``b`` bits quantizes its signal to the midpoint of one of ``2 ** b`` equal cells. A
    fractional ``b`` interpolates linearly between the two neighboring integer widths. Unless
    ``noise`` is empty, it is added to the sums as if each weight had its variance in
    ``weight_variances`` (local reparameterization).
    """
    rows, offsets = signals.shape[1], offsets.copy()
    sums, variances = allocate_aligned(len(offsets), rows), allocate_aligned(len(offsets), rows)
    for addend in range(len(sources)):
        source, target, weight = sources[addend], targets[addend], weights[addend]
        fraction, cells = bits[addend] - np.floor(bits[addend]), np.float32(1 << int(bits[addend]))
        coarse, fine = weight * (ONE - fraction) / cells, weight * fraction / (TWO * cells)
        center, weight_variance = centers[source], weight_variances[addend]
        offsets[target] += HALF * (coarse + fine) - weight * center
        for row in range(rows):
            value = signals[source, row]
            scaled = value * cells
            sums[target, row] += coarse * np.floor(scaled) + fine * np.floor(TWO * scaled)
            if len(noise):
                variances[target, row] += weight_variance * (value - center) * (value - center)
    for index in range(len(offsets)):
        offset, noise_values = offsets[index], noise[index * rows : (index + 1) * rows]
        for row in range(rows):
            sums[index, row] += offset
        for row in range(len(noise_values)):
            deviation = np.sqrt(variances[index, row] + np.float32(1e-12))
            sums[index, row] += deviation * noise_values[row]
            variances[index, row] = HALF * noise_values[row] / deviation
    return sums, variances


@kernel
def backpropagate_sums(
    signals: Floats,
    sources: Indices,
    targets: Indices,
    weights: Floats,
    bits: Floats,
    weight_variances: Floats,
    centers: Floats,
    duals: Floats,
    variance_derivatives: Floats,
    requires_grad: bool,
) -> tuple[Floats, Floats, Floats]:
    """Return the gradients of the parameter table and of the offsets, and the signals' duals."""
    rows = signals.shape[1]
    gradient, offset_gradient = (
        np.empty((3, len(sources)), np.float32),
        np.empty(len(duals), np.float32),
    )
    variance_duals, signal_duals = (
        allocate_aligned(len(duals), rows),
        allocate_aligned(len(signals) * requires_grad, rows),
    )
    for index in range(len(duals)):
        total = ZERO
        for row in range(rows):
            total += duals[index, row]
            variance_duals[index, row] = duals[index, row] * variance_derivatives[index, row]
        offset_gradient[index] = total
    for addend in range(len(sources)):
        source, target, weight = sources[addend], targets[addend], weights[addend]
        fraction, cells = bits[addend] - np.floor(bits[addend]), np.float32(1 << int(bits[addend]))
        center, weight_variance, step = centers[source], TWO * weight_variances[addend], ONE / cells
        half_range = HALF - MARGIN * step * (ONE - HALF * fraction)
        coarse = fine = variance_gradient = ZERO
        for row in range(rows):
            value, dual = signals[source, row], duals[target, row]
            variance_term = variance_duals[target, row] * (value - center)
            coarse += dual * np.floor(value * cells)
            fine += dual * np.floor(value * (TWO * cells))
            variance_gradient += variance_term * (value - center)
            if requires_grad:
                slope = weight * dual + weight_variance * variance_term
                signal_duals[source, row] += slope if abs(value - HALF) < half_range else ZERO
        coarse = step * (coarse + HALF * offset_gradient[target])
        fine = HALF * step * (fine + HALF * offset_gradient[target]) - coarse
        gradient[WEIGHT, addend] = coarse + fraction * fine - center * offset_gradient[target]
        gradient[BITS, addend] = weight * fine
        gradient[TOLERANCE, addend] = weight_variance * variance_gradient
    return gradient, offset_gradient, signal_duals


@kernel
def add_cost_gradient(
    gradient: Floats, table: Floats, precisions: Floats, bit_cost: float, overhead: float
) -> None:
    """Add the gradient of ``bit_cost * digits * (bits + overhead)`` to ``gradient``.

    A weight's digit count is estimated from its ratio to its tolerance. ``precisions`` are the
    inverse squares of the tolerances.
    """
    scale, overhead_bits, growth = (
        np.float32(bit_cost),
        np.float32(overhead),
        np.float32(1 / 4.4 / np.log(2)),
    )
    for addend in range(table.shape[1]):
        ratio = table[WEIGHT, addend] * table[WEIGHT, addend] * precisions[addend]
        digits = ratio / (HALF + ratio) + growth * np.log(ONE + ratio / np.float32(16))
        slope = HALF / (HALF + ratio) ** 2 + growth / (np.float32(16) + ratio)
        slope *= TWO * scale * (BIT_UNIT * table[BITS, addend] + overhead_bits)
        gradient[WEIGHT, addend] += slope * table[WEIGHT, addend] * precisions[addend]
        gradient[TOLERANCE, addend] -= slope * ratio
        gradient[BITS, addend] += scale * digits
