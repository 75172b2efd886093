"""A sweep's result, as a table, as ``front.json`` and as a plot."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from binsum.build_directory import Build
from binsum.file_store import Files
from binsum.reports.formatting import capitalize_first, format_score
from binsum.support.text_table import format_table
from binsum.sweeps.plot import PlotMarker, render_plot

FRONT_FILE, PLOT_FILE = "front.json", "front.svg"


@dataclass(frozen=True)
class SweepPoint:
    """One design. ``folder`` is its build directory, relative to the sweep's.

    ``accuracy`` and ``drop`` are measured on the test rows, or else on the held-out (validation)
    rows; ``rows`` names which. Without labels, ``accuracy`` is None. ``luts`` is an estimate until
    ``binsum report`` has synthesized the design.
    """

    accuracy: float | None
    luts: int
    folder: str
    luts_estimated: bool
    drop: float
    rows: str
    held_out_drop: float

    @classmethod
    def from_build(cls, build: Build) -> Self:
        report = build.report
        assert report.held_out is not None
        scored = report.test or report.held_out
        area = report.area if report.area and report.area.family == build.schedule.family else None
        return cls(
            accuracy=None if scored.scores is None else scored.scores.binarized,
            luts=report.estimated_luts if area is None else area.luts,
            folder=build.path.name,
            luts_estimated=area is None,
            drop=scored.drop,
            rows="test" if report.test else "held-out",
            held_out_drop=report.held_out.drop,
        )


@dataclass(frozen=True)
class Front:
    """All ``points`` of the sweep in ``path``, in order of increasing area."""

    path: Path
    points: tuple[SweepPoint, ...]
    family: str
    metric: str
    float_accuracy: float | None

    @classmethod
    def from_builds(cls, path: Path, builds: Sequence[Build]) -> Self:
        report = builds[0].report
        points = sorted(
            map(SweepPoint.from_build, builds),
            key=lambda point: (point.luts, point.held_out_drop),
        )
        scored = report.final_accuracy
        float_accuracy = scored.scores.float_model if scored and scored.scores else None
        return cls(path, tuple(points), builds[0].schedule.family, report.metric, float_accuracy)

    @property
    def best(self) -> list[SweepPoint]:
        """The Pareto front: each point with a lower held-out drop than all smaller points."""
        return [
            point
            for index, point in enumerate(self.points)
            if all(point.held_out_drop < other.held_out_drop for other in self.points[:index])
        ]

    def create_files(self) -> Files:
        entries = [asdict(point) for point in self.best]
        return {FRONT_FILE: json.dumps(entries, indent=2) + "\n", PLOT_FILE: self._repr_svg_()}

    def __str__(self) -> str:
        best, rows = self.best, self.points[0].rows
        header = [
            "Directory",
            f"LUTs on {self.family}",
            f"{rows.capitalize()} {self.metric}",
            "Drop",
        ]
        has_test = rows == "test"
        header += ["Held-out drop"] * has_test
        lines = [
            [
                f"{self.path / point.folder}{'' if point in best else ' *'}",
                f"{'~' * point.luts_estimated}{point.luts:,}",
                format_score(point.accuracy, self.metric),
                f"{point.drop:.2f}",
                *[f"{point.held_out_drop:.2f}"] * has_test,
            ]
            for point in self.points
        ]
        source_row = ["The float model", "", format_score(self.float_accuracy, self.metric), ""]
        source_row += [""] * has_test
        notes = {
            "~ An estimate. binsum report DIRECTORY counts with Yosys.": any(
                point.luts_estimated for point in self.points
            ),
            "* Dominated: another design is no larger and has no higher held-out drop.": (
                len(best) < len(self.points)
            ),
            f"Wrote {self.path / FRONT_FILE} and its plot, {self.path / PLOT_FILE}.": True,
        }
        return "\n".join(
            [*format_table([header, *lines, source_row]), "", *filter(notes.get, notes)]
        )

    def _repr_svg_(self) -> str:
        """Return the plot. Jupyter displays it."""
        divisor, has_labels = 100 if self.metric == "R^2" else 1, self.float_accuracy is not None
        best = self.best
        # Without labels, the negated drop replaces the accuracy.
        markers = [
            PlotMarker(
                name=point.folder,
                luts=point.luts,
                score=-point.drop if point.accuracy is None else point.accuracy / divisor,
                is_estimate=point.luts_estimated,
                is_on_front=point in best,
            )
            for point in self.points
        ]
        quantity = capitalize_first(self.metric) if has_labels else "Estimated change, in points,"
        return render_plot(
            markers,
            source_score=(self.float_accuracy or 0) / divisor,
            unit="%" if divisor == 1 and has_labels else "",
            title=f"{quantity} on the {self.points[0].rows} rows",
            family=self.family,
        )
