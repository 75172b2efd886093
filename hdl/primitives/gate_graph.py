"""The bit-level graph in which RTL primitives record their cost.

It applies the simplifications that dominate a synthesized circuit's size: constant propagation,
merging of identical gates and flip-flops, and inference of synchronous resets. Bits are literals,
as in ``netlist.cells``. The graph stores which bits a gate reads, but not its function.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from binsum.hdl.cost_model import CostTag
from binsum.hdl.targets import Target


class NodeKind(Enum):
    GATE = auto()  # Logic that can share a LUT with other gates.
    ROM_GATE = auto()  # The same, in a ROM that is built from logic.
    FLIP_FLOP = auto()  # Its inputs are data, enable and synchronous reset.
    CELL = auto()  # Anything else. It has a fixed cost, and its inputs must be wires.


class CellCost(NamedTuple):
    """The arguments of ``CostAccumulator.add_cost``."""

    luts: float = 0
    flip_flops: int = 0
    rams: int = 0
    carries: float = 0


NO_COST = CellCost()


@dataclass(slots=True)
class GateNode:
    kind: NodeKind
    inputs: tuple[int, ...]
    tag: CostTag
    cost: CellCost = NO_COST


class GateGraph:
    """``nodes[literal >> 1]`` drives a literal. A gate reads only earlier nodes.

    New nodes get the cost tag ``tag``.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.tag = CostTag(None, "control")
        self.nodes = [GateNode(NodeKind.CELL, (), self.tag)]
        self._literals: dict[Hashable, int] = {}
        # For each multiplexer with a constant input: when it selects that, and its other input.
        self._constant_muxes: dict[int, tuple[int, int]] = {}

    def add_node(
        self, kind: NodeKind, inputs: tuple[int, ...] = (), cost: CellCost = NO_COST
    ) -> int:
        """Return the literal of a new node, which is never merged with another."""
        self.nodes.append(GateNode(kind, inputs, self.tag, cost))
        return 2 * len(self.nodes) - 2

    def add_shared_node(
        self, function: Hashable, kind: NodeKind, inputs: tuple[int, ...], cost: CellCost = NO_COST
    ) -> int:
        """Return the literal of the only node with this ``function`` and these ``inputs``."""
        literal = self._literals.get(key := (function, inputs))
        if literal is None:
            literal = self._literals[key] = self.add_node(kind, inputs, cost)
        return literal

    def add_and(self, one: int, other: int) -> int:
        low, high = (one, other) if one < other else (other, one)
        if low < 2 or low >> 1 == high >> 1:
            return high if low in (1, high) else 0
        return self.add_shared_node("and", NodeKind.GATE, (low, high))

    def add_or(self, one: int, other: int) -> int:
        return self.add_and(one ^ 1, other ^ 1) ^ 1

    def add_xor(self, one: int, other: int) -> int:
        low, high = (one, other) if one < other else (other, one)
        if low < 2:
            return high ^ low
        inverted = (low ^ high) & 1
        if low >> 1 == high >> 1:
            return inverted
        return self.add_shared_node("xor", NodeKind.GATE, (low & -2, high & -2)) ^ inverted

    def add_mux(self, select: int, if_true: int, if_false: int) -> int:
        if select < 2 or if_true == if_false:
            return if_true if select else if_false
        if if_false < 2:
            select, if_true, if_false = select ^ 1, if_false, if_true
        if if_true > 1:
            return self.add_shared_node("mux", NodeKind.GATE, (select, if_true, if_false))
        literal = self.add_or(select, if_false) if if_true else self.add_and(select ^ 1, if_false)
        if literal > max(select, if_false) | 1:
            self._constant_muxes[literal] = select, if_false
        return literal

    def add_flip_flop(self, data: int, enable: int, reset: int) -> int:
        """Return the output of a flip-flop. ``reset`` is a literal, 0 for none."""
        if data == 0 or (data == 1 and not reset):
            return data
        inputs = self.infer_reset(data, enable, reset)
        return self.add_shared_node(("flip-flop", data), NodeKind.FLIP_FLOP, inputs)

    def infer_reset(self, data: int, enable: int, reset: int) -> tuple[int, int, int]:
        """Return a flip-flop's inputs, with a choice of a constant moved to its set or reset."""
        if reset or data not in self._constant_muxes:
            return data, enable, reset
        select, data = self._constant_muxes[data]
        return data, enable, self.add_and(select, enable)

    def add_adder(self, left: Sequence[int], right: Sequence[int]) -> list[int]:
        """Return the bits of ``left + right``, which all have the same width."""
        chain, bits, carry = self.target.carry, [], 0
        cost = CellCost(luts=chain.cell_has_luts, carries=1 / chain.cell_positions)
        for one, other in zip(left, right, strict=True):
            if sorted((one, other, carry))[1] == 0:
                bits.append(one | other | carry)
                carry = 0
                continue
            half = self.add_xor(one, other)
            if len(left) < chain.min_width:
                bits.append(self.add_xor(half, carry))
                carry = self.add_mux(half, carry, one)
                continue
            # A fused position's LUT computes the XOR, and the carry cell finishes the sum.
            inputs = (half, min(one, other), carry) if chain.fused else (one, other, carry)
            position = self.add_shared_node("adder", NodeKind.CELL, inputs, cost)
            if chain.fused or chain.cell_has_luts:
                bits.append(self.add_shared_node("sum", NodeKind.CELL, (position,)))
            else:
                bits.append(self.add_xor(half, carry))
            carry = position
        return bits

    def add_comparator(self, left: Sequence[int], right: Sequence[int]) -> int:
        """Return ``left > right`` for unsigned operands of the same width."""
        variables = {bit >> 1 for bit in (*left, *right)} - {0}
        if len(variables) <= self.target.preferred_lut_inputs:
            result = 0
            for one, other in zip(left, right, strict=True):
                result = self.add_mux(self.add_xor(one, other), one, result)
            return result
        luts = len(left) * self.target.costs.comparator_bit
        cost = CellCost(luts, carries=len(left) / self.target.carry.cell_positions)
        # The comparator's own LUTs absorb inverters.
        inputs = tuple(2 * node for node in sorted(variables))
        return self.add_shared_node((*left, *right), NodeKind.CELL, inputs, cost)

    def add_lookup(self, entries: bytes, address: Sequence[int]) -> int:
        """Return ``entries[address]``, built from logic. Each entry is 0 or 1."""
        if 0 not in entries or 1 not in entries:
            return entries[0]
        top = (len(entries) - 1).bit_length() - 1
        lower, upper = entries[: 1 << top], entries[1 << top :]
        if lower.startswith(upper):
            return self.add_lookup(lower, address)
        if len(set(lower)) == len(set(upper)) == 1:
            return address[top] ^ lower[0]
        if top < self.target.preferred_lut_inputs:
            return self.add_shared_node(entries, NodeKind.ROM_GATE, tuple(address[: top + 1]))
        inputs = (address[top], self.add_lookup(upper, address), self.add_lookup(lower, address))
        return self.add_shared_node("mux", NodeKind.ROM_GATE, inputs)
