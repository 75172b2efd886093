"""The simulation models of a family's library cells, for gate-level simulation."""

import re

import jinja2

from binsum.hdl.targets import get_target
from binsum.sim.harness import read_resource

_MODULE = re.compile(r"^module\s+(\w+).*?^endmodule", re.MULTILINE | re.DOTALL)
# The first word of an indented line, which is the cell type if the line is an instance.
_FIRST_WORD = re.compile(r"^[ \t]+(\w+)", re.MULTILINE)
# A memory bit that Yosys leaves undefined is zero in a bitstream.
_INIT_PARAMETER = re.compile(r"\.INIT\w*\(\d+'[bh]\w+\)")
_SPECIFY_BLOCK = re.compile(r"\bspecify\b.*?\bendspecify\b", re.DOTALL)


def append_cell_models(netlist: str, family: str) -> str:
    """Return ``netlist`` followed by the model of each cell type that it instantiates.

    The models come with Yosys, except those of the block RAMs in ``rams.v.jinja``.
    """
    library = get_target(family).library
    ram_models = jinja2.Template(read_resource("rams.v.jinja").decode(), trim_blocks=True).render()
    sources = [*library.read_models(), ram_models]
    models = {match[1]: match[0] for source in sources for match in _MODULE.finditer(source)}
    for cell, old, new in library.model_patches:
        models[cell] = models[cell].replace(old, new)
    parts = [_INIT_PARAMETER.sub(lambda match: match[0].replace("x", "0"), netlist), library.macros]
    for part in parts:  # The list grows, since a model may instantiate other cells.
        for cell in sorted(models.keys() & _FIRST_WORD.findall(part)):
            parts.append(_SPECIFY_BLOCK.sub("", models.pop(cell)))
    return "\n".join([*parts, ""])
