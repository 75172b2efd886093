"""Build directories for hand-written designs."""

import io

import numpy as np

from binsum.build_directory import (
    DESIGN_FILE,
    INTERFACE_FILE,
    ROWS_FILE,
    BuildManifest,
    create_build,
)
from binsum.hdl.layout import lay_out
from binsum.reports.report import Report
from binsum.reports.schema import REPORT_FILE
from tests.strategies import make_random_codes


def create_test_build(directory, design, schedule, *, board=None, name="net"):
    """Write the build directory that ``compile`` would write for ``design``."""
    engine, rows = lay_out(design, schedule), io.BytesIO()
    np.savez(rows, codes=make_random_codes(design, 50))
    report = Report(
        module=name,
        method="round",
        metric="accuracy",
        notes=(),
        layers=(),
        family=schedule.family,
        latency=engine.latency,
        interval=engine.interval,
        estimated_luts=engine.estimate().luts,
        baselines=(),
    )
    files = {
        DESIGN_FILE: design.to_json(),
        INTERFACE_FILE: engine.interface(name).to_json(),
        f"{name}.v": engine.verilog(name),
        ROWS_FILE: rows.getvalue(),
        REPORT_FILE: report.to_json(),
    }
    return create_build(directory, BuildManifest(schedule=schedule, board=board), files)
