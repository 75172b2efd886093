"""One application of an ONNX operator during tracing."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

from binsum.quant.graph import activations
from binsum.quant.graph.activations import Activation
from binsum.quant.graph.quantizers import Quantizer
from binsum.quant.importers.affine import Affine, Array
from binsum.quant.importers.builder import NetworkBuilder
from binsum.quant.importers.onnx_file import LAYER_NAME_KEY, OnnxGraph, OnnxNode

Value = Affine | Array


@dataclass
class OperatorCall:
    """A node and its arguments. ``batch_size`` is the model's fixed batch size, traced as 1.

    An operator raises ``ValueError`` for an unsupported use. Its message calls the node "it".
    """

    graph: OnnxGraph
    builder: NetworkBuilder
    node: OnnxNode
    arguments: list[Value | None]
    batch_size: int

    def __getitem__(self, index: int) -> Affine:
        argument = self.arguments[index]
        if argument is None:
            raise ValueError(f"input {index + 1} is missing")
        return Affine.from_value(argument)

    @property
    def layer_name(self) -> str | None:
        """The name that the framework has for the layer, else the node's, else its weights'."""
        proto = self.node.proto
        inputs = zip(self.node.inputs, self.arguments, strict=True)
        constants = [name for name, value in inputs if name and not isinstance(value, Affine)]
        recorded = (each.value for each in proto.metadata_props if each.key == LAYER_NAME_KEY)
        # PyTorch's default exporter keeps the module path only in the names of the parameters.
        module_paths = (
            str(x).removesuffix(".weight") for x in constants if str(x).endswith(".weight")
        )
        name = next(
            chain(recorded, module_paths), proto.name or [*constants, *self.node.outputs][0]
        )
        # Protobuf returns bytes for a name that is not valid UTF-8.
        return (name or None) if isinstance(name, str) and name.isprintable() else repr(name)

    def get_tensors(self) -> list[Affine]:
        return [self[index] for index in range(len(self.arguments))]

    def get_parameter(self, name: str, default: Any = None, *, index: int | None = None) -> Any:
        """Return an attribute, or the constant input at ``index`` that later opsets use."""
        if index is not None and index < len(self.arguments) and self.arguments[index] is not None:
            return self.get_constant(index)
        return self.node.attributes.get(name, default)

    def get_constant(self, index: int) -> Array:
        argument = self.arguments[index]
        if argument is None or isinstance(argument, Affine):
            raise ValueError(f"input {index + 1} must be a constant")
        return argument

    def apply_activation(self, activation: Activation, sums: Affine | None = None) -> Affine:
        if isinstance(activation, Quantizer):
            return self.builder.add_quantizer(sums or self[0], activation)
        is_integer = isinstance(activation, activations.Threshold | activations.Sign)
        return self.builder.add_activation(sums or self[0], activation, is_integer=is_integer)

    def multiply_tensors(self, left: Affine, right: Affine) -> Affine:
        if not left.matrix.nnz:
            return right.scale_by(left.offset)
        return (
            self.builder.multiply_tensors(left, right)
            if right.matrix.nnz
            else left.scale_by(right.offset)
        )
