"""The notebook representation of a design: a table with a row per tensor."""

from collections.abc import Sequence
from html import escape

from binsum.quant.design.base import Bounds
from binsum.quant.design.geometry import FLAT, Grid
from binsum.quant.design.inference import Node, TensorTypes
from binsum.quant.design.nodes import Sum
from binsum.quant.design.ports import Output, get_bit_width
from binsum.support.text_table import format_table

HEADER = ("Tensor", "Node", "Sources", "Positions", "Channels", "Max bits", "Binary adders")


def render_mime_bundle(nodes: Sequence[Node], types: TensorTypes, output: Output) -> dict[str, str]:
    """Return the table as plain text and as HTML, keyed by MIME type."""
    tensors = zip([None, *nodes], types.bounds, types.grids, strict=True)
    rows = [(str(index), *_format_tensor(*tensor)) for index, tensor in enumerate(tensors)]
    title = (
        f"Design: {len(types.bounds[0]):,} inputs -> {output.kind} "
        f"({', '.join(map(repr, output.names[:5]))}{', ...' * (len(output.names) > 5)})"
    )
    cells = "".join(
        f"<tr>{''.join(f'<{tag}>{cell}</{tag}>' for cell in row)}</tr>"
        for tag, row in (("th", HEADER), *(("td", row) for row in rows))
    )
    return {
        "text/plain": "\n".join([title, *format_table([HEADER, *rows])]),
        "text/html": f"<table><caption>{escape(title)}</caption>{cells}</table>",
    }


def _format_tensor(node: Node | None, bounds: Sequence[Bounds], grid: Grid) -> tuple[str, ...]:
    adder_count = ""
    if isinstance(node, Sum):
        adder_count = f"{sum(len(node.get_addend_groups(k)) for k in range(len(bounds))):,}"
    return (
        node.kind if node else "input",
        ", ".join(map(str, node.sources)) if node else "",
        "1" if grid == FLAT else f"{grid.height} x {grid.width}",
        f"{len(bounds):,}",
        str(max((get_bit_width(*channel) for channel in bounds), default=0)),
        adder_count,
    )
