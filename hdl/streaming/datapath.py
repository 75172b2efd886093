"""The parts and the control schedule of a streaming engine, as its stages add them."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice, pairwise

import numpy as np

from binsum.hdl.primitives.memory import Ram
from binsum.hdl.schedule import Schedule
from binsum.hdl.streaming.area import estimate_ring_buffer
from binsum.hdl.streaming.control import ControlSchedule, Cycles
from binsum.hdl.streaming.parts import Connections, DelayLine, EventCounter, Fifo, StreamPart

# A word is written into a FIFO in one cycle and read in the next, so it is valid this much later.
FIFO_LATENCY = 2


class StreamDatapath:
    """``parts`` lists each part with its design node.

    A part follows its sources, unless those are delay lines or accumulators.

    The bits that it allocates are numbered from the net ``nets`` on.
    """

    def __init__(self, schedule: Schedule, *, period: int, radix: int, nets: int) -> None:
        self.schedule = schedule
        self.target = schedule.target
        # A large engine is pickled for a subprocess, which itertools.count does not support.
        self.literals = iter(range(2 * nets, sys.maxsize, 2))
        self.control = ControlSchedule(period, radix, self.literals)
        self.parts: list[tuple[int | None, StreamPart]] = []
        self.node: int | None = None

    def add_part(self, part: StreamPart) -> None:
        self.parts.append((self.node, part))

    def allocate_bits(self, count: int) -> list[int]:
        return list(islice(self.literals, count))

    def add_counter(self, length: int, events: Cycles) -> EventCounter:
        """Add a counter of ``events`` that is 0 at the first one of a frame."""
        # After a restart, the schedule also signals the late events of earlier frames.
        start = -int(np.sum(events // self.control.period)) % length
        bits = self.allocate_bits(max(length - 1, 1).bit_length())
        self.add_part(
            counter := EventCounter(bits, length, start, self.control.make_signal(events))
        )
        return counter

    def add_delay_line(self, wires: Connections, length: int, enable: int = 1) -> None:
        if not wires:
            return
        target, ram = self.target, None
        if length > 1:
            ram = Ram.for_target(target, length, len(wires))
            ring_cost = target.weigh_resources(estimate_ring_buffer(ram))
            shift_cost = target.weigh_resources(target.estimate_shift_register(length, len(wires)))
            if ram.mapping.style == "logic" or ring_cost >= shift_cost:
                ram = None
        self.add_part(DelayLine(wires, length, enable, ram))

    def add_taps(
        self, requested: Iterable[tuple[int, int]], enable: int
    ) -> dict[tuple[int, int], int]:
        """Return, for each ``(bit, delay)`` in ``requested``, that bit ``delay`` enables ago."""
        delays: dict[int, set[int]] = defaultdict(set)
        for bit, delay in requested:
            delays[bit] |= {0, delay}
        all_delays = set().union(*delays.values())
        taps = {(bit, 0): bit for bit in delays}
        lines: dict[int, Connections] = defaultdict(dict)
        for bit, bit_delays in delays.items():
            # Segments of one length can share a RAM, so all bits are split at the same delays.
            longest = max(bit_delays)
            cuts = (
                bit_delays
                if self.target.shift_register_lengths
                else (k for k in all_delays if k <= longest)
            )
            for near, far in pairwise(sorted(cuts)):
                taps[bit, far] = next(self.literals)
                lines[far - near][taps[bit, far]] = taps[bit, near]
        for length, wires in sorted(lines.items()):
            self.add_delay_line(wires, length, enable)
        return taps

    def find_delay_length(
        self, arrivals: Cycles, read_cycles: Cycles, durations: Cycles | int = 1
    ) -> int | None:
        """Return the length of a line shifting at ``arrivals`` that buffers them, or None."""
        ends = np.stack([read_cycles, read_cycles + durations - 1])
        lengths = np.unique(
            self.control.count_events_before(arrivals, ends) - np.arange(len(arrivals))
        )
        return int(lengths[0]) if len(lengths) == 1 else None

    def add_buffer(
        self, wires: Connections, arrivals: Cycles, read_cycles: Cycles, durations: Cycles | int = 1
    ) -> None:
        """Present the words that come at ``arrivals`` from ``read_cycles`` on, for ``durations``.

        Unless all wait equally long or ``find_delay_length`` finds a line, each must wait at least
        ``FIFO_LATENCY`` cycles.
        """
        if not wires:
            return
        length = self.find_delay_length(arrivals, read_cycles, durations)
        if length is not None:
            self.add_delay_line(wires, length, self.control.make_signal(arrivals) if length else 1)
        elif not np.ptp(read_cycles - arrivals) and np.all(durations == 1):
            self.add_delay_line(wires, int(read_cycles[0] - arrivals[0]))
        else:
            max_occupancy = (
                self.control.count_events_before(arrivals, read_cycles) - np.arange(len(arrivals))
            ).max()
            min_depth = 1 << max(int(max_occupancy) - 1, 1).bit_length()
            # Two words would be kept in registers, which can cost more than a RAM of four.
            depths = (min_depth, max(min_depth, 4))
            rams = [Ram.for_target(self.target, depth, len(wires)) for depth in depths]
            ram = min(rams, key=lambda ram: self.target.weigh_resources(ram.mapping.resources))
            writer = self.add_counter(ram.depth, arrivals)
            self.add_part(Fifo(wires, writer, self.add_counter(ram.depth, read_cycles - 1), ram))
