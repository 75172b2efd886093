"""The records of a build directory's bitstreams, one ``NAME.BOARD.json`` per board."""

from binsum.boards.catalog import load_boards
from binsum.boards.routing import RoutingResult
from binsum.boards.serial.protocol import DEFAULT_BAUD
from binsum.build_directory import Build
from binsum.quant.design.file import JsonFile
from binsum.support.errors import BinsumError


class BitstreamRecord(JsonFile):
    """A bitstream that meets timing at ``clock`` MHz.

    ``bitstream`` and ``netlist`` are file names in the build directory. ``source`` is a digest of
    the Verilog file, and ``cache_key`` a digest of that file, the board and the requested options.
    A record without ``cache_key`` is never reused by ``build``. Pins that are None are those of
    the board's USB serial bridge.
    """

    board: str
    bitstream: str
    netlist: str
    clock: float
    routed: RoutingResult
    identity: str
    source: str
    baud: int = DEFAULT_BAUD
    rx_pin: str | None = None
    tx_pin: str | None = None
    cache_key: str | None = None

    def __str__(self) -> str:
        pins = f", RX on pin {self.rx_pin}, TX on pin {self.tx_pin}" if self.rx_pin else ""
        return (
            f"{self.bitstream} is a bitstream for {self.board} that meets timing at "
            f"{self.clock:g} MHz.\n"
            f"After place and route, including the serial shell: {self.routed}\n"
            f"Serial port: {self.baud} baud{pins}\n"
            "binsum verify --netlist simulates its gate-level netlist."
        )


def load_records(build: Build) -> list[BitstreamRecord]:
    """Return the records in ``build``, in the order in which their boards were first built."""
    file_names = {get_file_name(build, board, "json") for board in load_boards()}
    paths = (build.path / name for name in build.manifest.files if name in file_names)
    return [BitstreamRecord.load(path) for path in paths if path.exists()]


def get_baud(build: Build, board_name: str | None) -> int:
    """Return the baud rate of the bitstream for ``board_name``, or the rate that all share.

    A directory without a bitstream gives the default rate.
    """
    rates = {record.board: record.baud for record in load_records(build)}
    if board_name is not None:
        if board_name not in rates:
            raise BinsumError(
                f"{build.path} has no bitstream for --board {board_name}. Run binsum build first."
            )
        return rates[board_name]
    if len(set(rates.values())) > 1:
        listed = ", ".join(f"{name}: {baud}" for name, baud in rates.items())
        raise BinsumError(
            f"The bitstreams in {build.path} differ in baud rate ({listed}). Give --board with "
            "the board that is connected."
        )
    return next(iter(rates.values()), DEFAULT_BAUD)


def get_file_name(build: Build, board_name: str, suffix: str) -> str:
    """Return the name of a board's bitstream, netlist or record, depending on ``suffix``."""
    return f"{build.interface.module}.{board_name}.{suffix}"
