"""Emission of a netlist's cells and pipeline registers as Amaranth statements."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import batched, count

from amaranth.hdl import Cat, Module, Mux, Signal, Value

from binsum.hdl.cost_model import LOOKUP_KIND, RANGE_CHECK_TAG
from binsum.hdl.netlist.cells import Cell, Chain, Lut
from binsum.hdl.netlist.gates import GateBuilder
from binsum.hdl.netlist.pipeline import Pipeline
from binsum.hdl.primitives.boundary import Boundary
from binsum.hdl.targets import Target

REGISTER_BITS = 64
SUM_KINDS = ("sums", "shared sums", "offsets")
ISOLATED_KINDS = ("saturation", "tables", "thresholds", LOOKUP_KIND, RANGE_CHECK_TAG.kind)
# Simulators copy a whole vector when one bit changes, so a boundary serves at most so many LUTs.
BOUNDARY_LUTS = 64


class NetlistEmitter:
    """Adds cells to the module ``m``. Their registers load in the cycles where ``enable`` is 1."""

    def __init__(self, m: Module, target: Target, enable: Value) -> None:
        self.m, self.target, self.enable = m, target, enable
        self.numbers = count()
        self.nets: dict[int, Value] = {}  # The value of each net in the current stage.
        self.pending: dict[int, Value] = {}  # Nets that chains may read only via a boundary.
        self.lookup_nets: set[int] = set()  # If pending, other logic must not read them either.
        self.zero: Value | None = None

    def emit_cells(
        self,
        cells: Sequence[Cell],
        pipeline: Pipeline,
        inputs: dict[int, Value],
        outputs: Sequence[int],
    ) -> list[Value]:
        """Return the literals ``outputs`` after the last stage, given ``inputs`` by net."""
        live_ranges = pipeline.compute_live_ranges(cells, outputs)
        self.nets, self.pending, self.zero = dict(inputs), {}, None
        chains = (cell for cell in cells if isinstance(cell, Chain))
        addend_nets = {literal >> 1 for chain in chains for literal in chain.get_input_literals()}
        self.lookup_nets = {cell.outputs[0] for cell in cells if _is_lookup(cell)}
        addend_nets |= self.lookup_nets & {
            literal >> 1
            for cell in cells
            if not _is_lookup(cell)
            for literal in cell.get_input_literals()
        }
        stages: list[list[Cell]] = [[] for _ in range(pipeline.latency + 1)]
        for cell, stage in zip(cells, pipeline.stages, strict=True):
            stages[stage].append(cell)
        for stage, stage_cells in enumerate(stages):
            gates = self._emit_stage(stage_cells, addend_nets)
            if stage < pipeline.latency:
                self._emit_registers(
                    [net for net in self.nets if stage in live_ranges.get(net, ())]
                )
        return list(map(gates.build_literal, outputs))

    def _emit_stage(self, cells: list[Cell], addend_nets: set[int]) -> GateBuilder:
        """Emit one stage, with a boundary on each side of a layer's activation functions."""
        boundary_ports: dict[int, tuple[list[Value], Iterator[Value]]] = {}  # By a LUT's output.
        boundary_inputs: list[tuple[Signal, list[Value]]] = []
        for luts in _group_isolated_luts(cells):
            boundary = self._add_boundary(sum(len(lut.function.inputs) for lut in luts))
            boundary_inputs.append((boundary.before, []))
            ports = (boundary_inputs[-1][1], iter(boundary.after))
            boundary_ports.update((lut.outputs[0], ports) for lut in luts)
        gates, node = self._make_gate_builder(self._get_net), None
        for cell in cells:
            net = cell.outputs[0]
            # A node's inputs and outputs must not share a boundary: lint would report a loop.
            starts_node = net in boundary_ports and cell.tag.node != node
            if self.pending and (starts_node or self._reads_pending_net(cell)):
                boundary = self._add_boundary(len(self.pending))
                self.m.d.comb += boundary.before.eq(Cat(self.pending.values()))
                self.nets.update(zip(self.pending, boundary.after, strict=True))
                gates, self.pending = self._make_gate_builder(self._get_net), {}
            if isinstance(cell, Chain):
                self._emit_chain(cell, gates)
                continue
            own_gates = gates
            if net in boundary_ports:
                (before, after), node = boundary_ports[net], cell.tag.node
                before += (self.nets[literal >> 1] for literal in cell.get_input_literals())
                own_gates = self._make_gate_builder(
                    {bit >> 1: next(after) for bit in cell.get_input_literals()}.__getitem__
                )
            build = own_gates.build_lookup if _is_lookup(cell) else own_gates.build_function
            self.nets[net] = build(cell.function)
            if net in addend_nets and cell.tag.kind not in SUM_KINDS:
                self.pending[net] = self.nets[net]
        self.m.d.comb += [before.eq(Cat(bits)) for before, bits in boundary_inputs]
        return gates

    def _reads_pending_net(self, cell: Cell) -> bool:
        nets = (bit >> 1 for bit in cell.get_input_literals() if bit >> 1 in self.pending)
        if isinstance(cell, Chain):
            return any(nets)
        return not _is_lookup(cell) and not self.lookup_nets.isdisjoint(nets)

    def _make_gate_builder(self, net: Callable[[int], Value]) -> GateBuilder:
        return GateBuilder(net, partial(self._add_wire, "gate"))

    def _get_net(self, net: int) -> Value:
        return self.nets[net]

    def _add_wire(self, kind: str, value: Value) -> Signal:
        signal = Signal(len(value), name=f"_{kind}{next(self.numbers)}")
        self.m.d.comb += signal.eq(value)
        return signal

    def _emit_chain(self, chain: Chain, gates: GateBuilder) -> None:
        """Emit an adder in a form that Yosys maps to one chain, without swapping its operands.

        Yosys merges an adder into one that reads its whole sum, treats a constant carry-in as a
        third operand, and wires the narrower operand to the chain. A zero that it recognizes only
        during LUT mapping prevents the first two, and makes ``operand`` the wider one.
        """
        direct = list(map(gates.build_literal, chain.direct))
        operand = list(map(gates.build_function, chain.operand))
        if self.zero is None:
            nets = {literal & -2 for literal in chain.get_input_literals()}
            one, other = (gates.build_literal(choose(nets - {0} or nets)) for choose in (min, max))
            self.zero = self._add_wire("zero", one & ~(one | other))
        zero = self.zero
        if len(chain.outputs) > len(operand):
            operand.append(zero)
        elif len(direct) > 1 and self.target.carry.fused:
            operand[-1] ^= direct.pop()
        direct[0] |= zero
        carry_in = gates.build_literal(chain.carry_in)
        total = Cat(direct) + Cat(operand)
        if chain.carry_in:
            total += ~zero if chain.carry_in == 1 else carry_in
        total = self._add_wire("sum", total)
        self.nets.update((net, total[bit_index]) for bit_index, net in enumerate(chain.outputs))

    def _add_boundary(self, width: int) -> Boundary:
        boundary = Boundary(width)
        self.m.submodules[f"boundary{next(self.numbers)}"] = boundary
        return boundary

    def _emit_registers(self, nets: list[int]) -> None:
        """End a stage, and register ``nets`` for the next one."""
        registered = {}
        for start in range(0, len(nets), REGISTER_BITS):
            group = nets[start : start + REGISTER_BITS]
            signal = Signal(len(group), name=f"_register{next(self.numbers)}", reset_less=True)
            self.m.d.sync += signal.eq(Mux(self.enable, Cat(map(self._get_net, group)), signal))
            registered.update({net: signal[bit_index] for bit_index, net in enumerate(group)})
        self.nets, self.pending, self.zero = registered, {}, None


