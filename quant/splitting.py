"""Stratified splits of a dataset into training and validation rows."""

import numpy as np

from binsum.quant.problem import Rows
from binsum.support.errors import BinsumError

# A class is rare if its row count is below this fraction of the most frequent class's.
RARE_CLASS_RATIO = 0.25


def hold_out(rows: Rows, fraction: float, *, classifier: bool, seed: int = 0) -> tuple[Rows, Rows]:
    """Return the training rows, and a random ``fraction`` of each class as held-out rows.

    A class with two or more rows is in both parts. A class with one row is in the training rows
    only.
    """
    if not 0 < fraction < 1:
        raise BinsumError(
            f"The held-out fraction must be between 0 and 1 (exclusive), not {fraction}."
        )
    labels = rows.targets if classifier else None
    classes = np.zeros(len(rows), np.intp) if labels is None else labels
    order = np.lexsort((np.random.default_rng(seed).random(len(rows)), classes))
    counts = np.bincount(classes)
    held_out_counts = np.minimum(np.maximum(np.rint(fraction * counts), 1), counts - 1)
    is_held_out = np.zeros(len(rows), bool)
    is_held_out[order] = (
        np.arange(len(rows)) < (counts.cumsum() - counts + held_out_counts)[classes[order]]
    )
    return rows.take(~is_held_out), rows.take(is_held_out)


def split_validation_rows(rows: Rows, *, classifier: bool, seed: int) -> tuple[Rows, Rows]:
    """Hold out enough validation rows, also of the rarest class, but at most a quarter."""
    fraction = min(max(2000, min(len(rows) / 10, 6000)) / len(rows), 0.25)
    if classifier and rows.targets is not None:
        counts = np.bincount(rows.targets)
        if (min_class_count := counts[counts > 0].min()) < RARE_CLASS_RATIO * counts.max():
            fraction = max(fraction, min(200 / min_class_count, 0.25))
    return hold_out(rows, fraction, classifier=classifier, seed=seed)
