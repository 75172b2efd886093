"""Run an external tool in a subprocess and capture its output."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

type Command = Sequence[str | Path]


@dataclass(frozen=True)
class ToolResult:
    """The outcome of ``run_tool``.

    ``output`` interleaves standard output and standard error. ``exit_code`` is negative if a signal
    killed the tool, and None if the tool timed out or could not start. In those cases
    ``abort_reason`` says what happened.
    """

    exit_code: int | None
    output: str
    abort_reason: str | None = None

    @property
    def failed(self) -> bool:
        return self.exit_code != 0

    def describe_failure(self, *, line_count: int = 1) -> str:
        """Return the cause of the failure as one line, without a final period.

        This is ``abort_reason``, or else the first line with ``ERROR`` (as Yosys and nextpnr print
        it), or else the last ``line_count`` lines of the output, or else the exit code.
        """
        lines = [line.strip() for line in self.output.splitlines() if line.strip()]
        errors = [line for line in lines if "ERROR" in line]
        summary = "; ".join(errors[:1] or lines[-line_count:]).rstrip(".")
        return self.abort_reason or summary or f"exit code {self.exit_code}"


def run_tool(
    command: Command,
    *,
    directory: Path | None = None,
    variables: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> ToolResult:
    """Run ``command`` in ``directory`` with empty standard input, and wait for it to exit.

    ``variables`` are added to the environment. The tool is killed after ``timeout`` seconds.
    A failure is returned and not raised, because only the caller can give the user a hint.
    """
    try:
        process = subprocess.run(
            command,
            cwd=directory,
            env={**os.environ, **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=timeout,
        )
    except subprocess.TimeoutExpired as error:
        output = (error.output or b"").decode(errors="replace")
        return ToolResult(None, output, f"timed out after {timeout:g} seconds")
    except OSError as error:
        return ToolResult(None, "", f"could not be started: {error}")
    exit_code, reason = process.returncode, None
    if exit_code < 0:
        reason = f"killed by signal {-exit_code}, possibly for lack of memory"
    return ToolResult(exit_code, process.stdout.decode(errors="replace"), reason)


def make_python_command(program: str, *arguments: str | Path) -> Command:
    """Return the command that runs the source text ``program`` in a new Python interpreter.

    ``-P`` keeps files in the working directory from shadowing the modules that it imports.
    """
    return [sys.executable, "-P", "-c", program, *arguments]
