"""The span of each input: its range in the rows, shared by the pixels of one channel."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binsum.quant.data.samples import iterate_blocks
from binsum.quant.graph.dual_graph import Floats
from binsum.quant.images import detect_image_layout
from binsum.quant.problem import Problem


@dataclass(frozen=True)
class InputSpans:
    """An input with ``is_flag`` has at most two values, like a one-hot or a constant column."""

    lows: Floats
    highs: Floats
    is_flag: NDArray[np.bool_]


def measure_spans(inputs: NDArray[Any], channels: NDArray[Any] | None = None) -> InputSpans:
    """``channels`` has a row of input indices for each group that shares a unit and a span."""
    lows, highs = inputs.min(axis=0).astype(float), inputs.max(axis=0).astype(float)
    groups = () if channels is None else channels
    for indices in groups:
        lows[indices], highs[indices] = lows[indices].min(), highs[indices].max()
    is_flag = np.ones(len(lows), bool)
    for _, block in iterate_blocks(inputs):
        is_flag &= ((block == lows) | (block == highs)).all(axis=0)
    for indices in groups:
        is_flag[indices] = is_flag[indices].all()
    return InputSpans(lows, highs, is_flag)


def find_channels(problem: Problem) -> NDArray[np.intp] | None:
    """Return a row of input indices for each channel, if the network or the rows show an image."""
    if pixels := problem.network.pixels:
        return pixels.table.T
    if len(problem.rows) and (layout := detect_image_layout(problem.rows.inputs)):
        indices = np.moveaxis(np.arange(problem.network.inputs).reshape(layout), 3, 1)
        return indices.reshape(layout.planes * layout.channels, -1)
    return None
