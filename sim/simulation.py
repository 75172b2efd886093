"""Run a harness under the cocotb testbench or under the C++ stream driver.

Input rows, outputs and logs are only ever written to a temporary directory, never to the cache.
"""

import json
import os
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import ArrayLike

from binsum.hdl.interface import Bytes, FlaggedOutputs, Interface
from binsum.quant.design import Integers
from binsum.sim import toolchain
from binsum.sim.harness import SOURCE_FILES, TOP_MODULE, Harness, read_resource
from binsum.sim.model_builder import build_simulator
from binsum.support.progress import show_progress

# A simulator that writes no output for this long is in an endless loop within one cycle.
WATCHDOG_SECONDS = 120.0
BATCH_ROWS = 1 << 15


@dataclass(frozen=True)
class TestbenchResult:
    """What the testbench recorded. ``violation`` describes the protocol error that ended it.

    Row ``k`` of ``outputs`` belongs to input frame ``k`` modulo the frame count. It holds the beats
    of the output frame, followed by ``scores`` and the flag's byte if the interface has those.
    """

    simulator: str
    outputs: Bytes
    violation: str | None
    cycles: int
    resets: int
    dropped: int


def run(verilog: str | Path, interface: Interface, codes: ArrayLike) -> Integers:
    """Return the output port's integers of the file ``verilog`` for each row of ``codes``."""
    return run_with_flags(verilog, interface, codes).outputs


def run_with_flags(verilog: str | Path, interface: Interface, codes: ArrayLike) -> FlaggedOutputs:
    """Like ``run``, but also return each row's out-of-range flag."""
    harness = Harness.from_file(verilog, interface)
    return interface.unpack_outputs(run_stream_driver(harness, np.asarray(codes)))


