"""Reads .npy and .npz files, and converts array-like objects to samples."""

import math
import zipfile
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binsum.quant.data import limits
from binsum.quant.data.samples import Samples, check_finite
from binsum.quant.data.summary import format_items
from binsum.support.errors import BinsumError


class ArrayData(NamedTuple):
    """Array-like inputs and labels, and a description of each skipped part of their file."""

    inputs: object
    labels: object = None
    skipped: tuple[str, ...] = ()


def read_array_file(file: IO[bytes], origin: str) -> ArrayData:
    is_archive = file.read(2) == b"PK"
    file.seek(0)
    if not is_archive:
        _check_array_header(file, origin)
        file.seek(0)
        return ArrayData(np.load(file, allow_pickle=False))
    with zipfile.ZipFile(file) as archive:
        members = {name.removesuffix(".npy"): name for name in archive.namelist()}
        input_key, label_key = (
            key if key in members else key.upper() if key.upper() in members else None
            for key in ("x", "y")
        )
        if input_key is None and len(members) == 1:
            (input_key,), label_key = members, None
        if input_key is None:
            raise BinsumError(
                f"{origin} has the arrays {list(members)}, but none called 'x'. Save it with "
                "numpy.savez(file, x=rows, y=labels)."
            )
        keys = [input_key] if label_key is None else [input_key, label_key]
        byte_count = 0
        for key in keys:
            with archive.open(members[key]) as member:
                byte_count += _check_array_header(member, origin)
        limits.check_limit(origin, byte_count, limits.MAX_BYTES, "bytes")
        arrays = []
        for key in keys:
            with archive.open(members[key]) as member:
                arrays.append(np.lib.format.read_array(member, allow_pickle=False))
    unused = [repr(key) for key in members if key not in keys]
    skipped = (format_items("unused array", unused),) if unused else ()
    return ArrayData(arrays[0], None if label_key is None else arrays[1], skipped)


def _check_array_header(file: IO[bytes], origin: str) -> int:
    """Check the shape and dtype that a .npy header declares, and return the array's byte count."""
    if np.lib.format.read_magic(file) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise BinsumError(
            f"{origin} contains Python objects, which are not safe to load. Save plain arrays: "
            "x.astype(float), and y.astype(str) for text labels."
        )
    byte_count = math.prod(shape) * dtype.itemsize
    limits.check_limit(origin, math.prod(shape[:1]), limits.MAX_ROWS, "rows")
    limits.check_limit(origin, byte_count, limits.MAX_BYTES, "bytes")
    return byte_count


def convert_to_array(source: object, origin: str) -> NDArray[Any]:
    """Return ``source`` as a dense array in native byte order, without a copy if possible."""
    try:
        array = np.asarray(source.toarray() if hasattr(source, "toarray") else source)
    except (ValueError, TypeError, RuntimeError) as error:
        raise BinsumError(f"Cannot read {origin} as an array: {error}") from error
    if array.dtype == object:
        array = np.array(array.tolist())
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def convert_to_samples(source: object, origin: str, input_count: int | None) -> Samples:
    """Flatten an array-like object to one unlabelled row per sample."""
    array = convert_to_array(source, origin)
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise BinsumError(
            f"Found no rows of numbers in {origin}, which has shape {array.shape} and dtype "
            f"{array.dtype}. Pass a file, an array, a DataFrame or an (x, y) pair."
        )
    if array.ndim == 1:
        array = array[None] if len(array) == input_count else array[:, None]
    value_count = math.prod(array.shape[1:])
    if input_count not in (None, value_count):
        raise BinsumError(
            f"Each row of {origin} has {value_count} values (its shape is {array.shape}), but the "
            f"model takes {input_count} inputs. Store one sample per row, and the labels as y."
        )
    limits.check_limit(origin, len(array), limits.MAX_ROWS, "rows")
    rows = array.reshape(len(array), value_count)
    if rows.dtype in (bool, np.float16):
        rows = rows.astype(np.uint8 if rows.dtype == bool else np.float32)
    check_finite(rows, origin, None)
    return Samples(rows, None, origin, array.shape[1:])
