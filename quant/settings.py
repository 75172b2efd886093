"""The user's quantization settings, and the training budget of each effort level."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from binsum.quant.graph.layers import LayeredNetwork
from binsum.quant.training import scale_step_count

type OutputKind = Literal["class", "scores", "values"]


class TrainingBudget(NamedTuple):
    """Optimizer steps per coarse-search trial, candidate and auxiliary teacher, and two counts."""

    coarse_steps: int
    candidate_steps: int
    teacher_steps: int
    candidate_count: int
    batch_count: int

    def scale_to_network(self, network: LayeredNetwork) -> Self:
        """Return a reduced budget if a training step of ``network`` is expensive."""
        return self._replace(
            coarse_steps=scale_step_count(network, self.coarse_steps, min_steps=1500),
            candidate_steps=scale_step_count(network, self.candidate_steps, min_steps=4000),
            batch_count=scale_step_count(network, self.batch_count, min_steps=150),
        )


EFFORTS = {
    "low": TrainingBudget(1500, 5000, 1500, 3, 300),
    "normal": TrainingBudget(3000, 20_000, 5000, 5, 1500),
    "high": TrainingBudget(4000, 70_000, 12_000, 7, 4000),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Constraints on the design. With ``thresholds``, hidden neurons become threshold neurons."""

    output_kind: OutputKind
    budget: TrainingBudget = EFFORTS["normal"]
    thresholds: bool = False
    max_inputs: int | None = None
    max_fan_in: int | None = None
    max_disagreement: float | None = None
    seed: int = 0
