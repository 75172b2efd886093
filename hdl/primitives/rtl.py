"""Sequential primitives on buses: one description gives both a circuit and its area."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
from amaranth.hdl import EnableInserter, Module, Shape, Signal, Value
from numpy.typing import NDArray

from binsum.hdl.primitives.bus import (
    Bus,
    build_bus_mux,
    build_equality,
    build_selector,
    make_constant_bus,
)
from binsum.hdl.primitives.counter import ModuloCounter
from binsum.hdl.primitives.gate_graph import CellCost, GateGraph, NodeKind
from binsum.hdl.primitives.memory import MemoryPort, Ram, Rom
from binsum.hdl.resources import Resources
from binsum.hdl.targets import Target

# The widest Amaranth memory that holds part of a ROM. It fills the block RAMs of every family.
MAX_ROM_WORD_BITS = 7 * 288


class RtlBuilder:
    """Collects a circuit in the ``sync`` domain, to be estimated or emitted once.

    Each primitive records its cells in ``graph``, and the statements that would emit it. All
    registers and memories hold their state while the input ``stall`` is 1. Signal names start with
    ``prefix``.
    """

    def __init__(self, target: Target) -> None:
        self.target, self.graph = target, GateGraph(target)
        self.prefix = ""
        self.parameter_bits = 0
        self._inputs: Mapping[str, Value] = {}
        self._emitters: list[Callable[[Module], None]] = []
        self._numbers = count()
        self.stall = self.add_input("stall", 1)
        self._enable, self._reset = self.stall.bits[0] ^ 1, self.graph.add_node(NodeKind.CELL)

    def add_input(self, name: str, width: int = 1) -> Bus:
        bits = [self.graph.add_node(NodeKind.CELL) for _ in range(width)]
        return Bus(self.graph, bits, False, lambda: self._inputs[name])

    def add_wire(self, name: str, source: Bus, shape: Shape | None = None) -> Bus:
        """Name ``source``, converted to ``shape``. Amaranth duplicates an unnamed expression."""
        if shape is None and source.constant is not None:
            return source
        width, signed = (shape.width, shape.signed) if shape else (len(source), source.signed)
        wire = self._make_signal(name, source.extend_bits(width), signed, reset=True)
        self._add_assignment("comb", wire, source)
        return wire

    def add_delay(self, name: str, source: Bus, cycles: int = 1, *, reset: bool = False) -> Bus:
        """Return ``source`` delayed by ``cycles``. A constant needs no registers."""
        add_flip_flop, reset_bit = self.graph.add_flip_flop, self._reset if reset else 0
        for _ in range(cycles if source.constant is None else 0):
            bits = [add_flip_flop(bit, self._enable, reset_bit) for bit in source.bits]
            register = self._make_signal(name, bits, source.signed, reset=reset)
            self._add_assignment("sync", register, source)
            source = register
        return source

    def add_register(
        self, name: str, width: int = 1, *, signed: bool = False, reset: bool = True
    ) -> Bus:
        """Return a register that can feed its own input, which ``drive_register`` then gives."""
        inputs = (0, self._enable, self._reset if reset else 0)
        bits = [self.graph.add_node(NodeKind.FLIP_FLOP, inputs) for _ in range(width)]
        return self._make_signal(name, bits, signed, reset=reset)

    def drive_register(self, register: Bus, source: Bus, enable: Bus | None = None) -> None:
        graph = self.graph
        enable_bit = self._enable if enable is None else self._gate_enable(enable)
        for bit, data in zip(register.bits, source.extend_bits(len(register)), strict=True):
            node = graph.nodes[bit >> 1]
            node.inputs = graph.infer_reset(data, enable_bit, node.inputs[2])
        loaded = source if enable is None else build_bus_mux(enable, source, register)
        self._add_assignment("sync", register, loaded)

    def add_counter(self, name: str, length: int, enable: Bus) -> tuple[Bus, Bus]:
        """Return a count of enabled cycles modulo ``length``, and whether it wraps in this one."""
        if length == 1:
            return make_constant_bus(self.graph, 0), enable
        counter = ModuloCounter(length)
        bits = self._add_macro(counter.estimate_resources(self.target), counter.width, enable.bits)
        register = self._make_signal(name, bits, False, reset=True)
        wraps = self.add_wire(f"{name}_wraps", enable & build_equality(register, length - 1))
        self.graph.nodes[bits[0] >> 1].inputs += tuple(wraps.bits)
        self._emitters.append(
            lambda m: counter.emit_logic(m, register.value, enable.value, wrap=wraps.value)
        )
        return register, wraps

    def add_ram(
        self,
        name: str,
        depth: int,
        data: Bus,
        *,
        enable: Bus,
        write_address: Bus,
        read_address: Bus,
    ) -> Bus:
        """Return the word at ``read_address``, one cycle later. ``enable`` writes ``data``."""
        graph, ram = self.graph, Ram.for_target(self.target, depth, len(data))
        address_bits = (ram.depth - 1).bit_length()
        write, read = write_address[:address_bits], read_address[:address_bits]
        if ram.mapping.style == "logic":
            words = []
            for address in range(ram.depth):
                load = self._gate_enable(enable & build_equality(write, address))
                bits = [graph.add_flip_flop(bit, load, 0) for bit in data.bits]
                words.append(Bus(graph, bits, False, Signal))
            selected = build_selector(words, read).bits
            bits = [graph.add_flip_flop(bit, self._enable, 0) for bit in selected]
        else:
            inputs = (*data.bits, *write.bits, *read.bits, self._gate_enable(enable))
            bits = self._add_macro(ram.mapping.resources, len(data), inputs)
        output = self._make_signal(f"{name}_data", bits, False, reset=True)
        submodule = self._make_name(name)

        def emit_ram(m: Module) -> None:
            ports = MemoryPort(write_address.value, enable.value), MemoryPort(read_address.value)
            m.d.comb += output.value.eq(ram.emit_memory(m, submodule, data.value, *ports))

        self._emitters.append(emit_ram)
        return output

    def add_rom(self, name: str, contents: NDArray[np.bool_], address: Bus) -> list[Bus]:
        """Return ``contents[:, address]`` one cycle later, in parts of ``MAX_ROM_WORD_BITS``."""
        graph, rom = self.graph, Rom.for_target(self.target, contents)
        self.parameter_bits += contents.size
        if rom.mapping.style == "logic":
            address_bits = address.extend_bits((contents.shape[1] - 1).bit_length())
            lookups = (graph.add_lookup(row.tobytes(), address_bits) for row in contents)
            bits = [graph.add_flip_flop(bit, self._enable, 0) for bit in lookups]
        else:
            bits = self._add_macro(rom.mapping.resources, len(contents), address.bits)

        def add_part(start: int) -> Bus:
            indices, submodule = slice(start, start + MAX_ROM_WORD_BITS), self._make_name(name)
            output = self._make_signal(f"{name}_data", bits[indices], False, reset=True)

            def emit_part(m: Module) -> None:
                data = rom.emit_memory(m, submodule, MemoryPort(address.value), indices)
                m.d.comb += output.value.eq(data)

            self._emitters.append(emit_part)
            return output

        return [add_part(start) for start in range(0, len(bits), MAX_ROM_WORD_BITS)]

    def emit_circuit(self, inputs: Mapping[str, Value]) -> Any:
        """Return the circuit as an elaboratable. After this, each bus has its ``value``."""
        self._inputs, m = inputs, Module()
        for emit in self._emitters:
            emit(m)
        return EnableInserter(~inputs["stall"])(m)

    def _add_macro(self, resources: Resources, width: int, inputs: Iterable[int]) -> list[int]:
        """Return the ``width`` output bits of a primitive that states its own ``resources``."""
        cell = self.graph.add_node(NodeKind.CELL, tuple(inputs), CellCost(**vars(resources)))
        return [self.graph.add_node(NodeKind.CELL, (cell,)) for _ in range(width)]

    def _gate_enable(self, enable: Bus) -> int:
        return self.graph.add_and(enable.bits[0], self._enable)

    def _add_assignment(self, domain: str, target: Bus, source: Bus) -> None:
        def emit_assignment(m: Module) -> None:
            m.d[domain] += target.value.eq(source.value)

        self._emitters.append(emit_assignment)

    def _make_signal(self, name: str, bits: Sequence[int], signed: bool, *, reset: bool) -> Bus:
        name = self._make_name(name)

        def build_signal() -> Signal:
            return Signal(Shape(len(bits), signed), name=name, reset_less=not reset)

        return Bus(self.graph, bits, signed, build_signal)

    def _make_name(self, name: str) -> str:
        return f"{self.prefix}{name}_{next(self._numbers)}"
