"""The immutable inputs of every quantization method."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binsum.quant.contrasting import Contrasting
from binsum.quant.cost_model import CostModel
from binsum.quant.data.operating_range import find_used_fields
from binsum.quant.data.spans import find_channels, measure_spans
from binsum.quant.design import Field
from binsum.quant.distillation.augmentation import Augmenter
from binsum.quant.evaluation.evaluator import Evaluator, ScoredRows
from binsum.quant.evaluation.input_space import InputSpace
from binsum.quant.evaluation.neighborhood import Neighborhoods
from binsum.quant.evaluation.perturbation import (
    create_domain,
    perturb_evaluator,
    select_perturbations,
)
from binsum.quant.evaluation.range_sweep import create_range_sweep
from binsum.quant.graph.dependence import remove_unused_weights
from binsum.quant.graph.dual_graph import Floats
from binsum.quant.graph.layers import LayeredNetwork
from binsum.quant.problem import Problem, Rows, concatenate_rows
from binsum.quant.qat.input_windows import Coverage
from binsum.quant.settings import Settings
from binsum.quant.tasks import DataSplit, OutputScaling, Task
from binsum.quant.training import BATCH_ROWS
from binsum.support.progress import show_progress

MAX_CALIBRATION_ROWS, MAX_CALIBRATION_VALUES = 4096, 1 << 22
# Synthetic rows are fewer where they would have more values than this.
MAX_PERTURBED_ROWS, MAX_SYNTHETIC_VALUES = 8192, 1 << 23


@dataclass(frozen=True, kw_only=True)
class QuantizationContext:
    """The source model, its data and its ports. It holds no state of any method.

    ``problem.rows`` are the training rows. The cached properties are deterministic functions of the
    fields.
    """

    problem: Problem
    input_fields: tuple[Field, ...]
    data: DataSplit
    task: Task
    settings: Settings
    cost_model: CostModel

    @property
    def network(self) -> LayeredNetwork:
        return self.problem.network

    @cached_property
    def calibration_inputs(self) -> NDArray[Any]:
        """A random sample of the training inputs, from which ranges are calibrated."""
        rows = self.data.training
        return rows.inputs[self.create_rng().permutation(len(rows))[:MAX_CALIBRATION_ROWS]]

    @cached_property
    def output_scaling(self) -> OutputScaling:
        return self.task.fit_output_scaling(self.network, self.calibration_inputs)

    @cached_property
    def validation_evaluator(self) -> Evaluator:
        return self.create_evaluator(self.data.validation)

    @cached_property
    def constrained_network(self) -> LayeredNetwork:
        """The source network, pruned to ``settings.max_inputs`` and ``settings.max_fan_in``.

        It is the one that a design follows through the operating range.
        """
        max_inputs, max_fan_in = self.settings.max_inputs, self.settings.max_fan_in
        network = remove_unused_weights(
            self.network, find_used_fields(self.network, self.input_fields)
        )
        if max_inputs is None and max_fan_in is None:
            return network
        pruner = self.create_pruner()
        if max_inputs is not None:
            with show_progress(f"Pruning to {max_inputs} inputs"):
                network = pruner.to_count("inputs", max_inputs, start=network, rounds=6)
        if max_fan_in is not None:
            with show_progress(f"Pruning to a fan-in of {max_fan_in}"):
                network = pruner.to_fan_in(max_fan_in, start=network, rounds=8)
        return network

    @cached_property
    def input_space(self) -> InputSpace:
        rows = concatenate_rows(self.data.training, self.data.validation)
        rng = self.create_rng()
        sample = self.calibration_inputs
        domain = create_domain(
            self.input_fields, measure_spans(rows.inputs, find_channels(self.problem))
        )
        is_used = find_used_fields(self.network, self.input_fields)
        evaluator = self.validation_evaluator
        return InputSpace(
            domain,
            is_used,
            Neighborhoods(sample.astype(np.float32), domain.spans),
            select_perturbations(
                evaluator.sample_rows(self._limit_row_count(MAX_CALIBRATION_ROWS), rng),
                self.network,
                domain,
                rng,
            ),
            create_range_sweep(
                self.constrained_network, domain, is_used, sample, evaluator.compute_deviations, rng
            ),
        )

    @cached_property
    def coverage(self) -> Coverage:
        inputs, rng, space = self.calibration_inputs, self.create_rng(), self.input_space
        rows = inputs[np.arange(self._limit_row_count(MAX_CALIBRATION_ROWS)) % len(inputs)].astype(
            np.float32
        )
        for batch in rows.reshape(-1, BATCH_ROWS, rows.shape[1]):
            # The first augmentation only varies rows within their spans.
            for synthetic, transform, _ in Augmenter(space, inputs).list_augmentations()[1:]:
                batch[synthetic] = transform(batch[synthetic], rng)
        compute_deviations = self.validation_evaluator.compute_deviations
        limits = space.sweep.find_saturation_limits(
            self.constrained_network, inputs, compute_deviations, rng
        )
        return Coverage(rng.permutation(rows), limits)

    @cached_property
    def calibration_rows(self) -> ScoredRows:
        """The rows on which a design's outputs are calibrated. If few, synthetic ones are added."""
        inputs, rng = self.data.training.inputs, self.create_rng()
        max_count = max(MAX_CALIBRATION_VALUES // inputs.shape[1], MAX_CALIBRATION_ROWS)
        inputs = inputs[
            np.sort(rng.permutation(len(inputs))[: min(max_count, 5 * MAX_CALIBRATION_ROWS)])
        ]
        if (missing := self._limit_row_count(MAX_CALIBRATION_ROWS) - len(inputs)) > 0:
            inputs = np.concatenate([inputs, self.create_synthetic_rows(inputs, missing, rng)])
        return ScoredRows(inputs, self.network(inputs))

    @cached_property
    def perturbed_evaluators(self) -> list[Evaluator]:
        """The evaluators of the validation rows' perturbed copies."""
        return list(self.perturb_evaluator(self.validation_evaluator, self.create_rng()).values())

    def perturb_evaluator(
        self, evaluator: Evaluator, rng: np.random.Generator
    ) -> dict[str, Evaluator]:
        """Return, by name, the evaluator of each perturbed copy of a sample of its rows."""
        space = self.input_space
        sample = evaluator.sample_rows(self._limit_row_count(MAX_PERTURBED_ROWS), rng)
        return {
            perturbation.name: perturb_evaluator(
                sample, self.network, space.domain, perturbation, rng
            )
            for perturbation in space.perturbations
        }

    def create_synthetic_rows(
        self, inputs: NDArray[Any], count: int, rng: np.random.Generator, strength: float = 1.0
    ) -> Floats:
        """Return ``count`` rows that resemble new rows near ``inputs``, rounded to the port."""
        space = self.input_space
        indices = rng.permutation(max(count, len(inputs)))[:count] % len(inputs)
        return space.domain.round_rows(
            space.neighborhoods.move_rows(inputs[indices], rng, strength)
        )

    def create_evaluator(self, rows: Rows) -> Evaluator:
        return self.task.create_evaluator(self.network, rows)

    def create_pruner(self) -> Contrasting:
        rows, seed = self.data.training, self.settings.seed
        return Contrasting(self.network, rows, self.task.classifier, seed=seed)

    def create_rng(self, stream: int = 0) -> np.random.Generator:
        """Return a new generator that depends only on the seed and ``stream``."""
        return np.random.default_rng([self.settings.seed, stream])

    def _limit_row_count(self, count: int) -> int:
        """Return at most ``count`` rows, in whole batches."""
        return min(
            count, BATCH_ROWS * max(MAX_SYNTHETIC_VALUES // (BATCH_ROWS * self.network.inputs), 2)
        )


def create_context(
    problem: Problem,
    input_fields: tuple[Field, ...],
    validation: Rows | None,
    *,
    task: Task,
    settings: Settings,
    cost_model: CostModel,
) -> QuantizationContext:
    """Without ``validation``, the task takes validation rows from ``problem.rows``."""
    data = task.split_rows(problem.rows, validation, settings.seed)
    return QuantizationContext(
        problem=replace(problem, rows=data.training),
        input_fields=input_fields,
        data=data,
        task=task,
        settings=replace(settings, budget=settings.budget.scale_to_network(problem.network)),
        cost_model=cost_model,
    )
