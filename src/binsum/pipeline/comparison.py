"""The baselines that a design is compared with: simpler quantizations of the same network."""

from functools import partial

import numpy as np

from binsum.quant.candidate import Candidate
from binsum.quant.context import QuantizationContext
from binsum.quant.cost_model import AddendCosts
from binsum.quant.design import Design
from binsum.quant.evaluation.evaluator import Evaluator, predict_outputs
from binsum.quant.methods.baselines import create_baseline_students
from binsum.quant.methods.students import create_design, predict_student_outputs
from binsum.quant.qat.student import Student
from binsum.reports import baselines
from binsum.reports.schema import Baseline, BaselineName, NetworkSize


def create_baselines(
    context: QuantizationContext,
    candidate: Candidate,
    test_evaluator: Evaluator | None,
    drop: float,
    family: str,
) -> tuple[tuple[Baseline, ...], dict[BaselineName, Design]]:
    """Return the baselines, ending with ``candidate`` at ``drop``, and the designs to save."""
    records, designs = [], dict[BaselineName, Design]()
    students = candidate.baselines or create_baseline_students(context, candidate)
    tests = candidate.tests
    assert tests is not None
    for name, student in students.items():
        model, size = partial(predict_student_outputs, context, student), measure_size(student)
        if size.bits <= baselines.MAX_SAVED_BITS:
            designs[name] = create_design(context, student)
            model = partial(predict_outputs, designs[name])
        if test_evaluator:
            baseline_drop = test_evaluator.evaluate_model(model)
        else:
            baseline_drop = (
                tests if name == "shrunk" else tests.remove_corrections()
            ).estimate_drop(model)
        records.append(Baseline(name=name, drop=baseline_drop.points, size=size))
    design_size = None if candidate.student is None else measure_size(candidate.student)
    records.append(Baseline(name="design", drop=drop, size=design_size))
    return baselines.estimate_baselines(
        records, designs | {"design": candidate.design}, family
    ), designs


def measure_size(student: Student) -> NetworkSize:
    """Return the size of a student whose weights are integer multiples of powers of two."""
    neurons = weights = digits = bits = 0
    for layer in student.layers:
        digit_counts, multiplier = layer.digit_counts, layer.get_cost_multiplier(AddendCosts(1, 0))
        neurons += len(np.unique(layer.targets))
        weights += len(np.unique(layer.targets.astype(np.int64) << 32 | layer.sources))
        digits += round(multiplier * int(digit_counts.sum()))
        bits += round(multiplier * float(digit_counts @ layer.bits))
    return NetworkSize(neurons=neurons, weights=weights, digits=digits, bits=bits)
