"""Construction of a netlist."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from binsum.hdl.cost_model import CostTag
from binsum.hdl.netlist.cells import BooleanFunction, Cell, Chain, Lut
from binsum.hdl.targets import Target


class Netlist:
    """Cells in topological order.

    Nets 1 to ``input_bits`` are the input fields' bits. ``levels[net]`` is the most chains on a
    path to ``net``. New cells get the cost tag ``tag``.
    """

    def __init__(self, target: Target, input_bits: int) -> None:
        self.target = target
        self.input_bits = input_bits
        self.cells: list[Cell] = []
        self.levels = [0] * (input_bits + 1)
        self.tag = CostTag(None, "ports")
        self._luts: dict[BooleanFunction, int] = {}

    @contextmanager
    def tag_cells(self, tag: CostTag) -> Iterator[None]:
        previous, self.tag = self.tag, tag
        yield
        self.tag = previous

    def add_inputs(self, count: int) -> list[int]:
        """Return the literals of ``count`` new nets that no cell drives."""
        return [2 * net for net in self._allocate_nets(count, 0)]

    def add_lut(self, function: BooleanFunction) -> int:
        """Return the literal of ``function``. Trivial and repeated functions add no LUT."""
        literal = function.as_literal()
        if literal is not None:
            return literal
        if function not in self._luts:
            nets = self._allocate_nets(1, self._get_max_level(function.inputs))
            self.cells.append(Lut(function, nets, self.tag))
            self._luts[function] = 2 * nets[0]
        return self._luts[function]

    def add_chain(
        self, direct: list[int], operand: list[BooleanFunction], carry_in: int, width: int
    ) -> list[int]:
        """Add a carry chain, and return the ``width`` literals of its sum."""
        cell = Chain(tuple(direct), tuple(operand), carry_in, range(0), self.tag)
        cell.outputs = self._allocate_nets(
            width, self._get_max_level(cell.get_input_literals()) + 1
        )
        self.cells.append(cell)
        return [2 * net for net in cell.outputs]

    def find_live_cells(self, outputs: Iterable[int]) -> list[Cell]:
        """Return the cells that ``outputs`` depend on, without unused upper chain positions."""
        needed = {literal >> 1 for literal in outputs}
        cells: list[Cell] = []
        for cell in reversed(self.cells):
            last = next((net for net in reversed(cell.outputs) if net in needed), None)
            if last is None:
                continue
            if isinstance(cell, Chain) and last != cell.outputs[-1]:
                nets = range(cell.outputs.start, last + 1)
                direct, operand = cell.direct[: len(nets)], cell.operand[: len(nets)]
                cell = Chain(direct, operand, cell.carry_in, nets, cell.tag)
            needed.update([literal >> 1 for literal in cell.get_input_literals()])
            cells.append(cell)
        return cells[::-1]

    def _get_max_level(self, literals: Iterable[int]) -> int:
        levels = self.levels
        return max([levels[literal >> 1] for literal in literals])

    def _allocate_nets(self, count: int, level: int) -> range:
        self.levels += [level] * count
        return range(len(self.levels) - count, len(self.levels))
