"""The ``build`` command: options, records, bitstreams and their netlists."""

import gzip
import json
import os
import re
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest

import binsum
from binsum.bitstream_records import get_baud, load_records
from binsum.boards import bitstream, routing
from binsum.boards.catalog import find_board
from binsum.boards.flows import ecp5
from binsum.boards.platforms import configure_board
from binsum.commands import build as build_command
from binsum.hdl.schedule import Schedule
from binsum.support.cache import compute_digest
from binsum.support.errors import BinsumError
from tests.boards.builds import create_test_build
from tests.sim.test_netlists import LUT_INIT_PATTERN, change_parameter
from tests.strategies import make_linear_design, set_ranges

DESIGN = set_ranges(make_linear_design([[3, -7], [-21, 11], [1, 5]], signed=True), (2, 99))


def create_small_build(directory, board_name="icebreaker"):
    board = find_board(board_name)
    schedule = Schedule(family=board.family, clock=board.clock)
    return create_test_build(directory, DESIGN, schedule, board=board_name)


def list_file_names(build):
    return {path.name for path in build.path.iterdir()}


def test_the_boards_are_listed():
    lines = build_command.format_boards().splitlines()
    assert [line.split(":")[0] for line in lines] == ["icebreaker", "tangnano9k", "ulx3s"]


@pytest.mark.parametrize(
    ("placements", "expected_error"),
    [
        ([(99, True), (101, False), (100, True)], None),
        ([(98, True), (99.5, True), (97, True)], "Fmax is 99.5 MHz"),
        ([(60, True)], "Fmax is 60.0 MHz"),
        ([(120, False)] * 3, "hold time"),
    ],
)
def test_only_a_near_miss_is_placed_again(monkeypatch, placements, expected_error):
    seeds = []

    def build_with_seed(*design, seed):
        seeds.append(seed)
        fmax, meets_hold = placements[seed - 1]
        result = routing.RoutingResult(used={}, fmax=fmax, meets_hold=meets_hold)
        return bitstream.Bitstream(content=b"", netlist="", routing_result=result, log_path="log")

    monkeypatch.setattr(bitstream, "_build_with_seed", build_with_seed)
    with pytest.raises(BinsumError, match=expected_error) if expected_error else nullcontext():
        bitstream.build_bitstream(configure_board(find_board("ulx3s"), 100), "", None, b"")
    assert len(seeds) == len(placements)


def test_only_a_negative_total_is_a_hold_violation():
    line = "Info:       hold -0.16 {:5.2f} Source ram.ADB7\n"
    assert not routing.has_hold_violation(line.format(0.98))
    assert routing.has_hold_violation(line.format(0.98) + line.format(-0.06))


def test_invalid_requests_are_rejected_before_synthesis(
    tmp_path, monkeypatch, routed_configurations
):
    build = create_test_build(tmp_path / "build", DESIGN, Schedule())
    original_names = list_file_names(build)

    def assert_rejected(expected_message, **options):
        with pytest.raises(BinsumError, match=expected_message):
            binsum.build(build, **options)

    assert_rejected("--board .* icebreaker")
    assert_rejected("no board 'arty'", board="arty")
    assert_rejected("--clock .* not nan", board="ulx3s", clock=float("nan"))
    assert_rejected("--clock 5 .* 12 MHz", board="icebreaker", clock=5)
    assert_rejected("--baud 4000000", board="icebreaker", baud=4_000_000)
    assert_rejected("--rx-pin '99'", board="icebreaker", rx_pin="99")
    assert_rejected("--tx-pin '99'", board="icebreaker", tx_pin="99")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert_rejected("needs openFPGALoader", board="ulx3s", program=True)
    oversized = build.report.model_copy(update={"estimated_luts": 900_000})
    build.add_files({"report.json": oversized.to_json()})
    assert_rejected("estimated 900,000 xc7 LUTs.* iCE40UP5K .* 5,280", board="icebreaker")
    build.verilog_path.write_text("")
    assert_rejected(r"net\.v has been edited", board="ulx3s")
    assert list_file_names(build) == original_names
    (build.path / "net.ulx3s.bit").touch()
    assert_rejected(r"net\.ulx3s\.bit", board="ulx3s")
    assert routed_configurations == []


@pytest.mark.parametrize(
    ("option", "value"), [("clock", 30), ("baud", 115200), ("rx_pin", "4"), ("tx_pin", "2")]
)
def test_each_option_is_in_the_cache_key_and_the_record(
    tmp_path, routed_configurations, option, value
):
    build = create_small_build(tmp_path)
    for _ in range(2):
        default = binsum.build(build)
    assert (default.clock, default.baud, default.rx_pin, default.tx_pin) == (24, 10**6, "6", "9")
    for _ in range(2):
        assert getattr(binsum.build(build, **{option: value}), option) == value
    assert len(routed_configurations) == 2
    assert routed_configurations[0] != routed_configurations[1]
    assert json.loads((tmp_path / "net.icebreaker.json").read_text())[option] == value


