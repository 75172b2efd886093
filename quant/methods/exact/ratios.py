"""Recovers the integers that real weights are multiples of."""

from fractions import Fraction

import numpy as np

from binsum.quant.design import Integers
from binsum.quant.graph.dual_graph import Floats

SINGLE_BITS = 24
# The float64 error where values of about 1 cancel.
CANCELLATION_ERROR = 2.0**-40
MAX_DENOMINATOR = 1 << 16
# The relative error, and the largest integer that it still identifies. A quantizer's products
# are known in double precision, but weights that were saved already scaled only in single.
PRECISIONS = ((2.0**-44, 1 << 40), (2.0**-22, 1 << 16))


def find_integer_ratios(values: Floats) -> tuple[Integers, float] | None:
    """Return the smallest integers and the positive unit whose products are ``values``, if any."""
    magnitudes = np.unique(abs(values[values != 0]))
    if not len(magnitudes):
        return np.zeros(len(values), np.int64), 1.0
    ratios = magnitudes / magnitudes[0]
    for error, largest in PRECISIONS:
        max_count = int(min(MAX_DENOMINATOR, largest / ratios[-1]))
        for limit in (min(max_count, 128), max_count):
            counts = np.arange(1, limit + 1)
            for ratio in ratios[1:]:
                multiples = counts * ratio
                counts = counts[abs(multiples - np.rint(multiples)) <= error * multiples]
                if not len(counts):
                    break
            else:
                if len(counts):
                    unit = float(magnitudes[0] / counts[0])
                    return np.rint(values / unit).astype(np.int64), unit
    return None


def find_small_fractions(values: Floats) -> list[Fraction] | None:
    """Return ``values`` as fractions with small denominators, if they all are such fractions."""
    found = [Fraction(value).limit_denominator(MAX_DENOMINATOR) for value in values.tolist()]
    return (
        found
        if np.allclose(np.array(found, float), values, CANCELLATION_ERROR / 16, CANCELLATION_ERROR)
        else None
    )


def approximate_integer_ratios(values: Floats) -> tuple[Integers, float]:
    """Like ``find_integer_ratios``, but values without a common unit keep single precision."""
    if found := find_integer_ratios(values):
        return found
    unit = float(abs(values).max()) / 2**SINGLE_BITS
    return np.rint(values / unit).astype(np.int64), unit