def _is_lookup(cell: Cell) -> bool:
    return isinstance(cell, Lut) and cell.tag.kind == LOOKUP_KIND


def _group_isolated_luts(cells: list[Cell]) -> Iterable[Sequence[Lut]]:
    """Group the wide LUTs of ``ISOLATED_KINDS`` so that none reads one of its group.

    ABC counts a wide LUT as nearly two narrow ones, so it adds LUTs for logic that several have in
    common. Each of these LUTs therefore gets its own copy of its inputs. So do a lookup of any
    width and the LUTs on its pins, which keeps earlier logic from being duplicated into them.
    """
    groups: dict[tuple[int | None, int], list[Lut]] = {}
    depths: dict[tuple[int | None, int], int] = {}  # By node and net.
    pins = {bit >> 1 for cell in cells if _is_lookup(cell) for bit in cell.get_input_literals()}
    for cell in cells:
        if isinstance(cell, Lut) and cell.tag.kind in ISOLATED_KINDS:
            node = cell.tag.node
            depth = 1 + max(
                depths.get((node, literal >> 1), 0) for literal in cell.get_input_literals()
            )
            depths[node, cell.outputs[0]] = depth
            if len(cell.function.inputs) > 3 or _is_lookup(cell) or cell.outputs[0] in pins:
                groups.setdefault((node, depth), []).append(cell)
    return [
        batch for luts in groups.values() for batch in batched(luts, BOUNDARY_LUTS, strict=False)
    ]
