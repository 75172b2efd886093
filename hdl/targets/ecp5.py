"""Lattice ECP5."""

from binsum.hdl.targets.libraries import CellLibrary
from binsum.hdl.targets.memories import BLOCK_18_KBIT, LutRam, Memories
from binsum.hdl.targets.synthesis import AbsentPath, SynthesisScript
from binsum.hdl.targets.target import CarryChain, CostWeights, Delays, Target

TARGET = Target(
    name="ecp5",
    lut_inputs=4,
    preferred_lut_inputs=4,
    carry=CarryChain(cell_positions=2, cell_has_luts=True, min_width=5),
    delays=Delays(lut=1.35, chain=2.1, carry=0.04, register=2.8),
    memories=Memories(
        block_widths=BLOCK_18_KBIT,
        block_cost=150,
        rom_bits_per_lut=8,
        mux_inputs_per_lut=1.3,
        lut_ram=LutRam(depth=16, width=4, luts=6, fraction=3 / 4),
        slow_reads=True,
    ),
    costs=CostWeights(
        unrolled=(1.0, 0.06),
        extrapolated=(0.61, 1.25),
        one_bit_addend=1.72,
        inner_lut=1.0,
        rom_lut=1.2,
        comparator_bit=1.4,
        counter_bit=1.7,
    ),
    synthesis=SynthesisScript(
        commands=("synth_ecp5 -nodsp -nowidelut -top {top}",),
        luts={"LUT4": 1, "CCU2C": 2, "TRELLIS_DPR16X4": 6},
        carries="CCU2C",
        flip_flops="TRELLIS_FF",
        rams=r"P?DPW?16KD",
        absent_paths=(
            AbsentPath("TRELLIS_DPR16X4", "DO", r"DI|W\w+"),
            AbsentPath("CCU2C", "S0", r"\w1"),
        ),
    ),
    library=CellLibrary(
        directories=("ecp5", "lattice"), model_files=("ecp5/common_sim.vh", "ecp5/ccu2c_sim.vh")
    ),
)
