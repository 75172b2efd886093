"""The packet protocol between the host and the serial shell.

A packet is a payload and its CRC-32, framed as in SLIP (RFC 1055). A request's payload is one input
frame. A response's payload is the design's identity, the request's last four bytes as an
acknowledgement, and, only if the request had a valid checksum and length, the output frame. If
the interface has ``out_of_range``, that frame is followed by a byte with the flag in bit 0.
"""

import zlib

from binsum.hdl.interface import Interface
from binsum.quant.design import Design
from binsum.support.cache import compute_digest
from binsum.support.errors import BinsumError

# No design can have this name, because of its two consecutive underscores.
SHELL_MODULE = "binsum__shell"
DEFAULT_BAUD = 1_000_000
# Below this rate, a gate-level simulation of the shell takes too many cycles.
MIN_BAUD = 9600
# With fewer clock cycles per bit, the receiver would sample too far from the bit's center.
MIN_CYCLES_PER_BIT = 8
# No bitstream has a slower clock, so the host can bound a design's latency in seconds.
MIN_CLOCK_MHZ = 8
# A start bit, eight data bits and a stop bit.
BITS_PER_CHARACTER = 10
END, ESCAPE, ESCAPED_END, ESCAPED_ESCAPE = 0xC0, 0xDB, 0xDC, 0xDD
IDENTITY_BYTES, CHECKSUM_BYTES = 8, 4

# In encoding order: the second replacement inserts ESCAPE bytes that must not be escaped again.
_ESCAPE_SEQUENCES = (
    (bytes([ESCAPE]), bytes([ESCAPE, ESCAPED_ESCAPE])),
    (bytes([END]), bytes([ESCAPE, ESCAPED_END])),
)


def check_baud(baud: object, clock_mhz: float) -> None:
    """Reject a ``baud`` that the shell's UART cannot sustain at ``clock_mhz``."""
    if not isinstance(baud, int) or baud < MIN_BAUD:
        raise BinsumError(f"--baud must be an integer of at least {MIN_BAUD}, not {baud!r}.")
    if baud > (max_baud := round(clock_mhz * 1e6 / MIN_CYCLES_PER_BIT)):
        raise BinsumError(
            f"--baud {baud} is too high for a clock of {clock_mhz:g} MHz: the UART needs "
            f"{MIN_CYCLES_PER_BIT} cycles per bit. Set --baud to at most {max_baud}, or raise "
            "--clock."
        )


def compute_identity(design: Design, interface: Interface) -> bytes:
    """Return a digest of ``design`` and its port layout, which schedule and board do not affect."""
    parts = (design, interface.input, interface.output)
    return bytes.fromhex(compute_digest(*(part.model_dump_json() for part in parts)))[
        :IDENTITY_BYTES
    ]


def compute_checksum(payload: bytes) -> bytes:
    return zlib.crc32(payload).to_bytes(CHECKSUM_BYTES, "little")


def encode_packet(payload: bytes) -> bytes:
    """Return the packet for ``payload``. Its leading ``END`` terminates any line noise."""
    content = payload + compute_checksum(payload)
    for plain, escaped in _ESCAPE_SEQUENCES:
        content = content.replace(plain, escaped)
    return bytes([END, *content, END])


def decode_packet(content: bytes) -> bytes:
    """Return the payload of the bytes between two ``END``, or no bytes if the CRC is wrong."""
    for plain, escaped in reversed(_ESCAPE_SEQUENCES):
        content = content.replace(escaped, plain)
    payload = content[:-CHECKSUM_BYTES]
    return payload if compute_checksum(payload) == content[-CHECKSUM_BYTES:] else b""
