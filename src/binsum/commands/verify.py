"""The ``verify`` command: simulates a build's Verilog against its reference."""

import io
import os
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from binsum import sim
from binsum.build_directory import ROWS_FILE, Build
from binsum.commands.predict import read_codes
from binsum.commands.report import update_report
from binsum.quant.design import Integers
from binsum.request_cache import compute_file_key
from binsum.sim import Verdict
from binsum.support.cache import Cache, compute_digest, compute_source_digest
from binsum.support.errors import BinsumError
from binsum.support.progress import emit_heartbeat, log_info

VERDICTS, VERDICT_FILE = Cache("verdicts"), "verdict.json"


@emit_heartbeat()
def verify(
    folder: str | os.PathLike[str],
    data: object = None,
    *,
    label: str | None = None,
    netlist: bool = False,
    family: str | None = None,
    four_state: bool = False,
    seed: int = 0,
) -> Verdict:
    """Simulate the build on generated rows, and on ``data`` or else any rows that it saved.

    With ``netlist``, the netlist that Yosys synthesizes for ``family`` is simulated. With
    ``four_state``, X values are detected too. A mismatch or an edited file is a ``BinsumError``.
    """
    if family and not netlist:
        raise BinsumError("--family selects a netlist's cells. Give --netlist too, or remove it.")
    if label is not None and data is None:
        raise BinsumError("--label names a column of --data. Give --data too, or remove --label.")
    build = Build.open(folder)
    simulate: Callable[[], Verdict]
    # Invalid rows are rejected here, where they cannot clear an earlier verification.
    if netlist:
        from binsum.commands.verify_netlist import verify_netlist

        codes = _load_codes(build, data, label)
        simulate = partial(
            verify_netlist, build, codes, family=family, four_state=four_state, seed=seed
        )
    else:
        simulate = _prepare_simulation(build, data, label, seed=seed, four_state=four_state)
    # An edited file is simulated too, because a mismatch is more informative than the edit alone.
    if edits := build.describe_edits():
        log_info(edits)
    try:
        verdict = simulate()
        build.check_current()
        if edits := edits or build.describe_edits():
            raise BinsumError(
                f"{edits} No mismatch occurred on {verdict.vectors:,} rows, but only the files "
                "that binsum wrote count as verified. Undo the edit, or compile the model again."
            )
    except BinsumError:
        if edits or not netlist:
            update_report(build, verification=None)
        raise
    if not netlist:
        update_report(build, verification=verdict)
    return verdict


def load_saved_codes(build: Build) -> Integers:
    """Return the rows that ``--save-rows`` saved, as port integers. By default there are none."""
    if ROWS_FILE not in build.manifest.files or not (build.path / ROWS_FILE).exists():
        return np.empty((0, len(build.design.inputs)), np.int64)
    try:
        codes: Integers = np.load(io.BytesIO(build.read_file(ROWS_FILE)), allow_pickle=False)[
            "codes"
        ]
    except (ValueError, LookupError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise BinsumError(
            f"{build.path / ROWS_FILE} is damaged. Compile the model again."
        ) from error
    if build.list_edited_files([ROWS_FILE]):
        log_info(
            f"{ROWS_FILE} has been edited since it was compiled. Its rows are used as they are."
        )
    return codes


def _load_codes(build: Build, data: object, label: str | None) -> Integers:
    return load_saved_codes(build) if data is None else read_codes(build.design, data, label)[0]


def _prepare_simulation(
    build: Build, data: object, label: str | None, *, seed: int, four_state: bool
) -> Callable[[], Verdict]:
    """Read the rows, and return a function that simulates them or returns the cached verdict."""
    design, interface, path = build.design, build.interface, build.verilog_path
    verilog = build.read_file(path.name)
    sources = compute_source_digest(), design.to_json(), interface.to_json(), verilog
    compute_key = partial(compute_digest, *sources, repr((label, seed, four_state)))

    # Hashing a file is faster than parsing it.
    file_key = compute_file_key(data)
    if file_key and (verdict := _read_verdict(VERDICTS.find_entry(compute_key(file_key)))):
        return partial(_log_cache_hit, verdict)
    codes = _load_codes(build, data, label)
    if file_key and file_key == compute_file_key(data):
        key = compute_key(file_key)
    else:
        key = compute_key(repr((codes.dtype, codes.shape)), codes.tobytes())

    def populate_entry(entry: Path) -> None:
        verdict = sim.verify(design, path, interface, codes, seed=seed, four_state=four_state)
        if not verdict.covers(design, verilog):
            raise BinsumError(f"{path} changed during the simulation. Run this command again.")
        (entry / VERDICT_FILE).write_text(verdict.model_dump_json())

    def run_simulation() -> Verdict:
        if verdict := _read_verdict(VERDICTS.find_entry(key)):
            return _log_cache_hit(verdict)
        entry = VERDICTS.get_or_create(key, populate_entry, lambda each: bool(_read_verdict(each)))
        return Verdict.model_validate_json((entry / VERDICT_FILE).read_bytes())

    return run_simulation


def _log_cache_hit(verdict: Verdict) -> Verdict:
    log_info("These files and rows were simulated before. Another --seed simulates them again.")
    return verdict


def _read_verdict(entry: Path | None) -> Verdict | None:
    try:
        return Verdict.model_validate_json((entry / VERDICT_FILE).read_bytes()) if entry else None
    except OSError, ValueError:
        return None
