"""The hardware parts of a streaming engine.

Every bit is a literal, as in ``netlist.cells``. Registers change only in an *enabled cycle*, in
which the whole engine advances. All cycle counts and indices in this package are of such cycles.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from binsum.hdl.netlist.cells import Cell
from binsum.hdl.netlist.pipeline import Pipeline
from binsum.hdl.primitives.memory import Ram, Rom

# The source bit of each bit that a part drives.
Connections = dict[int, int]


@dataclass(frozen=True, eq=False)
class LogicBlock:
    """Pipelined arithmetic."""

    wires: Connections
    cells: Sequence[Cell]
    pipeline: Pipeline


@dataclass(frozen=True, eq=False)
class DelayLine:
    """A delay of ``length`` cycles with ``enable``: a shift register, or a ring in ``ram``."""

    wires: Connections
    length: int
    enable: int
    ram: Ram | None


@dataclass(frozen=True, eq=False)
class PaddingMask:
    """A register that loads ``padding`` instead of its input unless all of ``inside`` are 1."""

    wires: Connections
    padding: Sequence[int]
    inside: Sequence[int]


@dataclass(frozen=True, eq=False)
class EventCounter:
    """Counts cycles with ``enable`` modulo ``length``, from ``start`` after a restart."""

    bits: Sequence[int]
    length: int
    start: int
    enable: int


@dataclass(frozen=True, eq=False)
class Fifo:
    """A FIFO without flags. A word is valid from the cycle after it is read."""

    wires: Connections
    writer: EventCounter
    reader: EventCounter
    ram: Ram


@dataclass(frozen=True, eq=False)
class WeightRom:
    """Each of ``bits`` is its row of ``rom`` at the previous cycle's value of ``reader``."""

    bits: Sequence[int]
    reader: EventCounter
    rom: Rom


@dataclass(frozen=True, eq=False)
class Reduction:
    """The running maximum or sum of the unsigned integer ``addend``. A sum starts at ``start``."""

    bits: Sequence[int]
    operation: Literal["maximum", "sum"]
    addend: Sequence[int]
    start: int = 0


@dataclass(frozen=True, eq=False)
class Accumulator:
    """Updates ``reduction`` in cycles with ``enable``, and restarts it in those with ``first``.

    It continues from ``previous``: its own bits, or a delay line after them if several reductions
    are interleaved.
    """

    reduction: Reduction
    previous: Sequence[int]
    enable: int
    first: int


StreamPart = LogicBlock | DelayLine | PaddingMask | EventCounter | Fifo | WeightRom | Accumulator
