"""Assigns each column of a table a role: input, label, index, empty or unused."""

import re
from collections.abc import Sequence

from binsum.quant.data.cells import LABEL_NAMES
from binsum.quant.data.samples import (
    ColumnRequest,
    Samples,
    create_default_names,
    has_few_integer_values,
    is_one_hot,
)
from binsum.quant.data.summary import ReadSummary, format_items
from binsum.quant.data.tables import DataTable
from binsum.support.errors import BinsumError

UNNAMED = re.compile(r"|unnamed: \d+")
INDEX_NAMES = ("id", "index", "idx", "row")
# These label names, unlike "class" and "y", are not also common names of features.
UNAMBIGUOUS_LABEL_NAMES = ("label", "labels", "target")
DATE = re.compile(r"\d+[-/.]\d+[-/.]\d+|\d+:\d\d")
MAX_LISTED_COLUMNS = 30


def split_table(
    table: DataTable, request: ColumnRequest, *, has_label_column: bool
) -> tuple[Samples, ReadSummary]:
    """Return the inputs and labels. Without ``has_label_column``, no column can be a label."""
    roles = ColumnRoles(table, request)
    roles.assign_all(has_label_column=has_label_column)
    inputs, labels = roles.inputs, roles.labels
    is_unlabelled = not labels or all(map(table.is_empty, labels))
    uses_label_option = has_label_column and request.label is not None
    if is_unlabelled and uses_label_option and request.keep_labels:
        raise BinsumError(f"In {table.origin}, the column of --label {request.label} is empty.")
    names, notes = tuple(request.input_names or ()), []
    if (
        names
        and table.has_header
        and not roles.is_by_name
        and names != create_default_names(len(names))
    ):
        notes.append("The column names differ from the input names, so columns are read in order.")
    samples = Samples(
        table.read_matrix(inputs),
        None if is_unlabelled or not request.keep_labels else table.read_labels(labels),
        table.origin,
        shape=(len(inputs),),
        input_names=tuple(table.names[i] or f"x{i}" for i in inputs) if table.has_header else None,
        label_names=tuple(table.names[i] for i in labels) if table.has_header and labels else None,
        notes=tuple(notes),
        uses_label_option=uses_label_option,
    )

    def describe_columns(role: str, indices: Sequence[int]) -> str:
        return format_items(f"{role} column", [table.titles[index] for index in indices])

    skipped = [
        describe_columns(role, indices) for role, indices in roles.skipped.items() if indices
    ]
    label_role = "empty label" if is_unlabelled else "label"
    summary = ReadSummary(
        "no header, " * (not table.has_header) + describe_columns("input", inputs),
        describe_columns(label_role, labels) if labels else "no label column",
        (*table.skipped, *skipped),
    )
    return samples, summary


