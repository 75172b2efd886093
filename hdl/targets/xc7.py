"""AMD (Xilinx) 7 series."""

from binsum.hdl.targets.libraries import CellLibrary
from binsum.hdl.targets.memories import BLOCK_18_KBIT, LutRam, Memories
from binsum.hdl.targets.synthesis import AbsentPath, SynthesisScript
from binsum.hdl.targets.target import (
    BASIC_COUNTERS,
    CarryChain,
    CostWeights,
    Delays,
    ParallelCounter,
    Target,
)

# An adder's LUT6 has five spare inputs.
_WIDE_COUNTERS = ((4, 0, 3), (5, 0, 3), (2, 2, 3), (3, 1, 3), (3, 2, 3), (4, 1, 3), (2, 3, 4))

TARGET = Target(
    name="xc7",
    lut_inputs=6,
    preferred_lut_inputs=5,  # ABC counts a LUT6 as nearly two narrower LUTs.
    shift_register_lengths=range(3, 33),
    carry=CarryChain(
        cell_positions=4,
        cell_has_luts=False,
        min_width=3,
        fused=True,
        counters=(*BASIC_COUNTERS, *map(ParallelCounter._make, _WIDE_COUNTERS)),
        group_cost=1.5,
    ),
    delays=Delays(lut=0.9, chain=1.5, carry=0.03, register=1.2),
    memories=Memories(
        block_widths=BLOCK_18_KBIT,
        block_cost=60,
        rom_bits_per_lut=45,
        mux_inputs_per_lut=3,
        lut_ram=LutRam(depth=64, width=3, luts=4, fraction=1 / 4),
    ),
    costs=CostWeights(
        unrolled=(1.0, 0.1),
        extrapolated=(0.40, 0.05),
        addend_bit=0.55,
        one_bit_addend=0.6,
        sharing_rounds=(0.5, 0.7, 0.9),
        inner_lut=0.6,
        rom_lut=1.25,
        comparator_bit=0.1,
        counter_bit=0.9,
    ),
    synthesis=SynthesisScript(
        commands=("synth_xilinx -nodsp -noiopad -nowidelut -flatten -top {top}",),
        luts={
            r"LUT\d|INV|SRLC?(16|32)E|RAM(32|64)X1S": 1,
            r"RAM(32|64)X1D|RAM128X1S": 2,
            r"RAM(32|64)M|RAM128X1D|RAM256X1S": 4,
        },
        carries="CARRY4",
        flip_flops=r"FD\w+",
        rams=r"RAMB\w+",
        other_endpoints=(r"SRL\w+", "BUFG", "GND", "VCC"),
        ripple_cells=("CARRY4",),
        absent_paths=(AbsentPath(r"RAM\w+", r"\w+", r"DI\w*|D|W\w*"),),
    ),
    library=CellLibrary(directories=("xilinx",), model_files=("xilinx/cells_sim.v",)),
)
