"""The node test cases of the ``onnx`` package: each imports correctly, or is rejected."""

import importlib
import pkgutil
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.case import node as node_cases

from binsum.quant.graph.losses import softmax
from binsum.quant.importers import load_model
from binsum.quant.importers.operators import OPERATORS
from binsum.quant.importers.postprocessing import HEADS
from binsum.support.errors import BinsumError

SUPPORTED = {*OPERATORS, *HEADS}


@pytest.fixture(scope="module")
def supported_cases():
    """Importing a module generates its cases, so only those of supported operators are imported."""
    names = {operator.lower() for operator in SUPPORTED}
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.walk_packages(node_cases.__path__, f"{node_cases.__name__}."):
            if module.name.rpartition(".")[2].replace("_", "") in names:
                importlib.import_module(module.name)
    return [
        case
        for case in node_cases._NodeTestCases
        if {node.op_type for node in case.model.graph.node} <= {*SUPPORTED, "Constant"}
    ]


def convert_to_array(value):
    return (
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
    )


def run_case(case, *, all_inputs_vary):
    """Return "correct", "wrong", "rejected" or, for data that no row can hold, "skipped"."""
    proto = onnx.load_from_string(case.model.SerializeToString())
    if not all(each.type.HasField("tensor_type") for each in proto.graph.input):
        return "skipped"
    inputs, outputs = (list(map(convert_to_array, each)) for each in case.data_sets[0])
    if not all_inputs_vary:
        for value, array in zip(proto.graph.input[1:], inputs[1:], strict=True):
            proto.graph.initializer.append(numpy_helper.from_array(array, value.name))
        del proto.graph.input[1:], inputs[1:]
    try:
        model = load_model(proto, precision=np.float64)
    except BinsumError:
        return "rejected"
    is_half = any(each.dtype.name in ("float16", "bfloat16") for each in inputs + outputs)
    inputs, outputs = ([x.astype(float) for x in each] for each in (inputs, outputs))
    if not all(each.size and np.isfinite(each).all() for each in inputs):
        return "skipped"
    is_one_sample = model.network.inputs == sum(each.size for each in inputs)
    batch_size = 1 if is_one_sample else max(len(each) for each in inputs if each.ndim > 1)
    rows = np.hstack(
        [
            x.reshape(batch_size, -1)
            if x.ndim > 1 and len(x) == batch_size
            else np.tile(x.ravel(), (batch_size, 1))
            for x in inputs
        ]
    )
    actual = model.network(rows)
    match proto.graph.node[-1].op_type:
        case "Softmax":
            actual = softmax(actual)
        case "LogSoftmax":
            actual = np.log(softmax(actual))
        case "ArgMax" if model.select_last_index:
            actual = actual.shape[1] - 1 - actual[:, ::-1].argmax(axis=1, keepdims=True)
        case "ArgMax":
            actual = actual.argmax(axis=1, keepdims=True)
    if any(each.size % batch_size for each in outputs):
        return "wrong"
    expected = np.hstack([each.reshape(batch_size, -1) for each in outputs])
    tolerance = 1e-2 if is_half else 1e-4
    is_close = actual.shape == expected.shape and np.allclose(
        actual, expected, tolerance, tolerance
    )
    return "correct" if is_close else "wrong"


@pytest.mark.parametrize(("all_inputs_vary", "min_correct"), [(False, 300), (True, 40)])
def test_no_node_case_is_imported_wrongly(supported_cases, all_inputs_vary, min_correct):
    results = defaultdict(list)
    for case in supported_cases:
        if all_inputs_vary and len(case.model.graph.input) == 1:
            continue
        results[run_case(case, all_inputs_vary=all_inputs_vary)].append(case.name)
    print({result: len(names) for result, names in results.items()})
    assert results["wrong"] == []
    assert len(results["correct"]) >= min_correct
