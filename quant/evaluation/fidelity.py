"""The acceptance tests: what a design must keep of its source model, besides its accuracy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import hypot, log
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from binsum.quant.accuracy import Drop, compute_count_errors, compute_logit_slope
from binsum.quant.design import Design
from binsum.quant.evaluation.evaluator import Evaluator, Predictor, ScoredRows, predict_outputs
from binsum.quant.graph.dual_graph import Floats

# The points by which the drop on a perturbed copy may exceed the limit.
PERTURBATION_ALLOWANCE = 1.0
# The deviation in a segment of an input's range may exceed the limit by this many points, plus this
# many times the deviation on ordinary rows: far from the data, a network's small changes add up.
RANGE_ALLOWANCE, RANGE_FACTOR = 0.5, 6.0
# A segment passes in any case with this deviation plus the source model's instability. A class that
# the rows lack does not.
MIN_SEGMENT_ALLOWANCE = 8.0
# The relative standard error of a drop on perturbed synthetic rows, against real ones.
SYNTHETIC_RELATIVE_ERROR = 0.4
# Class rates and range deviations fail only by more than this many standard errors, since there
# are many of them. The rows on which the rates were calibrated allow less, except for
# the coarse scores of a design with a large drop.
RATE_STANDARD_ERRORS, RANGE_STANDARD_ERRORS = 3.0, 1.5
CALIBRATED_RATE_STANDARD_ERRORS_BY_DROP = {1.0: 1.5, 3.0: 2.5}
# At least this fraction of the drop that the shadow models confirm is counted. They share some of
# the source model's overfitting, but a design that loses more is worse than it, not only smoother.
CONFIRMED_FRACTION = 0.6
MAX_SLOPE_ERROR = 0.1


@dataclass(frozen=True)
class Fidelity:
    """A design's estimated ``drop`` on new rows, and its results in the other acceptance tests.

    ``range_drop`` is the lowest limit at which it passes the range test. ``violations`` has the
    tests that do not depend on the limit; a positive value fails. ``range_deviations`` has the
    deviation in the worst segment of each tested input, by its index.
    """

    drop: Drop
    perturbed_drops: Mapping[str, Drop] = field(default_factory=dict)
    range_drop: float = -np.inf
    violations: Mapping[str, float] = field(default_factory=dict)
    range_deviations: Mapping[int, float] = field(default_factory=dict)

    def compute_excesses(self, max_drop: float) -> dict[str, float]:
        """Return the points by which each test fails at ``max_drop``; 0 or less passes."""
        perturbed_limit = max_drop + PERTURBATION_ALLOWANCE
        return {
            "accuracy": self.drop.compute_excess(max_drop),
            **{
                f"robustness to {name}": drop.compute_excess(perturbed_limit)
                for name, drop in self.perturbed_drops.items()
            },
            "operating range": (self.range_drop - max(max_drop, 0)) / RANGE_FACTOR,
            **self.violations,
        }

    def list_failures(self, max_drop: float = 0.0) -> list[str]:
        """Return the other tests that fail relative to the drop, or to a higher ``max_drop``."""
        excesses = self.compute_excesses(max(self.drop.points + self.drop.get_margin(), max_drop))
        return [name for name, points in excesses.items() if points > 0 and name != "accuracy"]

    @property
    def effective_drop(self) -> float:
        """The drop, or the higher one relative to which the other properties hold."""
        perturbed = (each.points - PERTURBATION_ALLOWANCE for each in self.perturbed_drops.values())
        return max(
            self.drop.points, *perturbed, self.range_drop if self.range_drop > 0 else -np.inf
        )

    @property
    def has_violation(self) -> bool:
        return any(points > 0 for points in self.violations.values())


@dataclass(frozen=True)
class RangeRows:
    """Range-sweeping ``inputs``, the source model's outputs, and the row indices of each test."""

    inputs: Floats
    source_outputs: Floats
    segments: Sequence[NDArray[np.intp]]
    absent_classes: Sequence[NDArray[np.intp]]
    instability: float
    input_indices: Sequence[int]


