"""The hardware encoder and decoder for the packets of ``protocol``."""

from typing import Any

from amaranth.hdl import Module, Mux, Signal
from amaranth.lib import stream, wiring
from amaranth.lib.crc.catalog import CRC32_ETHERNET

from binsum.boards.serial.protocol import CHECKSUM_BYTES, END, ESCAPE, ESCAPED_END, ESCAPED_ESCAPE


class PacketDecoder(wiring.Component):  # type: ignore[misc]
    """Outputs a packet's unescaped bytes, checksum included, with a latency of one cycle.

    After the last byte ``end`` is high for one cycle, in which ``crc_valid`` is the CRC's result.
    """

    def __init__(self) -> None:
        byte_stream = stream.Signature(8, always_ready=True)
        flags = {"end": wiring.Out(1), "crc_valid": wiring.Out(1)}
        super().__init__(
            {"input": wiring.In(byte_stream), "output": wiring.Out(byte_stream), **flags}
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.crc = crc = CRC32_ETHERNET(data_width=8).create()
        byte, valid, escaped = self.input.payload, self.input.valid, Signal()
        with m.If(valid):
            m.d.sync += escaped.eq(byte == ESCAPE)
        m.d.sync += [
            self.output.payload.eq(Mux(escaped, Mux(byte == ESCAPED_END, END, ESCAPE), byte)),
            self.output.valid.eq(valid & (byte != END) & (byte != ESCAPE)),
            self.end.eq(valid & (byte == END)),
            self.crc_valid.eq(crc.match_detected),
        ]
        m.d.comb += [
            crc.start.eq(self.end),
            crc.data.eq(self.output.payload),
            crc.valid.eq(self.output.valid),
        ]
        return m


class PacketEncoder(wiring.Component):  # type: ignore[misc]
    """Frames the bytes of ``input`` as a packet, which ends with the byte marked by ``last``."""

    def __init__(self) -> None:
        byte_stream = stream.Signature(8)
        super().__init__(
            {
                "input": wiring.In(byte_stream),
                "last": wiring.In(1),
                "output": wiring.Out(byte_stream),
            }
        )

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        m.submodules.crc = crc = CRC32_ETHERNET(data_width=8).create()
        # The output register. Only a delimiter is never escaped.
        byte, full, delimiter, escaped = Signal(8), Signal(), Signal(), Signal()
        needs_escape = ~delimiter & ((byte == END) | (byte == ESCAPE))
        escape_code = Mux(byte == END, ESCAPED_END, ESCAPED_ESCAPE)
        m.d.comb += [
            self.output.payload.eq(Mux(needs_escape, Mux(escaped, escape_code, ESCAPE), byte)),
            self.output.valid.eq(full),
            crc.data.eq(byte),
        ]
        with m.If(full & self.output.ready):
            m.d.sync += [escaped.eq(needs_escape & ~escaped), full.eq(needs_escape & ~escaped)]

        index = Signal(range(CHECKSUM_BYTES))
        m.d.sync += [crc.valid.eq(0), crc.start.eq(0)]
        with m.FSM():
            with m.State("start"), m.If(~full & self.input.valid):
                m.d.sync += [byte.eq(END), delimiter.eq(1), full.eq(1), crc.start.eq(1)]
                m.next = "payload"
            with m.State("payload"):
                m.d.comb += self.input.ready.eq(~full)
                with m.If(~full & self.input.valid):
                    m.d.sync += [byte.eq(self.input.payload), delimiter.eq(0), full.eq(1)]
                    m.d.sync += crc.valid.eq(1)
                    with m.If(self.last):
                        m.next = "checksum"
            with m.State("checksum"), m.If(~full):
                m.d.sync += [byte.eq(crc.crc.word_select(index, 8)), full.eq(1)]
                m.d.sync += index.eq(index + 1)
                with m.If(index == CHECKSUM_BYTES - 1):
                    m.next = "end"
            with m.State("end"), m.If(~full):
                m.d.sync += [byte.eq(END), delimiter.eq(1), full.eq(1)]
                m.next = "start"
        return m
