"""Benchmark cases: directories that contain model.onnx, train.* and test.*."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from binsum.quant.importers import load_model
from binsum.quant.problem import Problem, Rows
from binsum.quant.problem_loading import load_problem


@dataclass(frozen=True)
class Case:
    directory: Path

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def model(self) -> Path:
        return self.directory / "model.onnx"

    def find_file(self, stem: str) -> Path:
        return next(self.directory.glob(f"{stem}.*"))

    @cached_property
    def dataset(self) -> tuple[Problem, Rows]:
        problem, test, _ = load_problem(
            load_model(self.model), self.find_file("train"), test=self.find_file("test")
        )
        assert test is not None
        return problem, test

    @property
    def input_bits(self) -> int:
        """The minimum unsigned bit width of the inputs. Every tool uses this port width."""
        problem, test = self.dataset
        return int(max(problem.rows.inputs.max(), test.inputs.max())).bit_length()

    @property
    def is_comparable(self) -> bool:
        """Whether the peers support this case: a classifier with labels and unsigned integers."""
        problem, test = self.dataset
        return problem.classifier and all(
            rows.targets is not None and rows.inputs.min() >= 0 and not np.any(rows.inputs % 1)
            for rows in (problem.rows, test)
        )


def find_cases(directory: Path) -> list[Case]:
    return [Case(model.parent) for model in sorted(directory.glob("*/model.onnx"))]
