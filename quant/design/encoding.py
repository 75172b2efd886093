"""Input quantization, as the host performs it: real values to port integers (codes) and back."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binsum.quant.design.ports import Field
from binsum.support.errors import BinsumError

BLOCK_VALUES = 1 << 17


def get_code_dtype(fields: Sequence[Field]) -> np.dtype[Any]:
    """Return the narrowest dtype that holds the integers of every field."""
    low, high = min(field.low for field in fields), max(field.high for field in fields)
    return np.min_scalar_type(min(low, ~high) if low < 0 else high)


def encode_rows(
    fields: Sequence[Field], rows: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Round rows to the nearest port integers and saturate them.

    Returns the integers, in the narrowest type that holds every field, and the number of values
    that were clipped in each column.
    """
    if rows.ndim != 2 or rows.shape[1] != len(fields):
        raise BinsumError(f"The design takes rows of {len(fields)} values, not shape {rows.shape}.")
    lows, highs, scales, offsets = np.array(
        [(field.low, field.high, field.scale, field.offset) for field in fields], float
    ).T
    codes = np.empty(rows.shape, get_code_dtype(fields))
    clipped_counts = np.zeros(len(fields), np.int64)
    if rows.dtype.kind in "iu" and (scales == 1).all() and not offsets.any():
        min_value, max_value = int(rows.min(initial=0)), int(rows.max(initial=0))
        if lows.max() <= min_value and max_value <= highs.min():  # Nothing to round or saturate.
            codes[:] = rows
            return codes, clipped_counts
    for block, rounded in _round_blocks(fields, rows):
        if np.isnan(rounded).any():
            row, column = np.argwhere(np.isnan(rounded))[0]
            raise BinsumError(f"Row {block.start + row + 1}, input {fields[column].name!r} is NaN.")
        saturated = np.clip(rounded, lows, highs)
        clipped_counts += (saturated != rounded).sum(axis=0)
        codes[block] = saturated
    return codes, clipped_counts


def find_clipped_rows(
    fields: Sequence[Field], rows: NDArray[Any], codes: NDArray[Any]
) -> NDArray[np.bool_]:
    """Return, for each of ``rows``, whether ``encode_rows`` saturated one of its ``codes``."""
    is_clipped = np.empty(len(rows), bool)
    for block, rounded in _round_blocks(fields, rows):
        is_clipped[block] = (rounded != codes[block]).any(axis=1)
    return is_clipped


def _round_blocks(
    fields: Sequence[Field], rows: NDArray[Any]
) -> Iterator[tuple[slice, NDArray[np.float64]]]:
    """Yield the indices of each block of ``rows``, and its nearest integers without saturation."""
    scales, offsets = np.array([(field.scale, field.offset) for field in fields], float).T
    block_rows = max(BLOCK_VALUES // len(fields), 1)
    for start in range(0, len(rows), block_rows):
        block = slice(start, start + block_rows)
        yield block, np.rint((rows[block] - offsets) / scales)


def decode_codes(fields: Sequence[Field], codes: NDArray[Any]) -> NDArray[np.float64]:
    """Dequantize port integers to real values."""
    scales, offsets = np.array([(field.scale, field.offset) for field in fields], float).T
    return np.asarray(scales * codes + offsets)
