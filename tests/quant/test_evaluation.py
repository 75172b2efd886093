"""The evaluator, the leakage bias, teacher selection and the distillation dataset."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.special import expit

from binsum.quant.acceptance import create_acceptance_tests, create_leakage_estimate
from binsum.quant.accuracy import score
from binsum.quant.distillation.augmentation import Augmentation
from binsum.quant.distillation.dataset import create_dataset
from binsum.quant.evaluation.evaluator import Evaluator
from binsum.quant.evaluation.leakage import fit_calibration_temperature
from binsum.quant.images import ImageShape, detect_image_layout, warp_images
from binsum.quant.methods.teachers import select_teacher
from binsum.quant.problem import Rows
from binsum.quant.training import BATCH_ROWS, fit
from tests.problems import blobs, create_problem, create_test_context


def create_noisy_rows(count, seed):
    """Return rows with many uninformative columns, which a network can memorize."""
    rows = blobs(count, seed)
    noise = np.random.default_rng(seed).integers(0, 256, (count, 30), np.uint8)
    return Rows(np.hstack([rows.inputs, noise]), rows.targets)


def create_leakage(network, rows):
    context = create_test_context(create_problem(network, rows, classifier=True))
    return context, create_leakage_estimate(context)


def estimate_bias(network, rows):
    _, leakage = create_leakage(network, rows)
    return leakage.estimate_bias(leakage.validation, leakage.training_evaluator)[0]


def measure_gap(network, seen, unseen):
    first, second = (
        score(network(rows.inputs), rows.targets, classifier=True) for rows in (seen, unseen)
    )
    return first - second


@pytest.mark.parametrize("seen", [True, False])
def test_only_a_model_trained_on_the_rows_has_a_leakage_bias(seen):
    trained, unseen_rows = create_noisy_rows(4000, 0), create_noisy_rows(4000, 1)
    network = fit(trained, classifier=True, hidden=(24,), steps=1200)
    true_bias = measure_gap(network, trained, unseen_rows)
    bias = estimate_bias(network, trained if seen else unseen_rows)
    assert true_bias > 2
    assert true_bias / 3 < bias < true_bias + 1 if seen else bias == 0


@pytest.mark.parametrize("seen", [True, False])
def test_a_few_unseen_rows_in_a_large_set_do_not_hide_the_bias(monkeypatch, seen):
    monkeypatch.setattr("binsum.quant.evaluation.leakage.LARGE_ROW_COUNT", 1000)
    rows, unseen_rows = create_noisy_rows(3150, 0), create_noisy_rows(4000, 1)
    network = fit(rows.take(slice(1500)), classifier=True, hidden=(48,), steps=3000, noise=0)
    given = rows.take(slice(1650) if seen else slice(1500, None))
    expected = pytest.approx(measure_gap(network, given, unseen_rows), rel=0.4) if seen else 0
    assert estimate_bias(network, given) == expected


@pytest.mark.parametrize(("trained_count", "is_discounted"), [(300, True), (6000, False)])
def test_only_a_model_that_overfits_the_given_rows_is_discounted(trained_count, is_discounted):
    rows = create_noisy_rows(trained_count, 0)
    network = fit(rows, classifier=True, hidden=(48,), steps=1500, noise=0)
    _, leakage = create_leakage(network, rows.take(slice(300)))
    assert leakage.counted_fraction < 0.6 if is_discounted else leakage.counted_fraction == 1


def test_the_estimated_drop_is_nearer_to_that_on_new_rows_than_the_measured_one():
    rows, new_rows = create_noisy_rows(600, 0), create_noisy_rows(20_000, 1)
    network = fit(rows, classifier=True, hidden=(48,), steps=1500, noise=0)
    context, leakage = create_leakage(network, rows)
    smaller = fit(context.data.training, classifier=True, hidden=(8,), steps=300)
    true_drop = context.create_evaluator(new_rows).evaluate_model(smaller).points
    estimate = create_acceptance_tests(context, None, leakage).estimate_drop(smaller).points
    assert true_drop < estimate < context.validation_evaluator.evaluate_model(smaller).points / 2


def test_a_loss_that_the_shadow_models_confirm_is_not_discounted_as_overfitting():
    rows = create_noisy_rows(600, 0)
    network = fit(rows, classifier=True, hidden=(48,), steps=1500, noise=0)
    context, leakage = create_leakage(network, rows)
    tests = create_acceptance_tests(context, None, leakage)

    def ignore_two_inputs(inputs):
        return network(np.where(np.arange(36) < 2, 128, inputs))

    raw_drop = tests.clean.evaluate_model(ignore_two_inputs).points
    assert tests.counted_fraction < 0.5 < tests.estimate_drop(ignore_two_inputs).points / raw_drop


@pytest.mark.parametrize("temperature", [0.6, 1, 4])
def test_the_calibration_temperature_is_recovered(temperature):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, 20_000)
    labels = (rng.random(20_000) < expit(logits)).astype(int)
    fitted = fit_calibration_temperature(np.outer(temperature * logits, [0, 1]), labels)
    assert fitted == pytest.approx(temperature, rel=0.05)


def test_augmented_rows_get_the_targets_of_the_teacher_or_the_source():
    augmentations = [
        Augmentation(slice(0, 20), lambda rows, _rng: rows + 1),
        Augmentation(slice(10, 20), lambda rows, _rng: rows + 1),
        Augmentation(slice(20, 25), lambda rows, _rng: rows + 3, is_labeled_by_source=True),
    ]
    rows = Rows(np.ones((50, 1)), np.zeros((50, 1)))
    dataset = create_dataset(
        np.square,
        np.sqrt,
        rows,
        augmentations,
        np.negative,
        classifier=False,
        batch_count=2,
        seed=0,
    )
    assert len(dataset.batches) == 2
    for inputs, targets in dataset.batches:
        counts = [10, 10, 5, BATCH_ROWS - 25]
        np.testing.assert_array_equal(inputs.ravel(), np.repeat([-2, -3, -4, -1], counts))
        np.testing.assert_allclose(targets.ravel(), np.repeat([4, 9, 2, 0.7], counts))


def test_a_constant_output_has_a_large_drop_despite_class_imbalance():
    rows = blobs(5000, shares=(99, 1))
    evaluator = Evaluator(rows, np.eye(2)[rows.targets], classifier=True)
    assert evaluator.measure_drop(np.tile([1.0, 0], (5000, 1))).points == pytest.approx(50)


def test_the_standard_error_of_an_efficiency_includes_that_of_its_threshold():
    rng, classes, drops = np.random.default_rng(0), np.repeat([0, 1], [500, 5000]), []
    for _ in range(60):
        before = np.outer(2 * classes + rng.normal(size=5500), [0, 1])
        evaluator = Evaluator(Rows(before, classes), before, classifier=True, false_positives=0.02)
        drops.append(evaluator.measure_drop(before + rng.normal(0, 0.4, before.shape)))
    points, errors, _ = np.array(drops).T
    assert errors.mean() == pytest.approx(points.std(), rel=0.35)


@pytest.mark.parametrize(
    ("steps", "row_count", "max_disagreement", "is_replaced"),
    [
        (15, 4000, None, True),
        (600, 4000, None, False),
        (15, 1000, None, False),
        (15, 4000, 5, False),
    ],
)
def test_an_auxiliary_teacher_is_selected_only_if_labels_show_that_it_is_better(
    steps, row_count, max_disagreement, is_replaced
):
    network = fit(rows := blobs(row_count), classifier=True, hidden=(8,), steps=steps)
    problem = create_problem(network, rows, classifier=True)
    context = create_test_context(problem, max_disagreement=max_disagreement)
    assert (select_teacher(context, None).network is not network) == is_replaced


@pytest.mark.parametrize("layout", [(1, 12, 9, 1), (3, 8, 8, 1), (1, 8, 10, 3)])
def test_images_are_recognized_and_shuffled_columns_are_not(layout):
    rng = np.random.default_rng(0)
    gray = gaussian_filter(rng.normal(size=(300, 1, *layout[1:3], 1)), (0, 0, 1.2, 1.2, 0))
    rows = (gray + 0.03 * rng.normal(size=(300, *layout))).reshape(300, -1)
    assert detect_image_layout(rows) == ImageShape(*layout)
    assert detect_image_layout(rows[:, rng.permutation(rows.shape[1])]) is None
    assert detect_image_layout(rng.normal(size=rows.shape).cumsum(axis=1)) is None
    warped = warp_images(rows, ImageShape(*layout), 0.4, rng)
    assert 0 < np.std(warped - rows) < rows.std() / 2
    np.testing.assert_allclose(warp_images(rows, ImageShape(*layout), 0, rng), rows, atol=1e-6)
