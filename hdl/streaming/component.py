"""The streaming engine as an Amaranth component."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import wiring

from binsum.hdl.interface import Interface
from binsum.hdl.primitives.framing import FrameCounter, make_stream_members
from binsum.hdl.resources import Resources
from binsum.hdl.streaming.datapath import StreamDatapath
from binsum.hdl.streaming.emission import StreamEmitter
from binsum.hdl.streaming.parts import LogicBlock

HANDSHAKE_RESOURCES = Resources(luts=14, flip_flops=4)


class StreamOutputs(NamedTuple):
    """The literals of the output port, the scores and the out-of-range flag, and their timing.

    ``received`` is 1 in the cycle of a frame's last beat, and ``due`` one cycle before its output.
    Up to ``frames_in_flight`` frames are between the two.
    """

    payload: Sequence[int]
    scores: Sequence[int]
    flag: int
    received: int
    due: int
    frames_in_flight: int


class StreamingComponent(wiring.Component):  # type: ignore[misc]
    """``datapath`` with the members of ``make_stream_members``, in the ``sync`` domain.

    All parts share one enable: within a frame they advance with each beat, and between frames in
    every cycle. A frame can start whenever the control schedule does: an interval after the
    previous frame, or as soon as all outputs have been computed.
    """

    def __init__(
        self,
        ports: Interface,
        datapath: StreamDatapath,
        decoder: LogicBlock,
        outputs: StreamOutputs,
    ) -> None:
        self.ports, self.datapath, self.decoder, self.outputs = ports, datapath, decoder, outputs
        super().__init__(make_stream_members(ports))

    def elaborate(self, platform: Any) -> Module:
        m, outputs = Module(), self.outputs
        m.submodules.framing = framing = FrameCounter(self.ports.input.beats)
        enable, restart, free, receiving = (
            Signal(name=name) for name in ("enable", "restart", "free", "receiving")
        )
        emitter = StreamEmitter(
            m, self.datapath, self.input.payload, enable=enable, restart=restart
        )
        emitter.emit_parts(self.decoder)

        # Whether each of the last frames had the expected length and has not been output yet.
        pending = Signal(outputs.frames_in_flight)
        has_output = emitter.get_bit(outputs.due) & pending[-1]
        remaining = Cat(pending[:-1], pending[-1] & ~has_output)
        shifted = Cat(framing.complete, pending[:-1])
        following = Mux(emitter.get_bit(outputs.received), shifted, remaining)
        m.d.sync += [
            pending.eq(Mux(enable, following, pending)),
            self.output.valid.eq(~free | (enable & has_output)),
        ]
        m.d.comb += [
            free.eq(self.output.ready | ~self.output.valid),
            receiving.eq(framing.index.any()),
            enable.eq(free & (self.input.valid | ~receiving)),
            restart.eq(~receiving & ~framing.keep & ~pending.any()),
            self.input.ready.eq(free & (receiving | emitter.get_bit(self.datapath.control.starts))),
            framing.accepted.eq(self.input.valid & self.input.ready),
            framing.last.eq(self.input_last),
            self.frame_error.eq(framing.error),
            self.output.payload.eq(emitter.get_bits(outputs.payload)),
            self.output_last.eq(1),
        ]
        if self.ports.score_signal:
            m.d.comb += self.scores.eq(emitter.get_bits(outputs.scores))
        if self.ports.out_of_range:
            m.d.comb += self.out_of_range.eq(emitter.get_bit(outputs.flag))
        return m
