"""Measures binarization, contrasting (pruning), ``train`` and ``explain``.

    python benchmarks/method.py [--cases DIRECTORY]

DIRECTORY contains the cases letter, cpu_act and mnist. Times are CPU time on one thread.
"""

import argparse
import resource
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Literal

import numpy as np
from threadpoolctl import threadpool_limits

from binsum.explaining import explain
from binsum.quant.accuracy import score
from binsum.quant.binarization import binarize
from binsum.quant.contrasting import Contrasting
from binsum.quant.graph.dual_graph import Network
from binsum.quant.importers import load_model
from binsum.quant.moments import Moments, compute_output_variances, moments
from binsum.quant.problem import Problem, Rows
from binsum.quant.problem_loading import load_problem
from binsum.training import train

RNG = np.random.default_rng(0)


@contextmanager
def print_cpu_time(name: str) -> Iterator[None]:
    start = time.process_time()
    yield
    print(f"{name}: {time.process_time() - start:.1f} s")


def make_correlated_moments(input_count: int) -> Moments:
    mixing = np.eye(input_count) + RNG.normal(size=(input_count, input_count)) / 2
    return moments(RNG.normal(size=(2000, input_count)) @ mixing)


def compare_with_exhaustive_search() -> None:
    masks, error_ratios = np.array(list(product([0, 1], repeat=12))[1:]), []
    for _ in range(500):
        statistics, weights = make_correlated_moments(12), RNG.normal(size=(12, 1))
        mask_covariances = masks @ statistics.covariance
        explained = (mask_covariances @ weights[:, 0]) ** 2 / (mask_covariances * masks).sum(axis=1)
        errors = [
            binarize(statistics, weights).errors,
            binarize(statistics, weights, order="significance").errors,
            binarize(statistics, weights, order="significance", refit=True).errors,
        ]
        error_ratios.append(
            np.concatenate(errors)
            / (compute_output_variances(statistics, weights) - explained.max())
        )
    for name, ratios in zip(
        ("natural", "significance", "refit"), np.array(error_ratios).T, strict=True
    ):
        print(
            f"12 inputs, {name}: error / optimum: median {np.median(ratios):.2f}, worst "
            f"{ratios.max():.2f}; optimal in {np.mean(ratios < 1 + 1e-9):.0%}"
        )


def benchmark_large_layer() -> None:
    statistics, weights = make_correlated_moments(784), RNG.normal(size=(784, 512))
    for refit in (False, True):
        with print_cpu_time(f"784 by 512, 6 terms, refit={refit}"):
            adders = binarize(statistics, weights, terms=6, order="significance", refit=refit)
        ratio = compute_output_variances(statistics, weights).sum() / adders.errors.sum()
        print(f"  signal-to-noise ratio {10 * np.log10(ratio):.1f} dB")
    print(f"  peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


def load_case(model: object, directory: Path) -> tuple[Problem, Rows]:
    data = next(directory.glob("train.*"))
    problem, test, _ = load_problem(load_model(model), data, test=data.with_stem("test"))
    assert test is not None
    return problem, test


def print_scores(network: Network, problem: Problem, test: Rows) -> None:
    scores = [
        score(each(test.inputs), np.asarray(test.targets), classifier=problem.classifier)
        for each in (network, problem.network)
    ]
    print("  test score {:.2f}; the source model has {:.2f}".format(*scores))


def benchmark_cases(cases: Path) -> None:
    runs: list[tuple[str, Literal["relu", "threshold"]]] = [
        ("letter", "relu"),
        ("letter", "threshold"),
        ("cpu_act", "relu"),
    ]
    for name, activation in runs:
        with print_cpu_time(f"train {name}, {activation}"):
            trained = train(cases / name / "train.csv", activation=activation)
        print_scores(trained.model.network, *load_case(cases / name / "model.onnx", cases / name))
    for directory in (cases / "letter", cases / "cpu_act", cases / "mnist"):
        with print_cpu_time(f"explain {directory.name}"):
            explanation = explain(directory / "model.onnx", next(directory.glob("train.*")))
        print(f"  {len(explanation.sufficient)} of {len(explanation.inputs)} inputs")
        print_scores(explanation.reduced, *load_case(directory / "model.onnx", directory))
    for model, target in (
        ("large", "40,000 weights"),
        ("model", "100 inputs"),
        ("model", "fan-in 16"),
    ):
        problem, test = load_case(cases / "mnist" / f"{model}.onnx", cases / "mnist")
        for method in ("selection", "significance"):
            with print_cpu_time(f"mnist/{model}.onnx to {target} by {method}"):
                contrasting = Contrasting(problem.network, problem.rows, True, method)
                if target.endswith("weights"):
                    network = contrasting.shrink(40_000)
                elif target.endswith("inputs"):
                    network = contrasting.to_count("inputs", 100)
                else:
                    network = contrasting.to_fan_in(16)
            print_scores(network, problem, test)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--cases", type=Path)
    options = parser.parse_args()
    with threadpool_limits(1):
        compare_with_exhaustive_search()
        benchmark_large_layer()
        if options.cases:
            benchmark_cases(options.cases)
