"""Compares binsum with HGQ2 + alkaid and rounding + alkaid on the same models, data and synthesis.

Writes results.md and front.svg. Completed results are cached, so a run can be resumed.
"""

import argparse
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

import binsum
from benchmarks import formatting, peer_points
from benchmarks.cases import Case, find_cases
from benchmarks.formatting import CaseResults
from benchmarks.fronts import Point
from benchmarks.peer_points import PeerRun
from binsum.boards.synthesis import synthesize_area
from binsum.boards.timing import route_out_of_context
from binsum.hdl.layout import lay_out
from binsum.hdl.schedule import Schedule

MAX_DROP = 2.0


@dataclass(frozen=True)
class Comparison:
    arguments: argparse.Namespace

    def run_sweep(self, case: Case, seed: int) -> tuple[list[Path], float]:
        """Return the build directories of one sweep, and the mean CPU seconds per build."""
        effort, points = self.arguments.effort, self.arguments.points
        directory = self.arguments.out / "binsum" / f"{case.name}-{effort}-{points}-{seed}"
        timing_path = directory.with_suffix(".seconds")
        if not timing_path.exists():
            start = sum(os.times()[:4])
            binsum.sweep(
                case.model,
                case.find_file("train"),
                directory,
                test=case.find_file("test"),
                points=points,
                max_drop=MAX_DROP,
                effort=effort,
                seed=seed,
                output="scores",
                stages=0,
                input_format=f"u{case.input_bits}",
            )
            timing_path.write_text(str(sum(os.times()[:4]) - start))
        entries = json.loads((directory / "front.json").read_text())
        directories = [directory / entry["folder"] for entry in entries]
        return directories, float(timing_path.read_text()) / len(directories)

    def measure_front(self, case: Case, seed: int) -> list[Point]:
        directories, seconds = self.run_sweep(case, seed)
        points = []
        for directory in directories:
            report = binsum.report(directory)
            if report.verification is None:
                binsum.verify(directory)
            assert report.test is not None
            assert report.test.scores is not None
            assert report.area is not None
            points.append(Point(report.test.scores.binarized, report.area, seconds))
        return points

    def measure_case(self, case: Case) -> CaseResults:
        peer_arguments = (case, self.arguments.peers, self.arguments.out / "peers")
        runs = peer_points.run_hgq2(*peer_arguments)
        fronts = [self.measure_front(case, seed) for seed in range(self.arguments.seeds)]
        results = CaseResults(
            name=case.name,
            fronts=fronts,
            hgq2=list(map(_measure_peer, runs)),
            recorded=peer_points.get_recorded_points(case),
        )
        if case.name not in self.arguments.no_rounding:
            results.rounding = _measure_peer(peer_points.run_rounding(*peer_arguments))
        run, peer = min(zip(runs, results.hgq2, strict=True), key=lambda pair: pair[1].area.luts)
        builds_and_points = zip(self.run_sweep(case, 0)[0], fronts[0], strict=True)
        candidates = [
            (directory, point)
            for directory, point in builds_and_points
            if point.accuracy >= peer.accuracy
        ]
        if candidates and case.name in (self.arguments.elsewhere or [case.name]):
            directory, point = min(candidates, key=lambda pair: pair[1].area.luts)
            results.family_metrics = {"accuracy, %": (peer.accuracy, point.accuracy)}
            results.family_metrics |= _compare_families(run, directory)
        return results


def _measure_peer(run: PeerRun) -> Point:
    result = run.result
    seconds = result["training"]["cpu_seconds"] + result["compiling"]["cpu_seconds"]
    return Point(100 * result["test_accuracy"], synthesize_area(*run.combinational), seconds)


def _compare_families(run: PeerRun, directory: Path) -> dict[str, tuple[float, float]]:
    """Return (peer, binsum) pairs of LUT counts on each family, and of Fmax and latency on ECP5."""
    design = binsum.Build.open(directory).design
    metrics: dict[str, tuple[float, float]] = {}
    for family in ("xc7", "ice40", "ecp5"):
        verilog = lay_out(design, Schedule(family=family, stages=0)).verilog("ours")
        areas = (
            synthesize_area(*run.combinational, family),
            synthesize_area(verilog, "ours", family),
        )
        metrics[f"{family} LUTs"] = (areas[0].luts, areas[1].luts)
    engine = lay_out(design, Schedule(family="ecp5"))
    routed = (
        route_out_of_context(*run.pipelined),
        route_out_of_context(engine.verilog("ours"), "ours"),
    )
    metrics["ecp5 Fmax, MHz"] = (routed[0].fmax, routed[1].fmax)
    metrics["cycles"] = (run.result["pipeline_latency_cycles"], engine.latency)
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path, help="directory with one subdirectory per case")
    parser.add_argument("--peers", type=Path, required=True, help="the peers' interpreter")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    parser.add_argument("--effort", default="high")
    parser.add_argument("--points", type=int, default=4)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="*", metavar="CASE")
    parser.add_argument("--elsewhere", nargs="*", metavar="CASE", help="route only these on ECP5")
    parser.add_argument(
        "--no-rounding",
        nargs="*",
        default=[],
        metavar="CASE",
        help="skip the rounding peer for these",
    )
    arguments, start = parser.parse_args(), time.perf_counter()
    cases = [
        case for case in find_cases(arguments.cases) if case.name in (arguments.only or [case.name])
    ]
    if not (cases := [case for case in cases if case.is_comparable]):
        parser.error(f"{arguments.cases} has no classifier of unsigned integers; set CASES")
    results = [Comparison(arguments).measure_case(case) for case in cases]
    markdown = formatting.format_tables(results)
    (arguments.out / "results.md").write_text(markdown)
    formatting.plot_fronts(results, arguments.out / "front.svg")
    print(f"{markdown}\nWritten to {arguments.out} after {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
