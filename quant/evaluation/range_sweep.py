"""Rows in which one input moves through its operating range, while the others keep real values."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binsum.quant.design.encoding import encode_rows
from binsum.quant.evaluation.perturbation import NOISE, InputDomain
from binsum.quant.graph.dual_graph import Floats, Network

# Given the source model's outputs and another model's, returns the points lost on each row.
type DeviationFunction = Callable[[Floats, Floats], Floats]

MAX_SEGMENTS, MAX_SCREENING_ROWS, MIN_SCREENING_ROWS = 4096, 64, 4
# Screening evaluates about this many input values, or values at all positions of an image.
SCREENING_VALUES = 1 << 23
# A design that ignored a segment of lower sensitivity, in points, would still follow the model.
MIN_SENSITIVITY = 2.0
# A design may saturate an input where the source model would lose at most this many points.
MAX_SATURATION_LOSS = 0.5
# The saturation limits that are tried, as fractions of the way from the median to the range's end.
SATURATION_FRACTIONS = (0.75, 0.5, 0.25, 1 / 8, 1 / 16, 1 / 64, 1 / 256, 1 / 1024, 0.0)

_SEGMENT = np.dtype([("input", np.intp), ("low", np.int64), ("high", np.int64)])


@dataclass(frozen=True)
class RangeSweep:
    """``segments`` are the parts of the ranges below, within and above the spans, as port codes.

    A segment's sensitivity is the drop of a model that ignores the input's move into it. Only the
    sensitive segments are kept, in descending order of ``sensitivities``. ``instability`` is how
    far the source model deviates from itself on their rows under the noise perturbation.
    """

    domain: InputDomain
    segments: NDArray[Any]
    sensitivities: Floats
    instability: float

    def sweep_rows(
        self, inputs: NDArray[Any], indices: NDArray[np.intp], rng: np.random.Generator
    ) -> Floats:
        """Return ``inputs`` with a random value of segment ``indices[k]`` in row ``k``."""
        return _draw_values(self.domain, inputs, self.segments[indices], rng)

    @property
    def probabilities(self) -> Floats:
        """How often each segment is swept in training."""
        weights: Floats = np.sqrt(self.sensitivities) / np.sqrt(self.sensitivities).sum()
        return weights

    def sweep_random_segments(self, inputs: NDArray[Any], rng: np.random.Generator) -> Floats:
        indices = rng.choice(len(self.segments), len(inputs), p=self.probabilities)
        return self.sweep_rows(inputs, indices, rng)

    def find_saturation_limits(
        self,
        network: Network,
        inputs: NDArray[Any],
        compute_deviations: DeviationFunction,
        rng: np.random.Generator,
    ) -> Floats:
        """Return each input's low and high value beyond which a design may saturate it."""
        medians, domain = np.median(inputs, axis=0), self.domain
        limits = np.stack([medians, medians])
        if not len(self.segments):
            return limits
        row_count = _get_screening_row_count(network, len(self.segments))
        segments = self.segments.repeat(row_count)
        rows = _draw_values(
            domain, inputs[rng.integers(len(inputs), size=len(segments))], segments, rng
        )
        expected, cells = network(rows), (np.arange(len(rows)), segments["input"])
        values, is_swept = rows[cells], np.isin(np.arange(len(medians)), segments["input"])
        for side, (ends, saturate) in enumerate(
            ((domain.lows, np.maximum), (domain.highs, np.minimum))
        ):
            limits[side], is_harmless = np.where(is_swept, ends, medians), is_swept.copy()
            for fraction in SATURATION_FRACTIONS:
                if not is_harmless.any():
                    break
                trial = domain.round_rows((medians + fraction * (ends - medians))[None])[0]
                rows[cells] = saturate(values, trial[segments["input"]])
                losses = compute_deviations(expected, network(rows)).reshape(-1, row_count)
                is_harmless[self.segments["input"][losses.mean(axis=1) > MAX_SATURATION_LOSS]] = (
                    False
                )
                limits[side, is_harmless] = trial[is_harmless]
        return limits


def create_range_sweep(
    network: Network,
    domain: InputDomain,
    is_used: NDArray[np.bool_],
    inputs: NDArray[Any],
    compute_deviations: DeviationFunction,
    rng: np.random.Generator,
) -> RangeSweep:
    """Measure the sensitivity of ``network`` to the used inputs' segments, around ``inputs``."""
    segments = _list_segments(domain, is_used)
    max_count = min(MAX_SEGMENTS, SCREENING_VALUES // (MIN_SCREENING_ROWS * network.inputs) + 1)
    # Of too many segments, those of flags go first: a single one can decide the output.
    order = np.lexsort((rng.random(len(segments)), ~domain.spans.is_flag[segments["input"]]))
    segments = segments[order[:max_count]]
    row_count = _get_screening_row_count(network, len(segments))
    indices = rng.integers(len(inputs), size=len(segments) * row_count)
    swept = _draw_values(domain, inputs[indices], segments.repeat(row_count), rng)
    outputs = network(swept)
    deviations = compute_deviations(outputs, network(inputs)[indices])
    sensitivities = deviations.reshape(-1, row_count).mean(axis=1, dtype=float)
    # One changed decision among a few rows is no evidence.
    is_sensitive = sensitivities > max(MIN_SENSITIVITY, 100 / row_count)
    kept = np.argsort(-sensitivities, kind="stable")[: np.count_nonzero(is_sensitive)]
    rows = rng.permutation(np.flatnonzero(is_sensitive.repeat(row_count)))[:MAX_SEGMENTS]
    noisy = domain.round_rows(domain.perturb_rows(swept[rows], NOISE, rng))
    instability = (
        float(compute_deviations(outputs[rows], network(noisy)).mean()) if len(rows) else 0.0
    )
    return RangeSweep(domain, segments[kept], sensitivities[kept], instability)


def _get_screening_row_count(network: Network, segment_count: int) -> int:
    row_count = SCREENING_VALUES // (network.inputs * max(segment_count, 1))
    return min(max(row_count, MIN_SCREENING_ROWS), MAX_SCREENING_ROWS)


def _list_segments(domain: InputDomain, is_used: NDArray[np.bool_]) -> NDArray[Any]:
    spans, segments = domain.spans, []
    firsts, lasts = encode_rows(domain.fields, np.stack([spans.lows, spans.highs]))[0].tolist()
    for index in np.flatnonzero(is_used).tolist():
        (low, high), first, last = domain.fields[index].range_codes, firsts[index], lasts[index]
        parts = [(low, first - 1), (first, last), (last + 1, high)]
        segments += [(index, start, end) for start, end in parts if start <= end]
    return np.array(segments, _SEGMENT)


def _draw_values(
    domain: InputDomain, inputs: NDArray[Any], segments: NDArray[Any], rng: np.random.Generator
) -> Floats:
    rows, columns = inputs.astype(np.float32), segments["input"]
    codes = rng.integers(segments["low"], segments["high"], endpoint=True)
    rows[np.arange(len(rows)), columns] = domain.scales[columns] * codes + domain.offsets[columns]
    return rows
