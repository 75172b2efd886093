"""Conversion of a binarized student to the integer design that computes the same function."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from binsum.quant.design import (
    DesignBuilder,
    Geometry,
    Integers,
    Neuron,
    Output,
    Pixels,
    Pool,
    Sum,
    Window,
)
from binsum.quant.design.builder import NamedDesign, to_int_tuple
from binsum.quant.qat.activations import OutputGain, QuantizedActivation, RealSums
from binsum.quant.qat.addends import Addends
from binsum.quant.qat.convolution import ConvolutionAddends
from binsum.quant.qat.input_windows import InputWindows
from binsum.quant.qat.student import Student, StudentStage


@dataclass(frozen=True)
class SignalCodes:
    """The tensor that holds some of the student's signals as integers.

    Signal ``k`` is stored as its top ``bits[k]`` bits plus ``origins[k]``, or omitted if
    ``bits[k]`` is 0.
    """

    tensor: int
    bits: Integers
    origins: Integers


def emit_design(student: Student, output: Output) -> NamedDesign:
    """Return the design whose decoded scores are the student's outputs, rescaled by ``output``."""
    builder, bit_counts = DesignBuilder(student.input_windows.fields), student.count_bits_read()
    codes = [_emit_inputs(builder, student.input_windows, bit_counts[0])]
    for index, stage in enumerate(student.stages):
        sums = _emit_addends(builder, stage.addends, [codes[source] for source in stage.sources])
        if isinstance(stage.activation, OutputGain):
            output = _emit_scores(builder, sums, stage.activation, output)
        else:
            codes.append(_emit_activation(builder, sums, stage, bit_counts[index + 1]))
        # Only the stage's own sums read its addends; later sums rescale or pool them.
        for tensor, node in enumerate(builder.nodes, 1):
            if node.is_layer and node.sources == (sums.source,):
                builder.set_layer_name(tensor, stage.layer_name)
    return NamedDesign(builder.build(output), builder.layer_names)


def _emit_inputs(builder: DesignBuilder, windows: InputWindows, bits: Integers) -> SignalCodes:
    tensor, used = 0, np.flatnonzero(bits)
    shifts = windows.widths[windows.channels] - bits
    origins = windows.origins[windows.channels] >> shifts
    if pixels := windows.pixels:
        (height, width), inputs = pixels.grid, to_int_tuple(pixels.table.ravel())
        tensor = builder.add_node(Pixels(height=height, width=width, inputs=inputs))
    tensor = _emit_truncation(builder, tensor, used, shifts[used], origins[used], bits[used])
    return SignalCodes(tensor, bits, origins)


def _emit_scores(
    builder: DesignBuilder, sums: RealSums, gain: OutputGain, output: Output
) -> Output:
    """Add the final sums, and return ``output`` adjusted to their units."""
    exponents, has_shared_gain = sums.compute_exponents(), len(gain.gains) == 1
    if has_shared_gain:
        exponents[:] = exponents.min()
    # An offset that affects no comparison costs nothing as part of the output port's decoding.
    port_offsets = sums.offsets[0] if has_shared_gain else sums.offsets
    builder.add_node(replace(sums, offsets=sums.offsets - port_offsets).create_node(exponents, 0.5))
    scales = np.array(output.scales) * gain.gains
    offsets = np.array(output.offsets) + scales * port_offsets
    return Output(
        kind=output.kind,
        names=output.names,
        scales=tuple((scales * np.exp2(exponents)).tolist()),
        offsets=tuple(offsets.tolist()),
    )


def _emit_activation(
    builder: DesignBuilder, sums: RealSums, stage: StudentStage, bits: Integers
) -> SignalCodes:
    assert isinstance(stage.activation, QuantizedActivation)
    if stage.sum_pool:
        sums = _emit_sum_pool(builder, sums, stage.sum_pool.geometry)
    tensor = stage.activation.emit_nodes(builder, sums, np.flatnonzero(bits), bits[bits > 0])
    if stage.max_pool:
        tensor = _emit_pool(builder, tensor, stage.max_pool.geometry, "maximum")
    return SignalCodes(tensor, bits, np.zeros_like(bits))


def _emit_truncation(
    builder: DesignBuilder,
    source: int,
    channels: Integers,
    shifts: Integers,
    lows: Integers,
    bits: Integers,
) -> int:
    highs = lows + (1 << bits) - 1
    return builder.add_requantize(source, channels=channels, shifts=shifts, lows=lows, highs=highs)


