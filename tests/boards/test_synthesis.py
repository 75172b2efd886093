"""Cell counts and logic depth."""

from binsum.boards.synthesis import synthesize_area

# Bit 1 of the carry cell depends on the output of its bit 0.
FEEDBACK = """
module top(input [1:0] a, output [3:0] sum);
  wire inverse;
  LUT2 #(.INIT(4'h6)) gate(.I0(sum[0]), .I1(a[1]), .O(inverse));
  CARRY4 chain(.CI(1'b0), .CYINIT(a[1]), .DI({2'b0, a}), .S({2'b0, inverse, a[0]}), .O(sum));
endmodule
"""


def test_depth_counts_two_passes_through_one_carry_cell():
    assert synthesize_area(FEEDBACK, "top").depth == 3
