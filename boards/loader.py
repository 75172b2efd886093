"""Program a board with openFPGALoader."""

import re
import shutil
from pathlib import Path

from binsum.boards.board import Board
from binsum.boards.flows import get_flow
from binsum.support.errors import BinsumError
from binsum.support.progress import log_info, show_progress
from binsum.support.tools import run_tool

LOADER_NAME = "openFPGALoader"
# Writing and reading back a whole flash takes about a minute.
TIMEOUT_SECONDS = 300
# openFPGALoader exits with 0 after a failed write, read-back, CRC check or wait for CDONE, and
# reports the failure only in its output.
_FAILURE_PATTERN = re.compile("fail|error|timeout", re.IGNORECASE)
_COLOR_ESCAPE = re.compile(r"\x1b\[[\d;]*m")


def find_loader() -> str:
    """Return the path of the openFPGALoader executable."""
    if path := shutil.which(LOADER_NAME):
        return path
    raise BinsumError(
        f"--program needs {LOADER_NAME}, which is not on PATH. Install your system's package "
        "openfpgaloader, or omit --program."
    )


def program_board(board: Board, bitstream_path: Path) -> None:
    """Write the bitstream to the board's flash or SRAM, whichever its family's flow uses."""
    if get_flow(board.family).programs_flash:
        log_info(
            f"Overwriting the flash of {board.name}: the bitstream that it holds now is erased."
        )
        options = ["--write-flash", "--verify"]
        outcome = "flash, verified by reading it back"
    else:
        # openFPGALoader's --verify applies only to SPI flash.
        options = ["--write-sram"]
        outcome = "SRAM, which keeps it until power-off; the flash is unchanged"
    # A relative path that starts with a dash would be parsed as an option.
    path = str(bitstream_path.absolute())
    with show_progress(f"Programming {board.name}"):
        command = [find_loader(), "--board", board.loader, *options, path]
        result = run_tool(command, timeout=TIMEOUT_SECONDS)
    # The loader echoes the path, and a user may name a directory "failures".
    lines = _COLOR_ESCAPE.sub("", result.output).replace(path, "").splitlines()
    failures = [line.strip() for line in lines if _FAILURE_PATTERN.search(line)]
    if result.failed or failures:
        cause = result.describe_failure(line_count=3) if result.failed else "; ".join(failures[:3])
        raise BinsumError(
            f"{LOADER_NAME} could not program {board.name}: {cause}. Check that the board is "
            "plugged in and that you have permission to use its USB device. The bitstream is "
            f"kept in {bitstream_path}."
        )
    log_info(f"Wrote the bitstream to {board.name}'s {outcome}.")
