"""The estimated area and logic depth of a netlist after synthesis."""

from collections.abc import Iterable, Sequence

from binsum.hdl.cost_model import CostAccumulator, CostTag, Estimate
from binsum.hdl.netlist.cells import Cell, Chain, Lut
from binsum.hdl.netlist.pipeline import Pipeline
from binsum.hdl.targets import Target


def estimate_netlist(
    cells: Sequence[Cell], outputs: Sequence[int], pipeline: Pipeline, target: Target
) -> Estimate:
    add_netlist_costs(costs := CostAccumulator(), cells, outputs, pipeline, target)
    return costs.build_estimate(
        depth=compute_logic_depth(cells, pipeline, target), period=pipeline.period
    )


def add_netlist_costs(
    costs: CostAccumulator,
    cells: Sequence[Cell],
    outputs: Sequence[int],
    pipeline: Pipeline,
    target: Target,
) -> None:
    drivers = {net: cell for cell in cells for net in cell.outputs}
    # Literals that must exist as wires, and the first node that needs each.
    wires: dict[int, int | None] = dict.fromkeys(outputs)
    for cell in cells:
        if isinstance(cell, Lut):
            costs.add_cost(cell.tag, luts=1)
        else:
            for literal in _add_chain_cost(costs, cell, target):
                wires.setdefault(literal, cell.tag.node)
    for literal, node in wires.items():
        # A LUT can drive either polarity, but not both.
        is_free = isinstance(drivers.get(literal >> 1), Lut) and literal ^ 1 not in wires
        costs.add_cost(CostTag(node, "negation"), luts=literal > 1 and literal & 1 and not is_free)
        # A bare carry cell's carry-out needs a LUT to leave its chain, unless an inverter follows.
        driver = drivers.get(literal >> 1)
        if not (target.carry.fused or target.carry.cell_has_luts or literal & 1) and isinstance(
            driver, Chain
        ):
            costs.add_cost(driver.tag, luts=literal >> 1 in driver.outputs[len(driver.direct) :])

    if pipeline.latency:
        costs.add_cost(CostTag(None, "pipeline"), luts=1, flip_flops=pipeline.latency)
        for net, span in pipeline.compute_live_ranges(cells, outputs).items():
            tag = CostTag(drivers[net].tag.node if net in drivers else None, "pipeline")
            costs.add_resources(tag, target.estimate_shift_register(len(span)))


def _add_chain_cost(costs: CostAccumulator, chain: Chain, target: Target) -> Iterable[int]:
    """Add the cost of a chain's own cells, and return the literals that are wired to it."""
    wires = [chain.carry_in, *chain.direct]
    carries = target.carry.count_cells(len(chain.outputs))
    luts = offsets = 0
    for direct, function in zip(chain.direct, chain.operand, strict=True):
        literal = function.as_literal()
        if not target.carry.fused:
            wires.append(literal or 0)
            luts += literal is None
        elif literal is not None and min(direct, literal) < 2:
            wires.append(direct ^ literal)
        elif direct < 2:
            offsets += 1
        else:
            luts += 1
    if target.carry.cell_has_luts:
        luts += carries * target.carry.cell_positions
    elif not target.carry.fused:
        luts, carries = luts + len(chain.direct), len(chain.outputs) - 1
    costs.add_cost(chain.tag, luts=luts, carries=carries)
    costs.add_cost(CostTag(chain.tag.node, "offsets"), luts=offsets)
    return wires


def compute_logic_depth(cells: Sequence[Cell], pipeline: Pipeline, target: Target) -> int:
    ends: dict[int, tuple[int, int]] = {}
    for cell, stage in zip(cells, pipeline.stages, strict=True):
        start = (stage, 0)
        if isinstance(cell, Lut):
            latest = max(
                start, *(ends.get(literal >> 1, start) for literal in cell.get_input_literals())
            )
            ends[cell.outputs[0]] = (stage, latest[1] + 1)
            continue
        carry = max(start, ends.get(cell.carry_in >> 1, start))[1]
        for first in range(0, len(cell.outputs), target.carry.cell_positions):
            part = slice(first, first + target.carry.cell_positions)
            literals = [*cell.direct[part], *(k for f in cell.operand[part] for k in f.inputs)]
            latest = max([start, *[ends.get(literal >> 1, start) for literal in literals]])
            carry = max(carry, latest[1] + target.carry.fused) + 1
            ends.update(dict.fromkeys(cell.outputs[part], (stage, carry)))
    return max((depth for _, depth in ends.values()), default=0)
