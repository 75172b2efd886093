"""Dense layers and products: the quasi-linear vertices."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from binsum.quant.graph.dual_graph import Duals, Floats, Pullback, Vertex
from binsum.support.kernels import kernel


def concatenate_signals(signals: Sequence[Floats]) -> Floats:
    """Concatenate the columns of ``signals``."""
    return signals[0] if len(signals) == 1 else np.concatenate(signals, axis=1)


def split_dual(dual: Floats, signals: Sequence[Floats]) -> Sequence[Floats]:
    """Split the dual of ``join(signals)`` into the duals of the signals."""
    if len(signals) == 1:
        return (dual,)
    return np.split(dual, np.cumsum([signal.shape[1] for signal in signals[:-1]]), axis=1)


class Adder(Vertex):
    """A dense layer, ``x @ weights + bias``, where ``x`` is the concatenated arguments."""

    def __init__(self, weights: Floats, bias: Floats) -> None:
        super().__init__(weights=weights, bias=bias)

    @property
    def weights(self) -> Floats:
        return self.parameters["weights"]

    @property
    def bias(self) -> Floats:
        return self.parameters["bias"]

    def rule(self, *arguments: Floats) -> tuple[Floats, Pullback]:
        inputs = concatenate_signals(arguments)
        output = inputs @ self.weights
        output += self.bias

        def pullback(dual: Floats, requires_grad: bool) -> Duals:
            gradients = {"weights": inputs.T @ dual, "bias": dual.sum(axis=0)}
            return Duals(
                split_dual(dual @ self.weights.T, arguments) if requires_grad else (), gradients
            )

        return output, pullback


class Products(Vertex):
    """Column ``k`` is ``x[left[k]] * x[right[k]]``. An adder that reads these is quadratic."""

    def __init__(self, left: Sequence[int], right: Sequence[int]) -> None:
        super().__init__()
        self.left, self.right = np.array(left, np.intp), np.array(right, np.intp)

    def rule(self, *arguments: Floats) -> tuple[Floats, Pullback]:
        inputs = concatenate_signals(arguments)

        def pullback(dual: Floats, requires_grad: bool) -> Duals:
            if not requires_grad:
                return Duals((), {})
            total = _product_duals(inputs, self.left, self.right, dual)
            return Duals(split_dual(total, arguments), {})

        return inputs.take(self.left, axis=1) * inputs.take(self.right, axis=1), pullback


@kernel
def _product_duals(
    inputs: Floats, left: NDArray[np.intp], right: NDArray[np.intp], dual: Floats
) -> Floats:
    total = np.zeros(inputs.shape, dual.dtype)
    for row in range(len(inputs)):
        for column in range(len(left)):
            total[row, left[column]] += dual[row, column] * inputs[row, right[column]]
            total[row, right[column]] += dual[row, column] * inputs[row, left[column]]
    return total
