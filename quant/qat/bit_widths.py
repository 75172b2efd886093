"""Post-training quantization of a student, and the search for its bit widths."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace

import numpy as np

from binsum.quant.graph.dual_graph import Floats
from binsum.quant.qat.activations import QuantizedActivation
from binsum.quant.qat.student import Student

DEFAULT_BITS, MAX_BITS = 8, 14
# Trials are compared on about TRIAL_PRODUCTS multiplications, but on at least MIN_TRIAL_ROWS rows.
TRIAL_PRODUCTS, MIN_TRIAL_ROWS = 20_000_000, 64


def round_student(student: Student, widths: Sequence[int], sample: Floats) -> Student:
    """Return a rounded copy. ``widths`` has a maximum signal width and a weight width per stage.

    Each sum has its own quantization step, and its offset absorbs the mean error on ``sample``.
    """
    rounded = replace(student, stages=deepcopy(student.stages))
    for addends, signal_bits, weight_bits in zip(
        rounded.layers, widths[::2], widths[1::2], strict=True
    ):
        weights, largest = addends.weights, np.full(len(addends.sum_deviations), 1e-20)
        np.maximum.at(largest, addends.targets, abs(weights))
        steps = np.exp2(np.ceil(np.log2(largest / (2 ** (weight_bits - 1) - 0.5))))[addends.targets]
        addends.fix_weights(np.arange(len(addends)), np.rint(weights / steps) * steps)
        addends.fix_bits(slice(None), np.rint(addends.bits).clip(1, signal_bits))
        addends.keep_addends(addends.weights != 0)
    for stage, bits in zip(rounded.stages, rounded.count_bits_read()[1:], strict=False):
        if isinstance(stage.activation, QuantizedActivation):
            stage.activation.fix_precision(bits)
    expected = student.trace_signals(sample)
    for index, addends in enumerate(rounded.layers):
        sum_index = rounded.get_sum_index(index)
        addends.add_to_offsets(
            (expected[sum_index] - rounded.trace_signals(sample)[sum_index]).mean(axis=0)
        )
    rounded.prune_and_recenter(sample)
    return rounded


def minimize_bit_widths(
    student: Student,
    sample: Floats,
    is_acceptable: Callable[[Student], bool],
    max_bits: int = MAX_BITS,
) -> Student:
    """Return the narrowest rounding that ``is_acceptable``, or the widest if none is.

    Widths are reduced greedily by one bit, always where the ratio of added error to saved cost is
    lowest.
    """
    sample = sample[: max(TRIAL_PRODUCTS // (len(student) + 1), MIN_TRIAL_ROWS)]
    expected = student.network(sample)

    def run_trial(widths: list[int]) -> tuple[Student, float, float]:
        rounded = round_student(student, widths, sample)
        errors = rounded.network(sample) - expected
        return rounded, float(np.square(errors).mean()), _count_adder_bits(rounded)

    for bits in range(DEFAULT_BITS, max_bits + 1, 2):
        widths = [bits] * (2 * len(student.stages))
        best, error, cost = run_trial(widths)
        if is_acceptable(best):
            break
    else:
        return best
    # Lazy greedy selection: a width's last ratio is reused until it becomes the minimum.
    ratios = dict.fromkeys(range(len(widths)), -np.inf)
    while ratios:
        selected = min(ratios, key=ratios.__getitem__)
        narrower = [width - (index == selected) for index, width in enumerate(widths)]
        rounded, new_error, new_cost = run_trial(narrower)
        ratios[selected] = (new_error - error) / max(cost - new_cost, 1e-3)
        if ratios[selected] > min(ratios.values()):
            continue
        if accepted := is_acceptable(rounded):
            widths, best, error, cost = narrower, rounded, new_error, new_cost
        if not accepted or widths[selected] <= 1 + selected % 2:
            del ratios[selected]
    return best


def _count_adder_bits(student: Student) -> float:
    """Return the total bits summed when every weight is written in signed digits."""
    return sum(float(addends.digit_counts @ (addends.bits + 1)) for addends in student.layers)
