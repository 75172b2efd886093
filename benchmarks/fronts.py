"""Measured designs, and interpolation along their accuracy-area Pareto front."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import isotonic_regression

from binsum.boards.synthesis import Area


@dataclass(frozen=True)
class Point:
    """Test accuracy in percent, the synthesized area, and the CPU time to compile the design."""

    accuracy: float
    area: Area
    cpu_seconds: float

    @property
    def lut_sites(self) -> int:
        """The occupied LUT sites, assuming that each carry cell blocks all four of its LUTs."""
        return max(self.area.luts, 4 * self.area.carries)


def interpolate_at_accuracy(
    front: Sequence[Point], values: Sequence[float], accuracy: float
) -> float | None:
    """Interpolate ``values`` logarithmically at ``accuracy``; return None above the front.

    Isotonic regression averages non-monotonic neighbours, so that an outlier does not define
    the front. Below the front's minimum accuracy, the result is the smallest design's value.
    """
    order = np.argsort([point.area.luts for point in front])
    fitted = isotonic_regression([front[index].accuracy for index in order])
    starts = fitted.blocks[:-1]
    logarithms = np.add.reduceat(np.log(values)[order], starts) / np.diff(fitted.blocks)
    if accuracy > fitted.x[-1]:
        return None
    return float(np.exp(np.interp(accuracy, fitted.x[starts], logarithms)))
