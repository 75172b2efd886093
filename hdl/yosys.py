"""Runs Yosys in a subprocess, since it has global state and exits on an error."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from binsum.support.errors import BinsumError
from binsum.support.tools import make_python_command, run_tool

_PROGRAM = """
import sys
from pyosys import libyosys
design = libyosys.Design()
for command in sys.argv[1:]:
    libyosys.run_pass(command, design)
"""


def get_yosys_version() -> str:
    return version("pyosys")


def run_yosys(commands: Sequence[str], directory: Path) -> None:
    """Run ``commands`` in ``directory``, to which their file names are relative."""
    result = run_tool(make_python_command(_PROGRAM, *commands), directory=directory)
    if result.failed:
        raise BinsumError(f"Yosys failed: {result.describe_failure()}")
