"""The C header, the FuseSoC core and the constraints, each in the tool that reads it."""

import ctypes
import subprocess
import sys
from typing import get_args

import numpy as np
import pytest
import yaml

from binsum.hdl.interface import Interface, Port, Slot
from binsum.hdl.layout import lay_out
from binsum.hdl.schedule import Schedule
from binsum.hdl.writers.integration import generate_integration_files
from binsum.quant.design import Node, Output
from binsum.quant.design.encoding import encode_rows
from binsum.sim import toolchain
from tests.images import make_random_image_design
from tests.strategies import make_linear_design, make_random_codes, make_random_design
from tests.table_models import make_table_design

STRICT = ("-pedantic", "-Wall", "-Wextra", "-Werror")
# With this a signed overflow, a bad shift or an index beyond an array ends the process.
TRAPS = ("-fsanitize=undefined", "-fsanitize-undefined-trap-on-error")
EXPORTS = """
#include "{0}.h"
long {0}_Encode(double *values, int64_t *codes) {{ return {0}_encode(values, codes); }}
int {0}_Pack(int64_t *codes, uint8_t *frame) {{ return {0}_pack(codes, frame); }}
void {0}_Unpack(uint8_t *frame, int64_t *outputs) {{ {0}_unpack(frame, outputs); }}
int {0}_Evaluate(int64_t *codes, int64_t *outputs) {{
  static {0}_work work;
  return {0}_evaluate(codes, outputs, &work);
}}
"""
FLAG_EXPORT = "int {0}_IsOutOfRange(int64_t *codes) {{ return {0}_is_out_of_range(codes); }}\n"


def write_files(directory, design, interface, clock=100):
    for name, text in generate_integration_files(design, interface, clock).items():
        (directory / name).write_text(text)


def compile_headers(directory, pairs, extra=""):
    """Compile all headers into one library, which shows that their names do not collide."""
    for pair in pairs:
        write_files(directory, *pair)
    source = "".join(
        (EXPORTS + FLAG_EXPORT * bool(interface.out_of_range)).format(interface.module)
        for _, interface in pairs
    )
    (directory / "all.c").write_text(source + extra)
    for options in (
        ("-x", "c", "-std=c99", *TRAPS, "-shared", "-fPIC", "-o", "all.so"),
        ("-x", "c++", "-std=c++11", "-fsyntax-only"),
    ):
        result = toolchain.find_compiler().run(*options, *STRICT, "all.c", directory=directory)
        assert result.exit_code == 0, result.output
    return ctypes.CDLL(str(directory / "all.so"))


def call_on_rows(function, rows, columns, dtype=np.int64):
    """Return the output row and the return value of ``function`` for each of ``rows``."""
    results = np.ones((len(rows), columns), dtype)
    pairs = zip(np.ascontiguousarray(rows), results, strict=True)
    return results, [function(row.ctypes, result.ctypes) for row, result in pairs]


def check_header(library, design, interface):
    name, codes = interface.module, make_random_codes(design, 100)
    outputs = design.evaluate(codes)
    evaluated, statuses = call_on_rows(library[f"{name}_Evaluate"], codes, outputs.shape[1])
    np.testing.assert_array_equal(evaluated, outputs)
    assert set(statuses) == {0}
    if interface.out_of_range:
        flags = [library[f"{name}_IsOutOfRange"](row.ctypes) for row in codes]
        assert flags == design.is_out_of_range(codes).tolist()
    frames, _ = call_on_rows(library[f"{name}_Pack"], codes, interface.input.frame_bytes, np.uint8)
    np.testing.assert_array_equal(frames, interface.input.pack(codes))
    output_frames = interface.output.pack(outputs)
    unpacked, _ = call_on_rows(library[f"{name}_Unpack"], output_frames, outputs.shape[1])
    np.testing.assert_array_equal(unpacked, outputs)
    # Quarters of a step, so that there are ties, and some values beyond both ends.
    quarters = np.random.default_rng(0).integers(-8, 9, codes.shape)
    values = (codes + quarters / 4) * [field.scale for field in design.inputs]
    encoded, clipped = call_on_rows(library[f"{name}_Encode"], values, codes.shape[1])
    expected, expected_clipped = encode_rows(design.inputs, values)
    np.testing.assert_array_equal(encoded, expected)
    assert sum(clipped) == expected_clipped.sum()