def _emit_pool(
    builder: DesignBuilder, source: int, geometry: Geometry, operation: Literal["maximum", "sum"]
) -> int:
    """No signal's code is negative, so zero padding never changes a maximum."""
    padding = (0,) * len(builder.bounds[source])
    return builder.add_node(
        Pool(sources=(source,), geometry=geometry, padding=padding, operation=operation)
    )


def _emit_sum_pool(builder: DesignBuilder, sums: RealSums, geometry: Geometry) -> RealSums:
    """Pool ``sums``. The offsets are added afterwards, so that they are rounded only once."""
    active = np.flatnonzero([len(terms) for terms in sums.terms])
    varying = replace(sums.select_sums(active), offsets=np.zeros(len(active)))
    exponents = varying.compute_exponents()
    tensor = _emit_pool(builder, builder.add_node(varying.create_node(exponents)), geometry, "sum")
    terms: list[list[tuple[int, float]]] = [[] for _ in sums.terms]
    for channel, (index, exponent) in enumerate(zip(active, exponents.tolist(), strict=True)):
        terms[index].append((channel, 2.0**exponent))
    return RealSums(tensor, terms, sums.offsets * geometry.taps)


def _concatenate_codes(builder: DesignBuilder, sources: list[SignalCodes]) -> SignalCodes:
    return SignalCodes(
        builder.add_concatenate([source.tensor for source in sources]),
        np.concatenate([source.bits for source in sources]),
        np.concatenate([source.origins for source in sources]),
    )


def _emit_window(
    builder: DesignBuilder, kernel: ConvolutionAddends, sources: list[SignalCodes]
) -> SignalCodes:
    """Add the window columns that ``kernel`` reads."""
    geometry, channel_count = kernel.window.geometry, len(kernel.window.padding)
    if kernel.has_padding_flag and kernel.count_bits_read()[-1]:
        zero = Sum(sources=(sources[0].tensor,), neurons=(Neuron(offset=0, adders=()),))
        flag = SignalCodes(builder.add_node(zero), np.ones(1, np.int64), np.zeros(1, np.int64))
        sources = [*sources, flag]
    image = _concatenate_codes(builder, sources)
    if geometry.taps == 1 and geometry.grid == geometry.source and not geometry.padded:
        return image
    columns, stored = np.unique(kernel.sources), np.flatnonzero(image.bits)
    taps, channels = np.divmod(columns, channel_count)
    cells = np.floor(kernel.window.padding[stored] * np.exp2(image.bits[stored])).astype(np.int64)
    window = Window(
        sources=(image.tensor,),
        geometry=geometry,
        padding=to_int_tuple(image.origins[stored] + cells),
        taps=to_int_tuple(taps),
        channels=to_int_tuple(np.searchsorted(stored, channels)),
    )
    bits, origins = np.zeros((2, len(kernel.centers)), np.int64)
    bits[columns], origins[columns] = image.bits[channels], image.origins[channels]
    return SignalCodes(builder.add_node(window), bits, origins)


def _emit_addends(builder: DesignBuilder, addends: Addends, sources: list[SignalCodes]) -> RealSums:
    """Add the nodes that extract each addend's top bits, and return the sums over those."""
    codes = (
        _emit_window(builder, addends, sources)
        if isinstance(addends, ConvolutionAddends)
        else _concatenate_codes(builder, sources)
    )
    pairs = np.stack([addends.sources, addends.bits.astype(np.int64)])
    (signals, bits), channels = np.unique(pairs, axis=1, return_inverse=True)
    shifts = codes.bits[signals] - bits
    lows = codes.origins[signals] >> shifts
    source_channels = np.cumsum(codes.bits > 0)[signals] - 1
    tensor = _emit_truncation(builder, codes.tensor, source_channels, shifts, lows, bits)
    weights = addends.weights.astype(float)
    lsb_weights = weights * np.exp2(-bits[channels])
    constants = lsb_weights * (0.5 - lows[channels]) - weights * addends.centers[addends.sources]
    terms: list[list[tuple[int, float]]] = [[] for _ in addends.sum_deviations]
    for target, channel, weight in zip(
        addends.targets, channels, lsb_weights.tolist(), strict=True
    ):
        terms[target].append((int(channel), weight))
    return RealSums(tensor, terms, addends.offsets + addends.sum_by_target(constants))
