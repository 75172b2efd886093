"""Operations on students in a context. A student's outputs are normalized by ``output_scaling``."""

from typing import Any

from numpy.typing import NDArray

from binsum.quant.candidate import Candidate
from binsum.quant.context import QuantizationContext
from binsum.quant.cost_model import AddendCosts
from binsum.quant.design import Design
from binsum.quant.design.builder import NamedDesign
from binsum.quant.evaluation.fidelity import AcceptanceTests
from binsum.quant.graph.dual_graph import Floats
from binsum.quant.graph.layers import LayeredNetwork
from binsum.quant.methods.outputs import add_output_stages, create_output, evaluate_design
from binsum.quant.qat.conversion import convert_to_student
from binsum.quant.qat.emission import emit_design
from binsum.quant.qat.student import Student


def create_student(
    context: QuantizationContext, network: LayeredNetwork, bits: int, *, thresholds: bool
) -> Student:
    return convert_to_student(
        context.output_scaling.normalize_network(network),
        context.input_fields,
        context.calibration_inputs,
        classifier=context.task.has_shared_output_scale,
        thresholds=thresholds,
        bits=bits,
        coverage=context.coverage,
    )


def predict_student_outputs(
    context: QuantizationContext, student: Student, inputs: NDArray[Any]
) -> Floats:
    """Return the outputs of ``student`` in the source model's units."""
    return context.output_scaling.denormalize_outputs(student(inputs))


def create_design(context: QuantizationContext, student: Student) -> Design:
    """Return the design of a binarized ``student``, with the task's output stage."""
    return _create_named_design(context, student).design


def _create_named_design(context: QuantizationContext, student: Student) -> NamedDesign:
    design, names = emit_design(student, create_output(context))
    return NamedDesign(add_output_stages(context, design), names)


def create_candidate(
    context: QuantizationContext, student: Student, tests: AcceptanceTests, method: str
) -> Candidate:
    """Emit ``student``, calibrate a binary detector's decision threshold, and run ``tests``."""
    design, layer_names = _create_named_design(context, student)
    design, fidelity = evaluate_design(context, design, tests)
    return Candidate(
        design=design,
        method=method,
        fidelity=fidelity,
        tests=tests,
        student=student,
        layer_names=layer_names,
    )


def sort_by_cost(candidates: list[Candidate], costs: AddendCosts) -> list[Candidate]:
    def compute_cost(candidate: Candidate) -> float:
        assert candidate.student is not None
        return candidate.student.compute_cost(costs)

    return sorted(candidates, key=compute_cost)
