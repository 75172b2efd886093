"""Incremental construction of a design."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from binsum.quant.design.base import Bounds, Integers
from binsum.quant.design.design import Design
from binsum.quant.design.geometry import Grid
from binsum.quant.design.inference import Node, TensorTypes
from binsum.quant.design.nodes import Concatenate, Requantize, Sum, Table
from binsum.quant.design.ports import Field, Output


class NamedDesign(NamedTuple):
    """A design, and by node index the source model's layer that a node computes.

    The names are not part of the design, since they affect no value. Passes keep node indices.
    """

    design: Design
    layer_names: Mapping[int, str]


class DesignBuilder:
    """Numbers the tensors of a new design and validates each node as it is added.

    Tensor 0 is the input. Every ``add_*`` method returns the index of the resulting tensor, and
    raises ``ValueError`` for an invalid node, such as one whose values need more than 62 bits.
    """

    def __init__(self, inputs: Iterable[Field]) -> None:
        self.inputs = tuple(inputs)
        self.nodes: list[Node] = []
        self.layer_names: dict[int, str] = {}
        self._types = TensorTypes(self.inputs)

    @classmethod
    def from_design(cls, design: Design) -> Self:
        """Return a builder that appends to the nodes of ``design``."""
        builder = cls(design.inputs)
        for node in design.nodes:
            builder.add_node(node)
        return builder

    @property
    def last_tensor(self) -> int:
        return len(self.nodes)

    @property
    def bounds(self) -> list[list[Bounds]]:
        """The bounds of each channel of each tensor."""
        return self._types.bounds

    @property
    def grids(self) -> list[Grid]:
        """The spatial shape of each tensor."""
        return self._types.grids

    def get_bounds_array(self, tensor: int) -> Integers:
        """Return an array of two rows: the lows and the highs of the channels of ``tensor``."""
        return np.array(self.bounds[tensor], np.int64).reshape(-1, 2).T

    def add_node(self, node: Node) -> int:
        self._types.infer_next(node)
        self.nodes.append(node)
        return self.last_tensor

    def add_sum(self, source: int, weights: Integers, offsets: ArrayLike = 0) -> int:
        """Add ``source @ weights + offsets``."""
        offsets = np.broadcast_to(np.asarray(offsets, np.int64), weights.shape[1])
        return self.add_node(Sum.from_matrix(source, weights, offsets))

    def add_requantize(
        self,
        source: int,
        *,
        lows: ArrayLike,
        highs: ArrayLike,
        shifts: ArrayLike = 0,
        channels: ArrayLike | None = None,
    ) -> int:
        """Add ``clip(source[channels] >> shifts, lows, highs)``, by default of all channels."""
        indices = np.arange(len(self.bounds[source])) if channels is None else np.asarray(channels)
        columns = {"channels": indices, "shifts": shifts, "lows": lows, "highs": highs}
        fields = {
            name: to_int_tuple(np.broadcast_to(column, indices.shape))
            for name, column in columns.items()
        }
        return self.add_node(Requantize.model_validate({"sources": (source,), **fields}))

    def add_table(self, source: int, firsts: ArrayLike, entries: Iterable[ArrayLike]) -> int:
        """Add a table per channel; ``entries[k][0]`` is the result for the value ``firsts[k]``."""
        tables = tuple(map(to_int_tuple, entries))
        first_values = to_int_tuple(np.broadcast_to(firsts, len(tables)))
        return self.add_node(Table(sources=(source,), firsts=first_values, entries=tables))

    def add_concatenate(self, sources: Sequence[int]) -> int:
        """Concatenate the channels of ``sources``. A single source is returned without a node."""
        if len(sources) == 1:
            return sources[0]
        return self.add_node(Concatenate(sources=tuple(sources)))

    def set_layer_name(self, tensor: int, name: str | None) -> None:
        """Record that the node of ``tensor`` computes the source model's layer ``name``, if any."""
        if name:
            self.layer_names[tensor - 1] = name

    def build(self, output: Output) -> Design:
        """Return the design whose scores are the last tensor."""
        return Design(inputs=self.inputs, nodes=tuple(self.nodes), output=output)


def to_int_tuple(values: ArrayLike) -> tuple[int, ...]:
    """Convert a vector to the Python integers that node fields hold."""
    return tuple(np.asarray(values, np.int64).tolist())
