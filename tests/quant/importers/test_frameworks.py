"""Real exports, and live models, of PyTorch, Keras, Brevitas and onnxruntime's quantizer."""

import os
import shlex
import subprocess
import sys
from collections import OrderedDict

import numpy as np
import onnx
import pytest

from binsum.quant.graph.losses import softmax
from binsum.quant.graph.quantizers import ROUNDINGS
from binsum.quant.importers import load_model
from binsum.support.errors import BinsumError
from tests.quant.importers.graphs import run_onnxruntime
from tests.quant.methods.exact.quantized import (
    QONNX,
    QuantizedGraphBuilder,
    build_random_network,
    evaluate_design,
    translate_exactly,
)

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture(scope="module")
def keras():
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    keras.utils.set_random_seed(0)
    return keras


def generate_noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def test_layers_are_named_by_their_module_paths(torch):
    nn = torch.nn
    features = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU())
    block = nn.Sequential(OrderedDict(inner=nn.Sequential(nn.Linear(8, 4, bias=False), nn.Tanh())))
    modules = OrderedDict(features=features, flat=nn.Flatten(), block=block, head=nn.Linear(4, 3))
    network = load_model(nn.Sequential(modules), generate_noise(4, 1, 4, 4)).network
    assert [layer.name for layer in network.layers] == ["features.0", "block.inner.0", "head"]


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_exported_file_keeps_the_module_paths(torch, tmp_path, dynamo):
    nn, path = torch.nn, tmp_path / "model.onnx"
    modules = OrderedDict(encoder=nn.Linear(3, 5), act=nn.ReLU(), head=nn.Linear(5, 2))
    torch.onnx.export(nn.Sequential(modules).eval(), (torch.zeros(1, 3),), path, dynamo=dynamo)
    assert [layer.name for layer in load_model(path).network.layers] == ["encoder", "head"]


def test_layers_keep_their_keras_names(keras):
    convolution = keras.layers.Conv2D(2, 3, activation="relu", name="edges")
    head = keras.layers.Dense(3, name="head")
    model = keras.Sequential([keras.Input((4, 4, 1)), convolution, keras.layers.Flatten(), head])
    model(generate_noise(1, 4, 4, 1))
    assert [layer.name for layer in load_model(model).network.layers] == ["edges", "head"]


def assert_outputs_close(model, rows, expected):
    outputs = model.network(rows.reshape(len(rows), -1))
    np.testing.assert_allclose(
        softmax(outputs) if model.classifier else outputs, expected, atol=1e-5
    )


