"""The cocotb testbench: it streams frames through the harness and checks the AXI4-Stream protocol.

It runs inside the simulator, in a directory with ``config.json`` and ``inputs``, and imports
nothing from binsum. It writes the beats, ``scores`` and flag of each output frame to ``outputs``,
and finally ``result.json``. The input frames are repeated until every traffic pattern has run, so
output frame ``k`` belongs to input frame ``k`` modulo the frame count.
"""

import json
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, BinaryIO

import cocotb
from cocotb.clock import Clock
from cocotb.simtime import get_sim_time
from cocotb.triggers import First, RisingEdge, Timer

CLOCK_PERIOD = 2
# After this many cycles without a transfer, the driver sleeps until a port changes.
IDLE_CYCLES_BEFORE_SLEEP = 8


class ProtocolError(Exception):
    """The design violated the stream protocol, or the timing that its interface states."""


@dataclass(frozen=True)
class Traffic:
    """The probabilities per cycle that the source asserts valid and that the sink asserts ready.

    A source with a ``valid_probability`` of 0 still completes the frame that it has started.
    """

    valid_probability: float
    ready_probability: float
    sink_waits_for_valid: bool = False


IDLE, FULL_RATE, BLOCKED = Traffic(0, 1), Traffic(1, 1), Traffic(1, 0)
STALL_PATTERNS = (
    Traffic(0.9, 0.9),
    Traffic(0.5, 0.5),
    Traffic(1, 0.3),
    Traffic(0.3, 1),
    Traffic(0.8, 1, sink_waits_for_valid=True),
)
# The traffic before a reset, its length in cycles, and the traffic after it. Idle traffic reveals
# state that survived the reset.
RESET_PATTERNS = ((BLOCKED, 1, IDLE), (FULL_RATE, 1, IDLE), (BLOCKED, 3, FULL_RATE))


