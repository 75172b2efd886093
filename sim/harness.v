// The top module for every design, with its scores as an output port. The simulator checks the
// design's ports against these during elaboration.
module binsum__harness (
    input wire clk,
    input wire rst,
    input wire [`INPUT_BITS-1:0] s_axis_tdata,
    input wire s_axis_tvalid,
    output wire s_axis_tready,
    input wire s_axis_tlast,
    output wire [`OUTPUT_BITS-1:0] m_axis_tdata,
    output wire m_axis_tvalid,
    input wire m_axis_tready,
    output wire m_axis_tlast,
    output wire m_axis_tuser,
    output wire frame_error,
    output wire [`SCORE_BITS-1:0] scores
);
  // The data reaches the design half a cycle late, still before the edge that samples it.
  // Its fan-out is then evaluated once per cycle, not at every write by the testbench.
  reg [`INPUT_BITS-1:0] delayed_data;
  always @(negedge clk) delayed_data <= s_axis_tdata;

  `MODULE dut (
      .clk(clk),
      .rst(rst),
`ifdef FRAMED
      .frame_error(frame_error),
`endif
`ifdef FLAGGED
      .m_axis_tuser(m_axis_tuser),
`endif
      .s_axis_tdata(delayed_data),
      .s_axis_tvalid(s_axis_tvalid),
      .s_axis_tready(s_axis_tready),
      .s_axis_tlast(s_axis_tlast),
      .m_axis_tdata(m_axis_tdata),
      .m_axis_tvalid(m_axis_tvalid),
      .m_axis_tready(m_axis_tready),
      .m_axis_tlast(m_axis_tlast)
  );
  assign scores = `SCORES;
endmodule
