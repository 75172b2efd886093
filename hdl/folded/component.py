"""The folded engine between its two streams: its Amaranth component, and its cost."""

from collections.abc import Sequence
from typing import Any

from amaranth.hdl import Module, Shape, Signal
from amaranth.lib import wiring

from binsum.hdl.cost_model import CostAccumulator, CostTag
from binsum.hdl.folded.datapath import FoldedDatapath, InputFrame, RowResults, build_pipelined_tree
from binsum.hdl.folded.layers import FoldedLayer
from binsum.hdl.folded.range_flag import BeatCheck, build_range_flag
from binsum.hdl.interface import Interface
from binsum.hdl.netlist.area import add_netlist_costs
from binsum.hdl.primitives.bus import (
    Bus,
    build_bus_mux,
    build_nonzero,
    concatenate_buses,
    make_constant_bus,
)
from binsum.hdl.primitives.framing import FrameCounter, estimate_frame_counter, make_stream_members
from binsum.hdl.primitives.gate_area import add_graph_costs
from binsum.hdl.primitives.rtl import RtlBuilder
from binsum.hdl.resources import Resources
from binsum.hdl.targets import Target
from binsum.support.garbage_collection import pause_garbage_collection


class FoldedComponent(wiring.Component):  # type: ignore[misc]
    """``layers`` with the members of ``make_stream_members``, in the ``sync`` domain.

    An output beat that is not accepted is held, and the whole engine stalls until it is. No
    combinational path leads from one port to another.
    """

    def __init__(
        self,
        layers: Sequence[FoldedLayer],
        check: BeatCheck | None,
        ports: Interface,
        target: Target,
    ) -> None:
        self.layers, self.check, self.ports, self.target = layers, check, ports, target
        super().__init__(make_stream_members(ports))

    def elaborate(self, platform: Any) -> Module:
        m, rtl, stall = Module(), RtlBuilder(self.target), Signal()
        outputs = _build_engine(rtl, self.layers, self.check, self.ports)
        m.submodules.framing = framing = FrameCounter(self.ports.input.beats)
        inputs = {name: getattr(framing, name) for name in framing.signature.members}
        if self.check:
            inputs["violation"] = self.check.emit_logic(
                m, self.target, self.input.payload, framing.index, enable=~stall
            )
        m.submodules.core = rtl.emit_circuit(
            {**inputs, "stall": stall, "payload": self.input.payload}
        )
        m.d.comb += [
            self.input.ready.eq(outputs["ready"].value),
            framing.accepted.eq(self.input.valid & self.input.ready),
            framing.last.eq(self.input_last),
            self.output.valid.eq(outputs["valid"].value),
            self.output.payload.eq(outputs["payload"].value),
            self.output_last.eq(outputs["last"].value),
        ]
        m.d.sync += stall.eq(self.output.valid & ~self.output.ready)
        if self.ports.input.beats > 1:
            m.d.comb += self.frame_error.eq(framing.error)
        if self.ports.score_signal:
            m.d.comb += self.scores.eq(outputs["scores"].value)
        if self.ports.out_of_range:
            m.d.comb += self.out_of_range.eq(outputs["flag"].value)
        return m


@pause_garbage_collection()
def compute_folded_costs(
    layers: Sequence[FoldedLayer], check: BeatCheck | None, ports: Interface, target: Target
) -> CostAccumulator:
    """Return the cells of a ``FoldedComponent``, without elaborating it."""
    rtl, costs = RtlBuilder(target), CostAccumulator()
    outputs = _build_engine(rtl, layers, check, ports)
    if check:
        add_netlist_costs(costs, check.cells, [check.violation], check.pipeline, target)
    # Beside a class, the scores reach no port, and synthesis removes their registers.
    outputs.pop("scores", None)
    add_graph_costs(costs, rtl.graph, [bit for bus in outputs.values() for bit in bus.bits])
    stall_register = Resources(luts=1, flip_flops=1)
    control = estimate_frame_counter(target, ports.input.beats) + stall_register
    costs.add_resources(CostTag(None, "control"), control)
    costs.parameter_bits = rtl.parameter_bits
    return costs


