"""Extra training rows for the perturbations and range segments on which a student falls behind.

Each is a *group* of rows with a limit on its drop. A group's share of the training rows rises while
its drop is above the limit, like a Lagrange multiplier. That costs far less area than a lower cost
weight, which would improve all groups alike.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from binsum.quant.distillation.dataset import Batch, DistillationDataset
from binsum.quant.graph.dual_graph import Floats, Network

STEPS_PER_UPDATE, MAX_NEW_BATCHES = 250, 32
MIN_FACTOR, MAX_FACTOR, MAX_MULTIPLIER = 0.7, 2.5, 200
# The extra rows are at most this many times as many as the dataset's own.
MAX_EXTRA_RATIO = 1.5
# Training aims at this fraction of a group's allowance, which leaves room for binarization. Each
# level of strictness applies it once more.
TARGET_FRACTION = 0.7
INHERITED_FRACTION = 0.5


class RowGroups(NamedTuple):
    """``shares`` has each group's fraction of the dataset.

    ``measure_excesses`` gives each group's violation of a fraction of its allowance, in units that
    warrant ``e`` times as many rows. ``create_batch`` makes a row of each given group.
    """

    shares: Floats
    measure_excesses: Callable[[Network, float], Floats]
    create_batch: Callable[[NDArray[np.intp], np.random.Generator], Batch]


@dataclass
class Balancer:
    """Maintains ``dataset``, which is ``base_dataset`` and the extra rows, for one student.

    A group has ``multipliers`` times its usual rows. They never fall below ``min_multipliers``,
    which protects what earlier students lost before they could react: pruning is irreversible.
    """

    base_dataset: DistillationDataset
    groups: RowGroups
    strictness: int = 0
    min_multipliers: Floats | float = 1.0

    def __post_init__(self) -> None:
        self.dataset = self.base_dataset
        self.multipliers: Floats = np.ones(len(self.groups.shares)) * self.min_multipliers
        self._pending_steps = 0

    def create_successor(self, strictness: int) -> Balancer:
        """Return the balancer for the next student of a search."""
        floors = np.maximum(INHERITED_FRACTION * self.multipliers, 1)
        return Balancer(self.base_dataset, self.groups, strictness, floors)

    def record_steps(self, step_count: int, network: Network, rng: np.random.Generator) -> None:
        """Update the extra rows, if ``network`` has been trained for enough steps."""
        self._pending_steps += step_count
        if self._pending_steps < STEPS_PER_UPDATE or not len(self.multipliers):
            return
        self._pending_steps = 0
        logarithms = self.groups.measure_excesses(
            network, TARGET_FRACTION ** (1 + self.strictness)
        ).clip(*np.log([MIN_FACTOR, MAX_FACTOR]))
        self.multipliers = (self.multipliers * np.exp(logarithms)).clip(
            self.min_multipliers, MAX_MULTIPLIER
        )
        shares, base = self.groups.shares * (self.multipliers - 1), self.base_dataset.batches
        ratio, batch_size = min(shares.sum(), MAX_EXTRA_RATIO), len(base[0][0])
        extra = [
            self.groups.create_batch(
                rng.choice(len(shares), batch_size, p=shares / shares.sum()), rng
            )
            for _ in range(min(round(ratio * STEPS_PER_UPDATE), MAX_NEW_BATCHES))
        ]
        repeated = [
            extra[index % len(extra)] for index in range(round(ratio * len(base)) * bool(extra))
        ]
        self.dataset = replace(self.base_dataset, batches=[*base, *repeated])
