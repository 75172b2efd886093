"""Small ONNX graphs for the tests, and onnxruntime as their reference."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from binsum.quant.graph.losses import softmax
from binsum.quant.importers import load_model


class OnnxGraphBuilder:
    """``graph.Relu(x)`` adds a node and returns its output. Anything but a name is a constant."""

    def __init__(self, opset=18, dtype=np.float32, seed=0):
        self.opset, self.dtype, self.random = opset, np.dtype(dtype), np.random.default_rng(seed)
        self.nodes, self.inputs, self.constants = [], [], []

    def input(self, *shape, name="x"):
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def normal(self, *shape):
        return self.random.normal(size=shape)

    def add_constant(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype(self.dtype) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def __getattr__(self, kind):
        def add_node(*arguments, outputs=1, **attributes):
            name = f"{kind.lower()}{len(self.nodes)}"
            results = [f"{name}.{index}" for index in range(outputs)]
            names = [self.add_constant(each) for each in arguments]
            self.nodes.append(helper.make_node(kind, names, results, name, **attributes))
            return results[0] if outputs == 1 else results

        return add_node

    def dense(self, tensor, inputs, outputs):
        weights = self.normal(inputs, outputs) / inputs**0.5
        return self.Add(self.MatMul(tensor, weights), self.normal(outputs))

    def model(self, *outputs):
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("ai.onnx.ml", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def run_onnxruntime(proto, rows):
    """Return onnxruntime's concatenated outputs for flat rows."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    feeds, start = {}, 0
    for each in proto.graph.input:
        tensor = each.type.tensor_type
        shape = [axis.dim_value for axis in tensor.shape.dim[1:]]
        part = rows[:, start : (start := start + int(np.prod(shape)))].reshape(-1, *shape)
        feeds[each.name] = part.astype(helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return np.hstack([output.reshape(len(rows), -1) for output in session.run(None, feeds)])


def assert_matches_onnxruntime(proto, *, rows=None, tolerance=1e-4):
    """Import a graph, check it against onnxruntime and return the model."""
    model = load_model(proto)
    if rows is None:
        rows = 2 * np.random.default_rng(1).normal(size=(12, model.network.inputs))
        rows[0] = 0
    outputs, expected = model.network(rows.astype(np.float32)), run_onnxruntime(proto, rows)
    assert outputs.dtype == np.float32
    assert model.network.layers
    np.testing.assert_allclose(
        softmax(outputs) if model.classifier else outputs,
        expected,
        atol=tolerance * max(1, np.abs(expected).max()),
    )
    return model


def get_activation_names(model):
    return [type(layer.activation).__name__ for layer in model.network.layers[:-1]]


FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
