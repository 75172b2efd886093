"""The rate limiter as an Amaranth component."""

from typing import Any

from amaranth.hdl import Cat, Const, Module, Signal, Value
from amaranth.lib import wiring

from binsum.hdl.engine import Engine
from binsum.hdl.interface import Interface
from binsum.hdl.primitives.framing import FrameCounter, make_stream_members


class RateLimiter(wiring.Component):  # type: ignore[misc]
    """``engine`` behind the stream members of ``ports``, in the ``sync`` domain."""

    def __init__(self, engine: Engine, ports: Interface) -> None:
        self.engine, self.ports = engine, ports
        super().__init__(make_stream_members(ports))

    def elaborate(self, platform: Any) -> Module:
        m, beats = Module(), self.ports.input.beats
        m.submodules.inner = inner = self.engine.component()
        m.submodules.framing = framing = FrameCounter(beats)
        wiring.connect(m, inner.output, wiring.flipped(self.output))
        m.d.comb += self.output_last.eq(inner.output_last)
        if self.ports.score_signal:
            m.d.comb += self.scores.eq(inner.scores)
        if self.ports.out_of_range:
            m.d.comb += self.out_of_range.eq(inner.out_of_range)
        if beats > 1:
            m.d.comb += self.frame_error.eq(framing.error)

        allowed = self._emit_timer(m, framing)
        m.d.comb += [
            self.input.ready.eq(allowed & inner.input.ready),
            framing.accepted.eq(self.input.valid & self.input.ready),
            framing.last.eq(self.input_last),
            inner.input_last.eq(self.input_last),
        ]
        valid, payload = self.input.valid & allowed, self.input.payload
        if self.engine.ports.input != self.ports.input:
            valid, payload = framing.complete, self._emit_deserializer(m, framing)
        m.d.comb += [inner.input.valid.eq(valid), inner.input.payload.eq(payload)]
        return m

    def _emit_timer(self, m: Module, framing: FrameCounter) -> Value:
        """Return whether a frame is in progress, or the last one started an interval ago."""
        interval = self.ports.interval
        if interval == self.ports.input.beats:
            return Const(1)
        starts_frame = framing.keep & (framing.index == 0)
        # The timer counts up until its top bit falls.
        timer = Signal((interval - 1).bit_length() + 1)
        with m.If(starts_frame):
            m.d.sync += timer.eq(1 - interval)
        with m.Elif(timer[-1]):
            m.d.sync += timer.eq(timer + 1)
        return ~timer[-1] | (framing.index != 0)

    def _emit_deserializer(self, m: Module, framing: FrameCounter) -> Value:
        """Return all fields in order. They are valid while a frame's last beat is presented."""
        port, payload = self.ports.input, self.input.payload
        beats = {port.beats - 1: payload}
        for beat in sorted({field.beat for field in port.fields} - beats.keys()):
            beats[beat] = Signal(len(payload), name=f"beat{beat}", reset_less=True)
            with m.If(framing.index == beat):
                m.d.sync += beats[beat].eq(payload)
        return Cat(beats[field.beat][field.lsb : field.lsb + field.bits] for field in port.fields)
