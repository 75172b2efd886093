"""The inputs beyond the real rows on which a design must follow its source model."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from binsum.quant.evaluation.neighborhood import Neighborhoods
from binsum.quant.evaluation.perturbation import InputDomain, Perturbation
from binsum.quant.evaluation.range_sweep import RangeSweep


@dataclass(frozen=True)
class InputSpace:
    """``is_used`` marks the inputs on which the source model depends."""

    domain: InputDomain
    is_used: NDArray[np.bool_]
    neighborhoods: Neighborhoods
    perturbations: tuple[Perturbation, ...]
    sweep: RangeSweep
