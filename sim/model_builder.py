"""Build a Verilated model into an executable.

The compiler is called directly, not through Verilator's makefiles. Those reject paths with
spaces, and compile the same runtime and headers again for every design.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from tempfile import TemporaryDirectory

from binsum.sim import toolchain
from binsum.sim.harness import SOURCE_FILES, TOP_MODULE, Harness, read_resource
from binsum.support.cache import Cache, compute_digest
from binsum.support.errors import BinsumError
from binsum.support.progress import show_progress

VERILATOR_OPTIONS = (
    *("--cc", "--vpi", "--prefix", "Vtop", "-Mdir", "."),
    *("--default-language", "1364-2005", "--no-timing"),
    *("-Wno-fatal", "-Werror-WIDTHEXPAND", "-Werror-WIDTHTRUNC", "-Werror-PINMISSING"),
    # Undefined values are randomized, so that a design cannot pass because they are zero.
    *("--x-assign", "unique", "--x-initial", "unique"),
    # Compile time is superlinear in the length of a function.
    *("--output-split", "20000", "--output-split-cfuncs", "500", "--output-groups", "0"),
)
# The last option raises the limit of 2,048 bits on a port that cocotb reads.
COMPILER_OPTIONS = ("-std=gnu++17", "-w", "-DVM_VPI=1", "-DVL_VALUE_STRING_MAX_WORDS=4096")
RUNTIME_SOURCES = ("verilated", "verilated_vpi", "verilated_dpi", "verilated_threads")
HEADERS = ("verilated.h", "verilated_vpi.h", "verilated_dpi.h", "verilated_syms.h")
# A model is straight-line code, so the smallest code is also the fastest.
OPTIMIZATION = "-Os"
UNIT_BYTES = 500_000


def build_simulator(harness: Harness) -> Path:
    """Return the cached executable of ``main.cpp`` and ``harness``, and build it if necessary."""
    cocotb_main = toolchain.import_cocotb_config().share_dir / "lib" / "verilator" / "verilator.cpp"
    files = {name: read_resource(name) for name in ("harness.vlt", "main.cpp")}
    files |= {cocotb_main.name: cocotb_main.read_bytes(), **harness.read_sources()}
    arguments = ["--top-module", TOP_MODULE, *harness.defines, "harness.vlt", *SOURCE_FILES]
    return ModelBuilder().build_executable(files, arguments, harness.make_compile_error)


class ModelBuilder:
    """Compiles Verilog and a C++ main program. Executables and the runtime are cached."""

    def __init__(self) -> None:
        self.verilator, self.compiler = toolchain.find_verilator(), toolchain.find_compiler()
        root = self.verilator.run("--getenv", "VERILATOR_ROOT").output.splitlines()[-1]
        self.include = Path(root) / "include"
        self.options = [*COMPILER_OPTIONS, f"-I{self.include}", f"-I{self.include / 'vltstd'}"]
        self.key = compute_digest(
            self.verilator.version,
            str(self.compiler.path),
            self.compiler.run("--version").output,
            *self.options,
            OPTIMIZATION,
            *RUNTIME_SOURCES,
            *HEADERS,
        )

    def build_executable(
        self,
        files: Mapping[str, bytes],
        arguments: Sequence[str],
        make_error: Callable[[str], BinsumError],
    ) -> Path:
        """Return the executable of ``files``: ``main.cpp`` and those in Verilator's ``arguments``.

        If Verilator rejects them, ``make_error`` converts its log to the error that is raised.
        """
        options = [*VERILATOR_OPTIONS, *arguments]
        key = compute_digest(
            self.key, str(toolchain.import_cocotb_config().libs_dir), *options, *files.values()
        )

        def build_into(directory: Path) -> None:
            with TemporaryDirectory(dir=directory) as name:
                work_directory = Path(name)
                for file, content in files.items():
                    (work_directory / file).write_bytes(content)
                with show_progress("Running Verilator"):
                    result = self.verilator.run(*options, directory=work_directory)
                if result.failed:
                    raise make_error(result.output[max(result.output.find("%Error"), 0) :])
                self._compile_model(work_directory, directory / "model")

        return Cache("models").get_or_create(key, build_into) / "model"

    def _compile_model(self, directory: Path, executable: Path) -> None:
        runtime = Cache("runtimes").get_or_create(self.key, self._compile_runtime)
        sources = sorted(directory.glob("Vtop*.cpp"))
        slow = [source for source in sources if source.stem.endswith("__Slow")]
        fast = [directory / "main.cpp", *(source for source in sources if source not in slow)]
        # Initialization code is not worth optimizing. A pragma disables that, since another
        # option would not match the precompiled headers.
        units = _merge_sources(fast)
        units += [f'#pragma GCC optimize "O0"\n{unit}' for unit in _merge_sources(slow)]
        jobs: list[list[str | Path]] = []
        for index, unit in enumerate(units):
            (directory / f"unit{index}.cpp").write_text(unit)
            jobs.append([OPTIMIZATION, "-include", runtime / "runtime.h", "-c", f"unit{index}.cpp"])
        self._compile_in_parallel("Building the simulation", jobs, directory)
        libraries = toolchain.import_cocotb_config().libs_dir
        objects = [*directory.glob("*.o"), runtime / "runtime.o"]
        cocotb = [f"-L{libraries}", "-lcocotbvpi_verilator"]
        rpath = ["-Xlinker", "-rpath", "-Xlinker", str(libraries)]
        self._run_compiler(["-o", executable, *objects, "-pthread", *cocotb, *rpath], directory)

    def _compile_runtime(self, directory: Path) -> None:
        (directory / "runtime.h").write_text(_format_includes(HEADERS))
        (directory / "runtime.cpp").write_text(
            _format_includes([f"{name}.cpp" for name in RUNTIME_SOURCES])
        )
        jobs = [["-O0", "-c", "runtime.cpp"], [OPTIMIZATION, "-x", "c++-header", "runtime.h"]]
        self._compile_in_parallel(
            "Building Verilator's runtime, once for all designs", jobs, directory
        )

    def _compile_in_parallel(
        self, description: str, jobs: Sequence[Sequence[str | Path]], directory: Path
    ) -> None:
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            with show_progress(description, len(jobs)) as advance:
                futures = [
                    pool.submit(self._run_compiler, [*self.options, *job], directory)
                    for job in jobs
                ]
                for future in as_completed(futures):
                    future.result()
                    advance(1)
        finally:
            pool.shutdown(cancel_futures=True)

    def _run_compiler(self, arguments: Sequence[str | Path], directory: Path) -> None:
        result = self.compiler.run(*arguments, directory=directory)
        if result.failed:
            raise BinsumError(
                f"{self.compiler.path} could not build the simulation. Check that it works, and "
                f"that there is enough memory and disk space.\n"
                f"{result.abort_reason or result.output[-2000:]}"
            )


def _merge_sources(sources: Sequence[Path]) -> list[str]:
    """Group small source files into translation units, since each one has a fixed cost."""
    groups: list[list[str]] = []
    size = UNIT_BYTES
    for source in sources:
        if size >= UNIT_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(source.name)
        size += source.stat().st_size
    return [_format_includes(group) for group in groups]


def _format_includes(names: Sequence[str]) -> str:
    return "".join(f'#include "{name}"\n' for name in names)
