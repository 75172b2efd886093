"""Translates a quantized network, layer by layer, into the design with the same integers."""

from collections.abc import Sequence

import numpy as np

from binsum.quant.design import Field, Integers, Pixels, Pool, Product, Window
from binsum.quant.design.builder import DesignBuilder, NamedDesign, to_int_tuple
from binsum.quant.graph import spatial
from binsum.quant.graph.activations import Identity, Relu, Sign, Threshold
from binsum.quant.graph.dual_graph import Floats
from binsum.quant.graph.layers import (
    Layer,
    LayeredNetwork,
    fold_input_affine,
)
from binsum.quant.graph.quantizers import Quantizer
from binsum.quant.methods.exact.activation_chains import ActivationChain, ChainLink
from binsum.quant.methods.exact.ratios import (
    CANCELLATION_ERROR,
    approximate_integer_ratios,
    find_integer_ratios,
    find_small_fractions,
)
from binsum.quant.methods.exact.scores import OutputKind, add_scores
from binsum.quant.methods.exact.step_functions import add_step_functions
from binsum.quant.methods.exact.tensors import (
    PendingSums,
    ScaledTensor,
    SumWidthError,
    add_scaling,
    add_sums,
    compute_sum_bounds,
)
from binsum.support.errors import BinsumError

Signal = ScaledTensor | ActivationChain


class InexactError(Exception):
    """Why a layer has no exact integer form. The message continues the phrase "layer N ..."."""


def translate_network(
    network: LayeredNetwork,
    fields: Sequence[Field],
    kind: OutputKind,
    names: tuple[str, ...],
    *,
    select_last_index: bool = False,
) -> NamedDesign:
    """Return the exact design. ``network`` must be in float64, to recover its integers."""
    builder, layers = DesignBuilder(fields), network.layers
    signals: list[Signal] = [_add_inputs(builder, fields, network.pixels)]
    for number, layer in enumerate(layers, 1):
        try:
            chain = _extend_chain(signals, layer) or _add_layer_sums(builder, signals, layer)
            signal = _quantize_chain(builder, chain)
            signals.append(_add_pooling(builder, signal, layer.pool) if layer.pool else signal)
        except InexactError as error:
            raise BinsumError(
                f"--exact needs a model that is quantized throughout, but layer {number} of "
                f"{len(layers)}, with {len(layer.adder.bias):,} outputs, {error}. Leave out "
                "--exact and give --data, to have the model quantized."
            ) from None
        except ValueError as error:  # The builder rejects a node that overflows int64.
            raise SumWidthError from error
    try:
        output = add_scores(builder, chain, kind, names, select_last_index=select_last_index)
    except ValueError as error:
        raise SumWidthError from error
    return NamedDesign(builder.build(output), builder.layer_names)


def _add_inputs(
    builder: DesignBuilder, fields: Sequence[Field], pixels: spatial.PixelsVertex | None
) -> ScaledTensor:
    scales, offsets = np.array([(field.scale, field.offset) for field in fields]).T
    if not pixels:
        return ScaledTensor(0, scales, offsets)
    height, width = pixels.grid
    tensor = builder.add_node(
        Pixels(height=height, width=width, inputs=to_int_tuple(pixels.table.ravel()))
    )
    return ScaledTensor(tensor, scales[pixels.table[0]], offsets[pixels.table[0]])


def _extend_chain(signals: list[Signal], layer: Layer) -> ActivationChain | None:
    """Return an elementwise layer as one more link of an unquantized chain, if it is one."""
    source, weights = signals[layer.sources[0]], layer.adder.weights
    mixes = layer.sources[1:] or layer.window or layer.products
    if isinstance(source, ScaledTensor) or mixes or np.count_nonzero(weights, axis=0).max() > 1:
        return None
    averages = layer.pool and layer.pool.operation == "sum"
    if not layer.activation or (averages and isinstance(layer.activation, Identity)):
        return None
    link = ChainLink(weights.sum(axis=0), layer.adder.bias, layer.activation)
    return source.append_link(abs(weights).argmax(axis=0), link)


def _add_layer_sums(builder: DesignBuilder, signals: list[Signal], layer: Layer) -> ActivationChain:
    read = []
    for source in layer.sources:
        signals[source] = part = _convert_to_codes(builder, signals[source])
        read.append(part)
    tensors, scales, offsets = zip(*read, strict=True)
    codes = ScaledTensor(
        builder.add_concatenate(tensors), np.concatenate(scales), np.concatenate(offsets)
    )
    if layer.window and layer.window.geometry.padded:
        codes = _refine_for_padding(builder, codes, layer.window.padding)
    layer = fold_input_affine(layer, codes.scales, codes.offsets)
    tensor, weights = codes.tensor, layer.adder.weights
    row_sources = np.repeat(np.arange(len(read)), [len(each) for each in scales])
    if window := layer.window:
        used = np.flatnonzero(weights.any(axis=1))
        taps, channels = np.divmod(used, len(row_sources))
        node = Window(
            sources=(tensor,),
            geometry=window.geometry,
            padding=to_int_tuple(np.rint(window.padding * window.geometry.padded)),
            taps=to_int_tuple(taps),
            channels=to_int_tuple(channels),
        )
        tensor, weights, row_sources = builder.add_node(node), weights[used], row_sources[channels]
    if products := layer.products:
        left, right = to_int_tuple(products.left), to_int_tuple(products.right)
        tensor = builder.add_concatenate(
            [tensor, builder.add_node(Product(sources=(tensor,), left=left, right=right))]
        )
        row_sources = np.append(row_sources, np.full(len(left), len(read)))
    sums, gains = _find_integer_sums(builder, tensor, weights, row_sources, layer.name)
    return ActivationChain.from_sums(
        sums, ChainLink(gains, layer.adder.bias, layer.activation or Identity())
    )


