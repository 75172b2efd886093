"""Detection of an image layout in flat rows, and random affine warps for data augmentation."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binsum.quant.graph.dual_graph import Floats
from binsum.support.kernels import kernel

MIN_SIDE, MIN_CORRELATION, SAMPLED_ROWS = 6, 0.4, 1000


class ImageShape(NamedTuple):
    """The axes of a flat row. Colors are either ``planes`` (first) or ``channels`` (last)."""

    planes: int
    height: int
    width: int
    channels: int


def detect_image_layout(rows: NDArray[Any]) -> ImageShape | None:
    """Return the layout with the most correlated neighbors, or None if ``rows`` are not images."""
    sample = rows[:: len(rows) // SAMPLED_ROWS + 1].astype(np.float32)
    sample -= sample.mean(axis=0)
    count, energy = rows.shape[1], float(np.vdot(sample, sample))

    def compute_correlation(lag: int) -> float:
        return float(np.einsum("ij,ij->", sample[:, lag:], sample[:, :-lag])) / (energy or 1)

    layouts = []
    for (planes, channels), width in product([(1, 1), (3, 1), (1, 3)], range(MIN_SIDE, count)):
        height, remainder = divmod(count, planes * width * channels)
        if remainder or height < MIN_SIDE:
            continue
        vertical = compute_correlation(width * channels)
        # In a one-dimensional sequence, the correlation only decreases with the lag.
        if (
            vertical > compute_correlation(width // 2 * channels)
            and min(vertical, compute_correlation(channels)) > MIN_CORRELATION
        ):
            across_colors = (
                compute_correlation(height * width) * 1.5 if planes > 1 else compute_correlation(1)
            )
            if planes * channels == 1 or across_colors > vertical:
                layouts.append(
                    (vertical, planes * channels, ImageShape(planes, height, width, channels))
                )
    return max(layouts)[-1] if layouts else None


def warp_images(
    rows: NDArray[Any], layout: ImageShape, displacement: float, rng: np.random.Generator
) -> Floats:
    """Shift, rotate and stretch each image by about ``displacement`` pixels, and by at most one."""
    images = np.ascontiguousarray(rows, np.float32).reshape(len(rows), *layout)
    coefficients = displacement * rng.standard_normal((len(rows), 2, 3), np.float32)
    return _apply_affine_warps(images, coefficients).reshape(rows.shape)


@kernel
def _apply_affine_warps(images: Floats, coefficients: Floats) -> Floats:
    count, planes, height, width, channels = images.shape
    result = np.empty_like(images)
    for index in range(count):
        vertical_terms, horizontal_terms = coefficients[index]
        for row in range(height):
            for column in range(width):
                y, x = 3 * row / (height - 1) - 1.5, 3 * column / (width - 1) - 1.5
                dy = min(
                    max(vertical_terms[0] + vertical_terms[1] * y + vertical_terms[2] * x, -1), 1
                )
                dx = min(
                    max(
                        horizontal_terms[0] + horizontal_terms[1] * y + horizontal_terms[2] * x, -1
                    ),
                    1,
                )
                other_row = min(max(row + (1 if dy > 0 else -1), 0), height - 1)
                other_column = min(max(column + (1 if dx > 0 else -1), 0), width - 1)
                for plane in range(planes):
                    for channel in range(channels):
                        near = images[index, plane, row, column, channel]
                        near += abs(dx) * (images[index, plane, row, other_column, channel] - near)
                        far = images[index, plane, other_row, column, channel]
                        far += abs(dx) * (
                            images[index, plane, other_row, other_column, channel] - far
                        )
                        result[index, plane, row, column, channel] = near + abs(dy) * (far - near)
    return result
