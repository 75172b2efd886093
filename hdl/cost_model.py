"""Area estimates: their record, their accumulation, and a model that is linear in addend bits."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from binsum.hdl.resources import Resources
from binsum.hdl.targets import Target
from binsum.quant.design import Bounds, Design, Neuron, Sum
from binsum.quant.design.analysis import count_operand_bits
from binsum.quant.design.digits import to_signed_digits

# An unrolled addend bit takes at least about this many LUTs, however well sums are shared.
MIN_LUTS_PER_BIT = 0.2


class CostTag(NamedTuple):
    """The owner of a cost: a design node's index (None for the ports), and a category."""

    node: int | None
    kind: str


RANGE_CHECK_TAG = CostTag(None, "range check")
LOOKUP_KIND = "lookups"


@dataclass(frozen=True, kw_only=True)
class Estimate(Resources):
    """An estimated area, and two breakdowns that each add up to it.

    ``by_node`` is keyed by the index in ``Design.nodes``, with None for the ports and the argmax.
    ``by_kind`` has sums, shared sums, offsets, negation, saturation, thresholds, tables, lookups,
    products, argmax, range check and pipeline, where they have a cost. ``depth`` is the most cells
    on a path within a stage, ``clock`` the maximum frequency in MHz, and ``parameter_bits`` the
    size of the weights in memory.
    """

    by_node: dict[int | None, Resources]
    by_kind: dict[str, Resources]
    depth: int
    clock: float
    parameter_bits: int = 0


class CostAccumulator:
    """The cells of an engine's parts, by cost tag. Fractions are rounded once for each tag."""

    def __init__(self) -> None:
        self._totals: dict[CostTag, list[float]] = defaultdict(lambda: [0, 0, 0, 0])
        self.parameter_bits = 0

    def add_cost(
        self, tag: CostTag, luts: float = 0, flip_flops: int = 0, rams: int = 0, carries: float = 0
    ) -> None:
        if luts or flip_flops or rams or carries:
            total = self._totals[tag]
            total[:] = total[0] + luts, total[1] + flip_flops, total[2] + rams, total[3] + carries

    def add_resources(self, tag: CostTag, resources: Resources) -> None:
        self.add_cost(tag, resources.luts, resources.flip_flops, resources.rams, resources.carries)

    def build_estimate(self, *, depth: int, period: float) -> Estimate:
        """Return the totals. ``period`` is the minimum clock period, in nanoseconds."""
        by_node: dict[int | None, Resources] = {}
        by_kind: dict[str, Resources] = {}
        for (node, kind), total in self._totals.items():
            resources = Resources(*map(round, total))
            by_node[node] = by_node.get(node, Resources()) + resources
            by_kind[kind] = by_kind.get(kind, Resources()) + resources
        return Estimate(
            **vars(sum(by_kind.values(), Resources())),
            by_node=by_node,
            by_kind=by_kind,
            depth=depth,
            clock=1000 / period,
            parameter_bits=self.parameter_bits,
        )


def count_addend_bits(design: Design) -> int:
    """Return the bits of all addends of all sums, with one addend per signed digit."""
    return sum(
        count_bits_by_channel(node.neurons, design.bounds[node.sources[0]]).total()
        for node in design.nodes
        if isinstance(node, Sum)
    )


def count_bits_by_channel(neurons: Iterable[Neuron], bounds: Sequence[Bounds]) -> Counter[int]:
    """Return the addend bits that each channel with these ``bounds`` contributes to ``neurons``."""
    uses: Counter[int] = Counter()
    for neuron in neurons:
        for adder in neuron.adders:
            uses.update(adder.members * len(to_signed_digits(adder.scale)))
    return Counter({channel: count * bounds[channel].range_bits for channel, count in uses.items()})


def extrapolate_luts(target: Target, *, addend_bits: int, signed_digit_count: int) -> int:
    """Return the LUTs of an unrolled network that is known only by its size."""
    per_bit, per_digit = target.costs.extrapolated
    return round(per_bit * addend_bits + per_digit * signed_digit_count)


def compute_lut_lower_bound(design: Design) -> int:
    """Return a number of LUTs that the unrolled or streaming engine of ``design`` exceeds.

    A streaming engine need not unroll the layers that follow its last image.
    """
    bits = sum(
        count_operand_bits(design, index)
        for index, node in enumerate(design.nodes)
        if isinstance(node, Sum) and (design.grids[index + 1].positions > 1 or not design.pixels)
    )
    return int(MIN_LUTS_PER_BIT * bits)
