"""An ONNX file as a list of nodes, with its constants folded."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, inliner, numpy_helper, shape_inference

from binsum.quant.importers.affine import Array
from binsum.quant.importers.dtypes import (
    HALF_PRECISION_NAMES,
    get_integer_range,
    infer_output_dtype,
    is_float,
)
from binsum.quant.importers.limits import check_size, check_total_bytes
from binsum.quant.importers.quantizers import (
    QUANTIZER_DOMAINS,
    QUANTIZERS,
    QuantizerArguments,
    quantize_constant,
)
from binsum.support.errors import BinsumError

# Before this version, operators broadcast by other rules, which ONNX's converter does not keep.
OLDEST_OPSET = 7
# Shape inference is given the values of arguments up to this size, since they may be shapes.
MAX_SHAPE_ARGUMENT_SIZE = 256
DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
# The key of a node's metadata that holds the name of its PyTorch module or Keras layer.
LAYER_NAME_KEY = "binsum.layer_name"
EXPORT_HINT = (
    "Export the model with torch.onnx.export(...), Keras's model.export(..., format='onnx') or "
    "skl2onnx.to_onnx(...)."
)


def read_onnx(source: str | os.PathLike[str]) -> onnx.ModelProto:
    """Load an ONNX file, with any external data beside it."""
    path = Path(source)
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise BinsumError(f"Cannot read the model {path}: {error.strerror}.") from error
    except DecodeError as error:
        raise BinsumError(f"{path} is not an ONNX file, or is truncated. {EXPORT_HINT}") from error
    _check_parameters(model)
    try:
        external_data_helper.load_external_data_for_model(model, str(path.parent))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise BinsumError(
            f"{path} keeps its weights in a second file, which must be beside it, complete and "
            f"under its original name: {error}"
        ) from error
    return model


def _check_parameters(model: onnx.ModelProto) -> None:
    check_size(sum(math.prod(tensor.dims) for tensor in model.graph.initializer), "parameters")


@dataclass(eq=False)
class OnnxNode:
    """One node. ``op_type`` is prefixed with the domain, unless that is one of ONNX's own."""

    op_type: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]
    proto: onnx.NodeProto

    def __str__(self) -> str:
        return f"{self.proto.name or self.outputs[0]!r} ({self.op_type})"


