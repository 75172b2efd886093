"""The effect of each ONNX operator on the affine maps of one sample."""

import math
from collections.abc import Callable
from copy import copy
from functools import reduce

import numpy as np
from onnx import TensorProto

from binsum.quant.graph import activations
from binsum.quant.graph.activations import Activation
from binsum.quant.graph.quantizers import Quantizer
from binsum.quant.importers import convolutions
from binsum.quant.importers.affine import Affine, Array
from binsum.quant.importers.call import OperatorCall
from binsum.quant.importers.dtypes import get_integer_range
from binsum.quant.importers.quantizers import QUANTIZERS, QuantizerArguments

FUSED = "an activation of several nodes"
SELU_ALPHA, SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875
ARITHMETIC_OPERATORS = frozenset(
    {"Abs", "Add", "Cast", "Gemm", "MatMul", "Mul", "Neg", "Pow", "ReduceMean", "ReduceSum", "Sub"}
)
REAL_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)

# Adding and subtracting a constant above this loses too many of float32's digits.
MAX_CANCELLED_CONSTANT = 1024


def rearrange_elements(call: OperatorCall, tensor_count: int = 1) -> list[Affine]:
    """Apply an operator that only rearranges elements, by running ONNX's code on their indices."""
    moved = call.get_tensors() if tensor_count > 1 else [call[0]]
    joined = Affine.concatenate_flat(moved)
    starts = np.cumsum([0] + [tensor.size for tensor in moved])
    indices = [start + tensor.indices for start, tensor in zip(starts, moved, strict=False)]
    options = [
        call.get_parameter("", index=index) for index in range(tensor_count, len(call.arguments))
    ]
    return [
        joined.gather_elements(result)
        for result in call.graph.evaluate_node(call.node, indices + options)
    ]


def convert_reshape(call: OperatorCall) -> list[Affine]:
    target = call.get_constant(1).copy()
    if target.size and target[0] > 0 and target[0] % call.batch_size == 0:
        target[0] //= call.batch_size
    call.arguments[1] = target
    return rearrange_elements(call)


def transpose_matrix(tensor: Affine) -> Affine:
    return (
        tensor.gather_elements(tensor.indices.swapaxes(-1, -2)) if len(tensor.shape) > 1 else tensor
    )


def multiply_matrices(call: OperatorCall, left: Affine, right: Affine) -> Affine:
    if isinstance(call.arguments[1], Affine):
        if isinstance(call.arguments[0], Affine):
            raise ValueError("one of the two matrices must be a constant")
        product = multiply_by_weights(call, transpose_matrix(right), left.offset.T)
        return transpose_matrix(product) if len(left.shape) > 1 else product
    return multiply_by_weights(call, left, right.offset)


def multiply_by_weights(call: OperatorCall, tensor: Affine, weights: Array) -> Affine:
    if weights.ndim > 2:
        raise ValueError(f"its weights have the shape {weights.shape}, not that of one matrix")
    product = call.builder.multiply_matrix(
        tensor, weights.reshape(len(weights), -1), call.layer_name
    )
    return product if weights.ndim == 2 else product.gather_elements(product.indices[..., 0])


def convert_gemm(call: OperatorCall) -> Affine:
    left = transpose_matrix(call[0]) if call.get_parameter("transA") else call[0]
    right = transpose_matrix(call[1]) if call.get_parameter("transB") else call[1]
    product = multiply_matrices(call, left, right).scale_by(call.get_parameter("alpha", 1))
    if len(call.arguments) < 3 or call.arguments[2] is None:
        return product
    return product.add_tensor(call[2].scale_by(call.get_parameter("beta", 1)))


def convert_div(call: OperatorCall) -> Affine:
    divisor = call.get_constant(1)
    if divisor.dtype.kind in "iu":
        raise ValueError("it divides integers, which rounds")
    return call[0].scale_by(1 / divisor.astype(float))


def convert_pow(call: OperatorCall) -> Affine:
    exponents = np.unique(call.get_constant(1)).tolist()
    if exponents not in ([1], [2]):
        raise ValueError(f"the exponent must be 1 or 2, not {exponents}")
    tensor = call[0].broadcast_to(call[1].shape)
    return tensor if exponents == [1] else call.multiply_tensors(tensor, tensor)


