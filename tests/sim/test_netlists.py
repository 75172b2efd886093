"""A synthesized netlist passes without real rows, and fails if a LUT or a RAM bit is changed."""

import re

import numpy as np
import pytest

from binsum.boards.synthesis import synthesize_netlist
from binsum.hdl.interface import Interface
from binsum.hdl.layout import lay_out
from binsum.hdl.schedule import Schedule
from binsum.quant.design import Design, Table
from binsum.sim import verify_gates
from binsum.sim.cells import append_cell_models
from binsum.support.errors import BinsumError
from tests.strategies import make_linear_design

FAMILIES = pytest.mark.parametrize("family", ["xc7", "ice40", "ecp5", "gowin"])
LUT_INIT_PATTERN = r"LUT\d #\(\s*\.(?:LUT_)?INIT\((?P<bits>\d+)'(?P<base>h)(?P<digits>\w+)"
RAM = r"\.(?:INIT|INITVAL|INIT_RAM)_0+\((?P<bits>\d+)'(?P<base>[bh])(?P<digits>[0x]*[1-9a-f]\w*)"
# A width that is not a power of two leaves bits of a block unused.
ROM = """
module net (
    input clk, input rst,
    input [7:0] s_axis_tdata, input s_axis_tvalid, output s_axis_tready, input s_axis_tlast,
    output [15:0] m_axis_tdata, output reg m_axis_tvalid, input m_axis_tready, output m_axis_tlast
);
  (* rom_style = "block" *) reg [13:0] entries [0:255];
  initial begin %s end
  reg [13:0] entry;
  always @(posedge clk) begin
    if (s_axis_tready) entry <= entries[s_axis_tdata];
    m_axis_tvalid <= !rst && (s_axis_tvalid || !s_axis_tready);
  end
  assign s_axis_tready = m_axis_tready || !m_axis_tvalid;
  assign {m_axis_tlast, m_axis_tdata} = {3'b100, entry};
endmodule
"""


def change_parameter(netlist, pattern, change):
    """Return ``netlist`` with ``change`` applied to the first parameter that matches."""
    match = re.search(pattern, netlist)
    value = int(match["digits"].replace("x", "0"), 16 if match["base"] == "h" else 2)
    value = change(value) % 2 ** int(match["bits"])
    return f"{netlist[: match.start('base')]}h{value:x}{netlist[match.end() :]}"


def clear_lowest_set_bit(bits):
    return bits & (bits - 1)


def make_verifier(design, interface, family):
    def verify_netlist(netlist, **options):
        gates = append_cell_models(netlist, family)
        return verify_gates(design, gates, interface, name="The netlist", **options)

    return verify_netlist


def synthesize_design(design, schedule):
    """Return a netlist, and a function that verifies it or a modified copy."""
    engine = lay_out(design, schedule)
    netlist = synthesize_netlist(engine.verilog("net"), "net", schedule.family)
    return netlist, make_verifier(design, engine.interface("net"), schedule.family)


@FAMILIES
def test_one_changed_lut_fails(family):
    design = make_linear_design([[3, -1, 0], [-2, 1, 1], [1, 5, -3]], signed=True, kind="class")
    netlist, verify_netlist = synthesize_design(design, Schedule(family=family, stages=2))
    assert verify_netlist(netlist, four_state=True, random_rows=100).rows["border"] == 100
    with pytest.raises(BinsumError, match=r"differs from the reference|fails in cycle"):
        verify_netlist(
            change_parameter(netlist, LUT_INIT_PATTERN, lambda table: ~table),
            four_state=True,
            random_rows=100,
        )


@FAMILIES
def test_one_changed_bit_of_a_block_ram_fails(family):
    entries = tuple(np.random.default_rng(0).integers(2**14, size=256).tolist())
    table = Table(sources=(0,), firsts=(0,), entries=(entries,))
    template = make_linear_design([[1]])
    design = Design(inputs=template.inputs, nodes=(table,), output=template.output)
    verify_netlist = make_verifier(
        design, Interface.from_design(design, module="net", latency=1), family
    )
    contents = "".join(f"entries[{k}] = {entry};" for k, entry in enumerate(entries))
    netlist = synthesize_netlist(ROM % contents, "net", family)
    verify_netlist(netlist, four_state=True, random_rows=500)
    with pytest.raises(BinsumError, match="differs from the reference"):
        verify_netlist(
            change_parameter(netlist, RAM, clear_lowest_set_bit), four_state=True, random_rows=500
        )


@pytest.mark.heavy
@pytest.mark.parametrize("family", ["ice40", "ecp5"])
def test_a_folded_classifier_fails_with_one_changed_bit(family):
    design = make_linear_design(np.random.default_rng(0).integers(-9, 10, (24, 8)), kind="class")
    netlist, verify_netlist = synthesize_design(design, Schedule(family=family, interval=400))
    assert verify_netlist(netlist, four_state=True).dropped
    assert verify_netlist(netlist, random_rows=100).rows["border"] == 100
    with pytest.raises(BinsumError, match="differs from the reference"):
        verify_netlist(change_parameter(netlist, RAM, clear_lowest_set_bit), random_rows=100)
