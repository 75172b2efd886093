"""Combinational primitives. Each records its gates, and can build its Amaranth expression."""

import operator
from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from typing import Any

from amaranth.hdl import Cat, Const, Mux, Shape, Value

from binsum.hdl.primitives.gate_graph import GateGraph
from binsum.quant.design import get_bit_width


class Bus:
    """An integer with a literal of ``graph`` for each bit. Its operators follow Amaranth's.

    ``build_value`` is called only if the circuit is emitted, so an estimate elaborates nothing.
    ``constant`` is the value of a bus from ``make_constant_bus``, and otherwise None.
    """

    def __init__(
        self,
        graph: GateGraph,
        bits: Sequence[int],
        signed: bool,
        build_value: Callable[[], Value],
        constant: int | None = None,
    ) -> None:
        self.graph, self.bits, self.signed = graph, bits, signed
        self.build_value, self.constant = build_value, constant

    @cached_property
    def value(self) -> Value:
        value = self.build_value()
        assert value.shape() == Shape(len(self), self.signed)
        return value

    def extend_bits(self, width: int) -> list[int]:
        """Return ``width`` literals, with sign or zero extension."""
        fill = self.bits[-1] if self.signed else 0
        return [*self.bits[:width], *[fill] * (width - len(self.bits))]

    def as_signed(self) -> Bus:
        return Bus(self.graph, self.bits, True, lambda: self.value.as_signed())

    def __len__(self) -> int:
        return len(self.bits)

    def __getitem__(self, key: int | slice) -> Bus:
        bits = self.bits[key] if isinstance(key, slice) else [self.bits[key]]
        return Bus(self.graph, bits, False, lambda: self.value[key])

    def __invert__(self) -> Bus:
        return Bus(self.graph, [bit ^ 1 for bit in self.bits], self.signed, lambda: ~self.value)

    def __and__(self, other: Bus) -> Bus:
        return _apply_bitwise(self.graph.add_and, operator.and_, self, other)

    def __or__(self, other: Bus) -> Bus:
        return _apply_bitwise(self.graph.add_or, operator.or_, self, other)

    def __xor__(self, other: Bus) -> Bus:
        return _apply_bitwise(self.graph.add_xor, operator.xor, self, other)

    def __add__(self, other: Bus) -> Bus:
        left, right, signed = _unify_operands(self, other, extra_bits=1)
        bits = self.graph.add_adder(left, right)
        return Bus(self.graph, bits, signed, lambda: self.value + other.value)

    def __gt__(self, other: Bus) -> Bus:
        left, right, signed = _unify_operands(self, other)
        if signed:
            left[-1], right[-1] = left[-1] ^ 1, right[-1] ^ 1
        bit = self.graph.add_comparator(left, right)
        return Bus(self.graph, [bit], False, lambda: self.value > other.value)


def make_constant_bus(graph: GateGraph, value: int, shape: Shape | None = None) -> Bus:
    width = max(get_bit_width(min(value, 0), value), 1) if shape is None else shape.width
    signed = value < 0 if shape is None else shape.signed
    bits = [value >> index & 1 for index in range(width)]
    return Bus(graph, bits, signed, lambda: Const(value, Shape(width, signed)), value)


def concatenate_buses(first: Bus, *others: Bus) -> Bus:
    """Return the bits of all buses, with those of ``first`` lowest."""
    buses = (first, *others)
    bits = [bit for bus in buses for bit in bus.bits]
    return Bus(first.graph, bits, False, lambda: Cat(bus.value for bus in buses))


def resize_bus(bus: Bus, width: int) -> Bus:
    """Return ``bus`` modulo ``2 ** width``, as a signed bus if it had at least ``width`` bits."""
    return bus[:width].as_signed() if len(bus) >= width else bus


