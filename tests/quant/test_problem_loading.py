import numpy as np
import pandas as pd
import pytest

from binsum.quant.data.normalization import fold_normalization
from binsum.quant.graph.activations import Relu, Sigmoid
from binsum.quant.graph.layers import Layer, LayeredNetwork
from binsum.quant.graph.model import Model
from binsum.quant.graph.vertices import Adder, Products
from binsum.quant.problem_loading import load_problem
from binsum.support.errors import BinsumError

ROWS = np.random.default_rng(0).normal(size=(300, 4)).astype(np.float32)
CLASSES = ROWS[:, :3].argmax(axis=1)


def make_selection_model(outputs, *, sigmoid=False, shape=(4,), **attributes):
    """A model whose outputs are its first inputs."""

    def make_adder(inputs):
        return Adder(np.eye(inputs, outputs, dtype=np.float32), np.zeros(outputs, np.float32))

    layers = [Layer((0,), make_adder(4), Sigmoid() if sigmoid else None)]
    layers += [Layer((1,), make_adder(outputs), None)] * sigmoid
    return Model(LayeredNetwork(4, layers), shape, **attributes)


@pytest.mark.parametrize(
    "names",
    [
        (0, 1, 2),
        (1, 2, 3),
        (0.0, 1.0, 2.0),
        (2, 10, 30),
        (-3, -1, 5),
        ("cat", "dog", "emu"),
        ("low", "medium", "high"),
    ],
)
@pytest.mark.parametrize("absent", [None, 0, 1, 2])
def test_labels_find_their_outputs(names, absent):
    kept = np.not_equal(CLASSES, absent)
    problem, _, _ = load_problem(
        make_selection_model(3), (ROWS[kept], np.array(names)[CLASSES[kept]])
    )
    assert problem.classifier
    assert np.array_equal(problem.rows.targets, CLASSES[kept])
    for index in {0, 1, 2} - {absent}:
        assert problem.output_names[index] == str(names[index]).removesuffix(".0")


def test_one_label_spelled_in_two_ways_is_one_class():
    plain, other = np.array(["1", "True", "caf\u00e9"]), np.array(["1.0", "TRUE", "cafe\u0301"])
    labels = np.where(np.arange(300) % 2, plain[CLASSES], other[CLASSES])
    problem, _, _ = load_problem(make_selection_model(3), (ROWS, labels))
    assert problem.output_names == tuple(plain)
    assert np.array_equal(problem.rows.targets, CLASSES)


def test_one_hot_labels_name_the_outputs_and_follow_their_header():
    frame = pd.DataFrame(np.c_[ROWS, np.eye(3)[CLASSES]], columns=list("abcdpqr"))
    problem, test, validation = load_problem(
        make_selection_model(3), frame, test=frame[list("dcbarpq")]
    )
    assert (problem.input_names, problem.output_names) == (tuple("abcd"), tuple("pqr"))
    assert np.array_equal(test.inputs, ROWS)
    assert np.array_equal(test.targets, CLASSES)
    assert validation is None


def test_the_models_own_labels_and_names_come_first():
    model = make_selection_model(
        3, classifier=True, labels=("z", "y", "x"), input_names=tuple("abcd")
    )
    frame = pd.DataFrame(ROWS, columns=list("abcd")).assign(label=np.array(list("zyx"))[CLASSES])
    problem, _, validation = load_problem(
        model, frame[["label", *"dcba"]], validation=(ROWS, CLASSES)
    )
    assert np.array_equal(problem.rows.inputs, ROWS)
    assert np.array_equal(problem.rows.targets, CLASSES)
    assert np.array_equal(validation.targets, CLASSES)
    with pytest.raises(BinsumError, match="'w' is none of the model's classes"):
        load_problem(model, frame.replace("x", "w"))


@pytest.mark.parametrize("sigmoid", [False, True])
@pytest.mark.parametrize("names", [(0, 1), (-1, 1), (False, True), ("ok", "fault")])
def test_one_logit_becomes_two(sigmoid, names):
    positive = (ROWS[:, 0] > 0).astype(int)
    problem, _, _ = load_problem(
        make_selection_model(1, sigmoid=sigmoid), (ROWS, np.array(names)[positive])
    )
    assert np.array_equal(problem.network(ROWS), np.c_[np.zeros(300), ROWS[:, 0]])
    assert np.array_equal(problem.rows.targets, positive)
    assert problem.output_names == tuple(map(str, names))


@pytest.mark.parametrize("targets", [ROWS[:, 0], np.rint(ROWS[:, 0]).astype(int), ROWS[:, :2]])
def test_real_targets_make_a_regression(targets):
    problem, _, _ = load_problem(make_selection_model(targets.ndim), (ROWS, targets))
    assert not problem.classifier
    assert np.array_equal(problem.rows.targets, targets.reshape(300, -1))


def test_a_regression_keeps_its_final_sigmoid():
    model = make_selection_model(1, sigmoid=True)
    problem, _, _ = load_problem(model, (ROWS, model.network(ROWS)))
    assert isinstance(problem.network.layers[0].activation, Sigmoid)


