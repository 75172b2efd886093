"""Reads delimited text, and detects its delimiter and decimal mark."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import IO

import charset_normalizer
import pandas as pd
from pandas.api.types import is_numeric_dtype

from binsum.quant.data.cells import is_number, is_value
from binsum.quant.data.header_detection import PREVIEW_ROWS, Row, detect_layout
from binsum.quant.data.samples import ColumnRequest
from binsum.quant.data.tables import DataTable, build_table
from binsum.support.errors import BinsumError

# A comma may be a decimal mark and a space may be padding, so they have the lowest priority.
DELIMITERS = "\t;|, "
THOUSANDS_GROUPS = re.compile(r"[-+\N{MINUS SIGN}]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")


def read_text_table(file: IO[bytes], origin: str, request: ColumnRequest) -> DataTable:
    with io.TextIOWrapper(file, _detect_encoding(file, origin)) as text:
        text.seek(0)
        lines = [line.lstrip("\ufeff#") for line in islice(text, PREVIEW_ROWS)]
        delimiter = detect_delimiter(lines)
        rows = list(_split_lines(lines, delimiter))
        layout = detect_layout(rows, origin, request)
        data_rows = [row for row in rows[layout.data_start :] if any(row)]
        if not data_rows:
            raise BinsumError(f"{origin} has no rows below its header. Store one sample per row.")
        decimal_mark = _detect_decimal_mark(data_rows)
        # With fewer names than the first row has fields, pandas would make an index of the rest.
        field_count = max(Counter(map(len, data_rows)).most_common(1)[0][0], len(data_rows[0]))
        text.seek(0)
        try:
            frame = pd.read_csv(
                text,
                sep=r"\s+" if delimiter == " " else delimiter,
                decimal=decimal_mark,
                header=None,
                names=range(field_count),
                skiprows=layout.data_start,
                skipinitialspace=True,
                skip_blank_lines=False,
                # A class may be called "None" or "NA".
                keep_default_na=False,
                na_values=[""],
            )
        except pd.errors.ParserError as error:
            raise BinsumError(
                f"Cannot parse {origin}: {str(error).rpartition('error: ')[2].strip()}. Every row "
                "needs the same number of fields, and every quote must be closed."
            ) from error
        if layout.header and _has_row_names(frame, layout.header, lines[layout.data_start]):
            layout = layout._replace(header=["", *layout.header])
        table = build_table(frame, layout, origin, decimal_mark)
        _check_quotes(table, delimiter)
        text.seek(0)
        _check_field_counts(table, islice(_split_lines(text, delimiter), layout.data_start, None))
    return table


def _detect_encoding(file: IO[bytes], origin: str) -> str:
    encodings = ["utf_8", "utf_16", "cp1252"]
    match = charset_normalizer.from_bytes(file.read(), cp_isolation=encodings).best()
    if match is None:
        raise BinsumError(f"{origin} is not text. Save it as CSV, Parquet, .xlsx, .npz or .npy.")
    return match.encoding


def _split_lines(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
        yield [cell.strip() for cell in row]


def detect_delimiter(lines: list[str]) -> str:
    """Return the first delimiter that splits most data rows into several cells with a number."""
    for delimiter in DELIMITERS:
        if delimiter == " " or any(delimiter in line for line in lines):
            rows = [row for row in _split_lines(lines, delimiter) if any(row)]
            # The second half is below any title.
            rows = rows[len(rows) // 2 :]
            if 2 * sum(len(row) > 1 and any(map(is_value, row)) for row in rows) > len(rows):
                return delimiter
    return ","


def _detect_decimal_mark(rows: list[Row]) -> str:
    """Return "," unless every comma may separate thousands. Such cells are rejected later."""
    cells = [cell for row in rows for cell in row if "," in cell and is_number(cell)]
    return "." if all(map(THOUSANDS_GROUPS.fullmatch, cells)) else ","


def _has_row_names(frame: pd.DataFrame, header: Row, first_line: str) -> bool:
    """Return whether the first column holds R's row names, which have no cell in the header.

    Without evidence for that, the header may as well lack the name of the last column.
    """
    if frame.shape[1] != len(header) + 1 or frame.iloc[:, -1].isna().all():
        return False
    names = frame.iloc[:, 0].dropna()
    is_counter = len(names) > 2 and names.tolist() == list(range(1, len(names) + 1))
    is_only_quoted_field = first_line.startswith('"') and first_line.count('"') < 2 * frame.shape[1]
    return names.is_unique and (is_counter or is_only_quoted_field or not is_numeric_dtype(names))


def _check_quotes(table: DataTable, delimiter: str) -> None:
    """Reject a cell that contains whole rows, because a stray quote merged them."""
    for index, dtype in enumerate(table.frame.dtypes):
        if is_numeric_dtype(dtype):
            continue
        text = table.get_column(index).astype(str).reset_index(drop=True)
        for row, cell in text[text.str.contains("\n", regex=False)].items():
            if cell.count(delimiter) >= len(table.names) - 1 and re.search(r"\d", cell):
                raise BinsumError(
                    f"In {table.origin}, a quote in data row {int(str(row)) + 1}, column "
                    f"{table.titles[index]} encloses the following row. Close or remove the quote."
                )


def _check_field_counts(table: DataTable, rows: Iterable[Row]) -> None:
    """Reject a row with too few fields, which pandas pads at the end: its values may be shifted."""
    last_filled = next(i for i in reversed(range(len(table.names))) if not table.is_empty(i))
    # Padding shows as NaN, so a complete column saves the second pass over the file.
    if not table.get_column(last_filled).hasnans:
        return
    for number, row in enumerate(filter(any, rows), 1):
        if len(row) <= last_filled:
            raise BinsumError(
                f"In {table.origin}, data row {number}, column {table.titles[len(row)]} is empty: "
                f"the row has {len(row)} of {len(table.names)} fields. Complete or remove the row."
            )