def build_torch_model(torch, name):
    """A module whose batch normalization has seen some rows, and rows for it."""
    nn = torch.nn

    class Skips(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.last = nn.Linear(12, 5), nn.Linear(5, 5), nn.Linear(17, 2)

        def forward(self, x):
            x = (x.permute(0, 2, 1).contiguous().view(x.size(0), -1) - 0.1) / 0.3
            hidden = torch.tanh(self.first(x))
            return self.last(torch.cat([x, hidden + self.second(hidden).relu()], 1))

    curves = [nn.SiLU(), nn.GELU(), nn.GELU("tanh"), nn.Hardswish(), nn.Hardsigmoid(), nn.ELU()]
    curves += [nn.SELU(), nn.LeakyReLU(), nn.ReLU6(), nn.PReLU(), nn.Mish(), nn.Softplus()]
    curves += [nn.Softsign(), nn.Hardtanh(), nn.CELU(), nn.Sigmoid()]

    class Curves(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.curves = nn.Linear(6, 4), nn.ModuleList(curves)

        def forward(self, x):
            return torch.cat([curve(3 * self.first(x)) for curve in self.curves], 1)

    dense = [nn.Flatten(), nn.Linear(12, 8), nn.ReLU(), nn.BatchNorm1d(8), nn.Dropout()]
    image = [nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
    image += [nn.Conv2d(4, 4, 2, groups=2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    sequence = [nn.Conv1d(2, 3, 3, dilation=2), nn.Tanh(), nn.AvgPool1d(2), nn.Flatten()]
    module, shape = {
        "dense": (nn.Sequential(*dense, nn.Linear(8, 3), nn.Softmax(1)), (3, 4)),
        "skips": (Skips(), (3, 4)),
        "curves": (Curves(), (6,)),
        "image": (nn.Sequential(*image, nn.Linear(4, 3)), (1, 8, 8)),
        "sequence": (nn.Sequential(*sequence, nn.Linear(9, 3)), (2, 10)),
    }[name]
    rows = generate_noise(16, *shape)
    module(torch.tensor(rows))
    return module, rows


@pytest.mark.parametrize("route", ["live", "script", "dynamo"])
@pytest.mark.parametrize("name", ["dense", "skips", "curves", "image", "sequence"])
def test_pytorch(torch, tmp_path, name, route):
    module, rows = build_torch_model(torch, name)
    path, example = tmp_path / "model.onnx", (torch.tensor(rows[:4]),)
    if route == "live":
        model = load_model(module, (torch.tensor(rows), np.zeros(16)))
        assert module.training
    elif route == "script":
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
        torch.onnx.export(module.eval(), example, path, dynamo=False, **options)
        model = load_model(path)
    else:
        options = {"dynamic_shapes": ({0: "batch"},)} if name in ("skips", "image") else {}
        torch.onnx.export(module.eval(), example, path, dynamo=True, **options)
        model = load_model(path)
    assert_outputs_close(model, rows, module.eval()(torch.tensor(rows)).detach())


def test_a_live_module_infers_its_input_shape_or_is_rejected(torch):
    image, rows = build_torch_model(torch, "image")
    assert load_model(image, rows[:, 0]).input_shape == (1, 8, 8)
    assert load_model(torch.nn.Linear(5, 2).double()).input_shape == (5,)
    with pytest.raises(BinsumError, match=r"does not take samples of shape \(64,\)"):
        load_model(image, rows.reshape(16, 64))
    with pytest.raises(BinsumError, match="OrderedDict is not a model"):
        load_model(image.state_dict())


def build_keras_model(keras, name):
    layers = keras.layers
    shape = {"image": (8, 8, 2), "sequence": (10, 2)}.get(name, (6,))
    x = start = keras.Input(shape)
    if name == "dense":
        x = layers.Normalization(mean=0.5, variance=2.0)(x)
        x = layers.Dropout(0.3)(layers.BatchNormalization()(layers.Dense(8, "relu")(x)))
        x = layers.Dense(3, "softmax")(layers.Add()([x, layers.Dense(8, "tanh")(x)]))
    elif name == "curves":
        names = "silu gelu elu selu leaky_relu relu6 hard_sigmoid hard_silu softplus softsign mish"
        x = layers.Concatenate()([layers.Dense(2, each)(3 * x) for each in names.split()])
    elif name == "image":
        x = layers.Conv2D(3, 3, padding="same", activation="relu")(layers.Rescaling(0.5, -1)(x))
        x = layers.DepthwiseConv2D(2, padding="same")(layers.MaxPooling2D()(x))
        x = layers.AveragePooling2D(2)(layers.ReLU()(layers.BatchNormalization()(x)))
        x = layers.Dense(3, "softmax")(layers.Flatten()(x))
    else:
        x = layers.Conv1D(3, 3, padding="causal", activation="relu")(x)
        x = layers.Conv1D(3, 3, strides=2, padding="same")(x)
        x = layers.Dense(1, "sigmoid")(layers.GlobalAveragePooling1D()(x))
    model, rows = keras.Model(start, x), generate_noise(16, *shape)
    model(rows, training=True)
    return model, rows


@pytest.mark.parametrize("name", ["dense", "curves", "image", "sequence"])
def test_keras(keras, tmp_path, name):
    model, rows = build_keras_model(keras, name)
    expected = model.predict(rows, verbose=0)
    assert_outputs_close(load_model(model), rows, expected)
    model.export(tmp_path / "model.onnx", format="onnx")
    assert_outputs_close(load_model(tmp_path / "model.onnx"), rows, expected)


def run_qonnx(proto, rows):
    from qonnx.core.modelwrapper import ModelWrapper
    from qonnx.core.onnx_exec import execute_onnx
    from qonnx.transformation.infer_shapes import InferShapes

    model = ModelWrapper(onnx.load_from_string(proto.SerializeToString()))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = len(rows)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    model = model.transform(InferShapes())
    name = model.graph.input[0].name
    (outputs,) = execute_onnx(model, {name: rows.reshape(model.get_tensor_shape(name))}).values()
    return outputs


@pytest.mark.parametrize("seed", range(8))
def test_random_networks_equal_the_qonnx_executor(seed):
    g, rows = QuantizedGraphBuilder(opset=13), generate_noise(50, 40 if seed % 2 else 5)
    proto = g.model(build_random_network(g, seed, images=seed % 2))
    np.testing.assert_allclose(
        evaluate_design(translate_exactly(proto), rows), run_qonnx(proto, rows), atol=1e-4
    )


@pytest.mark.parametrize("mode", ROUNDINGS)
@pytest.mark.parametrize(
    ("kind", "version", "parameters"),
    [
        ("Quant", 1, (2.0, 1.0, 5.0)),
        ("IntQuant", 1, (0.5, 0.0, 1.0)),
        ("Trunc", 1, (0.5, 2.0, 8.0, 5.0)),
        ("Trunc", 2, (0.5, 2.0, 8.0, 2.0, 5.0)),
    ],
)
def test_each_quantizer_equals_the_qonnx_executor(kind, version, parameters, mode):
    g, rows = QuantizedGraphBuilder(opset=13), np.arange(-256, 256, dtype=np.float32)[:, None] / 4
    options = {"rounding_mode": mode, "signed": 1, "narrow": 1, "domain": QONNX}
    proto = g.model(getattr(g, kind)(g.input("n", 1), *parameters, **options))
    proto.opset_import[-1].version = version
    expected = run_qonnx(proto, rows)
    assert np.array_equal(
        evaluate_design(translate_exactly(proto, bits=9, scale=0.25), rows), expected
    )
    assert np.array_equal(load_model(proto).network(rows), expected)


@pytest.mark.parametrize("exporter", ["export_qonnx", "export_onnx_qcdq"])
def test_brevitas(torch, tmp_path, exporter):
    import brevitas.export
    from brevitas import nn

    module = torch.nn.Sequential(
        nn.QuantIdentity(bit_width=6),
        nn.QuantConv2d(
            2, 4, 3, padding=1, weight_bit_width=4, weight_scaling_per_output_channel=True
        ),
        torch.nn.BatchNorm2d(4),
        nn.QuantReLU(bit_width=4),
        torch.nn.MaxPool2d(2),
        torch.nn.Flatten(),
        nn.QuantLinear(36, 8, weight_bit_width=3),
        nn.QuantReLU(bit_width=3),
        nn.QuantLinear(8, 3, weight_bit_width=5),
    )
    rows, path = generate_noise(50, 2, 6, 6), str(tmp_path / "model.onnx")
    module(torch.tensor(rows))
    getattr(brevitas.export, exporter)(module.eval(), torch.tensor(rows[:1]), path, dynamo=False)
    design = translate_exactly(path)
    assert design.inputs[0].bits == 6
    expected = module(torch.tensor(rows)).detach()
    np.testing.assert_allclose(evaluate_design(design, rows.reshape(50, -1)), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["skips", "image"])
def test_static_quantization_by_onnxruntime(torch, tmp_path, name):
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    module, rows = build_torch_model(torch, name)
    source, target = tmp_path / "float.onnx", tmp_path / "int8.onnx"
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "dynamo": False}
    torch.onnx.export(module.eval(), (torch.tensor(rows),), source, **options)
    batches = iter([{"x": rows}])

    class Reader(CalibrationDataReader):
        def get_next(self):
            return next(batches, None)

    quantize_static(source, target, Reader(), per_channel=True)
    rows = rows.reshape(len(rows), -1)
    expected = run_onnxruntime(onnx.load(target), rows)
    assert_outputs_close(load_model(target), rows, expected)
    np.testing.assert_allclose(
        evaluate_design(translate_exactly(target), rows), expected, atol=1e-5
    )


def test_control_flow_that_the_export_loses_is_caught(torch):
    class Branching(torch.nn.Linear):
        def forward(self, x):
            return -super().forward(x) if x.sum() > 0 else super().forward(x)

    with pytest.raises(BinsumError, match="PyTorch's export"):
        load_model(Branching(4, 2))


def test_a_keras_model_with_two_inputs(keras):
    inputs = [keras.Input((2,)), keras.Input((3,))]
    source = keras.Model(inputs, keras.layers.Dense(2)(keras.layers.Concatenate()(inputs)))
    rows = generate_noise(8, 5)
    expected = source.predict([rows[:, :2], rows[:, 2:]], verbose=0)
    assert_outputs_close(load_model(source), rows, expected)


@pytest.mark.parametrize("suffix", [".keras", ".h5", ".pt"])
def test_the_suggested_command_converts_the_file(torch, keras, tmp_path, suffix):
    path, rows = tmp_path / f"model{suffix}", generate_noise(4, 6)
    if suffix == ".pt":
        torch.save(module := torch.nn.Linear(6, 2), path)
        expected = module(torch.tensor(rows)).detach()
    else:
        source = keras.Sequential([keras.Input((6,)), keras.layers.Dense(2)])
        source.save(path)
        expected = source.predict(rows, verbose=0)
    with pytest.raises(BinsumError) as caught:
        load_model(path)
    _, *arguments = shlex.split(str(caught.value).splitlines()[-1].replace("SHAPE", "6"))
    subprocess.run([sys.executable, *arguments], check=True)
    assert_outputs_close(load_model(path.with_suffix(".onnx")), rows, expected)
