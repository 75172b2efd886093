"""Truth tables as Amaranth gates, which simulators and synthesis read faster than lookups."""

from collections.abc import Callable
from functools import cache

from amaranth.hdl import Const, Mux, Value

from binsum.hdl.netlist.cells import BooleanFunction
from binsum.hdl.netlist.logic import compute_cofactors


class GateBuilder:
    """Builds functions of the nets that ``get_net`` returns. ``add_wire`` names a reused value."""

    def __init__(self, get_net: Callable[[int], Value], add_wire: Callable[[Value], Value]) -> None:
        self._get_net, self._add_wire = get_net, add_wire
        self._built: dict[BooleanFunction, Value] = {}

    def build_literal(self, literal: int) -> Value:
        if literal < 2:
            return Const(literal, 1)
        return (
            self.build_function(BooleanFunction((literal ^ 1,), 0b01))
            if literal & 1
            else self._get_net(literal >> 1)
        )

    def build_function(self, function: BooleanFunction) -> Value:
        literal = function.as_literal()
        if literal is not None:
            if literal < 2 or not literal & 1:
                return self.build_literal(literal)
            function = BooleanFunction((literal ^ 1,), 0b01)
        if function not in self._built:
            self._built[function] = self._decompose_function(function)
        return self._built[function]

    def build_lookup(self, function: BooleanFunction) -> Value:
        """Return ``function`` as its constant table, which each input halves with a multiplexer.

        Gates would take more wires for an arbitrary table, and Yosys is slow on a shifted constant.
        """
        entries = Const(function.table, 1 << len(function.inputs))
        for literal in reversed(function.inputs):
            half = len(entries) // 2
            entries = self._add_wire(
                Mux(self.build_literal(literal), entries[half:], entries[:half])
            )
        return entries

    def _decompose_function(self, function: BooleanFunction) -> Value:
        inputs, table = function
        if len(inputs) == 1:
            return self._add_wire(~self.build_literal(inputs[0]))
        if function.get_complement() in self._built:
            return self._add_wire(~self._built[function.get_complement()])
        index, low, high = _choose_split(table, len(inputs))
        rest, bit = inputs[:index] + inputs[index + 1 :], inputs[index]
        full = (1 << (1 << len(rest))) - 1

        def build_cofactor(table: int) -> Value:
            return self.build_function(BooleanFunction(rest, table))

        if low == high:
            return build_cofactor(low)
        if low in (0, full) and high in (0, full):
            return self.build_literal(bit ^ (low & 1))
        if low == high ^ full:
            return self._add_wire(self.build_literal(bit) ^ build_cofactor(low))
        if not low or not high:
            return self._add_wire(self.build_literal(bit ^ (not high)) & build_cofactor(low | high))
        if full in (low, high):
            return self._add_wire(
                self.build_literal(bit ^ (low == full)) | build_cofactor(low & high)
            )
        return self._add_wire(
            Mux(self.build_literal(bit), build_cofactor(high), build_cofactor(low))
        )


@cache
def _choose_split(table: int, count: int) -> tuple[int, int, int]:
    """Return an input that one simple gate can combine, or else the last one, and its cofactors."""
    full = (1 << (1 << (count - 1))) - 1
    splits = [(index, *compute_cofactors(table, count, index)) for index in reversed(range(count))]
    return min(
        splits, key=lambda s: (s[1] != s[2], s[1] != s[2] ^ full and not {0, full} & {s[1], s[2]})
    )
