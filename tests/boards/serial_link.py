"""A simulated board, and a serial relay that injects faults."""

import os
import select
import threading
import tty
from contextlib import contextmanager
from functools import cache

from binsum.boards.serial import protocol
from binsum.boards.serial.shell import generate_shell_verilog
from binsum.sim.serial import simulate_board

generate_cached_shell = cache(generate_shell_verilog)


def simulate_build(build, *, clock_mhz=12, baud=protocol.DEFAULT_BAUD, host_error=0.0):
    """Yield the serial port of a simulated board. The host's bits are longer by ``host_error``."""
    identity = protocol.compute_identity(build.design, build.interface)
    verilog = generate_cached_shell(build.interface, identity, clock_mhz, baud) + build.verilog
    cycles_per_bit = clock_mhz * 1e6 / baud * (1 + host_error)
    return simulate_board(verilog, protocol.SHELL_MODULE, build.interface, cycles_per_bit)


def forward_byte(index, byte):
    return bytes([byte])


class DisconnectError(Exception):
    """Raised by a transform to close the relay."""


@contextmanager
def relay_port(port, *, to_board=forward_byte, to_host=forward_byte):
    """Yield a port that is relayed to ``port``. Each byte becomes ``transform(index, byte)``."""
    host_side, terminal = os.openpty()
    tty.setraw(terminal)
    board_side, stop = os.open(port, os.O_RDWR | os.O_NOCTTY), threading.Event()
    routes = {host_side: (board_side, to_board), board_side: (host_side, to_host)}
    byte_counts = dict.fromkeys(routes, 0)

    def run_relay():
        try:
            while not stop.is_set():
                for source in select.select(list(routes), [], [], 0.01)[0]:
                    sink, transform = routes[source]
                    for byte in os.read(source, 4096):
                        os.write(sink, transform(byte_counts[source], byte))
                        byte_counts[source] += 1
        except DisconnectError:
            pass
        finally:
            os.close(host_side)

    thread = threading.Thread(target=run_relay)
    thread.start()
    try:
        yield os.ttyname(terminal)
    finally:
        stop.set()
        thread.join()
        os.close(board_side)
        os.close(terminal)
