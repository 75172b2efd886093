"""The family-specific part of building a bitstream: the PLL, the tools and the cell names."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from amaranth.hdl import Instance, Module, Signal
from amaranth.lib import io

from binsum.boards.serial.protocol import MIN_CLOCK_MHZ
from binsum.support.errors import BinsumError


@dataclass(frozen=True)
class ClockSetting:
    """A frequency in MHz and the PLL parameters for it. Without parameters the PLL is unused."""

    frequency: float
    parameters: Mapping[str, int | str] = field(default_factory=dict)

    @property
    def instance_arguments(self) -> dict[str, int | str]:
        """``parameters`` as keyword arguments of an Amaranth ``Instance``."""
        return {f"p_{name}": value for name, value in self.parameters.items()}


@dataclass(frozen=True, kw_only=True)
class Flow:
    """How to get from a family's netlist to a programmed device.

    ``enumerate_pll_settings(oscillator_mhz)`` yields every legal setting; among settings of one
    frequency, the preferred one comes first. ``create_pll(m, setting, port, clock, locked)``
    returns the PLL primitive. ``command_substitutions`` maps words of Amaranth's build commands to
    the installed console scripts, and ``vendor_options`` lists the options that nextpnr takes as
    ``--vopt``. ``cell_labels`` names the nextpnr cell types whose utilization is reported.
    Above ``static_placer_luts``, nextpnr uses its ``static`` placer. ``programs_flash`` is true if
    openFPGALoader reaches the family's boards through their flash and not through SRAM.
    """

    bitstream_suffix: str
    enumerate_pll_settings: Callable[[float], Iterable[ClockSetting]]
    create_pll: Callable[[Module, ClockSetting, Any, Signal, Signal], Instance]
    command_substitutions: Mapping[str, str]
    cell_labels: Mapping[str, str]
    vendor_options: Sequence[str] = ()
    static_placer_luts: float = math.inf
    programs_flash: bool = False

    def select_clock(self, oscillator_mhz: float, requested_mhz: float) -> ClockSetting:
        """Return the fastest clock up to ``requested_mhz``. A tie goes to the bare oscillator."""
        settings = [ClockSetting(oscillator_mhz), *self.enumerate_pll_settings(oscillator_mhz)]
        settings = [setting for setting in settings if setting.frequency >= MIN_CLOCK_MHZ]
        candidates = [setting for setting in settings if setting.frequency <= requested_mhz + 1e-6]
        if not candidates:
            raise BinsumError(
                f"--clock {requested_mhz:g} is below this board's minimum of "
                f"{min(setting.frequency for setting in settings):g} MHz."
            )
        return max(candidates, key=lambda setting: round(setting.frequency, 6))

    def create_clock(self, m: Module, setting: ClockSetting, port: Any) -> tuple[Signal, Signal]:
        """Return the clock derived from the oscillator's ``port``, and its lock signal."""
        clock, locked = Signal(), Signal()
        if setting.parameters:
            m.submodules.pll = self.create_pll(m, setting, port, clock, locked)
        else:
            m.d.comb += [clock.eq(buffer_oscillator(m, port)), locked.eq(1)]
        return clock, locked

    def translate_command(self, command: Sequence[str]) -> list[str]:
        """Return one of Amaranth's build commands as the installed tool accepts it."""
        translated, words = [], iter(command)
        for word in words:
            if word in self.vendor_options:
                translated += ["--vopt", f"{word.removeprefix('--')}={next(words)}"]
            elif word != "--quiet":  # Utilization and hold times are parsed from the output.
                translated.append(self.command_substitutions.get(word, word))
        return translated


def buffer_oscillator(m: Module, port: Any) -> Signal:
    """Add an input buffer on the oscillator's ``port``, and return its output."""
    m.submodules.oscillator = buffer = io.Buffer("i", port)
    return buffer.i
