"""A family's Yosys script, and how to count the cells that it produces."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from binsum.hdl.resources import Resources


class AbsentPath(NamedTuple):
    """Patterns for a cell type, an output, and inputs without a combinational path to it."""

    cell: str
    output: str
    inputs: str


@dataclass(frozen=True, kw_only=True)
class SynthesisScript:
    """Yosys ``commands``, in which ``{top}`` is the top module, and patterns for the cell types.

    ``luts`` gives the LUTs in each type. ``other_endpoints`` matches the types besides flip-flops
    and block RAMs that are no logic level. In ``ripple_cells``, bit ``k`` of an output depends only
    on bits 0 to ``k`` of each input.
    """

    commands: tuple[str, ...]
    luts: Mapping[str, int]
    carries: str
    flip_flops: str
    rams: str
    other_endpoints: tuple[str, ...] = ()
    ripple_cells: tuple[str, ...] = ()
    absent_paths: tuple[AbsentPath, ...] = ()

    def format_commands(self, top: str) -> list[str]:
        """Return the commands that map the loaded module ``top`` to the family's cells."""
        # ABC would end with an equivalence check that takes many times longer than the mapping.
        setting = "scratchpad -set abc9.verify false"
        return [setting, *(command.format(top=top) for command in self.commands)]

    def count_resources(self, cell_counts: Mapping[str, int]) -> Resources:
        """Return the resources of a netlist that has ``cell_counts[type]`` cells of each type."""

        def count_cells(pattern: str) -> int:
            return sum(count for name, count in cell_counts.items() if re.fullmatch(pattern, name))

        return Resources(
            luts=sum(count_cells(pattern) * luts for pattern, luts in self.luts.items()),
            flip_flops=count_cells(self.flip_flops),
            rams=count_cells(self.rams),
            carries=count_cells(self.carries),
        )

    def is_logic(self, cell_type: str) -> bool:
        """Return whether cells of ``cell_type`` count towards the logic depth."""
        endpoints = (self.flip_flops, self.rams, r"\$scopeinfo", *self.other_endpoints)
        return not re.fullmatch("|".join(endpoints), cell_type)

    def select_input_bits(
        self, cell_type: str, output: str, bit_index: int, inputs: Iterable[str]
    ) -> dict[str, slice]:
        """Return the bits of the ``inputs`` with a combinational path to ``output[bit_index]``.

        Synthesis may connect a carry cell's low outputs to its high inputs, which is no loop.
        """
        for path in self.absent_paths:
            if re.fullmatch(path.cell, cell_type) and re.fullmatch(path.output, output):
                inputs = [port for port in inputs if not re.fullmatch(path.inputs, port)]
        end = bit_index + 1 if cell_type in self.ripple_cells else None
        return dict.fromkeys(inputs, slice(end))
