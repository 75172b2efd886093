"""Imports trained models into the layered form, and checks each import against its source."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from binsum.quant.graph.model import Model
from binsum.support.errors import BinsumError


def load_model(source: object, rows: object = None, *, precision: DTypeLike = np.float32) -> Model:
    """Read an ONNX file or ``ModelProto``, a scikit-learn estimator, or a PyTorch or Keras model.

    The network is compared with the source model on random inputs, and ``Model.check_import``
    repeats that on other rows. A ``Model`` is returned unchanged. Only PyTorch needs ``rows``, for
    the shape of a sample.
    """
    if isinstance(source, Model):
        return source
    # Each library is slow to import, so only the required one is imported.
    libraries = {base.__module__.partition(".")[0] for base in type(source).__mro__}
    if "sklearn" in libraries:
        from binsum.quant.importers.estimators import import_estimator

        return import_estimator(source, precision)

    import onnx

    from binsum.quant.importers.checking.frameworks import add_framework_check
    from binsum.quant.importers.file_formats import reject_other_formats
    from binsum.quant.importers.frameworks import export_keras, export_torch
    from binsum.quant.importers.onnx_file import read_onnx
    from binsum.quant.importers.tracing import import_onnx

    if isinstance(source, str | os.PathLike):
        reject_other_formats(Path(source))
        return import_onnx(read_onnx(source), precision)[0]
    if isinstance(source, onnx.ModelProto):
        return import_onnx(source, precision)[0]
    # With the PyTorch backend, a Keras model is a module too.
    if "keras" in libraries:
        export = export_keras(source)
    elif "torch" in libraries and hasattr(source, "forward"):
        export = export_torch(source, rows)
    else:
        raise BinsumError(
            f"A {type(source).__name__} is not a model that binsum reads. Export it to ONNX, with "
            "torch.onnx.export(...) or Keras's model.export(..., format='onnx'), and give the file."
        )
    model, check = import_onnx(export.proto, precision)
    return add_framework_check(model, check, export.predict_rows, export.framework)
