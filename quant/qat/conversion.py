"""Conversion of a float network to a student that approximates it closely."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binsum.quant.design import FLAT, Axis, Field, Geometry, Grid
from binsum.quant.graph.activations import Activation, Clip, Identity, Relu, Threshold
from binsum.quant.graph.dual_graph import Floats
from binsum.quant.graph.layers import (
    Layer,
    LayeredNetwork,
    fold_input_affine,
)
from binsum.quant.graph.quantizers import Quantizer
from binsum.quant.graph.spatial import PoolVertex, WindowVertex, from_planes, to_planes
from binsum.quant.graph.vertices import Adder, Products, concatenate_signals
from binsum.quant.qat.activations import (
    LookupActivation,
    OutputGain,
    ProductActivation,
    QuantizedActivation,
    SaturatingActivation,
    ThresholdActivation,
)
from binsum.quant.qat.addends import Addends
from binsum.quant.qat.convolution import INSIDE, OUTSIDE, ConvolutionAddends
from binsum.quant.qat.input_windows import MAX_BITS, Coverage, InputWindows
from binsum.quant.qat.student import Student, StudentStage, get_max_traced_samples

THRESHOLDS_PER_SUM = 4
THRESHOLD_SLOPE = 0.5
# A padding error below this fraction of the signal's range needs no padding flag.
PADDING_TOLERANCE = 2.0**-8
# A layer is sparse if its neurons are active on less than SPARSE_ACTIVITY of the rows. Its
# information is then in rare large values, so it gets a wider range, and SPARSE_EXTRA_BITS more
# bits to resolve the small values.
SPARSE_ACTIVITY, SPARSE_EXTRA_BITS = 1 / 3, 2


@dataclass(frozen=True)
class SignalMapping:
    """How a float signal is represented by the student's signal ``index``.

    Each float channel equals its offset plus ``scales`` times ``copies`` adjacent student channels.
    Addends that read it start with ``extra_bits`` more than the default width.
    """

    index: int
    scales: Floats
    offsets: Floats
    max_bits: NDArray[Any]
    copies: int = 1
    grid: Grid = FLAT
    extra_bits: int | NDArray[Any] = 0


def convert_to_student(
    network: LayeredNetwork,
    fields: Sequence[Field],
    rows: NDArray[Any],
    *,
    classifier: bool,
    thresholds: bool = False,
    bits: int = 5,
    coverage: Coverage | None = None,
) -> Student:
    """Return a student with ``bits``-bit addends, calibrated on ``rows`` and ``coverage``.

    With ``thresholds``, each hidden neuron becomes several threshold neurons on one sum.
    """
    layers, rows = network.layers, rows[: get_max_traced_samples(network)]
    pixels = network.pixels
    input_windows = InputWindows.from_rows(
        fields, rows, bits=bits, pixels=pixels, coverage=coverage
    )
    if coverage:
        # The student sees an input only within its window.
        starts = input_windows.starts
        rows = coverage.rows[: get_max_traced_samples(network)].clip(
            starts, starts + input_windows.spans
        )
    first, grid = input_windows.channels, pixels.grid if pixels else FLAT
    signals = [
        SignalMapping(
            0,
            input_windows.spans[first],
            input_windows.starts[first],
            input_windows.bits[first],
            1,
            grid,
            input_windows.extra_bits[first],
        )
    ]
    values = [pixels.rule(rows.astype(np.float32))[0] if pixels else rows.astype(np.float32)]
    stages: list[StudentStage] = []
    for layer in layers:
        mappings, inputs = [signals[s] for s in layer.sources], [values[s] for s in layer.sources]
        for part in _split_layer(layer, mappings[0].grid):
            signal, value = _add_stages(
                stages, part, mappings, inputs, classifier, thresholds, bits
            )
            mappings, inputs = [signal], [value]
        signals.append(signal)
        values.append(value)
    student = Student(input_windows, tuple(stages))
    student.prune_and_recenter(input_windows.encode_signals(rows))
    return student


def _split_layer(layer: Layer, grid: Grid) -> list[Layer]:
    """Split ``layer`` so that images are read through windows and sum pools apply only to sums."""
    if grid != FLAT and not layer.window:
        geometry = Geometry(rows=Axis(size=grid.height), columns=Axis(size=grid.width))
        layer = replace(layer, window=WindowVertex(geometry, np.zeros(len(layer.adder.weights))))
    if not layer.pool or layer.pool.operation != "sum" or isinstance(layer.activation, Identity):
        return [layer]
    count = len(layer.adder.bias)
    identity = Adder(np.eye(count, dtype=np.float32), np.zeros(count, np.float32))
    pooling_layer = Layer((), identity, Identity(), pool=layer.pool)
    assert layer.window
    return [replace(layer, pool=None), *_split_layer(pooling_layer, layer.window.geometry.grid)]


def _add_stages(
    stages: list[StudentStage],
    layer: Layer,
    mappings: list[SignalMapping],
    inputs: list[Floats],
    classifier: bool,
    thresholds: bool,
    bits: int,
) -> tuple[SignalMapping, Floats]:
    """Append the stages for ``layer``. Returns its output's mapping and float values."""
    sums, pool = _compute_float_sums(layer, inputs), layer.pool
    if layer.products:
        layer, stage, signal = _create_product_stage(
            layer, layer.products, mappings, concatenate_signals(inputs), bits
        )
        stages.append(stage)
        mappings = [*mappings, replace(signal, index=len(stages))]
    sum_pool, max_pool = (pool, None) if pool and pool.operation == "sum" else (None, pool)
    totals = sum_pool.rule(sums)[0] if sum_pool else sums
    shape: QuantizedActivation | OutputGain
    starts: Floats
    if layer.activation is None:
        spans = _replace_zeros(sums.std(keepdims=True)[0] if classifier else sums.std(axis=0))
        shape, starts, values = OutputGain(spans), np.zeros(len(spans)), sums
        signal = SignalMapping(0, np.ones(sums.shape[1]), np.zeros(sums.shape[1]), np.empty(0))
    else:
        values = layer.activation.value(totals)
        if max_pool:
            values = max_pool.rule(values)[0]
            totals = _select_max_pool_sums(totals, layer.activation, max_pool)
        shape, starts, spans, signal = _convert_activation(
            layer.activation, totals, thresholds, bits
        )
    starts = starts / (sum_pool.geometry.taps if sum_pool else 1)
    weights, bias = layer.adder.weights / spans, (layer.adder.bias - starts) / spans
    addends = _create_addends(
        mappings, weights, bias, _replace_zeros(sums.std(axis=0) / spans), bits, layer.window
    )
    sources = tuple(each.index for each in mappings)
    stages.append(
        StudentStage(sources, addends, shape, len(signal.scales), sum_pool, max_pool, layer.name)
    )
    sliding = pool or layer.window
    grid = sliding.geometry.grid if sliding else FLAT
    return replace(signal, index=len(stages), grid=grid), values


