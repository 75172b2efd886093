"""Formats the comparison's results as Markdown tables and as a plot."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import geometric_mean, mean

from benchmarks.fronts import Point, interpolate_at_accuracy


@dataclass
class CaseResults:
    """The measurements of one case. ``fronts`` contains binsum's points for each seed."""

    name: str
    fronts: list[list[Point]]
    hgq2: list[Point]
    recorded: list[tuple[float, int]]
    rounding: Point | None = None
    family_metrics: dict[str, tuple[float, float]] = field(default_factory=dict)

    def interpolate_metric(
        self, accuracy: float, get_metric: Callable[[Point], float]
    ) -> list[float]:
        """Return each seed's metric at ``accuracy``, or [] if any seed's front ends below it."""
        values = [
            interpolate_at_accuracy(front, list(map(get_metric, front)), accuracy)
            for front in self.fronts
        ]
        return [] if None in values else [value for value in values if value is not None]


def format_tables(results: Sequence[CaseResults]) -> str:
    parts = ["## Against the peers as run here", *_format_measured(results)]
    if any(case.recorded for case in results):
        parts += ["## Against HGQ2 + alkaid as recorded", *_format_recorded(results)]
    if any(case.family_metrics for case in results):
        parts += ["## Other families: HGQ2 + alkaid / binsum", *_format_families(results)]
    return "\n\n".join([*parts, "## binsum's points", *_format_points(results)]) + "\n"


def _format_table(header: str, rows: Sequence[Sequence[str]]) -> str:
    titles = header.split("; ")
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, ["---"] * len(titles), *rows))


def _format_lut_cells(
    case: CaseResults, accuracy: float, luts: int, ratios: list[float | None]
) -> list[str]:
    binsum_luts = case.interpolate_metric(accuracy, lambda point: point.area.luts)
    ratios.append(luts / geometric_mean(binsum_luts) if binsum_luts else None)
    cells = [case.name, f"{accuracy:.2f}%", f"{luts:,}"]
    if not binsum_luts:
        return [*cells, "miss", "-"]
    lut_range = (
        f"{geometric_mean(binsum_luts):,.0f} ({min(binsum_luts):,.0f}-{max(binsum_luts):,.0f})"
    )
    return [*cells, lut_range, f"{ratios[-1]:.2f}"]


def _format_summary(ratios: list[float | None]) -> str:
    if not (reached := [ratio for ratio in ratios if ratio]):
        return "No point was reached."
    return (
        f"Geometric mean {geometric_mean(reached):.2f} and minimum {min(reached):.2f}, over the "
        f"{len(reached)} of HGQ2's {len(ratios)} points that every seed reaches."
    )


def _format_recorded(results: Sequence[CaseResults]) -> Iterator[str]:
    ratios: list[float | None] = []
    rows = [_format_lut_cells(case, *point, ratios) for case in results for point in case.recorded]
    yield _format_table("Case; Accuracy; HGQ2's LUTs; binsum's (range over seeds); Ratio", rows)
    yield _format_summary(ratios)


def _format_measured(results: Sequence[CaseResults]) -> Iterator[str]:
    ratios: list[float | None] = []
    rows = []
    for case in results:
        seconds = mean(front[0].cpu_seconds for front in case.fronts)
        for peer in filter(None, [*case.hgq2, case.rounding]):
            rounding = peer is case.rounding
            cells = _format_lut_cells(
                case, peer.accuracy, peer.area.luts, [] if rounding else ratios
            )
            lut_sites = case.interpolate_metric(peer.accuracy, lambda point: point.lut_sites)
            depths = case.interpolate_metric(peer.accuracy, lambda point: point.area.depth)
            cells += [
                f"{peer.lut_sites / geometric_mean(lut_sites):.2f}" if lut_sites else "-",
                f"{peer.area.depth} / {mean(depths):.0f}" if depths else "-",
                f"{peer.cpu_seconds:.0f} / {seconds:.0f}",
            ]
            rows.append(["rounding" if rounding else "HGQ2", *cells])
    yield _format_table(
        "Peer; Case; Accuracy; Its LUTs; binsum's (range over seeds); Ratio; With carry cells; "
        "Depth, peer / ours; CPU seconds a design, peer / ours",
        rows,
    )
    yield _format_summary(ratios)


def _format_families(results: Sequence[CaseResults]) -> Iterator[str]:
    titles = list({title: None for case in results for title in case.family_metrics})

    def format_cell(values: Sequence[float]) -> str:
        return " / ".join(f"{round(value, 2):,}" for value in values) or "-"

    rows = [
        [case.name, *(format_cell(case.family_metrics.get(key, ())) for key in titles)]
        for case in results
        if case.family_metrics
    ]
    yield _format_table("; ".join(["Case", *titles]), rows)


def _format_points(results: Sequence[CaseResults]) -> Iterator[str]:
    rows = [
        [
            case.name,
            str(seed),
            ", ".join(f"{point.accuracy:.2f}% {point.area.luts:,}" for point in front),
        ]
        for case in results
        for seed, front in enumerate(case.fronts)
    ]
    yield _format_table("Case; Seed; Test accuracy and LUTs, each verified bit for bit", rows)


def plot_fronts(results: Sequence[CaseResults], path: Path) -> None:
    from matplotlib import rc_context, ticker
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.6 * len(results), 3.4), layout="constrained")
    (row,) = figure.subplots(1, len(results), squeeze=False)
    for axes, case in zip(row, results, strict=True):
        peers = {
            ("HGQ2 + alkaid, run here", "s"): [
                (point.accuracy, point.area.luts) for point in case.hgq2
            ],
            ("HGQ2 + alkaid, recorded", "D"): case.recorded,
            ("rounding + alkaid", "x"): [
                (point.accuracy, point.area.luts) for point in [case.rounding] if point
            ],
        }
        for seed, front in enumerate(case.fronts):
            line = zip(*sorted((point.area.luts, point.accuracy) for point in front), strict=True)
            axes.plot(*line, "o-", color="C0", markersize=3, label=None if seed else "binsum")
        for color_index, ((label, marker), points) in enumerate(peers.items(), 1):
            if points:
                accuracies, luts = zip(*points, strict=True)
                axes.plot(luts, accuracies, marker, color=f"C{color_index}", label=label)
        axes.set(title=case.name, xscale="log", xlabel="xc7 LUTs")
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter(lambda luts, _: f"{luts / 1000:g}k")
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
        axes.grid(alpha=0.3)
    row[0].set_ylabel("test accuracy, %")
    row[0].legend(fontsize="small")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "binsum"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