@dataclass(frozen=True, kw_only=True)
class AcceptanceTests:
    """No design is trained on these rows, except for ``calibration_rows``.

    The drop is ``counted_fraction`` of that on ``clean``, and at least that on ``held_out``.
    If the ``perturbed`` rows are copies of other rows, ``unperturbed``, it is the rise that counts.
    ``consensus`` has the rows of ``clean`` with the shadow models' labels, which limit the
    reduction.
    """

    validation: Evaluator
    clean: Evaluator
    perturbed: Mapping[str, Evaluator]
    unperturbed: Evaluator | None = None
    range_rows: RangeRows | None
    calibration_rows: ScoredRows
    held_out: Evaluator | None = None
    counted_fraction: float = 1.0
    consensus: Evaluator | None = None
    max_disagreement: float | None = None

    def remove_corrections(self) -> Self:
        """Return the tests for a rounded source model, which keeps its leakage and overfitting."""
        clean, *perturbed = (
            replace(each, bias_correction=(0.0, 0.0))
            for each in (self.clean, *self.perturbed.values())
        )
        copies = dict(zip(self.perturbed, perturbed, strict=True))
        return replace(self, clean=clean, perturbed=copies, counted_fraction=1.0, consensus=None)

    def estimate_drop(self, model: Predictor) -> Drop:
        """Return only the drop, which is much faster than all tests."""
        return self._correct_drop(model(self.clean.rows.inputs), model)

    def run(self, design: Design) -> Fidelity:
        model = partial(predict_outputs, design)
        outputs = model(self.clean.rows.inputs)
        drop = self._correct_drop(outputs, model)
        perturbed_drops = {
            name: each.evaluate_model(model) for name, each in self.perturbed.items()
        }
        if self.unperturbed and perturbed_drops:
            correction = self.unperturbed.evaluate_model(model).points - drop.points
            for name, (points, error, row_weight) in perturbed_drops.items():
                points -= correction
                perturbed_drops[name] = Drop(
                    points, hypot(error, SYNTHETIC_RELATIVE_ERROR * points), row_weight
                )
        range_drop, range_deviations = self._run_range_test(model, outputs)
        return Fidelity(
            drop,
            perturbed_drops,
            range_drop,
            self._measure_violations(design, outputs, drop),
            range_deviations,
        )

    def _correct_drop(self, clean_outputs: Floats, model: Predictor) -> Drop:
        raw_drop, fraction = self.clean.measure_drop(clean_outputs), self.counted_fraction
        if self.consensus and raw_drop.points > 0:
            confirmed = self.consensus.measure_drop(clean_outputs).points / raw_drop.points
            fraction = max(fraction, min(CONFIRMED_FRACTION * confirmed, 1))
        drop = raw_drop._replace(points=fraction * raw_drop.points, error=fraction * raw_drop.error)
        return max(drop, self.held_out.evaluate_model(model)) if self.held_out else drop

    def _run_range_test(
        self, model: Predictor, clean_outputs: Floats
    ) -> tuple[float, dict[int, float]]:
        if not (rows := self.range_rows):
            return -np.inf, {}
        deviations = self.validation.compute_deviations(rows.source_outputs, model(rows.inputs))
        usual = self.validation.compute_deviations(self.clean.source_outputs, clean_outputs).mean()

        def measure_worst(groups: Sequence[NDArray[np.intp]]) -> float:
            drops = (Drop.from_losses(deviations[indices]) for indices in groups)
            return max(
                (drop.points - RANGE_STANDARD_ERRORS * drop.error for drop in drops),
                default=-np.inf,
            )

        allowance = RANGE_ALLOWANCE + RANGE_FACTOR * float(usual)
        worst = measure_worst(rows.segments)
        margin = MIN_SEGMENT_ALLOWANCE + rows.instability - worst
        segment_drop = min(worst - allowance, -margin if margin >= 0 else np.inf)
        means = (float(deviations[indices].mean()) for indices in rows.segments)
        by_input = dict(sorted(zip(rows.input_indices, means, strict=True)))
        return max(segment_drop, measure_worst(rows.absent_classes) - allowance), by_input

    def _measure_violations(
        self, design: Design, clean_outputs: Floats, drop: Drop
    ) -> dict[str, float]:
        if design.output.kind == "values":
            return {}
        validation, violations = self.validation, {}
        expected = validation.source_outputs
        outputs = predict_outputs(design, validation.rows.inputs)
        # At a given false positive rate, each model has its own threshold.
        if validation.false_positives is None:
            inputs, source_outputs = self.calibration_rows
            counts = CALIBRATED_RATE_STANDARD_ERRORS_BY_DROP
            error_count = float(np.interp(drop.points, list(counts), list(counts.values())))
            violations["operating point"] = max(
                _measure_rate_excess(expected, outputs, RATE_STANDARD_ERRORS),
                _measure_rate_excess(source_outputs, predict_outputs(design, inputs), error_count),
            )
        pairs = (expected, outputs), (self.clean.source_outputs, clean_outputs)
        if design.output.kind == "scores":
            slope = compute_logit_slope(*map(np.concatenate, zip(*pairs, strict=True)))
            violations["score slope"] = 100 * (abs(slope - 1) - MAX_SLOPE_ERROR)
        # A margin in these does not shrink with the area, and must not steer the search.
        violations = {name: points for name, points in violations.items() if points > 0}
        if (limit := self.max_disagreement) is not None:
            rate = max(
                Drop.from_losses(100.0 * (a.argmax(axis=1) != b.argmax(axis=1))) for a, b in pairs
            )
            # A ratio rises with the cost weight about as fast as a drop does.
            violations["--max-disagreement"] = log(1 + rate.compute_excess(limit) / (limit + 0.1))
        return violations


def _measure_rate_excess(
    expected: NDArray[Any], outputs: NDArray[Any], error_count: float
) -> float:
    """Return the points by which a class's rate differs beyond ``error_count`` standard errors."""
    source_counts, counts = (
        np.bincount(each.argmax(axis=1), minlength=expected.shape[1])
        for each in (expected, outputs)
    )
    excesses = abs(counts - source_counts) - error_count * compute_count_errors(source_counts)
    return 100 * float(excesses.max()) / len(expected)
