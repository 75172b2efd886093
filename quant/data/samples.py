"""Input rows and raw labels, independent of any model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binsum.support.errors import BinsumError

MIN_ROWS = 20
BLOCK_VALUES = 1 << 18
# Integer labels with up to this many distinct values are classes, if the values repeat.
MAX_INFERRED_CLASSES = 32


@dataclass(frozen=True)
class ColumnRequest:
    """The columns that a caller expects in a data source. ``read_data`` describes the fields."""

    input_count: int | None = None
    output_count: int | None = None
    input_names: Sequence[str] | None = None
    label: str | None = None
    keep_labels: bool = True
    # The training set's label columns, which are the labels of any table that has them too.
    known_label_names: Sequence[str] = ()


@dataclass(frozen=True)
class Samples:
    """Finite inputs, one flat row per sample, and the labels as stored.

    ``labels`` has one value or several columns per row, numeric or text. ``input_names`` and
    ``label_names`` come from a table's header. ``shape`` is the stored shape of one sample.
    ``uses_label_option`` is true if ``--label`` selected the labels.

    ``origin`` identifies the source in terminal messages and may be a path. ``notes`` are copied
    into reports, so they never contain ``origin`` or a cell's value.
    """

    inputs: NDArray[Any]
    labels: NDArray[Any] | None
    origin: str
    shape: tuple[int, ...]
    input_names: tuple[str, ...] | None = None
    label_names: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    uses_label_option: bool = False

    def check_row_count(self) -> None:
        """Reject fewer than ``MIN_ROWS`` rows."""
        if len(self.inputs) < MIN_ROWS:
            raise BinsumError(
                f"There are only {len(self.inputs)} rows in {self.origin}. Provide at least "
                f"{MIN_ROWS}, and preferably a few thousand."
            )


def create_default_names(count: int, prefix: str = "x") -> tuple[str, ...]:
    return tuple(f"{prefix}{index}" for index in range(count))


def iterate_blocks(rows: NDArray[Any]) -> Iterator[tuple[int, NDArray[Any]]]:
    """Yield ``(first row index, block)`` with about ``BLOCK_VALUES`` values, to bound memory."""
    step = max(BLOCK_VALUES // max(rows[:1].size, 1), 1)
    return ((start, rows[start : start + step]) for start in range(0, len(rows), step))


def is_one_hot(labels: NDArray[Any]) -> bool:
    if labels.ndim != 2 or labels.dtype.kind not in "biuf":
        return False
    return bool(((labels == 0) | (labels == 1)).all() and (labels.sum(axis=1) == 1).all())


def has_few_integer_values(values: NDArray[Any]) -> bool:
    """Return whether numeric ``values`` look like class indices: few, integer and repeated."""
    distinct = np.unique(values).astype(float)
    is_integer = (np.rint(distinct) == distinct).all()
    return bool(is_integer and len(distinct) <= min(MAX_INFERRED_CLASSES, len(values) / 2))


def check_finite(rows: NDArray[Any], origin: str, column_titles: Sequence[str] | None) -> None:
    """Reject the first value that is not a finite float32, naming its row and column."""
    for start, block in iterate_blocks(rows) if rows.dtype.kind == "f" else ():
        is_finite = np.abs(block) <= np.finfo(np.float32).max
        if not is_finite.all():
            row, column = np.argwhere(~is_finite)[0]
            cause = "empty or NaN" if np.isnan(block[row, column]) else "infinite or too large"
            raise BinsumError(
                f"In {origin}, data row {start + row + 1}, column "
                f"{column_titles[column] if column_titles else column + 1} is {cause}. Impute the "
                "value as in training, or remove the row."
            )
