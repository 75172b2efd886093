"""A family's memory cells, and the choice among them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from binsum.hdl.resources import Resources

BLOCK_18_KBIT = {512: 36, 1024: 18, 2048: 9, 4096: 4, 8192: 2, 16384: 1}


class MemoryMapping(NamedTuple):
    """A memory's ``ram_style`` and its cells. Of the LUTs, ``ram_luts`` store the words."""

    style: Literal["logic", "distributed", "block"]
    resources: Resources
    ram_luts: int = 0


class LutRam(NamedTuple):
    """A distributed RAM cell. Only a ``fraction`` of a device's LUTs can be part of one."""

    depth: int
    width: int
    luts: int
    fraction: float


@dataclass(frozen=True, kw_only=True)
class Memories:
    block_widths: Mapping[int, int]  # The width of a block RAM at each of its depths.
    block_cost: int  # A block RAM is used where it saves this many LUTs.
    rom_bits_per_lut: float  # Including the multiplexers between the LUTs.
    mux_inputs_per_lut: float  # The inputs that one more LUT adds to a multiplexer.
    lut_ram: LutRam | None
    slow_reads: bool = False  # Whether a block RAM's clock-to-output delay is most of a cycle.

    @property
    def max_word_bits(self) -> int:
        return max(self.block_widths.values())

    def compute_rom_capacity(self, available: Resources) -> int:
        """Return the maximum number of ROM bits that fit in ``available``."""
        block_bits = max(map(math.prod, self.block_widths.items()))
        return int(available.luts * self.rom_bits_per_lut) + available.rams * block_bits

    def map_rom(self, depth: int, width: int) -> MemoryMapping:
        # Synthesis puts the slices of a deep ROM side by side, and selects one after the read.
        rams, slices = min(
            (-(-width * -(-depth // rows) // bits), -(-depth // rows))
            for rows, bits in self.block_widths.items()
        )
        luts = round(width * max(depth / self.rom_bits_per_lut, depth > 2))
        logic = MemoryMapping("logic", Resources(luts, width))
        return self._choose_cheaper(logic, rams, self._count_mux_luts(slices, width))

    def map_ram(self, depth: int, width: int) -> MemoryMapping:
        rams, slices = min(
            (-(-width // bits) * -(-depth // rows), -(-depth // rows))
            for rows, bits in self.block_widths.items()
        )
        luts = depth + self._count_mux_luts(depth, width)
        fabric = MemoryMapping("logic", Resources(luts, (depth + 1) * width))
        if self.lut_ram and depth > 2:
            banks = -(-depth // self.lut_ram.depth)
            ram_luts = self.lut_ram.luts * banks * -(-width // self.lut_ram.width)
            luts = ram_luts + banks - 1 + self._count_mux_luts(banks, width)
            fabric = MemoryMapping("distributed", Resources(luts, width), ram_luts)
        return self._choose_cheaper(fabric, rams, self._count_mux_luts(slices, width))

    def _count_mux_luts(self, input_count: int, width: int) -> int:
        return round(width * (input_count - 1) / self.mux_inputs_per_lut)

    def _choose_cheaper(self, fabric: MemoryMapping, rams: int, mux_luts: int) -> MemoryMapping:
        """Return ``fabric``, or the alternative of ``rams`` blocks and ``mux_luts`` LUTs."""
        cost = max(fabric.resources.luts, fabric.resources.flip_flops)
        if cost > mux_luts + rams * self.block_cost:
            return MemoryMapping("block", Resources(luts=mux_luts, rams=rams))
        return fabric
