"""The streaming engine of a design with images."""

import math
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from binsum.hdl.cost_model import Estimate
from binsum.hdl.engine import Engine
from binsum.hdl.interface import Interface, Port, Slot
from binsum.hdl.primitives.counter import ModuloCounter
from binsum.hdl.resources import Resources
from binsum.hdl.schedule import Schedule
from binsum.hdl.streaming.area import estimate_parts
from binsum.hdl.streaming.component import HANDSHAKE_RESOURCES, StreamingComponent, StreamOutputs
from binsum.hdl.streaming.control import Cycles
from binsum.hdl.streaming.datapath import StreamDatapath
from binsum.hdl.streaming.lowering import StreamLowering
from binsum.hdl.streaming.parts import DelayLine, LogicBlock, StreamPart
from binsum.hdl.streaming.sliding_window import SlidingWindow
from binsum.hdl.streaming.stages import StreamStage
from binsum.quant.design import Design, Pixels
from binsum.support.errors import BinsumError

# An output waits for the check of its frame's last beat, and then for its own register.
MIN_LATENCY = 2
# In MHz: clocks at which all logic between two buffers is one stage, and each cell is one.
MIN_CLOCK, MAX_CLOCK = 1e-3, 1e3
CLOCK_TOLERANCE = 1.02


class _ReadyCycles(NamedTuple):
    """The cycle of a frame in which its outputs are computed, and that of its flag."""

    outputs: Cycles
    flag: Cycles


