"""Traces one sample through an ONNX graph."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import onnx
from numpy.typing import DTypeLike

from binsum.quant.graph.activations import Identity
from binsum.quant.graph.model import IntegerRange, Model
from binsum.quant.importers.affine import Affine
from binsum.quant.importers.builder import NetworkBuilder
from binsum.quant.importers.call import OperatorCall, Value
from binsum.quant.importers.checking.comparison import generate_rows
from binsum.quant.importers.checking.onnx_check import OnnxCheck
from binsum.quant.importers.dtypes import get_integer_range, is_float
from binsum.quant.importers.fusion import fuse_activations
from binsum.quant.importers.limits import check_total_bytes
from binsum.quant.importers.logits import convert_to_logits
from binsum.quant.importers.onnx_file import OnnxGraph, OnnxNode, find_required_nodes
from binsum.quant.importers.operators import OPERATORS, check_integer_result
from binsum.quant.importers.postprocessing import Postprocessing, find_postprocessing, spans_sample
from binsum.quant.importers.unsupported import (
    SHAPE_OPERATORS,
    UnsupportedError,
    find_unsupported_nodes,
    reject_nodes,
)
from binsum.support.errors import BinsumError

# What NumPy and ONNX's tools raise when a graph breaks the specification.
MALFORMED_GRAPH_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
    onnx.shape_inference.InferenceError,
)
MAX_QUICK_TRACE_VALUES = 1 << 20

type CheckedModel = tuple[Model, OnnxCheck]


def import_onnx(proto: onnx.ModelProto, precision: DTypeLike) -> CheckedModel:
    """Return the model, which has passed its check on random inputs, and that check."""
    try:
        with np.errstate(all="ignore"):
            return _import_graph(OnnxGraph(proto), precision)
    except MALFORMED_GRAPH_ERRORS as error:
        raise BinsumError(
            f"The model is not valid ONNX ({error}). Export it again, and check the file with "
            "onnx.checker.check_model."
        ) from error


def _import_graph(graph: OnnxGraph, precision: DTypeLike) -> CheckedModel:
    fuse_activations(graph)
    postprocessing = find_postprocessing(graph)
    graph.outputs = [name for name in graph.outputs if name not in postprocessing.tensors]
    graph.outputs += [head.inputs[0] for head in postprocessing.heads]
    graph.nodes = find_required_nodes(graph.nodes, graph.outputs)
    # Tracing finds further errors, but must not delay or hide those that are already known.
    if sum(constant.size for constant in graph.constants.values()) > MAX_QUICK_TRACE_VALUES:
        reject_nodes(_find_unsupported_nodes(graph))
    try:
        return _trace_with_batch_axis(graph, postprocessing, precision)
    except UnsupportedError:
        raise
    except (BinsumError, *MALFORMED_GRAPH_ERRORS):
        reject_nodes(_find_unsupported_nodes(graph))
        raise


def _find_unsupported_nodes(graph: OnnxGraph) -> dict[OnnxNode, str]:
    return find_unsupported_nodes(graph.nodes, [each.name for each in graph.inputs])


def _trace_with_batch_axis(
    graph: OnnxGraph, postprocessing: Postprocessing, precision: DTypeLike
) -> CheckedModel:
    if not graph.inputs:
        raise BinsumError("The model has no input. Export it again, with an example input.")
    shapes = {each.name: _get_declared_shape(each) for each in graph.inputs}
    batch_size = max(shape[0] if len(shape) > 1 else 1 for shape in shapes.values())
    sample_shapes = {
        name: (1, *shape[1:]) if len(shape) > 1 else shape for name, shape in shapes.items()
    }
    try:
        if any(len(shape) > 1 and shape[0] not in (1, batch_size) for shape in shapes.values()):
            raise BinsumError("The first axes of the model's inputs differ, so none is a batch.")
        return _trace_model(graph, postprocessing, sample_shapes, batch_size, precision)
    except BinsumError:
        # A first axis of fixed size is nearly always the batch. If not, it is part of the sample.
        if batch_size > 1 and sum(map(math.prod, shapes.values())) <= 1 << 16:
            with suppress(BinsumError):
                return _trace_model(graph, postprocessing, shapes, 1, precision)
        raise


def _get_declared_shape(value: onnx.ValueInfoProto) -> tuple[int, ...]:
    """Return an input's shape, with 1 for a dynamic batch size."""
    tensor = value.type.tensor_type
    if tensor.elem_type in (onnx.TensorProto.STRING, onnx.TensorProto.UNDEFINED):
        raise BinsumError(f"The input {value.name!r} is not numbers. Encode it outside the model.")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    if not (is_float(dtype) or get_integer_range(dtype)):
        raise BinsumError(
            f"The input {value.name!r} has the type {dtype}, which binsum does not support. Export "
            "the model with an integer input, or a float of at least 16 bits."
        )
    sizes = [dimension.dim_value for dimension in tensor.shape.dim]
    if not tensor.HasField("shape") or any(size <= 0 for size in sizes[1:]):
        raise BinsumError(
            f"The model does not give the size of its input {value.name!r}. Export it with every "
            "axis fixed, except perhaps the first."
        )
    return tuple(max(size, 1) for size in sizes)


