"""The interface that every node kind implements.

A tensor has one column per channel, and one row per sample or, in an image, per position of each
sample. Tensor 0 is the input, and node ``k`` computes tensor ``k + 1`` from the earlier tensors in
its ``sources``. An *operand* is an index into the concatenated channels of a node's sources.
"""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
import pydantic
from numpy.typing import NDArray

from binsum.quant.design.geometry import Grid
from binsum.quant.design.ports import Record

Integers = NDArray[np.int64]

# Every value and partial sum has a smaller magnitude, so that int64 arithmetic is exact.
MAGNITUDE_LIMIT = 1 << 62
Int63 = Annotated[int, pydantic.Field(gt=-MAGNITUDE_LIMIT, lt=MAGNITUDE_LIMIT)]
Index = Annotated[int, pydantic.Field(ge=0, lt=1 << 31)]


class Bounds(NamedTuple):
    """The minimum and maximum of one channel over all port values."""

    low: int
    high: int

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    @property
    def range_bits(self) -> int:
        """The bit width of ``value - low``, which is 0 for a constant."""
        return (self.high - self.low).bit_length()


class BaseNode(Record):
    """A node declares its bounds, shape, values and operands; ``analysis`` derives the rest.

    A subclass has the fields ``kind`` and ``sources``. The defaults describe a node that computes
    each position independently.
    """

    # Each channel is a neuron or a truth table. Reports list the node as a layer.
    is_layer: ClassVar[bool] = False
    # Each value copies or quantizes one operand, so it uses no more operand bits than it has.
    forwards_operand: ClassVar[bool] = False

    @abstractmethod
    def infer_bounds(self, source: Sequence[Bounds]) -> list[Bounds]:
        """Return each channel's bounds, given those of the concatenated source channels.

        Raises ``ValueError`` or ``IndexError`` if the node is invalid for ``source``.
        """

    def infer_shape(self, source: Grid) -> Grid:
        """Return the spatial shape of the result, given the one that all sources share."""
        return source

    @abstractmethod
    def evaluate(self, source: Integers) -> Integers:
        """Compute the result from the concatenated sources, which must not be modified.

        The dtype of ``source`` holds the bounds of both the sources and the result.
        """

    @abstractmethod
    def get_operands(self, channel: int) -> Sequence[int]:
        """Return the operands that ``channel`` depends on, at any position."""

    def get_operands_at(self, channel: int, position: int) -> Sequence[tuple[int, int]]:
        """Return the ``(operand, source position)`` pairs of one value, excluding padding."""
        return [(operand, position) for operand in self.get_operands(channel)]

    def get_operand_masks(
        self, channel: int, source: Sequence[Bounds]
    ) -> Iterable[tuple[int, int]] | None:
        """Return ``(operand, mask of two's complement bits)`` pairs, if only those are read."""
        return None

    def get_addend_groups(self, channel: int) -> Sequence[Sequence[int]]:
        """Return a neuron's operands, grouped by the adder or table that reads them."""
        return [self.get_operands(channel)]
