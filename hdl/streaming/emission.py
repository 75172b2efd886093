"""Emission of a streaming engine's parts and control schedule as Amaranth statements."""

from collections.abc import Collection, Iterable, Sequence
from itertools import count
from typing import assert_never

from amaranth.hdl import Cat, Const, Module, Mux, Signal, Value

from binsum.hdl.netlist.emission import NetlistEmitter
from binsum.hdl.primitives.counter import ModuloCounter
from binsum.hdl.primitives.memory import MemoryPort
from binsum.hdl.streaming.datapath import StreamDatapath
from binsum.hdl.streaming.parts import (
    Accumulator,
    Connections,
    DelayLine,
    EventCounter,
    Fifo,
    LogicBlock,
    PaddingMask,
    StreamPart,
    WeightRom,
)

# Amaranth is slow to slice a wide word. This one fills the memories of every family.
WORD_BITS = 288


class StreamEmitter:
    """Adds parts to ``m``. Registers load with ``enable``, and ``restart`` rewinds the schedule."""

    def __init__(
        self, m: Module, datapath: StreamDatapath, payload: Signal, *, enable: Value, restart: Value
    ) -> None:
        self.m, self.datapath, self.enable, self.restart = m, datapath, enable, restart
        self.netlist_emitter = NetlistEmitter(m, datapath.target, enable)
        self.nets: dict[int, Value] = dict(enumerate([Const(0, 1), *payload]))
        self.numbers = count()

    def get_bit(self, literal: int) -> Value:
        return ~self.nets[literal >> 1] if literal & 1 else self.nets[literal >> 1]

    def get_bits(self, literals: Iterable[int]) -> Value:
        return Cat(map(self.get_bit, literals))

    def emit_parts(self, decoder: LogicBlock) -> None:
        self._emit_control(decoder)
        parts = [part for _, part in self.datapath.parts]
        # These can drive earlier parts, so their output signals are defined first.
        ends: dict[StreamPart, list[Signal]] = {}
        for part in parts:
            if isinstance(part, DelayLine) and part.length:
                ends[part] = [
                    self._define_bits("line", word) for word in _split_into_words(part.wires)
                ]
            elif isinstance(part, Accumulator):
                ends[part] = [self._define_bits("accumulator", part.reduction.bits)]
        for part in parts:
            match part:
                case LogicBlock():
                    self.nets |= {bit >> 1: value for bit, value in self._emit_logic(part).items()}
                case DelayLine(length=0):
                    self.nets |= {new >> 1: self.get_bit(old) for new, old in part.wires.items()}
                case DelayLine():
                    self._emit_delay_line(part, ends[part])
                case PaddingMask():
                    self._emit_mask(part)
                case EventCounter():
                    register = self._define_bits("count", part.bits, start=part.start)
                    ModuloCounter(part.length).emit_logic(
                        self.m, register, self._get_enable(part.enable), restart=self.restart
                    )
                case Fifo():
                    self._emit_fifo(part)
                case WeightRom():
                    self._emit_rom(part)
                case Accumulator():
                    self._emit_accumulator(part, *ends[part])
                case _:
                    assert_never(part)

    def _emit_control(self, decoder: LogicBlock) -> None:
        control = self.datapath.control
        controls = {
            literal: self._define_bits("control", [literal], start=int(table[0] == 1))
            for literal, table in control.tables.items()
        }
        column = self._define_bits("column", control.column, start=0)
        row = self._define_bits("row", control.row, start=0)
        row_ends, frame_ends = self.get_bit(control.row_ends), self.get_bit(control.ends)
        ModuloCounter(control.radix).emit_logic(
            self.m, column, self.enable, wrap=row_ends, restart=self.restart
        )
        ModuloCounter(control.row_count).emit_logic(
            self.m, row, self.enable & row_ends, wrap=frame_ends, restart=self.restart
        )
        for literal, value in self._emit_logic(decoder).items():
            register = controls[literal]
            loaded = Mux(self.enable, value[:1], register)
            self.m.d.sync += register.eq(Mux(self.restart, register.init, loaded))

    def _emit_logic(self, logic: LogicBlock) -> dict[int, Value]:
        results = [*logic.wires.values()]
        read = {bit >> 1 for cell in logic.cells for bit in cell.get_input_literals()}
        read |= {bit >> 1 for bit in results}
        inputs = {net: self.nets[net] for net in sorted(read) if net and net in self.nets}
        values = self.netlist_emitter.emit_cells(logic.cells, logic.pipeline, inputs, results)
        return dict(zip(logic.wires, values, strict=True))

    def _emit_delay_line(self, line: DelayLine, ends: Sequence[Signal]) -> None:
        enable = self._get_enable(line.enable)
        if line.ram:
            # Each word is written where the previous one was read, so the addresses never collide.
            reading = Signal(range(line.length), name=self._make_name("read_address"))
            writing = Signal(
                len(reading), init=line.length - 1, name=self._make_name("write_address")
            )
            ModuloCounter(line.length).emit_logic(self.m, reading, enable)
            self._emit_register(writing, enable, reading)
        for word, end in zip(_split_into_words(line.wires), ends, strict=True):
            value = self.get_bits(word.values())
            if line.ram:
                ports = MemoryPort(writing, enable), MemoryPort(reading, enable)
                value = line.ram.emit_memory(self.m, self._make_name("memory"), value, *ports)
            for _ in range(0 if line.ram else line.length):
                register = Signal(len(word), name=self._make_name("shift"), reset_less=True)
                value = self._emit_register(register, enable, value)
            self.m.d.comb += end.eq(value)

    def _emit_mask(self, mask: PaddingMask) -> None:
        padding = Const(
            sum(bit << bit_index for bit_index, bit in enumerate(mask.padding)), len(mask.wires)
        )
        value = Mux(self.get_bits(mask.inside).all(), self.get_bits(mask.wires.values()), padding)
        self._emit_register(self._define_bits("tap", [*mask.wires]), self.enable, value)

    def _emit_fifo(self, fifo: Fifo) -> None:
        writer, reader = (
            MemoryPort(self.get_bits(counter.bits), self._get_enable(counter.enable))
            for counter in (fifo.writer, fifo.reader)
        )
        for word in _split_into_words(fifo.wires):
            data = self.get_bits(word.values())
            value = fifo.ram.emit_memory(self.m, self._make_name("memory"), data, writer, reader)
            self.m.d.comb += self._define_bits("fifo_data", word).eq(value)

    def _emit_rom(self, weights: WeightRom) -> None:
        port = MemoryPort(self.get_bits(weights.reader.bits), self.enable)
        for start in range(0, len(weights.bits), WORD_BITS):
            indices = slice(start, start + WORD_BITS)
            value = weights.rom.emit_memory(self.m, self._make_name("memory"), port, indices)
            self.m.d.comb += self._define_bits("weights", weights.bits[indices]).eq(value)

    def _emit_accumulator(self, accumulator: Accumulator, register: Signal) -> None:
        reduction, first = accumulator.reduction, self.get_bit(accumulator.first)
        addend, previous = self.get_bits(reduction.addend), self.get_bits(accumulator.previous)
        if reduction.operation == "maximum":
            value = Mux(first | (addend > previous), addend, previous)
        else:
            value = addend + Mux(first, Const(reduction.start, len(previous)), previous)
        self._emit_register(register, self._get_enable(accumulator.enable), value)

    def _define_bits(
        self, name: str, literals: Collection[int], start: int | None = None
    ) -> Signal:
        """Return a new signal whose bits are ``literals``. It has a reset only with a ``start``."""
        signal = Signal(
            len(literals), name=self._make_name(name), init=start or 0, reset_less=start is None
        )
        self.nets |= {literal >> 1: signal[bit_index] for bit_index, literal in enumerate(literals)}
        return signal

    def _get_enable(self, literal: int) -> Value:
        return self.enable if literal == 1 else self.enable & self.get_bit(literal)

    def _emit_register(self, register: Signal, enable: Value, value: Value) -> Signal:
        self.m.d.sync += register.eq(Mux(enable, value[: len(register)], register))
        return register

    def _make_name(self, name: str) -> str:
        return f"{name}{next(self.numbers)}"


def _split_into_words(wires: Connections) -> list[Connections]:
    items = [*wires.items()]
    return [dict(items[start : start + WORD_BITS]) for start in range(0, len(items), WORD_BITS)]
