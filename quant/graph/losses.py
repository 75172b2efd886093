"""Loss functions. Each gives its value per row, and its gradient (dual) by the outputs."""

from abc import ABC, abstractmethod

import numpy as np

from binsum.quant.graph.dual_graph import Floats


def softmax(logits: Floats) -> Floats:
    exponentials: Floats = np.exp(logits - logits.max(axis=1, keepdims=True))
    exponentials /= exponentials.sum(axis=1, keepdims=True)
    return exponentials


class Loss(ABC):
    """Compares outputs with targets of the same shape."""

    @abstractmethod
    def compute_value(self, outputs: Floats, targets: Floats) -> Floats:
        """The loss of each row."""

    @abstractmethod
    def compute_dual(self, outputs: Floats, targets: Floats) -> Floats:
        """The derivative of each row's loss by that row's outputs."""

    @abstractmethod
    def compute_probe(self, outputs: Floats, targets: Floats, noise: Floats) -> Floats:
        """Transform white ``noise`` into seeds whose covariance is the loss's Hessian."""


class CrossEntropy(Loss):
    """For logits. A row of targets is its class probabilities, times the weight of the row."""

    def compute_value(self, outputs: Floats, targets: Floats) -> Floats:
        shifted = outputs - outputs.max(axis=1, keepdims=True)
        negative_log_probabilities = np.log(np.exp(shifted).sum(axis=1, keepdims=True)) - shifted
        losses: Floats = (targets * negative_log_probabilities).sum(axis=1)
        return losses

    def compute_dual(self, outputs: Floats, targets: Floats) -> Floats:
        dual = softmax(outputs)
        dual *= targets.sum(axis=1, keepdims=True)
        dual -= targets
        return dual

    def compute_probe(self, outputs: Floats, targets: Floats, noise: Floats) -> Floats:
        probabilities = softmax(outputs)
        scaled_noise = np.sqrt(probabilities * targets.sum(axis=1, keepdims=True)) * noise
        seeds: Floats = scaled_noise - probabilities * scaled_noise.sum(axis=1, keepdims=True)
        return seeds


class SquaredError(Loss):
    """Half the squared difference, summed over the outputs."""

    def compute_value(self, outputs: Floats, targets: Floats) -> Floats:
        losses: Floats = np.square(outputs - targets).sum(axis=1) / 2
        return losses

    def compute_dual(self, outputs: Floats, targets: Floats) -> Floats:
        return outputs - targets

    def compute_probe(self, outputs: Floats, targets: Floats, noise: Floats) -> Floats:
        return noise


class RelativeError(SquaredError):
    """Relative on rows whose targets have a squared norm above ``max_squared_norm``.

    A model's outputs can be huge far from its data, and such rows would outweigh all others.
    """

    def __init__(self, max_squared_norm: float) -> None:
        self.max_squared_norm = max(max_squared_norm, 1.0)

    def compute_value(self, outputs: Floats, targets: Floats) -> Floats:
        return super().compute_value(outputs, targets) * self._compute_weights(targets)[:, 0]

    def compute_dual(self, outputs: Floats, targets: Floats) -> Floats:
        return (outputs - targets) * self._compute_weights(targets)

    def compute_probe(self, outputs: Floats, targets: Floats, noise: Floats) -> Floats:
        return noise * np.sqrt(self._compute_weights(targets))

    def _compute_weights(self, targets: Floats) -> Floats:
        squared_norms = np.square(targets).sum(axis=1, keepdims=True)
        weights: Floats = self.max_squared_norm / np.maximum(squared_norms, self.max_squared_norm)
        return weights


def create_loss(*, classifier: bool) -> Loss:
    return CrossEntropy() if classifier else SquaredError()
