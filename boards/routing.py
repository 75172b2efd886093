"""Run nextpnr and the bitstream packers, which the ``boards`` extra installs."""

import json
import re
from collections.abc import Mapping, Sequence
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from binsum.quant.design.ports import Record
from binsum.support.errors import BinsumError
from binsum.support.tools import ToolResult, make_python_command, run_tool

LOG_FILE = "log"
MISSING_EXTRA_MESSAGE = (
    "This needs the extra `boards`. Install binsum with it, as in pip install '.[boards]'."
)
_UTILIZATION_LINE = re.compile(r"^Info:\s+(\w+):\s+(\d+)/\s*(\d+)\s+\d+%$", re.MULTILINE)
# A hold violation is a path with a negative total delay. nextpnr also lists paths into Gowin's
# block RAMs whose total is positive, because it counts their hold time and clock delay four times.
_HOLD_VIOLATION_LINE = re.compile(r"^Info:\s+hold\s+\S+\s+-\d", re.MULTILINE)


class Utilization(Record):
    """The used and available number of cells of one type."""

    used: int
    available: int

    def __str__(self) -> str:
        return f"{self.used:,} of {self.available:,}"


class RoutingResult(Record):
    """The utilization of a placed and routed design by cell label, and its Fmax in MHz."""

    used: dict[str, Utilization]
    fmax: float
    meets_hold: bool = True

    def __str__(self) -> str:
        cells = ", ".join(f"{utilization} {label}" for label, utilization in self.used.items())
        return f"{cells}; Fmax {self.fmax:.1f} MHz"


def place_and_route(
    command: Sequence[str],
    directory: Path,
    *,
    cell_labels: Mapping[str, str],
    clock_mhz: float,
    seed: int,
) -> RoutingResult:
    """Run the nextpnr ``command`` in ``directory``, and save its output there as ``LOG_FILE``.

    Missing ``clock_mhz`` is not an error: the caller compares it with the returned Fmax.
    """
    options = ["--freq", f"{clock_mhz:g}", "--seed", str(seed), "--timing-allow-fail"]
    result = _run_console_script([*command, *options, "--report", "routed.json"], directory)
    (directory / LOG_FILE).write_text(result.output, encoding="utf-8")
    # The JSON report omits the LUTs under Gowin's adders, and is not written after a failure.
    cells = {
        cell_type: Utilization(used=int(used), available=int(available))
        for cell_type, used, available in _UTILIZATION_LINE.findall(result.output)
    }
    if result.failed:
        overflows = [
            f"{cell.used:,} {cell_labels.get(cell_type, cell_type)} where the part has "
            f"{cell.available:,}"
            for cell_type, cell in cells.items()
            if cell.used > cell.available
        ]
        cause = f"it needs {' and '.join(overflows)}" if overflows else result.describe_failure()
        raise BinsumError(
            f"The design cannot be placed and routed: {cause}. Compile it with --board NAME, "
            "which folds it until it fits, or with a longer --interval."
        )
    clocks = json.loads((directory / "routed.json").read_bytes())["fmax"].values()
    if not clocks:
        raise BinsumError("The design has no register-to-register path, so Fmax is undefined.")
    return RoutingResult(
        used={label: cells[name] for name, label in cell_labels.items() if name in cells},
        fmax=min(clock["achieved"] for clock in clocks),
        meets_hold=not has_hold_violation(result.output),
    )


def has_hold_violation(log: str) -> bool:
    """Return whether nextpnr's ``log`` lists a path that violates its hold time."""
    return bool(_HOLD_VIOLATION_LINE.search(log))


def pack_bitstream(command: Sequence[str], directory: Path) -> None:
    """Run the packer ``command``. Its output is not saved: Python warnings in it name paths."""
    result = _run_console_script(command, directory)
    if result.failed:
        raise BinsumError(
            f"{command[0]} could not write the bitstream: {result.describe_failure()}."
        )


def get_tool_version(name: str) -> str:
    """Return the name and version of the distribution that has the console script ``name``."""
    distribution = _find_console_script(name).dist
    assert distribution
    return f"{distribution.name} {distribution.version}"


def _find_console_script(name: str) -> EntryPoint:
    """Look ``name`` up without PATH, which may not include the virtual environment."""
    for script in entry_points(group="console_scripts", name=name):
        return script
    raise BinsumError(f"{name} is not installed. {MISSING_EXTRA_MESSAGE}")


def _run_console_script(command: Sequence[str], directory: Path) -> ToolResult:
    script = _find_console_script(command[0])
    program = f"from {script.module} import {script.attr} as main; raise SystemExit(main())"
    return run_tool(make_python_command(program, *command[1:]), directory=directory)
