"""The description of a board. This module does not need the ``boards`` extra."""

import math
from dataclasses import dataclass

from binsum.hdl.resources import Resources

__all__ = ["Board", "Resources"]

# The cost of the serial shell, excluding the registers of a wide beat.
SHELL_LUTS, SHELL_FLIP_FLOPS = 650, 350
# Place and route seldom succeeds above this utilization.
MAX_UTILIZATION = 0.85


@dataclass(frozen=True, kw_only=True)
class Board:
    """A board with an oscillator and a USB serial port.

    ``clock`` is the default for designs, in MHz. ``supply`` is the part's capacity, and
    ``ram_bits`` the size of one block RAM. ``platform`` names the Amaranth platform as
    ``module:class``, and ``loader`` is the board's name in openFPGALoader.

    ``header_pins`` are package pins that may carry the serial port, in addition to those of the
    platform's connectors. ``tied_high`` lists the platform's signals, as ``resource.subsignal``,
    that every bitstream drives high.
    """

    name: str
    part: str
    family: str
    clock: float
    supply: Resources
    ram_bits: int
    platform: str
    loader: str
    header_pins: tuple[str, ...] = ()
    tied_high: tuple[str, ...] = ()

    def get_available_resources(self, input_bits: int) -> Resources:
        """Return the resources that the shell leaves for a design of ``input_bits`` per sample."""
        # The shell buffers one request plus six bytes, and does not use a RAM's parity bits.
        ram_bytes = 1 << (self.ram_bits // 16).bit_length()
        return Resources(
            luts=int(MAX_UTILIZATION * self.supply.luts) - SHELL_LUTS,
            flip_flops=int(MAX_UTILIZATION * self.supply.flip_flops) - SHELL_FLIP_FLOPS,
            rams=self.supply.rams - math.ceil((input_bits / 8 + 6) / ram_bytes),
        )

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.part} ({self.family}), {self.clock:g} MHz by default, "
            f"{self.supply} of {self.ram_bits // 1024} kbit"
        )
