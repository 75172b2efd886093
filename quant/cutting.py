"""One pruning step on a layered network: removes the least salient weights, neurons or inputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from binsum.quant.graph.dual_graph import Floats
from binsum.quant.graph.layers import (
    Layer,
    LayeredNetwork,
    check_dense,
    concatenate_source_values,
    fold_input_affine,
    replace_weights,
)
from binsum.quant.graph.losses import Loss
from binsum.quant.graph.vertices import Products, concatenate_signals
from binsum.quant.moments import Moments, check_rows, moments
from binsum.quant.selection import select, select_each
from binsum.quant.significance import compute_probe_duals, significance
from binsum.support.choices import check_choice

Method = Literal["selection", "significance"]
Masks = NDArray[np.bool_]

# Rounding in float32 products leaves about this fraction of a dependent feature's variance.
RANK_TOLERANCE = 1e-5
# Selection considers up to this multiple of the average fan-in for a single neuron.
MAX_FAN_IN_RATIO = 4


def prune_weights(
    network: LayeredNetwork,
    inputs: NDArray[Any],
    loss: Loss,
    *,
    count: int | None = None,
    fan_in: int | None = None,
    method: Method = "selection",
    damping: float = 0.0,
) -> LayeredNetwork:
    """Return a copy with at most ``count`` nonzero weights, and at most ``fan_in`` per neuron.

    With ``method="significance"``, the mean of a removed connection is folded into the bias. With
    ``"selection"``, each neuron is refitted on its remaining connections by ridge regression: as if
    each had noise with the fraction ``damping`` of its variance, which keeps the weights near their
    previous values.
    """
    check_choice("method", method, Method)
    layers, curvature = list(network.layers), _LayerCurvature(network, inputs, loss, damping)
    if method == "significance":
        saliency = significance(network, inputs, kind="curvature", loss=loss, centred=True)
        scores = [saliency.parameters[step]["weights"] for step in curvature.adder_steps]
        for score in scores:
            np.put_along_axis(score, np.argsort(-score, axis=0)[fan_in or len(score) :], 0, axis=0)
        for index, kept in enumerate(_mask_top_scores(scores, count)):
            adder = layers[index].adder
            mean = curvature.get_features(index).mean(axis=0, dtype=float)
            bias = adder.bias + mean @ (adder.weights * ~kept)
            layers[index] = replace_weights(layers[index], adder.weights * kept, bias)
        return remove_dead_neurons(network.replace_layers(layers))
    fan_in_limits = [] if fan_in is None else [fan_in]
    if count is not None:
        fan_in_limits.append(max(MAX_FAN_IN_RATIO * count // sum(network.channel_counts[1:]), 32))
    selections = [
        select_each(
            curvature.compute_moments(index),
            layer.adder.weights,
            count=min(fan_in_limits, default=None),
            candidates=layer.adder.weights != 0,
            rank_tolerance=RANK_TOLERANCE,
        )
        for index, layer in enumerate(layers)
    ]
    gains = [
        _compute_gains(selection.errors) * importance
        for index, layer_selections in enumerate(selections)
        for selection, importance in zip(
            layer_selections, curvature.compute_importance(index), strict=True
        )
    ]
    kept_counts = (int(kept.sum()) for kept in _mask_top_scores(gains, count))
    for index, layer_selections in enumerate(selections):
        weights, shifts = zip(
            *[selection.fit(next(kept_counts)) for selection in layer_selections], strict=True
        )
        bias = layers[index].adder.bias + np.concatenate(shifts)
        layers[index] = replace_weights(layers[index], np.hstack(weights), bias)
    return remove_dead_neurons(network.replace_layers(layers))


def prune_signals(
    network: LayeredNetwork,
    inputs: NDArray[Any],
    loss: Loss,
    *,
    count: int,
    hidden: bool,
    method: Method = "selection",
    damping: float = 0.0,
) -> LayeredNetwork:
    """Return a copy that reads at most ``count`` inputs or, with ``hidden``, hidden neurons.

    A removed signal is replaced by its mean. With ``method="selection"``, its readers are then
    refitted on the remaining signals, with ``damping`` as in ``prune_weights``. The most salient
    neuron of each layer is removed last.
    """
    check_choice("method", method, Method)
    layers, curvature = list(network.layers), _LayerCurvature(network, inputs, loss, damping)
    sources = range(1, len(layers)) if hidden else range(1)
    # Selection only models linear readers, so a network with products is ranked by significance.
    if method == "selection" and not any(layer.products for layer in layers):
        scores = [_score_by_selection(layers, curvature, source) for source in sources]
    else:
        saliency = significance(network, inputs, kind="curvature", loss=loss)
        scores = [saliency.signals[curvature.output_signals[source]] for source in sources]
    for score in scores if hidden else ():
        score[score.argmax()] = np.inf
    kept = [np.ones(width, bool) for width in network.channel_counts]
    kept[sources.start : sources.stop] = _mask_top_scores(scores, count)
    keep_factors = [mask.astype(float) for mask in kept]
    means = [
        curvature.signals[signal].mean(axis=0, dtype=float) for signal in curvature.output_signals
    ]
    for index, layer in enumerate(layers):
        scale = concatenate_source_values(layer, keep_factors)
        if scale.all():
            continue
        layers[index] = fold_input_affine(
            layer, scale, concatenate_source_values(layer, means) * (1 - scale)
        )
        if method == "selection":
            candidates = layers[index].adder.weights != 0
            layers[index] = _refit_layer(layer, curvature.compute_moments(index), candidates)
    return remove_dead_neurons(network.replace_layers(layers))


def find_live_signals(network: LayeredNetwork) -> list[Masks]:
    """Return masks, for the input and each layer, of the channels that the output depends on."""
    check_dense(network, "Contrasting")
    layers = network.layers
    live = [np.zeros(width, bool) for width in network.channel_counts]
    live[-1][:] = True
    for index, layer in reversed(list(enumerate(layers))):
        used = np.any(layer.adder.weights[:, live[index + 1]], axis=1)
        ends = np.cumsum([len(live[source]) for source in layer.sources])
        if layer.products:
            for factors in (layer.products.left, layer.products.right):
                used[factors[used[ends[-1] :]]] = True
        for source, part in zip(layer.sources, np.split(used, ends), strict=False):
            live[source] |= part
    return live


def remove_dead_neurons(network: LayeredNetwork) -> LayeredNetwork:
    """Return an equivalent network without constant or unused hidden neurons and products.

    All inputs are kept, and at least one neuron of each layer.
    """
    check_dense(network, "Contrasting")
    layers = list(network.layers)
    layer_widths = network.channel_counts
    varying = [np.ones(width) for width in layer_widths]
    constants = [np.zeros(width) for width in layer_widths]
    for index, layer in enumerate(layers):
        layer = layers[index] = fold_input_affine(
            layer,
            concatenate_source_values(layer, varying),
            concatenate_source_values(layer, constants),
        )
        if layer.activation:
            constant = ~np.any(layer.adder.weights, axis=0)
            varying[index + 1] -= constant
            constants[index + 1] += constant * layer.activation.rule(layer.adder.bias[None])[0][0]
    live = find_live_signals(network.replace_layers(layers))
    kept = [np.ones(layer_widths[0], bool), *[mask.copy() for mask in live[1:]]]
    for mask in kept:
        mask[0] |= not mask.any()
    for index, layer in enumerate(layers):
        weights = (layer.adder.weights * live[index + 1])[:, kept[index + 1]]
        rows = np.concatenate([kept[source] for source in layer.sources])
        if products := layer.products:
            new_indices, used = np.cumsum(rows) - 1, np.any(weights[len(rows) :], axis=1)
            left, right = new_indices[products.left[used]], new_indices[products.right[used]]
            products = Products(left.tolist(), right.tolist()) if used.any() else None
            rows = np.concatenate([rows, used])
        layer = replace(layer, products=products)
        layers[index] = replace_weights(layer, weights[rows], layer.adder.bias[kept[index + 1]])
    return network.replace_layers(layers)


class _LayerCurvature:
    """A network's signals on ``inputs``, and the loss's sensitivity to each adder on each row."""

    def __init__(
        self, network: LayeredNetwork, inputs: NDArray[Any], loss: Loss, damping: float
    ) -> None:
        check_dense(network, "Contrasting")
        check_rows(inputs, network.inputs)
        trace = network.forward(inputs.astype(np.float32))
        self.network, self.signals, self.damping = network, trace.signals, damping
        self.duals = compute_probe_duals(trace, loss, 2, np.random.default_rng(0))
        self.sensitivities = [np.square(each).sum(axis=0) for each in self.duals]
        vertices = [step.vertex for step in network.steps]
        self.adder_steps = [vertices.index(layer.adder) for layer in network.layers]
        self.output_signals = network.output_signals

    def get_features(self, layer: int) -> Floats:
        return concatenate_signals(
            [self.signals[source] for source in self.network.steps[self.adder_steps[layer]].sources]
        )

    def compute_row_weights(self, layer: int) -> Floats:
        """Return sample weights with mean 1, shared by the layer's neurons."""
        shared = self.sensitivities[layer].mean(axis=1, dtype=float) + 1e-300
        # Otherwise a few low-confidence rows would dominate the weights and be overfitted.
        weights: Floats = (1 + shared / shared.mean()) / 2
        return weights

    def compute_importance(self, layer: int) -> Floats:
        importance: Floats = self.sensitivities[layer].mean(axis=0, dtype=float)
        return importance

    def factorize_curvature(self, layer: int) -> Floats:
        """Return a square root of the loss's mean curvature with respect to the layer's sums.

        Unlike the diagonal, it accounts for errors of different sums that accumulate.
        """
        duals = np.concatenate(self.duals[layer])
        eigenvalues, eigenvectors = np.linalg.eigh(duals.T @ duals / len(self.signals[0]))
        factor: Floats = eigenvectors * np.sqrt(eigenvalues.clip(0))
        return factor

    def compute_moments(self, layer: int, features: Floats | None = None) -> Moments:
        """Return the damped moments of ``features``, by default of all of the layer's inputs."""
        features = self.get_features(layer) if features is None else features
        mean, covariance = moments(features, self.compute_row_weights(layer))
        return Moments(mean, covariance + self.damping * np.diag(covariance.diagonal()))