class OnnxGraph:
    """The nodes that the outputs depend on, in topological order, with constants folded.

    ``source_nodes`` are the same nodes before any folding or fusion.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        if not model.graph.output or not model.opset_import:
            raise BinsumError(f"The model is empty, or is not ONNX. {EXPORT_HINT}")
        _check_parameters(model)
        if any(map(external_data_helper.uses_external_data, model.graph.initializer)):
            raise BinsumError("The model's weights are in a second file. Give the model's path.")
        if model.functions:
            model = inliner.inline_local_functions(model)
        if _get_opsets(model).get("", OLDEST_OPSET) < OLDEST_OPSET:
            raise BinsumError(f"The model's opset is older than {OLDEST_OPSET}. {EXPORT_HINT}")
        self.model, self.opsets = model, _get_opsets(model)
        self.metadata = {each.key: each.value for each in model.metadata_props}
        self.constants = {
            each.name: numpy_helper.to_array(each) for each in model.graph.initializer
        }
        self.inputs = [each for each in model.graph.input if each.name not in self.constants]
        self.outputs = [each.name for each in model.graph.output]
        self.nodes: list[OnnxNode] = []
        self.source_nodes = find_required_nodes(map(_parse_node, model.graph.node), self.outputs)
        self.dtypes = {name: values.dtype for name, values in self.constants.items()}
        for each in self.inputs:
            if element_type := each.type.tensor_type.elem_type:
                self.dtypes[each.name] = helper.tensor_dtype_to_np_dtype(element_type)
        self.folded_bytes = 0
        for node in self.source_nodes:
            self._fold_or_append(node)
        self.has_half_precision = any(x.name in HALF_PRECISION_NAMES for x in self.dtypes.values())

    def _fold_or_append(self, node: OnnxNode) -> None:
        arguments = [self.constants.get(name) for name in node.inputs]
        dtype = infer_output_dtype(
            node.op_type, node.attributes, [self.dtypes.get(x) for x in node.inputs]
        )
        self.dtypes |= dict.fromkeys(node.outputs, dtype)
        # CastLike reads only the type of its second input, which may depend on the data.
        if node.op_type == "CastLike" and node.inputs[0] in self.constants:
            results = [self.constants[node.inputs[0]].astype(float if is_float(dtype) else dtype)]
        elif is_known(node) and all(name in self.constants for name in node.inputs if name):
            results = self.evaluate_node(node, arguments)
        else:
            self.nodes.append(node)
            return
        for name, values in zip(node.outputs, results, strict=False):
            if node.op_type == "QuantizeLinear" and get_integer_range(dtype):
                values = values.astype(dtype)
            self.constants[name], self.dtypes[name] = values, values.dtype
            if not any(np.may_share_memory(values, x) for x in arguments if x is not None):
                self.folded_bytes += values.nbytes
        check_total_bytes(self.folded_bytes)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors' shapes, as far as ONNX can infer them. A dynamic size is 0."""
        try:
            inferred = shape_inference.infer_shapes(self.model, data_prop=True)
        except shape_inference.InferenceError, onnx.checker.ValidationError:
            return {}
        return {
            each.name: tuple(axis.dim_value for axis in each.type.tensor_type.shape.dim)
            for each in (*inferred.graph.value_info, *inferred.graph.output)
            if each.type.tensor_type.HasField("shape")
        }

    def get_metadata_names(self, key: str, count: int) -> tuple[str, ...] | None:
        """Return the names under ``key`` in the metadata, if they are a JSON list of ``count``."""
        try:
            names = json.loads(self.metadata[key])
        except KeyError, ValueError:
            return None
        return tuple(map(str, names)) if isinstance(names, list) and len(names) == count else None

    def evaluate_node(self, node: OnnxNode, arguments: Sequence[Array | None]) -> list[Array]:
        """Run one node on arrays, with ONNX's reference implementation."""
        if node.op_type in QUANTIZERS:
            tensor = np.asarray(arguments[0])
            shapes = [np.shape(x) for x in arguments if x is not None]
            if "Linear" not in node.op_type:  # QONNX's parameters broadcast.
                check_size(math.prod(np.broadcast_shapes(*shapes)), f"values in node {node}")
            quantizer_arguments = QuantizerArguments(node.attributes, tensor.shape, arguments[1:])
            return [quantize_constant(tensor, QUANTIZERS[node.op_type](quantizer_arguments))]

        from onnx.reference import ReferenceEvaluator  # Slow to import, and often not needed.

        # Quantized weights are held in double precision, so the other operands must be too.
        if any(x is not None and x.dtype == float for x in arguments):
            arguments = [
                x if x is None or x.dtype.kind != "f" else x.astype(float) for x in arguments
            ]
        proto = onnx.NodeProto()
        proto.CopyFrom(node.proto)
        proto.domain = _normalize_domain(proto.domain)
        proto.input[:] = [name and f"argument {index}" for index, name in enumerate(node.inputs)]
        feeds = {name: value for name, value in zip(proto.input, arguments, strict=True) if name}
        check_size(self._infer_output_size(proto, feeds), f"values in node {node}")
        results = [helper.make_empty_tensor_value_info(name) for name in node.outputs if name]
        input_infos = [helper.make_empty_tensor_value_info(name) for name in feeds]
        graph = helper.make_graph([proto], "node", input_infos, results)
        with np.errstate(all="ignore"):
            values = ReferenceEvaluator(graph, opsets=self.opsets).run(None, feeds)
        return [np.asarray(value) for value in values]

    def _infer_output_size(self, node: onnx.NodeProto, feeds: Mapping[str, Any]) -> int:
        """Return how many values ``node`` would compute, without allocating them."""
        inputs, initializers = [], []
        for name, values in feeds.items():
            if values.size <= MAX_SHAPE_ARGUMENT_SIZE and values.dtype.kind in "iuf":
                initializers.append(numpy_helper.from_array(values, name))
            else:
                element_type = helper.np_dtype_to_tensor_dtype(values.dtype)
                inputs.append(helper.make_tensor_value_info(name, element_type, values.shape))
        if node.op_type == "Range":  # ONNX infers its length only for some types.
            start, limit, delta = (float(x.item()) for x in feeds.values())
            return math.ceil((limit - start) / delta)
        graph = helper.make_graph([node], "node", inputs, [], initializers)
        opsets = [helper.make_opsetid(*each) for each in self.opsets.items()]
        inferred = shape_inference.infer_shapes(helper.make_model(graph, opset_imports=opsets))
        return sum(
            math.prod(max(axis.dim_value, 1) for axis in each.type.tensor_type.shape.dim)
            for each in inferred.graph.value_info
        )


def _normalize_domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _get_opsets(model: onnx.ModelProto) -> dict[str, int]:
    return {_normalize_domain(each.domain): each.version for each in model.opset_import}


def _parse_node(proto: onnx.NodeProto) -> OnnxNode:
    quantizer = proto.domain in QUANTIZER_DOMAINS and proto.op_type in QUANTIZERS
    kind = (
        proto.op_type if quantizer or proto.domain in DOMAINS else f"{proto.domain}.{proto.op_type}"
    )
    attributes = {each.name: helper.get_attribute_value(each) for each in proto.attribute}
    return OnnxNode(kind, list(proto.input), list(proto.output), attributes, proto)


def is_known(node: OnnxNode) -> bool:
    """Return whether ONNX or QONNX defines ``node``, and its inputs determine its outputs."""
    if node.op_type in QUANTIZERS:
        return True
    nested = any(isinstance(value, onnx.GraphProto) for value in node.attributes.values())
    random = node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial")
    return (
        onnx.defs.has(node.op_type, _normalize_domain(node.proto.domain))
        and not nested
        and not random
    )


def find_required_nodes(nodes: Iterable[OnnxNode], outputs: Iterable[str]) -> list[OnnxNode]:
    """Return the nodes that the tensors ``outputs`` depend on."""
    required, kept = set(outputs), []
    for node in reversed(list(nodes)):
        if required.intersection(node.outputs):
            required.update(filter(None, node.inputs))
            kept.append(node)
    return kept[::-1]
