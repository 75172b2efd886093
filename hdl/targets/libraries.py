"""A family's Verilog cell libraries, which are installed with Yosys."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

_MODULE_NAME = re.compile(rb"module\s+([A-Za-z]\w*)\s*[(#;]")


@dataclass(frozen=True, kw_only=True)
class CellLibrary:
    """Paths are relative to Yosys's data directory.

    Synthesis reads cell declarations and mapping rules from ``directories``. ``model_files`` hold
    the simulation models, which need ``macros`` defined first. Each of the ``model_patches`` is a
    cell's name, a text in its model, and the replacement.
    """

    directories: tuple[str, ...]
    model_files: tuple[str, ...]
    macros: str = ""
    model_patches: tuple[tuple[str, str, str], ...] = ()

    def read_models(self) -> list[str]:
        """Return the text of each of the ``model_files``."""
        root = get_yosys_data_directory()
        return [(root / name).read_text(encoding="utf-8") for name in self.model_files]


def get_yosys_data_directory() -> Path:
    return Path(str(distribution("pyosys").locate_file("pyosys/share")))


def read_module_names(directories: Iterable[str]) -> frozenset[str]:
    """Return the modules that are defined in ``directories`` and in Yosys's generic libraries."""
    root = get_yosys_data_directory()
    paths = (path for directory in (".", *directories) for path in (root / directory).glob("*.v*"))
    names = (name for path in paths for name in _MODULE_NAME.findall(path.read_bytes()))
    return frozenset(name.decode() for name in names)
