"""The cost-aware recursion: one sum's weights are quantized to signed digits, one at a time.

The loss is modeled as ``change @ covariance @ change / 2``, and the first digit of weight ``i``
costs ``digit_costs[i]``. A weight with no digit is pruned.
"""

import numpy as np

from binsum.quant.graph.dual_graph import Floats
from binsum.support.kernels import kernel

HALF = np.float32(0.5)
# The relative cost of one, two and three digits. Later digits are smaller and read fewer bits.
DIGIT_COST_FACTORS = (np.float32(1), np.float32(1.7), np.float32(2.3))


@kernel
def round_to_power_of_two(value: np.float32) -> np.float32:
    """Return the signed power of two nearest to ``value``, or 0 for 0."""
    pattern = np.float32(value * np.float32(4 / 3)).view(np.uint32)
    return np.uint32(pattern & np.uint32(0xFF800000)).view(np.float32)


@kernel
def select_digits(
    target: np.float32, curvature: np.float32, digit_cost: np.float32
) -> tuple[np.float32, np.float32, np.float32]:
    """Return the best weight of up to 3 digits for ``target``, its cost, and cost plus error."""
    weight = area_cost = np.float32(0)
    objective, residual = HALF * curvature * target * target, target
    total = np.float32(0)
    for factor in DIGIT_COST_FACTORS:
        digit = round_to_power_of_two(residual)
        residual, total = residual - digit, total + digit
        trial = HALF * curvature * residual * residual + digit_cost * factor
        better = trial < objective
        weight = total if better else weight
        area_cost = digit_cost * factor if better else area_cost
        objective = trial if better else objective
    return weight, area_cost, objective


@kernel
def quantize_weights(
    inverse: Floats, targets: Floats, digit_costs: Floats
) -> tuple[Floats, Floats]:
    """Quantize the weights by decreasing saliency, and refit the remaining ones after each.

    ``inverse`` is the inverse covariance, and ``targets`` are the optimal real weights. Returns the
    quantized weights and the area cost of each.
    """
    inverse, weights = inverse.copy(), targets.copy()
    area_cost, undecided = np.zeros(len(weights), np.float32), np.ones(len(weights), np.bool_)
    for _ in range(len(weights)):
        selected = np.argmax(np.where(undecided, weights**2 / np.diag(inverse), -1.0))
        pivot = inverse[selected].copy()
        weight, area_cost[selected], _objective = select_digits(
            np.float32(weights[selected]), np.float32(1 / pivot[selected]), digit_costs[selected]
        )
        change = (weight - weights[selected]) / pivot[selected]
        weights[selected], undecided[selected] = weight, False
        for index in np.flatnonzero(undecided):
            weights[index] += change * pivot[index]
            factor = pivot[index] / pivot[selected]
            for other in range(len(weights)):
                inverse[index, other] -= factor * pivot[other]
    return weights.astype(np.float32), area_cost


@kernel
def refine_weights(
    covariance: Floats, targets: Floats, digit_costs: Floats, weights: Floats, area_cost: Floats
) -> None:
    """Greedy coordinate descent, in place: change single weights until the objective stalls."""
    gradients = covariance @ (weights - targets)
    curvatures, gains = np.diag(covariance), np.empty(len(weights), np.float32)
    for _ in range(2 * len(weights)):
        steps = gradients / curvatures
        for index in range(len(weights)):
            objective = select_digits(
                weights[index] - steps[index], curvatures[index], digit_costs[index]
            )[2]
            gains[index] = HALF * steps[index] * gradients[index] + area_cost[index] - objective
        best = np.argmax(gains)
        if gains[best] <= 0.01 * digit_costs[best]:
            break
        weight, area_cost[best], _objective = select_digits(
            weights[best] - steps[best], curvatures[best], digit_costs[best]
        )
        gradients += (weight - weights[best]) * covariance[best]
        weights[best] = weight