def _find_integer_sums(
    builder: DesignBuilder,
    tensor: int,
    weights: Floats,
    row_sources: Integers,
    layer_name: str | None,
) -> tuple[PendingSums, Floats]:
    """Return integer sums, and the real unit of each. ``row_sources`` has each row's source."""
    if found := _factor_columns(weights):
        return PendingSums(tensor, found[0], layer_name), found[1]
    # Sources with unrelated scales, as in a skip connection, are first summed separately.
    parts = [weights * (row_sources == source)[:, None] for source in np.unique(row_sources)]
    if not (found := _factor_columns(np.hstack(parts))):
        raise InexactError("has weights that are not small integer multiples of one step")
    units = (found[1] * found[0].any(axis=0)).reshape(len(parts), -1)
    factors, gains = zip(*map(approximate_integer_ratios, units.T), strict=True)
    mixing = np.vstack([np.diag(row) for row in np.transpose(factors)])
    partial_sums = add_sums(builder, PendingSums(tensor, found[0], layer_name))
    return PendingSums(partial_sums, mixing), np.array(gains)


def _factor_columns(weights: Floats) -> tuple[Integers, Floats] | None:
    integers, units = np.zeros(weights.shape, np.int64), np.ones(weights.shape[1])
    for index, column in enumerate(weights.T):
        if not (found := find_integer_ratios(column)):
            return None
        integers[:, index], units[index] = found
    return integers, units


def _find_fractions(values: Floats, reason: str) -> Integers:
    """Return the numerators and the denominators of ``values``."""
    if not (found := find_small_fractions(values)):
        raise InexactError(reason)
    return np.array([each.as_integer_ratio() for each in found]).T


def _refine_for_padding(
    builder: DesignBuilder, codes: ScaledTensor, padding: Floats
) -> ScaledTensor:
    """Return ``codes`` at a resolution that represents ``padding`` exactly."""
    lows, highs = builder.get_bounds_array(codes.tensor)
    minima = codes.scales * lows + codes.offsets
    # A constant channel has no step of its own, and takes its distance to the padding.
    needs_step = (lows == highs) & (abs(padding - minima) > CANCELLATION_ERROR)
    scales = np.where(needs_step, abs(padding - minima), codes.scales)
    offsets = np.where(needs_step, minima - scales * lows, codes.offsets)
    padding_codes = (padding - offsets) / scales
    _, factors = _find_fractions(
        padding_codes, "pads its image with a value that its codes cannot hold"
    )
    return ScaledTensor(add_scaling(builder, codes.tensor, factors), scales / factors, offsets)


def _quantize_chain(builder: DesignBuilder, chain: ActivationChain) -> Signal:
    """Return the chains as codes, if they end in integers."""
    if not isinstance(chain.links[-1].activation, Quantizer | Threshold | Sign):
        return chain
    chain = chain.make_increasing()
    return add_step_functions(
        builder, chain.sums, chain.find_step_functions(*compute_sum_bounds(builder, chain.sums))
    )


def _convert_to_codes(builder: DesignBuilder, signal: Signal) -> ScaledTensor:
    """Return ``signal`` as codes. Without a quantizer, only a sum or its ReLU is exact."""
    if isinstance(signal, ScaledTensor):
        return signal
    sums, ((gains, offsets, activation), *others), _ = signal.make_increasing()
    reason = f"reads a {type(activation).__name__} that no quantizer follows"
    if others or not isinstance(activation, Identity | Relu):
        raise InexactError(reason)
    gains, sums = (
        np.where(gains > 0, gains, 1),
        sums._replace(weights=sums.weights * (gains > 0)),
    )
    if isinstance(activation, Identity):
        return ScaledTensor(add_sums(builder, sums), gains, offsets)
    gains = np.where(sums.weights.any(axis=0) | (offsets == 0), gains, abs(offsets))
    counts, factors = _find_fractions(offsets / gains, f"{reason}, and whose bias is not quantized")
    total = add_scaling(builder, add_sums(builder, sums), factors, counts)
    tensor = builder.add_requantize(
        total, lows=0, highs=builder.get_bounds_array(total)[1].clip(min=0)
    )
    return ScaledTensor(tensor, gains / factors, np.zeros(len(gains)))


def _add_pooling(builder: DesignBuilder, signal: Signal, pool: spatial.PoolVertex) -> Signal:
    def add_pool_node(tensor: int, padding: Integers) -> int:
        geometry, operation = pool.geometry, pool.operation
        return builder.add_node(
            Pool(
                sources=(tensor,),
                geometry=geometry,
                padding=to_int_tuple(padding),
                operation=operation,
            )
        )

    if isinstance(signal, ActivationChain) and pool.operation == "maximum" and signal.monotonic:
        chain = signal.make_increasing()
        total = add_sums(builder, chain.sums)
        eye = np.eye(len(chain.noise), dtype=np.int64)
        return chain._replace(
            sums=PendingSums(add_pool_node(total, builder.get_bounds_array(total)[0]), eye)
        )
    tensor, scales, offsets = _convert_to_codes(builder, signal)
    if pool.operation == "maximum":
        return ScaledTensor(
            add_pool_node(tensor, builder.get_bounds_array(tensor)[0]), scales, offsets
        )
    # A sum is never padded: the importer makes such a one a convolution.
    return ScaledTensor(
        add_pool_node(tensor, np.zeros(len(scales), np.int64)), scales, offsets * pool.geometry.taps
    )
