"""RAM and ROM with a read latency of one cycle."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from amaranth.hdl import Const, Module, Value
from amaranth.lib.memory import Memory
from numpy.typing import NDArray

from binsum.hdl.targets import Target
from binsum.hdl.targets.memories import MemoryMapping


class MemoryPort(NamedTuple):
    address: Value
    enable: Value = Const(1)


@dataclass(frozen=True)
class Ram:
    """A simple dual-port RAM. A word that is read while it is written is undefined."""

    depth: int
    mapping: MemoryMapping

    @classmethod
    def for_target(cls, target: Target, depth: int, width: int) -> Self:
        # Amaranth gives a memory of one word an address of no bits, which Verilog lacks.
        depth = max(depth, 2)
        return cls(depth, target.memories.map_ram(depth, width))

    def emit_memory(
        self, m: Module, name: str, data: Value, write: MemoryPort, read: MemoryPort
    ) -> Value:
        """Add a memory for ``data`` as the submodule ``name``, and return its read data."""
        attributes = {"ram_style": self.mapping.style, "no_rw_check": 1}
        memory = Memory(shape=len(data), depth=self.depth, init=[0] * self.depth, attrs=attributes)
        m.submodules[name] = memory
        writer, reader = memory.write_port(), memory.read_port()
        for port, (address, enable) in ((writer, write), (reader, read)):
            m.d.comb += [port.addr.eq(address), port.en.eq(enable)]
        m.d.comb += writer.data.eq(data)
        return reader.data


@dataclass(frozen=True, eq=False)
class Rom:
    """``contents[bit_index, address]`` is one bit of one word."""

    contents: NDArray[np.bool_]
    mapping: MemoryMapping

    @classmethod
    def for_target(cls, target: Target, contents: NDArray[np.bool_]) -> Self:
        width, depth = contents.shape
        return cls(contents, target.memories.map_rom(depth, width))

    def emit_memory(
        self, m: Module, name: str, read: MemoryPort, bit_indices: slice = slice(None)
    ) -> Value:
        """Add a memory for ``bit_indices`` of each word as the submodule ``name``.

        Return its read data. Amaranth is slow to slice a wide word and rejects a very wide one, so
        callers emit a wide ROM in several parts.
        """
        contents = self.contents[bit_indices]
        rows = np.packbits(contents, axis=0, bitorder="little").T
        words = [int.from_bytes(row.tobytes(), "little") for row in rows]
        attributes = {"rom_style": self.mapping.style}
        memory = Memory(shape=len(contents), depth=len(words), init=words, attrs=attributes)
        m.submodules[name] = memory
        port = memory.read_port()
        m.d.comb += [port.addr.eq(read.address), port.en.eq(read.enable)]
        return port.data
