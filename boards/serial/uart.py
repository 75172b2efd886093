"""A UART with eight data bits, no parity and one stop bit."""

import math
from typing import Any

from amaranth.hdl import Cat, Module, Signal
from amaranth.lib import cdc, stream, wiring


class BaudGenerator:
    """A phase accumulator that pulses ``strobe`` once per bit. The period may be fractional."""

    def __init__(self, m: Module, cycles_per_bit: float) -> None:
        # Eight fractional bits keep the rate error within 0.2%.
        self.phase = Signal(math.ceil(math.log2(cycles_per_bit)) + 8)
        self.modulus = 1 << len(self.phase)
        self.increment = round(self.modulus / cycles_per_bit)
        self.strobe = Signal()
        m.d.sync += Cat(self.phase, self.strobe).eq(self.phase + self.increment)


class UartReceiver(wiring.Component):  # type: ignore[misc]
    """Outputs each byte received on ``line`` for one cycle, at the center of its stop bit."""

    def __init__(self, cycles_per_bit: float) -> None:
        self.cycles_per_bit = cycles_per_bit
        output = stream.Signature(8, always_ready=True)
        super().__init__({"line": wiring.In(1, init=1), "output": wiring.Out(output)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        line, bits_left = Signal(init=1), Signal(range(8))
        m.submodules.synchronizer = cdc.FFSynchronizer(self.line, line, init=1)
        baud, byte = BaudGenerator(m, self.cycles_per_bit), self.output.payload
        m.d.sync += self.output.valid.eq(0)
        with m.FSM():
            with m.State("idle"):
                # Half a bit, less the two cycles of latency before a strobe takes effect.
                half_bit = baud.modulus // 2 + 2 * baud.increment
                m.d.sync += [baud.phase.eq(half_bit), baud.strobe.eq(0)]
                with m.If(~line):
                    m.next = "start"
            with m.State("start"):
                with m.If(line):
                    m.next = "idle"
                with m.Elif(baud.strobe):
                    m.next = "data"
            with m.State("data"), m.If(baud.strobe):
                m.d.sync += [byte.eq(Cat(byte[1:], line)), bits_left.eq(bits_left - 1)]
                with m.If(bits_left == 1):
                    m.next = "stop"
            with m.State("stop"), m.If(baud.strobe):
                m.d.sync += self.output.valid.eq(1)
                m.next = "idle"
        return m


class UartTransmitter(wiring.Component):  # type: ignore[misc]
    """Transmits the bytes of ``input`` on ``line``, back to back if they arrive in time."""

    def __init__(self, cycles_per_bit: float) -> None:
        self.cycles_per_bit = cycles_per_bit
        super().__init__({"input": wiring.In(stream.Signature(8)), "line": wiring.Out(1, init=1)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        baud, bits, busy = BaudGenerator(m, self.cycles_per_bit), Signal(10), Signal()
        m.d.comb += self.input.ready.eq(~busy)
        with m.If(~busy):
            m.d.sync += [bits.eq(Cat(0, self.input.payload, 1)), busy.eq(self.input.valid)]
        with m.Elif(baud.strobe):
            # Zeros are shifted in after the stop bit, so an empty register marks the end.
            m.d.sync += [Cat(self.line, bits).eq(bits), busy.eq(bits[1:].any())]
        return m
