import numpy as np
import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn import preprocessing
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

from binsum.quant.graph.losses import softmax
from binsum.quant.importers import load_model
from binsum.support.errors import BinsumError

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

ROWS = (np.random.default_rng(0).normal(size=(60, 4)) * [1, 5, 2, 3] + 2).astype(np.float32)
SMALL = {"hidden_layer_sizes": (5, 4), "max_iter": 5, "random_state": 0}
ROUTES = {
    "object": lambda fitted: fitted,
    "onnx": lambda fitted: to_onnx(fitted, ROWS[:1]),
    "no zipmap": lambda fitted: to_onnx(fitted, ROWS[:1], options={"zipmap": False}),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("labels", [("cat", "dog", "émeu"), ("no", "yes"), (3, 7), (1, 2, 10)])
@pytest.mark.parametrize("activation", ["relu", "logistic"])
def test_classifier(route, labels, activation):
    last = MLPClassifier(activation=activation, **SMALL)
    fitted = make_pipeline(preprocessing.StandardScaler(), last).fit(ROWS, np.resize(labels, 60))
    model = load_model(ROUTES[route](fitted))
    assert model.classifier
    assert model.labels == tuple(map(str, labels))
    np.testing.assert_allclose(softmax(model.network(ROWS)), fitted.predict_proba(ROWS), atol=1e-5)


@pytest.mark.parametrize("route", ["object", "onnx"])
@pytest.mark.parametrize(
    ("first", "last"),
    [
        (preprocessing.StandardScaler(with_mean=False), MLPRegressor(activation="tanh", **SMALL)),
        (preprocessing.MinMaxScaler((-1, 2)), MLPRegressor(activation="identity", **SMALL)),
        (preprocessing.MaxAbsScaler(), MLPRegressor(**SMALL)),
        (preprocessing.RobustScaler(), Ridge()),
        (PCA(2, whiten=True), MLPRegressor(**SMALL)),
    ],
)
@pytest.mark.parametrize("targets", [ROWS[:, 0], ROWS[:, :2]])
def test_regressor(route, first, last, targets):
    fitted = make_pipeline(first, last).fit(ROWS, targets)
    model = load_model(ROUTES[route](fitted))
    assert not model.classifier
    np.testing.assert_allclose(model.network(ROWS), fitted.predict(ROWS).reshape(60, -1), atol=1e-4)


def test_a_logistic_regression_keeps_its_column_names():
    frame = pd.DataFrame(ROWS, columns=list("abcd"))
    fitted = LogisticRegression().fit(frame, ROWS[:, 0] > 2)
    model = load_model(fitted)
    assert (model.input_names, model.labels) == (tuple("abcd"), ("False", "True"))
    np.testing.assert_allclose(softmax(model.network(ROWS)), fitted.predict_proba(frame), atol=1e-5)


def test_invalid_inputs_are_rejected():
    with pytest.raises(BinsumError, match="not fitted"):
        load_model(MLPClassifier())
    with pytest.raises(BinsumError, match=r"Normalizer.*DecisionTreeClassifier"):
        load_model(make_pipeline(preprocessing.Normalizer(), DecisionTreeClassifier()))
    with pytest.raises(BinsumError, match="several labels"):
        load_model(MLPClassifier(**SMALL).fit(ROWS, ROWS > 2))


@pytest.mark.parametrize("solver", ["full", "covariance_eigh"])
@pytest.mark.parametrize(
    "column", [ROWS[:, 0], np.zeros(60), np.full(60, 5.0), ROWS[:, :2] @ [1, -2]]
)
def test_whitening_of_linearly_dependent_columns(solver, column):
    rows = np.column_stack([ROWS, column]).astype(float)
    pipeline = make_pipeline(PCA(whiten=True, svd_solver=solver), Ridge(1e-6)).fit(rows, rows[:, 1])
    model = load_model(pipeline)
    model.check_import(rows)
    assert "1 of the whitened PCA components" in model.notes[0]
    actual = model.network(rows.astype(np.float32)).ravel()
    np.testing.assert_allclose(actual, pipeline.predict(rows), atol=1e-3)
