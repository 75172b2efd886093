"""Converts the last sums to the scores of a design."""

from typing import Literal

import numpy as np

from binsum.quant.design import Output
from binsum.quant.design.builder import DesignBuilder
from binsum.quant.methods.exact.activation_chains import ActivationChain
from binsum.quant.methods.exact.ratios import approximate_integer_ratios
from binsum.quant.methods.exact.tensors import (
    add_scaling,
    add_selection,
    add_sums,
)

OutputKind = Literal["class", "scores", "values"]

# Offsets that differ by less than this fraction of a count are equal but for rounding.
TIE_TOLERANCE = 2.0**-24


def add_scores(
    builder: DesignBuilder,
    chain: ActivationChain,
    kind: OutputKind,
    names: tuple[str, ...],
    *,
    select_last_index: bool,
) -> Output:
    """Add the last tensor. A classifier's integers have the same order as its real scores."""
    sums, ((gains, offsets, _),) = chain.sums, chain.links
    factors, counts = np.ones(len(gains), np.int64), np.zeros(len(gains), np.int64)
    if kind != "values":
        varying = sums.weights.any(axis=0)
        factors, unit = approximate_integer_ratios(gains * varying)
        integer_parts, fractions = np.divmod(
            np.rint((offsets - offsets[0]) / unit / TIE_TOLERANCE), 1 / TIE_TOLERANCE
        )
        # The fractions of the offsets only break ties between sums, so their ranks suffice.
        ranks = np.unique(fractions, return_inverse=True)[1]
        if select_last_index:
            # The argmax selects the first of equal integers, so the ranks must all differ.
            ranks = np.argsort(np.argsort(ranks, kind="stable"))
        rank_bits = int(ranks.max()).bit_length()
        factors, counts = (
            factors << rank_bits,
            (integer_parts.astype(np.int64) << rank_bits) + ranks,
        )
        gains = np.where(factors > 0, gains / factors.clip(min=1), unit / 2**rank_bits)
    if (factors & (factors - 1)).any():
        tensor = add_scaling(builder, add_sums(builder, sums), factors, counts)
    else:
        tensor = add_sums(builder, sums._replace(weights=sums.weights * factors), counts)
    if tensor != builder.last_tensor:
        add_selection(builder, tensor, np.arange(len(gains)))
    scales, residuals = tuple(gains.tolist()), tuple((offsets - gains * counts).tolist())
    return Output(kind=kind, names=names, scales=scales, offsets=residuals)