def _score_by_selection(layers: Sequence[Layer], curvature: _LayerCurvature, source: int) -> Floats:
    """Return each ``source`` channel's error reduction over all readers, in selection order."""
    signal = curvature.signals[curvature.output_signals[source]]
    source_indices = [
        np.full(curvature.signals[output].shape[1], k)
        for k, output in enumerate(curvature.output_signals)
    ]
    readers = [index for index, layer in enumerate(layers) if source in layer.sources]
    scores = np.zeros(signal.shape[1])
    if not readers:
        return scores
    parts = []
    for index in readers:
        rows = layers[index].adder.weights[
            concatenate_source_values(layers[index], source_indices) == source
        ]
        weights = rows.reshape(-1, len(scores), rows.shape[1]).sum(axis=0)
        parts.append(weights @ curvature.factorize_curvature(index))
    weights = np.hstack(parts)
    is_read = weights.any(axis=1)
    if is_read.any():
        statistics = curvature.compute_moments(readers[0], signal[:, is_read])
        selection = select(statistics, weights[is_read], rank_tolerance=RANK_TOLERANCE)
        scores[np.flatnonzero(is_read)[selection.chosen]] = _compute_gains(selection.errors)
    return scores


def _refit_layer(layer: Layer, statistics: Moments, candidates: Masks) -> Layer:
    """Return the least-squares fit of ``layer`` on the connections in the mask ``candidates``."""
    weights, bias = np.zeros(candidates.shape), layer.adder.bias.astype(float)
    groups: dict[bytes, list[int]] = {}
    for neuron, column in enumerate(candidates.T):
        groups.setdefault(column.tobytes(), []).append(neuron)
    for neurons in groups.values():
        original, group_candidates = layer.adder.weights[:, neurons], candidates[:, neurons[0]]
        selection = select(
            statistics, original, candidates=group_candidates, rank_tolerance=RANK_TOLERANCE
        )
        weights[:, neurons], shift = selection.fit()
        bias[neurons] += shift
    return replace_weights(layer, weights, bias)


def _compute_gains(errors: Floats) -> Floats:
    """Return each step's error reduction, raised to that of any later step, which requires it."""
    gains: Floats = np.maximum.accumulate(-np.diff(errors)[::-1])[::-1]
    return gains


def _mask_top_scores(scores: Sequence[Floats], count: int | None) -> list[Masks]:
    """Mask the ``count`` largest positive values of all arrays; ties go to the earlier value."""
    flat = np.concatenate([np.zeros(0), *[score.ravel() for score in scores]])
    kept = flat > 0
    if count is not None:
        kept[np.argsort(-flat, kind="stable")[count:]] = False
    parts = np.split(kept, np.cumsum([score.size for score in scores], dtype=int))
    return [part.reshape(score.shape) for part, score in zip(parts, scores, strict=False)]