class Driver:
    """Drives both ports of ``dut`` cycle by cycle, and checks every transfer."""

    def __init__(self, dut: Any, config: dict[str, int], inputs: bytes, outputs: BinaryIO) -> None:
        self.dut, self.outputs = dut, outputs
        self.latency, self.interval = config["latency"], config["interval"]
        self.input_beats, self.output_beats = config["input_beats"], config["output_beats"]
        self.timeout_cycles, self.random = config["timeout_cycles"], Random(config["seed"])
        self.payload_ports = ["m_axis_tdata", "m_axis_tlast", *["scores"] * config["has_scores"]]
        self.payload_ports += ["m_axis_tuser"] * config["has_flag"]
        beat_bytes = len(dut.s_axis_tdata) // 8
        self.input_words = [
            int.from_bytes(inputs[start : start + beat_bytes], "little")
            for start in range(0, len(inputs), beat_bytes)
        ]
        self.frame_count = len(self.input_words) // self.input_beats
        self.clock_edge = RisingEdge(dut.clk)
        self.cycle = self.output_count = self.reset_count = self.dropped_count = 0
        self.wait_cycles = self.last_transfer_cycle = self.pending_error_count = 0
        # The cycle in which each input frame without an output frame was accepted.
        self.pending_frames: deque[int] = deque()
        # The lengths of the next input frames. When it is empty, frames have the correct length.
        self.queued_lengths: deque[int] = deque()
        # The length of the input frame in progress, and its accepted beats.
        self.frame_length = self.beats_sent = 0
        self.is_input_valid = self.check_timing = False
        self.last_frame_cycle: int | None = None
        self.stalled_beat: dict[str, str] | None = None
        self.output_words: list[str] = []
        # The value of m_axis_tuser on the first beat of the output frame, if there is that port.
        self.output_flag: str | None = None

    async def apply_reset(self, *, cycle_count: int) -> None:
        """Reset the design. Frames in flight are lost, and will be sent again."""
        self.dut.rst.value = 1
        self.dut.s_axis_tvalid.value = self.dut.m_axis_tready.value = 0
        for index in range(cycle_count):
            await self.clock_edge
            self.cycle += 1
            # The reset is synchronous, so it takes effect after its first edge.
            if index and self._is_high("m_axis_tvalid"):
                raise ProtocolError("m_axis_tvalid is high during a reset")
        self.dut.rst.value = 0
        self.pending_frames.clear()
        self.is_input_valid, self.stalled_beat, self.output_words = False, None, []
        self.wait_cycles = self.frame_length = self.beats_sent = self.pending_error_count = 0
        self.last_transfer_cycle = self.cycle
        self.reset_count += 1

    async def drain_outputs(self) -> None:
        """Receive all pending output frames, then check that no other follows."""
        while self.frame_length or self.pending_frames:
            await self._step_clock(IDLE, self.timeout_cycles)
        await self.run_cycles(IDLE, self.latency + self.interval + 1)
        if self.pending_error_count:
            raise ProtocolError("frame_error did not pulse for a frame of the wrong length")

    async def run_cycles(self, traffic: Traffic, cycle_count: int) -> None:
        end = self.cycle + cycle_count
        while self.cycle < end:
            await self._step_clock(traffic, end - self.cycle)

    async def receive_frames(self, traffic: Traffic, frame_count: int) -> None:
        """Run until ``frame_count`` more output frames have arrived."""
        end = self.output_count + frame_count
        while self.output_count < end:
            await self._step_clock(traffic, self.timeout_cycles)

    async def _step_clock(self, traffic: Traffic, max_cycles: int) -> None:
        """Run one cycle, or up to ``max_cycles`` if no port changes."""
        is_input_stalled = self.is_input_valid
        if not is_input_stalled:
            self._drive_input(traffic.valid_probability or bool(self.frame_length))
        if traffic.sink_waits_for_valid:
            ready = bool(self.stalled_beat)
        else:
            ready = self.random.random() < traffic.ready_probability
        self.dut.m_axis_tready.value = ready
        is_source_idle = not self.is_input_valid and not traffic.valid_probability
        may_sleep = (
            (is_input_stalled or is_source_idle)
            and not (self.stalled_beat and traffic.ready_probability)
            and min(max_cycles, self.cycle - self.last_transfer_cycle) > IDLE_CYCLES_BEFORE_SLEEP
        )
        elapsed_cycles = 1
        if may_sleep:
            elapsed_cycles = await self._wait_for_change(max_cycles)
        else:
            await self.clock_edge
        self.cycle += elapsed_cycles
        self.wait_cycles += elapsed_cycles * (self.is_input_valid or bool(self.pending_frames))
        if self._is_high("s_axis_tready") and self.is_input_valid:
            self._record_input_beat()
        if self.input_beats > 1 and self._is_high("frame_error"):
            self._record_frame_error()
        if self._is_high("m_axis_tvalid"):
            self._check_output_beat(ready=ready)
        elif self.stalled_beat:
            raise ProtocolError("m_axis_tvalid fell before the beat was accepted")
        elif self.wait_cycles > self.timeout_cycles:
            raise ProtocolError(
                f"it hangs or lost a frame: no output in {self.timeout_cycles} cycles"
            )

    async def _wait_for_change(self, max_cycles: int) -> int:
        """Wait for the first clock edge after a port changes, and return the elapsed cycles."""
        start_time = int(get_sim_time())
        ports = ["s_axis_tready", "m_axis_tvalid", "frame_error"]
        ports += self.payload_ports if self.stalled_beat else []
        changes = (getattr(self.dut, port).value_change for port in ports)
        await First(Timer(CLOCK_PERIOD * max_cycles - 1), *changes)
        await self.clock_edge
        return (int(get_sim_time()) - start_time) // CLOCK_PERIOD

    def _drive_input(self, valid_probability: float) -> None:
        dut, random, beats = self.dut, self.random, self.input_beats
        dut.s_axis_tvalid.value = self.is_input_valid = random.random() < valid_probability
        if self.is_input_valid and not self.frame_length:
            self.frame_length = self.queued_lengths.popleft() if self.queued_lengths else beats
        if self.is_input_valid and self.frame_length == beats:
            frame_index = (self.output_count + len(self.pending_frames)) % self.frame_count
            dut.s_axis_tdata.value = self.input_words[frame_index * beats + self.beats_sent]
        else:  # The design must ignore this data.
            dut.s_axis_tdata.value = random.choice(self.input_words)
        if self.is_input_valid and beats > 1:
            dut.s_axis_tlast.value = self.beats_sent + 1 == self.frame_length
        else:  # The design must ignore tlast, also if every frame has one beat.
            dut.s_axis_tlast.value = random.random() < 0.5

    def _record_input_beat(self) -> None:
        self.is_input_valid, self.last_transfer_cycle = False, self.cycle
        self.beats_sent += 1
        if not self.pending_frames:
            self.wait_cycles = 0
        if self.beats_sent == min(self.frame_length, self.input_beats):
            if self.frame_length == self.input_beats:
                self._record_input_frame()
            else:
                self.pending_error_count += 1
        if self.beats_sent == self.frame_length:
            self.frame_length = self.beats_sent = 0

    def _record_input_frame(self) -> None:
        previous_cycle = self.last_frame_cycle
        if self.check_timing and previous_cycle and self.cycle - previous_cycle != self.interval:
            raise ProtocolError(
                f"the measured interval is {self.cycle - previous_cycle}, and the interface "
                f"states interval={self.interval}"
            )
        self.last_frame_cycle = self.cycle
        self.pending_frames.append(self.cycle)

    def _record_frame_error(self) -> None:
        if not self.pending_error_count:
            raise ProtocolError("frame_error is high although no frame had the wrong length")
        self.pending_error_count -= 1
        self.dropped_count += 1

    def _check_output_beat(self, *, ready: bool) -> None:
        # A combinational design presents the output of a frame that it has not yet accepted.
        if not self.pending_frames and (ready or self.latency or not self.is_input_valid):
            raise ProtocolError("m_axis_tvalid is high although no frame is pending")
        beat = {port: self._read_port(port) for port in self.payload_ports}
        last, flag = beat["m_axis_tlast"], beat.get("m_axis_tuser")
        is_final = len(self.output_words) + 1 == self.output_beats
        if is_final and last == "0":
            raise ProtocolError("m_axis_tlast is low on the last beat of a frame")
        if not is_final and last == "1":
            raise ProtocolError("m_axis_tlast is high before the last beat of a frame")
        if self.stalled_beat not in (None, beat):
            raise ProtocolError("the output changed while it was stalled")
        if self.output_words and flag != self.output_flag:
            raise ProtocolError("m_axis_tuser changed within a frame")
        self.output_flag = flag
        self.stalled_beat, self.wait_cycles = None if ready else beat, 0
        if ready:
            self.last_transfer_cycle = self.cycle
            self.output_words += [beat[port] for port in ("m_axis_tdata", "scores") if port in beat]
        if ready and is_final:
            self._record_output_frame()

    def _record_output_frame(self) -> None:
        latency = self.cycle - self.pending_frames.popleft()
        if self.check_timing and latency != self.latency:
            raise ProtocolError(
                f"the measured latency is {latency}, and the interface states "
                f"latency={self.latency}"
            )
        if self.output_flag:
            self.output_words.append(self.output_flag.zfill(8))
        words = (int(bits, 2).to_bytes(len(bits) // 8, "little") for bits in self.output_words)
        self.outputs.write(b"".join(words))
        self.output_words = []
        self.output_count += 1

    def _is_high(self, port: str) -> bool:
        return self._read_port(port) == "1"

    def _read_port(self, port: str) -> str:
        bits = str(getattr(self.dut, port).value)
        if bits.strip("01"):
            raise ProtocolError(f"{port} has unknown bits (X or Z)")
        return bits


async def run_sequences(driver: Driver) -> None:
    """Repeat all traffic patterns until every input frame has an output."""
    await driver.apply_reset(cycle_count=2)
    phase_cycles = driver.latency + 2 * driver.interval + 128
    while driver.output_count < driver.frame_count:
        await measure_timing(driver, phase_cycles)
        for traffic in STALL_PATTERNS:
            await driver.run_cycles(traffic, phase_cycles)
            await driver.receive_frames(traffic, 1)
        # Backpressure for long enough to fill the whole pipeline.
        await driver.run_cycles(BLOCKED, phase_cycles)
        await driver.drain_outputs()
        if driver.input_beats > 1:
            await send_malformed_frames(driver)
        for before, cycle_count, after in RESET_PATTERNS:
            await driver.run_cycles(before, driver.latency + driver.input_beats + 3)
            await driver.apply_reset(cycle_count=cycle_count)
            await driver.run_cycles(after, driver.latency + 4)
        await driver.drain_outputs()


async def measure_timing(driver: Driver, cycle_count: int) -> None:
    """Stream at full rate into an empty pipeline, where latency and interval must be exact."""
    await driver.drain_outputs()
    driver.check_timing, driver.last_frame_cycle = True, None
    await driver.run_cycles(FULL_RATE, cycle_count)
    await driver.drain_outputs()
    driver.check_timing = False


async def send_malformed_frames(driver: Driver) -> None:
    """Send frames of wrong lengths between correct ones, and reset in the middle of each kind."""
    beats = driver.input_beats
    for traffic in (FULL_RATE, STALL_PATTERNS[1]):
        lengths = [beats, beats - 1, beats, beats, beats + 1, 1, beats, 2 * beats, beats]
        driver.queued_lengths.extend(lengths)
        await driver.receive_frames(traffic, lengths.count(beats))
        await driver.drain_outputs()
    for length, beats_before_reset in ((beats, beats // 2), (beats + 2, beats + 1)):
        driver.queued_lengths.append(length)
        while driver.beats_sent < beats_before_reset:
            await driver.run_cycles(FULL_RATE, 1)
        await driver.apply_reset(cycle_count=1)
        await driver.receive_frames(FULL_RATE, 1)
        await driver.drain_outputs()


@cocotb.test()
async def verify_stream(dut: Any) -> None:
    Clock(dut.clk, CLOCK_PERIOD, impl="gpi").start(start_high=False)
    config = json.loads(Path("config.json").read_bytes())
    with Path("outputs").open("wb", buffering=0) as outputs:
        driver, violation = Driver(dut, config, Path("inputs").read_bytes(), outputs), None
        try:
            await run_sequences(driver)
        except ProtocolError as error:
            violation = str(error)
    result = {
        "violation": violation,
        "cycles": driver.cycle,
        "resets": driver.reset_count - 1,  # The initial reset does not count.
        "dropped": driver.dropped_count,
    }
    Path("result.json").write_text(json.dumps(result))