class StreamedCircuit(Engine):
    """An engine that accepts an image at one position per cycle, and builds each kernel once.

    Its ``interval`` is the number of positions, unless padding makes a larger image.
    """

    def __init__(self, design: Design, schedule: Schedule | None = None) -> None:
        self.design, self.schedule = design, schedule or Schedule()
        if not (pixels := design.pixels):
            raise BinsumError("Only a design whose inputs are an image can be streamed.")
        unrolled = Interface.from_design(design, module="network", latency=0)
        port = self.schedule.get_input_port(design)
        ports = unrolled.model_copy(update={"input": port})
        self._lowering = StreamLowering(
            design, self.schedule, ports, _locate_channels(pixels, port)
        )
        stream_stages = self._lowering.stages
        self.ports = ports.model_copy(update={"interval": max(s.min_period for s in stream_stages)})
        # A sequence has no rows, but its control signals repeat with the product of its strides.
        strides = math.prod(
            s.geometry.columns.stride for s in stream_stages if isinstance(s, SlidingWindow)
        )
        self._radix = min(pixels.grid.width if pixels.grid.height > 1 else strides, self.interval)

        self.datapath, ready = self._build_datapath()
        latency = self.schedule.stages or self._compute_latency(ready)
        self.ports = self.ports.model_copy(update={"latency": latency})
        output_cycle = port.beats - 1 + self.latency
        control, lowering = self.datapath.control, self._lowering
        payload, scores = self._hold_signals(
            [lowering.outputs, lowering.scores], ready.outputs, output_cycle
        )
        ((flag,),) = self._hold_signals([[lowering.flag]], ready.flag, output_cycle)
        self.outputs = StreamOutputs(
            payload,
            scores,
            flag,
            received=control.make_signal(port.beats - 1),
            due=control.make_signal(output_cycle - 1),
            frames_in_flight=(self.latency - MIN_LATENCY) // self.interval + 1,
        )

    def component(self) -> StreamingComponent:
        return StreamingComponent(self.ports, self.datapath, self.decoder, self.outputs)

    @cached_property
    def decoder(self) -> LogicBlock:
        return self.datapath.control.build_decoder(self.schedule)

    @cached_property
    def _estimate(self) -> Estimate:
        target, control, outputs = self.schedule.target, self.datapath.control, self.outputs
        resources = HANDSHAKE_RESOURCES + Resources(
            outputs.frames_in_flight, outputs.frames_in_flight
        )
        for length in (control.radix, control.row_count, self.ports.input.beats):
            resources += ModuloCounter(length).estimate_resources(target)
        # Beside a class, the scores reach no port, and synthesis removes their registers.
        unused = {bit & -2 for bit in (*self._lowering.scores, *outputs.scores)}
        unused -= {bit & -2 for bit in (*self._lowering.outputs, *outputs.payload)}
        parts = [(node, _remove_outputs(part, unused)) for node, part in self.datapath.parts]
        return estimate_parts([*parts, (None, self.decoder)], resources, target)

    def _hold_signals(
        self, signals: list[list[int]], ready: Cycles, output_cycle: int
    ) -> list[list[int]]:
        """Return the literals of ``signals``, buffered from ``ready`` until ``output_cycle``."""
        bits = sorted({bit for signal in signals for bit in signal} - {0, 1})
        held = dict(zip(bits, self.datapath.allocate_bits(len(bits)), strict=True))
        self.datapath.node = None
        self.datapath.add_buffer(
            {copy: bit for bit, copy in held.items()}, ready, np.array([output_cycle])
        )
        return [[held.get(bit, bit) for bit in signal] for signal in signals]

    def _compute_latency(self, ready: _ReadyCycles) -> int:
        return max(int(np.max(ready)) - self.ports.input.beats + 1, MIN_LATENCY)

    def _build_for_clock(self, clock: float) -> tuple[StreamDatapath, _ReadyCycles]:
        """Return the parts for ``clock`` MHz, and the cycles in which their results are ready."""
        schedule = replace(self.schedule, stages=None, clock=clock)
        nets = len(self._lowering.netlist.levels)
        datapath = StreamDatapath(schedule, period=self.interval, radix=self._radix, nets=nets)
        cycles: dict[StreamStage, Cycles] = {}
        for stage in self._lowering.stages:
            datapath.node = stage.node
            cycles[stage] = stage.add_parts(datapath, [cycles[source] for source in stage.sources])
        lowering = self._lowering
        return datapath, _ReadyCycles(cycles[lowering.output_stage], cycles[lowering.flag_stage])

    def _build_datapath(self) -> tuple[StreamDatapath, _ReadyCycles]:
        """Build for the schedule's clock, or for the fastest one that its stages allow."""
        stages = self.schedule.stages
        if stages is None:
            return self._build_for_clock(self.schedule.clock)
        slow, fast = MIN_CLOCK, MAX_CLOCK
        best = self._build_for_clock(slow)
        if (min_latency := self._compute_latency(best[1])) > stages:
            raise BinsumError(
                f"stages={stages} is too few: through its line buffers, this design takes at least "
                f"{min_latency:,} cycles after its last pixel. Leave out --stages."
            )
        while fast > slow * CLOCK_TOLERANCE:
            trial = self._build_for_clock(clock := math.sqrt(slow * fast))
            if self._compute_latency(trial[1]) <= stages:
                best, slow = trial, clock
            else:
                fast = clock
        return best


def _remove_outputs(part: StreamPart, bits: set[int]) -> StreamPart:
    if not isinstance(part, LogicBlock | DelayLine):
        return part
    return replace(part, wires={new: old for new, old in part.wires.items() if new not in bits})


def _locate_channels(pixels: Pixels, port: Port) -> list[Slot]:
    """Return the slot of each channel in a beat."""
    table = pixels.table.tolist()
    channels = [port.fields[index] for index in table[0]]
    for beat, position in enumerate(table):
        for channel, field in zip(channels, (port.fields[k] for k in position), strict=True):
            if (field.beat, field.lsb, port.beats) != (beat, channel.lsb, len(table)):
                raise BinsumError(
                    f"An image streams in {len(table):,} beats, a position in each and row by "
                    f"row, which puts {field.name!r} at bit {channel.lsb} of beat {beat}. Pin that "
                    "layout, or give --input-format a format such as u8."
                )
    return channels
