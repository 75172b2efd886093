"""The node kinds that compute each position independently. ``BaseNode`` defines the interface."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pydantic

from binsum.quant.design.base import MAGNITUDE_LIMIT, BaseNode, Bounds, Index, Int63, Integers
from binsum.quant.design.digits import to_signed_digits
from binsum.quant.design.lookup import Lookup
from binsum.quant.design.ports import Record, get_bit_width

# A matrix with more entries and a lower density is multiplied in sparse format.
SPARSE_MIN_SIZE, SPARSE_MAX_DENSITY = 4000, 1 / 6


class BinaryAdder(Record):
    """``scale`` times the unweighted sum of the channels in ``members``: a row of 0/1 weights."""

    scale: Int63
    members: tuple[Index, ...]


class Neuron(Record):
    """An offset plus the sum of binary adders."""

    offset: Int63
    adders: tuple[BinaryAdder, ...]

    @classmethod
    def from_terms(cls, terms: Iterable[tuple[int, int]], offset: int) -> Self:
        """Decompose ``(channel, integer weight)`` pairs into one adder per signed power of two."""
        members_by_scale = defaultdict(list)
        for channel, weight in terms:
            for digit in to_signed_digits(int(weight)):
                members_by_scale[digit].append(int(channel))
        adders = (
            BinaryAdder(scale=scale, members=tuple(members))
            for scale, members in sorted(members_by_scale.items())
        )
        return cls(offset=int(offset), adders=tuple(adders))

    def compute_weights(self) -> dict[int, int]:
        """Return the total integer weight of each channel whose total is nonzero."""
        totals: dict[int, int] = defaultdict(int)
        for adder in self.adders:
            for member in adder.members:
                totals[member] += adder.scale
        return {channel: weight for channel, weight in totals.items() if weight}


@dataclass(eq=False)  # Equality of nodes also compares their cached attributes.
class _SumArrays:
    used_channels: Integers
    weights: Any  # A row for each neuron, dense or sparse.
    offsets: Integers
    max_l1_norm: float


class Sum(BaseNode):
    """One channel per neuron."""

    is_layer: ClassVar[bool] = True

    kind: Literal["sum"] = "sum"
    sources: tuple[Index]
    neurons: tuple[Neuron, ...]

    @classmethod
    def from_matrix(cls, source: int, weights: Integers, offsets: Integers) -> Self:
        """Return the sum ``x @ weights + offsets``, with each weight in signed digits."""
        neurons = (
            Neuron.from_terms(zip(np.flatnonzero(column), column[column != 0], strict=True), offset)
            for column, offset in zip(weights.T, offsets, strict=True)
        )
        return cls(sources=(source,), neurons=tuple(neurons))

    def to_matrix(self, channel_count: int) -> Integers:
        """Return the integer weights, with a row per source channel and a column per neuron."""
        weights = np.zeros((channel_count, len(self.neurons)), np.int64)
        for column, neuron in zip(weights.T, self.neurons, strict=True):
            totals = neuron.compute_weights()
            column[list(totals)] = list(totals.values())
        return weights

    def infer_bounds(self, source: Sequence[Bounds]) -> list[Bounds]:
        result = []
        for neuron in self.neurons:
            if any(max(adder.members, default=-1) >= len(source) for adder in neuron.adders):
                raise IndexError  # Also for a channel whose weights cancel.
            low = high = neuron.offset
            max_magnitude = abs(neuron.offset)
            for channel, weight in neuron.compute_weights().items():
                extremes = (weight * source[channel].low, weight * source[channel].high)
                low, high = low + min(extremes), high + max(extremes)
                max_magnitude += abs(weight) * max(source[channel].magnitude, 1)
            if max_magnitude >= MAGNITUDE_LIMIT:
                raise ValueError("a sum needs more than 62 bits")
            result.append(Bounds(low, high))
        return result

    def evaluate(self, source: Integers) -> Integers:
        arrays = self._arrays
        weights, values = arrays.weights, source[:, arrays.used_channels]
        # BLAS is many times faster than wide integer products, and exact while every partial sum
        # fits the mantissa. A sparse product is fastest in short integers.
        max_magnitude = arrays.max_l1_norm * max(
            int(values.max(initial=0)), -int(values.min(initial=0))
        )
        dtype: Any = np.float32 if max_magnitude < 2**24 else np.float64
        if max_magnitude >= 2**52:
            dtype = np.int64
        if max_magnitude < 2**15 and not isinstance(weights, np.ndarray):
            dtype = np.int16
        sums: Integers = (weights.astype(dtype) @ values.T.astype(dtype)).T.astype(np.int64)
        sums += arrays.offsets
        return sums

    def get_operands(self, channel: int) -> Sequence[int]:
        return self._operands[channel]

    def get_addend_groups(self, channel: int) -> Sequence[Sequence[int]]:
        return [adder.members for adder in self.neurons[channel].adders]

    @cached_property
    def _operands(self) -> list[tuple[int, ...]]:
        return [tuple(neuron.compute_weights()) for neuron in self.neurons]

    @cached_property
    def _arrays(self) -> _SumArrays:
        used = sorted(set().union(*self._operands))
        offsets = np.array([neuron.offset for neuron in self.neurons], np.int64)
        weights: Any = self.to_matrix(max(used, default=0) + 1)[used].T
        max_l1_norm = np.abs(weights).sum(axis=1, dtype=float).max(initial=0)
        size = weights.size
        if size > SPARSE_MIN_SIZE and np.count_nonzero(weights) < SPARSE_MAX_DENSITY * size:
            from scipy.sparse import csr_array

            weights = csr_array(weights)
        return _SumArrays(np.array(used, np.int64), weights, offsets, max_l1_norm)


@dataclass(eq=False)
class _RequantizeArrays:
    channels: Integers
    shifts: Integers
    lows: Integers
    highs: Integers


class Requantize(BaseNode):
    """Channel ``k`` is ``clip(source[channels[k]] >> shifts[k], lows[k], highs[k])``.

    The shift rounds down; other rounding modes add a constant to the preceding sum's offset. With
    a low of 0 this is a ReLU. A channel that never saturates is truncated, which needs no logic.
    """

    forwards_operand: ClassVar[bool] = True

    kind: Literal["requantize"] = "requantize"
    sources: tuple[Index]
    channels: tuple[Index, ...]
    shifts: tuple[Annotated[int, pydantic.Field(ge=0, le=62)], ...]
    lows: tuple[Int63, ...]
    highs: tuple[Int63, ...]

    def infer_bounds(self, source: Sequence[Bounds]) -> list[Bounds]:
        result = []
        for channel, shift, low, high in zip(
            self.channels, self.shifts, self.lows, self.highs, strict=True
        ):
            if low > high:
                raise ValueError(f"low={low} is greater than high={high}")
            result.append(
                Bounds(*(min(max(bound >> shift, low), high) for bound in source[channel]))
            )
        return result

    def evaluate(self, source: Integers) -> Integers:
        columns = self._columns
        values: Integers = source[:, columns.channels]
        values >>= columns.shifts.astype(values.dtype)
        # A limit outside the dtype's range is also outside the range of the values.
        dtype_max, limits = np.iinfo(values.dtype).max, (columns.lows, columns.highs)
        lows, highs = (limit.clip(-dtype_max, dtype_max).astype(values.dtype) for limit in limits)
        np.maximum(values, lows, out=values)
        np.minimum(values, highs, out=values)
        return values

    def get_operands(self, channel: int) -> Sequence[int]:
        return (self.channels[channel],)

    @cached_property
    def _columns(self) -> _RequantizeArrays:
        columns = (self.channels, self.shifts, self.lows, self.highs)
        return _RequantizeArrays(*(np.array(column, np.int64) for column in columns))


@dataclass(eq=False)
class _ComparatorArrays:
    channels: Integers
    levels: Integers


class Thresholds(BaseNode):
    """Channel ``k`` counts the ``levels[k]`` that ``source[channels[k]]`` reaches or exceeds."""

    forwards_operand: ClassVar[bool] = True

    kind: Literal["thresholds"] = "thresholds"
    sources: tuple[Index]
    channels: tuple[Index, ...]
    levels: tuple[tuple[Int63, ...], ...]

    def infer_bounds(self, source: Sequence[Bounds]) -> list[Bounds]:
        return [
            Bounds(*(sum(bound >= level for level in levels) for bound in source[channel]))
            for channel, levels in zip(self.channels, self.levels, strict=True)
        ]

    def evaluate(self, source: Integers) -> Integers:
        if set(map(len, self.levels)) == {1}:
            comparators = self._comparators
            return (source[:, comparators.channels] >= comparators.levels).astype(source.dtype)
        counts = np.empty((len(source), len(self.channels)), np.int64, order="F")
        for column, channel, levels in zip(counts.T, self.channels, self.levels, strict=True):
            sorted_levels = np.array(sorted(levels), np.int64)
            column[:] = np.searchsorted(sorted_levels, source[:, channel], side="right")
        return counts

    def get_operands(self, channel: int) -> Sequence[int]:
        return (self.channels[channel],)

    def get_operand_masks(
        self, channel: int, source: Sequence[Bounds]
    ) -> Iterable[tuple[int, int]]:
        """A comparison reads the bits from its level's lowest 1 upwards, or only the sign for 0."""
        low, high = source[operand := self.channels[channel]]
        end = 1 << get_bit_width(low, high)
        levels = (level for level in self.levels[channel] if low < level <= high)
        return [(operand, end - (level & -level or end >> 1)) for level in levels]

    @cached_property
    def _comparators(self) -> _ComparatorArrays:
        return _ComparatorArrays(np.array(self.channels), np.array(self.levels).ravel())


