"""The contents of the folded engine's ROMs, encoded in few bits."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from binsum.quant.design import get_bit_width

# A column with at most this many distinct values may be dictionary-encoded.
MAX_DICTIONARY_SIZE = 16


@dataclass(frozen=True)
class StoreColumn:
    """Integers, stored directly or as indices into ``dictionary``. A constant takes no bits."""

    codes: Sequence[int]
    bits: int
    dictionary: Sequence[int]
    low: int
    high: int

    @classmethod
    def from_entries(cls, entries: Sequence[int | None]) -> Self:
        """Encode ``entries``. None is a don't-care, and gets the value of another entry."""
        filler = next((entry for entry in entries if entry is not None), 0)
        values = [filler if entry is None else int(entry) for entry in entries]
        dictionary = sorted(set(values))
        low, high = dictionary[0], dictionary[-1]
        bits, rank_bits = get_bit_width(low, high), get_bit_width(0, len(dictionary) - 1)
        if len(dictionary) == 1 or (len(dictionary) <= MAX_DICTIONARY_SIZE and rank_bits < bits):
            return cls(
                [dictionary.index(value) for value in values], rank_bits, dictionary, low, high
            )
        return cls([value % (1 << bits) for value in values], bits, (), low, high)


class ControlStore:
    """Named columns of one length, which are read together."""

    def __init__(self, columns: Mapping[Hashable, Sequence[int | None]]) -> None:
        self.columns = {
            name: StoreColumn.from_entries(entries) for name, entries in columns.items()
        }
        self.depth = max(map(len, columns.values()), default=1)

    def to_bit_matrix(self) -> NDArray[np.bool_]:
        """Return the ``contents`` of a ``Rom``: the bits of all columns in order, by address."""
        parts = [np.zeros((0, self.depth), bool)]
        for column in self.columns.values():
            if column.bits:
                bit_indices = np.arange(column.bits, dtype=np.uint64)[:, None]
                parts.append((np.array(column.codes, np.uint64) >> bit_indices & 1).astype(bool))
        return np.concatenate(parts)
