"""Incremental quantization of a pruned student's weights to signed powers of two."""

import numpy as np
from numpy.typing import NDArray

from binsum.quant.cost_model import AddendCosts
from binsum.quant.graph.dual_graph import Floats
from binsum.quant.qat.activations import QuantizedActivation
from binsum.quant.qat.addends import Addends
from binsum.quant.qat.curvature import DenseCurvature, KernelCurvature, estimate_curvature
from binsum.quant.qat.signed_digits import quantize_weights, refine_weights, round_to_power_of_two
from binsum.quant.qat.trainer import Trainer

LEARNING_RATE = 3e-3
GROUPS_PER_LAYER = 4
DAMPING = 2e-2


def binarize_student(trainer: Trainer, costs: AddendCosts, *, steps: int) -> None:
    """Give every addend a signed power of two as its weight, and an integer bit width.

    Layers are quantized in order, each in several groups of sums. After each group, the parameters
    that are still trainable are fine-tuned to compensate.
    """
    student = trainer.student
    steps_per_phase = max(steps // ((GROUPS_PER_LAYER + 1) * len(student.stages) + 3), 1)

    def fine_tune(phase_count: int = 1) -> None:
        step_count = phase_count * steps_per_phase
        trainer.run_steps(np.linspace(LEARNING_RATE, LEARNING_RATE / 5, step_count))
        trainer.advance(step_count)

    student.set_cost_penalty(costs)
    fine_tune()
    for index, stage in enumerate(student.stages):
        addends = stage.addends
        if isinstance(stage.activation, QuantizedActivation):
            stage.activation.fix_precision(student.count_bits_read()[index + 1])
        layer_costs = costs.scale_by(addends.bit_cost / costs.per_bit)
        counts = np.bincount(addends.targets)
        # Short sums suffer most from rounding, so they go first, while most weights can compensate.
        order = np.argsort(counts, kind="stable")[np.count_nonzero(counts == 0) :]
        for group in np.array_split(order, GROUPS_PER_LAYER):
            curvature = estimate_curvature(student, trainer.dataset, index, trainer.rng)
            for target in group:
                _binarize_sum(addends, target, curvature, layer_costs)
            addends.keep_addends(addends.weights != 0)
            fine_tune()
        addends.fix_bits(slice(None), np.rint(addends.bits))
        fine_tune()
    fine_tune(2)
    trainer.prune_and_recenter(1)


def _binarize_sum(
    addends: Addends, target: int, curvature: DenseCurvature | KernelCurvature, costs: AddendCosts
) -> None:
    """Replace the addends of sum ``target`` by the signed digits of their quantized weights."""
    indices = np.flatnonzero(addends.targets == target)
    mean, covariance = curvature.compute_moments(target, indices)
    variances = covariance.diagonal()
    covariance += np.diag(DAMPING * (variances + 0.1 * variances.mean()) + 1e-12)
    original = addends.weights[indices]
    digit_costs = costs.compute_addend_costs(addends.bits[indices]).astype(np.float32)
    inverse = np.linalg.inv(covariance)
    weights, area_costs = quantize_weights(inverse, original.astype(float), digit_costs)
    refine_weights(covariance.astype(np.float32), original, digit_costs, weights, area_costs)
    change = np.zeros(len(addends.sum_deviations), np.float32)
    change[target] = mean @ (original - weights)
    addends.add_to_offsets(change)
    _expand_digits(addends, indices, weights)


def _expand_digits(addends: Addends, indices: NDArray[np.intp], weights: Floats) -> None:
    """Create an addend per digit, truncated at the same bit position as the leading digit's."""
    bits = addends.bits[indices]
    leading = np.array(list(map(round_to_power_of_two, weights)), np.float32)
    addends.fix_weights(indices, leading)
    residuals = weights - leading
    while len(pending := np.flatnonzero(residuals)):
        digits = np.array(list(map(round_to_power_of_two, residuals[pending])), np.float32)
        widths = np.maximum(bits[pending] - np.log2(abs(leading[pending] / digits)) + 0.5, 1)
        parents = indices[pending]
        addends.append_addends(addends.sources[parents], addends.targets[parents], widths)
        addends.fix_weights(np.arange(len(addends) - len(pending), len(addends)), digits)
        residuals[pending] -= digits
