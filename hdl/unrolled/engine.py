# amaranth: UnusedElaboratable=no
"""The unrolled engine of a design."""

from functools import cached_property

from binsum.hdl.cost_model import Estimate, count_addend_bits
from binsum.hdl.engine import Engine
from binsum.hdl.interface import Interface, Port, make_input_port
from binsum.hdl.mapping.arithmetic import ArithmeticBuilder
from binsum.hdl.mapping.maximum import build_argmax
from binsum.hdl.mapping.range_check import build_range_check
from binsum.hdl.mapping.words import extend_word
from binsum.hdl.netlist.area import estimate_netlist
from binsum.hdl.netlist.netlist import Netlist
from binsum.hdl.netlist.pipeline import cut_pipeline
from binsum.hdl.schedule import Schedule
from binsum.hdl.unrolled.component import UnrolledComponent
from binsum.hdl.unrolled.lowering import lower_design
from binsum.quant.design import Design
from binsum.support.errors import BinsumError

# Above this, writing the Verilog would take many minutes and gigabytes.
MAX_ADDEND_BITS = 500_000


class UnrolledEngine(Engine):
    """An engine with its own adders for every neuron, which accepts a sample in every cycle."""

    def __init__(self, design: Design, schedule: Schedule | None = None) -> None:
        if (bits := count_addend_bits(design)) > MAX_ADDEND_BITS:
            raise BinsumError(
                f"The design adds up {bits:,} bits, and at most {MAX_ADDEND_BITS:,} can be "
                "unrolled. Fold it with --interval or --board, or allow a larger --max-drop."
            )
        self.design = design
        self.schedule = schedule or Schedule()
        self.ports = _make_interface(design, self.schedule.get_pinned_port(design))
        self.target = self.schedule.target
        netlist = Netlist(self.target, sum(field.bits for field in design.inputs))
        trials = max(self.schedule.trials, 1)
        words = lower_design(
            design, ArithmeticBuilder(netlist, trials=trials, sharing=self.schedule.sharing)
        )
        self.scores = [
            bit
            for word, field in zip(words, self.ports.scores.fields, strict=True)
            for bit in extend_word(word, field.bits)
        ]
        self.outputs = self.scores
        if design.output.kind == "class":
            self.outputs = build_argmax(words, netlist, trials=trials)
        # The netlist's inputs are the fields in order, wherever the port has them.
        self.flag = build_range_check(netlist, make_input_port(design).fields)
        self.cells = netlist.find_live_cells([*self.outputs, *self.scores, self.flag])
        self.pipeline = cut_pipeline(self.cells, self.schedule)
        self.ports = self.ports.model_copy(update={"latency": self.pipeline.latency})

    def component(self) -> UnrolledComponent:
        return UnrolledComponent(
            self.ports, self.target, self.cells, self.pipeline, self.outputs, self.scores, self.flag
        )

    @cached_property
    def _estimate(self) -> Estimate:
        return estimate_netlist(self.cells, [*self.outputs, self.flag], self.pipeline, self.target)


def _make_interface(design: Design, pinned: Port | None) -> Interface:
    ports = Interface.from_design(design, module="network", latency=0)
    if pinned is None:
        return ports
    if pinned.beats > 1 or pinned.formats != ports.input.formats:
        raise BinsumError(
            f"Schedule.input has beats={pinned.beats}, and an unrolled engine needs "
            "the design's own input fields in one beat. Pin such a port, or use lay_out, which "
            "collects several beats."
        )
    return ports.model_copy(update={"input": pinned})
