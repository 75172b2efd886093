"""Compares the network that was imported from an ONNX graph with onnxruntime.

The outputs are compared first, which is quick. Where they differ, each node is compared with its
trace, and the trace with the network. That tells a wrong import from a tie that rounds the other
way in a quantized model, or from the rounding errors of an ill-conditioned one.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from binsum.quant.graph.dual_graph import Floats, Network
from binsum.quant.graph.model import IntegerRange
from binsum.quant.importers.affine import Affine, Array
from binsum.quant.importers.builder import NetworkBuilder
from binsum.quant.importers.checking import comparison
from binsum.quant.importers.checking.comparison import (
    ImportMismatchError,
    describe_difference,
    find_differing_rows,
)
from binsum.quant.importers.checking.nodes import check_nodes
from binsum.quant.importers.checking.postprocessing import check_postprocessing
from binsum.quant.importers.checking.runtime import EvaluationError
from binsum.quant.importers.checking.source_model import Shape, SourceModel
from binsum.quant.importers.onnx_file import OnnxGraph, find_required_nodes
from binsum.quant.importers.postprocessing import Postprocessing
from binsum.support.errors import BinsumError

MAX_DIAGNOSED_ROWS = 8
# Rows are left out so that all their signals together have at most this many values.
MAX_SIGNAL_VALUES = 1 << 22


@dataclass
class OnnxCheck:
    """An import, and the trace that it was made from.

    ``outputs`` names the tensors that the network gives side by side. ``exact`` is the network in
    double precision, and ``rounded`` in the precision that was requested.
    """

    graph: OnnxGraph
    postprocessing: Postprocessing
    builder: NetworkBuilder
    traced: Mapping[str, Affine | Array]
    shapes: Mapping[str, Shape]
    batch_size: int
    input_ranges: Sequence[IntegerRange | None]
    outputs: Sequence[str]
    exact: Network
    rounded: Network

    @cached_property
    def source(self) -> SourceModel:
        names = [
            *self.outputs,
            *(x.outputs[0] for x in self.postprocessing.nodes if x.op_type != "ZipMap"),
        ]
        sample_size = max(x.size for x in self.traced.values() if isinstance(x, Affine))
        return SourceModel(self.graph, self.shapes, names, self.batch_size, sample_size)

    @property
    def tolerance(self) -> float:
        is_half = self.graph.has_half_precision
        return comparison.HALF_PRECISION_TOLERANCE if is_half else comparison.TOLERANCE

    def check_rows(self, rows: Floats) -> None:
        """Raise ``BinsumError`` unless the network gives the model's outputs for ``rows``."""
        with np.errstate(all="ignore"):
            rows = self.prepare_rows(rows)
            actual = self.rounded(comparison.cast_rows(self.rounded, rows))
            try:
                batches = list(self.source.run_batches(rows))
            except EvaluationError as error:
                self._check_trace(rows[:MAX_DIAGNOSED_ROWS])
                if self.batch_size <= self.source.max_batch_size:
                    raise BinsumError(
                        f"The model is not valid ONNX: onnxruntime cannot evaluate it ({error}). "
                        "Export it again, and check the file with onnx.checker.check_model."
                    ) from error
                self._check_inferred_shapes()
                return
            if self.batch_size > self.source.max_batch_size:
                self._check_inferred_shapes()
            indices = np.concatenate([each for each, _ in batches])
            parts = [self._join_outputs(tensors, len(each)) for each, tensors in batches]
            expected = np.concatenate(parts)
            differing = find_differing_rows(actual[indices], expected, self.tolerance)
            if len(differing):
                self._check_sample_independence(rows, *batches[0])
                differing = differing[:MAX_DIAGNOSED_ROWS]
                self._diagnose_difference(rows[indices[differing]], expected[differing])
            for (_, tensors), logits in zip(batches, parts, strict=True):
                check_postprocessing(self.postprocessing, tensors, logits)

    def prepare_rows(self, rows: Floats) -> Floats:
        """Return as many of ``rows`` as is quick, in values that the inputs' types hold."""
        rows = (
            rows[: max(MAX_SIGNAL_VALUES // len(self.builder.producers), 2)]
            .astype(np.float32)
            .astype(float)
        )
        if indices := [index for index, bounds in enumerate(self.input_ranges) if bounds]:
            lows, highs = np.array(list(filter(None, self.input_ranges)), float).T
            rows[:, indices] = np.clip(np.rint(rows[:, indices]), lows, highs)
        return self.source.share_unbatched_inputs(rows)

    def _join_outputs(self, tensors: Mapping[str, Array], row_count: int) -> Floats:
        """Return the outputs of one batch, with a row for each sample."""
        parts = []
        for name in self.outputs:
            values, shape = tensors[name], self.traced[name].shape
            if self.batch_size == 1 and values.ndim == len(shape) > 0:
                # An open batch axis is the one that grows with the batch, wherever it lies.
                values = np.moveaxis(values, int(np.argmax(np.not_equal(values.shape, shape))), 0)
            if not isinstance(self.traced[name], Affine) and values.shape == shape:
                values = np.tile(values.ravel(), row_count)
            if values.size != row_count * math.prod(shape):
                if row_count > 1:
                    raise self._create_batch_error(name)
                self._check_trace(np.zeros((2, self.exact.inputs)))
            parts.append(values.reshape(row_count, -1).astype(float))
        return np.hstack(parts)

    def _check_inferred_shapes(self) -> None:
        """Check, for a fixed batch that is too large to evaluate, that no sample is dropped."""
        for name in self.outputs:
            size = math.prod(self.graph.shapes.get(name) or (0,))
            if size not in (0, self.batch_size * self.traced[name].size):
                raise self._create_batch_error(name)

    def _check_sample_independence(
        self, rows: Floats, indices: Array, tensors: Mapping[str, Array]
    ) -> None:
        """Check that a sample's outputs stay the same when its copies fill the batch.

        At the same index in the batch it takes the same arithmetic, so no tie rounds differently.
        """
        if (size := len(indices)) == 1:
            return
        mixed = self._join_outputs(tensors, size)
        for index in sorted({0, 1, size // 2, size - 1}):
            copies = self.source.run_batch(rows, np.full(size, indices[index]))
            alone = self._join_outputs(copies, size)
            if len(find_differing_rows(mixed[[index]], alone[[index]], self.tolerance)):
                raise self._create_batch_error(self.outputs[0])

    def _create_batch_error(self, output: str) -> BinsumError:
        return BinsumError(
            f"The model mixes the samples of a batch: its output {output!r} does not have one "
            "independent row for each index of the input's first axis. If that axis is part of a "
            "sample, export the model with a batch axis of size 1 before it."
        )

    def _check_trace(self, rows: Floats) -> Floats:
        """Compare every node with its trace, and return the traced outputs."""
        # Two rows tell a tensor that depends on the input from a constant.
        evaluate_tensor = comparison.evaluate_stages(
            self.builder, rows[[0, 0]] if len(rows) == 1 else rows
        )
        check_nodes(
            self.graph,
            find_required_nodes(self.graph.source_nodes, self.outputs),
            self.traced,
            evaluate_tensor,
        )
        outputs = Affine.concatenate_flat(
            [Affine.from_value(self.traced[name]) for name in self.outputs]
        )
        return evaluate_tensor(outputs)[: len(rows)]

    def _diagnose_difference(self, rows: Floats, expected: Floats) -> None:
        """Raise ``ImportMismatchError`` unless rounding explains why these rows differ."""
        traced = self._check_trace(rows)
        actual, margin = comparison.evaluate_with_margin(
            self.exact, self.rounded, rows, self.tolerance
        )
        if comparison.has_step_functions(self.exact):
            expected = traced
        if len(indices := find_differing_rows(actual, expected, self.tolerance, margin)):
            last = find_required_nodes(self.graph.source_nodes, self.outputs)[-1:]
            location = f"the output of node {last[0]}" if last else "its output"
            raise ImportMismatchError(
                location, describe_difference(actual[indices], expected[indices])
            )
