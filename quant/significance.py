"""Part 2 of the method: significance (first-order saliency) of weights and signals.

An *adder* is a linear unit, a *signal* is an activation tensor, and a *dual* is an adjoint: the
gradient with respect to a signal in reverse-mode differentiation.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from binsum.quant.graph.activations import Activation
from binsum.quant.graph.dual_graph import Floats, Gradients, Network, Trace, iterate_batches
from binsum.quant.graph.layers import check_dense
from binsum.quant.graph.losses import Loss
from binsum.quant.graph.vertices import Adder, concatenate_signals
from binsum.quant.moments import check_rows
from binsum.support.choices import check_choice
from binsum.support.errors import BinsumError
from binsum.support.kernels import kernel

Kind = Literal["loss", "output", "curvature"]
Norm = Literal["sum", "maximum", "euclidean"]
NamedReference = Literal["zero", "mean"]
# A name, or a list of allowed values, of which the nearest is the reference.
Reference = NamedReference | Sequence[float]

BLOCK_ROWS = 512
BLOCK_VALUES = 1 << 23


@dataclass(frozen=True)
class Significance:
    """A saliency for each channel of every signal, and for each parameter of every step."""

    signals: list[Floats]
    parameters: list[dict[str, Floats]]


def significance(
    network: Network,
    inputs: NDArray[Any],
    targets: Floats | None = None,
    *,
    kind: Kind = "output",
    loss: Loss | None = None,
    norm: Norm = "euclidean",
    weight_reference: Reference = "zero",
    signal_reference: Reference = "mean",
    centred: bool = False,
    path: Sequence[Network] = (),
    probes: int = 4,
    seed: int = 0,
) -> Significance:
    """Estimate the first-order effect of replacing each weight or signal by its reference.

    ``kind`` selects the affected quantity: the ``loss`` against ``targets``, the output, or the
    output weighted by the loss's curvature, which needs no targets and is estimated from ``probes``
    random vectors. ``norm`` reduces over the samples. With ``centred``, an adder's bias is assumed
    to compensate for the mean effect of a changed weight. ``path`` holds training checkpoints:
    gradient magnitudes are then averaged over those and ``network``.
    """
    check_choice("kind of significance", kind, Kind)
    check_choice("norm", norm, Norm)
    check_dense(network, "Significance")
    check_rows(inputs, network.inputs)
    if kind != "output" and (loss is None or (kind == "loss" and targets is None)):
        required = "loss and targets" if kind == "loss" else "loss"
        raise BinsumError(f"kind={kind!r} requires {required}.")
    checkpoints, generator = [*path, network], np.random.default_rng(seed)
    means = [_compute_signal_means(checkpoint, inputs) for checkpoint in checkpoints]
    signals = [np.zeros_like(mean) for mean in means[-1]]
    parameters: list[dict[str, Floats]] = [
        {name: np.zeros(np.shape(values)) for name, values in step.vertex.parameters.items()}
        for step in network.steps
    ]
    non_adder_parameter_count = sum(
        np.size(values)
        for vertex, _ in network.steps
        if type(vertex).rule is not Adder.rule
        for values in vertex.parameters.values()
    )
    for rows, block in iterate_batches(
        inputs, min(BLOCK_ROWS, BLOCK_VALUES // (non_adder_parameter_count + 1) + 1)
    ):
        traces = [checkpoint.forward(block) for checkpoint in checkpoints]
        block_targets = None if targets is None else targets[rows]
        gradient_norms = [
            _compute_gradient_norms(
                trace, _generate_seeds(trace, block_targets, kind, loss, probes, generator)
            )
            for trace in traces
        ]
        for index, total in enumerate(signals):
            distances = _compute_distances(
                traces[-1].signals[index], signal_reference, means[-1][index]
            )
            _accumulate_norm(
                total,
                np.mean([each.signals[index] for each in gradient_norms], axis=0) * distances,
                norm,
            )
        for index, (vertex, sources) in enumerate(network.steps):
            if type(vertex).rule is not Adder.rule:
                for name, total in parameters[index].items():
                    norms = [each.parameters[index][name] for each in gradient_norms]
                    _accumulate_norm(total, np.mean(norms, axis=0), norm)
                continue
            # A weight's gradient is its input times its adder's dual, so it is never materialized.
            input_magnitudes = [
                np.abs(
                    concatenate_signals(
                        [trace.signals[source] - centred * mean[source] for source in sources]
                    )
                )
                for trace, mean in zip(traces, means, strict=True)
            ]
            duals = np.stack([each.signals[index + 1] for each in gradient_norms]) / len(
                checkpoints
            )
            _accumulate_product_norm(
                parameters[index]["weights"], np.stack(input_magnitudes), duals, norm
            )
            _accumulate_norm(parameters[index]["bias"], duals.sum(axis=0), norm)
    power = 0.5 if norm == "euclidean" else 1
    for step, totals in zip(network.steps, parameters, strict=True):
        for name, values in step.vertex.parameters.items():
            totals[name] = totals[name] ** power * _compute_distances(
                values, weight_reference, values.mean()
            )
    return Significance([total**power for total in signals], parameters)


def input_significance(
    adder: Adder, inputs: Floats, activation: Activation | None = None
) -> Floats:
    """Return each weight's significance in closed form, for one adder and its activation."""
    check_rows(inputs, len(adder.weights))
    row_weights = sample_weights(adder.rule(inputs)[0], activation)
    weighted_squares = np.square(inputs - inputs.mean(axis=0)).T @ row_weights
    values: Floats = np.abs(adder.weights) * np.sqrt(weighted_squares)
    return values