def _compute_float_sums(layer: Layer, inputs: list[Floats]) -> Floats:
    if not (window := layer.window):
        products = [layer.products.rule(*inputs)[0]] if layer.products else []
        return layer.adder.rule(*inputs, *products)[0]
    # Accumulate tap by tap, because all window columns of all rows might not fit in memory.
    planes, sums = (
        to_planes(concatenate_signals(inputs), window.geometry.source.positions),
        layer.adder.bias,
    )
    for columns in np.arange(len(layer.adder.weights)).reshape(window.geometry.taps, -1):
        sums = (
            sums
            + from_planes(window.gather_columns(planes, columns)) @ layer.adder.weights[columns]
        )
    return sums


def _select_max_pool_sums(sums: Floats, activation: Activation, pool: PoolVertex) -> Floats:
    """Return the sums that can win a max pool. Only their range must be resolved."""
    highest = pool.rule(sums)[0]
    if isinstance(activation, Relu | Clip | Identity):
        return highest
    # Other activations may be non-monotonic, so the minimum can win too.
    return np.concatenate([highest, -pool.rule(-sums)[0]])


def _replace_zeros(lengths: Floats) -> Floats:
    return np.where(lengths > 1e-30, lengths, 1.0)


def _create_addends(
    mappings: list[SignalMapping],
    weights: Floats,
    bias: Floats,
    sum_deviations: Floats,
    bits: int,
    window: WindowVertex | None = None,
) -> Addends:
    """Convert ``weights`` on the float signals to addends on the student's signals."""
    offsets = np.concatenate([signal.offsets for signal in mappings])
    copies = np.concatenate([np.full(len(signal.offsets), signal.copies) for signal in mappings])
    scales = np.concatenate([signal.scales for signal in mappings])
    max_bits = np.concatenate([signal.max_bits for signal in mappings])
    initial_bits = bits + np.concatenate(
        [np.full(len(mapping.scales), mapping.extra_bits) for mapping in mappings]
    )
    by_tap = weights.reshape(-1, len(offsets), len(bias))
    bias = bias + offsets @ by_tap.sum(axis=0)
    scaled = np.repeat(by_tap, copies, axis=1) * scales[:, None]
    if not window:
        return Addends(
            scaled[0], bias, bits=initial_bits, max_bits=max_bits, sum_deviations=sum_deviations
        )
    padding, residuals = _quantize_padding(window.padding - offsets, scales, max_bits, copies)
    if has_padding_flag := window.geometry.padded and bool(residuals.any()):
        flags = residuals @ by_tap / (OUTSIDE - INSIDE)
        scaled, bias = np.hstack([scaled, flags[:, None]]), bias - INSIDE * flags.sum(axis=0)
        padding, max_bits = np.append(padding, OUTSIDE), np.append(max_bits, 1)
        initial_bits = np.append(initial_bits, 1)
    return ConvolutionAddends(
        WindowVertex(window.geometry, padding),
        np.concatenate(scaled),
        bias,
        has_padding_flag=has_padding_flag,
        bits=np.tile(initial_bits, len(scaled)),
        max_bits=np.tile(max_bits, len(scaled)),
        sum_deviations=sum_deviations,
    )