def attach_interface(design, module="net"):
    return design, Interface.from_design(design, module=module, latency=1)


def test_headers_of_random_designs_agree_with_the_reference(tmp_path):
    designs = [make_random_design(seed, steps=6 if seed % 2 else None) for seed in range(20)]
    designs += [make_random_image_design(seed) for seed in range(20)]
    designs += [
        make_table_design(0),
        make_linear_design([[2**29 - 1, -(2**29)]], offsets=[7, -7], bits=32),
        make_linear_design([[0, 0, 0]], offsets=[1, 5, 5], kind="class"),
        make_linear_design([[-1]], signed=True).model_copy(update={"nodes": ()}),
    ]
    kinds = {node.kind for design in designs for node in design.nodes}
    assert kinds == {kind.model_fields["kind"].default for kind in get_args(get_args(Node)[0])}
    pairs = [attach_interface(design, f"net{index}") for index, design in enumerate(designs)]
    library = compile_headers(tmp_path, pairs)
    for pair in pairs:
        check_header(library, *pair)


def test_fields_are_at_the_positions_in_the_interface(tmp_path):
    design, interface = attach_interface(make_linear_design([[1], [2], [3]], bits=5, signed=True))
    positions = zip(design.inputs, (2, 0, 0), (6, 11, 1), strict=True)
    slots = tuple(Slot(beat=beat, lsb=lsb, **dict(field)) for field, beat, lsb in positions)
    interface = interface.model_copy(update={"input": Port(beats=3, width=16, fields=slots)})
    check_header(compile_headers(tmp_path, [(design, interface)]), design, interface)


def test_bad_input_is_rejected_and_outputs_are_decoded(tmp_path):
    output = Output(kind="values", names=("y",), scales=(0.1,), offsets=(-3.0,))
    design = make_linear_design([[1], [2]]).model_copy(update={"output": output})
    extra = "void decode(int64_t *outputs, double *values) { net_decode(outputs, values); }\n"
    library = compile_headers(tmp_path, [attach_interface(design)], extra)
    codes = np.array([[0, 256], [-1, 0], [2**63 - 1, 0], [255, 0]])
    assert call_on_rows(library.net_Evaluate, codes, 1)[1] == [-1, -1, -1, 0]
    assert call_on_rows(library.net_Pack, codes, 2, np.uint8)[1] == [-1, -1, -1, 0]
    encoded, clipped = call_on_rows(
        library.net_Encode, np.array([[np.inf, -1e300], [0, np.nan]]), 2
    )
    assert (encoded[0].tolist(), clipped) == ([255, 0], [2, -1])
    assert call_on_rows(library.decode, np.array([[765]]), 1, float)[0].item() == pytest.approx(
        73.5
    )


def test_labels_stay_text(tmp_path):
    labels = ('"); exit(1); /*', "??/ \\n\n7", "größe 猫", "{{ name }} %s", "")
    output = Output(kind="class", names=labels, scales=(1.0,) * 5, offsets=(0.0,) * 5)
    design = make_linear_design([[1, 2, 3, 4, 5]]).model_copy(update={"output": output})
    extra = "const char *label(int number) { return net_label(number); }\n"
    library = compile_headers(tmp_path, [attach_interface(design)], extra)
    library.label.restype = ctypes.c_char_p
    assert [library.label(k) for k in range(-1, 6)] == [None, *map(str.encode, labels), None]