@pytest.mark.parametrize(
    ("model", "classifier", "other"),
    [
        (make_selection_model(3), True, "regress"),
        (make_selection_model(1), False, "classify"),
        (make_selection_model(1, sigmoid=True), True, "regress"),
    ],
)
def test_without_labels_the_reading_is_stated_and_can_be_overruled(model, classifier, other):
    problem, _, _ = load_problem(model, ROWS)
    assert problem.classifier == classifier
    assert any(f"--task {other}" in note for note in problem.notes)
    assert load_problem(model, ROWS, task=other)[0].classifier != classifier


def test_raw_rows_score_at_chance_until_the_normalization_is_given():
    mean, deviation = np.array([100, 0, 50, 7]), np.array([2, 1, 5, 1])
    data = ROWS * deviation + mean, CLASSES
    with pytest.raises(BinsumError, match=r"float model itself scores near chance.*--input-mean"):
        load_problem(make_selection_model(3), data)
    problem, _, _ = load_problem(
        make_selection_model(3), data, input_mean=mean, input_std="2,1,5,1"
    )
    np.testing.assert_allclose(problem.network(data[0]), ROWS[:, :3], atol=1e-5)


def test_a_rare_class_is_no_excuse_and_no_fault():
    rows = np.random.default_rng(0).normal(size=(50_000, 4)).astype(np.float32) - 2.3
    labels = rows[:, 0] > 0
    assert (
        load_problem(make_selection_model(1), (rows, labels))[0].rows.targets.sum() == labels.sum()
    )
    with pytest.raises(BinsumError, match="near chance"):
        load_problem(make_selection_model(1), (rows - 10, labels))


@pytest.mark.parametrize(("shape", "spread"), [((3, 2), np.repeat), ((2, 3), np.tile)])
def test_normalization_per_channel_reaches_skips_and_products(shape, spread):
    random = np.random.default_rng(0)

    def make_adder(inputs):
        return Adder(random.normal(size=(inputs, 2)), random.normal(size=2))

    last = Layer((0, 1), make_adder(11), None, Products([0, 1, 5], [0, 7, 2]))
    network = LayeredNetwork(6, [Layer((0,), make_adder(6), Relu()), last])
    rows, mean, deviation = random.normal(size=(9, 6)), [1, 2, 3], [4, 5, 6]
    expected = network((rows - spread(mean, 2)) / spread(deviation, 2))
    folded = fold_normalization(network, shape, mean, deviation)
    np.testing.assert_allclose(folded(rows), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (make_selection_model(3), ROWS[:19], {}, "only 19 rows.*at least 20"),
        (make_selection_model(3), ROWS, {"test": ROWS[:, :3]}, "3 values.*takes 4"),
        (make_selection_model(3), ROWS, {"task": "sort"}, "--task"),
        (make_selection_model(3), ROWS, {"input_std": 0}, "above 0"),
        (make_selection_model(3), ROWS, {"input_mean": "a lot"}, "takes numbers"),
        (make_selection_model(3), ROWS, {"input_mean": [1, 2, 3]}, "3 values.*4 inputs"),
        (make_selection_model(3), (ROWS, np.arange(300) % 5), {}, "5 different labels.*3 classes"),
        (make_selection_model(3), (ROWS, np.resize(["a", "b"], 300)), {}, "not clear which"),
        (make_selection_model(3), (ROWS, np.resize(["a", "b", "c"], 300)), {}, "near chance"),
        (make_selection_model(3), (ROWS, (CLASSES + 1) % 3), {}, "numbered differently"),
        (make_selection_model(3), (ROWS, CLASSES), {"test": (ROWS[::-1], CLASSES)}, "near chance"),
        (make_selection_model(3), (ROWS, ROWS[:, 0]), {}, "gives 3 values.*has 1"),
        (make_selection_model(1), (ROWS, ROWS[:, 0] + 100), {}, r"near chance.*R\^2"),
        (make_selection_model(1), (ROWS, np.resize(list("abc"), 300)), {}, "not all numbers"),
        (make_selection_model(3, classifier=True), (ROWS, ROWS[:, :3]), {}, "one-hot"),
    ],
)
def test_invalid_inputs_are_rejected(model, data, options, message):
    with pytest.raises(BinsumError, match=message):
        load_problem(model, data, **options)


def test_images_in_the_other_channel_order_are_rejected():
    layer = Layer((0,), Adder(np.ones((12, 2), np.float32), np.zeros(2, np.float32)), None)
    model, images = Model(LayeredNetwork(12, [layer]), (3, 2, 2)), np.zeros((20, 3, 2, 2), np.uint8)
    assert np.shares_memory(load_problem(model, images)[0].rows.inputs, images)
    with pytest.raises(BinsumError, match=r"\(2, 2, 3\).*\(3, 2, 2\)"):
        load_problem(model, images.transpose(0, 2, 3, 1))


def test_notes_name_a_dataset_by_its_option_and_not_by_its_path(tmp_path):
    labels = np.where(np.arange(300) % 5, np.random.default_rng(1).integers(3, size=300), CLASSES)
    path = tmp_path / "private.csv"
    pd.DataFrame(ROWS, columns=list("abcd")).assign(label=labels).to_csv(path, index=False)
    problem, *_ = load_problem(make_selection_model(3), (ROWS, CLASSES), test=path)
    (note,) = (note for note in problem.notes if "poorly" in note)
    assert "--test" in note
    assert "private" not in note
