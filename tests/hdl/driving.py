"""Drives an engine's component in Amaranth's simulator, which starts sooner than Verilator."""

from dataclasses import dataclass, field
from random import Random

import numpy as np
from amaranth.hdl import ClockDomain, Module
from amaranth.sim import Simulator

MAX_CYCLES = 200_000


@dataclass
class Trace:
    """The cycles in which input and output frames ended, the output integers and flags."""

    frames: list = field(default_factory=list)
    output_cycles: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    flags: list = field(default_factory=list)
    errors: int = 0


def make_frames(interface, codes):
    """Return a list of beats for each row of ``codes``."""
    beats = interface.input.pack(codes).reshape(len(codes), interface.input.beats, -1)
    return [[int.from_bytes(beat, "little") for beat in frame] for frame in beats]


def drive_engine(engine, frames, *, stalls=0.0, seed=0):
    """Send ``frames``, and sample the output until well after the last one is due."""
    interface, component = engine.interface("net"), engine.component()
    pending = [(beat, k == len(frame)) for frame in frames for k, beat in enumerate(frame, 1)][::-1]
    trace, rng = Trace(), Random(seed)
    sampled = [
        *(component.input.ready, getattr(component, "frame_error", 0), component.output.valid),
        *(component.output.payload, component.output_last, getattr(component, "scores", 0)),
        getattr(component, "out_of_range", 0),
    ]

    def unpack_beats(port, beats):
        content = b"".join(beat.to_bytes(port.width // 8, "little") for beat in beats)
        return port.unpack(np.frombuffer(content, np.uint8)[None])[0].tolist()

    async def testbench(context):
        cycle, idle_cycles, input_valid, beats, stalled = 0, 0, False, [], None
        while idle_cycles < engine.latency + engine.interval + 2:
            input_valid = input_valid or (bool(pending) and rng.random() >= stalls)
            output_ready = rng.random() >= stalls
            noise = rng.getrandbits(interface.input.width), rng.getrandbits(1)
            data, last = pending[-1] if input_valid else noise
            context.set(component.input.payload, data)
            context.set(component.input_last, last)
            context.set(component.input.valid, input_valid)
            context.set(component.output.ready, output_ready)
            values = await context.tick().sample(*sampled)
            *_, ready, error, valid, beat, ends, scores, flag = values
            cycle, idle_cycles = cycle + 1, 0 if pending else idle_cycles + output_ready
            assert cycle < MAX_CYCLES
            trace.errors += error
            assert stalled in (None, (valid, beat, ends, flag))
            stalled = (valid, beat, ends, flag) if valid and not output_ready else None
            if input_valid and ready:
                input_valid = False
                trace.frames += [cycle] * pending.pop()[1]
            if valid and output_ready:
                if not beats:
                    trace.flags.append(bool(flag))
                assert flag == trace.flags[-1]
                beats.append(beat)
                if ends:
                    trace.output_cycles.append(cycle)
                    trace.outputs.append(unpack_beats(interface.output, beats))
                    signal = interface.score_signal
                    trace.scores.append(
                        unpack_beats(signal, [scores]) if signal else trace.outputs[-1]
                    )
                    beats = []

    top = Module()
    top.domains.sync, top.submodules.engine = ClockDomain("sync"), component
    simulator = Simulator(top)
    simulator.add_clock(1e-6)
    simulator.add_testbench(testbench)
    simulator.run()
    return trace


def check_engine(design, engine, codes, *, stalls=0.0):
    """Assert that ``engine`` matches the reference and, without stalls, its stated timing."""
    trace = drive_engine(engine, make_frames(engine.interface("net"), codes), stalls=stalls)
    assert trace.scores == design.scores(codes).tolist()
    assert trace.outputs == design.evaluate(codes).tolist()
    assert trace.flags == design.is_out_of_range(codes).tolist()
    assert not trace.errors
    if not stalls:
        assert set(np.diff(trace.frames)) == {engine.interval}
        assert set(np.subtract(trace.output_cycles, trace.frames)) == {engine.latency}
