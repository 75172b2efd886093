"""Cost-aware pruning: weights that reduce the loss by less than their area cost decay to zero."""

import numpy as np

from binsum.quant.cost_model import AddendCosts
from binsum.quant.graph.dual_graph import Floats
from binsum.quant.qat.addends import NoiseSource
from binsum.quant.qat.trainer import Trainer

LEARNING_RATE, FINAL_LEARNING_RATE = 4e-3, 6e-4
STEPS_PER_ROUND = 400
# A weight is pruned when its signal-to-noise ratio is below these, after a round and at the end.
MIN_SIGNAL_TO_NOISE, FINAL_MIN_SIGNAL_TO_NOISE = 0.1, 0.3
RECENTERING_BATCHES = 8


def prune_student(trainer: Trainer, costs: AddendCosts, *, steps: int, ramp: float = 1.0) -> None:
    """Train at a constant rate while the penalty rises from ``costs / ramp`` to ``costs``."""
    round_count = max(round(steps / STEPS_PER_ROUND), 1)
    for factor in np.geomspace(1 / ramp, 1, round_count + 1)[1:]:
        _run_round(trainer, costs.scale_by(factor), np.full(steps // round_count, LEARNING_RATE))
        trainer.advance(steps / round_count)


def anneal_student(trainer: Trainer, costs: AddendCosts, *, steps: int) -> None:
    """Train with a decaying learning rate, then prune the weights that do not justify a digit."""
    round_count = max(round(steps / STEPS_PER_ROUND), 1)
    schedule = np.linspace(LEARNING_RATE, FINAL_LEARNING_RATE, steps)
    for learning_rates in np.array_split(schedule, round_count):
        _run_round(trainer, costs, learning_rates)
        trainer.advance(len(learning_rates))
    _remove_weak_addends(trainer, FINAL_MIN_SIGNAL_TO_NOISE)


def _run_round(trainer: Trainer, costs: AddendCosts, learning_rates: Floats) -> None:
    trainer.student.set_cost_penalty(costs, NoiseSource(trainer.rng))
    trainer.run_steps(learning_rates)
    trainer.student.set_cost_penalty(costs)
    _remove_weak_addends(trainer, MIN_SIGNAL_TO_NOISE)


def _remove_weak_addends(trainer: Trainer, min_signal_to_noise: float) -> None:
    for addends in trainer.student.layers:
        addends.keep_addends(addends.signal_to_noise >= min_signal_to_noise)
    trainer.prune_and_recenter(RECENTERING_BATCHES)
