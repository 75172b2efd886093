"""Validates rows against a model, and determines the meaning of its outputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from binsum.quant.accuracy import score
from binsum.quant.data.classes import get_class_indices, map_classes
from binsum.quant.data.datasets import read_datasets
from binsum.quant.data.normalization import fold_normalization, parse_normalization
from binsum.quant.data.samples import MIN_ROWS, Samples, create_default_names, is_one_hot
from binsum.quant.graph.layers import LayeredNetwork
from binsum.quant.graph.model import Model
from binsum.quant.importers.logits import convert_to_logits, ends_in_sigmoid
from binsum.quant.problem import Problem, Rows
from binsum.support.errors import BinsumError

MAX_SCORED_ROWS = 20_000
IMPORT_CHECK_ROW_COUNT = 64
# Skill runs from 0, at chance, to 1, without a mistake.
MIN_SKILL, WARNING_SKILL = 0.1, 0.3


def load_problem(
    model: Model,
    data: object,
    *,
    test: object = None,
    validation: object = None,
    label: str | None = None,
    input_mean: ArrayLike | None = None,
    input_std: ArrayLike | None = None,
    task: str | None = None,
) -> tuple[Problem, Rows | None, Rows | None]:
    """Return the problem, the test rows and the validation rows.

    Each data set is anything that ``read_data`` takes, or ``None``. ``task`` is ``"classify"`` or
    ``"regress"``; without it the model determines the task, or else the labels do.
    """
    if task not in (None, "classify", "regress"):
        raise BinsumError(f"--task is 'classify' or 'regress', not {task!r}.")
    network = fold_normalization(model.network, model.input_shape, input_mean, input_std)
    first, others, names, notes = read_datasets(
        model, data, (validation, test), label, _get_output_count(network)
    )
    check_import_on_data(model, (first, *others), input_mean, input_std)
    labelled = [each for each in (first, *others) if each and each.labels is not None]

    classifier = model.classifier if task is None else task == "classify"
    if classifier is None:
        classifier = _is_classifier(network, labelled)
        if not labelled:
            interpretation, other = (
                ("class logits", "regress") if classifier else ("a value", "classify")
            )
            notes.append(
                f"With no labels and no softmax, the model's output is read as {interpretation}. "
                f"If that is wrong, use --task {other}."
            )
    if classifier:
        network, logit_notes = convert_to_logits(network)
        predictions = network(labelled[0].inputs).argmax(axis=1) if labelled else np.empty(0)
        classes = map_classes(labelled, _get_output_count(network), model.labels, predictions)
        output_names = classes.names
        notes += [*logit_notes, *classes.notes]
    else:
        header = next((each.label_names for each in labelled if each.label_names), None)
        output_names = header or create_default_names(_get_output_count(network), "y")

    def validate_rows(samples: Samples, option: str) -> Rows:
        if classifier:
            rows = Rows(samples.inputs, get_class_indices(samples, classes))
        else:
            rows = Rows(
                samples.inputs,
                _parse_real_targets(samples, _get_output_count(network), output_names),
            )
        notes.extend(_check_skill(network, rows, option, samples.origin, classifier=classifier))
        return rows

    rows = validate_rows(first, "--data")
    validation_rows, test_rows = (
        None if samples is None else validate_rows(samples, option)
        for samples, option in zip(others, ("--validation", "--test"), strict=True)
    )
    for option, unseen in (("--validation", validation_rows), ("--test", test_rows)):
        if unseen and np.array_equal(unseen.inputs, rows.inputs):
            notes.append(
                f"The rows of {option} are those of --data, so they do not measure generalization."
            )
    problem = Problem(
        network,
        rows,
        classifier,
        names,
        output_names,
        model.input_shape,
        tuple(notes),
        # Rows that are normalized first do not have the type of the model's input.
        input_ranges=model.input_ranges if input_mean is None and input_std is None else (),
        select_last_index=model.select_last_index,
    )
    return problem, test_rows, validation_rows


def check_import_on_data(
    model: Model,
    datasets: Sequence[Samples | None],
    input_mean: ArrayLike | None,
    input_std: ArrayLike | None,
) -> None:
    """Compare the imported network with its source model on evenly spaced rows of ``datasets``."""
    inputs = [samples.inputs for samples in datasets if samples and len(samples.inputs)]
    if model.check_import and inputs:
        row_count = IMPORT_CHECK_ROW_COUNT // len(inputs)
        rows = np.concatenate([each[:: len(each) // row_count + 1] for each in inputs])
        means, deviations = parse_normalization(model.input_shape, input_mean, input_std)
        model.check_import((rows - means) / deviations)


def _get_output_count(network: LayeredNetwork) -> int:
    return len(network.layers[-1].adder.bias)


def _is_classifier(network: LayeredNetwork, labelled: Sequence[Samples]) -> bool:
    labels = labelled[0].labels if labelled else None
    if labels is None:
        return _get_output_count(network) > 1 or ends_in_sigmoid(network)
    if labels.ndim == 2:
        return is_one_hot(labels)
    if labels.dtype.kind == "f" and (labels % 1).any():
        return False
    return _get_output_count(network) > 1 or len(np.unique(labels)) <= 2


def _parse_real_targets(samples: Samples, width: int, names: Sequence[str]) -> NDArray[Any] | None:
    if samples.labels is None:
        return None
    labels = samples.labels.reshape(len(samples.labels), -1)
    if labels.shape[1] != width:
        raise BinsumError(
            f"The model gives {width} values, but {samples.origin} has {labels.shape[1]} a row to "
            "compare them with. Name the target columns with --label, with commas between them."
        )
    header = samples.label_names or ()
    if set(header) == set(names):
        labels = labels[:, [header.index(name) for name in names]]
    try:
        targets = labels.astype(np.float32)
        if not np.isfinite(targets).all():
            raise ValueError("one is NaN or infinite")
    except ValueError as error:
        raise BinsumError(
            f"The model gives real values, but the labels in {samples.origin} are not all numbers "
            f"({error}). Fix them, or name the target column with --label."
        ) from error
    return targets


def _check_skill(
    network: LayeredNetwork, rows: Rows, option: str, origin: str, *, classifier: bool
) -> list[str]:
    """Reject rows on which the float model scores near chance, and return any warnings.

    Warnings are saved in the report, so they name the rows by ``option`` and not by ``origin``.
    """
    targets = rows.targets
    if targets is None or len(rows) < MIN_ROWS or (targets == targets[0]).all():
        return []
    if len(rows) > MAX_SCORED_ROWS:
        # Classes count alike in the score, so rare ones keep all their rows.
        inverse_weights = (
            np.bincount(targets)[targets] * (targets.max() + 1) if classifier else len(rows)
        )
        kept = np.random.default_rng(0).random(len(rows)) * inverse_weights < MAX_SCORED_ROWS
        rows, targets = rows.take(kept), targets[kept]
    with np.errstate(all="ignore"):
        points = score(network(rows.inputs), targets, classifier=classifier, balanced=True)
    chance = 100 / _get_output_count(network) if classifier else 0
    skill = (points - chance) / (100 - chance)
    if skill >= WARNING_SKILL:
        return []
    measured = (
        f"its class-balanced accuracy is {points:.1f}%, and guessing gives {chance:.1f}%"
        if classifier
        else f"its R^2 is {points / 100:.3g}, and a constant gives 0"
    )
    causes = (
        "Likely causes: training scaled the inputs or targets and these rows are raw (give "
        "--input-mean and --input-std), or the reverse; the columns are in another order; the "
        "labels are in another column (give --label) or are numbered differently."
    )
    if skill >= MIN_SKILL:
        return [f"The float model does poorly on the rows of {option}: {measured}. {causes}"]
    raise BinsumError(
        f"The float model itself scores near chance on {origin}: {measured}. {causes} If the "
        "model really is this weak, give the rows without labels."
    )
