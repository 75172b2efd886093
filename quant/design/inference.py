"""Bounds and shape inference for a list of nodes, with validation of how they are connected."""

from collections.abc import Sequence
from typing import Annotated

import pydantic

from binsum.quant.design.base import Bounds
from binsum.quant.design.geometry import FLAT, Grid
from binsum.quant.design.nodes import PointwiseNode
from binsum.quant.design.ports import Field
from binsum.quant.design.spatial import Pixels, SpatialNode

Node = Annotated[PointwiseNode | SpatialNode, pydantic.Field(discriminator="kind")]


class TensorTypes:
    """The channel ``bounds`` and spatial shapes (``grids``) of the tensors defined so far."""

    def __init__(self, inputs: Sequence[Field]) -> None:
        self.bounds = [[Bounds(field.low, field.high) for field in inputs]]
        self.grids = [FLAT]
        self._has_pixels = False

    def infer_next(self, node: Node) -> None:
        """Append the type of ``node``'s result. Raises ``ValueError`` if ``node`` is invalid."""
        index = len(self.bounds) - 1
        try:
            bounds = node.infer_bounds([each for k in node.sources for each in self.bounds[k]])
            grid = self._infer_grid(node, index)
        except IndexError:
            raise ValueError(f"node {index} reads a nonexistent tensor or channel") from None
        except ValueError as error:
            cause = "its lists differ in length" if "zip()" in str(error) else error
            raise ValueError(f"node {index}: {cause}") from None
        self.bounds.append(bounds)
        self.grids.append(grid)
        self._has_pixels |= isinstance(node, Pixels)

    def _infer_grid(self, node: Node, index: int) -> Grid:
        if index and (0 in node.sources if self._has_pixels else isinstance(node, Pixels)):
            raise ValueError("a pixels node must be node 0 and the only reader of the inputs")
        if isinstance(node, SpatialNode) and not (self._has_pixels or isinstance(node, Pixels)):
            raise ValueError(f"a {node.kind} node requires a pixels node as node 0")
        grid, *other_grids = {self.grids[source] for source in node.sources}
        if other_grids:
            raise ValueError(f"its sources {node.sources} are images of different sizes")
        return node.infer_shape(grid)
