"""Loads an autoencoder and its rows as a problem whose outputs are reconstruction residuals."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from binsum.quant.data.classes import find_distinct_labels
from binsum.quant.data.datasets import read_datasets
from binsum.quant.data.normalization import fold_normalization
from binsum.quant.data.samples import Samples
from binsum.quant.graph.layers import (
    LayeredNetwork,
    check_dense,
    replace_weights,
)
from binsum.quant.graph.model import Model
from binsum.quant.problem import Problem, Rows
from binsum.quant.problem_loading import check_import_on_data
from binsum.support.errors import BinsumError


def load_autoencoder(
    model: Model,
    data: object,
    *,
    test: object = None,
    validation: object = None,
    label: str | None = None,
    input_mean: ArrayLike | None = None,
    input_std: ArrayLike | None = None,
) -> tuple[Problem, Rows | None, Rows | None]:
    """Return the problem, the test rows and the validation rows. A target of 1 marks an anomaly.

    The most frequent label of the first labelled data set is the normal one.
    """
    network = fold_normalization(
        build_residual_network(model.network), model.input_shape, input_mean, input_std
    )
    first, others, names, notes = read_datasets(model, data, (validation, test), label, None)
    check_import_on_data(model, (first, *others), input_mean, input_std)
    normal: list[str] = []

    def mark_anomalies(samples: Samples) -> Rows:
        if samples.labels is None:
            return Rows(samples.inputs)
        if samples.labels.ndim > 1:
            raise BinsumError(f"{samples.origin} needs no label, or one that marks the anomalies.")
        distinct, label_indices = find_distinct_labels(samples.labels)
        if not normal:
            normal.append(distinct[np.bincount(label_indices).argmax()])
            notes.append("Rows with the most frequent label count as normal, others as anomalies.")
        return Rows(
            samples.inputs, (np.array(distinct) != normal[0]).astype(np.intp)[label_indices]
        )

    rows = mark_anomalies(first)
    validation_rows, test_rows = (None if each is None else mark_anomalies(each) for each in others)
    evaluated_targets = (validation_rows or rows).targets
    if evaluated_targets is None or not evaluated_targets.any():
        notes.append(
            "No anomaly is labelled, so rows with some columns swapped serve as anomalies."
        )
    problem = Problem(
        network,
        rows,
        False,
        names,
        names,
        model.input_shape,
        tuple(notes),
        input_ranges=model.input_ranges if input_mean is None and input_std is None else (),
    )
    return problem, test_rows, validation_rows


def build_residual_network(network: LayeredNetwork) -> LayeredNetwork:
    """Return the network that computes the outputs of ``network`` minus its inputs."""
    check_dense(network, "--output error")
    *hidden, last = network.layers
    if len(last.adder.bias) != network.inputs or network.inputs < 2 or last.products:
        raise BinsumError(
            "--output error is for an autoencoder, which gives a value for each of its inputs. "
            f"This model takes {network.inputs} values and gives {len(last.adder.bias)}."
        )
    weights = last.adder.weights.astype(float)
    if 0 not in last.sources:
        last = replace(last, sources=(*last.sources, 0))
        weights = np.pad(weights, ((0, network.inputs), (0, 0)))
    sizes = network.channel_counts
    start = sum(sizes[source] for source in last.sources[: last.sources.index(0)])
    weights[start : start + network.inputs] -= np.eye(network.inputs)
    return network.replace_layers([*hidden, replace_weights(last, weights, last.adder.bias)])
