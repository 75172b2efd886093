"""Gowin LittleBee."""

from binsum.hdl.targets.libraries import CellLibrary
from binsum.hdl.targets.memories import BLOCK_18_KBIT, LutRam, Memories
from binsum.hdl.targets.synthesis import AbsentPath, SynthesisScript
from binsum.hdl.targets.target import CarryChain, CostWeights, Delays, Target

TARGET = Target(
    name="gowin",
    lut_inputs=4,
    preferred_lut_inputs=4,
    carry=CarryChain(cell_positions=1, cell_has_luts=True, min_width=3),
    delays=Delays(lut=2.0, chain=2.6, carry=0.06, register=2.8),
    memories=Memories(
        block_widths=BLOCK_18_KBIT,
        block_cost=150,
        rom_bits_per_lut=8,
        mux_inputs_per_lut=1.3,
        lut_ram=LutRam(depth=16, width=4, luts=4, fraction=1 / 8),
    ),
    costs=CostWeights(unrolled=(1.0, 0.07), extrapolated=(0.64, 0.74)),
    synthesis=SynthesisScript(
        commands=("synth_gowin -nodsp -noiopads -nowidelut -top {top}",),
        luts={r"LUT\d|ALU": 1, r"RAM16S\w+": 4},
        carries="ALU",
        flip_flops=r"DFF\w*",
        rams=r"(SP|SDP|DP)(X9)?B?",
        other_endpoints=("BUFG", "GND", "VCC"),
        absent_paths=(AbsentPath(r"RAM16S\w+", "DO", r"DI|W\w+"),),
    ),
    library=CellLibrary(
        directories=("gowin",),
        model_files=("gowin/cells_sim.v",),
        # With an implicit sensitivity list, Icarus misses some changes of the inputs.
        model_patches=(("ALU", "always @*", "always @(I0, I1, I3)"),),
    ),
)
