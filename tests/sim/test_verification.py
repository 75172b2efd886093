"""Verification passes correct Verilog and detects every kind of injected fault.

The testbench is the same on both simulators. Most faults run on Icarus, which needs no build.
"""

import numpy as np
import pytest

from binsum.hdl.interface import Interface
from binsum.quant.design import Design
from binsum.sim import Verdict, simulation, verify
from binsum.support.errors import BinsumError
from tests.sim.two_class_design import CODES, DESIGN, INTERFACE, write_verilog
from tests.strategies import make_linear_design

BOTH_SIMULATORS = pytest.mark.parametrize("four_state", [False, True], ids=["verilator", "icarus"])
RANDOM_GROUPS = ("coverage", "uniform", "nearby", "border")


def verify_file(path, *, interface=INTERFACE, codes=CODES, four_state=True, **options):
    return verify(DESIGN, path, interface, codes, random_rows=50, four_state=four_state, **options)


@BOTH_SIMULATORS
def test_correct_verilog_passes_in_any_directory(tmp_path, four_state):
    directory = tmp_path / "my designs; $HOME 'é'"
    directory.mkdir()
    path = write_verilog(directory)
    verdict = verify_file(path, four_state=four_state)
    assert verdict.rows == {"real": 40, "corner": 24, "extreme": 4} | dict.fromkeys(
        RANDOM_GROUPS, 50
    )
    assert verdict.cycles > verdict.vectors == 268
    assert verdict.resets >= 2
    assert verdict.simulator.startswith("Icarus" if four_state else "Verilator")
    assert list(directory.iterdir()) == [path]

    verdict = Verdict.model_validate_json(verdict.model_dump_json())
    assert verdict.covers(DESIGN, path.read_bytes())
    assert not verdict.covers(DESIGN, path.read_bytes() + b" ")
    assert not verdict.covers(
        make_linear_design([[3, -1], [-2, 2]], kind="class"), path.read_bytes()
    )


def test_a_seed_reproduces_a_failure(tmp_path):
    path = write_verilog(tmp_path, "<= b - a", "<= b - a + (a > 200)")

    def get_error_message(seed):
        with pytest.raises(BinsumError) as error:
            verify_file(path, seed=seed)
        return str(error.value)

    assert get_error_message(7) == get_error_message(7) != get_error_message(8)


def test_settings_for_other_cocotb_testbenches_are_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("COCOTB_TEST_FILTER", "something_else")
    assert verify_file(write_verilog(tmp_path)).resets


@BOTH_SIMULATORS
def test_one_wrong_bit_for_one_row_names_the_row_and_the_output(tmp_path, four_state):
    path = write_verilog(tmp_path, "<= b - a", "<= (b - a) ^ (a == 9 && b == 77)")
    message = "real row 3: the output 'y1' in scores is 69, and the reference gives 68"
    with pytest.raises(BinsumError, match=message):
        verify_file(path, codes=[[1, 2], [3, 4], [9, 77]], four_state=four_state)


def test_rows_beyond_the_testbench_sample_are_compared_too(tmp_path, monkeypatch):
    monkeypatch.setattr("binsum.sim.verification.TESTBENCH_ROWS", 10)
    codes = [[1, 2]] * 500
    verdict = verify_file(write_verilog(tmp_path), codes=codes, four_state=False)
    assert verdict.rows["real"] == 500
    path = write_verilog(tmp_path, "<= b - a", "<= (b - a) ^ (a == 9 && b == 77)")
    with pytest.raises(BinsumError, match="real row 2: the output 'y1'"):
        verify_file(path, codes=[[1, 2], [9, 77], *codes], four_state=False)


def test_one_wrong_expected_value_fails(tmp_path, monkeypatch):
    evaluate = Design.evaluate

    def evaluate_with_flipped_bit(self, codes):
        return evaluate(self, codes) ^ (codes == [9, 77]).all(axis=1, keepdims=True)

    monkeypatch.setattr(Design, "evaluate", evaluate_with_flipped_bit)
    with pytest.raises(BinsumError, match="real row 2: the output 'class' in m_axis_tdata is 1"):
        verify_file(write_verilog(tmp_path), codes=[[1, 2], [9, 77]])


