"""Compares a live PyTorch or Keras model with the network imported from its ONNX export."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from binsum.quant.graph.dual_graph import Floats
from binsum.quant.graph.model import Model
from binsum.quant.importers.checking import comparison
from binsum.quant.importers.checking.onnx_check import OnnxCheck
from binsum.quant.importers.checking.source_model import SourceModel


def add_framework_check(
    model: Model, check: OnnxCheck, predict_rows: Callable[[Floats], Floats], framework: str
) -> Model:
    """Return ``model``, after checking that its export gives the outputs of ``predict_rows``.

    An exporter records one run, so it misses control flow that depends on the data.
    ``predict_rows`` takes flat rows, and gives all the outputs side by side.
    """
    names = [each.name for each in check.graph.model.graph.output]
    export = SourceModel(check.graph, check.shapes, names, 1, len(check.builder.producers))
    # The two runtimes may round a tie differently in a few rows.
    max_fraction = (
        0.25 if check.postprocessing.heads or comparison.has_step_functions(check.exact) else 0
    )

    def check_export(rows: Floats) -> None:
        rows = check.prepare_rows(rows)
        results = [export.run_batch(rows, np.array([index])) for index in range(len(rows))]
        actual = np.array(
            [np.concatenate([each[x].ravel() for x in names]) for each in results], float
        )
        expected = predict_rows(rows)
        margin = comparison.get_magnitudes(
            predict_rows(rows * (1 + comparison.PERTURBATION)) - expected
        )
        indices = comparison.find_differing_rows(
            actual, expected, check.tolerance, 0 if any(check.input_ranges) else margin
        )
        if len(indices) > max_fraction * len(rows):
            difference = comparison.describe_difference(actual[indices], expected[indices])
            raise comparison.ImportMismatchError(f"{framework}'s export to ONNX", difference)

    def check_import(rows: Floats) -> None:
        check_export(rows)
        check.check_rows(rows)

    check_export(comparison.generate_rows(check.input_ranges))
    return replace(model, check_import=check_import)