def sample_weights(sums: Floats, activation: Activation | None) -> Floats:
    """Return the sensitivity to an error in each of ``sums``: the activation's squared slope."""
    if activation is None:
        return np.ones_like(sums)
    return np.square(activation.derivative(sums, activation.value(sums)))


def sensitivities(
    network: Network, inputs: NDArray[Any], loss: Loss, *, probes: int = 4, seed: int = 0
) -> list[Floats]:
    """Return, for each adder, the sample weights of its neurons, with a row per sample.

    They are the Gauss-Newton second derivative of the row's loss with respect to the neuron's sum:
    exact with as many ``probes`` as outputs, and an unbiased estimate with fewer.
    """
    check_dense(network, "Significance")
    check_rows(inputs, network.inputs)
    generator, parts = np.random.default_rng(seed), []
    for _, block in iterate_batches(inputs):
        duals = compute_probe_duals(network.forward(block), loss, probes, generator)
        parts.append([np.square(each).sum(axis=0) for each in duals])
    return [np.concatenate(part) for part in zip(*parts, strict=True)]


def compute_probe_duals(
    trace: Trace, loss: Loss, probes: int, generator: np.random.Generator
) -> list[Floats]:
    """Return, for each adder, the duals of its sums, indexed by probe, row and neuron.

    Their outer products, summed over the probes, estimate the loss's Gauss-Newton matrix with
    respect to those sums.
    """
    adder_signals = [
        index for index, step in enumerate(trace.steps, 1) if isinstance(step.vertex, Adder)
    ]
    adder_duals: list[list[Floats]] = [[] for _ in adder_signals]
    for probe in _generate_seeds(trace, None, "curvature", loss, probes, generator):
        duals = trace.backward(probe, by_input=False).signals
        for each, index in zip(adder_duals, adder_signals, strict=True):
            dual = duals[index]
            each.append(np.zeros_like(trace.signals[index]) if dual is None else dual)
    return [np.stack(each) for each in adder_duals]


def _compute_signal_means(network: Network, inputs: NDArray[Any]) -> list[Floats]:
    """Return the mean of each channel of every signal, in the signal's precision."""
    parts = [
        [signal.sum(axis=0, dtype=float) for signal in network.forward(block).signals]
        for _, block in iterate_batches(inputs)
    ]
    dtype = np.float64 if inputs.dtype == np.float64 else np.float32
    return [(np.sum(part, 0) / len(inputs)).astype(dtype) for part in zip(*parts, strict=True)]


def _generate_seeds(
    trace: Trace,
    targets: Floats | None,
    kind: Kind,
    loss: Loss | None,
    probes: int,
    generator: np.random.Generator,
) -> Iterator[Floats]:
    """Yield backward seeds whose squared gradients sum to the squared gradient for ``kind``."""
    outputs = trace.output
    output_count = outputs.shape[1]
    if targets is not None and targets.shape != outputs.shape:
        raise BinsumError(f"targets must have a row per sample and {output_count} columns.")
    if loss and kind == "loss" and targets is not None:
        yield loss.compute_dual(outputs, targets)
        return
    if probes < 1:
        raise BinsumError(f"probes must be at least 1, not {probes}.")
    exact = kind == "output" or probes >= output_count
    for index in range(output_count if exact else probes):
        noise = np.zeros_like(outputs)
        if exact:
            noise[:, index] = 1
        else:
            noise += generator.choice([-1, 1], outputs.shape) / probes**0.5
        if loss and kind == "curvature":
            uniform_targets = np.full_like(outputs, 1 / output_count)
            noise = loss.compute_probe(
                outputs, uniform_targets if targets is None else targets, noise
            )
        yield noise