FAULTS = {
    "wrong class": ("second > first", "second < first", "the output 'class' in m_axis_tdata"),
    "top bit of the class": ("7'd0", "7'd64", "the output 'class' in m_axis_tdata is 12[89]"),
    "scores swapped": ("{second, first}", "{first, second}", "the output 'y0' in scores"),
    "scores early": ("{second, first}", "{16'd0 + b - a, first}", "differs|changed"),
    "overflow": (
        "3 * a - 2 * b + 5",
        "(3 * a - 2 * b + 5) % 770",
        "First at (coverage|corner) row",
    ),
    "data changes in a stall": ("if (advance) second", "second", "changed while it was stalled"),
    "valid falls": ("if (advance) valid", "valid", "m_axis_tvalid fell"),
    "valid waits for ready": ("valid = valid[1]", "valid = valid[1] && m_axis_tready", "hangs"),
    "frames lost": ("s_axis_tready = advance", "s_axis_tready = 1", "lost a frame"),
    "spurious frames": ("valid[0], s_axis_tvalid", "valid[0], 1'b1", "no frame is pending"),
    "never ready": ("advance = m_axis_tready || !valid[1]", "advance = 0", "hangs"),
    "no tlast": ("m_axis_tlast = 1", "m_axis_tlast = 0", "m_axis_tlast is low"),
    "needs tlast": ("s_axis_tvalid}", "s_axis_tvalid && s_axis_tlast}", "latency|lost"),
    "no reset": ("if (rst) valid <= 0;", "end initial begin valid = 0;", "no frame is pending"),
    "partial reset": (
        "valid <= 0;",
        "valid[1] <= 0; end initial begin valid = 0;",
        "no frame is pending",
    ),
    "valid in reset": ("valid = valid[1]", "valid = valid[1] || rst", "high during a reset"),
    "unknown valid": ("if (rst) valid <= 0;", "", "m_axis_tvalid has unknown bits"),
    "unknown data": ("7'd0", "7'bx", "m_axis_tdata has unknown bits"),
}


@pytest.mark.parametrize(("old", "new", "message"), FAULTS.values(), ids=FAULTS)
def test_faults_are_detected(tmp_path, old, new, message):
    with pytest.raises(BinsumError, match=message):
        verify_file(write_verilog(tmp_path, old, new), codes=[[1, 2]])


@pytest.mark.parametrize("fault", ["data changes in a stall", "partial reset"])
def test_handshake_faults_are_detected_on_verilator(tmp_path, fault):
    old, new, message = FAULTS[fault]
    with pytest.raises(BinsumError, match=message):
        verify_file(write_verilog(tmp_path, old, new), four_state=False)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        ({"latency": 1}, "latency is 2.*latency=1"),
        ({"latency": 3}, "latency is 2.*latency=3"),
        ({"interval": 2}, "interval is 1.*interval=2"),
        ({"score_signal": None}, "interface does not describe this design"),
    ],
)
def test_the_interface_must_match_the_hardware(tmp_path, update, message):
    with pytest.raises(BinsumError, match=message):
        verify_file(write_verilog(tmp_path), interface=INTERFACE.model_copy(update=update))


INVALID_FILES = {
    "syntax": ("endmodule", "", "does not compile"),
    "another module": ("module pair", "module other", "does not have the module pair"),
    "narrow port": ("[15:0] s_axis_tdata", "[7:0] s_axis_tdata", "with the ports"),
    "wide port": ("[7:0] m_axis_tdata", "[15:0] m_axis_tdata", "with the ports"),
    "missing port": (" input s_axis_tlast,", "", "with the ports"),
    "extra port": ("input clk,", "input clk, input enable,", "with the ports"),
    "no scores": ("] scores", "] sums", "with the ports and signals"),
    "finishes": ("if (rst)", "if (a == 255) $finish; if (rst)", "ended its simulation early"),
}


