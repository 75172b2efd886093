import json
from functools import cache
from itertools import combinations

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from binsum import explaining
from binsum.explaining import explain
from binsum.quant.graph.activations import Relu
from binsum.quant.graph.model import Model
from binsum.quant.importers import load_model
from binsum.quant.problem import Rows
from binsum.quant.splitting import hold_out
from binsum.support.errors import BinsumError
from binsum.training import train
from tests.quant.networks import make_quadrant_rows, make_random_network

NAMES = ("a", "width [cm]", "c", 'höhe, "net"', "e", "f")
CLASS_NAMES = np.array(["ant", "bee", "cat", "dog"])


@pytest.fixture
def table_path(tmp_path):
    rows = make_quadrant_rows(np.random.default_rng(0))
    frame = pd.DataFrame(rows.inputs, columns=NAMES).assign(kind=CLASS_NAMES[rows.targets])
    frame.to_csv(tmp_path / "rows.csv", index=False)
    return tmp_path / "rows.csv"


@pytest.mark.parametrize(
    "options", [{}, {"activation": "tanh", "quadratic": True}, {"activation": "threshold"}]
)
def test_exported_model_matches_onnxruntime_and_reimport(table_path, options):
    trained = train(table_path, table_path.parent / "new" / "model.onnx", steps=400, **options)
    rows, loaded = make_quadrant_rows(np.random.default_rng(1)), load_model(trained.path)
    (probabilities,) = onnxruntime.InferenceSession(trained.path).run([], {"input": rows.inputs})
    classes = trained.model.network(rows.inputs).argmax(axis=1)
    assert np.array_equal(probabilities.argmax(axis=1), classes)
    assert np.array_equal(loaded.network(rows.inputs).argmax(axis=1), classes)
    assert (loaded.labels, loaded.input_names) == (tuple(CLASS_NAMES), NAMES)
    assert min(trained.score, 100 * np.mean(classes == rows.targets)) > 95
    assert "held-out rows" in str(trained)


def test_other_metadata_under_the_same_keys_is_ignored(table_path):
    proto = onnx.load(train(table_path, table_path.with_suffix(".onnx"), steps=5).path)
    onnx.helper.set_model_props(proto, {"labels": "labels.txt", "input_names": '["image"]'})
    assert load_model(proto).labels is load_model(proto).input_names is None


def test_a_regression_is_in_the_units_of_its_targets(tmp_path):
    inputs = np.random.default_rng(0).standard_normal((400, 2), np.float32)
    targets = np.abs(inputs) * [1e-3, 1e5] + [0, 1e6]
    trained = train((inputs, targets), tmp_path / "model.onnx")
    (outputs,) = onnxruntime.InferenceSession(trained.path).run([], {"input": inputs})
    assert trained.score > 99
    assert (np.abs(outputs - targets).mean(axis=0) < [5e-5, 5e3]).all()


def test_score_is_measured_on_held_out_rows():
    random = np.random.default_rng(0)
    inputs, labels = random.normal(size=(400, 20)), random.integers(2, size=400)
    trained = train((inputs, labels), held_out=0.25)
    assert np.mean(trained.model.network(inputs).argmax(axis=1) == labels) > 0.8
    assert trained.score < 65


def test_single_letters_keep_their_case():
    assert train((np.eye(20), ["a", "A"] * 10), hidden=2, steps=1).model.labels == ("A", "a")


