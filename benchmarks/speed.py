"""Time every command and its Python function, on small and large models and on a million rows.

    python benchmarks/speed.py CASES [--sizes tiny usual] [--commands compile predict]

CASES contains the directories letter and fashion14. Each command runs with a cold cache, with a
warm cache, and as a function call that excludes the import time. Prints a Markdown table.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from binsum.support.cache import get_cache_root

BINSUM = str(Path(sys.executable).with_name("binsum"))
LARGE_ROW_COUNT = 1_000_000
CALL_SCRIPT = """
import json, os, sys, time
import binsum
function, (arguments, options) = getattr(binsum, sys.argv[1]), json.loads(sys.argv[2])
wall, cpu = time.perf_counter(), sum(os.times()[:4])
function(*arguments, **options)
print(json.dumps([time.perf_counter() - wall, sum(os.times()[:4]) - cpu]))
"""


class Size(NamedTuple):
    """A case's model, or one trained with ``hidden`` layers. ``repeated`` files get 10^6 rows."""

    case: str
    hidden: tuple[int, ...] = ()
    repeated: tuple[str, ...] = ()


SIZES = {
    "tiny": Size("letter", (8,)),
    "letter": Size("letter", repeated=("rows",)),
    "usual": Size("fashion14"),
    "large": Size("fashion14", (512, 96)),
    "million": Size("fashion14", repeated=("data", "rows")),
}


class Step(NamedTuple):
    """An API call, and the command with the same positional ``argument`` and ``options``."""

    function: str
    argument: str
    options: dict[str, Any]
    cached: bool = True

    def to_command_line(self) -> list[str]:
        flags = {"folder": "-o", "output": "-o"}
        command_line = [BINSUM, self.function, self.argument]
        for name, value in self.options.items():
            text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
            command_line += [flags.get(name, f"--{name}"), text]
        return command_line[:2] + ["-o"] * (self.function == "demo") + command_line[2:]


