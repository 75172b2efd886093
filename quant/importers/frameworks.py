"""Live PyTorch and Keras models, through their own ONNX exporters."""

import contextlib
import copy
import io
import re
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from binsum.quant.data.reading import get_sample_shape
from binsum.quant.graph.dual_graph import Floats
from binsum.quant.importers.onnx_file import LAYER_NAME_KEY, read_onnx
from binsum.support.errors import BinsumError


class Export(NamedTuple):
    """A model's ONNX graph, and the function that evaluates the model itself on flat rows."""

    framework: str
    proto: onnx.ModelProto
    predict_rows: Callable[[Floats], Floats]


def export_torch(module: Any, rows: object) -> Export:
    """Export ``module``. Its input shape is that of ``rows``, or else that of its first layer."""
    import torch

    def predict_rows(rows: Floats) -> Floats:
        # One sample at a time, as in the export.
        samples = torch.tensor(rows, dtype=torch.float32).reshape(-1, 1, *shape)
        with torch.no_grad():
            results = [torch.utils._pytree.tree_leaves(module(sample)) for sample in samples]
        return np.array(
            [np.concatenate([x.numpy().ravel() for x in each]) for each in results], float
        )

    with _export_context(
        "PyTorch", "torch.onnx.export(model.eval(), (example,), 'model.onnx')"
    ) as path:
        module = copy.deepcopy(module).cpu().float().eval()
        linear_shapes = [
            (each.in_features,) for each in module.modules() if hasattr(each, "in_features")
        ]
        stored_shape = None if rows is None else get_sample_shape(rows)
        errors = []
        # Grayscale images are often stored without their channel axis.
        for shape in ([stored_shape, (1, *stored_shape)] if stored_shape else []) + linear_shapes[
            :1
        ]:
            example = torch.zeros(2, *shape)
            try:
                with torch.no_grad():
                    module(example)
            except (RuntimeError, ValueError, IndexError) as error:
                errors.append(f"it does not take samples of shape {shape}: {error}")
            else:
                torch.onnx.export(module, (example[:1],), path, dynamo=False)
                proto = read_onnx(path)
                _record_module_paths(proto, {name for name, _ in module.named_modules()})
                return Export("PyTorch", proto, predict_rows)
        raise ValueError(errors[0] if errors else "the shape of its input is unknown")


def export_keras(model: Any) -> Export:
    import keras

    with _export_context("Keras", "model.export('model.onnx', format='onnx')") as path:
        model.export(path, format="onnx", verbose=False)
        proto = read_onnx(path)
    _record_keras_names(proto, model)
    shapes = [
        [axis.dim_value for axis in each.type.tensor_type.shape.dim[1:]]
        for each in proto.graph.input
    ]

    def predict_rows(rows: Floats) -> Floats:
        ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes])
        parts = np.split(rows.astype(np.float32), ends[:-1], axis=1)
        inputs = [part.reshape(-1, *shape) for part, shape in zip(parts, shapes, strict=True)]
        structure = getattr(model, "input", None) if len(inputs) > 1 else None
        arguments = keras.tree.pack_sequence_as(structure, inputs) if structure else inputs
        outputs = keras.tree.flatten(
            model.predict_on_batch(arguments if len(inputs) > 1 else inputs[0])
        )
        return np.hstack([np.reshape(each, (len(rows), -1)) for each in outputs], dtype=float)

    return Export("Keras", proto, predict_rows)


def _record_module_paths(proto: onnx.ModelProto, module_paths: set[str]) -> None:
    """Record ``features.0`` as the layer name of the node ``/features/features.0/Conv``."""
    for node in proto.graph.node:
        scopes = node.name.split("/")[1:-1]
        # The scope of an element of a container repeats the scope of the container.
        path = ".".join(
            scope for scope, inner in pairwise([*scopes, ""]) if not inner.startswith(f"{scope}.")
        )
        # The exporter numbers the repeated calls of one module.
        path = path if path in module_paths else re.sub(r"_\d+$", "", path)
        if path and path in module_paths:
            node.metadata_props.add(key=LAYER_NAME_KEY, value=path)


def _record_keras_names(proto: onnx.ModelProto, model: Any) -> None:
    """Record each node's Keras layer, which is found by its kernel: exporters drop the names."""

    def get_sorted_bytes(weights: Any) -> bytes:
        """Return a key that does not depend on the order of the axes."""
        return np.sort(np.asarray(weights, np.float32), axis=None).tobytes()

    owners = defaultdict(set)
    for variable in model.weights:
        layer_path, _, variable_name = variable.path.rpartition("/")
        if variable_name.endswith("kernel"):
            owners[get_sorted_bytes(variable.numpy())].add(layer_path.rpartition("/")[2])
    names = {
        tensor.name: owners[get_sorted_bytes(numpy_helper.to_array(tensor))]
        for tensor in proto.graph.initializer
    }
    for node in proto.graph.node:
        matches = [name for each in node.input for name in names.get(each, ())]
        node.metadata_props.add(key=LAYER_NAME_KEY, value=matches[0] if len(matches) == 1 else "")


@contextlib.contextmanager
def _export_context(framework: str, command: str) -> Iterator[str]:
    """Yield a temporary path, and turn any error of the exporter into a ``BinsumError``."""
    with (
        tempfile.TemporaryDirectory() as directory,
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        try:
            yield str(Path(directory) / "model.onnx")
        except BinsumError:
            raise
        except Exception as error:
            raise BinsumError(
                f"{framework} cannot export the model: {str(error).strip().rstrip('.')}. Export it "
                f"yourself, with {command}, and give that file."
            ) from error
