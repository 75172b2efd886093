"""Exports a float model as standard ONNX."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from binsum.quant.graph.activations import Activation, Identity, Relu, Tanh, Threshold
from binsum.quant.graph.layers import check_dense
from binsum.quant.graph.model import Model
from binsum.support.errors import BinsumError

OPSET, IR_VERSION, PRODUCER = 17, 8, "binsum"
OPERATORS: dict[type[Activation], str] = {Identity: "Identity", Relu: "Relu", Tanh: "Tanh"}


def export_onnx(model: Model) -> onnx.ModelProto:
    """A graph in single precision from ``input``, a flat row per sample, to ``output``.

    A classifier's output is its probabilities. The class labels and the inputs' names are JSON
    lists in the metadata, under ``labels`` and ``input_names``.
    """
    check_dense(model.network, "The export")
    nodes: list[onnx.NodeProto] = []
    constants: list[TensorProto] = []

    def add_node(operator: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        name, names = f"{operator.lower()}_{len(nodes)}", []
        for index, value in enumerate(inputs):
            if not isinstance(value, str):
                constants.append(numpy_helper.from_array(value, f"{name}_{index}"))
            names.append(value if isinstance(value, str) else constants[-1].name)
        nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def add_concatenation(*signals: str) -> str:
        return signals[0] if len(signals) == 1 else add_node("Concat", *signals, axis=1)

    layers, signals = model.network.layers, ["input"]
    for layer in layers:
        signal = add_concatenation(*[signals[source] for source in layer.sources])
        if layer.products:
            factors = (layer.products.left, layer.products.right)
            left, right = (
                add_node("Gather", signal, indices.astype(np.int64), axis=1) for indices in factors
            )
            signal = add_concatenation(signal, add_node("Mul", left, right))
        weights, bias = layer.adder.weights.astype(np.float32), layer.adder.bias.astype(np.float32)
        signal = add_node("Gemm", signal, weights, bias)
        # ONNX requires distinct node names.
        if layer.name and all(node.name != layer.name for node in nodes):
            nodes[-1].name = layer.name
        if isinstance(layer.activation, Threshold):
            is_active = add_node("Greater", signal, np.zeros((), np.float32))
            signal = add_node("Cast", is_active, to=TensorProto.FLOAT)
        elif layer.activation:
            if (kind := type(layer.activation)) not in OPERATORS:
                raise BinsumError(
                    f"{kind.__name__} cannot be exported. Use ReLU, tanh or threshold neurons."
                )
            signal = add_node(OPERATORS[kind], signal)
        signals.append(signal)
    if model.classifier:
        add_node("Softmax", signals[-1], axis=1)
    nodes[-1].output[0] = "output"
    port_widths = {"input": model.network.inputs, "output": len(layers[-1].adder.bias)}
    first, last = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", width])
        for name, width in port_widths.items()
    )
    exported = helper.make_model(
        helper.make_graph(nodes, "network", [first], [last], constants),
        producer_name=PRODUCER,
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
    )
    names = {"labels": model.labels, "input_names": model.input_names}
    helper.set_model_props(exported, {key: json.dumps(each) for key, each in names.items() if each})
    return exported


def is_exported(path: Path) -> bool:
    """Return whether the file at ``path`` was written from ``export_onnx``."""
    try:
        return onnx.load_model_from_string(path.read_bytes()).producer_name == PRODUCER
    except DecodeError:
        return False
