"""Tolerances, random inputs, and evaluation that does not depend on how ties round."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from binsum.quant.graph.activations import Activation, Sign, Threshold
from binsum.quant.graph.dual_graph import Floats, Network, Vertex
from binsum.quant.graph.model import IntegerRange
from binsum.quant.graph.quantizers import Quantizer
from binsum.quant.importers.affine import Affine, Array
from binsum.quant.importers.builder import PRODUCT, NetworkBuilder
from binsum.quant.importers.stages import WindowOp
from binsum.support.errors import BinsumError

# Relative to a tensor's largest value. It admits activations that were fused by their curves.
TOLERANCE, HALF_PRECISION_TOLERANCE = 2e-3, 3e-2
# The relative perturbation that stands for rounding errors: 32 float32 ulps.
PERTURBATION = 2.0**-18
RANDOM_ROW_COUNT = 32
# Small inputs reach the linear ranges of activations, and large ones their saturation.
RANDOM_SCALES = (1, 0.1, 10, 1, 100, 0.3, 3, 1)
MAX_RANDOM_INTEGER = 1 << 16


class ImportMismatchError(BinsumError):
    """The imported network does not compute what its source model does."""

    def __init__(self, location: str, difference: str) -> None:
        super().__init__(location, difference)

    def __str__(self) -> str:
        location, difference = self.args
        return (
            f"The imported network differs from the source model at {location}: {difference}. "
            "Export the model with that step written differently; docs/models.md lists the "
            "supported operators and their conditions."
        )


def describe_difference(actual: Array, expected: Array) -> str:
    if actual.size != expected.size:
        return f"the import gives {actual.size:,} values, and the source model {expected.size:,}"
    actual, expected = actual.ravel(), expected.ravel()
    index = np.nan_to_num(abs(actual - expected), nan=np.inf).argmax()
    return (
        f"the import gives {actual[index]:.6g} where the source model gives {expected[index]:.6g}"
    )


def get_magnitudes(values: Array) -> Array:
    """Return the absolute values, with 0 for those that are not finite."""
    return np.asarray(np.nan_to_num(abs(values), posinf=0))


def find_differing_rows(
    actual: Array, expected: Array, tolerance: float, margin: Array | float = 0
) -> Array:
    """Return the indices of the rows that differ by more than ``margin`` plus the tolerance.

    Values that overflow in the source model are not compared.
    """
    if actual.shape != expected.shape:
        return np.arange(len(expected))
    scales = get_magnitudes(expected).max(axis=1, keepdims=True, initial=0)
    # A row's outputs can be near 0 by cancellation, which leaves the error of a typical row.
    allowed = tolerance * np.maximum(scales, np.median(scales)) + margin
    is_close = (abs(actual - expected) <= allowed) | ~np.isfinite(expected)
    return np.flatnonzero(~is_close.all(axis=1))


def generate_rows(input_ranges: Sequence[IntegerRange | None]) -> Floats:
    """Return seeded random rows. ``input_ranges`` has ``None`` for each real input."""
    random, shape = np.random.default_rng(0), (RANDOM_ROW_COUNT, len(input_ranges))
    if len(input_ranges) > 1 << 16:
        shape = 4, shape[1]
    rows: Floats = random.standard_normal(shape) * np.resize(RANDOM_SCALES, shape[0])[:, None]
    for bounds in set(filter(None, input_ranges)):
        is_selected = np.array([each == bounds for each in input_ranges])
        low, high = max(bounds[0], -MAX_RANDOM_INTEGER), min(bounds[1], MAX_RANDOM_INTEGER)
        if high - low < MAX_RANDOM_INTEGER:
            rows[::2, is_selected] = random.integers(low, high + 1, rows[::2, is_selected].shape)
        rows[:, is_selected] = np.clip(np.rint(rows[:, is_selected]), low, high)
    return rows


def is_step_function(vertex: Vertex | None) -> bool:
    return isinstance(vertex, Quantizer | Threshold | Sign)


def has_step_functions(network: Network) -> bool:
    return any(is_step_function(vertex) for vertex, _ in network.steps)


def _apply_activation(activation: Activation, sums: Floats) -> Floats:
    """Apply ``activation`` in double precision. A sum within rounding error of a tie is a tie."""
    if is_step_function(activation):
        ties, noise = np.rint(2 * sums) / 2, 2.0**-40 * min(get_magnitudes(sums).max(), 2.0**16)
        sums = np.where(abs(sums - ties) <= noise, ties, sums)
    return activation.value(sums)


def evaluate_network(network: Network, rows: Floats, forced: Sequence[Floats] = ()) -> list[Floats]:
    """Return every signal. Step functions take their outputs from ``forced``, if given."""
    signals = [rows]
    for vertex, sources in network.steps:
        arguments = [signals[source] for source in sources]
        if forced and is_step_function(vertex):
            signals.append(forced[len(signals)].astype(rows.dtype))
        elif isinstance(vertex, Activation):
            signals.append(_apply_activation(vertex, *arguments))
        else:
            signals.append(vertex.rule(*arguments)[0])
    return signals


class Evaluation(NamedTuple):
    """A network's outputs in double precision, and their sensitivity to rounded inputs."""

    outputs: Floats
    margin: Floats


