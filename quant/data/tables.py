"""A table with named or numbered columns, and the conversion of its columns to arrays."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_bool_dtype, is_numeric_dtype

from binsum.quant.data import limits
from binsum.quant.data.cells import MISSING_VALUE, normalize_name
from binsum.quant.data.header_detection import TableLayout
from binsum.quant.data.samples import check_finite
from binsum.quant.data.summary import format_count
from binsum.support.errors import BinsumError

TYPE_DETECTION_ROWS = 100
# A mostly numeric label column with more distinct values is a regression target.
MAX_MIXED_CLASSES = 100


class DataTable:
    """A DataFrame whose columns are addressed by index.

    ``titles`` identify the columns in messages: a quoted name, or else the 1-based number.
    ``skipped`` describes the parts of the source that are not in ``frame``.
    """

    def __init__(
        self, frame: pd.DataFrame, origin: str, decimal_mark: str = ".", skipped: Sequence[str] = ()
    ) -> None:
        if frame.empty:
            raise BinsumError(f"{origin} has no rows. Store one sample per row.")
        limits.check_limit(origin, len(frame), limits.MAX_ROWS, "rows")
        self.frame, self.origin, self.decimal_mark = frame, origin, decimal_mark
        self.skipped = [*skipped, *(f"index {x!r}" for x in frame.index.names if x is not None)]
        self.has_header = any(isinstance(name, str) for name in frame.columns)
        self.names = [
            str(name).strip() if self.has_header else str(number)
            for number, name in enumerate(frame.columns, 1)
        ]
        self.titles = [
            repr(name) if name and self.has_header else str(number)
            for number, name in enumerate(self.names, 1)
        ]
        counts = Counter(filter(None, self.names))
        if duplicates := [name for name, count in counts.items() if count > 1]:
            raise BinsumError(f"{origin} has two columns called {duplicates[0]!r}. Rename one.")
        self.normalized_names = [normalize_name(name) for name in self.names]
        self._indices = {name: index for index, name in enumerate(self.names)}
        self._normalized_indices = {name: i for i, name in enumerate(self.normalized_names)}

    def find_column(self, name: str) -> int | None:
        return self._indices.get(name, self._normalized_indices.get(normalize_name(name)))

    def get_column(self, index: int) -> pd.Series[Any]:
        return self.frame.iloc[:, index]

    def is_empty(self, index: int) -> bool:
        return bool(self.get_column(index).isna().all())

    def is_text(self, index: int) -> bool:
        column = self.get_column(index)
        if is_numeric_dtype(column):
            return False
        return bool(self._parse_text(column.head(TYPE_DETECTION_ROWS)).isna().mean() > 0.5)

    def is_row_counter(self, index: int) -> bool:
        """Return whether the column counts up from 0 or 1, over at least three rows."""
        column = self.get_column(index)
        if not is_numeric_dtype(column) or is_bool_dtype(column) or column.hasnans:
            return False
        return bool(len(column) > 2 and column.iloc[0] in (0, 1) and (np.diff(column) == 1).all())

    def has_fractions(self, index: int) -> bool:
        column = self.get_column(index)
        return column.dtype.kind == "f" and bool((column.dropna() % 1 != 0).any())

    def _parse_text(self, column: pd.Series[Any]) -> pd.Series[Any]:
        text = column.astype(str).str.strip().str.replace("\N{MINUS SIGN}", "-")
        if self.decimal_mark == ",":
            text = text.str.translate(str.maketrans(",.", ".,"))
        text = text.str.lower().replace({"true": "1", "false": "0"})
        return pd.to_numeric(text, errors="coerce").astype(float)

    def read_numbers(self, index: int) -> NDArray[Any]:
        """Return a column's values, with NaN for an empty cell. Reject any other non-number."""
        column = self.get_column(index)
        if is_numeric_dtype(column):
            return column.to_numpy(float, na_value=np.nan) if column.hasnans else column.to_numpy()
        values, text = self._parse_text(column), column.dropna().astype(str)
        is_word_or_date = text.str.contains(r"[^\W\d]|:|\d-\d+-\d")
        if values.isna().all() and len(text) and is_word_or_date.all():
            raise BinsumError(
                f"{self.origin}: column {self.titles[index]} would be an input, but contains text "
                f"such as {text.iloc[0]!r} in data row {column.notna().argmax() + 1}, which is "
                "not a number. If it is the label, name it with --label and check that no input "
                "column is missing. Otherwise encode it as numbers or remove it."
            )
        for row in np.flatnonzero(values.isna() & column.notna())[:1]:
            raise BinsumError(
                f"{self.origin}, data row {row + 1}, column {self.titles[index]}: "
                f"{str(column.iloc[row])!r} is not a number. Write plain numbers, with one kind of "
                "decimal mark and no units or thousands separators."
            )
        return values.to_numpy()

    def read_matrix(self, indices: Sequence[int]) -> NDArray[Any]:
        """Return finite columns, in the narrowest integer dtype if all values are integers."""
        columns = [self.read_numbers(index) for index in indices]
        dtype = np.result_type(*{column.dtype for column in columns})
        if all(x.dtype.kind in "biu" or (np.rint(x) == x).all() for x in columns):
            low, high = min(float(x.min()) for x in columns), max(float(x.max()) for x in columns)
            if max(-low, high) < 2**53:
                dtype = np.min_scalar_type(int(min(low, -high - 1) if low < 0 else high))
        if dtype == np.float16:
            dtype = np.dtype(np.float32)
        matrix = np.stack(columns, axis=1, dtype=dtype, casting="unsafe")
        check_finite(matrix, self.origin, [self.titles[index] for index in indices])
        return matrix

    def read_labels(self, indices: Sequence[int]) -> NDArray[Any]:
        if len(indices) > 1:
            return self.read_matrix(indices)
        column = self.get_column(indices[0])
        if is_numeric_dtype(column):
            return self.read_numbers(indices[0])
        text = column.astype(str).str.strip().fillna("")
        # Among numbers, "NA" is a missing value. Among words, it may be a class.
        if not self.is_text(indices[0]):
            distinct = text.unique()
            if len(distinct) > MAX_MIXED_CLASSES or any(map(MISSING_VALUE.fullmatch, distinct)):
                return self.read_numbers(indices[0])
        return text.to_numpy(str)


