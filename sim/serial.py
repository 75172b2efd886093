"""A Verilated board behind a pseudo-terminal, which a real serial driver can open."""

import os
import subprocess
import tty
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from binsum.hdl.interface import Interface
from binsum.sim.harness import read_resource
from binsum.sim.model_builder import ModelBuilder
from binsum.support.errors import BinsumError

# The simulator exits after this long without input, which ends a driver's wait for a lost response.
IDLE_TIMEOUT_SECONDS = 20
# Longer than the gap between two bytes of a response.
IDLE_BITS = 100
# Longer than the shell's power-on reset, which is at most 40 microseconds at 400 MHz.
RESET_CYCLES = 16_000
# An upper bound on a response's size, excluding its output frame.
RESPONSE_OVERHEAD_BYTES = 32


@contextmanager
def simulate_board(
    verilog: str, top: str, interface: Interface, cycles_per_bit: float
) -> Iterator[str]:
    """Run ``top``, which has ``clk``, ``locked``, ``rx`` and ``tx``, and yield its serial port.

    ``interface`` bounds how long the design inside may compute without serial traffic.
    """
    executable = ModelBuilder().build_executable(
        {"main.cpp": read_resource("serial.cpp"), "board.v": verilog.encode()},
        ["--top-module", top, "-Wno-WIDTH", "-Wno-PINMISSING", "board.v"],
        lambda log: BinsumError(f"The serial shell does not compile:\n{log[:2000]}"),
    )
    compute_cycles = interface.latency + interface.interval + interface.input.frame_bytes
    idle_cycles = round(IDLE_BITS * cycles_per_bit) + 4 * compute_cycles
    # Enough for two packets in which every byte is escaped, at ten bits per byte.
    response_bits = 40 * (interface.output.frame_bytes + RESPONSE_OVERHEAD_BYTES)
    response_cycles = 2 * idle_cycles + round(response_bits * cycles_per_bit)
    timing = (cycles_per_bit, RESET_CYCLES, idle_cycles, response_cycles)
    command = [str(executable), *map(str, timing), str(1000 * IDLE_TIMEOUT_SECONDS)]
    with ExitStack() as stack:
        board_descriptor, host_descriptor = os.openpty()
        # Held open, because the simulator would see a hang-up whenever no driver has the port open.
        stack.callback(os.close, host_descriptor)
        tty.setraw(host_descriptor)
        with os.fdopen(board_descriptor, "wb") as terminal:
            process = subprocess.Popen(command, stdin=terminal, stdout=terminal)
        stack.enter_context(process)
        stack.callback(process.kill)
        yield os.ttyname(host_descriptor)
