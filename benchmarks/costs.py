"""The LUTs of unrolled designs by layer and by kind, and the estimate's error against Yosys.

    python benchmarks/costs.py BUILD... [--families xc7 ecp5] [--no-synthesis]

Each BUILD is a directory from ``binsum compile --output scores``. Prints Markdown tables.
"""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

from binsum.boards.synthesis import synthesize_area
from binsum.hdl.cost_model import count_bits_by_channel
from binsum.hdl.schedule import Schedule
from binsum.hdl.targets import TARGETS
from binsum.hdl.unrolled.engine import UnrolledEngine
from binsum.quant.design import Design, Sum


class LayerCost(NamedTuple):
    """A sum, and the LUTs of all nodes from it up to the next sum."""

    addends: int
    bits: int
    luts: int


def measure_layers(engine: UnrolledEngine) -> Iterator[LayerCost]:
    design, costs = engine.design, engine.estimate().by_node
    sums = {index: node for index, node in enumerate(design.nodes) if isinstance(node, Sum)}
    for (index, node), end in zip(sums.items(), [*sums, len(design.nodes)][1:], strict=True):
        yield LayerCost(
            sum(len(adder.members) for neuron in node.neurons for adder in neuron.adders),
            count_bits_by_channel(node.neurons, design.bounds[node.sources[0]]).total(),
            sum(costs[later].luts for later in range(index, end) if later in costs),
        )


def print_family_table(family: str, designs: Mapping[str, Design], *, synthesis: bool) -> None:
    print(f"\n| {family} | Estimate | Yosys | Error | By layer | By kind |\n" + "|---" * 6 + "|")
    all_layers: list[LayerCost] = []
    for name, design in designs.items():
        engine = UnrolledEngine(design, Schedule(family=family, stages=0))
        estimate, layers, synthesis_cells = engine.estimate(), list(measure_layers(engine)), "- | -"
        if synthesis:
            luts = synthesize_area(engine.verilog("net"), "net", family).luts
            synthesis_cells = f"{luts:,} | {(estimate.luts - luts) / max(luts, 1):+.1%}"
        by_layer = " + ".join(f"{layer.luts:,}" for layer in layers)
        by_kind = ", ".join(f"{kind} {cost.luts:,}" for kind, cost in estimate.by_kind.items())
        print(
            f"| {name} | {estimate.luts:,} | {synthesis_cells} | {by_layer} | {by_kind} |",
            flush=True,
        )
        all_layers += layers
    addends, bits, totals = np.array(all_layers).T
    (per_bit, per_addend), _ = nnls(np.column_stack((bits, addends)), totals)
    print(
        f"\nFitted LUTs: {per_bit:.2f} for each addend bit, and {per_addend:.2f} for each addend."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs="+", type=Path)
    parser.add_argument("--families", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--synthesis", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    designs = {build.name: Design.load(build / "design.json") for build in arguments.builds}
    for family in arguments.families:
        print_family_table(family, designs, synthesis=arguments.synthesis)


if __name__ == "__main__":
    main()
