"""Which inputs a design reads, and how many bits of each."""

from dataclasses import dataclass

import numpy as np

from binsum.quant.design import Design, Field, Integers
from binsum.quant.design.analysis import count_used_input_bits
from binsum.reports.page.charts import Picture, create_picture
from binsum.reports.schema import ImageLayout

MAX_LISTED_INPUTS, MAX_DRAWN_CHANNELS = 48, 4


@dataclass(frozen=True)
class InputUsage:
    """An image has one of ``pictures`` for each channel. Other inputs are ``listed``."""

    input_count: int
    used_input_count: int
    bit_count: int
    used_bit_count: int
    max_used_bits: int
    pictures: list[Picture]
    listed: list[tuple[Field, int]]


def compute_input_usage(design: Design, image: ImageLayout | None) -> InputUsage:
    bits, indices = count_used_input_bits(design), get_pixel_indices(design, image)
    pictures, listed = [], np.arange(len(bits))
    if indices is not None:
        planes = (
            bits[indices] if len(indices) <= MAX_DRAWN_CHANNELS else [bits[indices].max(axis=0)]
        )
        pictures, listed = [create_picture(plane) for plane in planes], listed[:0]
    elif len(bits) > MAX_LISTED_INPUTS:
        listed = np.argsort(-bits, kind="stable")[: min(MAX_LISTED_INPUTS, np.count_nonzero(bits))]
    return InputUsage(
        input_count=len(bits),
        used_input_count=int(np.count_nonzero(bits)),
        bit_count=sum(field.bits for field in design.inputs),
        used_bit_count=int(bits.sum()),
        max_used_bits=int(bits.max()),
        pictures=pictures,
        listed=[(design.inputs[index], int(bits[index])) for index in listed],
    )


def get_pixel_indices(design: Design, image: ImageLayout | None) -> Integers | None:
    """Return the input's index at each channel, row and column, if the inputs are an image."""
    if (pixels := design.pixels) and min(pixels.grid) > 1:
        return pixels.table.T.reshape(-1, *pixels.grid)
    if image is None:
        return None
    shape = (image.planes, image.height, image.width, image.channels)
    indices = np.arange(len(design.inputs)).reshape(shape)
    return np.moveaxis(indices, 3, 1).reshape(-1, image.height, image.width)
