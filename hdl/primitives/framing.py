"""The stream ports of an engine, and frames of several beats."""

from typing import Any

from amaranth.hdl import Module, Mux, Signal
from amaranth.lib import stream, wiring

from binsum.hdl.interface import Interface
from binsum.hdl.primitives.counter import ModuloCounter
from binsum.hdl.resources import Resources
from binsum.hdl.schedule import MAX_PORT_BITS
from binsum.hdl.targets import Target
from binsum.support.errors import BinsumError


def make_stream_members(interface: Interface) -> dict[str, Any]:
    """Return the members of an engine's component.

    ``input`` and ``output`` are streams of beats with the layouts in ``interface``. ``input_last``
    and ``output_last`` mark each frame's last beat. An input of several beats adds ``frame_error``,
    and a class output adds ``scores``, which is valid with the class. Input fields with ranges add
    ``out_of_range``, which is valid with every output beat.
    """
    for side, port in (("input", interface.input), ("scores", interface.scores)):
        if port.width > MAX_PORT_BITS:
            raise BinsumError(
                f"The design needs {port.width:,} bits for its {side}, and a port can have "
                f"{MAX_PORT_BITS:,}. Use a longer --interval, or fewer or narrower fields there."
            )
    ports = {
        "input": wiring.In(stream.Signature(interface.input.width)),
        "input_last": wiring.In(1),
        "output": wiring.Out(stream.Signature(interface.output.width)),
        "output_last": wiring.Out(1),
    }
    if interface.input.beats > 1:
        ports["frame_error"] = wiring.Out(1)
    if interface.score_signal:
        ports["scores"] = wiring.Out(interface.score_signal.width)
    if interface.out_of_range:
        ports["out_of_range"] = wiring.Out(1)
    return ports


class FrameCounter(wiring.Component):  # type: ignore[misc]
    """Counts the beats of frames that should have ``beats`` each. With 1, ``last`` is ignored.

    Members
    -------
    accepted, last : ``In(1)``
        A beat is accepted in this cycle, and its ``tlast``.
    index : ``Out(range(beats))``
        The next beat's index in its frame, from a register.
    keep : ``Out(1)``
        This cycle's beat is one of the first ``beats`` of its frame.
    complete : ``Out(1)``
        This cycle's beat ends a frame of the expected length.
    error : ``Out(1)``
        One pulse for each frame of another length, a cycle after the beat that shows it.
    """

    def __init__(self, beats: int) -> None:
        self.beats = beats
        inputs = dict.fromkeys(("accepted", "last"), wiring.In(1))
        outputs = dict.fromkeys(("keep", "complete", "error"), wiring.Out(1))
        super().__init__({**inputs, **outputs, "index": wiring.Out(range(max(beats, 2)))})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        if self.beats == 1:
            m.d.comb += [self.keep.eq(self.accepted), self.complete.eq(self.accepted)]
            return m
        final, skipping = Signal(), Signal()
        m.d.comb += self.keep.eq(self.accepted & ~skipping)
        m.d.comb += self.complete.eq(self.keep & final & self.last)
        m.d.sync += self.error.eq(self.keep & (final ^ self.last))
        with m.If(self.accepted):
            ends_frame = self.last | final | skipping
            m.d.sync += [
                self.index.eq(Mux(ends_frame, 0, self.index + 1)),
                final.eq(~ends_frame & (self.index == self.beats - 2)),
                skipping.eq(ends_frame & ~self.last),
            ]
        return m


def estimate_frame_counter(target: Target, beats: int) -> Resources:
    """Return the cells of a ``FrameCounter(beats)``."""
    if beats == 1:
        return Resources()
    # The index counter, and a LUT and a flip-flop for each of final, skipping and error.
    return ModuloCounter(beats).estimate_resources(target) + Resources(luts=3, flip_flops=3)
