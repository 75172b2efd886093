"""The distillation rows in the layout that training reads, with their candidate features."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binsum.quant.design import Field
from binsum.quant.design.encoding import get_code_dtype
from binsum.quant.graph.losses import softmax
from binsum.quant.tables.features import propose_features
from binsum.quant.tables.losses import Singles
from binsum.quant.tables.model import Feature, TableCosts, check_codes
from binsum.support.errors import BinsumError

TEMPERATURE = 2.0
MAX_LUT_SIZE = 6
MAX_OUTPUT = 1e12  # Sums of squares must fit float32.
TRANSPOSE_ROWS = 256


@dataclass(frozen=True, eq=False)
class TablePool:
    """Shuffled samples, one per column of ``columns`` and ``targets``. Training only reads it.

    A classifier's ``targets`` are the teacher's probabilities at ``temperature``. ``candidates``
    maps each feature that training may use to its kind.
    """

    fields: tuple[Field, ...]
    columns: NDArray[Any]
    targets: Singles
    classifier: bool
    temperature: float
    costs: TableCosts
    used_inputs: frozenset[int]
    candidates: dict[Feature, Hashable]


def create_pool(
    codes: NDArray[Any],
    fields: Sequence[Field],
    teacher_outputs: NDArray[Any],
    costs: TableCosts,
    *,
    classifier: bool,
    used_inputs: Sequence[int] | None = None,
    seed: int = 0,
) -> TablePool:
    """Prepare rows of port integers for ``fit_tables``.

    ``teacher_outputs`` has a row of logits, or of standardized regression values, for each row of
    ``codes``. Features read only the inputs whose indices are in ``used_inputs`` (default: all).
    """
    check_codes(codes, fields)
    if not len(codes):
        raise BinsumError("codes has no rows.")
    min_outputs = 2 if classifier else 1
    shape = teacher_outputs.shape
    if len(shape) != 2 or shape[0] != len(codes) or shape[1] < min_outputs:
        raise BinsumError(
            f"teacher_outputs has shape {shape}; expected {len(codes)} rows of at least "
            f"{min_outputs} values."
        )
    if not (abs(teacher_outputs) <= MAX_OUTPUT).all():
        raise BinsumError(f"teacher_outputs has a NaN, or a magnitude above {MAX_OUTPUT:g}.")
    if not 2 <= costs.lut_size <= MAX_LUT_SIZE:
        raise BinsumError(f"lut_size={costs.lut_size} is not from 2 to {MAX_LUT_SIZE}.")
    if not (costs.per_table > 0 and costs.per_addend_bit > 0):
        raise BinsumError(
            f"per_table={costs.per_table} and per_addend_bit={costs.per_addend_bit} "
            "must be positive."
        )
    inputs = range(len(fields)) if used_inputs is None else sorted(set(used_inputs))
    if invalid := [index for index in inputs if not 0 <= index < len(fields)]:
        raise BinsumError(f"used_inputs has {invalid[0]}, but there are {len(fields)} inputs.")

    order = np.random.default_rng(seed).permutation(len(codes))
    columns = np.empty(codes.shape[::-1], get_code_dtype(fields))
    targets = np.empty(shape[::-1], np.float32)
    for start in range(0, len(order), TRANSPOSE_ROWS):
        block = slice(start, start + TRANSPOSE_ROWS)
        outputs = teacher_outputs[order[block]].astype(np.float32)
        columns[:, block] = codes[order[block]].T
        targets[:, block] = (softmax(outputs / TEMPERATURE) if classifier else outputs).T
    candidates = propose_features(columns, fields, inputs, costs.lut_size)
    temperature = TEMPERATURE if classifier else 1.0
    return TablePool(
        tuple(fields),
        columns,
        targets,
        classifier,
        temperature,
        costs,
        frozenset(inputs),
        candidates,
    )