def _quantize_padding(
    requested: Floats, scales: Floats, max_bits: NDArray[Any], copies: NDArray[Any]
) -> tuple[Floats, Floats]:
    """Return the signal values nearest to ``requested`` above each offset, and their residuals."""
    float_channels = np.repeat(np.arange(len(copies)), copies)
    totals, cells = np.bincount(float_channels, scales), np.exp2(max_bits)
    fractions = np.divide(requested, totals, out=np.zeros(len(totals)), where=totals != 0)[
        float_channels
    ]
    padding = (np.clip(np.floor(fractions * cells), 0, cells - 1) + 0.5) / cells
    residuals = requested - np.bincount(float_channels, scales * padding)
    return padding, residuals * (abs(residuals) > PADDING_TOLERANCE * abs(totals))


def _compute_range(values: Floats, bits: int) -> Floats:
    """Return each channel's range, without the outliers that a width of ``bits`` can ignore."""
    tail = 4.0 ** (1 - bits)
    return np.quantile(values, [tail, 1 - tail], axis=0)


def _compute_sparse_maxima(sums: Floats, bits: int) -> Floats:
    """Return ``_compute_range``'s upper bounds as if each neuron were active on half the rows."""
    tails = 4.0 ** (1 - bits) * np.minimum(2 * (sums > 0).mean(axis=0), 1)
    return np.array([np.quantile(each, 1 - tail) for each, tail in zip(sums.T, tails, strict=True)])


def _is_sparse(activation: Activation, sums: Floats) -> bool:
    """Return whether ReLU-like neurons are rarely active. Dead neurons do not count."""
    active = (sums > 0).mean(axis=0)
    below, zero, above = activation.value(np.array([[-4.0], [0.0], [4.0]])).ravel()
    rectifies = abs(below - zero) < (above - zero) / 3 and not isinstance(activation, Quantizer)
    return bool(rectifies and active.sum() < SPARSE_ACTIVITY * np.count_nonzero(active))


