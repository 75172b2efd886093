"""The state that all training phases of one student share."""

from dataclasses import dataclass

import numpy as np

from binsum.quant.distillation.balancing import Balancer
from binsum.quant.distillation.dataset import DistillationDataset
from binsum.quant.graph.dual_graph import Floats
from binsum.quant.qat.student import Student
from binsum.quant.training import descend
from binsum.support.progress import ProgressCallback

WARMUP_STEPS = 20


@dataclass(frozen=True)
class Trainer:
    """Trains ``student`` in place. The training phases report their steps to ``advance``."""

    student: Student
    balancer: Balancer
    rng: np.random.Generator
    advance: ProgressCallback
    learning_rate_scale: float = 1.0

    @property
    def dataset(self) -> DistillationDataset:
        return self.balancer.dataset

    def run_steps(self, learning_rates: Floats) -> None:
        """Take one Adam step per learning rate, with a new optimizer state."""
        # Without a warm-up, Adam's first steps are too large, since its moments are still unknown.
        warmup = np.minimum((np.arange(len(learning_rates)) + 1) / WARMUP_STEPS, 1)
        rates = self.learning_rate_scale * learning_rates * warmup
        batches = self.dataset.iterate_batches(self.rng)
        descend(self.student.network, batches, self.dataset.loss, rates.tolist())
        self.balancer.record_steps(len(rates), self.student.network, self.rng)

    def prune_and_recenter(self, batch_count: int) -> None:
        self.student.prune_and_recenter(self.dataset.sample_batches(batch_count, self.rng)[0])