def test_a_record_of_the_first_release_opens_but_is_not_reused(tmp_path, routed_configurations):
    build = create_small_build(tmp_path, "ulx3s")
    record = {
        "format": 1,
        "board": "ulx3s",
        "bitstream": "net.ulx3s.bit",
        "netlist": "net.ulx3s.vg",
        "clock": 100.0,
        "routed": {"used": {"LUTs": {"used": 9, "available": 99}}, "fmax": 1e3, "meets_hold": True},
        "identity": "0123456789abcdef",
        "source": compute_digest(build.verilog),
    }
    build.add_files({"net.ulx3s.json": json.dumps(record), "net.ulx3s.bit": "", "net.ulx3s.vg": ""})
    assert "9 of 99 LUTs" in str(load_records(build)[0])
    assert get_baud(build, None) == 1_000_000
    # That bitstream does not drive wifi_gpio0.
    binsum.build(build)
    assert len(routed_configurations) == 1


@pytest.mark.usefixtures("routed_configurations")
@pytest.mark.parametrize(
    ("suffix", "is_removed"),
    [("vg", False), ("vg", True), ("bin", False), ("bin", True), ("json", False)],
)
def test_a_modified_bitstream_is_never_verified(tmp_path, suffix, is_removed):
    binsum.build(build := create_small_build(tmp_path))
    path = build.path / f"net.icebreaker.{suffix}"
    path.unlink() if is_removed else path.write_bytes(path.read_bytes() + b"\n")
    with pytest.raises(BinsumError, match=f"{suffix} has been edited or removed"):
        binsum.verify(build, netlist=True)


@pytest.mark.heavy
def test_a_bitstream_is_built_programmed_and_verified(tmp_path, monkeypatch, install_mock_loader):
    argument_log, build = install_mock_loader(), create_small_build(tmp_path / "my build")
    record = binsum.build(build, baud=115200, program=True)
    path = build.path / "net.icebreaker.bin"
    assert argument_log.read_text().splitlines()[-1] == str(path)
    assert b"\x7e\xaa\x99\x7e" in path.read_bytes()[:100]  # The iCE40's preamble.
    assert record.routed.fmax >= record.clock == 24
    used = {label: utilization.used for label, utilization in record.routed.used.items()}
    assert (used["block RAMs"], used["multipliers"]) == (1, 0)
    assert 300 < used["logic cells"] < 1200
    assert binsum.verify(build, netlist=True).rows["serial"] >= 2

    # The shell comes first in the netlist, and only the serial rows go through it.
    netlist = build.path / record.netlist
    build.add_files(
        {
            record.netlist: change_parameter(
                netlist.read_text(), LUT_INIT_PATTERN, lambda table: ~table
            )
        }
    )
    with pytest.raises(BinsumError, match="through its serial shell"):
        binsum.verify(build, netlist=True)
    path.unlink()

    # Building again restores the files, and an unmodified bitstream is not rebuilt.
    assert binsum.build(build, baud=115200) == record
    monkeypatch.delattr(build_command, "build_bitstream")
    assert binsum.build(build, baud=115200) == record
    assert binsum.verify(build, netlist=True).rows["serial"] >= 2


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("board", "options"),
    [
        ("icebreaker", {"rx_pin": "4", "tx_pin": "2"}),
        ("tangnano9k", {"rx_pin": "25", "tx_pin": "26", "clock": 54}),
        ("ulx3s", {"rx_pin": "B11", "tx_pin": "C11", "clock": 83}),
    ],
)
def test_no_saved_file_holds_a_path(tmp_path, monkeypatch, board, options):
    monkeypatch.setenv("BINSUM_CACHE", str(tmp_path / "cache"))
    record = binsum.build(create_small_build(tmp_path / "build", board), **options)
    assert record.routed.fmax >= record.clock
    paths = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"log", "gates.gz", record.netlist} <= {path.name for path in paths}
    for path in paths:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        for fragment in (tmp_path, sys.prefix, binsum.__path__[0], "site-packages"):
            assert os.fsencode(fragment) not in content, path


@pytest.mark.heavy
def test_missed_timing_fails_and_leaves_no_bitstream(tmp_path, install_mock_loader):
    argument_log, build = install_mock_loader(), create_small_build(tmp_path / "build")
    original_names = list_file_names(build)
    with pytest.raises(BinsumError, match=r"Timing is not met .* \d\d\.\d MHz, .* 240 MHz"):
        binsum.build(build, clock=240, program=True)
    assert list_file_names(build) == original_names
    assert not argument_log.exists()


@pytest.mark.heavy
def test_a_large_ecp5_design_gets_the_static_placer(tmp_path, monkeypatch):
    monkeypatch.setenv("BINSUM_CACHE", str(cache := tmp_path / "cache"))
    monkeypatch.setattr(ecp5, "FLOW", replace(ecp5.FLOW, static_placer_luts=10))
    binsum.build(build := create_small_build(tmp_path / "build", "ulx3s"), clock=99)
    (log,) = (path.read_text() for path in cache.glob("bitstreams/*/log"))
    assert "system potential" in log  # Only the static placer has one.
    # nextpnr derives the clock from the PLL's parameters.
    assert re.search(r"Derived frequency constraint of 98\.4 MHz", log)
    monkeypatch.undo()
    (build.path / "rows.npz").unlink()  # Generated rows go through the shell instead.
    assert binsum.verify(build, netlist=True).rows["serial"] >= 2
