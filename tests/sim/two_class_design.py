"""A two-class design and hand-written Verilog for it, small enough to inject exact faults."""

from binsum.hdl.interface import Interface
from tests.strategies import make_linear_design, make_random_codes

DESIGN = make_linear_design([[3, -1], [-2, 1]], offsets=[5, 0], kind="class")
INTERFACE = Interface.from_design(DESIGN, module="pair", latency=2)
CODES = make_random_codes(DESIGN, 40)
VERILOG = """\
module pair (
    input clk, input rst,
    input [15:0] s_axis_tdata, input s_axis_tvalid, output s_axis_tready, input s_axis_tlast,
    output [7:0] m_axis_tdata, output m_axis_tvalid, input m_axis_tready, output m_axis_tlast
);
  reg [1:0] valid;
  reg [7:0] a, b;
  reg signed [15:0] first, second;
  wire advance = m_axis_tready || !valid[1];
  wire [31:0] scores = {second, first};
  always @(posedge clk) begin
    if (advance) valid <= {valid[0], s_axis_tvalid};
    if (advance) {b, a} <= s_axis_tdata;
    if (advance) first <= 3 * a - 2 * b + 5;
    if (advance) second <= b - a;
    if (rst) valid <= 0;
  end
  assign s_axis_tready = advance;
  assign m_axis_tvalid = valid[1];
  assign m_axis_tdata = {7'd0, second > first};
  assign m_axis_tlast = 1;
endmodule
"""


def write_verilog(directory, old="", new=""):
    """Write the Verilog with ``old`` replaced by ``new``, and return the file's path."""
    assert old in VERILOG
    path = directory / "pair.v"
    path.write_text(VERILOG.replace(old, new, 1))
    return path
