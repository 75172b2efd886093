"""Chooses the fixed-point format of each input field."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binsum.quant.data.samples import create_default_names, iterate_blocks
from binsum.quant.design.encoding import encode_rows
from binsum.quant.design.ports import MAX_FIELD_BITS, Field, get_bit_width
from binsum.quant.graph.spatial import get_input_layout
from binsum.quant.problem import Problem
from binsum.support.errors import BinsumError

FORMAT = re.compile(r"([us])([0-9]{1,2})(?:\.([0-9]{1,2}))?")
REAL_WIDTHS = (16, 24, 32)
HEADROOM = 2
STEPS_PER_SPREAD = 64
SAMPLED_ROWS = 4096
# Wider integer types are usually an exporter's default, so the data give a better format.
MAX_NARROW_TYPE_BITS = 16
MAX_CLIPPED, MAX_CLIPPED_IN_COLUMN = 0.01, 0.05


type Interval = tuple[float, float]


def choose_input_fields(
    problem: Problem, input_format: str | Path | None, ranges: Mapping[int, Interval] | None = None
) -> tuple[Field, ...]:
    """Return a field per input.

    ``input_format`` is a format such as ``s16.10`` or the path of an ``interface.json``. Without
    it, an input has the format of its integer type, or else one that is fitted to the rows and
    holds its interval in ``ranges``.
    """
    rows, names = problem.rows.inputs, problem.input_names
    pixels = get_input_layout(problem.network)
    # All positions of a channel pass through the same wires.
    channels = pixels.table.T if pixels else np.arange(len(names))[:, None]
    if input_format is None:
        typed = _get_integer_fields(problem)
        if typed and len(rows):
            fields, typed_rows = tuple(typed.values()), _sample_rows(rows)[:, list(typed)]
            _reject_normalized_rows(fields, typed_rows, "of the model's integer input")
            _reject_clipping(fields, typed_rows, "of the model's integer input")
        if len(typed) == len(names):
            return tuple(typed.values())
        sample, is_integer = _sample_rows(rows), _find_integer_columns(rows)
        lows, highs = rows.min(axis=0).astype(float), rows.max(axis=0).astype(float)
        for index, (low, high) in (ranges or {}).items():
            lows[index], highs[index] = min(lows[index], low), max(highs[index], high)
        fitted: dict[int, Field] = {}
        for inputs in channels:
            ends = lows[inputs].min().item(), highs[inputs].max().item()
            field = _fit_field(
                names[inputs[0]], sample[:, inputs].ravel(), *ends, bool(is_integer[inputs].all())
            )
            fitted |= {index: field.model_copy(update={"name": names[index]}) for index in inputs}
        return tuple(typed.get(index, fitted[index]) for index in range(len(names)))
    if isinstance(input_format, Path) or input_format.lower().endswith(".json"):
        fields = _read_pinned_fields(Path(input_format), names)
    else:
        fields = _parse_format(input_format, names)
    formats = [(field.bits, field.signed, field.scale, field.offset) for field in fields]
    if any(formats[index] != formats[inputs[0]] for inputs in channels for index in inputs):
        raise BinsumError(
            f"{input_format} has several formats within one channel of the image. Give all its "
            "positions the same."
        )
    if len(rows):
        _reject_normalized_rows(fields, rows, str(input_format))
        _reject_clipping(fields, rows, str(input_format))
    return fields


def has_integer_inputs(problem: Problem) -> bool:
    """Return whether the model's integer types determine the format of every input."""
    return len(_get_integer_fields(problem)) == len(problem.input_names)


def _get_integer_fields(problem: Problem) -> dict[int, Field]:
    """Return, by input index, the fields that the model's integer types determine."""
    max_bits = MAX_NARROW_TYPE_BITS if len(problem.rows) else MAX_FIELD_BITS
    return {
        index: Field(name=problem.input_names[index], bits=bits, signed=bounds[0] < 0)
        for index, bounds in enumerate(problem.input_ranges)
        if bounds and (bits := get_bit_width(*bounds)) <= max_bits
    }


def _sample_rows(rows: NDArray[Any]) -> NDArray[Any]:
    if len(rows) <= SAMPLED_ROWS:
        return rows
    return rows[np.random.default_rng(0).choice(len(rows), SAMPLED_ROWS, replace=False)]


def _find_integer_columns(rows: NDArray[Any]) -> NDArray[np.bool_]:
    is_integer = np.ones(rows.shape[1], bool)
    for _, block in iterate_blocks(rows) if rows.dtype.kind == "f" else ():
        is_integer &= (np.rint(block) == block).all(axis=0)
    return is_integer


