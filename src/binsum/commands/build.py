"""The ``build`` command: build a bitstream for a board, and optionally program it."""

import math
import os

from binsum.bitstream_records import BitstreamRecord, get_file_name, load_records
from binsum.boards import loader
from binsum.boards.bitstream import build_bitstream
from binsum.boards.board import Board
from binsum.boards.catalog import find_board, load_boards
from binsum.boards.flows import get_flow
from binsum.boards.platforms import BoardConfiguration, configure_board
from binsum.boards.serial.protocol import DEFAULT_BAUD, compute_identity
from binsum.build_directory import Build, check_destination, is_intact
from binsum.support.cache import compute_digest
from binsum.support.errors import BinsumError
from binsum.support.progress import emit_heartbeat, log_info

# The LUT estimate errs by far less, so a design that exceeds the part by this ratio is rejected
# without synthesis.
MAX_ESTIMATE_RATIO = 1.3


@emit_heartbeat()
def build(
    folder: str | os.PathLike[str],
    *,
    board: str | None = None,
    clock: float | None = None,
    baud: int = DEFAULT_BAUD,
    rx_pin: str | None = None,
    tx_pin: str | None = None,
    program: bool = False,
) -> BitstreamRecord:
    """Write a bitstream for ``board`` into the build directory, and with ``program`` load it.

    ``board`` and ``clock``, in MHz, default to those that the design was compiled for. ``baud`` is
    the rate of the serial port. ``rx_pin`` and ``tx_pin`` are the package pins on which the FPGA
    receives and transmits, by default those of the board's USB serial bridge. A design that does
    not fit or misses timing raises ``BinsumError``, and no bitstream is written.
    """
    compiled = Build.open(folder)
    selected_board = _select_board(compiled, board)
    clock = _select_clock(compiled, selected_board, clock)
    suffixes = (get_flow(selected_board.family).bitstream_suffix, "vg", "json")
    file_names = [get_file_name(compiled, selected_board.name, suffix) for suffix in suffixes]
    check_destination(compiled.path, file_names)
    if program:
        loader.find_loader()
    # The board would report the identity of a design that it does not hold.
    if edited_files := compiled.list_edited_files():
        raise BinsumError(
            f"{compiled.path / edited_files[0]} has been edited, so a bitstream would not match "
            "the design's identity. Compile the model again."
        )
    options = (selected_board, float(clock), baud, rx_pin, tx_pin)
    cache_key = compute_digest(compiled.verilog, repr(options))
    if not (record := _find_cached_record(compiled, cache_key)):
        configuration = configure_board(
            selected_board, clock, baud=baud, rx_pin=rx_pin, tx_pin=tx_pin
        )
        record = _write_bitstream(compiled, configuration, cache_key, *file_names)
    if program:
        loader.program_board(selected_board, compiled.path / record.bitstream)
    return record


def _find_cached_record(build: Build, cache_key: str) -> BitstreamRecord | None:
    records = load_records(build) if is_intact(build.path) else []
    return next((record for record in records if record.cache_key == cache_key), None)


def _write_bitstream(
    build: Build,
    configuration: BoardConfiguration,
    cache_key: str,
    bitstream_name: str,
    netlist_name: str,
    record_name: str,
) -> BitstreamRecord:
    board = configuration.board
    _check_estimate_fits(build, board)
    if build.schedule.family != board.family:
        log_info(
            f"The design was compiled for {build.schedule.family}. Compiled with --board "
            f"{board.name}, it may be much smaller on this board, and faster to route."
        )
    verilog, identity = build.verilog, compute_identity(build.design, build.interface)
    bitstream = build_bitstream(configuration, verilog, build.interface, identity)
    record = BitstreamRecord(
        board=board.name,
        bitstream=bitstream_name,
        netlist=netlist_name,
        clock=configuration.clock.frequency,
        routed=bitstream.routing_result,
        identity=identity.hex(),
        source=compute_digest(verilog),
        baud=configuration.baud,
        rx_pin=configuration.rx_pin,
        tx_pin=configuration.tx_pin,
        cache_key=cache_key,
    )
    build.add_files(
        {
            bitstream_name: bitstream.content,
            netlist_name: bitstream.netlist,
            record_name: record.to_json(),
        }
    )
    return record


def _select_board(build: Build, requested: str | None) -> Board:
    if not (name := requested or build.board):
        raise BinsumError(
            f"{build.path} was not compiled for a board. Give --board with one of "
            f"{', '.join(load_boards())}."
        )
    return find_board(name)


def _select_clock(build: Build, board: Board, requested_mhz: float | None) -> float:
    if requested_mhz is None:
        compiled_mhz = build.schedule.clock
        return compiled_mhz if build.board == board.name else min(compiled_mhz, board.clock)
    if not 0 < requested_mhz < math.inf:
        raise BinsumError(f"--clock must be a positive number of MHz, not {requested_mhz}.")
    return requested_mhz


def _check_estimate_fits(build: Build, board: Board) -> None:
    if (lut_count := build.report.estimated_luts) > MAX_ESTIMATE_RATIO * board.supply.luts:
        raise BinsumError(
            f"The design needs an estimated {lut_count:,} {build.schedule.family} LUTs, and the "
            f"{board.part} of {board.name} has {board.supply.luts:,}. Compile it with --board "
            f"{board.name}, which folds it until it fits."
        )


def format_boards() -> str:
    """Return one line of description per board."""
    return "\n".join(map(str, load_boards().values()))