def test_a_rare_class_is_detected_by_default():
    labels = np.arange(5000) < 50
    inputs = np.random.default_rng(0).normal(size=(5000, 2)) + 1.2 * labels[:, None]
    network = train((inputs, labels), hidden=(4,), steps=500).model.network
    assert network(inputs[:50]).argmax(axis=1).mean() > 0.6


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (None, {}, "no labels"),
        (np.zeros(100), {}, "Every row has the label '0'"),
        (np.full(100, 0.5), {}, "the same target"),
        (np.arange(100) % 50, {}, "--task classify or --task regress"),
        (np.arange(100).astype(str), {}, "100 different labels"),
        (np.repeat(["a", "b"], 50), {"task": "regress"}, "not all numbers"),
        (["oak", "OAK"] * 50, {}, "'OAK' and 'oak'"),
        (["oak", "oak."] * 50, {}, "'oak' and 'oak.'"),
        (["big elm", "big  elm"] * 50, {}, "'big  elm' and 'big elm'"),
        (["1.5", "nan"] * 50, {"task": "regress"}, "row 2.*NaN"),
        (np.arange(100) % 2, {"held_out": 1}, "between 0 and 1"),
        (np.arange(100) % 2, {"task": "cluster"}, "classify, regress"),
    ],
)
def test_invalid_input_is_rejected_and_keeps_the_existing_model(tmp_path, labels, options, message):
    train((np.eye(100), np.arange(100) % 2), path := tmp_path / "model.onnx", hidden=2, steps=1)
    original_bytes = path.read_bytes()
    with pytest.raises(BinsumError, match=message):
        train((np.eye(100), labels), path, **options)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [original_bytes]


def test_invalid_output_path_is_rejected(table_path):
    for path, message in (
        (table_path, "own data"),
        (table_path.parent, "directory"),
        (table_path / "m", "Cannot"),
    ):
        with pytest.raises(BinsumError, match=message):
            train(table_path, path)


@given(st.lists(st.integers(0, 5), min_size=1, max_size=60), st.floats(0.01, 0.99))
def test_hold_out_is_stratified(classes, fraction):
    rows = Rows(np.arange(len(classes))[:, None], np.array(classes))
    training, held_out = hold_out(rows, fraction, classifier=True)
    assert sorted([*training.inputs[:, 0], *held_out.inputs[:, 0]]) == list(range(len(classes)))
    assert set(training.targets) == set(classes)
    assert set(held_out.targets) == {each for each in classes if classes.count(each) > 1}


@pytest.mark.parametrize("labelled", [True, False])
def test_explain_ranks_the_informative_columns_first(table_path, labelled):
    model = train(table_path, hidden=(8,), steps=400).model
    explanation = explain(
        model, table_path if labelled else pd.read_csv(table_path).drop(columns="kind")
    )
    content = json.loads(explanation.to_json())
    fractions = [each["significance"] for each in content["inputs"]]
    assert fractions == sorted(fractions, reverse=True)
    assert sum(fractions) == pytest.approx(1)
    assert content["sufficient"] == [each["name"] for each in content["inputs"][:2]]
    assert set(content["sufficient"]) == {NAMES[1], NAMES[3]}
    assert "2 of 6 inputs are sufficient" in str(explanation)
    assert all(name in str(explanation) for name in NAMES)


def test_explain_finds_dead_and_redundant_neurons():
    random = np.random.default_rng(0)
    network, inputs = make_random_network(random, (5, 6, 1), Relu), random.normal(size=(200, 5))
    first, last = network.steps[0].vertex, network.steps[2].vertex
    first.bias[:] = [-100, 0, 0, 0, 0, 0]
    first.weights[:, 4] = 3 * first.weights[:, 2]
    last.weights[5] = 0
    explanation = explain(Model(network, (5,)), inputs, validation=random.normal(size=(99, 5)))
    assert explanation.dead == ((1, 0), (1, 5))
    assert explanation.redundant in (((1, 2),), ((1, 4),))
    assert "Dead neurons: 0, 5 in layer 1" in str(explanation)


@pytest.mark.parametrize(
    ("sizes", "tangled", "gain"), [((1, 2), False, 1), ((3, 4, 2), True, 1), ((3, 4, 2), False, 0)]
)
def test_explain_accepts_degenerate_models_and_few_rows(sizes, tangled, gain):
    random = np.random.default_rng(0)
    network = make_random_network(random, sizes, with_skips_and_products=tangled)
    network.steps[-1].vertex.weights[:] *= gain
    explanation = explain(Model(network, sizes[:1]), random.normal(size=(20, sizes[0])))
    assert sum(each.significance for each in explanation.inputs) == pytest.approx(gain)
    assert bool(explanation.sufficient) == bool(gain)
    assert explanation.drop.points <= 1


