"""The exact method: an already quantized model becomes the design with the same integers."""

from collections.abc import Mapping
from functools import partial

from binsum.quant.accuracy import Drop
from binsum.quant.candidate import Candidate, Goal
from binsum.quant.context import QuantizationContext
from binsum.quant.data.formats import Interval, has_integer_inputs
from binsum.quant.evaluation.evaluator import predict_outputs
from binsum.quant.evaluation.fidelity import Fidelity
from binsum.quant.methods.exact.ports import get_quantizer_fields
from binsum.quant.methods.exact.translation import translate_network
from binsum.quant.methods.interface import InputPorts, select_default_ports
from binsum.quant.problem import Problem
from binsum.support.errors import BinsumError
from binsum.support.progress import show_progress

NAME = "exact"
QUANTIZED_INPUT_NOTE = (
    "The input port carries the codes of the model's own input quantizer. The sender computes "
    "them with the scales and offsets in interface.json, and that arithmetic is not in the area."
)


def quantize(context: QuantizationContext, goal: Goal) -> Candidate:
    """There is only one exact design, so ``goal`` has no effect. Without rows the drop is 0."""
    with show_progress("Extracting the model's integer arithmetic"):
        problem, kind = context.problem, context.settings.output_kind
        design, layer_names = translate_network(
            problem.network,
            context.input_fields,
            kind,
            problem.output_names,
            select_last_index=problem.select_last_index,
        )
    drop = Drop(0.0, 0.0)
    if context.data.validation:
        drop = context.validation_evaluator.evaluate_model(partial(predict_outputs, design))
    return Candidate(design=design, method=NAME, fidelity=Fidelity(drop), layer_names=layer_names)


def select_ports(
    problem: Problem, input_format: str | None, ranges: Mapping[int, Interval]
) -> InputPorts:
    """Use ``input_format``, the model's integer type, its input quantizer, or the rows' range."""
    if input_format is None and not has_integer_inputs(problem):
        if fields := get_quantizer_fields(problem.network, problem.input_names):
            return InputPorts(fields, (QUANTIZED_INPUT_NOTE,))
        if not problem.rows:
            raise BinsumError(
                "The model has no input quantizer that defines the port format. Give the format, "
                "such as --input-format s16.10, or rows to derive it from, with --data."
            )
    return select_default_ports(problem, input_format, ranges)