def convert_batch_normalization(call: OperatorCall) -> Affine:
    if call.get_parameter("training_mode") or any(call.node.outputs[1:]):
        raise ValueError("it is in training mode; call model.eval() before the export")
    rank = len(call[0].shape)
    channel_shape = call[0].shape[1:] or (1,)
    for values in map(call.get_constant, range(1, 5)):
        if values.shape != channel_shape[: max(values.ndim, 1)]:
            raise ValueError(
                f"it has parameters of shape {values.shape}, but its input has "
                f"{channel_shape[0]} channels"
            )
    gain, bias, mean, variance = (
        values.astype(float).reshape(values.shape + (1,) * (rank - 1 - values.ndim))
        for values in map(call.get_constant, range(1, 5))
    )
    return (
        call[0]
        .subtract_tensor(mean)
        .scale_by(gain / np.sqrt(variance + call.get_parameter("epsilon", 1e-5)))
        .add_tensor(bias)
    )


def convert_dropout(call: OperatorCall) -> Affine:
    if any(name in call.graph.outputs for name in call.node.outputs[1:]):
        raise ValueError("its mask is an output of the model")
    if call.get_parameter("training_mode", index=2):
        raise ValueError("it is in training mode; call model.eval() before the export")
    return call[0]


def convert_cast(call: OperatorCall) -> Affine:
    target = call.get_parameter("to")
    if target == TensorProto.BOOL:
        return compare_greater(call, call[0], Affine.from_value(0)).add_tensor(
            compare_greater(call, Affine.from_value(0), call[0])
        )
    if target not in REAL_TYPES and not call.builder.is_integer_valued(call[0]):
        raise ValueError(f"it rounds real values to {TensorProto.DataType.Name(target)}")
    return call[0]


def get_reduction_axes(call: OperatorCall) -> list[int]:
    """Return the axes of a reduction, in ascending order."""
    shape, axes = call[0].shape, np.ravel(call.get_parameter("axes", [], index=1)).tolist()
    if axes in ([0], [-len(shape)]) and len(shape) > 1 and shape[0] == 1:
        raise ValueError("it works across the batch, and the hardware sees one sample at a time")
    all_axes = list(range(len(shape)))
    return (
        sorted(all_axes[axis] for axis in axes)
        if axes or call.get_parameter("noop_with_empty_axes")
        else all_axes
    )


def reduce_sum(call: OperatorCall, axes: list[int], *, mean: bool) -> Affine:
    tensor = call[0]
    shape = np.shape(
        np.add.reduce(tensor.offset, tuple(axes), keepdims=call.get_parameter("keepdims", 1) != 0)
    )
    count = tensor.size // math.prod(shape)
    groups = np.moveaxis(tensor.indices, axes, range(-len(axes), 0)).reshape(-1, count)
    sums = tensor.gather_elements(groups).multiply_matrix(
        np.full((count, 1), 1 / count if mean else 1), layer_name=None
    )
    return sums.gather_elements(sums.indices.reshape(shape))


def convert_linear_regressor(call: OperatorCall) -> Affine:
    if call.get_parameter("post_transform", b"NONE") != b"NONE":
        raise ValueError("it has a post_transform")
    weights = np.reshape(
        call.get_parameter("coefficients"), (call.get_parameter("targets", 1), -1)
    ).T
    return multiply_by_weights(call, call[0], weights).add_tensor(
        call.get_parameter("intercepts", 0)
    )


def compare_greater(call: OperatorCall, left: Affine, right: Affine) -> Affine:
    return call.apply_activation(activations.Threshold(), left.subtract_tensor(right))


def negate_boolean(condition: Affine) -> Affine:
    return condition.scale_by(-1).add_tensor(1)


def compute_maximum(call: OperatorCall, left: Affine, right: Affine) -> Affine:
    if not left.matrix.nnz:
        left, right = right, left
    is_far = right.offset < -MAX_CANCELLED_CONSTANT
    if right.matrix.nnz or not is_far.any():
        return call.apply_activation(activations.Relu(), left.subtract_tensor(right)).add_tensor(
            right
        )
    # relu(x - c) + c would cancel in float32, so x is clipped instead.
    if (right.offset == right.offset.flat[0]).all():
        clip = activations.Clip(right.offset.flat[0], np.inf)
        return call.apply_activation(clip, left.broadcast_to(right.shape))
    scales, shifts = np.where(is_far, -right.offset, 1), np.where(is_far, 0, right.offset + 1)
    scaled = left.subtract_tensor(shifts).scale_by(1 / scales)
    return (
        call.apply_activation(activations.Clip(-1, np.inf), scaled)
        .scale_by(scales)
        .add_tensor(shifts)
    )


