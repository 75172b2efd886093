"""Elementwise activation functions."""

import math
from abc import abstractmethod

import numpy as np

from binsum.quant.graph.dual_graph import Duals, Floats, Pullback, Vertex


class Activation(Vertex):
    """An elementwise function. A subclass defines its ``value`` and its ``derivative``."""

    @abstractmethod
    def value(self, sums: Floats) -> Floats: ...

    @abstractmethod
    def derivative(self, sums: Floats, values: Floats) -> Floats: ...

    def rule(self, *arguments: Floats) -> tuple[Floats, Pullback]:
        (sums,) = arguments
        values = self.value(sums)
        return values, lambda dual, _: Duals((dual * self.derivative(sums, values),), {})


class Identity(Activation):
    """Marks a sum that is kept as a separate signal, as in a linear bottleneck."""

    def value(self, sums: Floats) -> Floats:
        return sums

    def derivative(self, sums: Floats, values: Floats) -> Floats:
        return np.ones_like(sums)


class Relu(Activation):
    def value(self, sums: Floats) -> Floats:
        return np.maximum(sums, 0)

    def derivative(self, sums: Floats, values: Floats) -> Floats:
        return (sums > 0).astype(sums.dtype)


class Tanh(Activation):
    def value(self, sums: Floats) -> Floats:
        return np.tanh(sums)

    def derivative(self, sums: Floats, values: Floats) -> Floats:
        return 1 - values * values


class Threshold(Activation):
    """1 where the sum is positive, else 0.

    The surrogate derivative is ``1 / max(abs(sum), floor)``: the mean slope up to the nearest sum
    that gives the other output.
    """

    def __init__(self, floor: float = 0.1) -> None:
        super().__init__()
        self.floor = floor

    def value(self, sums: Floats) -> Floats:
        return (sums > 0).astype(sums.dtype)

    def derivative(self, sums: Floats, values: Floats) -> Floats:
        return 1 / np.maximum(np.abs(sums), self.floor)


class Sign(Activation):
    """-1, 0 or 1. Its step is twice a threshold's, and so is its surrogate derivative."""

    def value(self, sums: Floats) -> Floats:
        return np.sign(sums)

    def derivative(self, sums: Floats, values: Floats) -> Floats:
        return 2 * Threshold().derivative(sums, values)


def compute_sigmoid(sums: Floats) -> Floats:
    """Return ``1 / (1 + exp(-sums))``, in a form that cannot overflow."""
    return np.asarray((1 + np.tanh(sums / 2)) / 2)


class Sigmoid(Activation):
    def value(self, sums: Floats) -> Floats:
        return compute_sigmoid(sums)

    def derivative(self, sums: Floats, values: Floats) -> Floats:
        return values * (1 - values)


class LeakyRelu(Activation):
    """The sum where it is positive, else ``slope`` times the sum."""

    def __init__(self, slope: float) -> None:
        super().__init__()
        self.slope = float(slope)

    def value(self, sums: Floats) -> Floats:
        return np.where(sums > 0, sums, self.slope * sums)

    def derivative(self, sums: Floats, values: Floats) -> Floats:
        return np.where(sums > 0, 1, self.slope).astype(sums.dtype)


class Clip(Activation):
    def __init__(self, low: float, high: float) -> None:
        super().__init__()
        self.low, self.high = float(low), float(high)

    def value(self, sums: Floats) -> Floats:
        return np.clip(sums, self.low, self.high)

    def derivative(self, sums: Floats, values: Floats) -> Floats:
        return ((sums > self.low) & (sums < self.high)).astype(sums.dtype)


class Elu(Activation):
    """The sum where it is positive, else ``alpha * (exp(sum) - 1)``."""

    def __init__(self, alpha: float = 1.0) -> None:
        super().__init__()
        self.alpha = float(alpha)

    def value(self, sums: Floats) -> Floats:
        return np.where(sums > 0, sums, self.alpha * np.expm1(np.minimum(sums, 0)))

    def derivative(self, sums: Floats, values: Floats) -> Floats:
        return np.where(sums > 0, 1, values + self.alpha)


class Softplus(Activation):
    def value(self, sums: Floats) -> Floats:
        return np.logaddexp(sums, 0)

    def derivative(self, sums: Floats, values: Floats) -> Floats:
        return compute_sigmoid(sums)


class Softsign(Activation):
    def value(self, sums: Floats) -> Floats:
        return np.asarray(sums / (1 + np.abs(sums)))

    def derivative(self, sums: Floats, values: Floats) -> Floats:
        return np.asarray(np.square(1 - np.abs(values)))


class Gated(Activation):
    """The sum times a gate, which increases from 0 to 1 with the sum."""

    @abstractmethod
    def compute_gate(self, sums: Floats) -> Floats: ...

    @abstractmethod
    def compute_gate_slope(self, sums: Floats, gates: Floats) -> Floats: ...

    def value(self, sums: Floats) -> Floats:
        return sums * self.compute_gate(sums)

    def derivative(self, sums: Floats, values: Floats) -> Floats:
        gates = self.compute_gate(sums)
        return gates + sums * self.compute_gate_slope(sums, gates)


class Silu(Gated):
    def compute_gate(self, sums: Floats) -> Floats:
        return compute_sigmoid(sums)

    def compute_gate_slope(self, sums: Floats, gates: Floats) -> Floats:
        return gates * (1 - gates)


class HardSwish(Gated):
    def compute_gate(self, sums: Floats) -> Floats:
        return np.clip(sums / 6 + 0.5, 0, 1)

    def compute_gate_slope(self, sums: Floats, gates: Floats) -> Floats:
        return (np.abs(sums) < 3).astype(sums.dtype) / 6


class Mish(Gated):
    def compute_gate(self, sums: Floats) -> Floats:
        return np.tanh(np.logaddexp(sums, 0))

    def compute_gate_slope(self, sums: Floats, gates: Floats) -> Floats:
        return (1 - gates * gates) * compute_sigmoid(sums)


class Gelu(Gated):
    def compute_gate(self, sums: Floats) -> Floats:
        from scipy.special import ndtr  # Slow to import, and most networks do without it.

        return np.asarray(ndtr(sums))

    def compute_gate_slope(self, sums: Floats, gates: Floats) -> Floats:
        return np.asarray(np.exp(-sums * sums / 2) / math.sqrt(2 * math.pi))


class TanhGelu(Gated):
    """The usual approximation of ``Gelu``, with the tanh of a cubic."""

    GAIN, CUBIC = math.sqrt(8 / math.pi), 0.044715

    def compute_gate(self, sums: Floats) -> Floats:
        return compute_sigmoid(self.GAIN * sums * (1 + self.CUBIC * sums * sums))

    def compute_gate_slope(self, sums: Floats, gates: Floats) -> Floats:
        return np.asarray(gates * (1 - gates) * self.GAIN * (1 + 3 * self.CUBIC * sums * sums))
