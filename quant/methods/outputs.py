"""The last steps of every inexact method: a design's output port, calibration and evaluation."""

from binsum.quant.calibration import calibrate_decision_threshold
from binsum.quant.context import QuantizationContext
from binsum.quant.design import Design, Output
from binsum.quant.evaluation.fidelity import AcceptanceTests, Fidelity


def create_output(context: QuantizationContext) -> Output:
    """Return the port that decodes outputs which are normalized by ``output_scaling``."""
    return Output(
        kind=context.settings.output_kind,
        names=context.problem.output_names,
        scales=tuple(context.output_scaling.scales.tolist()),
        offsets=tuple(context.output_scaling.offsets.tolist()),
    )


def add_output_stages(context: QuantizationContext, design: Design) -> Design:
    """Calibrate ``design`` to the source model, and append the task's own nodes."""
    design = context.task.calibrate_outputs(design, *context.calibration_rows)
    return context.task.add_output_stage(
        design, lambda: [context.validation_evaluator, *context.perturbed_evaluators]
    )


def evaluate_design(
    context: QuantizationContext, design: Design, tests: AcceptanceTests
) -> tuple[Design, Fidelity]:
    """Run ``tests``, at the source model's threshold. Then set a binary detector's own."""
    evaluator, fidelity = context.validation_evaluator, tests.run(design)
    if evaluator.false_positives and design.output.kind == "class" and evaluator.class_count == 2:
        design = calibrate_decision_threshold(design, evaluator)
    return design, fidelity
