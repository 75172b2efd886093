"""Round a float network to fixed point, without training, and compile it with alkaid.

A grid search over four widths keeps the cheapest design that loses at most `--tolerance` of the
float network's accuracy. By default it measures that loss on the test rows, which favours this
peer; `--choose-on train` excludes them.
"""

from functools import cache, partial
from itertools import islice, product
from typing import Any, NamedTuple

import numpy as np
from alkaid.trace import FVArray
from harness import (
    Dense,
    Floats,
    Integers,
    Stopwatch,
    compile_logic,
    compute_accuracy,
    compute_activations,
    create_argument_parser,
    read_dataset,
    read_network,
    write_results,
)

WEIGHT_BITS = range(2, 10)
HIDDEN_BITS = range(2, 10)
CALIBRATION_ROWS = 4096


class Widths(NamedTuple):
    """The bit width of each kind of tensor. A weight's sign is not counted."""

    inputs: int
    first_weights: int
    other_weights: int
    hidden: int

    def get_layer_widths(self, index: int) -> tuple[int, int]:
        """Return the bit widths of the inputs and of the weights of layer `index`."""
        return (self.hidden, self.other_weights) if index else (self.inputs, self.first_weights)


class QuantizedLayer(NamedTuple):
    """A layer that quantizes its inputs to unsigned fixed point, then applies `dense`."""

    integer_bits: int
    fraction_bits: int
    dense: Dense

    def quantize_input(self, activation: Any) -> Any:
        """Truncate and clip `activation`, a NumPy array or a symbolic alkaid array."""
        if isinstance(activation, FVArray):
            return activation.relu(f=self.fraction_bits).quantize(
                0, self.integer_bits, self.fraction_bits, overflow_mode="SAT"
            )
        return truncate_unsigned(activation, self.integer_bits, self.fraction_bits)


def truncate_unsigned(activation: Floats, integer_bits: int, fraction_bits: int) -> Floats:
    """Truncate to unsigned fixed point. Clipping at zero is also the ReLU."""
    step = 2.0**-fraction_bits
    return np.clip(np.floor(activation / step) * step, 0, 2.0**integer_bits - step)


def select_integer_bits(values: Floats, bits: int) -> int:
    """Return the integer bit count that minimizes the squared error of `bits`-bit magnitudes."""
    magnitudes = np.abs(values[values != 0])
    max_integer_bits = int(np.floor(np.log2(magnitudes.max(initial=2.0**-32)))) + 1

    def compute_squared_error(integer_bits: int) -> float:
        rounded = truncate_unsigned(
            magnitudes + 2.0 ** (integer_bits - bits - 1), integer_bits, bits - integer_bits
        )
        return float(np.sum((rounded - magnitudes) ** 2))

    return min(range(max_integer_bits, max_integer_bits - 4, -1), key=compute_squared_error)


def round_weights(weights: Floats, bits: int) -> tuple[Integers, float]:
    """Return integers of `bits` bits and a sign, and the power of two that scales them."""
    step = 2.0 ** (select_integer_bits(weights, bits) - bits)
    return np.clip(np.round(weights / step), 1 - 2**bits, 2**bits - 1).astype(np.int64), step


