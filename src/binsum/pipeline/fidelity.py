"""How a design differs from its source model: in its decisions, and on perturbed rows."""

import numpy as np

from binsum.pipeline.metrics import measure_accuracy
from binsum.quant.acceptance import PERTURBATION_STREAM
from binsum.quant.candidate import Candidate
from binsum.quant.context import QuantizationContext
from binsum.quant.design.analysis import count_used_input_bits
from binsum.quant.evaluation.evaluator import Evaluator, predict_outputs
from binsum.quant.graph.dual_graph import Floats
from binsum.reports.schema import ClassRate, Perturbation


def measure_fidelity(
    context: QuantizationContext,
    candidate: Candidate,
    evaluator: Evaluator,
    outputs: Floats,
) -> dict[str, object]:
    """Return the report fields that compare the design with the source model.

    ``outputs`` are the design's for ``evaluator.rows``.
    """
    design = candidate.design
    unused = np.flatnonzero(count_used_input_bits(design) == 0)
    fields: dict[str, object] = {
        "unused_inputs": tuple(design.inputs[index].name for index in unused),
        "range_deviations": {
            design.inputs[index].name: points
            for index, points in candidate.fidelity.range_deviations.items()
        },
        "robustness": _measure_robustness(context, candidate, evaluator),
    }
    # At a given false positive rate each model has its own threshold, and argmax is no decision.
    if not evaluator.classifier or evaluator.false_positives is not None:
        return fields
    expected = evaluator.source_outputs.argmax(axis=1)
    predicted = outputs.argmax(axis=1)
    source_rates, design_rates = (
        100 * np.bincount(classes, minlength=evaluator.class_count) / len(classes)
        for classes in (expected, predicted)
    )
    class_rates = tuple(
        ClassRate(label=label, float_model=source_rates[index], binarized=design_rates[index])
        for index, label in enumerate(design.output.names)
    )
    return fields | {
        "disagreement": 100 * float(np.mean(expected != predicted)),
        "class_rates": class_rates,
    }


def _measure_robustness(
    context: QuantizationContext, candidate: Candidate, evaluator: Evaluator
) -> tuple[Perturbation, ...]:
    """Return the accuracy on each perturbed copy of a sample of ``evaluator.rows``."""
    # On the validation rows, the acceptance tests have estimated the drop on new rows.
    estimates = (
        candidate.fidelity.perturbed_drops if evaluator is context.validation_evaluator else {}
    )
    copies = context.perturb_evaluator(evaluator, context.create_rng(PERTURBATION_STREAM))
    return tuple(
        Perturbation(
            name=name,
            accuracy=measure_accuracy(
                copy,
                predict_outputs(candidate.design, copy.rows.inputs),
                estimate=estimates.get(name),
            ),
        )
        for name, copy in copies.items()
        if not copy.is_near_chance
    )