def convert_where(call: OperatorCall) -> Affine:
    condition, if_true, if_false = call.get_tensors()
    if (abs(if_false.offset) <= MAX_CANCELLED_CONSTANT).all():
        return call.multiply_tensors(condition, if_true.subtract_tensor(if_false)).add_tensor(
            if_false
        )
    # A large fill value must not cancel where it is not selected.
    complement = call.builder.add_activation(
        negate_boolean(condition), activations.Threshold(), is_integer=True
    )
    return call.multiply_tensors(condition, if_true).add_tensor(
        call.multiply_tensors(complement, if_false)
    )


def compute_minimum(call: OperatorCall, left: Affine, right: Affine) -> Affine:
    return compute_maximum(call, left.scale_by(-1), right.scale_by(-1)).scale_by(-1)


def convert_clip(call: OperatorCall) -> Affine:
    low = float(np.ravel(call.get_parameter("min", -np.inf, index=1))[0])
    high = float(np.ravel(call.get_parameter("max", np.inf, index=2))[0])
    # Exporters write the largest float for a side that is open.
    bounded_below, bounded_above = low > -1e38, high < 1e38
    if bounded_below and bounded_above:
        if not (low % 1 or high % 1) and call.builder.is_integer_valued(call[0]):
            return call.apply_activation(Quantizer(min(low, high), high))
        return call.apply_activation(activations.Clip(min(low, high), high))
    if bounded_below:
        return compute_maximum(call, call[0], Affine.from_value(low))
    return compute_minimum(call, call[0], Affine.from_value(high)) if bounded_above else call[0]


def check_integer_result(call: OperatorCall, result: Affine) -> None:
    """Reject an integer operation that can wrap around or round, since signals are real."""
    kind, dtype = call.node.op_type, call.graph.dtypes[call.node.outputs[0]]
    if kind not in ARITHMETIC_OPERATORS or not (limits := get_integer_range(dtype)):
        return
    if dtype.kind == "b":  # A cast to bool compares with 0.
        return
    if "Mean" in kind:
        raise ValueError(f"it averages {dtype} values, which rounds")
    low, high = call.builder.get_bounds(result)
    if kind == "Cast" and (source := get_integer_range(call.graph.dtypes[call.node.inputs[0]])):
        low, high = max(low, source[0]), min(high, source[1])
    # Real data do not overflow int32 or int64, although the types' own bounds would.
    if limits[0] > -(2**31) and not limits[0] <= low <= high <= limits[1]:
        raise ValueError(f"its result can overflow {dtype}, which wraps around")


def convert_quantizer(call: OperatorCall) -> Affine:
    tensor = call[0]
    parameters = [call.get_parameter("", index=index) for index in range(1, len(call.arguments))]
    arguments = QuantizerArguments(call.node.attributes, tensor.shape, parameters)
    for activation, divisor, shift, offset, factor in QUANTIZERS[call.node.op_type](arguments):
        if not np.all(divisor):
            raise ValueError("its scale is 0")
        if activation:
            tensor = call.apply_activation(
                activation, tensor.scale_by(np.divide(1, divisor)).add_tensor(shift)
            )
        tensor = tensor.add_tensor(offset).scale_by(factor)
    return tensor


def convert_prelu(call: OperatorCall) -> Affine:
    slopes = call.get_constant(1).astype(float)
    if np.ptp(slopes) == 0:
        return call.apply_activation(activations.LeakyRelu(slopes.flat[0]))
    return (
        call.apply_activation(activations.Relu())
        .scale_by(1 - slopes)
        .add_tensor(call[0].scale_by(slopes))
    )


def apply_scaled_activation(call: OperatorCall, activation: Activation, gain: float) -> Affine:
    """Return ``activation(gain * x) / gain``."""
    return call.apply_activation(activation, call[0].scale_by(gain)).scale_by(1 / gain)


def make_activation_converter(kind: Callable[[], Activation]) -> Callable[[OperatorCall], Affine]:
    return lambda call: call.apply_activation(kind())


LAYOUT_OPERATORS = (
    "ArrayFeatureExtractor Expand Flatten Gather Slice Split Squeeze Tile Transpose Unsqueeze"
)

