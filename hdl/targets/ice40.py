"""Lattice iCE40."""

from binsum.hdl.targets.libraries import CellLibrary
from binsum.hdl.targets.memories import Memories
from binsum.hdl.targets.synthesis import SynthesisScript
from binsum.hdl.targets.target import CarryChain, CostWeights, Delays, Target

# What the library's header defines for Verilog-2005, which has no default values for ports.
_MACROS = """\
`define SB_DFF_INIT initial Q = 0;
`define ICE40_DEFAULT_ASSIGNMENT_V(value)
`define ICE40_DEFAULT_ASSIGNMENT_0
`define ICE40_DEFAULT_ASSIGNMENT_1
"""

TARGET = Target(
    name="ice40",
    lut_inputs=4,
    preferred_lut_inputs=4,
    unpacked_flip_flops=0.6,
    carry=CarryChain(cell_positions=1, cell_has_luts=False, min_width=3),
    delays=Delays(lut=2.9, chain=3.6, carry=0.3, register=4.5),
    memories=Memories(
        block_widths={256: 16, 512: 8, 1024: 4, 2048: 2},
        block_cost=100,
        rom_bits_per_lut=8,
        mux_inputs_per_lut=1.3,
        lut_ram=None,
    ),
    costs=CostWeights(
        unrolled=(1.0, 0.02),
        extrapolated=(0.62, 0.30),
        inner_lut=0.88,
        rom_lut=0.96,
        comparator_bit=1.2,
        counter_bit=1.2,
    ),
    synthesis=SynthesisScript(
        commands=(
            "synth_ice40 -top {top} -run :map_ram",
            # Yosys reorders a block RAM's contents with XORs, in which an undefined bit would
            # corrupt a defined one.
            "memory_libmap -lib +/ice40/brams.txt",
            "setundef -zero -params t:$__ICE40_RAM4K_",
            "synth_ice40 -top {top} -run map_ram:",
        ),
        luts={"SB_LUT4": 1},
        carries="SB_CARRY",
        flip_flops=r"SB_DFF\w*",
        rams=r"SB_(SP)?RAM\w+",
    ),
    library=CellLibrary(directories=("ice40",), model_files=("ice40/cells_sim.v",), macros=_MACROS),
)
