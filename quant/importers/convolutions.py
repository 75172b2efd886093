"""ONNX's convolutions, pooling and padding."""

import math

import numpy as np

from binsum.quant.design.geometry import MAX_POSITIONS, Axis, Geometry, Grid
from binsum.quant.importers.affine import Affine, Array
from binsum.quant.importers.call import OperatorCall
from binsum.quant.importers.limits import check_signal_size, check_size
from binsum.quant.importers.stages import WindowOp


def convert_conv(call: OperatorCall) -> Affine:
    weights, groups = call.get_constant(1).astype(float), call.get_parameter("group", 1)
    geometry, channels = _get_geometry(call, weights.shape[2:]), call[0].shape[1]
    outputs, per_group = weights.shape[:2]
    if per_group * groups != channels or outputs % groups:
        raise ValueError(f"weights of shape {weights.shape} do not match {channels} channels")
    check_size(geometry.taps * channels * outputs, "weights in one layer")
    kernel = np.zeros((geometry.taps, groups, per_group, groups, outputs // groups))
    for group, part in enumerate(np.split(weights.reshape(outputs, per_group, -1), groups)):
        kernel[:, group, :, group] = part.T
    result = _apply_window(
        call,
        WindowOp(str(call.node), geometry, kernel.reshape(-1, channels, outputs), call.layer_name),
    )
    if len(call.arguments) < 3 or call.arguments[2] is None:
        return result
    return result.add_tensor(call.get_constant(2).reshape(-1, *[1] * (weights.ndim - 2)))


def convert_max_pool(call: OperatorCall) -> Affine:
    if any(call.node.outputs[1:]):
        raise ValueError("it also gives the indices of the maxima")
    geometry = _get_geometry(call, call.get_parameter("kernel_shape", call[0].shape[2:]))
    return _apply_window(call, WindowOp(str(call.node), geometry, "maximum"))


def convert_average_pool(call: OperatorCall) -> Affine:
    geometry = _get_geometry(call, call.get_parameter("kernel_shape"))
    check_size(geometry.taps * geometry.grid.positions, "taps in one layer")
    counts = []
    for axis, declared in zip(
        (geometry.rows, geometry.columns),
        _get_window_axes(call, call.get_parameter("kernel_shape")),
        strict=True,
    ):
        # What ceil_mode adds after the declared padding never counts.
        margins = (
            (declared.before, declared.after) if call.get_parameter("count_include_pad") else (0, 0)
        )
        counts.append(
            (
                (axis.tap_positions >= -margins[0]) & (axis.tap_positions < axis.size + margins[1])
            ).sum(0)
        )
    sums = _apply_window(call, WindowOp(str(call.node), geometry, "sum"))
    if not any(map(np.ptp, counts)) or not _feeds_window(call):
        return sums.scale_by(1 / np.outer(*counts).reshape(sums.shape[2:]))
    image = sums.gather_elements(np.moveaxis(sums.indices.reshape(-1, *map(len, counts)), 0, -1))
    for index, axis_counts in enumerate(counts):
        image = _scale_positions(call, image, index, 1 / axis_counts)
    return image.gather_elements(np.moveaxis(image.indices, -1, 0).reshape(sums.shape))


def _feeds_window(call: OperatorCall) -> bool:
    """Return whether a convolution or a pooling depends on the node's output."""
    dependents = set(call.node.outputs)
    for node in call.graph.nodes:
        if dependents.intersection(node.inputs):
            if node.op_type in ("Conv", "MaxPool", "AveragePool", "GlobalMaxPool", "ReduceMax"):
                return True
            dependents.update(node.outputs)
    return False


def _scale_positions(call: OperatorCall, image: Affine, axis: int, gains: Array) -> Affine:
    """Multiply ``image`` by a gain for each position along ``axis``, with two convolutions.

    A layer has the same weights at every position. But shifting an image and shifting it back
    zeroes a border, and the gains are a weighted sum of such masks.
    """
    center, size, channels = int(gains.argmin()), len(gains), image.shape[2]
    weights = {shift: gains[shift] - gains[shift - 1] for shift in range(1, center + 1)}
    weights |= {-shift: gains[-shift - 1] - gains[-shift] for shift in range(1, size - center)}
    weights = {shift: weight for shift, weight in weights.items() if weight}
    if not weights:
        return image.scale_by(gains[0])
    weights[0] = gains[center] - sum(weights.values())
    radius = max(map(abs, weights))
    axes = [Axis(size=each) for each in image.shape[:2]]
    axes[axis] = Axis(size=size, kernel=2 * radius + 1, before=radius, after=radius)
    geometry = Geometry(rows=axes[0], columns=axes[1])
    check_size(geometry.taps * len(weights) * channels**2, "weights in one layer")
    forward, backward = np.zeros((2, geometry.taps, len(weights)))
    for index, (shift, weight) in enumerate(weights.items()):
        forward[radius + shift, index], backward[radius - shift, index] = 1, weight
    for kernel in (forward[:, None, :], backward[:, :, None]):
        window_op = WindowOp(str(call.node), geometry, np.kron(kernel, np.eye(channels)[None]))
        image = call.builder.add_window(image, window_op)
    return image


def reduce_max(call: OperatorCall, axes: list[int]) -> Affine:
    tensor = call[0]
    if not axes:
        return tensor
    width = tensor.shape[axes[-1]]
    grid = Grid(math.prod(tensor.shape[axis] for axis in axes) // width, width)
    image = tensor.gather_elements(
        np.moveaxis(tensor.indices, axes, range(len(axes))).reshape(*grid, -1)
    )
    maxima = call.builder.add_window(
        image, WindowOp(str(call.node), Geometry.make_global(grid), "maximum")
    )
    shape = np.shape(
        np.maximum.reduce(
            tensor.offset, tuple(axes), keepdims=call.get_parameter("keepdims", 1) != 0
        )
    )
    return maxima.gather_elements(maxima.indices.reshape(shape))


def convert_pad(call: OperatorCall) -> Affine:
    tensor, mode = call[0], call.get_parameter("mode", b"constant").decode()
    margins = np.zeros((len(tensor.shape), 2), int)
    margins[call.get_parameter("axes", slice(None), index=3)] = np.reshape(
        call.get_parameter("pads", index=1), (2, -1)
    ).T
    crops = np.maximum(-margins, 0)
    kept = tuple(
        slice(first, size - last) for (first, last), size in zip(crops, tensor.shape, strict=True)
    )
    sizes = (margins + crops).sum(axis=1) + tensor.indices[kept].shape
    check_signal_size(math.prod(sizes.tolist()))
    # Element 0 is the constant.
    joined = Affine.concatenate_flat(
        [Affine.from_value(np.ravel(call.get_parameter("value", 0, index=2))[:1]), tensor]
    )
    return joined.gather_elements(np.pad(tensor.indices[kept] + 1, margins + crops, mode))


def _get_window_axes(call: OperatorCall, kernel: tuple[int, ...]) -> list[Axis]:
    """Return the row and column axes of a node's window, with its declared padding."""
    shape, rank = call[0].shape, len(kernel)
    if rank not in (1, 2) or len(shape) != rank + 2 or shape[0] != 1:
        raise ValueError(
            f"it slides over a tensor of shape {shape}, not over one sequence or one image"
        )
    if math.prod(shape[2:]) > MAX_POSITIONS:
        raise ValueError(f"its image has more than {MAX_POSITIONS:,} positions")
    pads, auto_pad = (
        call.get_parameter("pads", [0] * 2 * rank),
        call.get_parameter("auto_pad", b"NOTSET"),
    )
    strides, dilations = (call.get_parameter(name, [1] * rank) for name in ("strides", "dilations"))
    axes = [Axis()] * (2 - rank)
    for index, size in enumerate(shape[2:]):
        axis = Axis(
            size=size, kernel=kernel[index], stride=strides[index], dilation=dilations[index]
        )
        before, after = (0, 0) if auto_pad == b"VALID" else pads[index::rank]
        if auto_pad.startswith(b"SAME"):
            total = max((size - 1) // axis.stride * axis.stride + axis.span - size, 0)
            before = (total + (auto_pad == b"SAME_LOWER")) // 2
            after = total - before
        axes.append(axis.model_copy(update={"before": before, "after": after}))
    return axes


def _get_geometry(call: OperatorCall, kernel: tuple[int, ...]) -> Geometry:
    axes = _get_window_axes(call, kernel)
    for index, axis in enumerate(axes if call.get_parameter("ceil_mode") else ()):
        missing = (axis.span - axis.before - axis.size - axis.after) % axis.stride
        # A further window counts unless it would start in the padding.
        if axis.outputs * axis.stride < axis.before + axis.size:
            axes[index] = axis.model_copy(update={"after": axis.after + missing})
    if min(axis.outputs for axis in axes) < 1:
        raise ValueError("its window is larger than its padded image")
    return Geometry(rows=axes[0], columns=axes[1])


def _apply_window(call: OperatorCall, window_op: WindowOp) -> Affine:
    """Apply a window to the first argument. ONNX is channels-first, and stages channels-last."""
    tensor = call[0]
    indices = tensor.indices.reshape(-1, *window_op.geometry.source)
    result = call.builder.add_window(tensor.gather_elements(np.moveaxis(indices, 0, -1)), window_op)
    indices = np.moveaxis(result.indices, -1, 0)
    return result.gather_elements(indices[None] if len(tensor.shape) == 4 else indices[None, :, 0])
