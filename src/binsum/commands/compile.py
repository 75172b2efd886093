"""The ``compile`` command: from a model and rows to a build directory."""

import os
from pathlib import Path
from typing import Any

from binsum.build_directory import Build
from binsum.options import parse_options
from binsum.request_cache import compute_request_key, copy_cached_build
from binsum.support.progress import emit_heartbeat


@emit_heartbeat()
def compile(
    model: object,
    data: object,
    folder: str | os.PathLike[str],
    *,
    test: object = None,
    validation: object = None,
    **options: Any,
) -> Build:
    """Quantize ``model`` to the smallest design that keeps its accuracy, in ``folder``.

    Each set of rows is a file, a DataFrame, an array or an ``(x, y)`` pair. ``test`` rows are only
    scored. Candidates are selected on the ``validation`` rows, or else on a part of ``data``.
    ``options`` are the fields of ``binsum.options.Options``. Results are cached by a digest of all
    inputs.
    """
    parsed = parse_options(options, data=data, test=test, validation=validation)

    def create_build() -> Path:
        # A cached request returns without importing the compiler.
        from binsum.pipeline.job import load_job
        from binsum.pipeline.steps import get_or_create_build

        return get_or_create_build(load_job(model, data, Path(folder), test, validation, parsed))

    build = copy_cached_build(
        folder, lambda: compute_request_key(model, (data, test, validation), parsed), create_build
    )
    if parsed.luts is not None and build.report.area is None:
        from binsum.commands.report import report

        report(build)  # The search has already synthesized this Verilog, so its count is cached.
        return Build.open(build)
    return build