class Measurement(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float
    max_output_gap: float
    output_tail: bytes


def create_steps(size: Size, paths: dict[str, str], effort: str) -> dict[str, Step]:
    model, data, rows = paths["model"], paths["data"], paths["rows"]
    compile_options = {"data": data, "test": paths["test"], "effort": effort}
    train_options = {"output": "trained.onnx", "hidden": size.hidden or (64, 32)}
    return {
        "train": Step("train", data, train_options, cached=False),
        "explain": Step("explain", model, {"data": data}, cached=False),
        "compile": Step("compile", model, compile_options | {"folder": "out"}),
        "predict": Step("predict", "out", {"data": rows}, cached=False),
        "verify": Step("verify", "out", {"data": rows}),
        "rtl": Step("predict", "out", {"data": rows, "on": "rtl"}),
        "report": Step("report", "out", {}),
        "board": Step("compile", model, compile_options | {"folder": "board", "board": "ulx3s"}),
        "build": Step("build", "board", {}),
        "sweep": Step("sweep", model, compile_options | {"folder": "front"}),
        "demo": Step("demo", "demo", {}),
    }


def measure_command(command_line: Sequence[str], directory: Path) -> Measurement:
    """Run a command. CPU time is the sum over its processes, and peak memory the maximum."""
    environment = os.environ | {"BINSUM_CACHE": str(directory / "cache")}
    started = last_output = time.perf_counter()
    max_output_gap, output_tail = 0.0, b""
    with subprocess.Popen(
        command_line,
        cwd=directory,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        assert process.stdout is not None
        while chunk := os.read(process.stdout.fileno(), 1 << 20):
            max_output_gap, last_output = (
                max(max_output_gap, time.perf_counter() - last_output),
                time.perf_counter(),
            )
            output_tail = (output_tail + chunk)[-2000:]
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(
            f"{' '.join(command_line)} failed:\n{output_tail.decode(errors='replace')}"
        )
    now, cpu_seconds = time.perf_counter(), usage.ru_utime + usage.ru_stime
    return Measurement(
        now - started,
        cpu_seconds,
        usage.ru_maxrss / 1024,
        max(max_output_gap, now - last_output),
        output_tail,
    )


def repeat_rows(source: str, target: str) -> None:
    """Repeat a file's rows until there are a million."""
    import numpy as np

    if source.endswith(".csv"):
        header, *lines = Path(source).read_text().splitlines(keepends=True)
        Path(target).write_text(
            header + "".join((lines * -(-LARGE_ROW_COUNT // len(lines)))[:LARGE_ROW_COUNT])
        )
    else:
        stored = np.load(source)
        indices = np.arange(LARGE_ROW_COUNT) % len(stored["y"])
        np.savez(target, x=stored["x"][indices], y=stored["y"][indices])


def prepare_directory(size: Size, case: Path, directory: Path) -> dict[str, str]:
    """Create the input files, and a cache that contains only the installed tools."""
    (directory / "cache").mkdir()
    for kind in ("tools", "runtimes"):
        (get_cache_root() / kind).mkdir(parents=True, exist_ok=True)
        (directory / "cache" / kind).symlink_to(get_cache_root() / kind)
    (train,), (test,) = case.glob("train.*"), case.glob("test.*")
    paths = {"data": str(train), "test": str(test), "rows": str(test)}
    # A child's peak memory starts from its parent's, so this process stays small.
    with ProcessPoolExecutor(1) as pool:
        for name in size.repeated:
            pool.submit(
                repeat_rows, paths[name], target := str(directory / f"{name}{test.suffix}")
            ).result()
            paths[name] = target
    return paths | {"model": "trained.onnx" if size.hidden else str(case / "model.onnx")}


def measure_table_row(title: str, step: Step, directory: Path) -> str:
    runs = [measure_command(step.to_command_line(), directory) for _ in range(1 + step.cached)]
    call = [
        sys.executable,
        "-c",
        CALL_SCRIPT,
        step.function,
        json.dumps([[step.argument], step.options]),
    ]
    wall_seconds, cpu_seconds = json.loads(
        measure_command(call, directory).output_tail.splitlines()[-1]
    )
    times = [f"{run.cpu_seconds:.2f} ({run.wall_seconds:.1f})" for run in runs] + [""] * (
        not step.cached
    )
    peak, max_output_gap = (
        max(run.peak_megabytes for run in runs),
        max(run.max_output_gap for run in runs),
    )
    cells = [
        title,
        *times,
        f"{cpu_seconds:.2f} ({wall_seconds:.1f})",
        f"{peak:,.0f}",
        f"{max_output_gap:.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    commands = list(
        create_steps(SIZES["tiny"], dict.fromkeys(("model", "data", "test", "rows"), ""), "")
    )
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--sizes", nargs="+", choices=list(SIZES), default=list(SIZES))
    parser.add_argument("--commands", nargs="+", choices=commands, default=commands)
    parser.add_argument("--effort", default="normal")
    arguments = parser.parse_args()
    help_run = measure_command([BINSUM, "--help"], Path())
    help_times = f"{help_run.cpu_seconds:.2f} ({help_run.wall_seconds:.1f})"
    print(f"CPU (and wall-clock) seconds. --help: {help_times}\n")
    print("| Command | First | Again | Python | Peak MB | Longest silence |\n" + "|---" * 6 + "|")
    for name in arguments.sizes:
        size, requested = SIZES[name], set(arguments.commands)
        if name != "tiny":
            requested.discard("demo")  # The demo does not depend on the size.
        if "data" in size.repeated:
            requested -= {"board", "build"}  # The row count does not affect the bitstream.
        with TemporaryDirectory() as scratch:
            paths = prepare_directory(
                size, arguments.cases.absolute() / size.case, directory := Path(scratch)
            )
            steps_by_command = create_steps(size, paths, arguments.effort)
            prerequisites = {
                "train": bool(size.hidden),
                "compile": any(
                    steps_by_command[command].argument == "out" for command in requested
                ),
                "board": "build" in requested,
            }
            for command, step in steps_by_command.items():
                if command in requested:
                    print(measure_table_row(f"{name}: {command}", step, directory), flush=True)
                elif prerequisites.get(command):
                    measure_command(step.to_command_line(), directory)


if __name__ == "__main__":
    main()