def build_bus_mux(condition: Bus, if_true: Bus, if_false: Bus) -> Bus:
    """Return ``if_true`` if the single bit ``condition`` is 1, and otherwise ``if_false``."""
    graph, (select,) = condition.graph, condition.bits
    ones, zeros, signed = _unify_operands(if_true, if_false)
    bits = list(map(partial(graph.add_mux, select), ones, zeros, strict=True))
    return Bus(graph, bits, signed, lambda: Mux(condition.value, if_true.value, if_false.value))


def build_selector(options: Sequence[Bus], index: Bus) -> Bus:
    """Return ``options[index]``."""
    if index.constant is not None:
        return options[index.constant]
    for level in range(len(index)):
        pairs = zip(options[::2], options[1::2], strict=False)
        selected = [build_bus_mux(index[level], odd, even) for even, odd in pairs]
        options = [*selected, *options[2 * len(selected) :]]
    return options[0]


def build_equality(bus: Bus, value: int) -> Bus:
    """Return whether the unsigned ``bus`` equals ``value``."""
    matches = [bit ^ (~value >> index & 1) for index, bit in enumerate(bus.bits)]
    bit = 0 if value >> len(bus) else reduce(bus.graph.add_and, matches, 1)
    return Bus(bus.graph, [bit], False, lambda: bus.value == value)


def build_nonzero(bus: Bus) -> Bus:
    return Bus(bus.graph, [reduce(bus.graph.add_or, bus.bits, 0)], False, lambda: bus.value.any())


def invert_if(bus: Bus, condition: Bus) -> Bus:
    """Return ``-bus - 1`` if the single bit ``condition`` is 1, and otherwise ``bus``."""
    return bus if condition.constant == 0 else bus ^ condition.as_signed()


def shift_left(bus: Bus, amount: Bus, max_width: int) -> Bus:
    """Return ``bus << amount``, truncated to at most ``max_width`` bits of the same signedness."""
    distance = amount.constant
    width = min(len(bus) + ((1 << len(amount)) - 1 if distance is None else distance), max_width)
    bits = bus.extend_bits(width)
    for level, select in enumerate(amount.bits):
        shifted = ([0] * min(1 << level, width) + bits)[:width]
        bits = list(map(partial(bus.graph.add_mux, select), shifted, bits, strict=True))

    def build_value() -> Value:
        value = bus.value << amount.value if distance is None else bus.value.shift_left(distance)
        return value[:width].as_signed() if bus.signed else value[:width]

    return Bus(bus.graph, bits, bus.signed, build_value)


def shift_right(bus: Bus, amount: Bus) -> Bus:
    """Return ``bus >> amount``: an arithmetic shift if ``bus`` is signed."""
    if amount.constant is not None:
        if bus.signed:
            return bus[min(amount.constant, len(bus) - 1) :].as_signed()
        return bus[min(amount.constant, len(bus)) :]
    bits, fill = list(bus.bits), bus.bits[-1] if bus.signed else 0
    for level, select in enumerate(amount.bits):
        shifted = bits[1 << level :] + [fill] * min(1 << level, len(bits))
        bits = list(map(partial(bus.graph.add_mux, select), shifted, bits, strict=True))
    return Bus(bus.graph, bits, bus.signed, lambda: bus.value >> amount.value)


def _unify_operands(
    left: Bus, right: Bus, extra_bits: int = 0
) -> tuple[list[int], list[int], bool]:
    """Return both operands' bits in a shape that holds both, and whether that is signed."""
    signed = left.signed or right.signed
    width = max(len(bus.bits) + (signed > bus.signed) for bus in (left, right)) + extra_bits
    return left.extend_bits(width), right.extend_bits(width), signed


def _apply_bitwise(
    add_gate: Callable[[int, int], int], operation: Callable[[Any, Any], Any], left: Bus, right: Bus
) -> Bus:
    left_bits, right_bits, signed = _unify_operands(left, right)
    bits = list(map(add_gate, left_bits, right_bits, strict=True))
    return Bus(left.graph, bits, signed, lambda: operation(left.value, right.value))
