"""The cells of a bit-level netlist: lookup tables and carry chains.

Each bit is a *literal*: twice the number of its net, plus one if it is inverted. Net 0 is the
constant zero, so the literals 0 and 1 are those constants, and ``literal ^ 1`` is an inversion that
needs no cell.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from binsum.hdl.cost_model import CostTag


class BooleanFunction(NamedTuple):
    """Bit ``row`` of ``table`` is the value if input ``k`` is bit ``k`` of ``row``."""

    inputs: tuple[int, ...]
    table: int

    @classmethod
    def from_literal(cls, literal: int) -> BooleanFunction:
        return cls((literal,), 0b10) if literal > 1 else cls((), literal)

    def get_complement(self) -> BooleanFunction:
        return BooleanFunction(self.inputs, self.table ^ ((1 << (1 << len(self.inputs))) - 1))

    def as_literal(self) -> int | None:
        """Return the literal that equals this function, or None if it needs a LUT."""
        if len(self.inputs) > 1:
            return None
        if not self.inputs or self.table in (0b00, 0b11):
            return self.table & 1
        return self.inputs[0] ^ (self.table & 1)


@dataclass(slots=True)
class Lut:
    function: BooleanFunction
    outputs: range
    tag: CostTag

    def get_input_literals(self) -> Iterable[int]:
        return self.function.inputs


@dataclass(slots=True)
class Chain:
    """``direct + operand + carry_in`` on one carry chain, truncated to the width of ``outputs``.

    ``direct`` is wired to the chain, while ``operand`` passes through the adder's own LUTs. There
    is one output for each position, and optionally one more for the carry-out.
    """

    direct: tuple[int, ...]
    operand: tuple[BooleanFunction, ...]
    carry_in: int
    outputs: range
    tag: CostTag

    def get_input_literals(self) -> Iterable[int]:
        inputs = {self.carry_in, *self.direct}
        for function in self.operand:
            inputs.update(function.inputs)
        return inputs


Cell = Lut | Chain
