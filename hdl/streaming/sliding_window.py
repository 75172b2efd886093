"""A window that slides over a stream of positions.

The positions move through one long shift register, in which every tap has a fixed delay. A tap
outside the image reads another row or frame, and a mask substitutes the padding. So the first rows
of the next frame flush this frame's last windows, and padding takes no cycles.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from binsum.hdl.netlist.netlist import Netlist
from binsum.hdl.streaming.control import Cycles
from binsum.hdl.streaming.datapath import FIFO_LATENCY, StreamDatapath
from binsum.hdl.streaming.parts import PaddingMask
from binsum.hdl.streaming.stages import StreamStage
from binsum.quant.design import Geometry


class WindowTap(NamedTuple):
    """One source bit at one tap, and its value outside the image."""

    row: int
    column: int
    bit: int
    padding: int


class SlidingWindow(StreamStage):
    """Each shift is a *slot*. Padding that adds outputs needs slots that hold no position."""

    def __init__(
        self, node: int, source: StreamStage, geometry: Geometry, netlist: Netlist
    ) -> None:
        super().__init__(node, source)
        self.geometry, self.netlist = geometry, netlist
        self.window_taps: dict[WindowTap, int] = {}
        rows, columns = axes = geometry.rows, geometry.columns
        self.inside = [
            (axis.tap_positions >= 0) & (axis.tap_positions < axis.size) for axis in axes
        ]
        # One row of outputs must be over before the next begins.
        reach = (columns.outputs - 1) * columns.stride + 1 if rows.outputs > 1 else 1
        pitch = max(columns.size, -(-reach // rows.stride))

        def compute_slots(down: Cycles, across: Cycles) -> Cycles:
            return np.add.outer(down * pitch, across)

        self.filled = compute_slots(np.arange(rows.size), np.arange(columns.size)).ravel()
        first_taps = compute_slots(rows.tap_positions[:, 0], columns.tap_positions[:, 0])
        lead = max(int(first_taps[-1, -1]), 0)
        self.delays = lead - first_taps
        strides = (np.arange(axis.outputs) * axis.stride for axis in axes)
        self.complete = lead + compute_slots(*strides)  # The slot that completes each window.
        self.min_period = int(max(self.filled[-1], np.ptp(self.complete))) + 1

    def read_tap(self, tap: int, literal: int, padding: int) -> int:
        """Return the source's ``literal`` at ``tap``, or ``padding`` outside the image."""
        row, column = divmod(tap, self.geometry.columns.kernel)
        inverted = literal & 1
        masked = not (self.inside[0][row].all() and self.inside[1][column].all())
        window_tap = WindowTap(row, column, literal & -2, masked and padding ^ inverted)
        if not window_tap.bit and not window_tap.padding:
            return literal
        if window_tap not in self.window_taps:
            self.window_taps[window_tap] = self.netlist.add_inputs(1)[0]
        return self.window_taps[window_tap] | inverted

    def prune_outputs(self, live: set[int]) -> Iterable[int]:
        self.window_taps = {
            window_tap: bit for window_tap, bit in self.window_taps.items() if bit in live
        }
        return [window_tap.bit for window_tap in self.window_taps]

    def add_parts(self, datapath: StreamDatapath, arrivals: Sequence[Cycles]) -> Cycles:
        shifts = self._schedule_shifts(datapath, arrivals[0])
        sources = sorted({window_tap.bit for window_tap in self.window_taps} - {0})
        heads = dict(zip(sources, datapath.allocate_bits(len(sources)), strict=True))
        datapath.add_buffer({heads[bit]: bit for bit in sources}, arrivals[0], shifts[self.filled])
        requested = {
            window_tap: (heads[window_tap.bit], int(self.delays[window_tap.row, window_tap.column]))
            for window_tap in self.window_taps
            if window_tap.bit
        }
        moves = any(delay for _, delay in requested.values())
        taps = datapath.add_taps(
            requested.values(), datapath.control.make_signal(shifts) if moves else 1
        )
        tap_bits = {
            window_tap: taps[requested[window_tap]] if window_tap.bit else 0
            for window_tap in self.window_taps
        }
        frames, slots = np.divmod(self.complete, len(shifts))
        cycles: Cycles = shifts[slots] + frames * datapath.control.period
        if not self.geometry.padded:
            datapath.add_delay_line(
                {bit: tap_bits[window_tap] for window_tap, bit in self.window_taps.items()}, 0
            )
            return cycles.ravel()
        self._add_masks(datapath, tap_bits, cycles)
        return cycles.ravel() + 1

    def _schedule_shifts(self, datapath: StreamDatapath, arrivals: Cycles) -> Cycles:
        """Return the cycle of each slot. A gap between frames is used to flush the last windows."""
        earliest = np.full(self.min_period, arrivals[0])
        earliest[self.filled] = arrivals
        shifts = datapath.control.schedule_jobs(earliest, np.ones_like(earliest))
        pause = np.arange(shifts[-1] + 1, shifts[0] + datapath.control.period)
        shifts = np.append(shifts, pause[: max(self.complete[-1, -1] + 1 - len(shifts), 0)])
        return shifts + FIFO_LATENCY if (shifts[self.filled] > arrivals).any() else shifts

    def _add_masks(
        self, datapath: StreamDatapath, tap_bits: dict[WindowTap, int], cycles: Cycles
    ) -> None:
        """Apply the padding with the registers' own set and reset inputs, which needs no LUT."""
        taps = defaultdict(list)
        for window_tap in tap_bits:
            taps[window_tap.row, window_tap.column].append(window_tap)
        for (row, column), window_taps in taps.items():
            inside = (cycles[self.inside[0][row]], cycles[:, self.inside[1][column]])
            signals = [datapath.control.make_signal(high, among=cycles) for high in inside]
            wires = {
                self.window_taps[window_tap]: tap_bits[window_tap] for window_tap in window_taps
            }
            datapath.add_part(
                PaddingMask(wires, [window_tap.padding for window_tap in window_taps], signals)
            )