class Table(BaseNode):
    """Channel ``k`` is ``entries[k][source[k] - firsts[k]]``. It must cover the source's bounds."""

    kind: Literal["table"] = "table"
    sources: tuple[Index]
    firsts: tuple[Int63, ...]
    entries: tuple[tuple[Int63, ...], ...]

    def infer_bounds(self, source: Sequence[Bounds]) -> list[Bounds]:
        result = []
        for (low, high), first, entries in zip(source, self.firsts, self.entries, strict=True):
            if low < first or high >= first + len(entries):
                raise ValueError(f"a table does not cover its input's range, {low} to {high}")
            reachable = entries[low - first : high - first + 1]
            result.append(Bounds(min(reachable), max(reachable)))
        return result

    def evaluate(self, source: Integers) -> Integers:
        values = np.empty(source.shape, np.int64, order="F")
        for channel, (first, entries) in enumerate(zip(self.firsts, self.entries, strict=True)):
            indices = source[:, channel].astype(np.int64) - first
            values[:, channel] = np.array(entries, np.int64)[indices]
        return values

    def get_operands(self, channel: int) -> Sequence[int]:
        return (channel,)


class Product(BaseNode):
    """Channel ``k`` is ``source[left[k]] * source[right[k]]``: a quadratic adder's feature."""

    kind: Literal["product"] = "product"
    sources: tuple[Index]
    left: tuple[Index, ...]
    right: tuple[Index, ...]

    def infer_bounds(self, source: Sequence[Bounds]) -> list[Bounds]:
        result = []
        for left, right in zip(self.left, self.right, strict=True):
            corners = [a * b for a in source[left] for b in source[right]]
            if max(map(abs, corners)) >= MAGNITUDE_LIMIT:
                raise ValueError("a product needs more than 62 bits")
            low = max(min(corners), 0) if left == right else min(corners)
            result.append(Bounds(low, max(corners)))
        return result

    def evaluate(self, source: Integers) -> Integers:
        return source[:, self.left] * source[:, self.right]

    def get_operands(self, channel: int) -> Sequence[int]:
        return self.left[channel], self.right[channel]


class Concatenate(BaseNode):
    """The channels of all sources, in order."""

    forwards_operand: ClassVar[bool] = True

    kind: Literal["concatenate"] = "concatenate"
    sources: Annotated[tuple[Index, ...], pydantic.Field(min_length=1)]

    def infer_bounds(self, source: Sequence[Bounds]) -> list[Bounds]:
        return list(source)

    def evaluate(self, source: Integers) -> Integers:
        return source

    def get_operands(self, channel: int) -> Sequence[int]:
        return (channel,)


PointwiseNode = Sum | Requantize | Thresholds | Table | Lookup | Product | Concatenate
