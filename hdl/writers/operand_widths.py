"""A Yosys plugin with the pass ``widen_operands``. Only the Yosys subprocess imports it.

Amaranth trims the operands of an operator, and Verilator's lint warns about unequal widths.
"""

from typing import Any

from pyosys import libyosys

# For each cell type: the operands to extend, and the ports of which the widest gives the width.
_RULES = {
    **dict.fromkeys(("$add", "$sub", "$and", "$or", "$xor"), ("AB", "ABY")),
    **dict.fromkeys(("$eq", "$ne", "$lt", "$le", "$gt", "$ge"), ("AB", "AB")),
    **dict.fromkeys(("$shl", "$shr", "$sshr", "$not", "$neg"), ("A", "AY")),
}
# Most cells are gates of one bit, which Yosys filters out far faster than Python does.
_SELECTION = "r:A_WIDTH!=1 r:B_WIDTH!=1 r:Y_WIDTH!=1"


class WidenOperands(libyosys.Pass):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("widen_operands", "extend the operands of each operator to one width")

    def execute(self, arguments: Any, design: Any) -> None:
        libyosys.run_pass(f"select {_SELECTION}", design)
        for module in design.all_selected_modules():
            for cell in module.selected_cells():
                if rule := _RULES.get(cell.type.str()):
                    _extend_operands(cell, *rule)
        libyosys.run_pass("select -clear", design)


def _extend_operands(cell: Any, operands: str, ports: str) -> None:
    width = max(cell.getPort(f"\\{port}").size() for port in ports)
    for port in operands:
        signal = libyosys.SigSpec(cell.getPort(f"\\{port}"))
        signal.extend_u0(width, cell.getParam(f"\\{port}_SIGNED").as_bool())
        cell.setPort(f"\\{port}", signal)
    cell.fixup_parameters()


# Constructing a pass registers it.
PASS = WidenOperands()