def evaluate_with_margin(
    exact: Network, rounded: Network, rows: Floats, tolerance: float
) -> Evaluation:
    """Evaluate ``exact``, and reject ``rounded`` if its lower precision changes the outputs."""
    signals, random = evaluate_network(exact, rows), np.random.default_rng(0)
    outputs, margin = signals[-1], np.zeros((len(rows), 1))
    for _ in range(4):
        perturbed = rows * (1 + PERTURBATION * random.standard_normal(rows.shape))
        change = get_magnitudes(evaluate_network(exact, perturbed, signals)[-1] - outputs)
        margin = np.maximum(margin, change.max(axis=1, keepdims=True))
    actual = evaluate_network(rounded, cast_rows(rounded, rows), signals)[-1]
    if len(indices := find_differing_rows(actual, outputs, tolerance, margin)):
        difference = describe_difference(actual[indices], outputs[indices])
        raise ImportMismatchError(
            "its outputs, where large constants cancel in float32", difference
        )
    return Evaluation(outputs, margin)


def cast_rows(network: Network, rows: Floats) -> Floats:
    """Return ``rows`` in the precision of the network's weights."""
    return rows.astype(network.steps[-1].vertex.parameters["weights"].dtype)


def evaluate_stages(builder: NetworkBuilder, rows: Floats) -> Callable[[Affine], Floats]:
    """Return the function that gives a traced tensor's values, with a first axis for ``rows``."""
    signals = np.zeros((len(builder.producers), len(rows)))
    signals[: rows.shape[1]] = rows.T
    product_indices = np.flatnonzero(builder.producers == PRODUCT)
    left, right = np.array(list(builder.products), np.intp).reshape(-1, 2).T

    def evaluate_tensor(tensor: Affine) -> Floats:
        values = (tensor.matrix @ signals[: tensor.width]).T + tensor.offset.ravel()
        return np.asarray(values).reshape(len(rows), *tensor.shape)

    for producer, (sums, activation, window_op) in enumerate(builder.stages, 1):
        signals[product_indices] = signals[left] * signals[right]
        values = evaluate_tensor(sums)
        if window_op:
            values = _apply_window(window_op, values)
        elif activation:
            values = _apply_activation(activation, values)
        signals[builder.producers == producer] = values.reshape(len(rows), -1).T
    signals[product_indices] = signals[left] * signals[right]
    return evaluate_tensor


def _apply_window(window_op: WindowOp, images: Floats) -> Floats:
    """Convolve or pool ``images``, which have the axes sample, row, column and channel."""
    kernel, pixels = window_op.kernel, images.reshape(len(images), -1, images.shape[-1])
    is_maximum = isinstance(kernel, str) and kernel == "maximum"
    # A tap outside the image has the index -1, which selects this padding.
    padding = -np.inf if is_maximum else 0
    pixels = np.pad(pixels, ((0, 0), (0, 1), (0, 0)), constant_values=padding)
    result = np.array(padding, float)
    for tap, indices in enumerate(window_op.geometry.tap_positions):
        term = pixels[:, indices] if isinstance(kernel, str) else pixels[:, indices] @ kernel[tap]
        result = np.maximum(result, term) if is_maximum else result + term
    return result
