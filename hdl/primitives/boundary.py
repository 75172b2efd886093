"""Wires that synthesis does not optimize across.

ABC maps for delay first. Across a whole network it duplicates each activation function into the
adders that read it, which takes a tenth more LUTs. A module that is not flattened prevents that,
and contains no cells.
"""

from typing import Any

from amaranth.hdl import Module
from amaranth.lib import wiring


class Boundary(wiring.Component):  # type: ignore[misc]
    """``after`` equals ``before``.

    A platform can implement it with ``get_boundary(boundary)``. Otherwise it is plain wires.
    """

    def __init__(self, width: int) -> None:
        super().__init__({"before": wiring.In(width), "after": wiring.Out(width)})

    def elaborate(self, platform: Any) -> Any:
        if hasattr(platform, "get_boundary"):
            return platform.get_boundary(self)
        m = Module()
        m.d.comb += self.after.eq(self.before)
        return m
