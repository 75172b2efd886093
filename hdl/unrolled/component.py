"""The unrolled engine as an Amaranth component."""

from collections.abc import Sequence
from typing import Any

from amaranth.hdl import Cat, Module, Mux, Signal
from amaranth.lib import wiring

from binsum.hdl.interface import Interface
from binsum.hdl.netlist.cells import Cell
from binsum.hdl.netlist.emission import NetlistEmitter
from binsum.hdl.netlist.pipeline import Pipeline
from binsum.hdl.primitives.framing import make_stream_members
from binsum.hdl.targets import Target


class UnrolledComponent(wiring.Component):  # type: ignore[misc]
    """``cells`` between two streams, in the ``sync`` domain.

    It accepts a sample in every cycle in which its output is empty or accepted, and outputs the
    result ``latency`` cycles later. With a latency of 0, the handshake is combinational.
    Its members are those of ``make_stream_members``; ``input_last`` is ignored.
    """

    def __init__(
        self,
        ports: Interface,
        target: Target,
        cells: Sequence[Cell],
        pipeline: Pipeline,
        output_literals: Sequence[int],
        score_literals: Sequence[int],
        flag_literal: int,
    ) -> None:
        self.ports, self.target, self.cells, self.pipeline = ports, target, cells, pipeline
        self.output_literals, self.score_literals = output_literals, score_literals
        self.flag_literal, self.latency = flag_literal, ports.latency
        super().__init__(make_stream_members(ports))

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        self._emit_handshake(m)
        m.d.comb += self.output_last.eq(1)
        fields = self.ports.input.fields
        bit_indices = (field.lsb + offset for field in fields for offset in range(field.bits))
        inputs = {net: self.input.payload[index] for net, index in enumerate(bit_indices, 1)}
        literals = [*self.output_literals, *self.score_literals, self.flag_literal]
        *bits, flag = NetlistEmitter(m, self.target, self.input.ready).emit_cells(
            self.cells, self.pipeline, inputs, literals
        )
        m.d.comb += self.output.payload.eq(Cat(bits[: len(self.output_literals)]))
        if self.ports.score_signal:
            m.d.comb += self.scores.eq(Cat(bits[len(self.output_literals) :]))
        if self.ports.out_of_range:
            m.d.comb += self.out_of_range.eq(flag)
        return m

    def _emit_handshake(self, m: Module) -> None:
        if not self.latency:
            m.d.comb += self.input.ready.eq(self.output.ready)
            m.d.comb += self.output.valid.eq(self.input.valid)
            return
        # All stages share one enable, which costs one LUT however deep the pipeline is.
        earlier = [Signal(name=f"_valid{stage}") for stage in range(1, self.latency)]
        valid = Cat(earlier, self.output.valid)
        shifted = Cat(self.input.valid, earlier)
        m.d.sync += valid.eq(Mux(self.input.ready, shifted, valid))
        m.d.comb += self.input.ready.eq(self.output.ready | ~self.output.valid)
