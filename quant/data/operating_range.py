"""Chooses each input's operating range, outside which the hardware flags a sample."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from binsum.quant.data.formats import Interval
from binsum.quant.data.spans import find_channels, measure_spans
from binsum.quant.design.encoding import encode_rows
from binsum.quant.design.ports import Field
from binsum.quant.graph.dependence import find_used_inputs
from binsum.quant.graph.layers import LayeredNetwork
from binsum.quant.problem import Problem, Rows
from binsum.support.errors import BinsumError

# The fraction of its span by which an input's range extends on each side.
MARGIN = 0.25
# A range is widened to whole steps of a power of two, and holds at least this many. Its check then
# reads only a few top bits.
MIN_STEP_COUNT = 4

# By input name. The key None stands for all inputs that are not named.
type RequestedRanges = Mapping[str | None, Interval]


def resolve_requested_ranges(problem: Problem, requested: RequestedRanges) -> dict[int, Interval]:
    """Return the requested ranges by input index."""
    names = problem.input_names
    if unknown := [name for name in requested if name is not None and name not in names]:
        raise BinsumError(
            f"--input-range names {unknown[0]!r}, which is not an input. The inputs are "
            f"{', '.join(map(repr, names[:20]))}{', ...' * (len(names) > 20)}."
        )
    ranges = {
        index: interval
        for index, name in enumerate(names)
        if (interval := requested.get(name, requested.get(None)))
    }
    for indices in problem.network.pixels.table.T if problem.network.pixels else ():
        if len({ranges.get(index) for index in indices}) > 1:
            raise BinsumError(
                f"--input-range gives several ranges to the image channel of {names[indices[0]]!r}."
                " Give all its positions the same."
            )
    return ranges


def assign_ranges(
    fields: Sequence[Field], problem: Problem, requested: Mapping[int, Interval], *, is_exact: bool
) -> tuple[Field, ...]:
    """Return ``fields``, each with its ``requested`` range or else the default one.

    An exact design follows its model on the whole port. So does any design on an unused input.
    """
    codes = [(field.low, field.high) for field in fields]
    if not is_exact:
        spans = measure_spans(problem.rows.inputs, find_channels(problem))
        lows, highs = encode_rows(fields, np.stack([spans.lows, spans.highs]))[0].tolist()
        for index in np.flatnonzero(find_used_fields(problem.network, fields)).tolist():
            field, is_flag = fields[index], bool(spans.is_flag[index])
            codes[index] = _widen_span(field, lows[index], highs[index], is_flag=is_flag)
    for index, interval in requested.items():
        codes[index] = _encode_requested_range(fields[index], interval)
    return tuple(
        field.model_copy(update={"range": tuple(field.scale * end + field.offset for end in ends)})
        for field, ends in zip(fields, codes, strict=True)
    )


def remove_flagged_rows(fields: Sequence[Field], rows: Rows) -> tuple[Rows, tuple[str, ...]]:
    """Return the rows within the ranges, and a note on any others. Most must be within them."""
    inputs = rows.inputs
    codes = encode_rows(fields, inputs)[0]
    (lows, highs) = np.array([field.range_codes for field in fields]).T
    is_outside = (codes < lows) | (codes > highs)
    if not (count := np.count_nonzero(is_outside.any(axis=1))):
        return rows, ()
    index = int(is_outside.sum(axis=0).argmax())
    column = inputs[:, index]
    text = (
        f"--input-range flags {count:,} of the {len(inputs):,} rows, most often for the input "
        f"{fields[index].name!r}, which runs from {column.min():g} to {column.max():g}."
    )
    if count > len(inputs) / 2:
        raise BinsumError(f"{text} Give the range in the units of the rows.")
    return rows.take(~is_outside.any(axis=1)), (f"{text} Those rows are not used.",)


def find_used_fields(network: LayeredNetwork, fields: Sequence[Field]) -> NDArray[np.bool_]:
    """Return which inputs ``network`` depends on, anywhere in their ports."""
    magnitudes = [abs(field.offset) + field.scale * 2.0**field.bits for field in fields]
    return find_used_inputs(network, np.array(magnitudes))


def _widen_span(field: Field, low: int, high: int, *, is_flag: bool) -> tuple[int, int]:
    """Return the default range of an input whose codes in the rows are ``low`` to ``high``."""
    zero = math.floor(-field.offset / field.scale)
    if low == high:
        margin = max(math.ceil(MARGIN * abs(low - zero)), 1)
    else:
        margin = 0 if is_flag and high == low + 1 else math.ceil(MARGIN * (high - low))
    min_code = max(zero, field.low) if low >= zero else field.low
    low, high = max(low - margin, min_code), high + margin
    step = 1 << max(((high - low + 1) // MIN_STEP_COUNT).bit_length() - 1, 0)
    return max(low // step * step, min_code), min(high | (step - 1), field.high)


def _encode_requested_range(field: Field, interval: Interval) -> tuple[int, int]:
    """Round the bounds as the sender rounds its values, so that none in ``interval`` is flagged."""
    low, high = (round((end - field.offset) / field.scale) for end in interval)
    if low < field.low or high > field.high:
        first, last = (field.scale * code + field.offset for code in (field.low, field.high))
        raise BinsumError(
            f"--input-range {interval[0]:g}:{interval[1]:g} exceeds the port of the input "
            f"{field.name!r}, which holds {first:g} to {last:g}. Give a wider --input-format."
        )
    return low, high
