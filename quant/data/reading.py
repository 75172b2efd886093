"""Reads samples from a file, a pipe, an array or a DataFrame, and logs what was read."""

import csv
import os
import sys
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard, assert_never

import numpy as np
from numpy.typing import NDArray

from binsum.quant.data.arrays import (
    ArrayData,
    convert_to_array,
    convert_to_samples,
    read_array_file,
)
from binsum.quant.data.samples import ColumnRequest, Samples, check_finite
from binsum.quant.data.sources import (
    FORMATS_BY_SUFFIX,
    describe_source,
    detect_format,
    is_regular_file,
    open_source,
)
from binsum.quant.data.summary import ReadSummary, format_count
from binsum.support.errors import BinsumError
from binsum.support.progress import log_info

if TYPE_CHECKING:
    import pandas as pd

    from binsum.quant.data.tables import DataTable

# What NumPy, PyArrow, pandas, csv and zipfile raise for a corrupt file.
PARSER_ERRORS = (
    ValueError,
    KeyError,
    EOFError,
    NotImplementedError,
    tokenize.TokenError,
    csv.Error,
    zipfile.BadZipFile,
    zlib.error,
)


def read_data(
    source: object,
    *,
    input_count: int | None,
    input_names: Sequence[str] | None = None,
    label: str | None = None,
    output_count: int | None = None,
    keep_labels: bool = True,
) -> Samples:
    """Read a path (``-`` is standard input), an array, a DataFrame or an ``(x, y)`` pair.

    ``input_count`` is the model's input count, if there is a model. A table that has the columns
    ``input_names`` returns them in that order. Its label is the column ``label`` (or several,
    separated by commas), or else a column with a conventional name, or else the surplus columns:
    one column, a one-hot group, or ``output_count`` columns. Without ``input_count``, it is the
    only text column or else the last. Without ``keep_labels``, the label columns are identified but
    not parsed.
    """
    samples = read_samples(
        source, ColumnRequest(input_count, output_count, input_names, label, keep_labels)
    )
    check_label_option(label, [samples])
    return samples


def check_label_option(label: str | None, datasets: Sequence[Samples]) -> None:
    """Reject a ``label`` that selected a column in none of the ``datasets``."""
    if label is not None and not any(samples.uses_label_option for samples in datasets):
        origins = " or ".join(dict.fromkeys(samples.origin for samples in datasets))
        raise BinsumError(
            f"--label {label} has no effect{f' on {origins}' if origins else ' without data'}: it "
            "selects a column of a table. Omit it; the labels of arrays are the array y."
        )


def read_samples(source: object, request: ColumnRequest) -> Samples:
    """Read ``source`` once, and log a summary. ``request.label`` applies only to a table."""
    origin = describe_source(source)
    if isinstance(source, str | os.PathLike):
        data = _read_file(source, request)
    else:
        data = _unpack_pair(source)
    if isinstance(data, ArrayData):
        samples, summary = _convert_array_data(data, origin, request)
    else:
        from binsum.quant.data.column_roles import split_table

        samples, summary = split_table(data, request, has_label_column=True)
    samples = replace(samples, labels=_validate_labels(samples) if request.keep_labels else None)
    log_info(summary.format_line(origin, len(samples.inputs)))
    return samples


def get_sample_shape(source: object) -> tuple[int, ...] | None:
    """Return the shape of one sample of an array source.

    The result is None for a table, whose input columns depend on the model, and for a pipe, which
    can be read only once.
    """
    if isinstance(source, str | os.PathLike):
        file_format = FORMATS_BY_SUFFIX.get(Path(source).suffix.lower())
        if file_format != "arrays" or (Path(source).exists() and not is_regular_file(source)):
            return None
        source = _read_file(source, ColumnRequest())
    inputs = (source if isinstance(source, ArrayData) else _unpack_pair(source)).inputs
    if inputs is None or _is_data_frame(inputs):
        return None
    return convert_to_array(inputs, "the data").shape[1:]


def _unpack_pair(source: object) -> ArrayData:
    return (
        ArrayData(*source) if isinstance(source, tuple) and len(source) == 2 else ArrayData(source)
    )


def _convert_array_data(
    data: ArrayData, origin: str, request: ColumnRequest
) -> tuple[Samples, ReadSummary]:
    if _is_data_frame(data.inputs):
        from binsum.quant.data.column_roles import split_table
        from binsum.quant.data.tables import DataTable

        table = DataTable(data.inputs, origin)
        samples, summary = split_table(table, request, has_label_column=data.labels is None)
    else:
        samples = convert_to_samples(data.inputs, origin, request.input_count)
        inputs = format_count(samples.inputs.shape[1], "input column")
        summary = ReadSummary(inputs, "no labels", data.skipped)
    if data.labels is None:
        return samples, summary
    label_names = tuple(map(str, getattr(data.labels, "columns", ()))) or None
    samples = replace(
        samples, labels=convert_to_array(data.labels, origin), label_names=label_names
    )
    return samples, replace(summary, labels="labels from y")


def _is_data_frame(source: object) -> TypeGuard[pd.DataFrame]:
    # A caller with a DataFrame has imported pandas. Others avoid the import time.
    return "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame)


def _read_file(source: str | os.PathLike[str], request: ColumnRequest) -> ArrayData | DataTable:
    origin, path = describe_source(source), Path(source)
    try:
        if path.is_dir() and FORMATS_BY_SUFFIX.get(path.suffix.lower()) == "parquet":
            from binsum.quant.data.parquet import read_parquet_table

            return read_parquet_table(path, origin)
        with open_source(source) as file:
            match file_format := detect_format(file, path.suffix):
                case "arrays":
                    return read_array_file(file, origin)
                case "parquet":
                    from binsum.quant.data.parquet import read_parquet_table

                    return read_parquet_table(file, origin)
                case "workbook":
                    from binsum.quant.data.workbooks import read_workbook_table

                    return read_workbook_table(file, origin, request)
                case "text":
                    from binsum.quant.data.text_tables import read_text_table

                    return read_text_table(file, origin, request)
                case _:
                    assert_never(file_format)
    except OSError as error:
        raise BinsumError(f"Cannot read the data {origin}: {error.strerror or error}.") from error
    except MemoryError as error:
        raise BinsumError(f"{origin} does not fit in memory. Use a subset of its rows.") from error
    except PARSER_ERRORS as error:
        raise BinsumError(f"{origin} is damaged: {str(error).strip()}. Save it again.") from error


def _validate_labels(samples: Samples) -> NDArray[Any] | None:
    """Return the labels as numbers or text, one-dimensional if there is one per row."""
    labels, row_count = samples.labels, len(samples.inputs)
    if labels is None:
        return None
    if labels.shape[:1] != (row_count,) or not labels.size:
        raise BinsumError(
            f"There are {row_count} rows in {samples.origin}, but the labels have shape "
            f"{labels.shape}. Provide one label per row."
        )
    labels = labels.reshape(row_count, -1)
    if labels.dtype.kind not in "biuf":
        labels = np.char.decode(labels, errors="replace") if labels.dtype.kind == "S" else labels
        labels = labels.astype(str, copy=False)
        values = np.where(labels == "", np.nan, 0)
    else:
        values = labels.astype(np.float32) if labels.dtype == np.float16 else labels
    titles = list(map(repr, samples.label_names or ["label"] * labels.shape[1]))
    check_finite(values, samples.origin, titles)
    return labels[:, 0] if labels.shape[1] == 1 else labels
