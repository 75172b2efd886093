"""Huge tensors and files in other formats are rejected before they are loaded."""

import pickle
import re
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest

from binsum.quant.importers import load_model
from binsum.support.errors import BinsumError
from tests.quant.methods.exact.quantized import QuantizedGraphBuilder

SIDE = 30_000
LOAD_WITH_MEMORY_LIMIT = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
from binsum.quant.importers import load_model
from binsum.support.errors import BinsumError
for path in sys.argv[1:]:
    try:
        load_model(path)
        print("imported")
    except BinsumError as error:
        print(str(error).splitlines()[0])
"""


def build_chain(g, tensor):
    for _ in range(40):
        tensor = g.Add(tensor, 1.0)
    return tensor


# Each takes a tensor of shape (1, 1), which is a constant or the input.
HUGE_TENSORS = {
    "Tile": lambda g, x: g.Tile(x, [SIDE, SIDE]),
    "Expand": lambda g, x: g.Expand(x, [SIDE, SIDE]),
    "Pad": lambda g, x: g.Pad(x, [0, 0, SIDE, SIDE]),
    "ConstantOfShape": lambda g, x: g.ConstantOfShape(g.Mul(g.Shape(x), SIDE)),
    "Range": lambda g, x: g.Cast(g.Range(0, g.Mul(g.Size(x), SIDE**2), 1), to=1),
    "broadcast": lambda g, x: g.Add(g.Tile(x, [1, SIDE]), np.ones((SIDE, 1))),
    "MatMul": lambda g, x: g.MatMul(g.Tile(x, [SIDE, 1]), np.ones((1, SIDE))),
    "Gather": lambda g, x: g.Gather(g.Tile(x, [1, SIDE]), np.zeros(SIDE, int)),
    "Concat": lambda g, x: g.Concat(*[g.Tile(x, [1, 10**6])] * 900, axis=1),
    "Quant": lambda g, x: g.add_quantizer(g.Tile(x, [1, SIDE]), np.ones((SIDE, 1)), 4),
    "window": lambda g, x: g.MaxPool(
        g.Tile(g.Reshape(x, [1, 1, 1]), [1, 1, 10**6]), kernel_shape=[SIDE]
    ),
    "many tensors": lambda g, x: build_chain(g, g.Tile(x, [1, 8 * 10**6])),
}


def test_huge_tensors_are_rejected_within_2_gb(tmp_path):
    paths = []
    for name, build in HUGE_TENSORS.items():
        for is_constant in (False, True)[: 1 if name == "window" else 2]:
            g = QuantizedGraphBuilder()
            x = g.input("n", 1)
            total = g.ReduceSum(
                build(g, g.add_constant(np.ones((1, 1))) if is_constant else x), keepdims=0
            )
            paths.append(tmp_path / f"{name} {is_constant}.onnx")
            onnx.save(g.model(g.Add(x, total)), paths[-1])
    command = [sys.executable, "-c", LOAD_WITH_MEMORY_LIMIT, *paths]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    messages = dict(zip(paths, result.stdout.splitlines(), strict=True))
    assert {path.stem: x for path, x in messages.items() if "the limit is" not in x} == {}


class FileCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize(
    ("suffix", "converter"),
    [
        (".tflite", "tf2onnx.convert"),
        (".TFLite", "tf2onnx.convert"),
        (".h5", "model.export"),
        (".KERAS", "model.export"),
        (".pt", "torch.onnx.export"),
        (".PT", "torch.onnx.export"),
    ],
)
def test_another_format_gets_its_command_and_is_not_unpickled(tmp_path, suffix, converter):
    path = tmp_path / f"my model{suffix}"
    path.write_bytes(pickle.dumps(FileCreator(tmp_path / "unpickled")))
    with pytest.raises(BinsumError, match=re.escape(converter)) as caught:
        load_model(path)
    arguments = shlex.split(str(caught.value).splitlines()[-1])
    assert {str(path), str(tmp_path / "my model.onnx")} <= set(arguments)
    assert not (tmp_path / "unpickled").exists()
