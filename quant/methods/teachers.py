"""Teacher selection: the source model, or a larger auxiliary network trained on the same rows."""

from dataclasses import replace

import numpy as np

from binsum.quant.acceptance import (
    MIN_LABELED_ROWS,
    create_acceptance_tests,
    create_labeled_tests,
    needs_labels,
)
from binsum.quant.calibration import fit_class_offsets
from binsum.quant.candidate import Goal
from binsum.quant.context import QuantizationContext
from binsum.quant.distillation.augmentation import Augmenter
from binsum.quant.distillation.teacher import Teacher
from binsum.quant.evaluation.fidelity import AcceptanceTests
from binsum.quant.evaluation.leakage import LeakageEstimate
from binsum.quant.graph.layers import LayeredNetwork, replace_weights
from binsum.quant.images import ImageShape, detect_image_layout, warp_images
from binsum.quant.problem import Rows
from binsum.quant.training import BATCH_ROWS, fit
from binsum.support.progress import show_progress

HIDDEN_WIDTHS, WEIGHT_NOISE, MAX_EPOCHS = (256, 128), 0.06, 300
WARP_PIXELS, MAX_AUGMENTED_BYTES = 0.6, 300 << 20
# One in this many of an auxiliary teacher's rows is perturbed.
PERTURBATION_STRIDE = 4
# An auxiliary teacher's gain must exceed its standard error plus this fraction of the leakage bias.
BIAS_MARGIN = 0.2
# In standard errors. A teacher is too confident on its own rows for an exact match of class rates,
# and each design is calibrated again.
COUNT_TOLERANCE = 2.0


def select_teacher(
    context: QuantizationContext, leakage: LeakageEstimate | None, goal: Goal | None = None
) -> Teacher:
    """Return an auxiliary teacher if enough labels show that it beats the source model.

    For images, one is also trained on warped copies. Its result decides whether the student is.
    """
    rows = context.data.training
    evaluator = context.validation_evaluator
    settings = context.settings
    layout = detect_image_layout(rows.inputs) if context.task.classifier else None
    steps = min(settings.budget.teacher_steps, max(MAX_EPOCHS * len(rows) // BATCH_ROWS, 500))
    has_enough_rows = len(evaluator.rows) >= MIN_LABELED_ROWS or needs_labels(goal)
    has_labels = rows.targets is not None and evaluator.rows.targets is not None
    if not (has_labels and steps and has_enough_rows) or settings.max_disagreement is not None:
        return Teacher(context.network, layout)
    teachers = []
    with show_progress("Selecting the teacher for distillation", 1 + bool(layout)) as advance:
        for warp_layout in (None, layout) if layout else (None,):
            if network := _train_auxiliary_network(context, warp_layout, steps):
                teachers.append(Teacher(network, warp_layout))
            advance(1)
    if not teachers:
        return Teacher(context.network, layout)
    best = min(teachers, key=lambda teacher: evaluator.evaluate_model(teacher.network))
    if leakage:
        with show_progress("Estimating what the model gains on its own training rows"):
            bias = leakage.estimate_bias(evaluator, leakage.training_evaluator)
        evaluator = replace(evaluator, bias_correction=bias)
    drop = evaluator.evaluate_model(best.network)
    is_better = drop.points + drop.error + BIAS_MARGIN * max(evaluator.bias_correction) < 0
    return best if is_better else replace(best, network=context.network)


def create_student_tests(
    context: QuantizationContext,
    teacher: Teacher,
    leakage: LeakageEstimate | None,
    goal: Goal | None,
) -> AcceptanceTests:
    with show_progress("Preparing the acceptance tests"):
        if teacher.network is context.network:
            return create_acceptance_tests(context, goal, leakage)
        return create_labeled_tests(context, leakage)


def _train_auxiliary_network(
    context: QuantizationContext, layout: ImageShape | None, steps: int
) -> LayeredNetwork | None:
    """Return a network with the source model's operating point, unless the rows lack a class."""
    classifier, (inputs, expected) = context.task.classifier, context.calibration_rows
    network = fit(
        _create_augmented_rows(context, layout, steps),
        classifier=classifier,
        hidden=HIDDEN_WIDTHS,
        steps=steps,
        noise=WEIGHT_NOISE,
        seed=context.settings.seed,
    )
    if (outputs := network(inputs)).shape != expected.shape:
        return None
    offsets = (
        fit_class_offsets(outputs, expected.argmax(axis=1), COUNT_TOLERANCE)
        if classifier
        else (expected - outputs).mean(axis=0)
    )
    *hidden, last = network.layers
    return network.replace_layers(
        [*hidden, replace_weights(last, last.adder.weights, last.adder.bias + offsets)]
    )


def _create_augmented_rows(
    context: QuantizationContext, layout: ImageShape | None, steps: int
) -> Rows:
    """Return copies of the training rows, in which the unused inputs are constant."""
    rows, space, rng = context.data.training, context.input_space, context.create_rng()
    # Integer rows keep their narrow type, unless perturbed values would not fit it.
    limits = np.iinfo(rows.inputs.dtype) if rows.inputs.dtype.kind in "iu" else None
    is_integer = (
        limits is not None
        and limits.min <= space.domain.lows.min()
        and space.domain.highs.max() <= limits.max
    )
    dtype = rows.inputs.dtype if is_integer else np.dtype(np.float32)
    count = min(
        steps * BATCH_ROWS // 2, MAX_AUGMENTED_BYTES // (dtype.itemsize * rows.inputs.shape[1])
    )
    copies = rows.take(rng.permutation(max(count, len(rows)))[:count] % len(rows))
    inputs, augmenter = copies.inputs.astype(dtype, copy=False), Augmenter(space, rows.inputs)
    for start in range(0, count, 4 * BATCH_ROWS):
        block = inputs[start : start + 4 * BATCH_ROWS].astype(np.float32)
        if layout:
            block[BATCH_ROWS:] = warp_images(block, layout, WARP_PIXELS, rng)[BATCH_ROWS:]
        if space.perturbations:
            block[::PERTURBATION_STRIDE] = augmenter.perturb_rows(block[::PERTURBATION_STRIDE], rng)
        inputs[start : start + len(block)] = np.rint(block) if is_integer else block
    inputs[:, ~space.is_used] = inputs[0, ~space.is_used]
    return Rows(inputs, copies.targets)