def _build_engine(
    rtl: RtlBuilder, layers: Sequence[FoldedLayer], check: BeatCheck | None, ports: Interface
) -> dict[str, Bus]:
    """Return the engine's outputs: ready, valid, payload, last, and any scores and flag."""
    beats = ports.input.beats
    frame = InputFrame(
        payload=rtl.add_input("payload", ports.input.width),
        index=rtl.add_input("index", max(beats - 1, 1).bit_length()),
        **{name: rtl.add_input(name) for name in ("accepted", "last", "keep", "complete")},
    )
    ready = ~rtl.stall
    if idle_cycles := ports.interval - beats:
        # The next frame must not end less than an interval after this one.
        idle = rtl.add_register("idle")
        _, expires = rtl.add_counter("idle_count", idle_cycles, idle)
        rtl.drive_register(idle, frame.complete | (idle & ~expires))
        ready &= ~idle

    results = FoldedDatapath(rtl, layers).build_scores(frame)
    rtl.prefix, rtl.graph.tag = "output_", CostTag(None, "argmax")
    shape = Shape(ports.scores.fields[0].bits, signed=True)
    row = concatenate_buses(*(rtl.add_wire("score", value, shape) for value in results.values))
    valid, beat = results.valid, {"payload": row, "last": results.last}
    if ports.score_signal:
        valid, index, scores = _build_argmax(rtl, results, row, layers[-1].rows.depth)
        beat = {"payload": index, "last": make_constant_bus(rtl.graph, 1), "scores": scores}
    if ports.out_of_range:
        beat["flag"] = build_range_flag(rtl, check, ports, frame, valid & beat["last"])
    rtl.prefix, rtl.graph.tag = "output_", CostTag(None, "control")
    held = {
        name: build_bus_mux(rtl.stall, rtl.add_delay("held", value), value)
        for name, value in beat.items()
    }
    return {"ready": ready, "valid": rtl.stall | valid, **held}


def _build_argmax(
    rtl: RtlBuilder, results: RowResults, row: Bus, row_count: int
) -> tuple[Bus, Bus, Bus]:
    """Return the valid signal, the index of the highest score, and all scores."""
    graph, unit_count = rtl.graph, len(results.values)
    levels = (unit_count - 1).bit_length()

    def choose_larger(left: tuple[Bus, Bus], right: tuple[Bus, Bus]) -> tuple[Bus, Bus]:
        wins = rtl.add_wire("right_wins", right[0] > left[0])
        return build_bus_mux(wins, right[0], left[0]), build_bus_mux(wins, right[1], left[1])

    def register_candidate(candidate: tuple[Bus, Bus]) -> tuple[Bus, Bus]:
        return rtl.add_delay("maximum", candidate[0]), rtl.add_delay("maximum_unit", candidate[1])

    candidates = [(value, make_constant_bus(graph, k)) for k, value in enumerate(results.values)]
    score, unit = build_pipelined_tree(candidates, levels, choose_larger, register_candidate)
    valid = rtl.add_delay("valid", results.valid, levels, reset=True)
    last = rtl.add_delay("last", results.last, levels, reset=True)
    row = rtl.add_delay("row", row, levels)

    first = rtl.add_register("first_index", max(row_count * unit_count - 1, 1).bit_length())
    best = rtl.add_register("best", len(score), signed=score.signed, reset=False)
    index = rtl.add_register("index", len(first), reset=False)
    scores = rtl.add_register("scores", row_count * len(row), reset=False)
    following = first + make_constant_bus(graph, unit_count)
    rtl.drive_register(first, build_bus_mux(last, make_constant_bus(graph, 0), following), valid)
    rtl.drive_register(scores, concatenate_buses(scores[len(row) :], row), valid)
    improves = rtl.add_wire("improves", valid & (~build_nonzero(first) | (score > best)))
    rtl.drive_register(best, score, improves)
    rtl.drive_register(index, first + unit, improves)
    return rtl.add_delay("done", last, reset=True), index, scores
