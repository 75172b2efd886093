"""A student's training rows in a context: the dataset, and the groups that are balanced."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binsum.quant.accuracy import compute_regrets
from binsum.quant.context import QuantizationContext
from binsum.quant.distillation.augmentation import PERTURBED_ROWS, SWEPT_ROWS, Augmenter
from binsum.quant.distillation.balancing import RowGroups
from binsum.quant.distillation.dataset import Batch, DistillationDataset, create_dataset
from binsum.quant.distillation.teacher import Teacher
from binsum.quant.evaluation.fidelity import (
    MIN_SEGMENT_ALLOWANCE,
    PERTURBATION_ALLOWANCE,
    RANGE_ALLOWANCE,
    RANGE_FACTOR,
)
from binsum.quant.graph.dual_graph import Floats, Network
from binsum.quant.graph.layers import LayeredNetwork
from binsum.quant.graph.losses import softmax
from binsum.quant.training import BATCH_ROWS, get_batch_size
from binsum.support.progress import show_progress

PROBE_BATCHES, PROBE_ROWS_PER_SEGMENT, MAX_BALANCED_SEGMENTS = 6, 48, 192
# The violation of a perturbation's limit, in points, that warrants e times as many rows.
PERTURBATION_UNIT = 1.5


@dataclass(frozen=True)
class TrainingRows:
    """Rows that ``teacher`` labels, encoded for the model in training.

    The groups' limits are relative to the student's own drop on ordinary rows.
    Without ``is_balanced``, the dataset itself has more synthetic rows.
    """

    context: QuantizationContext
    encode_inputs: Callable[[Floats], NDArray[Any]]
    teacher: Teacher
    is_balanced: bool = True

    def create_dataset(self, batch_count: int) -> DistillationDataset:
        context, scaling = self.context, self.context.output_scaling
        rows, classifier = context.data.training, context.task.classifier
        if context.settings.max_disagreement is not None:
            rows = replace(rows, targets=None)
        elif not classifier and rows.targets is not None:
            rows = replace(rows, targets=(rows.targets - scaling.offsets) / scaling.scales)
        with show_progress("Generating the distillation dataset"):
            return create_dataset(
                self._teacher_network,
                self._range_network,
                rows,
                self._augmenter.list_augmentations(),
                self.encode_inputs,
                classifier=classifier,
                batch_count=batch_count,
                batch_size=get_batch_size(self.context.network.pixels),
                seed=context.settings.seed,
            )

    def create_groups(self) -> RowGroups:
        """Return a group for each perturbation, then for each of the most sensitive segments."""
        space = self.context.input_space
        count = len(space.perturbations)
        segment_shares = SWEPT_ROWS * space.sweep.probabilities[: self._segment_count]
        shares = np.concatenate([np.full(count, PERTURBED_ROWS / max(count, 1)), segment_shares])
        return RowGroups(shares / BATCH_ROWS, self._measure_excesses, self._create_batch)

    @cached_property
    def _augmenter(self) -> Augmenter:
        context = self.context
        return Augmenter(
            context.input_space,
            context.data.training.inputs,
            self.teacher.image_layout,
            self.is_balanced,
        )

    @cached_property
    def _source_network(self) -> LayeredNetwork:
        return self.context.output_scaling.normalize_network(self.context.network)

    @cached_property
    def _range_network(self) -> LayeredNetwork:
        return self.context.output_scaling.normalize_network(self.context.constrained_network)

    @cached_property
    def _teacher_network(self) -> LayeredNetwork:
        context, scaling = self.context, self.context.output_scaling
        if context.task.classifier:  # Each teacher has its own temperature.
            scaling = context.task.fit_output_scaling(
                self.teacher.network, context.calibration_inputs
            )
        return scaling.normalize_network(self.teacher.network)

    @property
    def _segment_count(self) -> int:
        max_count = (
            MAX_BALANCED_SEGMENTS * get_batch_size(self.context.network.pixels) // BATCH_ROWS
        )
        return min(len(self.context.input_space.sweep.segments), max_count)

    def _create_batch(self, groups: NDArray[np.intp], rng: np.random.Generator) -> Batch:
        space, inputs = self.context.input_space, self.context.data.training.inputs
        rows = inputs[rng.integers(len(inputs), size=len(groups))].astype(np.float32)
        count = len(space.perturbations)
        rows[::2] = self._augmenter.vary_rows(rows[::2], rng)
        swept, perturbed = rows[groups >= count], rows[groups < count]
        swept = space.sweep.sweep_rows(swept, groups[groups >= count] - count, rng)
        perturbed = self._augmenter.perturb_rows(perturbed, rng, groups[groups < count])
        parts = (self._range_network, swept), (self._teacher_network, perturbed)
        targets = np.concatenate(
            [model(part) for model, part in parts if len(part)], dtype=np.float32
        )
        targets = softmax(targets) if self.context.task.classifier else targets
        return self.encode_inputs(np.concatenate([swept, perturbed])), np.asfortranarray(targets)

    @cached_property
    def _perturbation_probes(self) -> tuple[Floats, list[tuple[Floats, Floats]]]:
        """The teacher's outputs for some rows, and each copy's signals and source outputs."""
        space, rng = self.context.input_space, self.context.create_rng()
        inputs = self.context.calibration_rows.inputs
        rows = rng.permutation(inputs)[
            : PROBE_BATCHES * get_batch_size(self.context.network.pixels)
        ]
        copies = [
            rows,
            *(space.domain.perturb_rows(rows, each, rng) for each in space.perturbations),
        ]
        copies = list(map(space.domain.round_rows, copies))
        probes = [(self.encode_inputs(each), self._source_network(each)) for each in copies]
        return self._teacher_network(copies[0]), probes

    @cached_property
    def _range_probe(self) -> tuple[Floats, Floats]:
        context, rng = self.context, self.context.create_rng()
        segments = np.arange(self._segment_count).repeat(PROBE_ROWS_PER_SEGMENT)
        inputs = context.calibration_inputs
        rows = inputs[rng.integers(len(inputs), size=len(segments))]
        rows = context.input_space.sweep.sweep_rows(rows, segments, rng)
        return self.encode_inputs(rows), self._range_network(rows)

    def _measure_excesses(self, student: Network, fraction: float) -> Floats:
        labels, probes = self._perturbation_probes
        pairs = [(source, student(signals)) for signals, source in probes]
        clean, *perturbed = (self._measure_drop(labels, *pair) for pair in pairs)
        allowed = clean + fraction * PERTURBATION_ALLOWANCE
        excesses: Floats = (np.array(perturbed) - allowed) / PERTURBATION_UNIT
        if not self._segment_count:
            return excesses
        (signals, source) = self._range_probe
        usual = float(self._compute_deviations(*pairs[0]).mean())
        min_allowance = MIN_SEGMENT_ALLOWANCE + self.context.input_space.sweep.instability
        allowed = fraction * max(RANGE_ALLOWANCE + (1 + RANGE_FACTOR) * usual, min_allowance)
        deviations = self._compute_deviations(source, student(signals)).reshape(
            self._segment_count, -1
        )
        return np.concatenate([excesses, deviations.mean(axis=1) / allowed - 1])

    def _compute_deviations(self, source: Floats, outputs: Floats) -> Floats:
        context = self.context
        return context.validation_evaluator.compute_deviations(
            *map(context.output_scaling.denormalize_outputs, (source, outputs))
        )

    def _measure_drop(self, labels: Floats, source: Floats, outputs: Floats) -> float:
        """Return the drop against ``source``, with the teacher's unperturbed ``labels``."""
        context = self.context
        if context.task.classifier:
            return float(
                (compute_regrets(labels, outputs) - compute_regrets(labels, source)).mean()
            )
        if not context.validation_evaluator.classifier:
            return 100 * float((np.square(outputs - labels) - np.square(source - labels)).mean())
        # A detector's residuals change with a perturbation, so the labels do not apply to a copy.
        return float(self._compute_deviations(source, outputs).mean())