class ColumnRoles:
    """Column indices by role. Each rule takes columns from ``unassigned``."""

    def __init__(self, table: DataTable, request: ColumnRequest) -> None:
        self.table, self.request = table, request
        self.unassigned = list(range(len(table.names)))
        self.inputs: list[int] = []
        self.labels: list[int] = []
        self.skipped: dict[str, list[int]] = {"empty": [], "index": [], "unused": []}
        self.is_by_name = False

    @property
    def surplus_count(self) -> int | None:
        """The number of unassigned columns that are not needed as inputs, if a model sets it."""
        needed_count = 0 if self.is_by_name else self.request.input_count
        return None if needed_count is None else len(self.unassigned) - needed_count

    def assign_all(self, *, has_label_column: bool) -> None:
        if has_label_column and self.request.label is not None:
            self.labels = self._take_columns(self._find_requested_labels(self.request.label))
        elif has_label_column:
            self.labels = self._take_columns(self._find_known_labels())
        self.inputs = self._take_columns(self._find_named_inputs())
        self.is_by_name = bool(self.inputs)
        self.skipped["empty"] = self._take_columns(self._find_spacer_columns())
        self.skipped["index"] = self._take_columns(self._find_unnamed_index())
        if has_label_column and not self.labels:
            self.labels = self._take_columns(self._find_label_by_name())
        self.skipped["index"] += self._take_columns(self._find_index())
        if has_label_column and not self.labels:
            self.labels = self._take_columns(self._find_labels_by_position())
        if self.is_by_name:
            self.skipped["unused"] = self.unassigned
            return
        self.inputs, input_count = self.unassigned, self.request.input_count
        if not self.inputs or input_count not in (None, len(self.inputs)):
            others = {"label": self.labels, "index": self.skipped["index"]}
            excluded = " and ".join(
                f"the {role} {self.table.titles[indices[0]]}"
                for role, indices in others.items()
                if indices
            )
            hint = "" if self.labels else ", and name the label column with --label"
            if text := [self.table.titles[i] for i in self.inputs if self.table.is_text(i)]:
                hint += f". Text cannot be an input: remove {', '.join(text[:MAX_LISTED_COLUMNS])}"
            raise BinsumError(
                f"{self.table.origin} has {len(self.inputs)} columns"
                f"{f' beside {excluded}' if excluded else ''}, but the model takes "
                f"{input_count or 'at least 1'} inputs. Provide one column per input{hint}."
            )

    def _take_columns(self, indices: list[int]) -> list[int]:
        taken = set(indices)
        self.unassigned = [index for index in self.unassigned if index not in taken]
        return indices

    def _find_requested_labels(self, label: str) -> list[int]:
        table = self.table
        names = [label] if table.find_column(label) is not None else label.split(",")
        indices = [index for index in map(table.find_column, names) if index is not None]
        if len(indices) < len(names):
            listed = ", ".join(table.titles[:MAX_LISTED_COLUMNS])
            listed += ", ..." * (len(table.titles) > MAX_LISTED_COLUMNS)
            raise BinsumError(f"{table.origin} has no column {label!r}. Its columns are {listed}.")
        if len(set(indices)) < len(indices):
            raise BinsumError(f"--label {label} names a column twice.")
        return indices

    def _find_known_labels(self) -> list[int]:
        names = self.request.known_label_names if self.table.has_header else ()
        indices = [index for index in map(self.table.find_column, names) if index is not None]
        return indices if all(names) and len(indices) == len(names) else []

    def _find_named_inputs(self) -> list[int]:
        """Return the columns with the model's input names, or none to read by position."""
        table, names = self.table, self.request.input_names
        if not names or not table.has_header:
            return []
        unassigned = set(self.unassigned)
        indices = [i for i in map(table.find_column, names) if i is not None and i in unassigned]
        if len(set(indices)) == len(names):
            return indices
        if not indices or tuple(names) == create_default_names(len(names)):
            return []
        missing = ", ".join(repr(x) for x in names if table.find_column(x) not in unassigned)
        raise BinsumError(
            f"{table.origin} has {len(indices)} of the model's {len(names)} inputs, and lacks "
            f"{missing}. Add or rename those columns."
        )

    def _find_spacer_columns(self) -> list[int]:
        """Return the unnamed empty columns. Reject one that may be an input without values."""
        table = self.table
        indices = [
            index
            for index in self.unassigned
            if not (table.has_header and table.names[index]) and table.is_empty(index)
        ]
        is_positional = not self.is_by_name and self.request.input_count is not None
        for position, index in enumerate(indices):
            is_left_margin = position == index
            if not table.has_header or (is_positional and not is_left_margin):
                raise BinsumError(
                    f"In {table.origin}, column {table.titles[index]} is empty in every row, and "
                    "skipping it would shift the other columns. Fill it in or delete it."
                )
        return indices

    def _find_unnamed_index(self) -> list[int]:
        """Return the first column if it is an index without a name, as pandas and R write it."""
        table = self.table
        return [
            index
            for index in self.unassigned[:1]
            if UNNAMED.fullmatch(table.normalized_names[index])
            and self.surplus_count != 0
            and not table.has_fractions(index)
        ]

    def _find_index(self) -> list[int]:
        """Return the first column if its name or its values identify it as an index."""
        if not self.unassigned:
            return []
        table, index = self.table, self.unassigned[0]
        name = table.normalized_names[index]
        if self.surplus_count != 0:
            is_named_index = name in INDEX_NAMES and not table.has_fractions(index)
            return [index] if is_named_index or table.is_row_counter(index) else []
        if (name in INDEX_NAMES or UNNAMED.fullmatch(name)) and table.is_row_counter(index):
            raise BinsumError(
                f"In {table.origin}, column {table.titles[index]} is a row index, which leaves "
                f"{len(self.unassigned) - 1} columns for the model's {len(self.unassigned)} "
                "inputs. Add the missing column, or rename the index if it is an input."
            )
        return []

    def _find_label_by_name(self) -> list[int]:
        """Return the column with a conventional label name, unless another rule contradicts it."""
        table, names = self.table, self.table.normalized_names
        # Beside an x, or where every column is needed as an input, y is a coordinate.
        is_y_label = self.surplus_count != 0 and table.find_column("x") not in self.unassigned
        candidates = [
            index
            for name in LABEL_NAMES
            if (index := table.find_column(name)) is not None and index in self.unassigned
            if name != "y" or is_y_label
        ]
        if not candidates or self.is_by_name:
            return candidates[:1]
        index = candidates[0]
        if names[index] in UNAMBIGUOUS_LABEL_NAMES:
            rivals = [each for each in candidates if names[each] in UNAMBIGUOUS_LABEL_NAMES]
        else:
            rivals = self._find_single_label()
            if names[index] == "y" and not self._is_categorical(rivals[0]):
                rivals = []
        for rival in rivals:
            if rival != index and self.surplus_count != 0:
                raise self._create_ambiguity_error(index, rival)
        return [index]

    def _find_single_label(self) -> list[int]:
        """Return the only text column, or else the last column."""
        names = self.table.normalized_names
        text_columns = [
            index
            for index in self.unassigned
            if names[index] not in INDEX_NAMES and self.table.is_text(index)
        ]
        return text_columns if len(text_columns) == 1 else self.unassigned[-1:]

    def _find_labels_by_position(self) -> list[int]:
        table, surplus_count = self.table, self.surplus_count
        if not self.unassigned or (surplus_count is not None and surplus_count < 1):
            return []
        if surplus_count is None or surplus_count == 1:
            (index,), last = self._find_single_label(), self.unassigned[-1]
            # Without a model, a text column may as well be a timestamp or an unencoded feature.
            is_date = DATE.match(str(table.get_column(index).iloc[0]))
            if surplus_count is None and index != last and (is_date or self._is_categorical(last)):
                raise self._create_ambiguity_error(index, last)
            return [index]
        last_columns = self.unassigned[-surplus_count:]
        if any(map(table.is_text, self.unassigned)):
            return []
        if surplus_count == self.request.output_count:
            return last_columns
        return last_columns if is_one_hot(table.read_matrix(last_columns)) else []

    def _is_categorical(self, index: int) -> bool:
        return self.table.is_text(index) or has_few_integer_values(self.table.read_numbers(index))

    def _create_ambiguity_error(self, first: int, second: int) -> BinsumError:
        titles = self.table.titles
        return BinsumError(
            f"The label of {self.table.origin} may be column {titles[first]} or column "
            f"{titles[second]}. Name it with --label."
        )
