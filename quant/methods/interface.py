"""What the pipeline needs from a quantization method."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from binsum.quant.candidate import Candidate, Goal
from binsum.quant.context import QuantizationContext
from binsum.quant.data.formats import Interval, choose_input_fields
from binsum.quant.design import Field
from binsum.quant.problem import Problem

# In a sweep, a drop below this fraction of `max_drop` counts as no loss.
NEGLIGIBLE_DROP_FRACTION = 0.03


class InputPorts(NamedTuple):
    """The input fields, and the notes about them for the report."""

    fields: tuple[Field, ...]
    notes: tuple[str, ...] = ()


class SweepPlan[Parameters](NamedTuple):
    """Independent sweep points. Both fields are pickled for the workers.

    A worker calls ``create_quantizer`` once, and its result once for each of its ``points``.
    """

    create_quantizer: Callable[[QuantizationContext], Callable[[Parameters], Candidate]]
    points: Sequence[Parameters]


def select_default_ports(
    problem: Problem, input_format: str | None, ranges: Mapping[int, Interval]
) -> InputPorts:
    return InputPorts(choose_input_fields(problem, input_format, ranges))


@dataclass(frozen=True, kw_only=True)
class QuantizationMethod:
    """``quantize`` returns the best candidate for a goal, or raises ``BinsumError``.

    ``plan_sweep(context, point_count, max_drop)`` is None if the method cannot sweep. A method with
    ``is_lossless`` has nothing to fit or select: its rows are optional and only scored, and its
    report has no baselines. The model is imported with ``precision``.
    """

    quantize: Callable[[QuantizationContext, Goal], Candidate]
    plan_sweep: Callable[[QuantizationContext, int, float], SweepPlan[Any]] | None = None
    select_ports: Callable[[Problem, str | None, Mapping[int, Interval]], InputPorts] = (
        select_default_ports
    )
    precision: type[np.floating[Any]] = np.float32
    is_lossless: bool = False