def _trace_model(
    graph: OnnxGraph,
    postprocessing: Postprocessing,
    shapes: dict[str, tuple[int, ...]],
    batch_size: int,
    precision: DTypeLike,
) -> CheckedModel:
    sizes = [math.prod(shape) for shape in shapes.values()]
    builder = NetworkBuilder(sum(sizes))
    values: dict[str, Value] = dict(graph.constants)
    input_ranges: list[IntegerRange | None] = []
    for each, indices in zip(
        graph.inputs, np.split(builder.inputs.indices, np.cumsum(sizes)[:-1]), strict=True
    ):
        values[each.name] = Affine.from_signals(indices.reshape(shapes[each.name]))
        if bounds := get_integer_range(graph.dtypes[each.name]):
            builder.integer_mask[indices], builder.bounds[indices] = True, bounds
        input_ranges += [bounds] * len(indices)
    _trace_nodes(graph, builder, values, batch_size)

    outputs = [Affine.from_value(values[name]) for name in graph.outputs]
    if batch_size > 1 and any(len(x.shape) > 1 and x.shape[0] == batch_size for x in outputs):
        raise BinsumError(
            f"The model has constants with a row for each of its {batch_size} samples. Export "
            "it with a batch of 1, or an open batch size."
        )
    for head in postprocessing.heads:
        if not spans_sample(head, values[head.inputs[0]].shape, graph.opsets[""]):
            raise BinsumError(
                f"Node {head} does not compare all the scores of one sample. Give it the axis of "
                "the classes, or export the model without it."
            )
    if postprocessing.heads:
        if not all(_have_same_elements(output, outputs[0]) for output in outputs):
            raise BinsumError(
                "The model has other outputs beside its classes, and a design gives one or the "
                "other. Keep one output, with onnx.utils.extract_model."
            )
        outputs = outputs[:1]
        exact = builder.build_network(outputs[0])
        network, notes = convert_to_logits(exact)
        kinds = " and ".join(sorted({head.op_type for head in postprocessing.heads}))
        notes = (f"The final {kinds} was dropped: the highest logit names the same class.", *notes)
    else:
        network = exact = builder.build_network(Affine.concatenate_flat(outputs))
        notes = ()
    names = [postprocessing.heads[0].inputs[0]] if postprocessing.heads else graph.outputs
    rounded = exact.cast_weights(precision)
    check = OnnxCheck(
        graph,
        postprocessing,
        builder,
        values,
        shapes,
        batch_size,
        input_ranges,
        names,
        exact,
        rounded,
    )
    check.check_rows(generate_rows(input_ranges))

    first, *others = shapes.values()
    columns = tuple(shapes) if others and max(sizes) == 1 else None
    sample = first[1:] if len(first) > 1 and first[0] == 1 else first
    model = Model(
        network.cast_weights(precision),
        input_shape=(sum(sizes),) if others or not sample else sample,
        classifier=True if postprocessing.heads else None,
        labels=postprocessing.labels
        or graph.get_metadata_names("labels", max(sum(x.size for x in outputs), 2)),
        input_names=graph.get_metadata_names("input_names", sum(sizes)) or columns,
        notes=notes,
        input_ranges=tuple(input_ranges) if any(input_ranges) else (),
        select_last_index=postprocessing.select_last_index,
        check_import=check.check_rows,
    )
    return model, check


def _have_same_elements(left: Affine, right: Affine) -> bool:
    if left.size != right.size:
        return False
    difference = Affine.concatenate_flat([left]).subtract_tensor(Affine.concatenate_flat([right]))
    return not (difference.matrix.count_nonzero() or difference.offset.any())


def _count_bytes(value: Value) -> int:
    if not isinstance(value, Affine):
        return value.nbytes
    matrix = value.matrix
    return sum(each.nbytes for each in (matrix.data, matrix.indices, matrix.indptr, value.offset))


def _trace_nodes(
    graph: OnnxGraph, builder: NetworkBuilder, values: dict[str, Value], batch_size: int
) -> None:
    """Add every node's outputs to ``values``. Continue after an error, to report all at once."""
    hints, untraceable = _find_unsupported_nodes(graph), set[str]()
    byte_count = graph.folded_bytes
    for node in graph.nodes:
        if node not in hints and not untraceable.intersection(node.inputs):
            try:
                results = _trace_node(graph, builder, node, values, batch_size)
                values.update(zip(node.outputs, results, strict=False))
                byte_count += sum(map(_count_bytes, results))
                check_total_bytes(byte_count)
                continue
            except MALFORMED_GRAPH_ERRORS as error:
                cause = (
                    f"no earlier node produces {error}" if isinstance(error, KeyError) else error
                )
                hints[node] = f"Cannot be imported: {cause}. See docs/models.md for its conditions."
        for name in filter(None, node.outputs):
            shape = graph.shapes.get(name, ())
            if (
                shape
                and all(shape[1:])
                and math.prod(shape[1:]) * (shape[0] // batch_size or 1) <= MAX_QUICK_TRACE_VALUES
            ):
                placeholder = Affine.from_value(
                    np.zeros((max(shape[0] // batch_size, 1), *shape[1:]))
                )
                values[name] = builder.add_activation(placeholder, Identity())
            else:
                untraceable.add(name)
    reject_nodes(hints)


def _trace_node(
    graph: OnnxGraph,
    builder: NetworkBuilder,
    node: OnnxNode,
    values: dict[str, Value],
    batch_size: int,
) -> Sequence[Value]:
    arguments = [values[name] if name else None for name in node.inputs]
    if node.op_type in SHAPE_OPERATORS or not any(isinstance(x, Affine) for x in arguments):
        return graph.evaluate_node(
            node, [x.offset if isinstance(x, Affine) else x for x in arguments]
        )
    call = OperatorCall(graph, builder, node, arguments, batch_size)
    results = OPERATORS[node.op_type](call)
    if isinstance(results, list):
        return results
    check_integer_result(call, results)
    return [results]