class NetworkQuantizer:
    """Rounds one network to any widths, calibrating on the rows `x`."""

    def __init__(self, layers: list[Dense], x: Integers, *, input_bits: int) -> None:
        self._layers, self._input_bits = layers, input_bits
        self._activations = compute_activations(layers, x)
        self._hidden_range = cache(
            lambda index, bits: select_integer_bits(self._activations[index], bits)
        )
        self._means = [activation.mean(axis=0) for activation in self._activations]
        self._weights = cache(lambda index, bits: round_weights(layers[index].weights, bits))

    def count_addend_bits(self, widths: Widths) -> int:
        """Estimate area as the weights' nonzero signed digits times their addend widths."""
        total = 0
        for index in range(len(self._layers)):
            activation_bits, weight_bits = widths.get_layer_widths(index)
            magnitudes = np.abs(self._weights(index, weight_bits)[0])
            digits = int(np.bitwise_count(magnitudes ^ (3 * magnitudes)).sum())
            total += digits * (activation_bits + 1)
        return total

    def quantize_network(self, widths: Widths) -> list[QuantizedLayer]:
        """Return the quantized layers. Each bias corrects the accumulated mean error."""
        network, activation = [], self._activations[0]
        for index, (weights, bias) in enumerate(self._layers):
            activation_bits, weight_bits = widths.get_layer_widths(index)
            integer_bits = self._hidden_range(index, activation_bits) if index else self._input_bits
            fraction_bits = activation_bits - integer_bits
            integers, weight_step = self._weights(index, weight_bits)
            rounded = integers * weight_step
            activation = truncate_unsigned(activation, integer_bits, fraction_bits) @ rounded
            offset = self._means[index] @ weights + bias - activation.mean(axis=0)
            if index < len(self._layers) - 1:
                # Half a step turns the next layer's truncation into rounding, for free.
                offset += 2.0 ** (self._hidden_range(index + 1, widths.hidden) - widths.hidden - 1)
            sum_step = weight_step * 2.0**-fraction_bits
            offset = np.round(offset / sum_step) * sum_step
            activation += offset
            network.append(QuantizedLayer(integer_bits, fraction_bits, Dense(rounded, offset)))
        return network


def compute_scores(network: list[QuantizedLayer], activation: Any) -> Any:
    """Return the scores for a NumPy array of rows, or for a symbolic alkaid row."""
    for layer in network:
        activation = layer.quantize_input(activation) @ layer.dense.weights + layer.dense.bias
    return activation


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--tolerance", type=float, default=0.01, help="maximum accuracy drop")
    parser.add_argument("--choose-on", choices=("test", "train"), default="test")
    parser.add_argument("--finalists", type=int, default=4, help="candidates to compile")
    parser.add_argument("--seed", type=int, default=0, help="picks the calibration rows")
    arguments = parser.parse_args()
    input_bits = arguments.input_bits
    rows = read_dataset(arguments.rows, input_bits=input_bits)
    inputs = rows.x_train.shape[1]
    layers = read_network(arguments.model, inputs=inputs)
    x, y = (
        (rows.x_test, rows.y_test)
        if arguments.choose_on == "test"
        else (rows.x_train, rows.y_train)
    )

    stopwatch = Stopwatch()
    calibration = np.random.default_rng(arguments.seed).permutation(rows.x_train)[:CALIBRATION_ROWS]
    quantizer = NetworkQuantizer(layers, calibration, input_bits=input_bits)
    min_accuracy = compute_accuracy(compute_activations(layers, x)[-1], y) - arguments.tolerance
    grid = product(range(1, input_bits + 1), WEIGHT_BITS, WEIGHT_BITS, HIDDEN_BITS)
    cheapest_first = sorted(map(Widths._make, grid), key=quantizer.count_addend_bits)
    passing = (
        widths
        for widths in cheapest_first
        if compute_accuracy(compute_scores(quantizer.quantize_network(widths), x), y)
        >= min_accuracy
    )
    candidates = list(islice(passing, arguments.finalists))
    if not candidates:
        raise SystemExit("no bit widths meet --tolerance; increase it")
    training = stopwatch.get_elapsed()

    stopwatch = Stopwatch()
    designs = {
        widths: compile_logic(
            partial(compute_scores, quantizer.quantize_network(widths)),
            inputs=inputs,
            input_bits=input_bits,
        )
        for widths in candidates
    }
    best = min(designs, key=lambda widths: designs[widths].cost)
    measurements = {
        "peer": "rounding+alkaid",
        "training": training,
        "compiling": stopwatch.get_elapsed(),
        "details": {"widths": best._asdict()},
    }
    expected = compute_scores(quantizer.quantize_network(best), rows.x_test)
    write_results(
        designs[best], layers, rows, arguments, expected=expected, measurements=measurements
    )


if __name__ == "__main__":
    main()
