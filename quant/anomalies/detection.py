"""The anomaly detection task: a design computes the residuals, then squares and sums them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from binsum.quant.accuracy import compute_decision_threshold
from binsum.quant.design import Design, DesignBuilder, Output
from binsum.quant.design.passes import add_score_offsets
from binsum.quant.evaluation.evaluator import Evaluator
from binsum.quant.graph.dual_graph import Floats, Network
from binsum.quant.problem import Rows
from binsum.quant.tasks import DataSplit, OutputScaling

DEFAULT_FALSE_POSITIVES = 0.01
MAX_VALIDATION_ROWS, MAX_SYNTHETIC_ANOMALIES, MAX_RESIDUAL_BITS = 20_000, 20_000, 7
# On a perturbed copy the threshold is higher, and a residual must still be able to exceed it.
PERTURBED_MARGIN = 1.25


class DetectionEvaluator(Evaluator):
    """Evaluates residuals, or their sum of squares, by the anomalies that they detect."""

    @property
    def class_count(self) -> int:
        return 2

    def to_logits(self, outputs: NDArray[Any]) -> Floats:
        """Return the decision threshold and the reconstruction error of each row."""
        assert self.false_positives is not None
        errors = _compute_errors(outputs)
        threshold = compute_decision_threshold(
            errors, self.class_probabilities[:, 0], self.false_positives
        )
        return np.stack([np.full(len(errors), threshold), errors], axis=1)

    def compute_deviations(self, expected: Floats, outputs: Floats) -> Floats:
        """Compare the decisions at the source model's threshold. One near it counts for less."""
        threshold = max(float(self.to_logits(self.source_outputs)[0, 0]), 1e-30)
        errors, other_errors = map(_compute_errors, (expected, outputs))
        differs = (errors > threshold) != (other_errors > threshold)
        return np.asarray(100 * differs * abs(errors - threshold) / (errors + threshold))


def _compute_errors(outputs: NDArray[Any]) -> Floats:
    return np.square(outputs).sum(axis=1) if outputs.shape[1] > 1 else outputs[:, 0]


@dataclass(frozen=True)
class AnomalyDetection:
    """The ``Task`` for a network whose outputs are an autoencoder's residuals."""

    classifier: ClassVar[bool] = False
    has_shared_output_scale: ClassVar[bool] = True
    # A normal row that saturates would be reported as an anomaly.
    initial_bits: ClassVar[int] = 7

    false_positives: float = DEFAULT_FALSE_POSITIVES

    def split_rows(self, rows: Rows, validation: Rows | None, seed: int) -> DataSplit:
        if validation is None:
            # The decision threshold depends on the rarest rows, so none is withheld from training.
            # The student is too small to memorize them, and never sees their labels.
            order = np.random.default_rng(seed).permutation(len(rows))
            validation = rows.take(order[:MAX_VALIDATION_ROWS])
        # With normal rows only, training would prune the paths that only anomalies activate.
        anomalies = create_synthetic_anomalies(rows.inputs)[: len(rows) // 2]
        return DataSplit(Rows(np.concatenate([rows.inputs, anomalies])), validation, may_leak=False)

    def create_evaluator(self, network: Network, rows: Rows) -> Evaluator:
        """Synthetic anomalies are added if ``rows`` have no labeled ones."""
        if needs_anomalies := rows.targets is None or not rows.targets.any():
            anomalies = create_synthetic_anomalies(rows.inputs)
            labels = np.repeat([0, 1], [len(rows), len(anomalies)])
            rows = Rows(np.concatenate([rows.inputs, anomalies]), labels)
        return DetectionEvaluator(
            rows,
            network(rows.inputs),
            classifier=True,
            false_positives=self.false_positives,
            has_synthetic_anomalies=needs_anomalies,
        )

    def fit_output_scaling(self, network: Network, inputs: NDArray[Any]) -> OutputScaling:
        residuals = network(inputs)
        count = residuals.shape[1]
        return OutputScaling(np.full(count, residuals.std(dtype=float) or 1), np.zeros(count))

    def calibrate_outputs(self, design: Design, inputs: NDArray[Any], expected: Floats) -> Design:
        """A detector makes no decision, and its user sets the threshold."""
        return design

    def add_output_stage(
        self, design: Design, get_evaluators: Callable[[], Sequence[Evaluator]]
    ) -> Design:
        evaluator, *copies = get_evaluators()
        residuals, is_normal = evaluator.source_outputs, evaluator.class_probabilities[:, 0] > 0
        thresholds, errors = evaluator.to_logits(residuals).T
        typical_residual = float(np.median(errors[is_normal]) / residuals.shape[1]) ** 0.5
        # A single residual must be able to exceed the decision threshold with a margin.
        limits = np.maximum(np.quantile(abs(residuals), 0.99, axis=0), 2 * thresholds[0] ** 0.5)
        for copy in copies:
            limits = limits.clip(
                PERTURBED_MARGIN * copy.to_logits(copy.source_outputs)[0, 0] ** 0.5
            )
        max_step = max(typical_residual / 2, 1.5 * limits.min() / 2**MAX_RESIDUAL_BITS)
        return add_sum_of_squares(design, max_step, limits)


def create_synthetic_anomalies(inputs: NDArray[Any]) -> NDArray[Any]:
    """Return copies of random rows in which up to half of the columns come from another row."""
    rng, count = np.random.default_rng(0), min(len(inputs), MAX_SYNTHETIC_ANOMALIES)
    rows, donors = inputs[rng.integers(len(inputs), size=(2, count))]
    draws = rng.random(rows.shape, np.float32)
    fractions = np.maximum(rng.random((count, 1)) / 2, draws.min(axis=1, keepdims=True))
    np.copyto(rows, donors, where=draws <= fractions)
    return np.asarray(rows)


def add_sum_of_squares(design: Design, max_step: float, limits: Floats) -> Design:
    """Round the outputs to steps of at most ``max_step``, clip near ``limits``, square and sum."""
    unit, offset, count = design.output.scales[0], design.output.offsets[0], len(limits)
    shift = int(np.log2(max(max_step / unit, 1)))
    step, rounding_offset = unit * 2**shift, round(offset / unit) + (1 << shift) // 2
    ends = 1 << np.ceil(np.log2(np.clip(limits / step, 2, 2**MAX_RESIDUAL_BITS))).astype(int)
    builder = DesignBuilder.from_design(add_score_offsets(design, [rounding_offset] * count))
    rounded = builder.add_requantize(builder.last_tensor, shifts=shift, lows=-ends, highs=ends - 1)
    squares = builder.add_table(rounded, -ends, (np.arange(-end, end) ** 2 for end in ends))
    builder.add_sum(squares, np.ones((count, 1), np.int64))
    return builder.build(Output(kind="values", names=("error",), scales=(step**2,), offsets=(0.0,)))
