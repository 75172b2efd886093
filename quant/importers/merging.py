"""Merges the small layers of a convolutional network, so that no signal is quantized needlessly."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from binsum.quant.design.geometry import Axis, Geometry
from binsum.quant.graph.activations import Activation, Identity
from binsum.quant.graph.layers import Layer, join_layer_names
from binsum.quant.graph.spatial import PoolVertex, WindowVertex
from binsum.quant.graph.vertices import Adder
from binsum.quant.importers.affine import Array
from binsum.quant.importers.stages import create_finite_adder

SAMPLE_POINTS = np.linspace(-16, 16, 1025)[:, None]


def merge_layers(layers: Sequence[Layer]) -> list[Layer]:
    """Return fewer layers that compute the same function."""
    layers = _remove_dead_layers(layers)
    while _merge_once(layers):
        layers = _remove_dead_layers(layers)
    return [
        replace(
            _trim_padding(layer), adder=create_finite_adder(layer.adder.weights, layer.adder.bias)
        )
        for layer in layers
    ]


def _merge_once(layers: list[Layer]) -> bool:
    for index, layer in enumerate(layers):
        source, *others = layer.sources
        is_only_reader = (
            source and not others and sum(source in each.sources for each in layers) == 1
        )
        if is_only_reader and (merged := _merge_pair(layers[source - 1], layer)):
            layers[index] = merged
            return True
    return False


def _remove_dead_layers(layers: Sequence[Layer]) -> list[Layer]:
    """Return the layers that the last one depends on."""
    live = {0, len(layers)}
    for index in range(len(layers), 0, -1):
        if index in live:
            live.update(layers[index - 1].sources)
    source_indices = {old: new for new, old in enumerate(sorted(live))}
    return [
        replace(layer, sources=tuple(source_indices[source] for source in layer.sources))
        for index, layer in enumerate(layers, 1)
        if index in live
    ]


def _merge_pair(first: Layer, second: Layer) -> Layer | None:
    """Return one layer that is equivalent to both, if any. Only ``second`` may read ``first``."""
    weights, linear = second.adder.weights, isinstance(first.activation, Identity)
    if first.pool:
        # A maximum commutes with any nondecreasing function.
        is_monotonic = (
            _is_selection(weights) and (weights >= 0).all() and is_nondecreasing(second.activation)
        )
        if (
            linear
            and first.pool.operation == "maximum"
            and is_monotonic
            and not (second.window or second.pool)
        ):
            return replace(_compose_layers(first, second), pool=first.pool)
        return None
    if linear and not (first.window and second.window):
        merged = _compose_layers(first, second)
        sizes = [np.count_nonzero(layer.adder.weights) for layer in (merged, first, second)]
        if sizes[0] > sizes[1] + sizes[2]:
            return None
        return _pull_back_padding(merged, second.window, first.adder) if second.window else merged
    unchanged = np.array_equal(weights, np.eye(len(weights))) and not second.adder.bias.any()
    if unchanged and isinstance(second.activation, Identity) and not second.window:
        return replace(first, pool=second.pool)
    return None


def _compose_layers(first: Layer, second: Layer) -> Layer:
    """Return ``second`` composed with the sums of ``first``."""
    taps = second.adder.weights.reshape(-1, len(first.adder.bias), len(second.adder.bias))
    weights = np.concatenate(first.adder.weights @ taps)
    adder = Adder(weights, second.adder.bias + first.adder.bias @ taps.sum(axis=0))
    window = second.window or first.window
    return replace(
        first,
        adder=adder,
        activation=second.activation,
        window=window,
        pool=second.pool,
        name=join_layer_names([first.name, second.name]),
    )


def _pull_back_padding(layer: Layer, window: WindowVertex, inner: Adder) -> Layer | None:
    """Return ``layer`` with the padding that ``inner`` maps to that of ``window``, if it exists."""
    target = window.padding - inner.bias
    lengths = np.square(inner.weights).sum(axis=0)
    padding = inner.weights @ (target / np.where(lengths > 0, lengths, 1))
    if window.geometry.padded and not np.allclose(padding @ inner.weights, target, 1e-9, 0):
        return None
    return replace(layer, window=WindowVertex(window.geometry, padding * window.geometry.padded))


def _is_selection(weights: Array) -> bool:
    return bool(np.count_nonzero(weights, axis=0).max() <= 1)


def is_nondecreasing(activation: Activation | None) -> bool:
    return activation is not None and bool(
        (np.diff(activation.value(SAMPLE_POINTS), axis=0) >= 0).all()
    )


def _trim_padding(layer: Layer) -> Layer:
    """Remove the padding that only produces positions which the layer's pooling never reads."""
    if not (layer.window and layer.pool) or layer.pool.geometry.padded:
        return layer
    window, pool = layer.window.geometry, layer.pool.geometry
    if min(pool.columns.span, window.columns.outputs) == 1:
        return layer
    pairs = _trim_axis(window.rows, pool.rows), _trim_axis(window.columns, pool.columns)
    window, pool = (
        Geometry(rows=rows, columns=columns) for rows, columns in zip(*pairs, strict=True)
    )
    return replace(
        layer,
        window=WindowVertex(window, layer.window.padding),
        pool=PoolVertex(pool, layer.pool.operation),
    )


def _trim_axis(window: Axis, pool: Axis) -> tuple[Axis, Axis]:
    unread = pool.size - 1 - int(pool.tap_positions.max())
    window = window.model_copy(update={"after": max(window.after - unread * window.stride, 0)})
    return window, pool.model_copy(update={"size": window.outputs})
