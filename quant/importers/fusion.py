"""Finds the activations that exporters decompose into several nodes, such as ``x * Sigmoid(x)``.

Each exporter has its own decomposition, so a subgraph is identified by the function it computes.
"""

from dataclasses import replace

import numpy as np

from binsum.quant.graph import activations
from binsum.quant.importers.affine import Array
from binsum.quant.importers.onnx_file import OnnxGraph, OnnxNode
from binsum.quant.importers.operators import FUSED, SELU_ALPHA

POINTWISE = {
    *("Add", "Sub", "Mul", "Div", "Sum", "Neg", "Pow", "Reciprocal", "Exp", "Log", "Erf"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "Where", "Cast", "Identity"),
    *("Abs", "Clip", "Max", "Min", "Relu", "Elu", "Sigmoid", "HardSigmoid", "Softplus", "Tanh"),
}
FUSIBLE_ACTIVATIONS = (
    activations.Relu(),
    activations.Silu(),
    activations.Gelu(),
    activations.TanhGelu(),
    activations.HardSwish(),
    activations.Mish(),
    activations.Elu(),
    activations.Elu(SELU_ALPHA),
    activations.Softsign(),
    activations.Softplus(),
)
_POSITIVE = np.append(np.linspace(0.01, 8, 200), np.geomspace(1e-8, 1e8, 200))
SAMPLE_POINTS = np.concatenate([-_POSITIVE, _POSITIVE])
# Wide enough for constants that were rounded to half precision.
TOLERANCE = 1e-3
MAX_NODES = 24


def fuse_activations(graph: OnnxGraph) -> None:
    """Replace the last node of each such subgraph by an activation of the subgraph's input."""
    # For each tensor, the tensors that it is a function of, element by element, and the nodes
    # that lead there from each.
    subgraphs: dict[str, dict[str, list[OnnxNode]]] = {}
    for index, node in enumerate(graph.nodes):
        constants = [graph.constants[name] for name in node.inputs if name in graph.constants]
        if node.op_type not in POINTWISE or any(constant.size != 1 for constant in constants):
            continue
        names = [name for name in node.inputs if name and name not in graph.constants]
        parents = [{name: [], **subgraphs.get(name, {})} for name in names]
        roots = [root for root in parents[0] if all(root in parent for parent in parents)]
        found = subgraphs[node.outputs[0]] = {}
        for root in roots:
            steps = {step.outputs[0]: step for parent in parents for step in parent[root]}
            if len(steps) < MAX_NODES:
                found[root] = [*steps.values(), node]
        for root, subgraph in found.items() if len(names) > 1 else ():
            if attributes := _match_activation(_evaluate_subgraph(graph, root, subgraph)):
                graph.nodes[index] = replace(
                    node, op_type=FUSED, inputs=[root], attributes=attributes
                )
                break


def _evaluate_subgraph(graph: OnnxGraph, root: str, subgraph: list[OnnxNode]) -> Array:
    values = {root: SAMPLE_POINTS}
    for node in subgraph:
        arguments = [values.get(name, graph.constants.get(name)) for name in node.inputs]
        doubles = [x if x is None or x.dtype == bool else x.astype(float) for x in arguments]
        values[node.outputs[0]] = graph.evaluate_node(node, doubles)[0]
    return values[subgraph[-1].outputs[0]].astype(float).ravel()


def _match_activation(values: Array) -> dict[str, object] | None:
    """Return the activation of which ``values`` are a multiple, and the gain, if there is one."""
    if not np.isfinite(values).all():
        return None
    fits: list[tuple[float, dict[str, object]]] = []
    for activation in FUSIBLE_ACTIVATIONS:
        curve = activation.value(SAMPLE_POINTS)
        if gain := values[-1] / curve[-1]:
            error = np.abs(values / gain - curve) / (
                np.minimum(np.abs(SAMPLE_POINTS), 1) + np.abs(curve)
            )
            fits.append((error.max(), {"activation": activation, "gain": gain}))
    close = [fit for fit in fits if fit[0] < TOLERANCE]
    return min(close, key=lambda fit: fit[0])[1] if close else None
