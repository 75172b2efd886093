"""Fitted scikit-learn estimators: perceptrons and linear models, alone or after scalers."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from sklearn import base, decomposition, exceptions, linear_model, neural_network, preprocessing
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from binsum.quant.graph.activations import Relu, Sigmoid, Tanh
from binsum.quant.graph.layers import create_default_layer_names
from binsum.quant.graph.model import Model
from binsum.quant.importers.affine import Affine, Array
from binsum.quant.importers.builder import NetworkBuilder
from binsum.quant.importers.checking.estimators import EstimatorCheck
from binsum.quant.importers.logits import convert_to_logits
from binsum.support.errors import BinsumError

ACTIVATIONS: dict[str, type[Relu | Tanh | Sigmoid]] = {
    "relu": Relu,
    "tanh": Tanh,
    "logistic": Sigmoid,
}
TRANSFORMERS = (
    preprocessing.StandardScaler,
    preprocessing.MinMaxScaler,
    preprocessing.MaxAbsScaler,
    preprocessing.RobustScaler,
    decomposition.PCA,
)
PERCEPTRONS = (neural_network.MLPClassifier, neural_network.MLPRegressor)
LINEAR = (linear_model.LogisticRegression, linear_model.LinearRegression, linear_model.Ridge)


def import_estimator(estimator: Any, precision: DTypeLike) -> Model:
    *transformers, predictor = steps = _flatten_pipeline(estimator)
    unsupported = [
        step
        for step in transformers
        if not isinstance(step, TRANSFORMERS) or getattr(step, "clip", False)
    ]
    if (
        not isinstance(predictor, PERCEPTRONS + LINEAR)
        or getattr(predictor, "loss", "") == "poisson"
    ):
        unsupported.append(predictor)
    if unsupported:
        raise BinsumError(
            f"binsum does not support {', '.join(map(repr, unsupported))}. Use an MLPClassifier or "
            "an MLPRegressor, alone or in a Pipeline behind scalers and PCA."
        )
    try:
        for step in steps:
            check_is_fitted(step)
    except exceptions.NotFittedError as error:
        raise BinsumError("The estimator is not fitted. Call its fit method first.") from error

    builder = NetworkBuilder(steps[0].n_features_in_)
    tensor = builder.inputs
    traced, masks = [], [_find_informative_columns(step) for step in transformers]
    for step, mask in zip(transformers, masks, strict=True):
        tensor = _trace_transformer(builder, tensor, step, mask)
        traced.append(tensor)
    if isinstance(predictor, PERCEPTRONS):
        layer_names = create_default_layer_names(len(predictor.coefs_))
        for depth, (weights, bias) in enumerate(
            zip(predictor.coefs_, predictor.intercepts_, strict=True)
        ):
            if depth and predictor.activation != "identity":
                tensor = builder.add_activation(tensor, ACTIVATIONS[predictor.activation]())
            tensor = builder.multiply_matrix(tensor, weights, layer_names[depth]).add_tensor(bias)
    else:
        weights, name = np.atleast_2d(predictor.coef_).T, type(predictor).__name__
        tensor = builder.multiply_matrix(tensor, weights, name).add_tensor(predictor.intercept_)

    network, shape = builder.build_network(tensor), (builder.inputs.size,)
    names = tuple(getattr(steps[0], "feature_names_in_", ())) or None
    labels: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    if base.is_classifier(predictor):
        if tensor.size > 1 and getattr(predictor, "out_activation_", "") == "logistic":
            raise BinsumError(
                "The classifier gives several labels a row. Fit it on one class a row."
            )
        (network, notes), labels = convert_to_logits(network), tuple(map(str, predictor.classes_))
    if dropped_count := sum(np.count_nonzero(~mask) for mask in masks):
        notes += (
            f"{dropped_count} of the whitened PCA components were dropped: the input columns are "
            "linearly dependent, so those components hold only amplified rounding errors.",
        )
    rounded = network.cast_weights(precision)
    check = EstimatorCheck(transformers, predictor, builder, traced, masks, network, rounded)
    with warnings.catch_warnings(action="ignore"):
        check.check_rows(check.generate_rows())
    return Model(
        rounded, shape, labels is not None, labels, names, notes, check_import=check.check_rows
    )


def _find_informative_columns(step: Any) -> Array:
    """Return a mask of a transformer's outputs: false for a whitened component without variance."""
    if not isinstance(step, decomposition.PCA) or not step.whiten:
        return np.array(True)
    variances, components = step.explained_variance_.astype(float), step.components_.astype(float)
    input_deviations = np.sqrt(variances @ components**2)
    # A variance from the covariance matrix has rounding errors, so its root has far larger ones.
    noise = abs(components) @ (1e-6 * input_deviations + 1e-7 * abs(step.mean_))
    return np.asarray(
        np.sqrt(variances) > np.maximum(noise, np.finfo(step.explained_variance_.dtype).eps)
    )


def _flatten_pipeline(estimator: Any) -> list[Any]:
    if isinstance(estimator, Pipeline):
        return [inner for _, step in estimator.steps for inner in _flatten_pipeline(step)]
    return [] if estimator in (None, "passthrough") else [estimator]


def _trace_transformer(builder: NetworkBuilder, tensor: Affine, step: Any, mask: Array) -> Affine:
    if isinstance(step, decomposition.PCA):
        deviations = (
            np.sqrt(step.explained_variance_) if step.whiten else np.ones(1, step.components_.dtype)
        )
        return builder.multiply_matrix(
            tensor.subtract_tensor(step.mean_),
            step.components_.T / np.where(mask, deviations, np.inf),
            type(step).__name__,
        )
    if isinstance(step, preprocessing.MinMaxScaler):
        return tensor.scale_by(step.scale_).add_tensor(step.min_)
    center = step.mean_ if getattr(step, "with_mean", False) else getattr(step, "center_", None)
    tensor = tensor if center is None else tensor.subtract_tensor(center)
    return tensor if step.scale_ is None else tensor.scale_by(1 / step.scale_)
