"""The result of a quantization method, and the goals that it is asked to meet."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from binsum.quant.accuracy import Drop
from binsum.quant.design import Design
from binsum.quant.evaluation.fidelity import AcceptanceTests, Fidelity
from binsum.quant.qat.student import Student

type BaselineName = Literal["8-bit", "round", "shrunk"]


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A design, the ``method`` that made it, and its ``fidelity`` in the acceptance ``tests``.

    A method that works on a student also gives the final ``student``, and if it prunes, the
    ``pruned_student`` from before binarization. ``baselines`` are those that it has compared.
    ``layer_names`` are those of a ``NamedDesign``. A method that distills names its ``teacher``.
    """

    design: Design
    method: str
    fidelity: Fidelity
    tests: AcceptanceTests | None = None
    student: Student | None = None
    pruned_student: Student | None = None
    baselines: Mapping[BaselineName, Student] = field(default_factory=dict)
    teacher: Literal["source", "auxiliary"] | None = None
    notes: tuple[str, ...] = ()
    layer_names: Mapping[int, str] = field(default_factory=dict)

    @property
    def drop(self) -> Drop:
        return self.fidelity.drop


@dataclass(frozen=True)
class AccuracyGoal:
    """Minimize the area, subject to the acceptance tests at a drop of ``max_drop`` points."""

    max_drop: float

    def compute_excess(self, candidate: Candidate) -> float:
        """Return the points by which the worst test fails; 0 or less passes."""
        return max(candidate.fidelity.compute_excesses(self.max_drop).values())


@dataclass(frozen=True)
class AreaGoal:
    """Minimize the effective drop, subject to ``count_luts(design) <= max_luts``.

    ``count_luts`` is slow, so the search is steered by ``estimate_luts``.
    """

    max_luts: int
    estimate_luts: Callable[[Design], int]
    count_luts: Callable[[Design], int]


type Goal = AccuracyGoal | AreaGoal