def _fit_field(name: str, sample: NDArray[Any], low: float, high: float, is_integer: bool) -> Field:
    signed = low < 0
    if (
        is_integer
        and (bits := get_bit_width(math.floor(low), max(math.ceil(high), 0))) <= MAX_FIELD_BITS
    ):
        return Field(name=name, bits=max(-(-bits // 8) * 8, 8), signed=signed)
    largest = max(-low, high)
    values = sample.astype(float)
    # Quartiles ignore a heavy tail. Those of the distinct values also see past a mass of zeros.
    spreads = [float(np.ptp(np.quantile(x, [0.25, 0.75]))) for x in (values, np.unique(values))]
    spread = min(filter(None, spreads), default=high - low or largest)
    for bits in REAL_WIDTHS:
        integer_bits = math.ceil(math.log2(HEADROOM * largest))
        field = Field(
            name=name,
            bits=bits,
            signed=signed,
            scale=2.0 ** max(integer_bits - bits + signed, -149),
        )
        if field.scale <= spread / STEPS_PER_SPREAD:
            return field
    # No width holds both the bulk and the extremes. A few outliers are better saturated.
    fine = field.model_copy(
        update={"scale": 2.0 ** math.floor(math.log2(spread / STEPS_PER_SPREAD))}
    )
    if encode_rows([fine], values[:, None])[1][0] <= MAX_CLIPPED * len(values):
        return fine
    if field.scale > spread:
        raise BinsumError(
            f"The input {name!r} reaches {largest:.6g} but mostly varies by only {spread:.3g}, "
            f"which {MAX_FIELD_BITS} bits cannot resolve. Subtract its mean or take its logarithm "
            "before the model, or give --input-format."
        )
    return field


def _parse_format(text: str, names: tuple[str, ...]) -> tuple[Field, ...]:
    match = FORMAT.fullmatch(text.strip().lower())
    if not match or not 1 <= int(match[2]) <= MAX_FIELD_BITS:
        raise BinsumError(
            f"{text!r} is not an input format. Write u (unsigned) or s (signed), then 1 to "
            f"{MAX_FIELD_BITS} bits, then any fraction bits after a point, as in u8 or s16.10. "
            "Or give the path of an interface.json."
        )
    signed, bits, scale = match[1] == "s", int(match[2]), 2.0 ** -int(match[3] or 0)
    return tuple(Field(name=name, bits=bits, signed=signed, scale=scale) for name in names)


def _read_pinned_fields(path: Path, names: tuple[str, ...]) -> tuple[Field, ...]:
    try:
        entries = json.loads(path.read_bytes())["input"]["fields"]
        fields = [
            Field(
                **{
                    key: value
                    for key, value in entry.items()
                    if key not in ("beat", "lsb", "range")
                }
            )
            for entry in entries
        ]
    except OSError as error:
        raise BinsumError(f"Cannot read the input format {path}: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BinsumError(
            f"{path} is not an interface.json. It needs input.fields: a list in which each entry "
            f"has a name, 1 to {MAX_FIELD_BITS} bits, signed, a scale above 0 and an offset."
        ) from error
    if len(fields) != len(names):
        raise BinsumError(
            f"{path} has {len(fields)} input fields, but the model takes {len(names)} inputs. "
            "Give the interface of a design with the same inputs."
        )
    _check_pinned_names(path, tuple(field.name for field in fields), names)
    return tuple(
        field.model_copy(update={"name": name}) for field, name in zip(fields, names, strict=True)
    )


def _check_pinned_names(path: Path, pinned: tuple[str, ...], names: tuple[str, ...]) -> None:
    """Reject an interface unless each of its fields can only be the input at the same index."""
    changed = [index for index, name in enumerate(names) if name != pinned[index]]
    pinned_indices = {pinned[index]: index for index in changed}
    for index in changed:
        if names[index] in pinned_indices:
            raise BinsumError(
                f"{path} lists the inputs in another order: {names[index]!r} is its field "
                f"{pinned_indices[names[index]] + 1}, but input {index + 1} of the model. Use one "
                "order in both."
            )
    if len(changed) > 1 and create_default_names(len(names)) not in (pinned, names):
        first, second = changed[:2]
        raise BinsumError(
            f"{path} has the fields {pinned[first]!r} and {pinned[second]!r} where the model has "
            f"the inputs {names[first]!r} and {names[second]!r}, so their order cannot be checked. "
            "Use the same names in both."
        )


def _reject_normalized_rows(
    fields: tuple[Field, ...], rows: NDArray[Any], format_name: str
) -> None:
    sample = _sample_rows(rows)
    spreads = sample.std(axis=0, dtype=float)
    is_declared_integer = np.array([field.scale == 1 for field in fields])
    flattened = is_declared_integer & ~_find_integer_columns(sample) & (spreads > 0) & (spreads < 2)
    if 2 * flattened.sum() > (is_declared_integer & (spreads > 0)).sum():
        raise BinsumError(
            f"The input format {format_name} takes integers, but the data look normalized: "
            f"they are fractions from {sample.min():.3g} to {sample.max():.3g}. Give the raw rows "
            "with --input-mean and --input-std, or a format with fraction bits, such as s16.10."
        )


def _reject_clipping(fields: tuple[Field, ...], rows: NDArray[Any], format_name: str) -> None:
    sample = _sample_rows(rows)
    clipped_fractions = encode_rows(fields, sample)[1] / len(sample)
    if clipped_fractions.mean() > MAX_CLIPPED or clipped_fractions.max() > MAX_CLIPPED_IN_COLUMN:
        worst = int(clipped_fractions.argmax())
        field, column = fields[worst], rows[:, worst]
        low, high = (field.scale * end + field.offset for end in (field.low, field.high))
        raise BinsumError(
            f"The input format {format_name} would clip {clipped_fractions[worst]:.0%} of the "
            f"input {field.name!r}: it holds {low:g} to {high:g}, and the data run from "
            f"{column.min():g} to {column.max():g}. Give a wider format, or leave it out."
        )
