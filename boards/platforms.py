"""A board's Amaranth platform: its clock and serial pins, and the top-level module on them."""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from amaranth.build import Attrs, Pins, Resource, Subsignal
from amaranth.hdl import Elaboratable, Instance, Module
from amaranth.lib import io

from binsum.boards.board import Board
from binsum.boards.flows import get_flow
from binsum.boards.flows.flow import ClockSetting
from binsum.boards.routing import MISSING_EXTRA_MESSAGE
from binsum.boards.serial.protocol import DEFAULT_BAUD, SHELL_MODULE, check_baud
from binsum.support.errors import BinsumError

TOP_MODULE = "binsum__top"
SERIAL_RESOURCE = "serial_shell"


@dataclass(frozen=True, kw_only=True)
class BoardConfiguration:
    """A board with validated clock and serial settings. The FPGA receives on ``rx_pin``."""

    board: Board
    clock: ClockSetting
    baud: int
    rx_pin: str
    tx_pin: str


def configure_board(
    board: Board,
    clock_mhz: float,
    *,
    baud: int = DEFAULT_BAUD,
    rx_pin: str | None = None,
    tx_pin: str | None = None,
) -> BoardConfiguration:
    """Validate the settings, and select the fastest clock up to ``clock_mhz``.

    A pin that is None defaults to that of the board's USB serial bridge.
    """
    platform = _create_platform(board)
    clock = get_flow(board.family).select_clock(platform.default_clk_frequency / 1e6, clock_mhz)
    check_baud(baud, clock.frequency)
    rx_pin = _resolve_pin(board, platform, "rx", rx_pin)
    tx_pin = _resolve_pin(board, platform, "tx", tx_pin)
    if rx_pin == tx_pin:
        raise BinsumError(f"--rx-pin and --tx-pin are both {rx_pin}. Choose two different pins.")
    return BoardConfiguration(board=board, clock=clock, baud=baud, rx_pin=rx_pin, tx_pin=tx_pin)


def generate_build_files(configuration: BoardConfiguration) -> dict[str, str]:
    """Return Amaranth's files for ``TOP_MODULE`` by name: RTLIL, constraints and commands."""
    platform = _create_platform(configuration.board)
    serial = Resource(
        SERIAL_RESOURCE,
        0,
        Subsignal("rx", Pins(configuration.rx_pin, dir="i")),
        Subsignal("tx", Pins(configuration.tx_pin, dir="o")),
        Attrs(**platform.lookup("uart").attrs),
    )
    platform.add_resources([serial])
    return dict(platform.prepare(_BoardTop(configuration), TOP_MODULE, emit_src=False).files)


def _create_platform(board: Board) -> Any:
    try:
        return resolve_name(board.platform)()
    except ModuleNotFoundError:
        raise BinsumError(MISSING_EXTRA_MESSAGE) from None


def _resolve_pin(board: Board, platform: Any, signal: str, requested: str | None) -> str:
    """Return the package pin for ``signal``, which is ``rx`` or ``tx``.

    Besides the bridge's own pin, only header pins are allowed. Any other pin is wired to an
    on-board device, whose output the FPGA could short.
    """
    subsignals = {subsignal.name: subsignal for subsignal in platform.lookup("uart").ios}
    bridge_pin: str = subsignals[signal].ios[0].names[0]
    header_pins = {pin for header in platform.connectors.values() for _, pin in header}
    header_pins.update(board.header_pins)
    pin = bridge_pin if requested is None else str(requested).upper()
    if pin != bridge_pin and pin not in header_pins:
        listed = " ".join(sorted(header_pins, key=lambda name: (name.isdigit() * len(name), name)))
        raise BinsumError(
            f"--{signal}-pin {requested!r} is not available on {board.name}. Choose {bridge_pin} "
            f"(the USB serial bridge), or a header pin by its FPGA package name: {listed}."
        )
    return pin


class _BoardTop(Elaboratable):  # type: ignore[misc]
    """Connects the serial shell to the board's oscillator and pins."""

    def __init__(self, configuration: BoardConfiguration) -> None:
        self.configuration = configuration

    def elaborate(self, platform: Any) -> Module:
        m, board = Module(), self.configuration.board
        oscillator = platform.request(platform.default_clk, dir="-")
        clock, locked = get_flow(board.family).create_clock(m, self.configuration.clock, oscillator)
        serial = platform.request(SERIAL_RESOURCE, dir="-")
        m.submodules.rx = rx = io.Buffer("i", serial.rx)
        m.submodules.tx = tx = io.Buffer("o", serial.tx)
        m.submodules.shell = Instance(
            SHELL_MODULE, i_clk=clock, i_locked=locked, i_rx=rx.i, o_tx=tx.o
        )
        signals = [name.split(".") for name in board.tied_high]
        # A platform hands out each resource only once.
        resources = {name: platform.request(name, dir="-") for name in dict(signals)}
        for resource, subsignal in signals:
            buffer = io.Buffer("o", getattr(resources[resource], subsignal))
            m.submodules[f"{resource}_{subsignal}"] = buffer
            m.d.comb += buffer.o.eq(1)
        return m
