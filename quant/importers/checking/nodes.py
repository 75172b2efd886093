"""Finds the first node whose traced output differs from onnxruntime's.

Each node is evaluated on the traced values of its own inputs. A tie that rounds the other way
therefore stays a difference of one step in one tensor, and does not spread to later layers.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx

from binsum.quant.graph.dual_graph import Floats
from binsum.quant.importers.affine import Affine, Array
from binsum.quant.importers.checking.comparison import (
    PERTURBATION,
    TOLERANCE,
    ImportMismatchError,
    describe_difference,
    get_magnitudes,
)
from binsum.quant.importers.checking.runtime import EvaluationError, Session
from binsum.quant.importers.dtypes import get_integer_range, is_float
from binsum.quant.importers.onnx_file import OnnxGraph, OnnxNode
from binsum.quant.importers.quantizers import QUANTIZERS
from binsum.support.errors import BinsumError

COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
STEP_OPERATORS = frozenset({*QUANTIZERS, *COMPARISONS, "Binarizer", "Cast", "Sign"})
STEP_TOLERANCE, HALF_PRECISION_PERTURBATION = 1e-5, 2.0**-7


def check_nodes(
    graph: OnnxGraph,
    nodes: Sequence[OnnxNode],
    traced: Mapping[str, Affine | Array],
    evaluate_tensor: Callable[[Affine], Floats],
) -> None:
    """Raise ``ImportMismatchError`` for the first of ``nodes`` that differs from its trace."""
    # The tensors inside a fused activation are not traced, so onnxruntime's values are used.
    untraced: dict[str, Array] = {}

    def get_values(name: str) -> Array:
        """Return a tensor for each row, or only one if it is constant."""
        if name not in traced:
            return untraced[name]
        value = traced[name]
        return evaluate_tensor(value) if isinstance(value, Affine) else value[None]

    for node in nodes:
        outputs = [name for name in node.outputs if name in traced] or node.outputs[:1]
        is_constant = outputs[0] in traced and not isinstance(traced[outputs[0]], Affine)
        if is_constant and node.op_type not in (*QUANTIZERS, "CastLike"):
            continue  # ONNX's reference implementation computed it.
        if node.op_type == "Reshape":
            # Its target shape can hold the batch size, and it never changes the element order.
            runs = {outputs[0]: np.stack([get_values(node.inputs[0]).astype(float)] * 3)}
        else:
            runs = _run_node(graph, node, {x: get_values(x) for x in node.inputs if x}, outputs)
        for name, results in runs.items():
            if name in traced:
                _compare_results(graph, node, get_values(name).astype(float), results)
            else:
                untraced[name] = results[0]


def _run_node(
    graph: OnnxGraph, node: OnnxNode, inputs: Mapping[str, Array], outputs: list[str]
) -> dict[str, Array]:
    """Return each output by run and row. Runs 1 and 2 have oppositely perturbed inputs."""
    random, row_count = np.random.default_rng(0), max(map(len, inputs.values()))
    relative = HALF_PRECISION_PERTURBATION if graph.has_half_precision else PERTURBATION
    perturbations: dict[str, Array] = {}
    for index, (name, values) in enumerate(inputs.items()):
        is_data = len(values) > 1 or index == 0
        if is_data and is_float(graph.dtypes[name]):
            magnitudes = get_magnitudes(values.astype(float))
            # The two sides of a comparison must move in opposite directions.
            signs = (
                (-1) ** index
                if node.op_type in STEP_OPERATORS
                else random.choice([-1, 1], values.shape)
            )
            perturbations[name] = signs * (
                relative * magnitudes + 2.0**-30 * magnitudes.max(initial=0)
            )
    session = _create_session(graph, node, list(inputs), outputs)
    results = []
    for sign in (0, 1, -1):
        moved = {x: inputs[x] + sign * each for x, each in perturbations.items() if sign}
        arguments = {**inputs, **moved}
        for row in range(row_count):
            feeds = {}
            for name, values in arguments.items():
                value = values[row % len(values)]
                is_rounded = is_float(values.dtype) and get_integer_range(graph.dtypes[name])
                feeds[name] = np.rint(value) if is_rounded else value
            try:
                results.append(list(session.run(feeds).values()))
            except EvaluationError as error:
                raise BinsumError(
                    f"Node {node} is not valid ONNX: onnxruntime cannot evaluate it ({error}). "
                    "Export the model again, and check it with onnx.checker.check_model."
                ) from error
    return {
        name: np.array(values, float).reshape(3, row_count, *values[0].shape)
        for name, values in zip(outputs, zip(*results, strict=True), strict=True)
    }


def _create_session(
    graph: OnnxGraph, node: OnnxNode, inputs: list[str], outputs: list[str]
) -> Session:
    """Return a session for one node. Its outputs are cast, since NumPy has no int4."""
    names = [f"{name} as float" for name in outputs]
    casts = [
        onnx.helper.make_node("Cast", [source], [target], to=onnx.TensorProto.FLOAT)
        for source, target in zip(outputs, names, strict=True)
    ]
    input_dtypes = {name: graph.dtypes[name] for name in inputs}
    return Session([node.proto, *casts], graph.opsets, {}, input_dtypes, names)


def _compare_results(graph: OnnxGraph, node: OnnxNode, actual: Array, results: Array) -> None:
    expected = results[0]
    if actual[0].size == expected[0].size:
        actual, results = actual.reshape(len(actual), -1), results.reshape(3, len(expected), -1)
        expected, scale = results[0], get_magnitudes(results).max(initial=0)
        if node.op_type in STEP_OPERATORS:
            # Only an element whose input lies at a tie may differ, and only by that step.
            margin = scale * (
                HALF_PRECISION_PERTURBATION if graph.has_half_precision else STEP_TOLERANCE
            )
        else:
            margin = TOLERANCE * scale + get_magnitudes(results - expected).max(initial=0)
        is_close = (actual >= results.min(axis=0) - margin) & (
            actual <= results.max(axis=0) + margin
        )
        is_close |= ~np.isfinite(results).all(axis=0)
        if is_close.all():
            return
        actual, expected = (
            np.broadcast_to(x, is_close.shape)[~is_close] for x in (actual, expected)
        )
    else:
        actual, expected = actual[0], expected[0]
    raise ImportMismatchError(f"node {node}", describe_difference(actual, expected))
