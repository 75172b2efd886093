"""The subrange of each input port that a design resolves. Values outside it saturate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from binsum.quant.design import Field, Integers
from binsum.quant.design.encoding import encode_rows
from binsum.quant.graph.dual_graph import Floats
from binsum.quant.graph.spatial import PixelsVertex
from binsum.quant.qat.kernels import allocate_aligned

MAX_BITS = 16
# An outlier is this many times the range between the quantiles away from them.
BULK_QUANTILE, OUTLIER_DISTANCE = 0.05, 30


class Coverage(NamedTuple):
    """``rows`` are like all that a design must follow its model on, synthetic ones included.

    ``limits`` has a row of low values and a row of high values, between which no input saturates.
    """

    rows: Floats
    limits: Floats


@dataclass(frozen=True)
class InputWindows:
    """Input ``i`` is clipped to the ``2 ** widths[i]`` port codes that start at ``origins[i]``.

    An origin is a multiple of half its window, so extracting a window's top bits needs no adder.
    With ``pixels``, all inputs of one channel share a window. ``extra_bits`` is how much wider it
    is than the real rows alone would need.
    """

    fields: tuple[Field, ...]
    origins: Integers
    widths: Integers
    extra_bits: Integers
    pixels: PixelsVertex | None = None

    @classmethod
    def from_rows(
        cls,
        fields: Sequence[Field],
        rows: NDArray[Any],
        *,
        bits: int,
        pixels: PixelsVertex | None = None,
        coverage: Coverage | None = None,
    ) -> Self:
        """Return the windows that minimize the quantization error of ``rows`` at ``bits`` bits."""
        codes = encode_rows(fields, rows)[0]
        coverage_codes = [encode_rows(fields, each)[0] for each in coverage or ()]
        selected = np.empty((len(fields), 3), np.int64)
        for inputs in _get_input_table(len(fields), pixels).T:
            field = fields[inputs[0]]
            bulk = _get_bulk_bounds(codes[:, inputs])
            origin, width = _, min_width = _select_window(field, codes[:, inputs].clip(*bulk), bits)
            if coverage:
                covered, limits = (each[:, inputs] for each in coverage_codes)
                origin, width = _select_window(field, covered.clip(*bulk), bits, limits)
            selected[inputs] = origin, width, max(width - min_width, 0)
        return cls(tuple(fields), selected[:, 0], selected[:, 1], selected[:, 2], pixels)

    @property
    def channels(self) -> NDArray[np.intp]:
        """One representative input index for each channel of the input signal."""
        representatives: NDArray[np.intp] = _get_input_table(len(self.fields), self.pixels)[0]
        return representatives

    @property
    def bits(self) -> Integers:
        """The maximum number of bits that a design may read of each window."""
        return np.minimum(self.widths, MAX_BITS)

    @property
    def spans(self) -> Floats:
        """The length of each window in real units."""
        return np.ldexp([field.scale for field in self.fields], self.widths)

    @property
    def starts(self) -> Floats:
        """The real value at which each window begins."""
        scales, offsets = np.array([(field.scale, field.offset) for field in self.fields]).T
        return np.asarray((self.origins - 0.5) * scales + offsets)

    def encode_signals(self, rows: NDArray[Any]) -> Floats:
        """Map real-valued ``rows`` to signals in [0, 1), stored channel-major."""
        signals = allocate_aligned(rows.shape[1], len(rows)).T
        for start in range(0, len(rows), 512):
            codes = encode_rows(self.fields, rows[start : start + 512])[0] - self.origins
            cells = np.clip(codes, 0, (1 << self.widths) - 1) >> (self.widths - self.bits)
            signals[start : start + 512] = (cells + 0.5) * np.exp2(-self.bits)
        return signals


def _get_input_table(inputs: int, pixels: PixelsVertex | None) -> NDArray[np.intp]:
    return pixels.table if pixels else np.arange(inputs)[None]


def _get_bulk_bounds(codes: NDArray[Any]) -> NDArray[np.int64]:
    """Return bounds that exclude only far outliers, such as a sentinel for a missing value."""
    low, high = np.quantile(
        codes.astype(np.int64), [BULK_QUANTILE, 1 - BULK_QUANTILE], method="nearest"
    )
    margin, limits = OUTLIER_DISTANCE * (high - low), np.iinfo(codes.dtype)
    if not (margin and (codes.min() < low - margin or high + margin < codes.max())):
        return np.array([limits.min, limits.max])
    inliers = codes[(low - margin <= codes) & (codes <= high + margin)]
    return np.array([inliers.min(), inliers.max()], np.int64)


def _select_window(
    field: Field, codes: NDArray[Any], bits: int, limits: NDArray[Any] | None = None
) -> tuple[int, int]:
    """Return the origin and width of least clipping and rounding error that hold ``limits``."""
    values, counts = np.unique(codes.astype(np.int64), return_counts=True)

    def compute_error(origin: int, width: int) -> float:
        clipped = (values - np.clip(values, origin, origin + (1 << width) - 1)).astype(float)
        return float(np.average(clipped**2, weights=counts) + 4.0 ** (width - bits) / 12)

    middle = float(np.median(codes))
    candidates = [
        (int(middle // (1 << (width - 1)) - steps_back) << (width - 1), width)
        for width in range(1, field.bits + 1)
        for steps_back in (0, 1)
    ]
    full_port = (field.low, field.bits)
    if limits is not None:
        low, high = int(limits.min()), int(limits.max())
        candidates = [
            each for each in candidates if each[0] <= low and high < each[0] + 2 ** each[1]
        ]
    best = min(candidates, key=lambda candidate: compute_error(*candidate), default=full_port)
    # The full port range needs no saturation logic, which is worth one bit of precision.
    return full_port if compute_error(*full_port) <= 4 * compute_error(*best) else best
