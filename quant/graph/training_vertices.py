"""Vertices that replace others during training."""

import numpy as np

from binsum.quant.graph.activations import Activation
from binsum.quant.graph.dual_graph import Floats, Pullback
from binsum.quant.graph.vertices import Adder

EXTRA_NOISE_SAMPLES = 1 << 16


class NoisyAdder(Adder):
    """A copy of an adder, with fresh relative weight noise of deviation ``noise`` in each pass."""

    def __init__(self, adder: Adder, noise: float, random: np.random.Generator) -> None:
        super().__init__(adder.weights.astype(np.float32, "C"), adder.bias.astype(np.float32))
        self.noise, self.random = noise, random
        # Fresh random numbers would cost more than the pass, so each pass takes a slice of these.
        count = self.weights.size + EXTRA_NOISE_SAMPLES if noise else 0
        self.factors = 1 + noise * random.standard_normal(count, np.float32)

    def rule(self, *arguments: Floats) -> tuple[Floats, Pullback]:
        if not self.noise:
            return super().rule(*arguments)
        start = self.random.integers(EXTRA_NOISE_SAMPLES)
        factors = self.factors[start : start + self.weights.size].reshape(self.weights.shape)
        return Adder(self.weights * factors, self.bias).rule(*arguments)


class SoftThreshold(Activation):
    """A threshold blended with a sigmoid by the fraction ``softness``, with the sigmoid's slope."""

    GAIN = 2.0

    def __init__(self, softness: float) -> None:
        super().__init__()
        self.softness = softness

    def value(self, sums: Floats) -> Floats:
        values = (sums > 0).astype(sums.dtype)
        if self.softness:
            values += self.softness * (0.5 + 0.5 * np.tanh(self.GAIN * sums) - values)
        return values

    def derivative(self, sums: Floats, values: Floats) -> Floats:
        slopes: Floats = self.GAIN / 2 * (1 - np.square(np.tanh(self.GAIN * sums)))
        return slopes
