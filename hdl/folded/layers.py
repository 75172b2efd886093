"""The structure of a folded engine, and the latency of each part.

A layer has units, each of which computes one cell per row, all in the same cycle. The results of a
bank of units form one word. Each lane of a unit fetches one addend per step, from its own copy of
the words of an earlier bank. The layer iterates over its rows once for each position of its image.
The first layer is the input stage, whose rows are the beats of a frame.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from binsum.hdl.folded.cells import FoldedCell
from binsum.hdl.folded.control_store import ControlStore
from binsum.quant.design import Geometry, get_bit_width

ROM_CYCLES = 2  # From an address to its entry, which is registered once more after the block RAM.
LANE_CYCLES = 3  # From a step's entry to its addend, if the word needs no register of its own.
SCALING_CYCLES = 2
ACTIVATION_CYCLES = 3  # Offset, shift and clip. A score takes only the first.


@dataclass(eq=False)
class Bank:
    """Units that write a word in each of the ``write_rows``: ``pitch`` words per position."""

    units: list[NeuronUnit]
    write_rows: tuple[bool, ...]
    pitch: int
    positions: int

    @property
    def words(self) -> int:
        return self.pitch * self.positions


@dataclass(eq=False)
class Lane:
    """Reads one addend per step. Of its source's words it stores only the ``fields`` that it reads.

    It buffers ``frames`` samples, a power of two, since later samples arrive before it has
    finished.
    """

    source: Bank
    geometry: Geometry
    fields: list[NeuronUnit] = field(default_factory=list)
    frames: int = 1

    @property
    def depth(self) -> int:
        return self.frames * self.source.words

    @property
    def word_bits(self) -> int:
        return sum(unit.bits for unit in self.fields)

    @property
    def bits(self) -> int:
        return max(unit.bits for unit in self.fields)


@dataclass(eq=False)
class NeuronUnit:
    """Computes ``cells``, one per row (None in an idle row), and stores ``bits`` bits of each.

    In the input stage, the unit's fields start at ``lsb`` in their beats.
    """

    cells: Sequence[FoldedCell | None]
    bits: int = 1
    lsb: int = 0
    lanes: list[Lane] = field(default_factory=list)
    table: ControlStore | None = None

    @cached_property
    def width(self) -> int:
        """The signed bits of each result before its shift. All sums are modulo this."""
        ends = [end for cell in self.cells if cell for end in cell.form.bounds]
        return get_bit_width(min(*ends, -1), max(ends))

    @property
    def clips(self) -> bool:
        return any(cell and cell.clips for cell in self.cells)

    @property
    def gate_bits(self) -> int:
        return max(cell.gate_bits for cell in self.cells if cell)


@dataclass(eq=False)
class FoldedLayer:
    """``steps`` has an entry for each cycle of a position, and ``rows`` has one for each row.

    A column's key is a lane, a unit or a bank, and a name. The input stage has no ``steps``.
    """

    units: list[NeuronUnit]
    banks: list[Bank]
    rows: ControlStore
    steps: ControlStore | None = None
    positions: int = 1
    is_max_pool: bool = False
    has_scaler: bool = False
    is_output: bool = False
    lane_cycles: int = LANE_CYCLES

    @property
    def cycles(self) -> int:
        """The cycles for which one sample occupies the layer."""
        return self.positions * (self.steps or self.rows).depth

    @property
    def lanes(self) -> list[Lane]:
        return [lane for unit in self.units for lane in unit.lanes]

    @property
    def levels(self) -> int:
        """The depth of the trees that combine the lanes."""
        return max(max(len(unit.lanes) - 1, 0).bit_length() for unit in self.units)

    @property
    def total_delay(self) -> int:
        """The cycles from a row's last step to its total."""
        if not self.steps:
            return ROM_CYCLES
        return ROM_CYCLES + self.lane_cycles + self.levels + 1 + SCALING_CYCLES * self.has_scaler

    @property
    def activation_delay(self) -> int:
        tables = any(unit.table for unit in self.units)
        return 1 if self.is_output else ACTIVATION_CYCLES + ROM_CYCLES * tables

    @property
    def delay(self) -> int:
        """The cycles from a row's last step to its result."""
        return self.total_delay + self.activation_delay
