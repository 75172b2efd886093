"""What the methods without retraining share: an unquantized student, and its acceptance tests."""

from dataclasses import dataclass

from binsum.quant.acceptance import create_acceptance_tests
from binsum.quant.candidate import Candidate, Goal
from binsum.quant.context import QuantizationContext
from binsum.quant.evaluation.fidelity import AcceptanceTests
from binsum.quant.methods.students import create_candidate, create_student
from binsum.quant.qat.bit_widths import MAX_BITS
from binsum.quant.qat.student import Student

# Ranges are calibrated as for this bit width, which decides how many outliers saturate.
CALIBRATION_BITS = 7


@dataclass(frozen=True)
class PostTrainingSetup:
    """``student`` has full precision."""

    context: QuantizationContext
    student: Student
    tests: AcceptanceTests

    def evaluate_student(self, student: Student, method: str) -> Candidate:
        return create_candidate(self.context, student, self.tests, method)


def prepare_post_training(
    context: QuantizationContext, goal: Goal | None = None
) -> PostTrainingSetup:
    student = create_full_precision_student(context)
    return PostTrainingSetup(context, student, create_acceptance_tests(context, goal))


def create_full_precision_student(context: QuantizationContext) -> Student:
    """Return the constrained network as a student whose addends have the maximum bit width."""
    network, thresholds = context.constrained_network, context.settings.thresholds
    student = create_student(context, network, CALIBRATION_BITS, thresholds=thresholds)
    for addends in student.layers:
        addends.fix_bits(slice(None), MAX_BITS)
    return student
