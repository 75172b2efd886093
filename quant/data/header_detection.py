"""Separates the title lines, the header and the data in the first rows of a file.

A row that may be data is never classified as a title or a header. It stays in the data, where a
missing or malformed value is rejected with its row number.
"""

from collections import Counter
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from binsum.quant.data.cells import LABEL_NAMES, is_number, is_value, normalize_name
from binsum.quant.data.samples import ColumnRequest
from binsum.support.errors import BinsumError

type Row = list[str]

PREVIEW_ROWS = 200
# Fewer rows do not characterize the distribution of a column.
MIN_DISTRIBUTION_ROWS = 8
# A shorter arithmetic progression occurs by chance in data with small integers.
MIN_CONCLUSIVE_PROGRESSION = 6


class TableLayout(NamedTuple):
    """``data_start`` is the index of the first data row. The counts cover the rows above it."""

    header: Row | None
    data_start: int
    title_count: int
    empty_row_count: int


def count_filled_cells(row: Row) -> int:
    return sum(map(bool, row))


def detect_layout(rows: list[Row], origin: str, request: ColumnRequest) -> TableLayout:
    """Return the layout of a file whose first rows, as stripped text, are ``rows``."""
    body = [row for row in rows if any(map(is_number, row))]
    if not body:
        raise BinsumError(f"{origin} has no rows of numbers. Store one sample per row.")
    # A tie goes to the later rows, which are below any title.
    width = Counter(map(count_filled_cells, reversed(body))).most_common(1)[0][0]
    min_width = max(width - 1, min(width, 2))
    start = next(index for index, row in enumerate(rows) if count_filled_cells(row) >= min_width)
    below = [row for row in rows[start + 1 :] if any(map(is_number, row))]
    profile = ColumnProfile(below or body)
    has_header = _matches_request(rows[start], request) or profile.is_header(rows[start])
    if has_header is None:
        raise BinsumError(
            f"In {origin}, line {start + 1} may be a header of numeric names or data row 1. Start "
            "the table with a header whose names contain letters, such as x400."
        )
    if not has_header:
        first_data = next((i for i in range(start) if profile.is_partial_row(rows[i])), start)
        above = rows[start - 1] if start else []
        if first_data == start and count_filled_cells(above) > 2 and not any(map(is_number, above)):
            # This row has too few cells for the data, but too many for a title.
            first_data, has_header = start - 1, True
        start = first_data
    data_start = next((i for i in range(start + has_header, len(rows)) if any(rows[i])), len(rows))
    title_count = sum(map(any, rows[:start]))
    empty_row_count = data_start - has_header - title_count
    header = rows[start] if has_header else None
    return TableLayout(header, data_start, title_count, empty_row_count)


def _matches_request(row: Row, request: ColumnRequest) -> bool:
    """Return whether ``row`` lists all the model's input names, which may be numbers."""
    names = set(map(normalize_name, request.input_names or ()))
    return len(names) > 1 and names <= set(map(normalize_name, row))


class ColumnProfile:
    """The types and values of the columns of some data rows, to compare another row with."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
        self.numeric_columns: set[int] = set()
        self.text_counts: dict[int, Counter[str]] = {}
        for index, column in enumerate(zip_longest(*rows, fillvalue="")):
            counts = Counter(filter(None, column))
            if 2 * sum(count for cell, count in counts.items() if is_value(cell)) >= counts.total():
                self.numeric_columns.add(index)
            else:
                self.text_counts[index] = counts

    def is_partial_row(self, row: Row) -> bool:
        """Return whether ``row``, which has too few cells, is data and not a title."""
        filled = {index: cell for index, cell in enumerate(row) if cell}
        number_count = sum(map(is_number, row))
        matches_types = all(is_value(x) or i in self.text_counts for i, x in filled.items())
        return bool(filled) and (
            all(map(is_value, filled.values()))
            or self._has_known_text(row)
            or (matches_types and number_count > 0 and len(row) >= len(self.rows[-1]))
            or 2 * number_count > len(self.numeric_columns) > 1
        )

    def is_header(self, row: Row) -> bool | None:
        """Return whether ``row`` is a header, or None if it is ambiguous."""
        cells = {i: cell for i, cell in enumerate(row) if cell and i not in self.text_counts}
        numbers = {index: cell for index, cell in cells.items() if is_number(cell)}
        words = [cell for cell in cells.values() if not is_value(cell)]
        if len(words) < 2 and self._has_known_text(row):
            return False
        if len(words if not numbers else [x for x in words if x[0].isalpha()]) > len(numbers):
            return True
        if not numbers or len(set(numbers.values())) < len(numbers):
            return False
        if any(normalize_name(cell) in LABEL_NAMES for cell in row):
            return True
        # A text column of repeated values is categorical, so a new value suggests a name.
        has_name = bool(words) or any(
            cell
            and index in self.text_counts
            and 2 * len(self.text_counts[index]) <= len(self.rows)
            for index, cell in enumerate(row)
        )
        return self._is_numeric_header(numbers, has_name=has_name)

    def _has_known_text(self, row: Row) -> bool:
        return any(cell in self.text_counts.get(index, ()) for index, cell in enumerate(row))

    def _is_numeric_header(self, numbers: dict[int, str], *, has_name: bool) -> bool | None:
        """Decide whether ``numbers``, by column index, are names such as wavelengths or years."""
        values = _parse_numbers(list(numbers.values()))
        steps = np.diff(values)
        if len(values) < 2 or not (has_name or (steps > 0).all() or (steps < 0).all()):
            return False
        body = np.array(
            [_parse_numbers([row[i] if i < len(row) else "" for i in numbers]) for row in self.rows]
        )
        low, high = np.fmin.reduce(body), np.fmax.reduce(body)
        is_lone_integer = (values % 1 == 0) & ((body % 1 > 0).mean(axis=0) > 0.9)
        is_outlier = np.maximum(low - values, values - high) > 2 * (high - low)
        has_distribution = len(body) >= MIN_DISTRIBUTION_ROWS
        is_atypical = has_distribution and bool((is_lone_integer | is_outlier).all())
        is_progression = _is_progression(values) and 2 * sum(map(_is_progression, body)) <= len(
            body
        )
        is_conclusive = is_progression and len(values) >= MIN_CONCLUSIVE_PROGRESSION
        # pandas writes 0, 1, 2, ... above columns that have no names.
        if list(numbers.values()) == [str(index) for index in range(len(numbers))]:
            if is_progression:
                is_plausible = ((low <= values) & (values <= high) & ~is_lone_integer).all()
                return True if has_name or is_conclusive or not is_plausible else None
            if is_atypical:
                return has_name or None
        if has_name:
            return True if is_atypical or is_conclusive else None if is_progression else False
        is_far_off = has_distribution and len(values) > 2 and is_outlier.all()
        return None if is_conclusive or is_far_off or (is_progression and is_atypical) else False


def _parse_numbers(cells: Row) -> NDArray[np.float64]:
    """Return the values of ``cells``, with NaN for each one that is not a finite number."""
    values = np.full(len(cells), np.nan)
    for index, cell in enumerate(cells):
        try:
            values[index] = float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            continue
    return np.where(np.abs(values) <= np.finfo(np.float32).max, values, np.nan)


def _is_progression(values: NDArray[np.float64]) -> bool:
    steps = np.diff(values)
    return bool(len(steps) > 1 and steps[0] != 0 and np.allclose(steps, steps[0], atol=0))
