"""Turns a trained neural network into a small FPGA circuit, and verifies that circuit.

Each command of the command line is the function of the same name here.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from binsum.build_directory import Build as Build
    from binsum.commands.build import build as build
    from binsum.commands.compile import compile as compile
    from binsum.commands.demo import demo as demo
    from binsum.commands.predict import predict as predict
    from binsum.commands.report import report as report
    from binsum.commands.sweep import sweep as sweep
    from binsum.commands.verify import verify as verify
    from binsum.explaining import explain as explain
    from binsum.support.errors import BinsumError as BinsumError
    from binsum.training import train as train

# A name's module is imported when the name is first used, so that every command starts quickly.
_MODULES = {
    "BinsumError": "support.errors",
    "Build": "build_directory",
    "build": "commands.build",
    "compile": "commands.compile",
    "demo": "commands.demo",
    "explain": "explaining",
    "predict": "commands.predict",
    "report": "commands.report",
    "sweep": "commands.sweep",
    "train": "training",
    "verify": "commands.verify",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'binsum' has no attribute {name!r}")
    return getattr(import_module(f"binsum.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULES})
