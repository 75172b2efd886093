"""Reports all unsupported nodes in one error, each with a hint."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from binsum.quant.importers.onnx_file import OnnxNode, is_known
from binsum.quant.importers.operators import FUSED, OPERATORS
from binsum.quant.importers.postprocessing import HEADS
from binsum.support.errors import BinsumError

SHAPE_OPERATORS = ("Shape", "Size")

# The first entry with a word that is part of the operator's name gives the hint.
HINTS = (
    (
        ("Quant", "QLinear", "QGemm", "Integer", "MultiThreshold"),
        "Export the float model, or QONNX, or static quantization in the QDQ format.",
    ),
    (
        ("Conv", "Pool", "pool", "Resize", "Upsample"),
        "Use plain convolutions, and maximum or average pooling. Images cannot be enlarged.",
    ),
    (("LSTM", "GRU", "RNN", "Loop", "Scan"), "Unroll it, or use dense layers on a fixed window."),
    (("Normaliz",), "Use batch normalization, or normalize the rows before the model."),
    (tuple(HEADS), "These can only end a model. Export it without the steps that follow them."),
    (
        ("Tree", "SVM", "Classifier"),
        "Train a neural network, such as scikit-learn's MLPClassifier.",
    ),
    (("",), "Use operators from docs/models.md, or do this step outside the model."),
)


class UnsupportedError(BinsumError):
    """Lists nodes that cannot be imported."""


def find_unsupported_nodes(nodes: Iterable[OnnxNode], inputs: Iterable[str]) -> dict[OnnxNode, str]:
    """Return a hint for each unsupported node. Any known operator may compute constants."""
    data_tensors, hints = set(inputs), {}
    for node in nodes:
        on_data = node.op_type not in SHAPE_OPERATORS and bool(
            data_tensors.intersection(node.inputs)
        )
        if on_data:
            data_tensors.update(node.outputs)
        if (
            node.op_type not in OPERATORS
            if on_data
            else node.op_type != FUSED and not is_known(node)
        ):
            matching = (text for words, text in HINTS if any(x in node.op_type for x in words))
            hints[node] = next(matching)
    return hints


def reject_nodes(hints: Mapping[OnnxNode, str]) -> None:
    """Raise one error that names all the nodes in ``hints``, if there are any."""
    groups = defaultdict(list)
    for node, hint in hints.items():
        groups[hint].append(str(node))
    if groups:
        lines = [f"  {', '.join(names)}\n    {hint}" for hint, names in groups.items()]
        raise UnsupportedError(
            "\n".join(["The model has nodes that binsum does not support:", *lines])
        )