def run_stream_driver(harness: Harness, codes: Integers) -> Bytes:
    """Send ``codes`` at full rate on all cores, and return ``TestbenchResult.outputs``."""
    interface, output_bytes = harness.interface, harness.output_bytes
    process_count = min(len(codes) * interface.interval // BATCH_ROWS + 1, os.cpu_count() or 1)
    with TemporaryDirectory(prefix="binsum-") as name:
        directories = [Path(name) / str(index) for index in range(process_count)]
        for directory, shard in zip(directories, np.array_split(codes, process_count), strict=True):
            directory.mkdir()
            with (directory / "inputs").open("wb") as inputs:
                for batch in np.array_split(shard, len(shard) // BATCH_ROWS + 1):
                    inputs.write(interface.input.pack(batch).data)
        ports = (interface.input, interface.output)
        sizes = [size for port in ports for size in (port.width // 8, port.beats)]
        numbers = map(
            str, [*sizes, harness.score_bytes, interface.flag_bytes, harness.timeout_cycles]
        )
        command = [str(build_simulator(harness)), "--stream", "inputs", "outputs", *numbers]
        log = _run_with_watchdog(harness, command, directories, os.environ, len(codes))
        outputs = np.concatenate([np.fromfile(each / "outputs", np.uint8) for each in directories])
    if len(outputs) != len(codes) * output_bytes:
        frame_count = len(outputs) // output_bytes
        raise harness.make_error(f"output {frame_count} frames for {len(codes)} rows", log)
    return outputs.reshape(-1, output_bytes)


def run_testbench(
    harness: Harness, frames: Bytes, *, seed: int, four_state: bool
) -> TestbenchResult:
    """Run the testbench on ``frames``: on Icarus Verilog if ``four_state``, else on Verilator."""
    interface = harness.interface
    config = {
        "latency": interface.latency,
        "interval": interface.interval,
        "input_beats": interface.input.beats,
        "output_beats": interface.output.beats,
        "has_scores": bool(interface.score_signal),
        "has_flag": bool(interface.out_of_range),
        "timeout_cycles": harness.timeout_cycles,
        "seed": seed,
    }
    with TemporaryDirectory(prefix="binsum-") as name:
        directory = Path(name)
        if four_state:
            simulator, command = _compile_with_icarus(harness, directory)
        else:
            simulator = f"Verilator {toolchain.find_verilator().version}"
            randomize = ["+verilator+rand+reset+2", f"+verilator+seed+{seed % (2**31 - 1) + 1}"]
            command = [str(build_simulator(harness)), *randomize]
        (directory / "testbench.py").write_bytes(read_resource("testbench.py"))
        (directory / "inputs").write_bytes(frames.data)
        (directory / "config.json").write_text(json.dumps(config))
        environment = _make_cocotb_environment(directory, four_state=four_state)
        log = _run_with_watchdog(harness, command, [directory], environment, len(frames))
        if not (directory / "result.json").exists():
            raise harness.make_error("ended its simulation early", log)
        result = json.loads((directory / "result.json").read_bytes())
        outputs = np.fromfile(directory / "outputs", np.uint8).reshape(-1, harness.output_bytes)
    return TestbenchResult(simulator, outputs, **result)


def _compile_with_icarus(harness: Harness, directory: Path) -> tuple[str, list[str]]:
    """Return the simulator's name, and the command that runs the compiled model."""
    icarus = toolchain.find_icarus()
    for name, content in harness.read_sources().items():
        (directory / name).write_bytes(content)
    options = ("-g2005", "-Wportbind", "-s", TOP_MODULE, "-o", "model", *harness.defines)
    result = icarus.run(*options, *SOURCE_FILES, directory=directory)
    # A port mismatch is only a warning in Icarus.
    if result.failed or "harness.v:" in result.output:
        raise harness.make_compile_error(result.output)
    library = toolchain.import_cocotb_config().lib_entry("vpi", "icarus")
    command = [str(icarus.path.with_name("vvp")), "-n", "-m", library, "model"]
    return f"Icarus Verilog {icarus.version}", command


def _make_cocotb_environment(directory: Path, *, four_state: bool) -> dict[str, str]:
    python, library = toolchain.find_embeddable_python()
    config = toolchain.import_cocotb_config()
    # The user's own cocotb settings are dropped, since a test filter would skip the testbench.
    prefixes = ("COCOTB_", "GPI_", "PYGPI_")
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(prefixes)},
        "GPI_USERS": f"{library};{config.pygpi_entry_point()}",
        "GPI_LOG_LEVEL": "ERROR",
        "PYGPI_PYTHON_BIN": str(python),
        "PYTHONPATH": os.pathsep.join([str(directory), str(config.base_cocotb_dir.parent)]),
        "COCOTB_TOPLEVEL": TOP_MODULE,
        "COCOTB_TEST_MODULES": "testbench",
        "COCOTB_LOG_LEVEL": "WARNING",
        "COCOTB_REWRITE_ASSERTION_FILES": "",
        "COCOTB_TRUST_INERTIAL_WRITES": "0" if four_state else "1",
    }


def _run_with_watchdog(
    harness: Harness,
    command: Sequence[str],
    directories: Sequence[Path],
    environment: Mapping[str, str],
    row_count: int,
) -> str:
    """Run ``command`` in each directory as long as the outputs grow, and return the joined logs."""
    with (
        show_progress(f"Simulating {row_count:,} rows", row_count) as advance,
        ExitStack() as stack,
    ):
        processes = []
        for directory in directories:
            (directory / "outputs").touch()
            log = stack.enter_context((directory / "log").open("wb"))
            process = subprocess.Popen(
                command,
                cwd=directory,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        reported_count, last_output_time = 0, time.monotonic()
        while any(process.poll() is None for process in processes):
            time.sleep(0.02)
            byte_count = sum((directory / "outputs").stat().st_size for directory in directories)
            frame_count = byte_count // harness.output_bytes
            if frame_count > reported_count:
                advance(frame_count - reported_count)
                reported_count, last_output_time = frame_count, time.monotonic()
            elif time.monotonic() - last_output_time > WATCHDOG_SECONDS:
                raise harness.make_error(f"hangs: no output in {WATCHDOG_SECONDS:g} seconds")
    return "".join((directory / "log").read_text(errors="replace") for directory in directories)
