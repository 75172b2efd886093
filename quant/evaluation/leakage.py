"""How the source model would do on rows that it was not trained on, as shadow models show it.

A shadow model has the source model's architecture, and is trained from random weights until it
fits its rows as well as the source model does. It then overfits about as much, provided that the
source model was trained on those rows and no others.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from binsum.quant.evaluation.evaluator import Evaluator
from binsum.quant.graph.dual_graph import Floats, Network
from binsum.quant.graph.layers import LayeredNetwork
from binsum.quant.graph.losses import softmax
from binsum.quant.problem import Rows, concatenate_rows
from binsum.quant.training import retrain, scale_step_count

SHADOW_STEPS, SHADOW_LEARNING_RATE = (100, 250, 600, 1500, 4000), 1e-2
# A shadow model fits as well as the source model if its loss is at most this many times as high.
EQUAL_LOSS_RATIO, ERROR_RATE_FLOOR = 1.05, 0.1
MAX_SAMPLED_ROWS = 20_000
# Further folds are held out until the overconfidence is measured on this many rows.
MIN_HELD_OUT_ROWS, FOLD_COUNT = 1000, 3
# The source model's disagreement with shadow models, relative to theirs with each other, up to
# which it counts as one of them, and from which it is taken to know more rows than were given.
SIMILAR_RATIO, DISTINCT_RATIO = 1.3, 1.6
# A design's disagreements with an overfitted model count for at least this fraction.
MIN_COUNTED_FRACTION = 1 / 3
# A data set this large is rarely anything but the training set, and shows overconfidence clearly.
LARGE_ROW_COUNT = 20_000
# A source model whose error rate on a large data set is lower than the shadow model's by this
# factor has been trained on most of it.
MIN_ERROR_RATIO = 3


@dataclass(frozen=True)
class LeakageEstimate:
    """Trains the shadow models that its properties need. The rows have labels.

    ``probe_inputs`` are synthetic rows, on which the models are compared with each other.
    """

    network: LayeredNetwork
    training: Rows
    validation: Evaluator
    probe_inputs: Floats
    seed: int

    @cached_property
    def overconfidence(self) -> float:
        """The factor by which the logits are too large on new rows, or squared errors too small."""
        steps, shadow_model = self._first_shadow
        held_out = [self.validation.rows]
        outputs = [shadow_model(held_out[0].inputs)]
        folds = np.random.default_rng(self.seed).permutation(len(self.training)) % FOLD_COUNT
        for fold in range(min(FOLD_COUNT, len(self.training) - 1)):
            if sum(map(len, held_out)) >= MIN_HELD_OUT_ROWS:
                break
            rows = concatenate_rows(self.training.take(folds != fold), self.validation.rows)
            held_out.append(self.training.take(folds == fold))
            outputs.append(self._train_shadow(rows, steps, 1 + fold)(held_out[-1].inputs))
        targets, sample = concatenate_rows(*held_out).targets, self._training_sample
        assert targets is not None
        assert sample.targets is not None
        if self.validation.classifier:
            return fit_calibration_temperature(np.concatenate(outputs), targets)
        errors = np.square(np.concatenate(outputs) - targets).mean(axis=0)
        fitted_errors = np.square(shadow_model(sample.inputs) - sample.targets).mean(axis=0)
        return max(float((errors / fitted_errors.clip(1e-30)).min()), 1e-30)

    @cached_property
    def temperature(self) -> float:
        """The divisor that calibrates a classifier's logits on new rows."""
        if not self.validation.classifier:
            return 1
        source, shadow = (
            float(model(self.probe_inputs).std(axis=1).mean())
            for model in (self.network, self._first_shadow[1])
        )
        return self.overconfidence * min(max(source, 1e-30) / max(shadow, 1e-30), 1)

    @cached_property
    def similarity(self) -> float:
        """1 if the source model is like a shadow model of all the rows, 0 if it clearly is not."""
        shadows = [model(self.probe_inputs) for model in self._full_shadows]
        source = self.network(self.probe_inputs)
        between = np.mean([self._measure_disagreement(source, each) for each in shadows])
        within = np.mean([self._measure_disagreement(*pair) for pair in combinations(shadows, 2)])
        return float(
            np.interp(between / max(within, 1e-30), [SIMILAR_RATIO, DISTINCT_RATIO], [1, 0])
        )

    @property
    def counted_fraction(self) -> float:
        """The fraction of a student's deviation from the source model that is a loss.

        The rest is the source model's own overfitting, which a smaller network smooths away.
        """
        fraction = max(1 / self.overconfidence, MIN_COUNTED_FRACTION)
        return float(fraction**self.similarity) if fraction < 0.9 else 1.0

    def predict_consensus(self, inputs: Floats) -> Floats:
        """Return the logits of the shadow classifiers' mean calibrated probabilities."""
        temperature = max(self.overconfidence, 1)
        probabilities = [softmax(model(inputs) / temperature) for model in self._full_shadows]
        return np.asarray(np.log(np.mean(probabilities, axis=0).clip(1e-30)))

    def estimate_bias(self, validation: Evaluator, training: Evaluator) -> tuple[float, ...]:
        """Return the points of each raw drop that the source model gains by having seen the rows.

        That is how much further a shadow model falls behind it on rows that only it has seen.
        """
        if not (self._has_seen_rows and self.similarity):
            return (0.0, 0.0)
        unseen, seen = (
            np.array(
                [
                    drop.points
                    for drop in each.measure_raw_drops(self._first_shadow[1](each.rows.inputs))
                ]
            )
            for each in (validation, training)
        )
        # If the shadow model fits better, half of that advantage is taken to hold on new rows too.
        bias = unseen - np.maximum(seen, seen / 2)
        return tuple((self.similarity * bias.clip(0)).tolist())

    @cached_property
    def training_evaluator(self) -> Evaluator:
        rows = self._training_sample
        return replace(self.validation, rows=rows, source_outputs=self.network(rows.inputs))

    @cached_property
    def _has_seen_rows(self) -> bool:
        evaluator, is_large = self.validation, len(self.training) >= LARGE_ROW_COUNT
        if not evaluator.classifier:
            return False
        if _is_underconfident(self.network, self.training):
            return True
        # A few unseen rows mixed into the training set, such as test rows, mask the
        # underconfidence.
        error_rate = 100 - (evaluator.compute_score(evaluator.source_outputs) or 0)
        deficit = evaluator.evaluate_model(self._first_shadow[1]).points
        return is_large and error_rate + deficit >= MIN_ERROR_RATIO * error_rate

    @cached_property
    def _training_sample(self) -> Rows:
        order = np.random.default_rng(self.seed).permutation(len(self.training))
        return self.training.take(order[:MAX_SAMPLED_ROWS])

    @cached_property
    def _first_shadow(self) -> tuple[int, LayeredNetwork]:
        """The step count of an equal fit, and the shadow model of the training rows."""
        max_losses = EQUAL_LOSS_RATIO * self._measure_losses(self.network)
        # Each model gets a full schedule: a checkpoint at a high learning rate generalizes poorly.
        for steps in sorted(
            {scale_step_count(self.network, each, min_steps=100) for each in SHADOW_STEPS}
        ):
            model = self._train_shadow(self.training, steps, 0)
            if (self._measure_losses(model) <= max_losses).all():
                break
        return steps, model

    @cached_property
    def _full_shadows(self) -> list[LayeredNetwork]:
        """Shadow models of all the rows."""
        rows, (steps, _) = concatenate_rows(self.training, self.validation.rows), self._first_shadow
        count = 3 if len(self.validation.rows) < MIN_HELD_OUT_ROWS else 2
        return [self._train_shadow(rows, steps, 1 + FOLD_COUNT + index) for index in range(count)]

    def _train_shadow(self, rows: Rows, steps: int, index: int) -> LayeredNetwork:
        targets, classifier = rows.targets, self.validation.classifier
        assert targets is not None
        if classifier:
            targets = np.eye(self.validation.class_count, dtype=np.float32)[targets]
        return retrain(
            self.network,
            rows.inputs,
            targets,
            classifier=classifier,
            steps=steps,
            rate=SHADOW_LEARNING_RATE,
            reinitialize=True,
            seed=self.seed + index,
        )

    def _measure_losses(self, model: Network) -> Floats:
        """A classifier's error rate counts too, since its logits may be on another scale."""
        rows = self._training_sample
        outputs, targets = model(rows.inputs), rows.targets
        assert targets is not None
        if self.validation.classifier:
            error_rate = np.mean(outputs.argmax(axis=1) != targets) + ERROR_RATE_FLOOR
            return np.array([_compute_log_loss(outputs, targets), error_rate])
        return np.array([(np.square(outputs - targets) / targets.var(axis=0).clip(1e-30)).mean()])

    def _measure_disagreement(self, first: Floats, second: Floats) -> float:
        if self.validation.classifier:
            return float(np.mean(first.argmax(axis=1) != second.argmax(axis=1)))
        return float(np.sqrt(self.validation.compute_deviations(first, second).mean()))


def fit_calibration_temperature(logits: Floats, labels: NDArray[Any]) -> float:
    """Return the divisor of ``logits`` with which they predict ``labels`` best."""
    scale = float(logits.std(axis=1).mean()) or 1
    result = minimize_scalar(
        lambda exponent: _compute_log_loss(logits / (scale * np.exp(exponent)), labels),
        bounds=(-3, 2),
    )
    return scale * float(np.exp(result.x))


def _compute_log_loss(logits: Floats, labels: NDArray[Any]) -> float:
    """The loss of a row is limited, so that a few wrong labels do not dominate."""
    logarithms = log_softmax(logits, axis=1)[np.arange(len(labels)), labels]
    return float(-np.logaddexp(logarithms, np.log(1e-4)).mean() + 1e-4)


def _is_underconfident(network: Network, rows: Rows) -> bool:
    """A network is underconfident on its training rows, and overconfident on unseen rows."""
    logits = network(rows.inputs)
    slopes = logits[np.arange(len(rows)), rows.targets] - (softmax(logits) * logits).sum(axis=1)
    error = slopes.std(dtype=float) / len(rows) ** 0.5
    return bool(slopes.mean(dtype=float) > (-3 if len(rows) >= LARGE_ROW_COUNT else 2) * error)
