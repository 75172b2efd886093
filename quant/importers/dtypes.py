"""The element types of ONNX tensors, as NumPy dtypes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from binsum.quant.graph.model import IntegerRange

type DType = np.dtype[Any]

FLOAT32 = np.dtype(np.float32)
HALF_PRECISION_NAMES = ("float16", "bfloat16")
FIXED_OUTPUT_TYPES: dict[str, type] = {
    **dict.fromkeys(("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"), bool),
    **dict.fromkeys(("Shape", "Size", "ArgMax", "ArgMin", "NonZero"), np.int64),
    **dict.fromkeys(("DequantizeLinear", "LinearRegressor", "Scaler"), np.float32),
    **dict.fromkeys(("Quant", "IntQuant", "BipolarQuant", "Trunc"), np.float32),
}


def is_float(dtype: DType) -> bool:
    """Return whether ``dtype`` is a float of at least 16 bits."""
    return dtype.name in ("float32", "float64", *HALF_PRECISION_NAMES)


def get_integer_range(dtype: DType) -> IntegerRange | None:
    """Return the minimum and maximum of an integer type, or ``None`` for any other type."""
    if dtype.kind == "b":
        return 0, 1
    # The name also identifies the types of fewer than 8 bits, which NumPy does not know.
    prefix, separator, bits = dtype.name.partition("int")
    if not separator:
        return None
    low = 0 if prefix == "u" else -(1 << (int(bits) - 1))
    return low, low + (1 << int(bits)) - 1


def infer_output_dtype(
    operator: str, attributes: Mapping[str, Any], input_dtypes: Sequence[DType | None]
) -> DType:
    """Return the type of a node's output. ONNX's inference stops at the first QONNX node."""
    first, second, third = [*input_dtypes, None, None, None][:3]
    match operator:
        case "Cast":
            return helper.tensor_dtype_to_np_dtype(attributes["to"])
        case "QuantizeLinear" if third is None and attributes.get("output_dtype"):
            return helper.tensor_dtype_to_np_dtype(attributes["output_dtype"])
        case "QuantizeLinear":
            dtype = np.dtype(np.uint8) if third is None else third
        case "CastLike" | "Where":
            dtype = FLOAT32 if second is None else second
        case "ConstantOfShape":
            value = attributes.get("value")
            dtype = FLOAT32 if value is None else numpy_helper.to_array(value).dtype
        case _:
            dtype = np.dtype(FIXED_OUTPUT_TYPES.get(operator, FLOAT32 if first is None else first))
    return dtype