def _compute_gradient_norms(trace: Trace, seeds: Iterator[Floats]) -> Significance:
    """Return each per-sample gradient's norm over ``seeds``, except for adder parameters."""
    signals = [np.zeros_like(signal) for signal in trace.signals]
    parameters: list[dict[str, Floats]] = [
        {}
        if type(vertex).rule is Adder.rule
        else {
            name: np.zeros((len(trace.output), *np.shape(values)))
            for name, values in vertex.parameters.items()
        }
        for vertex, _ in trace.steps
    ]
    for seed in seeds:
        gradients: Gradients = trace.backward(seed)
        for total, dual in zip(signals, gradients.signals, strict=True):
            if dual is not None:
                total += np.square(dual)
        for index, totals in enumerate(parameters):
            if totals:
                for name, gradient in sample_gradients(trace, gradients, index).items():
                    totals[name] += np.square(gradient)
    return Significance(
        [np.sqrt(total) for total in signals],
        [{name: np.sqrt(total) for name, total in totals.items()} for totals in parameters],
    )


def sample_gradients(trace: Trace, gradients: Gradients, step: int) -> dict[str, Floats]:
    """Return the per-sample gradients of one step's parameters, along a new first axis.

    Rows are independent, so these follow for any vertex by applying its ``rule`` to one row at a
    time.
    """
    (vertex, sources), dual = trace.steps[step], gradients.signals[step + 1]
    if dual is None:
        return {}
    arguments = [trace.signals[source] for source in sources]
    if type(vertex).rule is Adder.rule:
        return {
            "weights": concatenate_signals(arguments)[:, :, None] * dual[:, None, :],
            "bias": dual,
        }
    row_duals = [
        vertex.rule(*[signal[row, None] for signal in arguments])[1](dual[row, None], False)
        for row in range(len(dual))
    ]
    return {
        name: np.stack([duals.parameters[name] for duals in row_duals])
        for name in row_duals[0].parameters
    }


def _compute_distances(values: Floats, reference: Reference, mean: ArrayLike) -> Floats:
    """Return the distance of each value from its reference."""
    if isinstance(reference, str):
        check_choice("reference", reference, NamedReference)
        return np.abs(values - np.asarray(mean) if reference == "mean" else values)
    allowed = np.sort(np.asarray(reference, float).ravel())
    if not len(allowed) or not np.isfinite(allowed).all():
        raise BinsumError(f"A reference needs one or more finite allowed values, not {reference}.")
    distances: Floats = np.abs(
        values - allowed[np.searchsorted((allowed[1:] + allowed[:-1]) / 2, values)]
    )
    return distances


def _accumulate_norm(total: Floats, magnitudes: Floats, norm: Norm) -> None:
    """Add samples to the running norm ``total``. The Euclidean norm is accumulated squared."""
    if norm == "maximum":
        np.maximum(total, magnitudes.max(axis=0), out=total)
    else:
        total += (magnitudes if norm == "sum" else np.square(magnitudes)).sum(axis=0)


def _accumulate_product_norm(total: Floats, inputs: Floats, duals: Floats, norm: Norm) -> None:
    """Accumulate the outer products of ``inputs`` and ``duals``, summed over the first axis."""
    if norm == "maximum":
        _accumulate_max_products(total, inputs, duals)
    elif norm == "sum":
        total += np.concatenate(inputs).T @ np.concatenate(duals)
    else:
        for checkpoint_inputs, checkpoint_duals in zip(inputs, duals, strict=True):
            total += np.concatenate(inputs * checkpoint_inputs).T @ np.concatenate(
                duals * checkpoint_duals
            )


@kernel
def _accumulate_max_products(total: Floats, inputs: Floats, duals: Floats) -> None:
    checkpoint_count, row_count, input_count = inputs.shape
    for row in range(row_count):
        for source in range(input_count):
            for neuron in range(duals.shape[2]):
                product = 0.0
                for checkpoint in range(checkpoint_count):
                    product += inputs[checkpoint, row, source] * duals[checkpoint, row, neuron]
                total[source, neuron] = max(total[source, neuron], product)
