"""The numerical gradient check of a vertex's rule."""

import copy

import numpy as np

from binsum.quant.graph.dual_graph import Floats, Vertex
from binsum.support.errors import BinsumError

STEP = 1e-6
DIRECTIONS = 3


def check_rule(vertex: Vertex, *arguments: Floats, tolerance: float = 1e-5, seed: int = 0) -> None:
    """Raise an error that names the wrong derivative, unless the rule is correct at ``arguments``.

    The dual of every argument and the gradient of every parameter are compared with central
    differences along random directions, in double precision and on a copy of the vertex.
    """
    random, vertex = np.random.default_rng(seed), copy.deepcopy(vertex)
    class_name, signals = type(vertex).__name__, [np.array(each, float) for each in arguments]
    for name, values in vertex.parameters.items():
        vertex.parameters[name] = np.array(values, float)
    output, pullback = vertex.rule(*signals)
    dual = random.standard_normal(output.shape)
    dual_copy = dual.copy()
    duals = pullback(dual_copy, True)
    if not np.array_equal(dual_copy, dual):
        raise BinsumError(
            f"The rule of {class_name} changes the dual that it is given. Use a copy."
        )
    argument_duals = dict(enumerate(duals.arguments))
    derivatives = [
        (f"argument {index}", each, argument_duals.get(index)) for index, each in enumerate(signals)
    ]
    derivatives += [
        (f"parameter {name!r}", values, duals.parameters.get(name))
        for name, values in vertex.parameters.items()
    ]
    for name, values, derivative in derivatives:
        gradient = np.zeros_like(values) if derivative is None else np.array(derivative)
        if gradient.shape != values.shape:
            raise BinsumError(
                f"The rule of {class_name} gives shape {gradient.shape} for its {name}, "
                f"which has shape {values.shape}."
            )
        point = values.copy()
        for _ in range(DIRECTIONS):
            direction, perturbed_outputs = random.standard_normal(values.shape), []
            for step in (STEP, -STEP):
                values[...] = point + step * direction
                perturbed_outputs.append(np.array(vertex.rule(*signals)[0]))
            values[...] = point
            changes = dual * (perturbed_outputs[0] - perturbed_outputs[1]) / (2 * STEP)
            numeric, analytic = changes.sum(), (gradient * direction).sum()
            rounding = 1e-15 / STEP * np.linalg.norm(perturbed_outputs[0])
            if not abs(numeric - analytic) <= tolerance * np.linalg.norm(changes) + rounding:
                raise BinsumError(
                    f"The rule of {class_name} is wrong by its {name}: along a random direction it "
                    f"gives the slope {analytic:.6g}, and differences give {numeric:.6g}."
                )
