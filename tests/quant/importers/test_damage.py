"""A damaged model is rejected with a ``BinsumError``, or else it is a network that runs."""

from random import Random

import numpy as np
import onnx
import pytest

from binsum.quant.importers import load_model
from binsum.support.errors import BinsumError
from tests.mutations import corrupt_bytes
from tests.quant.importers.graphs import OnnxGraphBuilder

NUMBERS = [-7, -2, -1, 0, 1, 2, 3, 4, 9, 2**40]
KINDS = ["Add", "Mul", "Div", "Gemm", "MatMul", "Relu", "Clip", "Concat", "Reshape", "Transpose"]
KINDS += ["Softmax", "Conv", "MaxPool", "Gather", "Slice", "Pad", "Cast", "Constant", "Split"]


def build_dense_model():
    sketch = OnnxGraphBuilder()
    x = sketch.Sub(sketch.input("n", 3), sketch.normal(3))
    x = sketch.Gemm(x, sketch.normal(2, 3), sketch.normal(2), transB=1, alpha=0.5)
    x = sketch.LeakyRelu(sketch.BatchNormalization(x, *np.ones((4, 2)), epsilon=0.1), alpha=0.1)
    x = sketch.Concat(x, sketch.Clip(sketch.dense(x, 2, 2), 0.0, 6.0), axis=1)
    return sketch.model(sketch.Softmax(sketch.dense(x, 4, 2), axis=1))


def build_convolutional_model():
    sketch = OnnxGraphBuilder()
    x = sketch.Transpose(sketch.input("n", 4, 4, 1), perm=[0, 3, 1, 2])
    x = sketch.Conv(x, sketch.normal(2, 1, 2, 2), pads=[1, 1, 0, 0], dilations=[1, 1], group=1)
    x = sketch.MaxPool(sketch.Relu(x), kernel_shape=[2, 2], strides=[2, 2])
    x = sketch.AveragePool(x, kernel_shape=[1, 2])
    return sketch.model(sketch.dense(sketch.Reshape(x, [-1, 4]), 4, 2))


def corrupt_graph(content, draw):
    """A well-formed file, in which one part makes no sense."""
    model = onnx.load_from_string(content)
    graph = model.graph
    node, tensor, number = map(draw.choice, (graph.node, graph.initializer, NUMBERS))
    names = [name for each in graph.node for name in each.input]
    attribute = draw.choice([each for node in graph.node for each in node.attribute])
    match draw.randrange(9):
        case 0:
            node.op_type = draw.choice(KINDS)
        case 1:
            node.input[draw.randrange(len(node.input))] = draw.choice([*names, "", "absent"])
        case 2:
            del draw.choice([node.input, node.output, node.attribute, graph.node])[-1:]
        case 3:
            node.input.append(draw.choice(names))
        case 4 if attribute.ints:
            attribute.ints[draw.randrange(len(attribute.ints))] = number
        case 4 | 5:
            value = draw.choice([number, [number], float("nan"), "text"])
            attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, value))
        case 6:
            shape = [draw.randint(0, 3) for _ in range(draw.randint(0, 4))]
            value = np.full(shape, draw.choice([0, 1, 1.0, np.nan, 1e38, 1e300, True]))
            tensor.CopyFrom(onnx.numpy_helper.from_array(value, tensor.name))
        case 7:
            draw.choice(graph.input[0].type.tensor_type.shape.dim).dim_value = number
        case 8:
            tensor.data_type = draw.randrange(30)
    return model.SerializeToString()


def load_and_run(path):
    network = load_model(path).network
    outputs = network(np.zeros((2, network.inputs), np.float32))
    assert outputs.shape[0] == 2
    assert outputs.size


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("damage", [corrupt_graph, corrupt_bytes])
@pytest.mark.parametrize("sketch", [build_dense_model, build_convolutional_model])
def test_a_damaged_model_is_rejected_or_runs(tmp_path, sketch, damage):
    content, path, rejected_count = sketch().SerializeToString(), tmp_path / "model.onnx", 0
    path.write_bytes(content)
    load_and_run(path)
    for seed in range(300):
        path.write_bytes(damage(content, Random(seed)))
        try:
            load_and_run(path)
        except BinsumError:
            rejected_count += 1
    assert rejected_count > 100
