"""Integers in a netlist, and their conversion to a bit heap."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from binsum.hdl.cost_model import CostTag
from binsum.quant.design import Bounds
from binsum.quant.design.digits import to_signed_digits

_get_signed_digits = lru_cache(maxsize=4096)(to_signed_digits)


class Word(NamedTuple):
    """``offset`` plus the unsigned integer in ``bits``. An offset has no cost until it is added."""

    bits: tuple[int, ...]
    offset: int
    bounds: Bounds


class PendingSum(NamedTuple):
    """A sum that is not built yet, so that its only reader can choose the bits that it needs."""

    terms: Sequence[tuple[Word, int]]
    offset: int
    bounds: Bounds
    tag: CostTag


Operand = Word | PendingSum


def make_constant(value: int) -> Word:
    return Word((), value, Bounds(value, value))


def to_bit_heap(total: PendingSum) -> tuple[list[list[int]], int]:
    """Return a sum's columns of literals and its offset. A subtracted bit is added inverted."""
    offset = total.offset
    weights: dict[int, int] = defaultdict(int)
    for word, weight in total.terms:
        offset += weight * word.offset
        for bit in word.bits:
            if bit & 1:
                offset += weight
            weights[bit & -2] += -weight if bit & 1 else weight
            weight *= 2
    weights.pop(0, None)
    columns: list[list[int]] = []
    for bit, weight in weights.items():
        for digit in _get_signed_digits(weight):
            while len(columns) < digit.bit_length():
                columns.append([])
            columns[digit.bit_length() - 1].append(bit + (digit < 0))
            offset += min(digit, 0)
    return columns, offset


def extend_word(word: Word, width: int) -> list[int]:
    """Return ``width`` two's complement bits of a word from ``build_twos_complement``."""
    bits = [*word.bits[:-1], word.bits[-1] ^ 1] if word.offset else [*word.bits, 0]
    return (bits + bits[-1:] * width)[:width]


def word_from_bits(bits: Sequence[int], bounds: Bounds) -> Word:
    """Return the word in two's complement ``bits``: the inverse of ``extend_word``."""
    if bounds.low >= 0:
        return Word(tuple(bits), 0, bounds)
    return Word((*bits[:-1], bits[-1] ^ 1), -(1 << (len(bits) - 1)), bounds)
