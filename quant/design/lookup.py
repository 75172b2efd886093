"""The lookup node: truth tables whose address is made of single bits of several operands."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import numpy as np
import pydantic
from numpy.typing import NDArray

from binsum.quant.design.base import BaseNode, Bounds, Index, Integers
from binsum.quant.design.ports import get_bit_width

# An address fits one byte.
MAX_PINS = 8


class Pin(NamedTuple):
    """Bit ``bit_index`` of a source channel in two's complement."""

    channel: int
    bit_index: int = 0


class TruthTable(NamedTuple):
    """The value is bit ``address`` of ``contents``, and bit ``k`` of the address is ``pins[k]``."""

    pins: tuple[Pin, ...]
    contents: int

    @property
    def entry_count(self) -> int:
        return 1 << len(self.pins)

    @property
    def entries(self) -> list[int]:
        """The value at each address."""
        return [self.contents >> address & 1 for address in range(self.entry_count)]

    def format_contents(self) -> str:
        """Return ``contents`` in hexadecimal, with one digit for every four entries."""
        return f"{self.contents:0{-(-self.entry_count // 4)}x}"

    def pack_contents(self) -> bytes:
        """Return the entries, eight to a byte, starting from the lowest bit of the first byte."""
        return self.contents.to_bytes(-(-self.entry_count // 8), "little")


@dataclass(eq=False)
class _LookupArrays:
    channels: Integers  # With ``bit_indices``, the distinct pins.
    bit_indices: Integers
    pin_indices: Integers  # By address bit and table. An absent pin is -1.
    first_entries: Integers
    entries: NDArray[np.int8]


class Lookup(BaseNode):
    """Channel ``k`` is bit ``address`` of the hexadecimal number ``contents[k]``.

    Bit ``j`` of the address is bit ``bits[k][j]`` of ``source[channels[k][j]]``.
    """

    is_layer: ClassVar[bool] = True

    kind: Literal["lookup"] = "lookup"
    sources: tuple[Index]
    channels: tuple[Annotated[tuple[Index, ...], pydantic.Field(max_length=MAX_PINS)], ...]
    bits: tuple[tuple[Index, ...], ...]
    contents: tuple[Annotated[str, pydantic.Field(pattern="^[0-9a-f]+$")], ...]

    @classmethod
    def from_tables(cls, source: int, tables: Sequence[TruthTable]) -> Self:
        return cls(
            sources=(source,),
            channels=tuple(tuple(pin.channel for pin in table.pins) for table in tables),
            bits=tuple(tuple(pin.bit_index for pin in table.pins) for table in tables),
            contents=tuple(table.format_contents() for table in tables),
        )

    @cached_property
    def tables(self) -> list[TruthTable]:
        return [
            TruthTable(tuple(Pin(*pin) for pin in zip(channels, bits, strict=True)), int(text, 16))
            for channels, bits, text in zip(self.channels, self.bits, self.contents, strict=True)
        ]

    def infer_bounds(self, source: Sequence[Bounds]) -> list[Bounds]:
        widths, result = [max(get_bit_width(*bounds), 1) for bounds in source], []
        for index, (table, text) in enumerate(zip(self.tables, self.contents, strict=True)):
            if table.contents >> table.entry_count or text != table.format_contents():
                raise ValueError(f"contents[{index}] does not have {table.entry_count} entries")
            for channel, bit_index in table.pins:
                if bit_index >= widths[channel]:
                    raise ValueError(
                        f"table {index} reads bit {bit_index} of channel {channel}, "
                        f"whose width is {widths[channel]}"
                    )
            one_count = table.contents.bit_count()
            result.append(Bounds(int(one_count == table.entry_count), int(one_count > 0)))
        return result

    def compute_addresses(self, source: Integers) -> NDArray[np.uint8]:
        """Return the address that each row of ``source`` reads in each table."""
        arrays = self._arrays
        # The extra last row is the 0 of an absent pin.
        bits = np.zeros((len(arrays.channels) + 1, len(source)), np.uint8)
        shifts = arrays.bit_indices.astype(source.dtype)[:, None]
        bits[:-1] = source.T[arrays.channels] >> shifts & 1
        addresses = np.zeros((len(self.contents), len(source)), np.uint8)
        for indices in arrays.pin_indices[::-1]:
            addresses += addresses
            addresses += bits[indices]
        return addresses.T

    def evaluate(self, source: Integers) -> Integers:
        indices = self.compute_addresses(source).T + self._arrays.first_entries[:, None]
        return self._arrays.entries.take(indices).T.astype(source.dtype)

    def get_operands(self, channel: int) -> Sequence[int]:
        return tuple(dict.fromkeys(self.channels[channel]))

    def get_operand_masks(
        self, channel: int, source: Sequence[Bounds]
    ) -> Iterable[tuple[int, int]]:
        return [(pin.channel, 1 << pin.bit_index) for pin in self.tables[channel].pins]

    @cached_property
    def _arrays(self) -> _LookupArrays:
        pins: dict[Pin, int] = {}
        pin_indices = np.full((max(map(len, self.channels), default=0), len(self.tables)), -1)
        for column, table in zip(pin_indices.T, self.tables, strict=True):
            column[: len(table.pins)] = [pins.setdefault(pin, len(pins)) for pin in table.pins]
        channels, bit_indices = np.array(list(pins), np.int64).reshape(-1, 2).T
        rows = [table.pack_contents() for table in self.tables]
        first_entries = 8 * np.cumsum([0, *map(len, rows)])[:-1]
        entries = np.unpackbits(np.frombuffer(b"".join(rows), np.uint8), bitorder="little")
        return _LookupArrays(
            channels, bit_indices, pin_indices, first_entries, entries.view(np.int8)
        )
