"""Checks that the nodes which the import drops from a classifier do not change its class."""

from collections.abc import Mapping

import numpy as np

from binsum.quant.graph.dual_graph import Floats
from binsum.quant.graph.losses import softmax
from binsum.quant.importers.affine import Array
from binsum.quant.importers.checking.comparison import TOLERANCE
from binsum.quant.importers.onnx_file import OnnxNode
from binsum.quant.importers.postprocessing import LOOKUPS, Postprocessing
from binsum.quant.importers.quantizers import QUANTIZERS
from binsum.support.errors import BinsumError


def check_postprocessing(
    postprocessing: Postprocessing, tensors: Mapping[str, Array], logits: Floats
) -> None:
    """``tensors`` are onnxruntime's outputs of these nodes for one batch of ``logits``."""
    # The values of the tensors that hold scores, and the indices behind those that hold classes.
    scores = {head.inputs[0]: logits for head in postprocessing.heads}
    classes: dict[str, Array] = {}
    # Logarithms and exponentials overflow for the largest random inputs.
    is_compared = np.ptp(logits, axis=1) < 50
    for node in postprocessing.nodes:
        if node.op_type == "ZipMap":
            continue
        source, values = node.inputs[node.op_type in LOOKUPS], tensors[node.outputs[0]]
        is_class = source in classes or node.op_type == "ArgMax"
        if values.size != (len(logits) if is_class else logits.size):
            raise _create_error(node)
        if is_class:
            values = values.ravel()
            indices = classes[node.outputs[0]] = classes.get(source, values)
            if node.op_type == "ArgMax":
                is_valid = source in scores and _selects_maximum(scores[source], values)
            elif node.op_type in LOOKUPS:
                is_valid = [(postprocessing.labels or ())[x] for x in indices] == list(
                    map(str, values.tolist())
                )
            else:
                is_valid = np.array_equal(values, tensors[source].ravel())
        elif source in scores and node.op_type not in LOOKUPS:
            values = scores[node.outputs[0]] = values.reshape(logits.shape).astype(float)
            is_valid = _preserves_winner(node, scores[source][is_compared], values[is_compared])
        else:
            is_valid = False
        if not is_valid:
            raise _create_error(node)


def _selects_maximum(scores: Floats, indices: Array) -> bool:
    return not (scores > scores[np.arange(len(scores)), indices, None]).any()


def _preserves_winner(node: OnnxNode, before: Floats, after: Floats) -> bool:
    if node.op_type in ("Softmax", "LogSoftmax"):
        probabilities = after if node.op_type == "Softmax" else np.exp(after)
        return np.allclose(probabilities, softmax(before), atol=TOLERANCE, equal_nan=True)
    if node.op_type == "Log":
        return not np.isnan(after).any()
    if node.op_type in QUANTIZERS:
        return _selects_maximum(after, before.argmax(axis=1))
    return np.allclose(after, before, equal_nan=True)


def _create_error(node: OnnxNode) -> BinsumError:
    return BinsumError(
        f"Node {node} does not preserve the class that has the highest score of one sample. Give "
        "it the axis of the classes, or export the model without it."
    )
