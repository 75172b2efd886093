"""The host's driver for the serial shell."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import serial
from numpy.typing import ArrayLike

from binsum.boards.serial import protocol
from binsum.boards.serial.protocol import CHECKSUM_BYTES, DEFAULT_BAUD, END, IDENTITY_BYTES
from binsum.hdl.interface import FlaggedOutputs, Interface
from binsum.quant.design import Design
from binsum.support.errors import BinsumError
from binsum.support.progress import log_info, show_progress

MAX_ATTEMPTS = 5
POLL_SECONDS = 0.05
HEADER_BYTES = IDENTITY_BYTES + CHECKSUM_BYTES


def run_on_board(
    port: str,
    design: Design,
    interface: Interface,
    codes: ArrayLike,
    *,
    baud: int = DEFAULT_BAUD,
    timeout: float = 0.5,
) -> FlaggedOutputs:
    """Send each row of ``codes`` to the board on ``port``, and return its outputs and flags.

    A row is retransmitted if its response is ``timeout`` seconds later than the worst case.
    """
    frames = interface.input.pack(codes)
    input_bytes, output_bytes = frames.shape[1], interface.output.frame_bytes + interface.flag_bytes
    outputs = np.empty((len(frames), output_bytes), np.uint8)
    # In the worst case every byte is escaped.
    byte_count = 2 * (input_bytes + output_bytes + HEADER_BYTES + 3 * CHECKSUM_BYTES)
    cycle_count = interface.latency + interface.interval + 4 * input_bytes
    timeout += protocol.BITS_PER_CHARACTER * byte_count / baud
    timeout += cycle_count / (protocol.MIN_CLOCK_MHZ * 1e6)
    with (
        _open_port(port, baud, timeout) as connection,
        show_progress("Sending rows through the serial shell", len(frames)) as advance,
    ):
        identity = protocol.compute_identity(design, interface)
        client = _ShellClient(connection, identity, output_bytes, timeout)
        for row_index, frame in enumerate(frames):
            try:
                output = client.send_request(frame.tobytes(), row_index)
            except OSError as error:
                raise BinsumError(
                    f"The connection to {port} was lost at row {row_index + 1}: {error}. Check "
                    "the cable, and program the board again if it lost power."
                ) from None
            outputs[row_index] = np.frombuffer(output, np.uint8)
            advance(1)
    if client.retry_count:
        log_info(f"Retransmitted requests: {client.retry_count}. Check the cable, or lower --baud.")
    return interface.unpack_outputs(outputs)


def _open_port(port: str, baud: int, write_timeout: float) -> serial.Serial:
    try:
        connection = serial.Serial(
            port, baud, timeout=POLL_SECONDS, write_timeout=write_timeout, exclusive=True
        )
    except (OSError, ValueError) as error:
        raise BinsumError(
            f"Cannot open {port} as a serial port at {baud} baud: {error}. Check that the board is "
            "plugged in, that no other program is using the port, and that you have permission (on "
            "Linux, the group dialout). `python -m serial.tools.list_ports` lists the ports."
        ) from None
    # An FTDI chip otherwise delays each short response by 16 ms. Other ports lack the setting.
    with suppress(ValueError, NotImplementedError):
        connection.set_low_latency_mode(True)
    return connection


@dataclass
class _ShellClient:
    """Exchanges one request at a time with the shell, and retransmits it after ``timeout``."""

    connection: serial.Serial
    identity: bytes
    output_bytes: int
    timeout: float
    retry_count: int = 0
    has_received_bytes: bool = False

    def send_request(self, frame: bytes, row_index: int) -> bytes:
        """Return the output frame and any flag byte for the input ``frame``."""
        self.has_received_bytes = False
        port, header = self.connection.port, self.identity + protocol.compute_checksum(frame)
        response_bytes = HEADER_BYTES + self.output_bytes
        for _ in range(MAX_ATTEMPTS):
            self.connection.write(protocol.encode_packet(frame))
            # A rejection does not end the wait. The shell drops input while it responds, so an
            # immediate retransmission could be rejected too, and so could every later one.
            for response in self._receive_responses():
                if (actual_identity := response[:IDENTITY_BYTES]) != self.identity:
                    raise BinsumError(
                        f"The board on {port} holds another design: {actual_identity.hex()}, not "
                        f"{self.identity.hex()}. Load this one with binsum build DIR --program."
                    )
                if response.startswith(header) and len(response) == response_bytes:
                    return response[HEADER_BYTES:]
            self.retry_count += 1
        symptom = "only corrupt responses" if self.has_received_bytes else "no response"
        raise BinsumError(
            f"{port} gave {symptom} to row {row_index + 1} in {MAX_ATTEMPTS} attempts at "
            f"{self.connection.baudrate} baud. Check the cable, that this is the board's serial "
            "port, and that the board was programmed with binsum build DIR --program."
        )

    def _receive_responses(self) -> Iterator[bytes]:
        """Yield the payload of each valid response that arrives within ``timeout``."""
        deadline, partial_packet = time.monotonic() + self.timeout, b""
        while time.monotonic() < deadline:
            received = self.connection.read(self.connection.in_waiting or 1)
            self.has_received_bytes |= bool(received)
            *packets, partial_packet = (partial_packet + received).split(bytes([END]))
            payloads = map(protocol.decode_packet, packets)
            yield from (payload for payload in payloads if len(payload) >= HEADER_BYTES)
