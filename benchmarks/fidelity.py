"""How well default builds keep their limit on new rows, and how much area that costs.

    python -m benchmarks.fidelity CASES [--half development|reported] [--seed N] [--only TABLE ...]

Each run is compiled with default options, and swept. The sweep's smallest design that keeps the
limit on the new rows is the reference for the area. Prints a Markdown table.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import onnx

import binsum
from benchmarks.fidelity_runs import HALVES, Run, train_run
from binsum.options import DEFAULT_MAX_DROP
from binsum.support.progress import mute_progress


class Result(NamedTuple):
    """``reference_luts`` is None if no design of the sweep keeps the limit."""

    estimated_drop: float
    drop: float
    perturbed_drop: float
    luts: int
    reference_luts: int | None


def measure_run(run: Run, cases_directory: Path, seed: int) -> Result:
    model, *row_sets = train_run(run, cases_directory, seed)
    data, test = ((rows.inputs, rows.targets) for rows in row_sets)
    with TemporaryDirectory() as name, mute_progress():
        directory = Path(name)
        onnx.save(model, path := directory / "model.onnx")
        report = binsum.compile(path, data, directory / "build", test=test, seed=seed).report
        front = binsum.sweep(path, data, directory / "front", test=test, seed=seed)
    assert report.held_out is not None
    assert report.test is not None
    return Result(
        report.held_out.drop,
        report.test.drop,
        max(each.accuracy.drop for each in report.robustness),
        report.estimated_luts,
        min((point.luts for point in front.points if point.drop <= DEFAULT_MAX_DROP), default=None),
    )


def summarize_results(results: list[Result]) -> str:
    drops = np.array([result.drop for result in results])
    ratios = np.array([each.luts / each.reference_luts for each in results if each.reference_luts])
    return (
        f"Within the limit: {np.count_nonzero(drops <= DEFAULT_MAX_DROP)} of {len(drops)}. "
        f"Largest drop: {drops.max():.2f}. Area ratio: {np.exp(np.log(ratios).mean()):.2f} in the "
        f"geometric mean, and at most {ratios.max():.2f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=Path, help="the directory with the case cpu_act")
    parser.add_argument("--half", choices=HALVES, default="reported")
    parser.add_argument(
        "--seed", type=int, default=0, help="that of the first run; each has its own"
    )
    parser.add_argument("--only", nargs="+", metavar="TABLE")
    arguments, results = parser.parse_args(), []
    print(
        "| Run | Estimated drop | Drop | Worst perturbed drop | LUTs | Sweep's LUTs |\n"
        + "|---" * 6
        + "|"
    )
    for seed, run in enumerate(HALVES[arguments.half], arguments.seed):
        if arguments.only and run.table not in arguments.only:
            continue
        results.append(result := measure_run(run, arguments.cases, seed))
        drops = (f"{drop:z.2f}" for drop in result[:3])
        areas = ("none" if luts is None else f"{luts:,}" for luts in result[3:])
        print(f"| {' | '.join([run.name, *drops, *areas])} |", flush=True)
    print("\n" + summarize_results(results))


if __name__ == "__main__":
    main()
