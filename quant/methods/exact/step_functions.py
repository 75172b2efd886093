"""Implements each step function with the cheapest nodes that reproduce all its steps."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from binsum.quant.design import Integers, Thresholds
from binsum.quant.design.builder import DesignBuilder, to_int_tuple
from binsum.quant.methods.exact.activation_chains import StepFunction
from binsum.quant.methods.exact.tensors import (
    PendingSums,
    ScaledTensor,
    add_scaling,
    add_selection,
    add_sums,
)

# Up to this many comparisons cost less than a multiplication or a table.
MAX_COMPARATOR_LEVELS = 7
SMALL_TABLE, LARGE_TABLE = 1 << 8, 1 << 12
PRODUCT_BITS = 60

# Adds the nodes for some step functions, as a tensor relative to each one's minimum.
Implementation = Callable[[DesignBuilder, PendingSums, Sequence[StepFunction]], int]


class LinearStep(NamedTuple):
    """``(factor * x + offset) >> shift``."""

    factor: int
    offset: int
    shift: int


def add_step_functions(
    builder: DesignBuilder, sums: PendingSums, step_functions: Sequence[StepFunction]
) -> ScaledTensor:
    minima, ones = (
        np.array([each.values.min() for each in step_functions]),
        np.ones(len(step_functions)),
    )
    if sums.is_identity and all(_is_clip(each) for each in step_functions):
        highs = np.array([each.levels[-1] for each in step_functions])
        lows = highs - [len(each.levels) for each in step_functions]
        return ScaledTensor(
            builder.add_requantize(sums.tensor, lows=lows, highs=highs),
            ones,
            (minima - lows).astype(float),
        )
    groups = defaultdict(list)
    for channel, step_function in enumerate(step_functions):
        groups[_choose_implementation(step_function)].append(channel)
    parts = [
        implement(
            builder,
            sums.select_channels(channels),
            [step_functions[channel] for channel in channels],
        )
        for implement, channels in groups.items()
    ]
    tensor = builder.add_concatenate(parts)
    if len(parts) > 1:
        tensor = add_selection(builder, tensor, np.argsort(np.concatenate(list(groups.values()))))
    return ScaledTensor(tensor, ones, minima.astype(float))


def _has_unit_steps(step_function: StepFunction) -> bool:
    return bool((np.diff(step_function.values) == 1).all())


def _is_clip(step_function: StepFunction) -> bool:
    levels = step_function.levels
    cheap = len(levels) > 1 or len(levels) == step_function.high - step_function.low == 1
    return bool(cheap and _has_unit_steps(step_function) and (np.diff(levels) == 1).all())


def _choose_implementation(step_function: StepFunction) -> Implementation:
    size, count = step_function.high - step_function.low + 1, len(step_function.levels)
    if _has_unit_steps(step_function):
        line = _fit_line(step_function) if count > 2 else None
        if line and line.factor == 1:
            return _add_shift
        if count <= MAX_COMPARATOR_LEVELS:
            return _add_comparators
        if not line and _find_period(step_function.levels):
            return _add_half_even_shift
        if line and (size > SMALL_TABLE or line.factor < SMALL_TABLE):
            return _add_multiplier
    if size <= min(LARGE_TABLE, max(SMALL_TABLE, 16 * count)):
        return _add_lookup
    return _add_comparators if _has_unit_steps(step_function) else _add_comparators_and_lookup


def _fit_line(step_function: StepFunction) -> LinearStep | None:
    """Return the linear function with the narrowest factor that steps at exactly these levels."""
    levels, max_magnitude = step_function.levels, max(-step_function.low, step_function.high, 1)
    for shift in range(PRODUCT_BITS - len(levels).bit_length()):
        below = int(step_function.slope * 2**shift)
        if (below + 1) * max_magnitude >> PRODUCT_BITS:
            break
        for factor in filter(None, (below, below + 1)):
            # The offset must lift each level to its count, and not the integer before it.
            min_offsets = (np.arange(1, len(levels) + 1) << shift) - factor * levels
            if np.ptp(min_offsets) < factor:
                return LinearStep(factor, int(min_offsets.max()), shift)
    return None


def _find_period(levels: Integers) -> int | None:
    """Return the distance between every second level, if it is a constant power of two."""
    period, *others = np.unique(levels[2:] - levels[:-2]).tolist()
    return period if not others and period.bit_count() == 1 else None


def _get_level_counts(step_functions: Sequence[StepFunction]) -> list[int]:
    return [len(each.levels) for each in step_functions]


def _add_shift(
    builder: DesignBuilder, sums: PendingSums, step_functions: Sequence[StepFunction]
) -> int:
    _, offsets, shifts = np.array([_fit_line(each) for each in step_functions]).T
    return builder.add_requantize(
        add_sums(builder, sums, offsets),
        lows=0,
        highs=_get_level_counts(step_functions),
        shifts=shifts,
    )


def _add_multiplier(
    builder: DesignBuilder, sums: PendingSums, step_functions: Sequence[StepFunction]
) -> int:
    factors, offsets, shifts = np.array([_fit_line(each) for each in step_functions]).T
    return builder.add_requantize(
        add_scaling(builder, add_sums(builder, sums), factors, offsets),
        lows=0,
        highs=_get_level_counts(step_functions),
        shifts=shifts,
    )


def _add_half_even_shift(
    builder: DesignBuilder, sums: PendingSums, step_functions: Sequence[StepFunction]
) -> int:
    """Round half to even: a shift gives the upper bits, and a narrow comparison the lowest."""
    periods = np.array([_find_period(each.levels) for each in step_functions])
    odd, even = np.array([each.levels[:2] for each in step_functions]).T
    shifts, eye = np.log2(periods).astype(np.int64), np.eye(len(periods), dtype=np.int64)
    total = add_sums(builder, sums, periods - even)
    lows, highs = builder.get_bounds_array(total) >> shifts
    upper = builder.add_requantize(total, lows=lows, highs=highs, shifts=shifts)
    rest = add_sums(
        builder,
        PendingSums(builder.add_concatenate([total, upper]), np.vstack([eye, -periods * eye])),
    )
    lowest = _add_thresholds(builder, rest, (odd - even + periods)[:, None])
    count = add_sums(
        builder, PendingSums(builder.add_concatenate([upper, lowest]), np.vstack([2 * eye, eye]))
    )
    return builder.add_requantize(count, lows=0, highs=_get_level_counts(step_functions))


def _add_comparators(
    builder: DesignBuilder, sums: PendingSums, step_functions: Sequence[StepFunction]
) -> int:
    return _add_thresholds(
        builder, add_sums(builder, sums), [each.levels for each in step_functions]
    )


def _add_lookup(
    builder: DesignBuilder, sums: PendingSums, step_functions: Sequence[StepFunction]
) -> int:
    entries = [
        values[np.searchsorted(levels, np.arange(low, high + 1), side="right")]
        for low, high, levels, values, _ in step_functions
    ]
    return _add_table(
        builder, add_sums(builder, sums, [-each.low for each in step_functions]), entries
    )


def _add_comparators_and_lookup(
    builder: DesignBuilder, sums: PendingSums, step_functions: Sequence[StepFunction]
) -> int:
    return _add_table(
        builder,
        _add_comparators(builder, sums, step_functions),
        [each.values for each in step_functions],
    )


def _add_thresholds(
    builder: DesignBuilder, tensor: int, levels: Sequence[Integers] | Integers
) -> int:
    channels = tuple(range(len(levels)))
    return builder.add_node(
        Thresholds(sources=(tensor,), channels=channels, levels=tuple(map(to_int_tuple, levels)))
    )


def _add_table(builder: DesignBuilder, tensor: int, values: Sequence[Integers]) -> int:
    return builder.add_table(tensor, 0, [each - each.min() for each in values])
