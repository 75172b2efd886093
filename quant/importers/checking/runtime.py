"""Evaluates ONNX nodes with onnxruntime."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnxruntime  # type: ignore[import-untyped]
from onnx import TensorProto, helper, numpy_helper

from binsum.quant.importers.affine import Array
from binsum.quant.importers.checking.qonnx_expansion import QONNX_OPERATORS, expand_qonnx_node
from binsum.quant.importers.dtypes import FLOAT32, is_float

# The newest opset of onnxruntime 1.32.
MAX_OPSET = 28
IR_VERSION = 10
FATAL_LOG_LEVEL = 4


class EvaluationError(Exception):
    """The runtime cannot evaluate the nodes on these inputs."""


def convert_to_float32(values: Array) -> Array:
    """Return floats in single precision, the only one for which onnxruntime has all kernels."""
    return values.astype(np.float32, copy=False) if is_float(values.dtype) else values


class Session:
    """A graph of ``nodes`` with inputs of any shape, in which every float is a float32."""

    def __init__(
        self,
        nodes: Iterable[onnx.NodeProto],
        opsets: Mapping[str, int],
        constants: Mapping[str, Array],
        input_dtypes: Mapping[str, np.dtype[Any]],
        outputs: Sequence[str],
    ) -> None:
        self.outputs = list(dict.fromkeys(outputs))
        self.opsets = {"": MAX_OPSET, "ai.onnx.ml": 1, "com.microsoft": 1}
        self.opsets |= {domain: opsets[domain] for domain in self.opsets if domain in opsets}
        # For each input, the name and the type under which it is fed.
        self.feeds: dict[str, tuple[str, np.dtype[Any]]] = {}
        casts = []
        for name, dtype in input_dtypes.items():
            if is_float(dtype) or dtype.isbuiltin == 1:
                self.feeds[name] = name, FLOAT32 if is_float(dtype) else dtype
            else:  # onnxruntime takes no arrays of the types that NumPy lacks, such as int4.
                self.feeds[name] = f"{name} as float", FLOAT32
                target = helper.np_dtype_to_tensor_dtype(dtype)
                casts.append(helper.make_node("Cast", [self.feeds[name][0]], [name], to=target))
        self.graph = helper.make_graph(
            [*casts, *(converted for node in nodes for converted in _convert_node(node))],
            "source",
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
                for name, dtype in self.feeds.values()
            ],
            [helper.make_empty_tensor_value_info(name) for name in self.outputs],
            [numpy_helper.from_array(convert_to_float32(x), name) for name, x in constants.items()],
        )

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        feeds = {feed: np.asarray(inputs[x], dtype, "C") for x, (feed, dtype) in self.feeds.items()}
        try:
            results = self._evaluator.run(None, feeds)
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            raise EvaluationError(str(error).strip()) from error
        return dict(zip(self.outputs, map(np.asarray, results), strict=True))

    @cached_property
    def _evaluator(self) -> Any:
        """onnxruntime, or ONNX's far slower reference for a valid graph that onnxruntime lacks."""
        if not any(_is_beyond_onnxruntime(node, self.opsets[""]) for node in self.graph.node):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, FATAL_LOG_LEVEL
            # Fused kernels round differently, and the arena keeps the peak memory allocated.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.enable_cpu_mem_arena = False
            opsets = [helper.make_opsetid(x, min(v, MAX_OPSET)) for x, v in self.opsets.items()]
            model = helper.make_model(self.graph, opset_imports=opsets, ir_version=IR_VERSION)
            # It has no kernels for some integer types.
            with suppress(onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented):
                return onnxruntime.InferenceSession(
                    model.SerializeToString(), options, ["CPUExecutionProvider"]
                )

        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(self.graph, opsets=self.opsets)


def _is_beyond_onnxruntime(node: onnx.NodeProto, opset: int) -> bool:
    """Return whether onnxruntime departs from the specification of ``node``."""
    if node.op_type == "Gemm":
        return opset > MAX_OPSET  # From opset 29, its first input may have any rank.
    attributes = {each.name: each for each in node.attribute}
    # It computes automatic padding without the dilations.
    is_dilated = "dilations" in attributes and any(x > 1 for x in attributes["dilations"].ints)
    return is_dilated and "auto_pad" in attributes and attributes["auto_pad"].s.startswith(b"SAME")


def _convert_node(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    if node.op_type in QONNX_OPERATORS:
        return expand_qonnx_node(node)
    converted = onnx.NodeProto()
    converted.CopyFrom(node)
    converted.name = ""  # onnxruntime requires unique names, which exporters do not always write.
    converted.domain = "" if node.domain == "ai.onnx" else node.domain
    for attribute in converted.attribute:
        if attribute.type == onnx.AttributeProto.TENSOR:
            values = convert_to_float32(numpy_helper.to_array(attribute.t))
            attribute.t.CopyFrom(numpy_helper.from_array(values))
        elif attribute.name in ("to", "output_dtype", "precision") and attribute.i in (
            TensorProto.DOUBLE,
            TensorProto.FLOAT16,
            TensorProto.BFLOAT16,
        ):
            attribute.i = TensorProto.FLOAT
    return [converted]
