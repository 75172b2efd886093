"""Evaluates a whole ONNX model on rows, in batches of the size that its inputs declare."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from binsum.quant.graph.dual_graph import Floats
from binsum.quant.importers.affine import Array
from binsum.quant.importers.checking.runtime import EvaluationError, Session
from binsum.quant.importers.onnx_file import OnnxGraph, OnnxNode, find_required_nodes

# The largest tensor that onnxruntime is given to compute for a batch.
MAX_BATCH_ELEMENTS = 1 << 26

type Shape = tuple[int, ...]


class SourceModel:
    """The tensors ``outputs`` of a model whose samples have the input shapes ``shapes``.

    ``batch_size`` is the fixed size of the first axis, or 1. ``sample_size`` is the size of the
    largest tensor of one sample.
    """

    def __init__(
        self,
        graph: OnnxGraph,
        shapes: Mapping[str, Shape],
        outputs: Sequence[str],
        batch_size: int,
        sample_size: int,
    ) -> None:
        self.shapes, self.batch_size = shapes, batch_size
        self.max_batch_size = max(MAX_BATCH_ELEMENTS // sample_size, 1)
        self.nodes: list[OnnxNode] = find_required_nodes(graph.source_nodes, outputs)
        used = {*outputs, *(name for node in self.nodes for name in node.inputs)}
        constants = {
            x.name: graph.constants[x.name] for x in graph.model.graph.initializer if x.name in used
        }
        dtypes = {name: graph.dtypes[name] for name in shapes}
        self.session = Session(
            [x.proto for x in self.nodes], graph.opsets, constants, dtypes, outputs
        )
        first_sizes = {
            x.name: x.type.tensor_type.shape.dim[0].dim_value
            for x in graph.inputs
            if len(shapes[x.name]) > 1
        }
        # All the samples of a batch share any other input.
        self.batched_inputs = {
            name for name, size in first_sizes.items() if size <= 0 or size == batch_size > 1
        }

    def split_inputs(self, rows: Floats) -> dict[str, Floats]:
        """Return each input with a first axis for ``rows``."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        return {
            name: part.reshape(len(rows), *shape)
            for (name, shape), part in zip(
                self.shapes.items(), np.split(rows, ends[:-1], axis=1), strict=True
            )
        }

    def run_batch(self, rows: Floats, indices: Array) -> dict[str, Array]:
        """Return the outputs for the batch ``rows[indices]``."""
        inputs = self.split_inputs(rows.astype(np.float32) if len(indices) > len(rows) else rows)
        return self.session.run(
            {
                name: x[indices, 0] if name in self.batched_inputs else x[indices[0]]
                for name, x in inputs.items()
            }
        )

    def share_unbatched_inputs(self, rows: Floats) -> Floats:
        """Return ``rows``, with the first row's values in each input that has no batch axis."""
        if not self.batched_inputs:
            return rows
        parts = [
            (x if name in self.batched_inputs else x[[0] * len(rows)]).reshape(len(rows), -1)
            for name, x in self.split_inputs(rows).items()
        ]
        return np.hstack(parts)

    def run_batches(self, rows: Floats) -> Iterator[tuple[Array, dict[str, Array]]]:
        """Yield the row indices of each batch, and its outputs."""
        if not self.batched_inputs:
            size = 1
        elif 1 < self.batch_size <= self.max_batch_size:
            size = self.batch_size
        else:
            size = min(len(rows), self.max_batch_size)
            with suppress(EvaluationError):
                yield np.arange(size), self.run_batch(rows, np.arange(size))
                return
            # Exporters can leave the batch size open although the graph works only for 1.
            size = 1
        # A batch that is larger than the rows repeats them, in an order without a period.
        order = np.random.default_rng(0).integers(
            len(rows), size=math.ceil(len(rows) / size) * size
        )
        order[: len(rows)] = np.arange(len(rows))
        for indices in order.reshape(-1, size):
            yield indices, self.run_batch(rows, indices)
