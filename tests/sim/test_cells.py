"""The block RAM models behave like the memories that Yosys mapped to them."""

import re
from random import Random

import pytest

from binsum.boards.synthesis import synthesize_netlist
from binsum.sim import toolchain
from binsum.sim.cells import append_cell_models

# Each reads at address A, and writes at A or B.
MEMORIES = {
    "rom": "if (enable) out{k} <= memory{k}[{addr_a}];",
    "reset": "if (enable) out{k} <= write ? 0 : memory{k}[{addr_a}];",
    "simple": "if (write) memory{k}[{addr_b}] <= data; if (enable) out{k} <= memory{k}[{addr_a}];",
    "no_change": "if (write) memory{k}[{addr_a}] <= data; else out{k} <= memory{k}[{addr_a}];",
    "read_first": "if (write) memory{k}[{addr_a}] <= data; out{k} <= memory{k}[{addr_a}];",
    "write_first": "if (write) memory{k}[{addr_a}] <= data;"
    " out{k} <= write ? data : memory{k}[{addr_a}];",
    "byte_write": "if (write) memory{k}[{addr_b}][8:0] <= data;"
    " if (enable) memory{k}[{addr_b}][17:9] <= data; out{k} <= memory{k}[{addr_a}];",
    "dual_read": "out{k} <= memory{k}[{addr_a}]; other{k} <= memory{k}[{addr_b}];",
}
SHAPES = [
    *(("rom", width, bits) for width, bits in ((1, 14), (4, 12), (18, 10), (36, 9), (72, 9))),
    *(("simple", width, bits) for width, bits in ((2, 13), (9, 11), (36, 9), (72, 9))),
    *((kind, 9, 11) for kind in ("reset", "no_change", "read_first", "write_first", "dual_read")),
    ("byte_write", 18, 10),
    ("no_change", 4, 12),
    ("simple", 18, 11),
]
TESTBENCH = """
module testbench;
  reg clk = 0, enable, write;
  reg [15:0] addr_a, addr_b;
  reg [71:0] data;
  wire [{msb}:0] expected, actual;
  source source (clk, enable, write, addr_a, addr_b, data, expected);
  mapped mapped (.clk(clk), .enable(enable), .write(write), .addr_a(addr_a), .addr_b(addr_b),
                 .data(data), .out(actual));
  integer cycle;
  initial for (cycle = 0; cycle < 2000; cycle = cycle + 1) begin
    {{enable, write}} = cycle ? $random : 2;
    data = {{$random, $random, $random}};
    // Few addresses at first, so that written words are read back, also in the same cycle.
    {{addr_a, addr_b}} = $random & (cycle < 1000 ? 32'h8103_8103 : -1);
    #1 clk = 1;
    #1 clk = 0;
    if (cycle) $display("%s", actual === expected && ^expected !== 1'bx ? "match" : "mismatch");
  end
endmodule
"""


def write_memories(shapes, directory):
    random, lines, outputs = Random(0), [], []
    for k, (kind, width, bits) in enumerate(shapes):
        addresses = {name: f"{name}[{bits - 1}:0]" for name in ("addr_a", "addr_b")}
        words = (f"{random.getrandbits(width):x}\n" for _ in range(2**bits))
        (directory / f"{k}.hex").write_text("".join(words))
        lines += [
            f'(* ram_style = "block" *) reg [{width - 1}:0] memory{k} [0:{2**bits - 1}];',
            f"reg [{width - 1}:0] out{k}, other{k};",
            f"always @(posedge clk) begin {MEMORIES[kind].format(k=k, **addresses)} end",
            f'initial $readmemh("{directory}/{k}.hex", memory{k});',
        ]
        outputs += [(f"{name}{k}", width) for name in ("out", "other")[: 1 + (kind == "dual_read")]]
    msb = sum(width for _, width in outputs) - 1
    ports = "input clk, enable, write, input [15:0] addr_a, addr_b, input [71:0] data"
    lines += [f"assign out = {{{', '.join(name for name, _ in outputs)}}};", "endmodule", ""]
    return f"module mapped ({ports}, output [{msb}:0] out);\n" + "\n".join(lines), msb


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("family", "extra_shapes", "cells"),
    [
        ("xc7", [("simple", 1, 16)], {"RAMB18E1", "RAMB36E1"}),
        ("ecp5", [], {"DP16KD"}),
        ("gowin", [], {"SP", "SPX9", "DPB", "DPX9B", "SDPX9B"}),
    ],
)
def test_memories_of_every_shape(tmp_path, family, extra_shapes, cells):
    source, msb = write_memories(SHAPES + extra_shapes, tmp_path)
    netlist = synthesize_netlist(source, "mapped", family)
    assert cells <= set(re.findall(r"^  (\w+) #", netlist, re.MULTILINE))
    texts = (
        source.replace("mapped", "source"),
        append_cell_models(netlist, family),
        TESTBENCH.format(msb=msb),
    )
    (tmp_path / "all.v").write_text("".join(texts))
    icarus = toolchain.find_icarus()
    result = icarus.run("-g2005", "-s", "testbench", "-o", "model", "all.v", directory=tmp_path)
    assert result.exit_code == 0, result.output
    assert icarus.run("model", program="vvp", directory=tmp_path).output.split() == ["match"] * 1999
