"""The teacher of a distillation, and its temperature."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq

from binsum.quant.graph.dual_graph import Network
from binsum.quant.graph.layers import LayeredNetwork
from binsum.quant.graph.losses import softmax
from binsum.quant.images import ImageShape

# Softer targets carry more information per row. This fraction of the confidence is retained.
RETAINED_CONFIDENCE = 0.93


@dataclass(frozen=True)
class Teacher:
    """A teacher network. ``image_layout`` is set if warped images improve training."""

    network: LayeredNetwork
    image_layout: ImageShape | None = None


def fit_temperature(network: Network, inputs: NDArray[Any]) -> float:
    """Return the distillation temperature, by which a classifier's logits are divided."""
    logits = network(inputs).astype(float)

    def compute_confidence(temperature: float) -> float:
        return float(softmax(logits / temperature).max(axis=1).mean() - 1 / logits.shape[1])

    target = RETAINED_CONFIDENCE * compute_confidence(1)
    max_temperature = 1 + float(np.ptp(logits))
    if compute_confidence(max_temperature) >= target:
        return 1.0
    return float(
        brentq(lambda value: compute_confidence(value) - target, 1, max_temperature, rtol=1e-3)
    )
