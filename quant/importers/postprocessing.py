"""A classifier's postprocessing: the last nodes, which turn logits into probabilities or labels."""

import math
from dataclasses import dataclass, field

from binsum.quant.importers.onnx_file import OnnxGraph, OnnxNode
from binsum.quant.importers.quantizers import QUANTIZERS
from binsum.support.errors import BinsumError

HEADS = frozenset({"Softmax", "LogSoftmax", "ArgMax", "ZipMap"})
PASS_THROUGH_OPERATORS = frozenset(
    {"Cast", "Flatten", "Identity", "Log", "Reshape", "Squeeze", "Unsqueeze", *QUANTIZERS}
)
LOOKUPS = frozenset({"ArrayFeatureExtractor", "Gather"})


@dataclass
class Postprocessing:
    """The postprocessing ``nodes``, of which ``heads`` read the logits, and their ``tensors``."""

    heads: list[OnnxNode] = field(default_factory=list)
    nodes: list[OnnxNode] = field(default_factory=list)
    tensors: set[str] = field(default_factory=set)
    labels: tuple[str, ...] | None = None

    @property
    def select_last_index(self) -> bool:
        """Whether a tie between classes goes to the highest index."""
        argmaxes = [node for node in self.nodes if node.op_type == "ArgMax"]
        rules = {bool(node.attributes.get("select_last_index")) for node in argmaxes}
        if len(rules) > 1:
            raise BinsumError(
                f"The nodes {', '.join(map(str, argmaxes))} differ in select_last_index, and a "
                "design gives one class. Keep one output, with onnx.utils.extract_model."
            )
        return any(rules)


def find_postprocessing(graph: OnnxGraph) -> Postprocessing:
    """Find each head after which no node changes the predicted class, and the nodes after it."""
    network_tensors: set[str] = set()
    for node in reversed(graph.nodes):
        lookup = node.op_type in LOOKUPS and node.inputs[0] in graph.constants
        if not (
            lookup or node.op_type in HEADS | PASS_THROUGH_OPERATORS
        ) or network_tensors.intersection(node.outputs):
            network_tensors.update(node.inputs)
    postprocessing = Postprocessing()
    for node in graph.nodes:
        follows_head = bool(postprocessing.tensors.intersection(node.inputs))
        if not follows_head and (
            node.op_type not in HEADS or network_tensors.intersection(node.outputs)
        ):
            continue
        postprocessing.nodes.append(node)
        postprocessing.tensors.update(node.outputs)
        if not follows_head:
            postprocessing.heads.append(node)
        labels = node.attributes.get(
            "classlabels_strings", node.attributes.get("classlabels_int64s")
        )
        if node.op_type in LOOKUPS:
            labels = graph.constants[node.inputs[0]].ravel().tolist()
        if labels:
            postprocessing.labels = tuple(
                x.decode() if isinstance(x, bytes) else str(x) for x in labels
            )
    return postprocessing


def spans_sample(head: OnnxNode, shape: tuple[int, ...], opset: int) -> bool:
    """Return whether ``head`` compares all the values of a sample, as in a classifier."""
    if head.op_type == "ZipMap":
        return True
    if head.op_type == "ArgMax":
        span = shape[head.attributes.get("axis", 0)]
    elif opset < 13:
        span = math.prod(shape[head.attributes.get("axis", 1) :])
    else:
        span = shape[head.attributes.get("axis", -1)]
    return span == math.prod(shape) > 1