def _convert_activation(
    activation: Activation, sums: Floats, thresholds: bool, bits: int
) -> tuple[QuantizedActivation, Floats, Floats, SignalMapping]:
    """Return the quantized activation, the start and span of its input range, and its mapping."""
    count = sums.shape[1]
    first, last = _compute_range(sums, bits)
    if isinstance(activation, Threshold):
        spans = _replace_zeros(sums.std(axis=0))
        # The top bit of a signal reads as 1/4 or 3/4.
        signal = SignalMapping(0, np.full(count, 2.0), np.full(count, -0.5), np.ones(count))
        return (
            ThresholdActivation(np.zeros((count, 1)), slope=THRESHOLD_SLOPE),
            np.zeros(count),
            spans,
            signal,
        )
    extra_bits = SPARSE_EXTRA_BITS * (not thresholds and _is_sparse(activation, sums))
    if extra_bits:
        last = _compute_sparse_maxima(sums, bits + extra_bits)
    if isinstance(activation, Relu):
        first, last = np.maximum(first, 0), np.where(last > 0, last, sums.max(axis=0).clip(0))
    if isinstance(activation, Clip):
        first, last = np.clip([first, last], activation.low, activation.high)
    if isinstance(activation, Quantizer):
        # The outermost steps are constant, but the lookup table needs an entry on each.
        first, last = np.clip([first, last], activation.low - 0.5, activation.high + 0.5)
    else:
        first, last = _trim_flat_ends(activation, first, np.maximum(first, last), bits)
    spans = _replace_zeros(last - first)
    max_bits = np.full(count, MAX_BITS)
    if thresholds:
        copies = THRESHOLDS_PER_SUM
        edges = np.linspace(0, 1, copies + 1)
        outputs = activation.value(np.linspace(first, last, copies + 1))
        increments = np.diff(outputs, axis=0).T
        signal = SignalMapping(
            0,
            2 * increments.ravel(),
            outputs[0] - increments.sum(axis=1) / 2,
            np.ones(increments.size),
            copies,
        )
        levels = np.tile((edges[1:] + edges[:-1]) / 2, (count, 1))
        return ThresholdActivation(levels, slope=THRESHOLD_SLOPE * copies), first, spans, signal
    if isinstance(activation, Relu | Clip | Identity):
        return (
            SaturatingActivation(),
            first,
            spans,
            SignalMapping(0, last - first, first, max_bits, extra_bits=extra_bits),
        )
    outputs = activation.value(np.linspace(first, last, 256))
    low, output_range = outputs.min(axis=0), np.ptp(outputs, axis=0)
    lookup = LookupActivation(
        activation,
        np.stack([first, first + spans]),
        np.stack([low, low + _replace_zeros(output_range)]),
    )
    return (
        lookup,
        first,
        spans,
        SignalMapping(0, output_range, low, max_bits, extra_bits=extra_bits),
    )


def _trim_flat_ends(
    activation: Activation, first: Floats, last: Floats, bits: int
) -> tuple[Floats, Floats]:
    """Remove the ends of [``first``, ``last``] on which ``activation`` is constant."""
    grid = np.linspace(first, last, 1024)
    outputs = activation.value(grid)
    flat = np.ptp(outputs, axis=0) * 2.0 ** -(bits + 1)
    start = np.maximum((abs(outputs - outputs[0]) > flat).argmax(axis=0) - 1, 0)
    end = np.maximum((abs(outputs - outputs[-1]) > flat)[::-1].argmax(axis=0) - 1, 0)
    if isinstance(activation, Relu | Identity):
        return first, last
    columns = np.arange(len(first))
    return grid[start, columns], grid[-1 - end, columns]


def _create_product_stage(
    layer: Layer, products: Products, mappings: list[SignalMapping], inputs: Floats, bits: int
) -> tuple[Layer, StudentStage, SignalMapping]:
    """Return ``layer`` rewritten to read a product stage, that stage, and its output's mapping.

    The factors are centered, which minimizes their bit widths.
    """
    means = inputs.mean(axis=0)
    centered = fold_input_affine(layer, np.ones(len(means)), means).adder
    bias = centered.bias - means @ centered.weights[: len(means)]
    layer = replace(layer, adder=type(centered)(centered.weights, bias))
    deviations = _replace_zeros(inputs.std(axis=0))
    standardized = (inputs - means) / deviations
    product_ranges = _replace_zeros(
        2 * abs(_compute_range(products.rule(standardized)[0], bits)).max(axis=0)
    )
    operands = np.stack([products.left, products.right], axis=1).ravel()
    sum_deviations = np.repeat(product_ranges**-0.5, 2)
    weights = np.zeros((len(means), len(operands)))
    weights[operands, np.arange(len(operands))] = sum_deviations / deviations[operands]
    addends = _create_addends(mappings, weights, -means @ weights, sum_deviations, bits)
    scales = product_ranges * deviations[products.left] * deviations[products.right]
    stage = StudentStage(
        tuple(signal.index for signal in mappings),
        addends,
        ProductActivation(),
        len(product_ranges),
    )
    return (
        layer,
        stage,
        SignalMapping(0, scales, -scales / 2, np.full(len(product_ranges), MAX_BITS)),
    )
