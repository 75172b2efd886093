"""The learned model: one-bit features of the inputs, truth tables on them, and output sums."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binsum.quant.design import Field
from binsum.support.errors import BinsumError

BLOCK_ROWS = 1 << 14


class TableCosts(NamedTuple):
    """Estimated LUTs on a family whose LUTs have ``lut_size`` inputs.

    ``per_comparator`` maps the number of input bits that a comparator reads (at least 2) to LUTs.
    """

    lut_size: int
    per_table: float
    per_addend_bit: float
    per_comparator: Callable[[int], float]


class InputBit(NamedTuple):
    """Bit ``bit_index`` of the two's complement code of an input. It is a wire."""

    input_index: int
    bit_index: int

    @property
    def inputs(self) -> set[int]:
        return {self.input_index}

    def evaluate(self, columns: NDArray[Any]) -> NDArray[np.bool_]:
        """Return the feature of each sample. ``columns`` has one row of codes per input."""
        return np.asarray(columns[self.input_index] >> self.bit_index & 1 != 0)

    def estimate_luts(self, fields: Sequence[Field], costs: TableCosts) -> float:
        return 0.0


class Term(NamedTuple):
    """``sign * (code >> shift)`` of one input. ``sign`` is 1 or -1."""

    input_index: int
    shift: int
    sign: int = 1


class Comparator(NamedTuple):
    """Whether the sum of ``terms`` is at least ``threshold``. Several terms fit one LUT."""

    terms: tuple[Term, ...]
    threshold: int

    @property
    def inputs(self) -> set[int]:
        return {term.input_index for term in self.terms}

    def evaluate(self, columns: NDArray[Any]) -> NDArray[np.bool_]:
        """Return the feature of each sample. ``columns`` has one row of codes per input."""
        (index, shift, sign), *others = self.terms
        if sign == 1 and not others:
            return np.asarray(columns[index] >= self.threshold << shift)
        return sum_terms(self.terms, columns) >= self.threshold

    def estimate_luts(self, fields: Sequence[Field], costs: TableCosts) -> float:
        bit_count = sum(fields[term.input_index].bits - term.shift for term in self.terms)
        return costs.per_comparator(bit_count) if bit_count > 1 else 0.0


type Feature = InputBit | Comparator


def sum_terms(terms: Sequence[Term], columns: NDArray[Any]) -> NDArray[np.signedinteger[Any]]:
    """Return the sum of ``terms`` for each sample, in a type in which it cannot overflow."""
    dtype = (
        np.min_scalar_type(-len(terms) << 8 * columns.itemsize)
        if columns.itemsize < 4
        else np.int64
    )
    total = np.zeros(columns.shape[1], dtype)
    for index, shift, sign in terms:
        total += sign * (columns[index].astype(dtype) >> shift)
    return total


class Table(NamedTuple):
    """A truth table whose value is bit ``address`` of ``contents``.

    Bit ``k`` of the address is signal ``pins[k]``. The table adds ``weight`` times its value to the
    score ``output``. ``weight`` is a power of two, or 0 for a table that only other tables read.
    """

    pins: tuple[int, ...]
    contents: int
    output: int
    weight: int

    @property
    def entries(self) -> NDArray[np.uint8]:
        """The value at each address."""
        addresses = range(1 << len(self.pins))
        return np.array([self.contents >> address & 1 for address in addresses], np.uint8)


@dataclass(frozen=True)
class TableModel:
    """Integer scores, each an offset plus a weighted sum of truth tables.

    The signals are ``features`` followed by ``tables``. A table reads only earlier signals, and a
    table that another reads has only features on its pins. ``gain`` times the scores approximates
    a regression's values. For a classifier, its softmax approximates the teacher's probabilities;
    the logits of improbable classes are much less negative than the teacher's.
    """

    fields: tuple[Field, ...]
    features: tuple[Feature, ...]
    tables: tuple[Table, ...]
    offsets: tuple[int, ...]
    gain: float

    @property
    def read_tables(self) -> set[int]:
        """The indices in ``tables`` of those that other tables read."""
        first = len(self.features)
        return {pin - first for table in self.tables for pin in table.pins if pin >= first}

    def compute_scores(self, codes: NDArray[Any]) -> NDArray[np.int64]:
        """Return a row of integer scores for each row of port integers."""
        check_codes(codes, self.fields)
        scores = np.tile(np.array(self.offsets, np.int64)[:, None], len(codes))
        for start in range(0, len(codes), BLOCK_ROWS):
            columns = np.ascontiguousarray(codes[start : start + BLOCK_ROWS].T)
            signals = [feature.evaluate(columns).view(np.uint8) for feature in self.features]
            for table in self.tables:
                addresses = np.zeros(columns.shape[1], np.uint8)
                for pin in reversed(table.pins):
                    addresses += addresses + signals[pin]
                signals.append(table.entries.take(addresses))
                scores[table.output, start : start + BLOCK_ROWS] += table.weight * signals[-1]
        return scores.T

    def predict(self, codes: NDArray[Any]) -> NDArray[np.float64]:
        """Return the scores in the units of the teacher's outputs."""
        return self.gain * self.compute_scores(codes).astype(np.float64)

    def estimate_luts(self, costs: TableCosts) -> float:
        """Return the estimated LUTs of the comparators, the tables and the sums."""
        return (
            sum(feature.estimate_luts(self.fields, costs) for feature in self.features)
            + costs.per_table * sum(len(table.pins) > 1 for table in self.tables)
            + costs.per_addend_bit * sum(table.weight > 0 for table in self.tables)
        )


def check_codes(codes: NDArray[Any], fields: Sequence[Field]) -> None:
    """Raise a ``BinsumError`` unless ``codes`` has a row of port integers per sample."""
    if codes.ndim != 2 or codes.shape[1] != len(fields) or codes.dtype.kind not in "iu":
        raise BinsumError(
            f"codes must be rows of {len(fields)} integers, "
            f"not {codes.dtype} of shape {codes.shape}."
        )
    if len(codes):
        for field, low, high in zip(fields, codes.min(axis=0), codes.max(axis=0), strict=True):
            if low < field.low or high > field.high:
                raise BinsumError(
                    f"Input {field.name!r} has codes from {low} to {high}, but its port holds "
                    f"{field.low} to {field.high}."
                )
