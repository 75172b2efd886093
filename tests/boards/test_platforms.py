"""Pin constraints, and the validation of the serial options."""

import json
import re

import pytest
from amaranth.hdl import Fragment, Module
from hypothesis import given
from hypothesis import strategies as st

from binsum.boards.catalog import find_board
from binsum.boards.platforms import configure_board, generate_build_files
from binsum.boards.serial.protocol import MIN_BAUD
from binsum.boards.serial.uart import BaudGenerator
from binsum.hdl.yosys import run_yosys
from binsum.support.errors import BinsumError

# Per board: the constraints file's suffix, and a pattern for one port and its pin.
CONSTRAINT_FORMATS = {
    "icebreaker": ("pcf", r"set_io (\w+) (\w+)"),
    "tangnano9k": ("cst", r'IO_LOC "(\w+)" (\w+)'),
    "ulx3s": ("lpf", r'LOCATE COMP "(\w+)" SITE "(\w+)"'),
}


def get_pin_assignments(board_name, **options):
    """Return the constrained pins by signal name, as in {"rx": "6"}."""
    board, (suffix, pattern) = find_board(board_name), CONSTRAINT_FORMATS[board_name]
    files = generate_build_files(configure_board(board, board.clock, **options))
    assignments = re.findall(pattern, files[f"binsum__top.{suffix}"])
    return {port.split("__")[-2]: pin for port, pin in assignments}


@pytest.mark.parametrize(
    ("board", "options", "expected"),
    [
        ("icebreaker", {}, {"rx": "6", "tx": "9"}),
        ("icebreaker", {"rx_pin": "4", "tx_pin": "2"}, {"rx": "4", "tx": "2"}),
        ("tangnano9k", {}, {"rx": "18", "tx": "17"}),
        ("tangnano9k", {"tx_pin": 25}, {"rx": "18", "tx": "25"}),
        ("ulx3s", {}, {"rx": "M1", "tx": "L4", "gpio0": "L2", "en": "F1"}),
        ("ulx3s", {"rx_pin": "b11"}, {"rx": "B11", "tx": "L4", "gpio0": "L2", "en": "F1"}),
    ],
)
def test_only_the_expected_pins_are_constrained(board, options, expected):
    pins = get_pin_assignments(board, **options)
    assert {name: pin for name, pin in pins.items() if not name.startswith("clk")} == expected


def test_the_ulx3s_drives_wifi_gpio0_high_on_every_revision(tmp_path):
    files = generate_build_files(configure_board(find_board("ulx3s"), 25))
    (tmp_path / "top.il").write_text(files["binsum__top.il"])
    run_yosys(["read_rtlil top.il", "proc", "flatten", "opt", "write_json top.json"], tmp_path)
    top = json.loads((tmp_path / "top.json").read_text())["modules"]["binsum__top"]
    buffers = [cell["connections"] for cell in top["cells"].values() if cell["type"] == "OBZ"]
    high_pads = [buffer["O"] for buffer in buffers if (buffer["I"], buffer["T"]) == (["1"], ["0"])]
    for signal in ("gpio0", "en"):
        assert top["ports"][f"esp32_0__{signal}__io"]["bits"] in high_pads


@pytest.mark.parametrize(
    ("board", "options", "expected_message"),
    [
        ("ulx3s", {"rx_pin": "Z99"}, "--rx-pin 'Z99'.* M1 .* B11"),
        ("ulx3s", {"rx_pin": ""}, "--rx-pin ''"),
        ("ulx3s", {"tx_pin": "L2"}, "--tx-pin 'L2'"),  # wifi_gpio0
        ("ulx3s", {"rx_pin": "B11", "tx_pin": "b11"}, "both B11"),
        ("icebreaker", {"tx_pin": "35"}, "--tx-pin '35'"),  # The oscillator.
        ("icebreaker", {"tx_pin": "6", "rx_pin": "4"}, "--tx-pin '6'"),  # The bridge's output.
        ("tangnano9k", {"tx_pin": "80"}, "--tx-pin '80'"),  # 1.8 V
        ("icebreaker", {"baud": 3_000_001}, "--baud 3000001 .* 24 MHz.* at most 3000000"),
        ("icebreaker", {"baud": 0}, "--baud .* not 0"),
        ("icebreaker", {"baud": 115200.5}, "--baud .* not 115200.5"),
    ],
)
def test_invalid_serial_options_are_rejected(board, options, expected_message):
    with pytest.raises(BinsumError, match=expected_message):
        get_pin_assignments(board, **options)


def test_the_baud_rate_is_checked_against_the_actual_clock():
    with pytest.raises(BinsumError, match="12 MHz"):
        configure_board(find_board("icebreaker"), 15, baud=1_843_200)


@given(st.floats(8, 400e6 / MIN_BAUD))
def test_the_baud_error_is_at_most_two_per_mille(cycles_per_bit):
    generator = BaudGenerator(m := Module(), cycles_per_bit)
    Fragment.get(m, None)  # Amaranth warns about a module that is never elaborated.
    assert generator.modulus / generator.increment == pytest.approx(cycles_per_bit, rel=0.002)
