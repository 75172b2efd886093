"""Creates a held-out case: MNIST at 9 by 9 pixels of 5 bits, by scikit-learn.

python -m benchmarks.new_case CASES/mnist OTHER_CASES/mnist9
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MaxAbsScaler

from binsum.quant.exporting import export_onnx
from binsum.quant.importers import load_model


def create_case(source_directory: Path, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    for name in ("test", "train"):
        with np.load(source_directory / f"{name}.npz") as rows:
            images, labels = rows["x"].reshape(-1, 28, 28)[:, 1:, 1:], rows["y"]
        inputs = (images.reshape(-1, 9, 3, 9, 3).mean(axis=(2, 4)) // 8).reshape(-1, 81)
        np.savez_compressed(output_directory / f"{name}.npz", x=inputs.astype(np.uint8), y=labels)
    network = MLPClassifier((96, 24), early_stopping=True, max_iter=60, random_state=0)
    model = make_pipeline(MaxAbsScaler(), network).fit(inputs, labels)
    onnx.save(export_onnx(load_model(model)), output_directory / "model.onnx")


if __name__ == "__main__":
    create_case(*map(Path, sys.argv[1:]))
