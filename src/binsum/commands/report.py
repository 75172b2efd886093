"""The ``report`` command: synthesizes a build, and updates its report."""

import hashlib
import os

from binsum.boards.synthesis import synthesize_area
from binsum.build_directory import DESIGN_FILE, Build, load_report
from binsum.hdl.targets import get_target
from binsum.reports.report import Report, render_report_files
from binsum.reports.schema import BASELINES_FILE, compute_savings
from binsum.support.errors import BinsumError
from binsum.support.progress import emit_heartbeat, show_progress


@emit_heartbeat()
def report(
    folder: str | os.PathLike[str], *, family: str | None = None, baselines: bool = False
) -> Report:
    """Count the Verilog file's cells with Yosys, and save the report in the build directory.

    ``family`` defaults to the one that was compiled for. With ``baselines``, the designs that the
    savings refer to are synthesized too, which can take very long.
    """
    build = Build.open(folder)
    get_target(family := family or build.schedule.family)
    if DESIGN_FILE in (edited := build.list_edited_files()):
        raise BinsumError(
            f"{build.path / DESIGN_FILE} has been edited, so the report does not describe it. "
            "Compile the model again."
        )
    saved, verilog = build.report, build.read_file(build.verilog_path.name)
    if baselines and not saved.baselines:
        raise BinsumError("A build made with --exact has no baselines. Remove --baselines.")
    with show_progress(f"Synthesizing for {family}"):
        area = synthesize_area(verilog.decode(errors="replace"), build.interface.module, family)
    compared = saved.baselines
    if compared and (baselines or family != compared[-1].family):
        from binsum.reports import baselines as comparison

        designs = comparison.deserialize_designs(build.read_file(BASELINES_FILE))
        designs["design"] = build.design
        compared = comparison.estimate_baselines(compared, designs, family)
        if baselines:
            compared = comparison.synthesize_baselines(compared, designs)
    # Baselines are combinational, so only a combinational build's count is comparable.
    if compared and saved.latency == 0 and not edited:
        counted = compared[-1].model_copy(update={"luts": area.luts})
        compared = compute_savings([*compared[:-1], counted])
    digest = hashlib.sha256(verilog).hexdigest()
    return update_report(build, area=area, verilog_sha256=digest, baselines=compared)


def update_report(build: Build, **changes: object) -> Report:
    """Apply ``changes`` to report.json and report.html."""
    updated = load_report(build, **changes)
    build.add_files(render_report_files(updated, build.design, build.interface))
    return updated
