"""The out-of-range flag of a folded engine: a check of each beat, and a queue of the results."""

from dataclasses import dataclass
from typing import Self

from amaranth.hdl import Module, Value

from binsum.hdl.cost_model import RANGE_CHECK_TAG
from binsum.hdl.folded.datapath import InputFrame
from binsum.hdl.interface import Interface, Port
from binsum.hdl.mapping.range_check import build_range_check
from binsum.hdl.netlist.cells import Cell
from binsum.hdl.netlist.emission import NetlistEmitter
from binsum.hdl.netlist.netlist import Netlist
from binsum.hdl.netlist.pipeline import Pipeline, cut_pipeline
from binsum.hdl.primitives.bus import Bus, build_selector, concatenate_buses, make_constant_bus
from binsum.hdl.primitives.rtl import RtlBuilder
from binsum.hdl.schedule import Schedule
from binsum.hdl.targets import Target


@dataclass(frozen=True)
class BeatCheck:
    """Pipelined ``cells`` whose literal ``violation`` is 1 for a beat with a field out of range."""

    cells: list[Cell]
    pipeline: Pipeline
    violation: int

    @classmethod
    def for_port(cls, port: Port, family: str, *, period: float, max_latency: int) -> Self | None:
        """Return the check for a clock ``period`` in nanoseconds, or None if it never fails."""
        schedule = Schedule(family, clock=1000 / period)
        netlist = Netlist(schedule.target, port.width)
        beat_index = netlist.add_inputs((port.beats - 1).bit_length())
        violation = build_range_check(netlist, port.fields, beats=port.beats, beat_index=beat_index)
        cells = netlist.find_live_cells([violation])
        pipeline = cut_pipeline(cells, schedule)
        if pipeline.latency > max_latency:
            pipeline = cut_pipeline(cells, Schedule(family, stages=max_latency))
        return cls(cells, pipeline, violation) if violation else None

    def emit_logic(
        self, m: Module, target: Target, payload: Value, beat_index: Value, *, enable: Value
    ) -> Value:
        """Return ``violation``, ``pipeline.latency`` cycles with ``enable`` after its beat."""
        inputs = dict(enumerate([*payload, *beat_index], 1))
        emitter = NetlistEmitter(m, target, enable)
        return emitter.emit_cells(self.cells, self.pipeline, inputs, [self.violation])[0]


def build_range_flag(
    rtl: RtlBuilder, check: BeatCheck | None, ports: Interface, frame: InputFrame, output_ends: Bus
) -> Bus:
    """Return the flag of the oldest sample in flight, which leaves with ``output_ends``.

    The result of ``check`` is the input ``violation`` of ``rtl``.
    """
    if check is None:
        return make_constant_bus(rtl.graph, 0)
    rtl.prefix, rtl.graph.tag = "range_", RANGE_CHECK_TAG
    flag, cycles = rtl.add_input("violation"), check.pipeline.latency
    complete = rtl.add_delay("complete", frame.complete, cycles, reset=True)
    if ports.input.beats > 1:
        keep = rtl.add_delay("keep", frame.keep, cycles, reset=True)
        frame_ends = rtl.add_delay("frame_ends", frame.accepted & frame.last, cycles, reset=True)
        earlier = rtl.add_register("earlier")
        flag = rtl.add_wire("flag", earlier | (keep & flag))
        rtl.drive_register(earlier, flag & ~frame_ends)
    # A shift register with the newest flag in bit 0. Frames end at least an interval apart.
    depth = -(-(ports.latency - cycles) // ports.interval)
    queue = rtl.add_register("queue", depth, reset=False)
    rtl.drive_register(queue, concatenate_buses(flag, queue)[:depth], complete)
    if depth == 1:
        return queue
    count = rtl.add_register("count", depth.bit_length())
    step = concatenate_buses(make_constant_bus(rtl.graph, 1), output_ends).as_signed()
    rtl.drive_register(count, count + step, complete ^ output_ends)
    oldest = build_selector([queue[max(index - 1, 0)] for index in range(depth + 1)], count)
    return rtl.add_wire("oldest", oldest)
