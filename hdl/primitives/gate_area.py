"""The area of a ``GateGraph``: dead-logic removal, LUT packing and shift-register inference."""

from collections import Counter
from collections.abc import Sequence

from binsum.hdl.cost_model import CostAccumulator
from binsum.hdl.primitives.gate_graph import NO_COST, GateGraph, GateNode, NodeKind

_GATE_KINDS = (NodeKind.GATE, NodeKind.ROM_GATE)


def add_graph_costs(costs: CostAccumulator, graph: GateGraph, outputs: Sequence[int]) -> None:
    """Add the cells that the literals ``outputs`` depend on to ``costs``."""
    nodes, weights = graph.nodes, graph.target.costs
    fanouts = _count_fanouts(nodes, outputs)
    gates, wires = [], set(outputs)
    for index in sorted(fanouts):
        node = nodes[index]
        if node.kind in _GATE_KINDS:
            gates.append(index)
            continue
        wires.update(node.inputs)
        if node.cost is not NO_COST:
            costs.add_cost(node.tag, *node.cost)
    roots = {literal >> 1 for literal in wires}
    cuts = _choose_cuts(graph, gates, fanouts, roots)
    mapped = set(roots)
    for index in reversed(gates):
        if index in mapped:
            mapped.update(cuts[index])
            # Every mapping has a LUT for each root. Only the number of inner LUTs is uncertain.
            luts = 1 if index in roots else weights.inner_lut
            is_rom = nodes[index].kind is NodeKind.ROM_GATE
            costs.add_cost(nodes[index].tag, weights.rom_lut if is_rom else luts)
    for literal in sorted(wires):
        # A LUT can drive either polarity, but not both.
        if literal > 1 and literal & 1 and (literal >> 1 not in cuts or literal ^ 1 in wires):
            costs.add_cost(nodes[literal >> 1].tag, luts=1)
    _add_flip_flop_costs(costs, graph, fanouts)


def _count_fanouts(nodes: Sequence[GateNode], outputs: Sequence[int]) -> Counter[int]:
    """Return the number of readers of each node that ``outputs`` depend on."""
    reads = [literal >> 1 for literal in outputs]
    visited = set()
    for index in reads:  # The list grows during the loop.
        if index not in visited:
            visited.add(index)
            reads += [literal >> 1 for literal in nodes[index].inputs]
    return Counter(reads)


def _choose_cuts(
    graph: GateGraph, gates: Sequence[int], fanouts: Counter[int], roots: set[int]
) -> dict[int, set[int]]:
    """Return the input nodes of a LUT for each gate, chosen greedily by area flow.

    A node's area flow is the LUTs in its cone, divided among its readers. The ``roots`` need a
    LUT in any case, so reading one has no cost.
    """
    cuts: dict[int, set[int]] = {}
    flows = [0.0] * len(graph.nodes)
    get_flow, max_inputs = flows.__getitem__, graph.target.preferred_lut_inputs
    for index in gates:
        cut = {literal >> 1 for literal in graph.nodes[index].inputs if literal > 1}
        flow = sum(map(get_flow, cut))
        children = sorted(filter(get_flow, cut), key=get_flow, reverse=True) if flow else []
        # Children with common inputs can fit together although one alone does not.
        for group in [children] * (len(children) > 1) + [[child] for child in children]:
            merged = cut.difference(group).union(*map(cuts.__getitem__, group))
            if len(merged) <= max_inputs and (merged_flow := sum(map(get_flow, merged))) < flow:
                cut, flow = merged, merged_flow
        cuts[index] = cut
        if index not in roots:
            flows[index] = (1 + flow) / fanouts[index]
    return cuts


def _add_flip_flop_costs(costs: CostAccumulator, graph: GateGraph, fanouts: Counter[int]) -> None:
    """Add the flip-flops. A chain with one enable, no reset and no taps is a shift register."""
    nodes = graph.nodes
    lengths: dict[int, int] = {}  # Of each chain, by its last flip-flop.
    for index in sorted(fanouts):
        if nodes[index].kind is NodeKind.FLIP_FLOP:
            data, enable, reset = nodes[index].inputs
            is_chained = not (reset or data & 1) and fanouts[data >> 1] == 1
            is_chained = is_chained and nodes[data >> 1].inputs[1:] == (enable, 0)
            lengths[index] = 1 + (lengths.pop(data >> 1, 0) if is_chained else 0)
    chains = Counter((nodes[index].tag, length) for index, length in lengths.items())
    for (tag, length), width in chains.items():
        costs.add_resources(tag, graph.target.estimate_shift_register(length, width))