def test_train_replaces_only_its_own_models(tmp_path):
    rows, path = (np.arange(200).reshape(100, 2), np.arange(100) // 50), tmp_path / "model.onnx"
    for _ in range(2):
        train(rows, path, hidden=2, steps=5)
    path.write_text("notes")
    with pytest.raises(BinsumError, match="will not replace"):
        train(rows, path, hidden=2, steps=5)
    assert path.read_text() == "notes"


TRAIN_OPTIONS = [
    {"label": "grade"},
    {"task": "regress"},
    {"hidden": ()},
    {"activation": "tanh"},
    {"quadratic": True},
    {"balance": True},
    {"held_out": 0.3},
    {"steps": 7},
    {"seed": 1},
]
REJECTED_TRAIN_OPTIONS = {
    ("task", "balance"): "--balance",
    ("hidden", "activation"): "--activation",
}


@pytest.fixture(scope="module")
def frame():
    inputs = np.random.default_rng(0).normal(size=(120, 3))
    grades, labels = (inputs[:, 0] > 0.6).astype(int), (inputs[:, 1] > 0.6).astype(int)
    return pd.DataFrame(inputs, columns=list("abc")).assign(grade=grades, label=labels)


@pytest.mark.parametrize(("first", "second"), list(combinations(TRAIN_OPTIONS, 2)), ids=str)
def test_each_train_option_of_a_pair_takes_effect_or_is_rejected(frame, first, second):
    def compute_outputs(options):
        network = train(frame, **{"hidden": 4, "steps": 5, **options}).model.network
        return network(np.eye(4)).tolist()

    if flag := REJECTED_TRAIN_OPTIONS.get((*first, *second)):
        with pytest.raises(BinsumError, match=flag):
            compute_outputs(first | second)
    else:
        assert compute_outputs(first | second) not in map(compute_outputs, (first, second))


@pytest.mark.parametrize("balance", [True, False])
def test_balance_is_rejected_for_an_inferred_regression(frame, balance):
    with pytest.raises(BinsumError, match=r"balance.*regression"):
        train(frame, label="a", balance=balance)


def test_label_must_select_a_column_of_some_dataset(frame, tmp_path):
    table = frame.drop(columns="grade")
    model, inputs = train(table, hidden=4, steps=100).model, table.to_numpy()[:, :3]
    np.save(path := tmp_path / "rows.npy", inputs)
    with pytest.raises(BinsumError, match="--label label has no effect"):
        train(path, label="label")
    with pytest.raises(BinsumError, match="--label label has no effect"):
        explain(model, path, validation=inputs, label="label")
    assert explain(model, path, validation=table, label="label").inputs[0].name == "b"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_drop": -1}, "--max-drop -1.*labels"),
        ({"max_drop": np.nan}, "--max-drop.*nan"),
        ({"seed": -1}, "--seed.*-1"),
        ({"task": "cluster"}, "--task.*cluster"),
        ({"data": None}, "--data"),
    ],
)
def test_explain_rejects_invalid_options(options, message):
    random = np.random.default_rng(0)
    model = Model(make_random_network(random, (3, 4, 2)), (3,))
    with pytest.raises(BinsumError, match=message):
        explain(model, **{"data": random.normal(size=(40, 3)), **options})


def test_each_explain_option_of_a_pair_takes_effect(frame, monkeypatch):
    monkeypatch.setattr(explaining, "RETRAINING_STEPS", 5)
    monkeypatch.setattr(explaining, "CONTROL_STEPS", 5)
    network = make_random_network(np.random.default_rng(0), (3, 2))
    # Two inputs are needed and one is nearly unused, so every result is a retrained network.
    network.steps[0].vertex.weights[:] = [[1, -1], [-1, 1], [1e-3, 0]]
    network.steps[0].vertex.bias[:] = 0
    model = Model(network, (3,))
    table = frame[list("abc")]
    options = {
        "validation": table[:40] * 2,
        "task": "regress",
        "input_mean": [0.5, 0, 0],
        "input_std": [2, 1, 1],
        "max_drop": 1e9,
        "seed": 1,
    }

    @cache
    def explain_with(*names):
        explanation = explain(model, table, **{name: options[name] for name in names})
        return explanation.to_json(), explanation.reduced(np.eye(3)).tolist()

    for pair in combinations(options, 2):
        assert explain_with(*pair) not in map(explain_with, pair), pair
