"""Find the simulators and the compiler, and download the missing ones from conda-forge."""

import asyncio
import os
import re
import shutil
import sys
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType

from find_libpython import find_libpython

from binsum.support.cache import Cache, compute_digest
from binsum.support.errors import BinsumError
from binsum.support.progress import log_info, show_progress
from binsum.support.tools import ToolResult, run_tool

NO_FETCH_VARIABLE = "BINSUM_NO_FETCH"

# Verilator's package also depends on a compiler, make and perl, which are twenty times its size.
VERILATOR_PACKAGES = ("verilator", "libgcc", "libstdcxx", "libzlib")


@dataclass(frozen=True)
class Tool:
    """An executable, and the environment variables that the programs of its package need."""

    path: Path
    version: str
    variables: Mapping[str, str] = field(default_factory=dict)

    def run(
        self, *arguments: str | Path, program: str | None = None, directory: Path | None = None
    ) -> ToolResult:
        """Run the tool, or another ``program`` of its package such as ``vvp``, in ``directory``."""
        command = [self.path.with_name(program) if program else self.path, *arguments]
        return run_tool(command, directory=directory, variables=self.variables)


def find_verilator() -> Tool:
    """Return Verilator, in a version that cocotb accepts."""
    # The command `verilator` is a perl script around `verilator_bin`, and perl may be absent.
    return _find_tool("verilator", "5.036", executable="verilator_bin", packages=VERILATOR_PACKAGES)


def find_compiler() -> Tool:
    """Return the C++ compiler for Verilator's models."""
    return _find_tool("g++", "8.0", package="gxx")


def find_icarus() -> Tool:
    """Return Icarus Verilog, a four-state simulator. Its ``vvp`` runs the compiled models."""
    return _find_tool("iverilog", "11.0", flag="-V")


def import_cocotb_config() -> ModuleType:
    """Return the module with cocotb's paths. It is slow to import, and few commands need it."""
    return import_module("cocotb_tools.config")


def find_embeddable_python() -> tuple[Path, Path]:
    """Return an interpreter of this Python version and its shared library, which cocotb loads."""
    if library := find_libpython():
        return Path(sys.executable), Path(library)
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    prefix = _fetch_package(
        f"python {version}.*",
        problem=f"cocotb needs libpython{version}, and this Python comes without it.",
        hint=f"Install your system's package libpython{version}",
    )
    return prefix / "bin" / "python", next((prefix / "lib").glob(f"libpython{version}.*"))


def _find_tool(
    name: str,
    min_version: str,
    *,
    flag: str = "--version",
    package: str | None = None,
    executable: str | None = None,
    packages: Collection[str] = (),
) -> Tool:
    """Return the program ``name`` from PATH, or else ``executable`` from the conda ``package``.

    ``flag`` makes it print its version. ``packages``, if given, limits what is installed.
    """
    reason = "it is not on PATH"
    if system_path := shutil.which(name):
        version = _query_version(Path(system_path), flag)
        if version and _parse_version(version) >= _parse_version(min_version):
            return Tool(Path(system_path).absolute(), version)
        reason = f"{system_path} " + (f"is version {version}" if version else "does not run")
    package = package or name
    prefix = _fetch_package(
        f"{package} >={min_version}",
        problem=f"binsum needs {name} {min_version} or newer, and {reason}.",
        hint=f"Install it with your package manager or `conda install -c conda-forge {package}`",
        packages=packages,
    )
    path = prefix / "bin" / (executable or name)
    if not (version := _query_version(path, flag)):
        raise BinsumError(f"{path} does not run. Delete {prefix.parent} to fetch it again.")
    return Tool(path, version, {"PATH": os.pathsep.join([str(path.parent), *os.get_exec_path()])})


def _fetch_package(
    specification: str, *, problem: str, hint: str, packages: Collection[str] = ()
) -> Path:
    def install_into(directory: Path) -> None:
        if os.environ.get(NO_FETCH_VARIABLE, "0") not in ("", "0"):
            raise BinsumError(
                f"{problem} It is not in {directory.parent} either, and {NO_FETCH_VARIABLE} "
                f"forbids fetching it. {hint}, or unset {NO_FETCH_VARIABLE}."
            )
        log_info(
            f"{problem} It will be fetched into {directory}; {NO_FETCH_VARIABLE}=1 forbids this."
        )
        try:
            # In a separate thread, since a notebook's thread already runs an event loop.
            with (
                show_progress(f"Fetching {specification} from conda-forge"),
                ThreadPoolExecutor() as pool,
            ):
                pool.submit(
                    asyncio.run, _install_package(specification, directory, packages)
                ).result()
        except Exception as error:  # py-rattler's errors have no common base.
            raise BinsumError(
                f"{problem} Fetching it from conda-forge failed: {error}\n"
                f"{hint}, or check the network and try again."
            ) from None

    return (
        Cache("tools").get_or_create(compute_digest(specification, *packages), install_into) / "env"
    )


async def _install_package(specification: str, directory: Path, packages: Collection[str]) -> None:
    import rattler  # Slow to import, and needed only once.

    downloads = directory / "downloads"
    records = await rattler.solve(
        ["conda-forge"],
        [specification],
        gateway=rattler.Gateway(cache_dir=downloads),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    selected = [record for record in records if not packages or record.name.normalized in packages]
    await rattler.install(selected, directory / "env", cache_dir=downloads, show_progress=False)
    shutil.rmtree(downloads)


def _query_version(path: Path, flag: str) -> str | None:
    result = run_tool([path, flag])
    match = re.search(r"\d+\.\d+", result.output)
    return match[0] if match and not result.failed else None


def _parse_version(version: str) -> list[int]:
    return [int(number) for number in version.split(".")]
