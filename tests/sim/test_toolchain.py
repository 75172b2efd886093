import asyncio

import pytest

from binsum.sim import toolchain, verify
from binsum.support.errors import BinsumError
from tests.sim.two_class_design import CODES, DESIGN, INTERFACE, write_verilog


@pytest.fixture
def bin_directory(tmp_path, monkeypatch):
    """Use an empty cache, and return the only directory on PATH."""
    directory = tmp_path / "bin"
    directory.mkdir()
    monkeypatch.setenv("PATH", str(directory))
    monkeypatch.setenv("BINSUM_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("BINSUM_NO_FETCH", raising=False)
    return directory


def write_fake_tool(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.mark.parametrize("version", ["5.036", "5.100", "6.002"])
def test_a_recent_verilator_is_taken_from_path(bin_directory, version):
    write_fake_tool(bin_directory / "verilator", f"echo Verilator {version} 2025-04-27")
    assert toolchain.find_verilator() == toolchain.Tool(bin_directory / "verilator", version)


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        (None, "it is not on PATH"),
        ("echo Verilator 5.006", "verilator is version 5.006"),
        ("echo perl 5.36 lacks a module; exit 2", "verilator does not run"),
    ],
)
def test_fetching_can_be_forbidden(bin_directory, monkeypatch, script, reason):
    monkeypatch.setenv("BINSUM_NO_FETCH", "1")
    if script:
        write_fake_tool(bin_directory / "verilator", script)
    message = f"5.036 or newer, and .*{reason}.*cache.*BINSUM_NO_FETCH forbids.*conda install"
    with pytest.raises(BinsumError, match=message):
        toolchain.find_verilator()


def test_a_failed_fetch_is_reported_and_a_successful_one_is_cached(
    bin_directory, monkeypatch, capsys
):
    attempts = []

    async def install_package(specification, directory, packages):
        attempts.append(specification)
        if len(attempts) == 1:
            raise RuntimeError("no route to host")
        write_fake_tool(directory / "env" / "bin" / "verilator_bin", "echo Verilator 5.052")

    async def find_inside_event_loop():
        return toolchain.find_verilator()

    monkeypatch.setattr(toolchain, "_install_package", install_package)
    with pytest.raises(BinsumError, match="failed: no route to host\nInstall it"):
        toolchain.find_verilator()
    assert asyncio.run(find_inside_event_loop()).version == "5.052"
    assert "BINSUM_NO_FETCH=1 forbids this" in capsys.readouterr().err

    monkeypatch.setenv("BINSUM_NO_FETCH", "1")
    assert toolchain.find_verilator().version == "5.052"
    assert attempts == ["verilator >=5.036"] * 2


@pytest.mark.heavy
def test_a_machine_without_compiler_perl_or_libpython(bin_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(toolchain, "find_libpython", lambda: None)
    verdict = verify(DESIGN, write_verilog(tmp_path), INTERFACE, CODES)
    assert verdict.simulator.startswith("Verilator")
    assert capsys.readouterr().err.count("It will be fetched") == 3
