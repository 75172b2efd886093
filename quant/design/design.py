"""The integer model: its validation, reference evaluation and file format."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, Self

import numpy as np
import pydantic
from numpy.typing import ArrayLike, NDArray

from binsum.quant.design.base import Bounds, Integers
from binsum.quant.design.display import render_mime_bundle
from binsum.quant.design.encoding import encode_rows
from binsum.quant.design.file import JsonFile
from binsum.quant.design.geometry import FLAT, Grid
from binsum.quant.design.inference import Node, TensorTypes
from binsum.quant.design.lookup import Lookup
from binsum.quant.design.nodes import Sum
from binsum.quant.design.ports import Field, Output, has_ranges
from binsum.quant.design.spatial import Pixels
from binsum.support.errors import BinsumError

# Rows are evaluated in blocks whose tensors fit the CPU cache. With larger blocks, the
# allocator also returns their memory to the system after each block, which can double the time.
# A narrow design takes more rows, to amortize the interpreter's time for each node.
MIN_BLOCK_ROWS, BLOCK_VALUES = 512, 1 << 17
BLOCK_POSITIONS = 8192


class Design(JsonFile):
    """An acyclic graph of integer tensors, from the input fields to the scores in the last one."""

    inputs: tuple[Field, ...] = pydantic.Field(min_length=1)
    nodes: tuple[Node, ...]
    output: Output

    @pydantic.model_validator(mode="after")
    def _validate_graph(self) -> Self:
        score_count = len(self.bounds[-1])
        lengths = {len(self.output.names), len(self.output.scales), len(self.output.offsets)}
        if lengths != {score_count} or not score_count:
            raise ValueError(
                f"the output does not describe the last tensor's {score_count} channels"
            )
        if self.grids[-1] != FLAT:
            raise ValueError("the last tensor is an image")
        for channel in self.pixels.table.T.tolist() if self.pixels else ():
            if len({self.inputs[index].range_codes for index in channel}) > 1:
                name = self.inputs[channel[0]].name
                raise ValueError(f"the inputs in the channel of {name!r} differ in their range")
        return self

    def _get_required_format(self) -> int:
        has_lookup = any(isinstance(node, Lookup) for node in self.nodes)
        return 2 if has_lookup or has_ranges(self.inputs) else 1

    @property
    def pixels(self) -> Pixels | None:
        """The node that reshapes the inputs to an image, if the design is convolutional."""
        return self.nodes[0] if self.nodes and isinstance(self.nodes[0], Pixels) else None

    @property
    def grids(self) -> list[Grid]:
        """The spatial shape of each tensor."""
        return self._types.grids

    @property
    def bounds(self) -> list[list[Bounds]]:
        """The bounds of each channel of each tensor, which hold for all port values."""
        return self._types.bounds

    def evaluate_tensors(self, codes: Integers) -> list[Integers]:
        """Evaluate every tensor for rows of port integers, in a single block."""
        return [tensor.astype(np.int64) for tensor in self._evaluate_tensors(codes)]

    def scores(self, codes: ArrayLike) -> Integers:
        """Evaluate the last tensor for rows of port integers."""
        return self._evaluate_blocks(codes, argmax=False)

    def evaluate(self, codes: ArrayLike) -> Integers:
        """Return the output port's integers for each row of port integers: the reference model."""
        return self._evaluate_blocks(codes, argmax=self.output.kind == "class")

    def simulate_bit_flips(
        self, codes: Integers, signals: Iterable[tuple[int, int]]
    ) -> Iterator[NDArray[np.bool_]]:
        """Yield, for each ``(tensor, channel)``, the rows whose scores change if it is inverted.

        Each channel must have the bounds 0 and 1. The rows are evaluated in a single block.
        """
        tensors = self._evaluate_tensors(codes)
        for tensor, channel in signals:
            flipped = tensors[tensor].copy(order="F")
            flipped[:, channel] ^= 1
            scores = self._evaluate_remaining([*tensors[:tensor], flipped])[-1]
            yield (scores != tensors[-1]).any(axis=1)

    def is_out_of_range(self, codes: ArrayLike) -> NDArray[np.bool_]:
        """Return, for each row of port integers, whether an input is outside its operating range.

        This is the reference for bit 0 of ``m_axis_tuser``. Like the hardware, it cannot tell
        whether ``encode`` saturated a value.
        """
        codes = self._check_codes(codes)
        flags = np.zeros(len(codes), bool)
        lows, highs = np.array([field.range_codes for field in self.inputs]).T
        if any(field.needs_range_check for field in self.inputs):
            for start in range(0, len(codes), MIN_BLOCK_ROWS):
                block = codes[start : start + MIN_BLOCK_ROWS]
                flags[start : start + MIN_BLOCK_ROWS] = ((block < lows) | (block > highs)).any(
                    axis=1
                )
        return flags

    def encode(self, rows: ArrayLike) -> Integers:
        """Quantize real rows to port integers, with rounding to nearest and saturation.

        The columns of a DataFrame that contains all input names are selected by name.
        """
        names = [field.name for field in self.inputs]
        frame: Any = rows
        if set(names) <= set(getattr(frame, "columns", ())):
            rows = frame[names]
        return encode_rows(self.inputs, np.asarray(rows))[0]

    def decode(self, scores: Integers) -> NDArray[np.float64]:
        """Dequantize integer scores to real values."""
        values: NDArray[np.float64] = scores * np.array(self.output.scales)
        values += self.output.offsets
        return values

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """Return the Jupyter representation."""
        return render_mime_bundle(self.nodes, self._types, self.output)

    def _check_codes(self, codes: ArrayLike) -> NDArray[Any]:
        """Return ``codes`` as an array, if they are rows of integers that fit the input port."""
        codes = np.asarray(codes)
        if codes.ndim != 2 or codes.shape[1] != len(self.inputs) or codes.dtype.kind not in "iub":
            raise BinsumError(
                f"The design takes rows of {len(self.inputs)} integers, not an array of "
                f"{codes.dtype} with shape {codes.shape}. Design.encode converts real values."
            )
        lows, highs = np.array(self.bounds[0]).T
        if len(codes) and ((codes.min(axis=0) < lows) | (codes.max(axis=0) > highs)).any():
            raise BinsumError("A code is outside its input field's range. Design.encode saturates.")
        return codes

    def _evaluate_blocks(self, codes: ArrayLike, *, argmax: bool) -> Integers:
        codes = self._check_codes(codes)
        results = np.empty((len(codes), 1 if argmax else len(self.output.names)), np.int64)
        max_rows = max(MIN_BLOCK_ROWS, BLOCK_VALUES // max(map(len, self.bounds)))
        block_rows = min(
            max_rows, BLOCK_POSITIONS // max(grid.positions for grid in self.grids) + 1
        )
        for start in range(0, len(codes), block_rows):
            last = self._evaluate_tensors(codes[start : start + block_rows])[-1]
            results[start : start + block_rows] = (
                last.argmax(axis=1, keepdims=True) if argmax else last
            )
        return results

    def _evaluate_tensors(self, codes: Integers) -> list[NDArray[Any]]:
        """Evaluate in the narrowest dtypes, which is several times faster and still exact."""
        return self._evaluate_remaining([codes.astype(self._dtypes[0], order="F")])

    def _evaluate_remaining(self, tensors: list[NDArray[Any]]) -> list[NDArray[Any]]:
        """Append all later tensors to ``tensors``, which holds the first ones."""
        start = len(tensors)
        for node, dtype in zip(self.nodes[start - 1 :], self._dtypes[start:], strict=True):
            sources = [tensors[index] for index in node.sources]
            source = np.concatenate(sources, axis=1) if len(sources) > 1 else sources[0]
            if not isinstance(node, Sum):  # A sum selects its own accumulator dtype.
                source = source.astype(np.result_type(dtype, source), copy=False)
            tensors.append(node.evaluate(source).astype(dtype, copy=False))
        return tensors

    @cached_property
    def _types(self) -> TensorTypes:
        types = TensorTypes(self.inputs)
        for node in self.nodes:
            types.infer_next(node)
        return types

    @cached_property
    def _dtypes(self) -> list[np.dtype[Any]]:
        """For each tensor, the narrowest signed type that holds its bounds."""
        magnitudes = (max((each.magnitude for each in tensor), default=0) for tensor in self.bounds)
        return [np.min_scalar_type(~magnitude) for magnitude in magnitudes]