OPERATORS: dict[str, Callable[[OperatorCall], Affine | list[Affine]]] = {
    **dict.fromkeys(LAYOUT_OPERATORS.split(), rearrange_elements),
    **dict.fromkeys(QUANTIZERS, convert_quantizer),
    "Concat": lambda call: rearrange_elements(call, len(call.arguments)),
    "Reshape": convert_reshape,
    "Identity": lambda call: call[0],
    "Dropout": convert_dropout,
    "Cast": convert_cast,
    "Gemm": convert_gemm,
    "MatMul": lambda call: multiply_matrices(call, call[0], call[1]),
    "LinearRegressor": convert_linear_regressor,
    "Add": lambda call: call[0].add_tensor(call[1]),
    "Sub": lambda call: call[0].subtract_tensor(call[1]),
    "Neg": lambda call: call[0].scale_by(-1),
    "Mul": lambda call: call.multiply_tensors(call[0], call[1]),
    "Div": convert_div,
    "Pow": convert_pow,
    "Sum": lambda call: reduce(Affine.add_tensor, call.get_tensors()),
    "Mean": lambda call: reduce(Affine.add_tensor, call.get_tensors()).scale_by(
        1 / len(call.arguments)
    ),
    "ReduceSum": lambda call: reduce_sum(call, get_reduction_axes(call), mean=False),
    "ReduceMean": lambda call: reduce_sum(call, get_reduction_axes(call), mean=True),
    "Conv": convolutions.convert_conv,
    "MaxPool": convolutions.convert_max_pool,
    "AveragePool": convolutions.convert_average_pool,
    "GlobalMaxPool": convolutions.convert_max_pool,
    "GlobalAveragePool": lambda call: reduce_sum(
        call, list(range(2, len(call[0].shape))), mean=True
    ),
    "ReduceMax": lambda call: convolutions.reduce_max(call, get_reduction_axes(call)),
    "Pad": convolutions.convert_pad,
    "BatchNormalization": convert_batch_normalization,
    "Scaler": lambda call: (
        call[0]
        .subtract_tensor(call.get_parameter("offset", 0))
        .scale_by(call.get_parameter("scale", 1))
    ),
    "Greater": lambda call: compare_greater(call, call[0], call[1]),
    "Less": lambda call: compare_greater(call, call[1], call[0]),
    "GreaterOrEqual": lambda call: negate_boolean(compare_greater(call, call[1], call[0])),
    "LessOrEqual": lambda call: negate_boolean(compare_greater(call, call[0], call[1])),
    "Binarizer": lambda call: compare_greater(
        call, call[0], Affine.from_value(call.get_parameter("threshold", 0))
    ),
    "Not": lambda call: negate_boolean(call[0]),
    "Where": convert_where,
    "Max": lambda call: reduce(
        lambda left, right: compute_maximum(call, left, right), call.get_tensors()
    ),
    "Min": lambda call: reduce(
        lambda left, right: compute_minimum(call, left, right), call.get_tensors()
    ),
    "Clip": convert_clip,
    "PRelu": convert_prelu,
    "Relu": make_activation_converter(activations.Relu),
    "Tanh": make_activation_converter(activations.Tanh),
    "Sigmoid": make_activation_converter(activations.Sigmoid),
    "Sign": make_activation_converter(activations.Sign),
    "Softplus": make_activation_converter(activations.Softplus),
    "Softsign": make_activation_converter(activations.Softsign),
    "HardSwish": make_activation_converter(activations.HardSwish),
    "Mish": make_activation_converter(activations.Mish),
    "Abs": lambda call: call.apply_activation(activations.LeakyRelu(-1)),
    "LeakyRelu": lambda call: call.apply_activation(
        activations.LeakyRelu(call.get_parameter("alpha", 0.01))
    ),
    "Elu": lambda call: call.apply_activation(activations.Elu(call.get_parameter("alpha", 1))),
    "Celu": lambda call: apply_scaled_activation(
        call, activations.Elu(), 1 / call.get_parameter("alpha", 1)
    ),
    "Swish": lambda call: apply_scaled_activation(
        call, activations.Silu(), call.get_parameter("alpha", 1)
    ),
    "Selu": lambda call: call.apply_activation(
        activations.Elu(call.get_parameter("alpha", SELU_ALPHA))
    ).scale_by(call.get_parameter("gamma", SELU_GAMMA)),
    "HardSigmoid": lambda call: call.apply_activation(
        activations.Clip(0, 1),
        call[0]
        .scale_by(call.get_parameter("alpha", 0.2))
        .add_tensor(call.get_parameter("beta", 0.5)),
    ),
    "Gelu": lambda call: call.apply_activation(
        activations.TanhGelu()
        if call.get_parameter("approximate") == b"tanh"
        else activations.Gelu()
    ),
    FUSED: lambda call: call.apply_activation(copy(call.get_parameter("activation"))).scale_by(
        call.get_parameter("gain")
    ),
}
