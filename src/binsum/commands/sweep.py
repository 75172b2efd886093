"""The ``sweep`` command: designs along the Pareto front of accuracy and area."""

import os
from contextlib import closing
from functools import cache
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from binsum.build_directory import Build, create_build, is_intact, open_store
from binsum.file_store import FileStore, Manifest
from binsum.options import Options, format_flag, parse_options
from binsum.request_cache import compute_request_key
from binsum.support.cache import compute_source_digest
from binsum.support.errors import BinsumError
from binsum.support.progress import emit_heartbeat, log_info
from binsum.sweeps.front import FRONT_FILE, PLOT_FILE, Front, SweepPoint

if TYPE_CHECKING:
    from binsum.pipeline.job import Job

MAX_POINTS = 100


@emit_heartbeat()
def sweep(
    model: object,
    data: object,
    folder: str | os.PathLike[str],
    *,
    test: object = None,
    validation: object = None,
    points: int = 8,
    scheduler: str | None = None,
    **options: Any,
) -> Front:
    """Build ``points`` designs, from the most accurate to one with a drop of about ``max_drop``.

    Each gets a build directory in ``folder``, and those that are up to date are kept. They are
    built on the local cores, or on the Dask cluster at ``scheduler``. The other arguments are those
    of ``compile``.
    """
    parsed = parse_options(options, data=data, test=test, validation=validation)
    _check_options(parsed, points)
    store = FileStore(Path(folder), "sweep.json", Manifest)
    store.check_writable([FRONT_FILE, PLOT_FILE])
    directories = [store.directory / f"point-{index + 1}" for index in range(MAX_POINTS)]

    @cache
    def get_job() -> Job:
        # A finished sweep returns without importing the compiler.
        from binsum.pipeline.job import get_method, load_job

        if get_method(parsed).plan_sweep is None:
            raise _create_option_error("--exact" if parsed.exact else f"--method {parsed.method}")
        return load_job(model, data, directories[0], test, validation, parsed)

    if (key := compute_request_key(model, (data, test, validation), parsed)) is None:
        import joblib

        key = joblib.hash((get_job(), compute_source_digest()))
    origins = [f"{key} {index + 1}/{points}" for index in range(points)]
    with store.acquire_lock():
        missing = [
            index for index in range(points) if _get_origin(directories[index]) != origins[index]
        ]
        if missing:
            from binsum.pipeline.job import check_output_directory
            from binsum.sweeps.points import build_points

            for index in missing:
                check_output_directory(directories[index], get_job().module_name)
            if len(missing) < points:
                log_info(f"{points - len(missing)} of the {points} points are up to date.")
            with closing(build_points(get_job(), points, missing, scheduler)) as results:
                for index, (manifest, files) in results:
                    # An earlier front would no longer describe the directories that it names.
                    store.commit_files(Manifest(), {})
                    manifest = manifest.model_copy(update={"origin": origins[index]})
                    _log_point(create_build(directories[index], manifest, files))
        existing = {path: origin for path in directories if (origin := _get_origin(path))}
        current = [path for path, origin in existing.items() if origin in origins]
        if not current:
            raise BinsumError("No point could be built. The messages above give the causes.")
        for stale in existing.keys() - current:
            open_store(stale).remove_files()
        front = Front.from_builds(store.directory, list(map(Build.open, current)))
        store.commit_files(Manifest(), front.create_files())
    return front


def _check_options(options: Options, points: int) -> None:
    if not isinstance(points, Integral) or not 2 <= points <= MAX_POINTS:
        raise BinsumError(f"--points must be an integer from 2 to {MAX_POINTS}, not {points}.")
    if options.effective_max_drop <= 0:
        raise BinsumError(
            f"--max-drop is the drop of a sweep's smallest design, and must be greater than 0, not "
            f"{options.effective_max_drop:g}."
        )
    for name in ("luts", "max_disagreement", "board"):
        if getattr(options, name) is not None:
            raise _create_option_error(format_flag(name))


def _create_option_error(flag: str) -> BinsumError:
    return BinsumError(f"A sweep does not support {flag}. Remove it, or use binsum compile.")


def _get_origin(directory: Path) -> str | None:
    """Return the sweep request and index that produced the intact build in ``directory``."""
    return open_store(directory).load_manifest().origin if is_intact(directory) else None


def _log_point(build: Build) -> None:
    point = SweepPoint.from_build(build)
    log_info(
        f"Finished {build.path}: about {point.luts:,} LUTs (estimate), validation "
        f"{build.report.metric} drop {point.held_out_drop:z.2f} points"
    )
