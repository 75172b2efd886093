"""Rejects model files in other formats than ONNX, with the command that converts each."""

import shlex
from pathlib import Path

from binsum.support.errors import BinsumError


def reject_other_formats(path: Path) -> None:
    """Decide by the suffix alone: several of these formats are pickles, which run code."""
    source, target = str(path), str(path.with_suffix(".onnx")) if path.suffix else ""
    match path.suffix.lower():
        case ".tflite":
            format_name, remark = "TensorFlow Lite", "after `pip install tensorflow tf2onnx`"
            arguments = ["-m", "tf2onnx.convert", "--tflite", source, "--output", target]
        case ".h5" | ".hdf5" | ".keras":
            format_name, remark = "Keras", "in the environment that trained it"
            script = (
                "import keras, sys; model = keras.saving.load_model(sys.argv[1], compile=False); "
                "model(keras.ops.zeros((1, *model.input_shape[1:]))); "
                'model.export(sys.argv[2], format="onnx")'
            )
            arguments = ["-c", script, source, target]
        case ".pt" | ".pth":
            format_name = "PyTorch"
            remark = (
                "only if you trust the file, since loading runs its code. Replace SHAPE with the "
                "shape of one sample; a state_dict must first be loaded into its module"
            )
            script = (
                "import sys, torch; model = torch.load(sys.argv[1], weights_only=False); "
                "torch.onnx.export(model.eval(), (torch.zeros(1, SHAPE),), sys.argv[2])"
            )
            arguments = ["-c", script, source, target]
        case _:
            return
    raise BinsumError(
        f"{path} is a {format_name} file, and binsum reads ONNX. Convert it with this command, "
        f"{remark}:\n  {shlex.join(['python', *arguments])}"
    )
