"""QONNX's quantizers, and ONNX's QuantizeLinear and DequantizeLinear.

Each is a list of rounding steps, so that one definition serves both weights and signals.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from onnx import TensorProto, helper

from binsum.quant.graph.activations import Activation
from binsum.quant.graph.quantizers import ROUNDINGS, InclusiveThreshold, Quantizer
from binsum.quant.importers.affine import Array

QUANTIZER_DOMAINS = (
    *("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas"),
    "com.microsoft",
)
CODE_RANGES: dict[int, tuple[int, int]] = {
    getattr(TensorProto, f"{sign}INT{bits}"): (low, low + 2**bits - 1)
    for bits in (4, 8, 16)
    for sign, low in (("U", 0), ("", -(2 ** (bits - 1))))
}


class RoundingStep(NamedTuple):
    """Turns ``x`` into ``(activation(x / divisor + shift) + lift) * factor``."""

    activation: Activation | None
    divisor: ArrayLike = 1
    shift: ArrayLike = 0
    offset: ArrayLike = 0
    factor: ArrayLike = 1


class QuantizerArguments(NamedTuple):
    """A quantizer node's attributes, the shape of its first input, and its other inputs."""

    attributes: Mapping[str, Any]
    shape: tuple[int, ...]
    parameters: Sequence[Array | None]

    def get_float_parameters(self) -> list[Array]:
        return [np.asarray(each, float) for each in self.parameters]


def quantize_constant(values: Array, roundings: Sequence[RoundingStep]) -> Array:
    """Round in the precision of ``values``, as a runtime does, but scale the codes exactly."""
    precision = values.dtype if values.dtype.kind == "f" else np.dtype(float)
    for activation, divisor, shift, offset, factor in roundings:
        if activation:
            quotients = values.astype(precision) / np.asarray(divisor, precision)
            values = activation.value(quotients + np.asarray(shift, precision))
        values = np.asarray((values.astype(float) + offset) * factor)
    return values


def _lower_bipolar_quant(arguments: QuantizerArguments) -> list[RoundingStep]:
    (scale,) = arguments.get_float_parameters()
    return [RoundingStep(InclusiveThreshold(), offset=-0.5, factor=2 * scale)]


def _lower_quant(arguments: QuantizerArguments) -> list[RoundingStep]:
    scale, zero_point, bits = arguments.get_float_parameters()
    if _parse_bit_width(bits) == 1 and arguments.attributes.get("signed", 1):
        return [
            RoundingStep(InclusiveThreshold(), scale, zero_point, -(1 + zero_point) / 2, 2 * scale)
        ]
    quantizer = Quantizer(
        *_get_code_range(arguments, bits), _get_rounding_mode(arguments, b"ROUND")
    )
    return [RoundingStep(quantizer, scale, zero_point, -zero_point, scale)]


def _lower_trunc(arguments: QuantizerArguments) -> list[RoundingStep]:
    scale, zero_point, input_bits, *others = arguments.get_float_parameters()
    to_integer, mode = (
        RoundingStep(Quantizer(-math.inf, math.inf), scale, zero_point),
        _get_rounding_mode(arguments, b"FLOOR"),
    )
    if len(others) == 1:  # The first version neither clips nor rescales.
        truncation = Quantizer(-math.inf, math.inf, mode)
        return [
            to_integer,
            RoundingStep(truncation, np.exp2(input_bits - others[0]), 0, -zero_point, scale),
        ]
    output_scale, bits = others
    divisor = np.exp2(np.rint(np.log2(output_scale / scale)))
    truncation = Quantizer(*_get_code_range(arguments, bits), mode)
    return [to_integer, RoundingStep(truncation, divisor, 0, -zero_point / divisor, output_scale)]


def _lower_quantize_linear(arguments: QuantizerArguments) -> list[RoundingStep]:
    scale, zero_point = _broadcast_parameters(arguments)
    given = [
        helper.np_dtype_to_tensor_dtype(x.dtype) for x in arguments.parameters[1:] if x is not None
    ]
    kind = given[0] if given else arguments.attributes.get("output_dtype") or TensorProto.UINT8
    if kind not in CODE_RANGES:
        raise ValueError(f"it makes {TensorProto.DataType.Name(kind)}, not 4 to 16 bit integers")
    low, high = CODE_RANGES[kind]
    # The zero point is added after the rounding. An even one may as well be added before.
    odd = zero_point % 2
    if not np.ptp(odd):
        quantizer = Quantizer(low - odd.flat[0], high - odd.flat[0])
        return [RoundingStep(quantizer, scale, zero_point - odd, odd)]
    to_integer = RoundingStep(Quantizer(low - zero_point.max(), high - zero_point.min()), scale)
    return [to_integer, RoundingStep(Quantizer(low, high), shift=zero_point)]


def _lower_dequantize_linear(arguments: QuantizerArguments) -> list[RoundingStep]:
    scale, zero_point = _broadcast_parameters(arguments)
    return [RoundingStep(None, offset=-zero_point, factor=scale)]


def _broadcast_parameters(arguments: QuantizerArguments) -> list[Array]:
    """Return the scale and the zero point, in shapes that broadcast to the tensor's."""
    scale, zero_point = (
        np.asarray(0 if x is None else x, float) for x in [*arguments.parameters, None][:2]
    )
    if scale.size == 1:
        return [scale.reshape(()), zero_point.reshape(())]
    axis, zero_point = (
        arguments.attributes.get("axis", 1) % len(arguments.shape),
        zero_point + np.zeros(scale.shape),
    )
    if block := arguments.attributes.get("block_size"):
        return [
            x.take(np.arange(arguments.shape[axis]) // block, axis) for x in (scale, zero_point)
        ]
    return [x.reshape(-1, *[1] * (len(arguments.shape) - axis - 1)) for x in (scale, zero_point)]


def _parse_bit_width(bits: Array) -> int:
    if np.ptp(bits) or bits.flat[0] % 1 or not 1 <= bits.flat[0] <= 53:
        raise ValueError("its bit width must be one integer from 1 to 53")
    return int(bits.flat[0])


def _get_code_range(arguments: QuantizerArguments, bits: Array) -> tuple[int, int]:
    count, narrow = 2 ** _parse_bit_width(bits), arguments.attributes.get("narrow", 0)
    if arguments.attributes.get("signed", 1):
        return narrow - count // 2, count // 2 - 1
    return 0, count - 1 - narrow


def _get_rounding_mode(arguments: QuantizerArguments, default: bytes) -> str:
    name: str = arguments.attributes.get("rounding_mode", default).decode().upper()
    if name not in ("ROUND", *ROUNDINGS):
        raise ValueError(f"QONNX has no rounding mode {name!r}")
    return "HALF_EVEN" if name == "ROUND" else name


QUANTIZERS: dict[str, Callable[[QuantizerArguments], list[RoundingStep]]] = {
    "Quant": _lower_quant,
    "IntQuant": _lower_quant,
    "BipolarQuant": _lower_bipolar_quant,
    "Trunc": _lower_trunc,
    "QuantizeLinear": _lower_quantize_linear,
    "DequantizeLinear": _lower_dequantize_linear,
}