@BOTH_SIMULATORS
@pytest.mark.parametrize(("old", "new", "message"), INVALID_FILES.values(), ids=INVALID_FILES)
def test_invalid_files_are_rejected(tmp_path, four_state, old, new, message):
    with pytest.raises(BinsumError, match=message):
        verify_file(write_verilog(tmp_path, old, new), four_state=four_state)


def test_a_simulator_that_hangs_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(simulation, "WATCHDOG_SECONDS", 1)
    with pytest.raises(BinsumError, match="hangs: no output in 1 seconds"):
        verify_file(write_verilog(tmp_path, "if (rst)", "while (1) a = ~a; if (rst)"))


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        ([1, 2], r"shape \(2,\)"),
        ([[], []], "rows of 2 integers"),
        ([[1, 2, 3]], "rows of 2 integers"),
        ([[0.5, 1.0]], "rows of 2 integers"),
        ([[0, 0], [0, 256]], "256 does not fit the field 'x1'"),
    ],
)
def test_invalid_rows_are_rejected(tmp_path, codes, message):
    with pytest.raises(BinsumError, match=message):
        verify_file(write_verilog(tmp_path), codes=codes)


@pytest.mark.parametrize("parameter", ["seed", "random_rows"])
def test_negative_counts_are_rejected(tmp_path, parameter):
    with pytest.raises(BinsumError, match=f"{parameter}=-1"):
        verify(DESIGN, write_verilog(tmp_path), INTERFACE, **{parameter: -1})


@BOTH_SIMULATORS
@pytest.mark.parametrize("codes", [[], np.empty((0, 2), np.uint8)], ids=["list", "array"])
def test_real_rows_are_optional(tmp_path, four_state, codes):
    verdict = verify_file(write_verilog(tmp_path), codes=codes, four_state=four_state)
    assert verdict.rows == {"real": 0, "corner": 24, "extreme": 4} | dict.fromkeys(
        RANDOM_GROUPS, 50
    )


def test_random_rows_can_be_zero(tmp_path):
    verdict = verify(DESIGN, write_verilog(tmp_path), INTERFACE, random_rows=0, four_state=True)
    assert verdict.vectors == verdict.rows["corner"] + verdict.rows["extreme"] == 28


def test_a_wrong_tie_break_is_detected_without_real_rows(tmp_path):
    with pytest.raises(BinsumError, match="'class' in m_axis_tdata is 1"):
        verify_file(write_verilog(tmp_path, "second > first", "second >= first"), codes=[])


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(BinsumError, match=r"Cannot read .*absent\.v"):
        verify_file(tmp_path / "absent.v")


def test_a_wide_port_arrives_intact(tmp_path):
    weights = np.zeros((784, 2), int)
    weights[783, 0] = weights[0, 1] = 1
    design = make_linear_design(weights)
    path = tmp_path / "wide.v"
    path.write_text("""
        module wide (
            input clk, input rst, input [6271:0] s_axis_tdata, input s_axis_tvalid,
            output s_axis_tready, input s_axis_tlast, output [31:0] m_axis_tdata,
            output m_axis_tvalid, input m_axis_tready, output m_axis_tlast
        );
          assign {m_axis_tvalid, s_axis_tready} = {s_axis_tvalid, m_axis_tready};
          assign m_axis_tlast = 1;
          assign m_axis_tdata = {8'd0, s_axis_tdata[7:0], 8'd0, s_axis_tdata[6271:6264]};
        endmodule
    """)
    interface = Interface.from_design(design, module="wide", latency=0)
    top_bit = [[0] * 783 + [128]]
    assert verify(design, path, interface, top_bit, random_rows=50).rows["corner"] > 6272
    assert simulation.run(path, interface, top_bit).tolist() == [[128, 0]]