@pytest.mark.parametrize(("tool", "constraint"), [("vivado", "no.xdc"), ("quartus", "no.sdc")])
def test_fusesoc_reads_the_core(tmp_path, tool, constraint):
    # YAML would take this name for a truth value.
    write_files(tmp_path, *attach_interface(make_linear_design([[1]]), "no"), clock=160)
    (tmp_path / "no.v").touch()
    (tmp_path / "fusesoc.conf").write_text("[main]\ncache_root = cache\n")
    command = [sys.executable, "-m", "fusesoc.main", "--config=fusesoc.conf", "--cores-root=."]
    command += ["run", "--setup", "--target=synth", f"--tool={tool}", "--work-root=work", "no"]
    if tool == "quartus":
        command += ["--family=Cyclone V", "--device=5CSEBA6U23I7"]
    subprocess.run(command, cwd=tmp_path, check=True)
    project = yaml.safe_load(next(tmp_path.glob("work/*.eda.yml")).read_text())
    files = [tmp_path / "work" / file["name"] for file in project["files"]]
    assert (project["toplevel"], [file.name for file in files]) == ("no", ["no.v", constraint])
    assert files[1].read_text() == "create_clock -name clk -period 6.250 [get_ports clk]\n"


BENCH = """
module bench;
  reg clk = 0, rst = 1;
  always #1 clk = !clk;
  initial #4 rst = 0;
  initial #4000 $finish;
{}endmodule
"""
DRIVER = """
  reg [{width}-1:0] {name}_beats [0:{count}-1];
  initial $readmemh("{name}.hex", {name}_beats);
  integer {name}_sent = 0;
  wire {name}_offer = !rst && {name}_sent < {count};
  wire {name}_ready, {name}_valid;
  wire [{output}-1:0] {name}_output;
  {name} {name}_0 (
    .clk(clk), .rst(rst), .s_axis_tdata({name}_beats[{name}_sent]), .s_axis_tvalid({name}_offer),
    .s_axis_tready({name}_ready), .s_axis_tlast({name}_sent % {beats} == {beats} - 1),
    .m_axis_tdata({name}_output), .m_axis_tvalid({name}_valid), .m_axis_tready(1'b1)
  );
  always @(posedge clk) begin
    if ({name}_offer && {name}_ready) {name}_sent <= {name}_sent + 1;
    if (!rst && {name}_valid) $display("{name} %h", {name}_output);
  end
"""


def test_designs_run_side_by_side(tmp_path):
    drivers, expected = [], {}
    schedules = {"net": Schedule(stages=2), "net_1": Schedule(stages=3)}
    schedules["folded"] = Schedule(interval=60, fold=True)
    for seed, (name, schedule) in enumerate(schedules.items(), 1):
        design = make_random_design(seed, kind="scores", steps=6)
        engine, codes = lay_out(design, schedule), make_random_codes(design, 10)
        interface = engine.interface(name)
        port, output = interface.input, interface.output
        beats = port.pack(codes).reshape(-1, port.width // 8)
        (tmp_path / f"{name}.v").write_text(engine.verilog(name))
        (tmp_path / f"{name}.hex").write_text("\n".join(bytes(b[::-1]).hex() for b in beats))
        sizes = {"width": port.width, "beats": port.beats, "output": output.width}
        drivers.append(DRIVER.format(name=name, count=len(beats), **sizes))
        output_frames = output.pack(design.evaluate(codes)).reshape(-1, output.width // 8)
        expected[name] = [bytes(frame[::-1]).hex() for frame in output_frames]
    (tmp_path / "bench.v").write_text(BENCH.format("".join(drivers)))
    icarus, sources = toolchain.find_icarus(), [f"{name}.v" for name in schedules]
    result = icarus.run("-g2005", "-o", "model", "bench.v", *sources, directory=tmp_path)
    assert result.exit_code == 0, result.output
    lines = icarus.run("model", program="vvp", directory=tmp_path).output.splitlines()
    for name, output_frames in expected.items():
        assert [line.split()[1] for line in lines if line.startswith(f"{name} ")] == output_frames