def build_table(
    frame: pd.DataFrame,
    layout: TableLayout,
    origin: str,
    decimal_mark: str = ".",
    skipped: Sequence[str] = (),
) -> DataTable:
    """Name the cells below a file's header, and remove empty rows and trailing empty columns.

    Any other empty column stays, since removing it would shift the columns to its right.
    """
    is_filled = frame.notna().to_numpy()
    header = layout.header or []
    value_count = int(np.flatnonzero(is_filled.any(axis=0)).max(initial=-1)) + 1
    name_count = max((number for number, name in enumerate(header, 1) if name), default=0)
    if header and frame.size and (value_count > len(header) or name_count > frame.shape[1]):
        raise BinsumError(
            f"{origin} has {name_count} names in its header, but "
            f"{value_count if value_count > len(header) else frame.shape[1]} values per row. Name "
            "every column. If commas are both delimiter and decimal mark, save it with semicolons."
        )
    column_count = max(value_count, name_count)
    is_kept = is_filled.any(axis=1)
    if column_count == 1:
        # In a single column, an empty row above a value is a missing value.
        is_kept = np.logical_or.accumulate(is_kept[::-1])[::-1]
    counts = {
        "title line": layout.title_count,
        "empty row": layout.empty_row_count + int((~is_kept).sum()),
        "trailing empty column": max(frame.shape[1] - column_count, 0),
    }
    frame = frame.iloc[:, :column_count]
    if not is_kept.all():
        frame = frame[is_kept]
    if header:
        frame.columns = pd.Index(header[: frame.shape[1]], dtype=object)
    removed = [format_count(count, noun) for noun, count in counts.items() if count]
    return DataTable(frame, origin, decimal_mark, [*skipped, *removed])
