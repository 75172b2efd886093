"""Measures the accuracy and area of quadratic adders, on a target that is a sum of products.

The target is the power of a three-phase load, given its three voltages and three currents.
"""

from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import binsum

MODELS: dict[str, dict[str, Any]] = {
    "one linear adder": {"hidden": ()},
    "one quadratic adder": {"hidden": (), "quadratic": True},
    "6-64-32-1, ReLU": {"hidden": (64, 32)},
}


def generate_rows(row_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    inputs = np.random.default_rng(seed).integers(-128, 128, (row_count, 6))
    return inputs, (inputs[:, :3] * inputs[:, 3:]).sum(axis=1) / 100


def main() -> None:
    data, test = generate_rows(20_000, 0), generate_rows(5000, 1)
    for name, options in MODELS.items():
        trained = binsum.train(data, task="regress", steps=4000, **options)
        if trained.score < 50:
            print(f"| {name} | {trained.score / 100:.3f} | | |")
            continue
        with TemporaryDirectory() as directory:
            binsum.verify(binsum.compile(trained.model, data, directory, test=test, stages=0))
            report = binsum.report(directory)
        assert report.test is not None
        assert report.test.scores is not None
        assert report.area is not None
        float_r2, design_r2 = report.test.scores.float_model, report.test.scores.binarized
        print(f"| {name} | {float_r2 / 100:.3f} | {design_r2 / 100:.3f} | {report.area.luts:,} |")


if __name__ == "__main__":
    main()
