"""Reads the one data sheet of an .xlsx workbook."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import IO, Any

import openpyxl
import pandas as pd

from binsum.quant.data import limits
from binsum.quant.data.cells import is_number
from binsum.quant.data.header_detection import PREVIEW_ROWS, Row, detect_layout
from binsum.quant.data.samples import ColumnRequest
from binsum.quant.data.summary import format_items
from binsum.quant.data.tables import DataTable, build_table
from binsum.support.errors import BinsumError

# openpyxl's read-only worksheet, whose class is private.
type Sheet = Any
type Cells = list[object]

SIZE_HINT = "Save the data sheet as CSV or Parquet."


def read_workbook_table(file: IO[bytes], origin: str, request: ColumnRequest) -> DataTable:
    """Read cell values: a formula gives its cached result, and a date gives ISO 8601 text."""
    with zipfile.ZipFile(file) as archive:
        size = sum(member.file_size for member in archive.infolist())
    limits.check_limit(origin, size, limits.MAX_WORKBOOK_BYTES, "bytes when unpacked", SIZE_HINT)
    # openpyxl warns about styles and extensions that it would lose when saving.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        try:
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook:
                sheet = _select_sheet(workbook.worksheets, origin)
                other_sheets = [repr(x.title) for x in workbook.worksheets if x is not sheet]
                rows = list(_iterate_rows(sheet, origin))
                if any(None in row for row in rows):
                    _check_formula_results(file, sheet, origin)
        except (KeyError, TypeError, IndexError, SyntaxError) as error:
            raise ValueError(f"not a valid workbook ({error})") from error
    width = max(map(len, rows), default=0)
    for row in rows:
        row.extend([None] * (width - len(row)))
    layout = detect_layout(list(map(_format_cells, rows[:PREVIEW_ROWS])), origin, request)
    frame = pd.DataFrame(rows[layout.data_start :])
    skipped = [format_items("other sheet", other_sheets)] if other_sheets else []
    return build_table(frame, layout, origin, skipped=skipped)


def _iterate_rows(sheet: Sheet, origin: str) -> Iterator[Cells]:
    declared_count = (sheet.max_row or 0) * (sheet.max_column or 0)
    limits.check_limit(origin, declared_count, limits.MAX_WORKBOOK_CELLS, "cells", SIZE_HINT)
    # Some writers declare too small a range, at which openpyxl would stop reading.
    sheet.reset_dimensions()
    width = 1
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        width = max(width, len(row))
        limits.check_limit(origin, number * width, limits.MAX_WORKBOOK_CELLS, "cells", SIZE_HINT)
        yield [_convert_cell(value) for value in row]


def _convert_cell(value: object) -> object:
    if value is None or isinstance(value, int | float):
        return value
    return str(value).strip() or None


def _format_cells(cells: Cells) -> Row:
    return ["" if value is None else str(value) for value in cells]


def _select_sheet(sheets: list[Sheet], origin: str) -> Sheet:
    """Return the only visible sheet, or else the only one in which most rows contain a number."""
    visible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    candidates = visible if len(visible) == 1 else [x for x in visible if _has_data(x, origin)]
    if len(candidates) != 1:
        titles = ", ".join(repr(sheet.title) for sheet in candidates or sheets)
        raise BinsumError(
            f"{origin} has {len(candidates)} visible sheets with rows of numbers, among {titles}. "
            "Hide all but the data sheet, or save that sheet as its own file."
        )
    return candidates[0]


def _has_data(sheet: Sheet, origin: str) -> bool:
    preview = map(_format_cells, islice(_iterate_rows(sheet, origin), PREVIEW_ROWS))
    has_number = [any(map(is_number, row)) for row in preview if any(row)]
    return sum(has_number) > 2 or 2 * sum(has_number) >= len(has_number) > 0


def _check_formula_results(file: IO[bytes], sheet: Sheet, origin: str) -> None:
    """Reject a formula that was never calculated, which would be read as an empty cell."""
    with closing(openpyxl.load_workbook(file, read_only=True)) as workbook:
        formula_sheet: Sheet = workbook[sheet.title]
        formula_sheet.reset_dimensions()
        for formulas, results in zip(formula_sheet.iter_rows(), sheet.iter_rows(), strict=True):
            for formula, result in zip(formulas, results, strict=True):
                # The type "str" marks a calculated result that is the empty string.
                if formula.data_type == "f" and result.value is None and result.data_type != "str":
                    raise BinsumError(
                        f"In {origin}, the formula in cell {formula.coordinate} has no cached "
                        "result. Open and save the workbook in a spreadsheet program."
                    )
