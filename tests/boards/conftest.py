"""Mocks for openFPGALoader and for place and route."""

import os

import pytest

from binsum.boards import bitstream, loader
from binsum.boards.routing import RoutingResult


@pytest.fixture
def install_mock_loader(tmp_path, monkeypatch):
    """A function that puts a shell script first on PATH, and returns its argument log."""

    def install_script(body=""):
        (directory := tmp_path / "bin").mkdir(exist_ok=True)
        script = directory / loader.LOADER_NAME
        script.write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" > "$0.arguments"\n{body}\n')
        script.chmod(0o755)
        monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)
        return script.with_suffix(".arguments")

    return install_script


@pytest.fixture
def routed_configurations(monkeypatch):
    """Mocks synthesis and place and route, and lists the configurations that reach them."""
    configurations = []

    def build_with_seed(configuration, *design, seed):
        configurations.append(configuration)
        result = RoutingResult(used={}, fmax=400)
        return bitstream.Bitstream(
            content=b"bits", netlist="cells", routing_result=result, log_path="log"
        )

    monkeypatch.setattr(bitstream, "_build_with_seed", build_with_seed)
    return configurations
