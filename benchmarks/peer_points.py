"""Runs the peers' scripts in their own environment, and caches their outputs."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.cases import Case
from binsum.support.cache import compute_digest

SCRIPTS = Path(__file__).with_name("peers")
SETTINGS = json.loads((SCRIPTS / "settings.json").read_text())


@dataclass(frozen=True)
class PeerRun:
    """One design of a peer, in the directory layout that peers/harness.py documents."""

    directory: Path

    @property
    def result(self) -> dict[str, Any]:
        result: dict[str, Any] = json.loads((self.directory / "result.json").read_text())
        return result

    @property
    def combinational(self) -> tuple[str, str]:
        return (self.directory / "peer.v").read_text(), self.result["top"]

    @property
    def pipelined(self) -> tuple[str, str]:
        return (self.directory / "pipelined.v").read_text(), self.result["pipelined_top"]


def run_hgq2(case: Case, python: Path, cache_directory: Path) -> list[PeerRun]:
    settings = SETTINGS.get(case.name, SETTINGS["any other case"])["runs"]
    return [
        _run_peer(
            case, python, cache_directory, "hgq2_alkaid", f"--beta={beta}", f"--steps={steps}"
        )
        for beta, steps in settings
    ]


def run_rounding(case: Case, python: Path, cache_directory: Path) -> PeerRun:
    return _run_peer(case, python, cache_directory, "rounding_alkaid")


def get_recorded_points(case: Case) -> list[tuple[float, int]]:
    """Return HGQ2's baseline (accuracy, LUTs) pairs, measured with the same Yosys command."""
    return [tuple(point) for point in SETTINGS.get(case.name, {}).get("recorded", [])]


def _run_peer(
    case: Case, python: Path, cache_directory: Path, script: str, *options: str
) -> PeerRun:
    sources = (
        case.model,
        case.find_file("train"),
        case.find_file("test"),
        SCRIPTS / "requirements.txt",
    )
    case_directory = (
        cache_directory
        / f"{case.name}-{compute_digest(*(path.read_bytes() for path in sources))[:12]}"
    )
    directory = case_directory / "".join((script, *options))
    if not (directory / "result.json").exists():
        case_directory.mkdir(parents=True, exist_ok=True)
        (problem, test), rows_path = case.dataset, case_directory / "rows.npz"
        assert problem.rows.targets is not None
        assert test.targets is not None
        np.savez(
            rows_path,
            x_train=problem.rows.inputs,
            y_train=problem.rows.targets,
            x_test=test.inputs,
            y_test=test.targets,
        )
        arguments: list[str | Path] = [
            case.model,
            rows_path,
            f"--input-bits={case.input_bits}",
            f"--out={directory}",
        ]
        subprocess.run([python, SCRIPTS / f"{script}.py", *arguments, *options], check=True)
    return PeerRun(directory)
