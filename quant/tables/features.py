"""The candidate features of a pool: thresholds, bits, and thresholds on pairs of inputs."""

from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binsum.quant.design import Field
from binsum.quant.tables.model import Comparator, Feature, InputBit, Term, sum_terms

SAMPLE_ROWS, CORRELATION_ROWS = 1 << 14, 1 << 11
QUANTILE_COUNT, GRID_STEPS, PAIR_QUANTILE_COUNT = 48, 32, 8
# Few inputs share this many quantiles, so that a sharp boundary can be placed exactly.
TOTAL_QUANTILES = 1024
RAW_BIT_COUNT = 2
PARTNER_COUNT, MIN_CORRELATION = 3, 0.3

# Candidates of one kind are equally likely to be offered to the tables.
type Candidates = Iterator[tuple[Feature, Hashable]]


def propose_features(
    columns: NDArray[Any], fields: Sequence[Field], inputs: Sequence[int], lut_size: int
) -> dict[Feature, Hashable]:
    """Return the candidate features on ``inputs``, each with its kind.

    ``columns`` has one row of codes per input, with the samples in random order.
    """
    lows, highs = columns.min(axis=1).tolist(), columns.max(axis=1).tolist()
    varying = [index for index in inputs if lows[index] < highs[index]]
    sample = columns[:, :SAMPLE_ROWS]
    candidates: dict[Feature, Hashable] = {}
    count = max(QUANTILE_COUNT, TOTAL_QUANTILES // max(len(varying), 1))
    for index in varying:
        quantiles = _compute_quantiles(sample[index], count)
        candidates.update(
            _propose_single(index, fields[index].bits, quantiles, lows[index], highs[index])
        )
    for pair in _find_correlated_pairs(sample, varying):
        candidates.update(_propose_pair(sample, fields, pair, lut_size))
    return candidates


def find_roundest_integer(low: int, high: int) -> int:
    """Return the integer above ``low``, up to ``high``, with the most trailing zero bits."""
    if low < 0 <= high:
        return 0
    shift = (low ^ high).bit_length() - 1
    return high >> shift << shift


def _compute_quantiles(values: NDArray[Any], count: int) -> list[int]:
    return sorted(
        set(np.sort(values)[np.linspace(0, len(values) - 1, count + 1, dtype=int)].tolist())
    )


def _propose_single(index: int, bits: int, quantiles: list[int], low: int, high: int) -> Candidates:
    # Quantiles resolve the bulk of the rows, and the grid resolves the tails.
    grid = sorted({low + (high - low) * step // GRID_STEPS for step in range(GRID_STEPS + 1)})
    top_bit = max(high, ~low).bit_length() - 1
    for bounds in (*pairwise(quantiles), *pairwise(grid)):
        threshold = find_roundest_integer(*bounds)
        shift = (threshold & -threshold).bit_length() - 1 if threshold else bits - 1
        yield Comparator((Term(index, shift),), threshold >> shift), ("threshold", top_bit - shift)
    for rank in range(min(RAW_BIT_COUNT, top_bit) + 1):
        yield InputBit(index, top_bit - rank), ("bit", rank)


def _find_correlated_pairs(sample: NDArray[Any], inputs: list[int]) -> list[tuple[int, int]]:
    """Return the pairs of each input with those most correlated with it."""
    if len(inputs) < 2:
        return []
    values = sample[inputs, :CORRELATION_ROWS].astype(np.float64)
    values -= values.mean(axis=1, keepdims=True)
    # Small integers have exact products, so that the result is the same with any BLAS threads.
    values = np.rint(16 * values / (values.std(axis=1, keepdims=True) + 1e-9))
    pairs = set()
    for start in range(0, len(inputs), 256):
        block = values[start : start + 256] @ values.T / (256 * values.shape[1])
        for first, correlations in enumerate(block, start):
            correlations[first] = 0
            for second in np.argsort(-abs(correlations), kind="stable")[:PARTNER_COUNT].tolist():
                if abs(correlations[second]) > MIN_CORRELATION:
                    pairs.add((inputs[min(first, second)], inputs[max(first, second)]))
    return sorted(pairs)


def _propose_pair(
    sample: NDArray[Any], fields: Sequence[Field], pair: tuple[int, int], lut_size: int
) -> Candidates:
    """Yield thresholds on the sum and difference of two inputs' top bits, which fit one LUT."""
    first, second = (Term(index, max(fields[index].bits - lut_size // 2, 0)) for index in pair)
    for sign in (1, -1):
        terms = (first, second._replace(sign=sign))
        totals = sum_terms(terms, sample[:, :CORRELATION_ROWS])
        for _, threshold in pairwise(_compute_quantiles(totals, PAIR_QUANTILE_COUNT)):
            yield Comparator(terms, threshold), ("pair", sign)
