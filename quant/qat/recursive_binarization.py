"""The method's recursive binarization, applied to a student layer by layer without retraining."""

from copy import deepcopy

import numpy as np

from binsum.quant.binarization import binarize, round_scales
from binsum.quant.distillation.dataset import DistillationDataset
from binsum.quant.moments import compute_output_variances
from binsum.quant.qat.activations import QuantizedActivation
from binsum.quant.qat.curvature import estimate_curvature
from binsum.quant.qat.student import Student

MAX_TERMS, SCALE_BITS = 16, 10


def binarize_recursively(
    student: Student,
    dataset: DistillationDataset,
    tolerance: float,
    rng: np.random.Generator,
    *,
    refit: bool,
) -> Student:
    """Return a copy in which each sum's binary adders add at most ``tolerance`` to the loss.

    The sample weights come from the dual graph, and each layer is fitted to the quantized outputs
    of the layers before it. Signal widths are derived from ``tolerance`` too.
    """
    student = deepcopy(student)
    for index, stage in enumerate(student.stages):
        addends, curvature = stage.addends, estimate_curvature(student, dataset, index, rng)
        # Truncating a signal to b bits adds the variance 4^-b / 12.
        sensitivity = addends.sum_by_target(np.square(addends.weights)) * curvature.importance
        bits = np.log2(max(sensitivity.mean() / (3 * tolerance), 4)) / 2
        addends.fix_bits(slice(None), np.ceil(bits))
        if isinstance(stage.activation, QuantizedActivation):
            stage.activation.fix_precision(student.count_bits_read()[index + 1])
        original_count, offsets = len(addends), np.zeros(len(addends.sum_deviations), np.float32)
        for target in np.unique(addends.targets):
            indices = np.flatnonzero(addends.targets == target)
            statistics = curvature.compute_moments(target, indices)
            weights = addends.weights[indices]
            relative_error = tolerance / max(
                compute_output_variances(statistics, weights[:, None])[0], tolerance
            )
            adders = binarize(
                statistics,
                weights,
                terms=MAX_TERMS,
                error=relative_error,
                order="significance",
                refit=refit,
            )
            adders = round_scales(adders, statistics, weights, bits=SCALE_BITS, binary=True)
            terms, members = np.nonzero(adders.masks[0])
            members, offsets[target] = indices[members], adders.offsets[0]
            addends.append_addends(
                addends.sources[members], addends.targets[members], addends.bits[members]
            )
            addends.fix_weights(
                np.arange(len(addends) - len(terms), len(addends)), adders.scales[0, terms]
            )
        addends.keep_addends(np.arange(original_count, len(addends)))
        addends.add_to_offsets(offsets)
    student.prune_and_recenter(dataset.sample_batches(1, rng)[0])
    return student
