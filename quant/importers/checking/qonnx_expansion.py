"""QONNX's quantizers as standard ONNX nodes, so that onnxruntime can evaluate them.

This follows the QONNX specification, and deliberately shares no code with the importer.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

QONNX_OPERATORS = ("Quant", "IntQuant", "BipolarQuant", "Trunc")


class _Expansion:
    """The nodes that replace one node. They use only operators that opset 7 has."""

    def __init__(self, node: onnx.NodeProto) -> None:
        self.prefix = node.output[0]
        self.attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        self.nodes: list[onnx.NodeProto] = []

    def add_node(self, operator: str, *inputs: str | float, **attributes: object) -> str:
        names = [each if isinstance(each, str) else self.add_constant(each) for each in inputs]
        output = f"{self.prefix} {len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], None, **attributes))  # type: ignore[arg-type]
        return output

    def add_constant(self, value: float) -> str:
        return self.add_node("Constant", value=numpy_helper.from_array(np.array(value, np.float32)))

    def add_comparison(self, operator: str, left: str, right: str | float) -> str:
        """Return a tensor that is 1.0 where the comparison holds, and 0.0 elsewhere."""
        return self.add_node(
            "Cast", self.add_node(operator, left, right), to=onnx.TensorProto.FLOAT
        )

    def add_bipolar(self, tensor: str) -> str:
        return self.add_node(
            "Sub", 1, self.add_node("Mul", self.add_comparison("Less", tensor, 0), 2)
        )

    def add_rounding(self, tensor: str, mode: str) -> str:
        add = self.add_node
        if mode in ("FLOOR", "CEIL"):
            return add(mode.capitalize(), tensor)
        if mode in ("ROUND", "HALF_EVEN"):
            floor = add("Floor", tensor)
            fraction = add("Sub", tensor, floor)
            is_odd = add("Sub", floor, add("Mul", add("Floor", add("Div", floor, 2)), 2))
            is_above = self.add_comparison("Greater", fraction, 0.5)
            is_tie = add("Sub", add("Sub", 1, is_above), self.add_comparison("Less", fraction, 0.5))
            return add("Add", floor, add("Add", is_above, add("Mul", is_tie, is_odd)))
        operator, shift = {
            "UP": ("Ceil", 0),
            "DOWN": ("Floor", 0),
            "HALF_UP": ("Floor", 0.5),
            "HALF_DOWN": ("Ceil", -0.5),
        }[mode]
        magnitude = add(operator, add("Add", add("Abs", tensor), shift))
        return add("Mul", self.add_bipolar(tensor), magnitude)

    def add_saturation(self, tensor: str, bits: str) -> str:
        add, narrow = self.add_node, self.attributes.get("narrow", 0)
        level_count = add("Pow", 2, bits)
        if self.attributes.get("signed", 1):
            half = add("Div", level_count, 2)
            low, high = add("Sub", narrow, half), add("Sub", half, 1)
        else:
            low, high = self.add_constant(0), add("Sub", level_count, 1 + narrow)
        # Max and Min do not broadcast in opset 7.
        zeros = add("Mul", tensor, 0)
        return add("Min", add("Max", tensor, add("Add", zeros, low)), add("Add", zeros, high))

    def get_rounding_mode(self, default: bytes) -> str:
        return str(self.attributes.get("rounding_mode", default).decode().upper())

    def add_quant(self, tensor: str, scale: str, zero_point: str, bits: str) -> str:
        add = self.add_node
        scaled = add("Add", add("Div", tensor, scale), zero_point)
        codes = self.add_rounding(
            self.add_saturation(scaled, bits), self.get_rounding_mode(b"ROUND")
        )
        if self.attributes.get("signed", 1):
            # One signed bit means bipolar.
            correction = add("Sub", self.add_bipolar(scaled), codes)
            codes = add("Add", codes, add("Mul", correction, self.add_comparison("Less", bits, 2)))
        return add("Mul", add("Sub", codes, zero_point), scale)

    def add_trunc(self, tensor: str, scale: str, zero_point: str, bits: str, *outputs: str) -> str:
        add, mode = self.add_node, self.get_rounding_mode(b"FLOOR")
        codes = self.add_rounding(add("Add", add("Div", tensor, scale), zero_point), "ROUND")
        if len(outputs) == 1:  # Version 1 has an output bit width, but no output scale.
            codes = add("Div", codes, add("Pow", 2, add("Sub", bits, outputs[0])))
            return add("Mul", add("Sub", self.add_rounding(codes, mode), zero_point), scale)
        output_scale, output_bits = outputs
        exponent = add("Div", add("Log", add("Div", output_scale, scale)), add("Log", 2))
        divisor = add("Pow", 2, self.add_rounding(exponent, "ROUND"))
        codes = self.add_rounding(
            self.add_saturation(add("Div", codes, divisor), output_bits), mode
        )
        return add("Mul", add("Sub", codes, add("Div", zero_point, divisor)), output_scale)


def expand_qonnx_node(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """Return standard nodes that compute the output of ``node``, in single precision."""
    expansion = _Expansion(node)
    inputs = [expansion.add_node("Cast", name, to=onnx.TensorProto.FLOAT) for name in node.input]
    if node.op_type == "BipolarQuant":
        expansion.add_node("Mul", expansion.add_bipolar(inputs[0]), inputs[1])
    elif node.op_type == "Trunc":
        expansion.add_trunc(*inputs)
    else:
        expansion.add_quant(*inputs)
    expansion.nodes[-1].output[0] = node.output[0]
    return expansion.nodes
