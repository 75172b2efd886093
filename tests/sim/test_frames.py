"""Multi-beat frames: verification passes a correct receiver, and detects each injected fault."""

import pytest

from binsum.hdl.interface import Interface
from binsum.sim import verify
from binsum.support.errors import BinsumError
from tests.strategies import make_linear_design

DESIGN = make_linear_design([[1], [-2], [4]])
SINGLE_BEAT = Interface.from_design(DESIGN, module="three", latency=1)
INTERFACE = SINGLE_BEAT.model_copy(
    update={"input": SINGLE_BEAT.input.spread_over_beats(1), "interval": 3}
)
VERILOG = """\
module three (
    input clk, input rst, output reg frame_error,
    input [7:0] s_axis_tdata, input s_axis_tvalid, output s_axis_tready, input s_axis_tlast,
    output reg [15:0] m_axis_tdata, output reg m_axis_tvalid, input m_axis_tready,
    output m_axis_tlast
);
  reg [1:0] beat;  // At 3, the rest of a long frame is skipped.
  reg [7:0] a, b;
  wire accepted = s_axis_tvalid && s_axis_tready;
  assign s_axis_tready = m_axis_tready || !m_axis_tvalid;
  assign m_axis_tlast = 1;
  always @(posedge clk) begin
    if (accepted) beat <= s_axis_tlast ? 0 : beat + (beat != 3);
    if (accepted) {b, a} <= {s_axis_tdata, b};
    if (s_axis_tready) m_axis_tdata <= a - 2 * b + 4 * s_axis_tdata;
    if (s_axis_tready) m_axis_tvalid <= accepted && s_axis_tlast && beat == 2;
    frame_error <= accepted && beat != 3 && s_axis_tlast != (beat == 2);
    if (rst) {beat, m_axis_tvalid, frame_error} <= 0;
  end
endmodule
"""
FAULTS = {
    "a lost beat shifts all later frames": ("s_axis_tlast ? 0", "beat == 2 ? 0", "cycle"),
    "a short frame has an output": (
        "last && beat == 2",
        "last && beat != 3",
        "no frame is pending",
    ),
    "a long frame has an output": ("last && beat == 2", "last && beat >= 2", "no frame is pending"),
    "no frame_error": ("frame_error <= accepted", "frame_error <= 0", "did not pulse"),
    "spurious frame_error": ("beat != 3 && s_axis", "s_axis", "no frame had the wrong length"),
    "half a frame survives a reset": (
        "if (rst) {beat, m_axis_tvalid, frame_error} <= 0;",
        "if (rst) {m_axis_tvalid, frame_error} <= 0; end initial begin beat = 0;",
        "cycle",
    ),
    "beats are accepted without valid": ("if (accepted) {b, a}", "{b, a}", "differs"),
}


def verify_source(directory, verilog):
    (path := directory / "three.v").write_text(verilog)
    return verify(DESIGN, path, INTERFACE, random_rows=9, four_state=True)


def test_frames_of_a_wrong_length_are_sent_and_dropped(tmp_path):
    verdict = verify_source(tmp_path, VERILOG)
    assert (verdict.dropped, verdict.resets) == (9, 5)


@pytest.mark.parametrize(("old", "new", "message"), FAULTS.values(), ids=FAULTS)
def test_faults_are_detected(tmp_path, old, new, message):
    assert old in VERILOG
    with pytest.raises(BinsumError, match=message):
        verify_source(tmp_path, VERILOG.replace(old, new))
