"""Quantized activations: vertices that map sums to signals in [0, 1), and the nodes they emit."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from binsum.quant.design import (
    BinaryAdder,
    DesignBuilder,
    Integers,
    Neuron,
    Product,
    Sum,
    Thresholds,
)
from binsum.quant.graph.activations import Activation
from binsum.quant.graph.dual_graph import Duals, Floats, Pullback, Vertex
from binsum.quant.qat.kernels import clip_to_unit_interval

MAX_TABLE_BITS = 10


@dataclass(frozen=True)
class RealSums:
    """Real-valued sums, not yet in a design. Sum ``j`` is ``offsets[j]`` plus ``terms[j]``.

    A term is a channel of the tensor ``source`` and the real weight of its least significant bit.
    """

    source: int
    terms: Sequence[Sequence[tuple[int, float]]]
    offsets: Floats

    def select_sums(self, indices: NDArray[np.intp]) -> RealSums:
        return RealSums(
            self.source, [self.terms[index] for index in indices], self.offsets[indices]
        )

    def compute_exponents(self) -> Integers:
        """Return, per sum, the largest exponent <= 0 whose power of two divides all its weights."""
        return np.array(
            [
                min(
                    (1 - weight.as_integer_ratio()[1].bit_length() for _, weight in terms),
                    default=0,
                )
                for terms in self.terms
            ],
            np.int64,
        )

    def create_node(self, exponents: Integers, rounding: float = 0.0) -> Sum:
        """Return the sums in units of ``2 ** exponents``, with floor(offset + ``rounding``)."""
        units = np.exp2(exponents)
        neurons = (
            Neuron(
                offset=int(np.floor(offset / unit + rounding)), adders=_create_adders(terms, unit)
            )
            for terms, offset, unit in zip(self.terms, self.offsets, units, strict=True)
        )
        return Sum(sources=(self.source,), neurons=tuple(neurons))


def _create_adders(terms: Sequence[tuple[int, float]], unit: float) -> tuple[BinaryAdder, ...]:
    """Return one binary adder per distinct weight."""
    masks: dict[int, set[int]] = defaultdict(set)
    for channel, weight in terms:
        scale = round(weight / unit)
        while scale and channel in masks[scale]:  # A mask holds a channel only once.
            masks[scale].remove(channel)
            scale *= 2
        masks[scale].add(channel)
    return tuple(
        BinaryAdder(scale=scale, members=tuple(sorted(masks[scale])))
        for scale in sorted(masks)
        if scale and masks[scale]
    )


class QuantizedActivation(Vertex):
    """An activation function in the form that the hardware implements."""

    # The cost of this layer's addends relative to the usual cost.
    cost_multiplier = 1.0

    def get_operand_sums(self, channels: NDArray[np.intp]) -> NDArray[np.intp]:
        """Return the indices of the sums that the output ``channels`` depend on."""
        return channels

    def fix_precision(self, bits: Integers) -> None:
        """Fix the internal bit widths, given the ``bits`` that are read of each output."""

    @abstractmethod
    def emit_nodes(
        self, builder: DesignBuilder, sums: RealSums, channels: NDArray[np.intp], bits: Integers
    ) -> int:
        """Add nodes, and return the tensor with the top ``bits`` of the output ``channels``."""


def _add_saturated_sums(builder: DesignBuilder, sums: RealSums, bits: Integers) -> int:
    """Add the sums, clipped to [0, 1) and truncated to ``bits`` bits."""
    exponents = np.minimum(sums.compute_exponents(), -bits)
    tensor = builder.add_node(sums.create_node(exponents))
    return builder.add_requantize(tensor, shifts=-exponents - bits, lows=0, highs=(1 << bits) - 1)


def _clip_signals(values: Floats) -> Floats:
    return clip_to_unit_interval(np.ascontiguousarray(values.T)).T


class SaturatingActivation(QuantizedActivation):
    """A clipped ReLU. The consuming layer zeroes the gradient outside [0, 1)."""

    def rule(self, *arguments: Floats) -> tuple[Floats, Pullback]:
        return _clip_signals(arguments[0]), lambda dual, _: Duals((dual,), {})

    def emit_nodes(
        self, builder: DesignBuilder, sums: RealSums, channels: NDArray[np.intp], bits: Integers
    ) -> int:
        return _add_saturated_sums(builder, sums.select_sums(channels), bits)


class ThresholdActivation(QuantizedActivation):
    """Several threshold neurons per sum. Consumers read only the top bit of each signal."""

    def __init__(self, levels: Floats, *, slope: float) -> None:
        """``levels`` has one row of thresholds per sum."""
        super().__init__(levels=levels.astype(np.float32))
        self.slope = slope

    def get_operand_sums(self, channels: NDArray[np.intp]) -> NDArray[np.intp]:
        return channels // int(self.parameters["levels"].shape[1])

    def rule(self, *arguments: Floats) -> tuple[Floats, Pullback]:
        levels = self.parameters["levels"]
        signals = arguments[0].T[:, None, :] - levels[:, :, None]
        signals *= self.slope
        signals += 0.5

        def pullback(dual: Floats, requires_grad: bool) -> Duals:
            duals = dual.T.reshape(signals.shape)
            gradients = {"levels": -self.slope * np.einsum("ijk->ij", duals)}
            return Duals((self.slope * duals.sum(axis=1).T,), gradients)

        return _clip_signals(signals.reshape(levels.size, -1).T), pullback

    def emit_nodes(
        self, builder: DesignBuilder, sums: RealSums, channels: NDArray[np.intp], bits: Integers
    ) -> int:
        used, sum_indices = np.unique(self.get_operand_sums(channels), return_inverse=True)
        sums = sums.select_sums(used)
        exponents = sums.compute_exponents()
        levels = self.parameters["levels"].ravel()[channels] - sums.offsets[sum_indices]
        counts = np.ceil(levels / np.exp2(exponents[sum_indices]))
        tensor = builder.add_node(replace(sums, offsets=np.zeros(len(used))).create_node(exponents))
        return builder.add_node(
            Thresholds(
                sources=(tensor,),
                channels=tuple(sum_indices.tolist()),
                levels=tuple((int(count),) for count in counts),
            )
        )


class LookupActivation(QuantizedActivation):
    """Any activation function, as a small lookup table on the saturated sum.

    Sums from 0 to 1 represent its arguments from ``domain[0]`` to ``domain[1]``, and signals from 0
    to 1 represent its values from ``value_range[0]`` to ``value_range[1]``.
    """

    def __init__(self, activation: Activation, domain: Floats, value_range: Floats) -> None:
        super().__init__()
        self.activation = activation
        self.domain, self.value_range = domain.astype(np.float32), value_range.astype(np.float32)
        self.bits = np.full(domain.shape[1], MAX_TABLE_BITS, np.int64)

    def fix_precision(self, bits: Integers) -> None:
        self.bits = np.minimum(bits + 1, MAX_TABLE_BITS)

    def rule(self, *arguments: Floats) -> tuple[Floats, Pullback]:
        (first, last), (low, high) = self.domain, self.value_range
        cells, clipped = np.exp2(self.bits, dtype=np.float32), _clip_signals(arguments[0])
        sums = first + (np.floor(clipped * cells) + 0.5) * ((last - first) / cells)
        values = self.activation.value(sums)

        def pullback(dual: Floats, requires_grad: bool) -> Duals:
            slope = self.activation.derivative(sums, values) * ((last - first) / (high - low))
            return Duals((dual * slope * (clipped == arguments[0]),), {})

        return _clip_signals((values - low) / (high - low)), pullback

    def emit_nodes(
        self, builder: DesignBuilder, sums: RealSums, channels: NDArray[np.intp], bits: Integers
    ) -> int:
        tensor = _add_saturated_sums(builder, sums.select_sums(channels), self.bits[channels])
        cells = 1 << self.bits
        signals, _ = self.rule(((np.arange(cells.max())[:, None] + 0.5) / cells).astype(np.float32))
        entries = (
            (signals[: cells[channel], channel] * (1 << int(count))).astype(int)
            for channel, count in zip(channels, bits, strict=True)
        )
        return builder.add_table(tensor, 0, entries)


class ProductActivation(QuantizedActivation):
    """Signal ``k`` is one half plus the product of sums ``2 k`` and ``2 k + 1``."""

    # Each bit of one factor adds a partial product as wide as the other factor.
    cost_multiplier = 3.0

    def get_operand_sums(self, channels: NDArray[np.intp]) -> NDArray[np.intp]:
        return np.stack([2 * channels, 2 * channels + 1], axis=1).ravel()

    def rule(self, *arguments: Floats) -> tuple[Floats, Pullback]:
        left, right = arguments[0][:, ::2], arguments[0][:, 1::2]

        def pullback(dual: Floats, requires_grad: bool) -> Duals:
            duals = np.empty_like(arguments[0])
            duals[:, ::2], duals[:, 1::2] = dual * right, dual * left
            return Duals((duals,), {})

        return _clip_signals(left * right + 0.5), pullback

    def emit_nodes(
        self, builder: DesignBuilder, sums: RealSums, channels: NDArray[np.intp], bits: Integers
    ) -> int:
        sums = sums.select_sums(self.get_operand_sums(channels))
        exponents = sums.compute_exponents()
        factors = builder.add_node(sums.create_node(exponents, rounding=0.5))
        pairs = tuple(range(len(exponents)))
        products = builder.add_node(Product(sources=(factors,), left=pairs[::2], right=pairs[1::2]))
        units = np.exp2(exponents[::2] + exponents[1::2]).tolist()
        terms = [[term] for term in enumerate(units)]
        return _add_saturated_sums(
            builder, RealSums(products, terms, np.full(len(bits), 0.5)), bits
        )


class OutputGain(Vertex):
    """Scales the last sums to outputs. Scores that are compared with each other share one gain."""

    def __init__(self, gains: Floats) -> None:
        super().__init__(logarithm=np.log(gains).astype(np.float32))

    @property
    def gains(self) -> Floats:
        return np.exp(self.parameters["logarithm"])

    def rule(self, *arguments: Floats) -> tuple[Floats, Pullback]:
        gains = self.gains
        outputs = arguments[0] * gains

        def pullback(dual: Floats, requires_grad: bool) -> Duals:
            gradient = np.einsum("ij,ij->j", dual, outputs).reshape(len(gains), -1).sum(axis=1)
            return Duals((dual * gains,), {"logarithm": gradient})

        return outputs, pullback
