"""Contrasting (iterative pruning): pruning steps that alternate with fine-tuning."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from binsum.quant.accuracy import compute_class_weights, compute_drop
from binsum.quant.cutting import (
    Method,
    find_live_signals,
    prune_signals,
    prune_weights,
    remove_dead_neurons,
)
from binsum.quant.graph.dual_graph import Network
from binsum.quant.graph.layers import LayeredNetwork, check_dense
from binsum.quant.graph.losses import create_loss
from binsum.quant.moments import check_rows
from binsum.quant.problem import Rows
from binsum.quant.training import compute_distillation_targets, retrain
from binsum.support.choices import check_choice
from binsum.support.errors import BinsumError

Part = Literal["weights", "neurons", "inputs"]

MAX_CALIBRATION_ROWS = 4096
INITIAL_PRUNE_FRACTION, MIN_PRUNE_FRACTION = 0.4, 0.04
# An unregularized refit yields large weights that cancel, and such a network fine-tunes poorly.
DAMPING = 0.3


def size(network: Network, part: Part) -> int:
    """Count the nonzero weights, or the hidden neurons or inputs that the output depends on."""
    network = LayeredNetwork.from_graph(network)
    if part == "weights":
        return sum(int(np.count_nonzero(layer.adder.weights)) for layer in network.layers)
    live = find_live_signals(network)
    return sum(int(mask.sum()) for mask in (live[:1] if part == "inputs" else live[1:-1]))


@dataclass
class Contrasting:
    """Prunes copies of the layered network ``original``, which is their distillation teacher.

    Each pruning step is followed by ``steps`` steps of fine-tuning on ``rows``, which need no
    labels, with the pruned weights fixed at zero. ``on_prune`` is called with the network after
    each pruning step.
    """

    original: Network
    rows: Rows
    classifier: bool
    method: Method = "selection"
    steps: int = 300
    seed: int = 0
    on_prune: Callable[[LayeredNetwork], object] | None = None

    def __post_init__(self) -> None:
        check_choice("method", self.method, Method)
        check_dense(self.original, "Contrasting")
        check_rows(self.rows.inputs, self.original.inputs)
        self._loss = create_loss(classifier=self.classifier)
        self._generator = np.random.default_rng(self.seed)
        self._targets = compute_distillation_targets(
            self.original, self.rows, classifier=self.classifier
        )
        self._row_weights = np.ones(len(self.rows))
        if self.classifier:
            # Half of the sample weight is class-balanced, so that pruning preserves rare classes.
            self._row_weights += compute_class_weights(self._targets.argmax(axis=1))
            self._targets *= self._row_weights[:, None] / 2
        self._row_weights /= self._row_weights.sum()

    def to_count(
        self, part: Part, count: int, *, start: Network | None = None, rounds: int = 3
    ) -> LayeredNetwork:
        """Prune to at most ``count`` weights, hidden neurons or inputs, in ``rounds`` steps.

        Like the other methods, this prunes ``start``, by default the original.
        """
        check_choice("part", part, Part)
        network = self._get_initial_network(start)
        min_count = len(network.layers) - 1 if part == "neurons" else 1
        for target_count in _make_pruning_schedule(
            part, size(network, part), count, min_count, rounds
        ):
            network = self._prune_and_fine_tune(network, part, target_count)
        return network

    def to_fan_in(
        self, fan_in: int, *, start: Network | None = None, rounds: int = 3
    ) -> LayeredNetwork:
        """Prune to at most ``fan_in`` inputs per neuron. A product counts as one input."""
        network = self._get_initial_network(start)
        max_fan_in = max(
            np.count_nonzero(layer.adder.weights, axis=0).max() for layer in network.layers
        )
        for target_fan_in in _make_pruning_schedule(
            "inputs per neuron", int(max_fan_in), fan_in, 1, rounds
        ):
            network = self._prune_and_fine_tune(network, "weights", None, target_fan_in)
        return network

    def to_accuracy(
        self,
        part: Part,
        held_out: Rows,
        max_drop: float = 1.0,
        *,
        start: Network | None = None,
        reference: Network | None = None,
    ) -> LayeredNetwork:
        """Prune as far as the drop on ``held_out`` stays within ``max_drop`` points.

        A step that exceeds ``max_drop`` is reverted, and the next one removes half as much. If no
        step is accepted, the result is unpruned. The drop is measured against ``reference``, by
        default the original.
        """
        check_choice("part", part, Part)
        check_rows(held_out.inputs, self.original.inputs)
        network, fraction = self._get_initial_network(start), INITIAL_PRUNE_FRACTION
        min_count = len(network.layers) - 1 if part == "neurons" else 1
        reference_outputs = (reference or self.original)(held_out.inputs)
        while fraction >= MIN_PRUNE_FRACTION and (count := size(network, part)) > min_count:
            removed_count = min(max(round(fraction * count), 1), count - min_count)
            pruned = self._prune_and_fine_tune(network, part, count - removed_count)
            pruned_outputs = pruned(held_out.inputs)
            if (
                compute_drop(
                    reference_outputs, pruned_outputs, held_out.targets, classifier=self.classifier
                ).points
                <= max_drop
            ):
                network = pruned
            else:
                fraction = removed_count / count / 2 if removed_count > 1 else 0
        return network

    def shrink(self, weights: int, *, start: Network | None = None) -> LayeredNetwork:
        """Quickly prune a large network to at most ``weights`` nonzero weights.

        Structured pruning of neurons comes first, since it makes all later steps cheaper, until
        about ``2 * weights`` weights remain. Unstructured pruning removes the rest.
        """
        network = self._get_initial_network(start)
        while (weight_count := size(network, "weights")) > 2.5 * weights > 0:
            neuron_count = size(network, "neurons")
            target_count = int(neuron_count * max((2 * weights / weight_count) ** 0.8, 0.25))
            if target_count < 8 * (len(network.layers) - 1) or not target_count:
                break
            network = self._prune_and_fine_tune(network, "neurons", target_count)
        return self.to_count("weights", weights, start=network, rounds=1)

    def fine_tune(self, network: Network, steps: int) -> LayeredNetwork:
        """Return a copy of ``network`` after ``steps`` steps of fine-tuning by distillation."""
        inputs, seed = self.rows.inputs, int(self._generator.integers(2**32))
        return retrain(
            network, inputs, self._targets, classifier=self.classifier, steps=steps, seed=seed
        )

    def _get_initial_network(self, start: Network | None) -> LayeredNetwork:
        return remove_dead_neurons(LayeredNetwork.from_graph(start or self.original))

    def _prune_and_fine_tune(
        self, network: LayeredNetwork, part: Part, count: int | None, fan_in: int | None = None
    ) -> LayeredNetwork:
        inputs, damping = self.rows.inputs, DAMPING if self.steps else DAMPING / 30
        if len(inputs) > MAX_CALIBRATION_ROWS:
            inputs = inputs[
                self._generator.choice(len(inputs), MAX_CALIBRATION_ROWS, False, self._row_weights)
            ]
        prune: Callable[..., LayeredNetwork] = (
            partial(prune_weights, fan_in=fan_in)
            if part == "weights"
            else partial(prune_signals, hidden=part == "neurons")
        )
        network = prune(
            network, inputs, self._loss, count=count, method=self.method, damping=damping
        )
        if self.steps:
            network = self.fine_tune(network, self.steps)
        if self.on_prune:
            self.on_prune(network)
        return network


def _make_pruning_schedule(
    name: str, initial_count: int, count: int, min_count: int, rounds: int
) -> list[int]:
    """Return counts that decrease geometrically from ``initial_count`` to ``count``."""
    if count < min_count:
        raise BinsumError(f"The number of {name} must be at least {min_count}, not {count}.")
    if initial_count <= count:
        return []
    counts = np.geomspace(initial_count, count, max(rounds, 1) + 1).round()
    return sorted(
        {int(step_count) for step_count in counts if step_count < initial_count}, reverse=True
    )
