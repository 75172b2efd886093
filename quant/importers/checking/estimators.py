"""Compares the network that was imported from a scikit-learn estimator with the estimator."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn import base

from binsum.quant.graph.dual_graph import Floats, Network
from binsum.quant.graph.losses import softmax
from binsum.quant.importers.affine import Affine, Array
from binsum.quant.importers.builder import NetworkBuilder
from binsum.quant.importers.checking import comparison
from binsum.quant.importers.checking.comparison import TOLERANCE, ImportMismatchError


@dataclass
class EstimatorCheck:
    """``traced`` has the output of each transformer, and ``masks`` its columns that are kept."""

    transformers: Sequence[Any]
    predictor: Any
    builder: NetworkBuilder
    traced: Sequence[Affine]
    masks: Sequence[Array]
    exact: Network
    rounded: Network

    def generate_rows(self) -> Floats:
        """Return random rows on the scale of those that the transformers were fitted on."""
        rows = comparison.generate_rows([None] * self.predictor.n_features_in_)
        for transformer in reversed(self.transformers):
            rows = np.asarray(transformer.inverse_transform(rows), float)
        return rows

    def check_rows(self, rows: Floats) -> None:
        """Raise ``ImportMismatchError`` for the first step whose outputs differ for ``rows``."""
        evaluate_tensor, expected = comparison.evaluate_stages(self.builder, rows), rows
        # An estimator that was fitted on named columns warns about an array.
        with warnings.catch_warnings(action="ignore"):
            for step, tensor, mask in zip(self.transformers, self.traced, self.masks, strict=True):
                expected = np.asarray(step.transform(expected.copy()), float) * mask
                _compare_outputs(step, evaluate_tensor(tensor), expected)
            actual, _ = comparison.evaluate_with_margin(self.exact, self.rounded, rows, TOLERANCE)
            if base.is_classifier(self.predictor):
                actual, expected = softmax(actual), self.predictor.predict_proba(expected)
            else:
                expected = self.predictor.predict(expected).reshape(len(rows), -1)
        _compare_outputs(self.predictor, actual, expected)


def _compare_outputs(step: Any, actual: Floats, expected: Floats) -> None:
    if len(indices := comparison.find_differing_rows(actual, expected, TOLERANCE)):
        difference = comparison.describe_difference(actual[indices], expected[indices])
        raise ImportMismatchError(f"the step {type(step).__name__}", difference)
