"""The description of an FPGA family."""

from dataclasses import dataclass
from typing import NamedTuple

from binsum.hdl.resources import Resources
from binsum.hdl.targets.libraries import CellLibrary
from binsum.hdl.targets.memories import Memories
from binsum.hdl.targets.synthesis import SynthesisScript


class ParallelCounter(NamedTuple):
    """A generalized parallel counter: the sum of bits from two adjacent columns of a bit heap."""

    low_inputs: int
    high_inputs: int
    outputs: int


# No operand, a wire, a half adder and a full adder. Every family's counters begin with these.
BASIC_COUNTERS = (
    ParallelCounter(0, 0, 1),
    ParallelCounter(1, 0, 1),
    ParallelCounter(2, 0, 2),
    ParallelCounter(3, 0, 2),
)


@dataclass(frozen=True, kw_only=True)
class CarryChain:
    """A family's adders, as the compressor-tree mapper sees them."""

    cell_positions: int  # Adder positions in one carry cell.
    cell_has_luts: bool  # Whether a carry cell contains its positions' LUTs, used or not.
    min_width: int  # Synthesis builds adders with fewer outputs from LUTs alone.
    fused: bool = False  # Whether an adder's LUT has spare inputs for one output of a counter.
    # A counter that is not fused needs LUTs of its own, which only the basic ones repay.
    counters: tuple[ParallelCounter, ...] = BASIC_COUNTERS
    # The mapper charges group_cost LUTs for each started group of group_positions positions.
    group_cost: float = 0.0
    group_positions: int = 4

    def count_cells(self, width: int) -> int:
        """Return the carry cells that ``width`` positions occupy."""
        return -(-width // self.cell_positions)


@dataclass(frozen=True, kw_only=True)
class Delays:
    """Propagation delays in nanoseconds."""

    lut: float  # One LUT and the net that drives it.
    chain: float  # Entering and leaving a carry chain, with its nets.
    carry: float  # One position along a carry chain.
    register: float  # Clock to output, setup, and one net across the device.


@dataclass(frozen=True, kw_only=True)
class CostWeights:
    """Fitted area coefficients, in LUTs unless stated otherwise."""

    # For training: the cost of an addend's bit, and of the addend itself. Only the ratio matters,
    # which benchmarks/costs.py fits to Yosys's counts.
    unrolled: tuple[float, float]
    # Per addend bit and per signed digit of a network that is too large to lay out. Fitted to the
    # layouts of two rounded networks, with 8-bit and with 3-bit addends.
    extrapolated: tuple[float, float]
    # One bit of an unrolled addend, where a streaming engine weighs that against lanes.
    addend_bit: float = 1.0
    # One addend of a sum of 50 one-bit addends, such as truth tables, as Yosys counts it.
    one_bit_addend: float = 1.46
    # One bit of a bit heap, carry cells included, in each round of subexpression sharing. The first
    # rounds use less, so that poor chains do not consume the bits of better ones.
    sharing_rounds: tuple[float, ...] = (0.7, 1.0, 1.2)
    # A flip-flop, where the same function can be built from LUTs, flip-flops or block RAM.
    flip_flop: float = 0.5
    # For RTL primitives, fitted to Yosys's counts of folded engines: one LUT of a greedy packing
    # that feeds only other LUTs, one LUT of a ROM, one bit of a comparator, and one of a counter.
    inner_lut: float = 1.05
    rom_lut: float = 1.1
    comparator_bit: float = 1.0
    counter_bit: float = 1.8


@dataclass(frozen=True, kw_only=True, eq=False)
class Target:
    """Everything that mapping, estimation, synthesis and simulation know about one family.

    Synthesis rarely packs plain gates into LUTs of more than ``preferred_lut_inputs`` inputs.
    ``shift_register_lengths`` holds the numbers of chained flip-flops that synthesis replaces with
    one LUT. ``unpacked_flip_flops`` is the fraction of flip-flops that make a LUT unusable, because
    a logic cell's flip-flop can be driven only through that cell's LUT.
    """

    name: str
    lut_inputs: int
    preferred_lut_inputs: int
    carry: CarryChain
    delays: Delays
    memories: Memories
    costs: CostWeights
    synthesis: SynthesisScript
    library: CellLibrary
    shift_register_lengths: range = range(0)
    unpacked_flip_flops: float = 0.0

    def estimate_shift_register(self, length: int, width: int = 1) -> Resources:
        """Return the cells of ``width`` chains of ``length`` flip-flops without a reset or taps."""
        lengths = self.shift_register_lengths
        if lengths and length >= lengths.start:
            return Resources(luts=width * -(-length // lengths[-1]))
        return Resources(flip_flops=width * length)

    def weigh_resources(self, resources: Resources) -> float:
        """Return one cost in LUTs, by which to choose among implementations."""
        flip_flops = resources.flip_flops * self.costs.flip_flop
        return resources.luts + flip_flops + resources.rams * self.memories.block_cost
