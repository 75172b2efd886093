"""The interface through which quantization sees hardware."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

from binsum.quant.design import Design
from binsum.quant.graph.dual_graph import Floats
from binsum.quant.tables.model import TableCosts


class AddendCosts(NamedTuple):
    """The differentiable area model: an addend of ``b`` bits costs ``per_bit * b + per_addend``.

    With ``per_position``, a convolution's addend is charged at every output position. Otherwise it
    is charged once, and a dense layer on an image is time-multiplexed over the arriving positions:
    its datapath costs as much as ``datapath_positions`` positions' addends, and each addend costs
    ``storage_fraction`` of its usual cost for storage.
    """

    per_bit: float
    per_addend: float
    per_position: bool = False
    datapath_positions: float = 3.0
    storage_fraction: float = 0.2

    def compute_addend_costs(self, bits: Floats) -> Floats:
        return self.per_bit * bits + self.per_addend

    def scale_by(self, factor: float) -> Self:
        return self._replace(per_bit=factor * self.per_bit, per_addend=factor * self.per_addend)


class CostModel(Protocol):
    """Area costs on the target hardware. Sweeps pickle it."""

    @property
    def default_costs(self) -> AddendCosts:
        """The addend costs before anything is known about the design."""

    @property
    def table_costs(self) -> TableCosts:
        """The costs of truth tables, their comparators and their sums."""

    def select_costs(self, create_preview: Callable[[float], Design] | None) -> AddendCosts:
        """Return the addend costs of the engine that the final design is likely to use.

        ``create_preview(max_drop)`` quickly trains a design at ``default_costs``; it is None if the
        method cannot. It is called only when the choice depends on the design's size.
        """

    def estimate_luts(self, design: Design) -> int | None:
        """Return a fast estimate of the LUT count, or None if ``design`` cannot be laid out."""
