"""Maps labels to the output indices of a classifier."""

import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binsum.quant.data.samples import Samples, is_one_hot
from binsum.support.errors import BinsumError

MAX_LISTED_LABELS = 12


class ClassMapping(NamedTuple):
    """The name of each output, and the output index of each normalized label."""

    names: tuple[str, ...]
    output_indices: dict[str, int]
    notes: tuple[str, ...] = ()


def normalize_label(label: object) -> str:
    """Return one string for 1, 1.0, "1" and "01", and one for True and "TRUE"."""
    text = unicodedata.normalize("NFC", str(label).strip())
    if text.lower() in ("true", "false"):
        return text.capitalize()
    try:
        number = float(text)
    except ValueError:
        return text
    return str(int(number)) if number.is_integer() and abs(number) < 2**53 else text


def _is_integer(label: str) -> bool:
    return label.removeprefix("-").isdecimal()


def find_distinct_labels(labels: NDArray[Any]) -> tuple[list[str], NDArray[np.intp]]:
    """Return the normalized form of each distinct label, and each row's index into that list."""
    values, indices = np.unique(labels, return_inverse=True)
    return [normalize_label(value) for value in values.tolist()], indices


def get_class_indices(samples: Samples, mapping: ClassMapping) -> NDArray[np.intp] | None:
    """Return the output index of each row's label."""
    labels, names = samples.labels, mapping.names
    if labels is None:
        return None
    if labels.ndim == 1:
        distinct, indices = find_distinct_labels(labels)
        return np.array([mapping.output_indices[label] for label in distinct], np.intp)[indices]
    if labels.shape[1] != len(names) or not is_one_hot(labels):
        raise BinsumError(
            f"The {labels.shape[1]} label columns of {samples.origin} are not a one-hot code of "
            f"the model's {len(names)} classes. Provide one class per row, or use --task regress "
            "if they are regression targets."
        )
    header = samples.label_names or ()
    order = [names.index(name) for name in header] if set(header) == set(names) else None
    columns: NDArray[np.intp] = labels.argmax(axis=1)
    return columns if order is None else np.array(order, np.intp)[columns]


def map_classes(
    datasets: Sequence[Samples],
    class_count: int,
    model_labels: Sequence[str] | None,
    predictions: NDArray[Any],
) -> ClassMapping:
    """Map the labels of ``datasets`` to ``class_count`` outputs, named ``model_labels`` if known.

    ``predictions`` are the float model's class indices for the first dataset. They decide the
    order where the labels alone do not.
    """
    if model_labels:
        return _map_model_labels(tuple(model_labels), datasets, class_count)
    vectors = [x.labels for x in datasets if x.labels is not None and x.labels.ndim == 1]
    observed = {label for labels in vectors for label in find_distinct_labels(labels)[0]}
    are_integers = all(map(_is_integer, observed))
    ordered = sorted(observed, key=int) if are_integers else sorted(observed)
    listed = ", ".join(map(repr, ordered[:MAX_LISTED_LABELS]))
    listed += ", ..." * (len(ordered) > MAX_LISTED_LABELS)
    if len(observed) > class_count:
        raise BinsumError(
            f"The data have {len(observed)} different labels ({listed}), but the model has "
            f"{class_count} classes. Check their spelling and --label, or use --task regress for "
            "real values."
        )
    zero_based, one_based = ([str(first + i) for i in range(class_count)] for first in (0, 1))
    if not observed:
        header = next((samples.label_names for samples in datasets if samples.label_names), ())
        return _create_mapping(header if len(header) == class_count else zero_based)

    # The confusion matrix, with one row per label, normalized to sum to 1.
    confusion = np.zeros((len(ordered), class_count))
    if vectors[0] is datasets[0].labels:
        distinct, indices = find_distinct_labels(vectors[0])
        rows = np.array([ordered.index(label) for label in distinct])[indices]
        np.add.at(confusion, (rows, predictions), 1 / np.bincount(rows)[rows])

    def compute_mean_recall(names: Sequence[str]) -> float:
        total = sum(confusion[row, names.index(label)] for row, label in enumerate(ordered))
        return float(total / max(int(confusion.any(axis=1).sum()), 1))

    candidates = [
        names
        for names in (zero_based, one_based, ordered)
        if observed <= set(names) and len(names) == class_count
    ]
    conventional = max(candidates, key=compute_mean_recall, default=None)
    # Integers define their own order. Text labels do not, so the predictions may override it.
    if conventional is None or not are_integers:
        from scipy.optimize import linear_sum_assignment

        matched = [f"class {index}" for index in range(class_count)]
        for row, index in zip(*linear_sum_assignment(confusion, maximize=True), strict=True):
            matched[index] = ordered[row]
        # A label without rows can be assigned only if exactly one output remains.
        unseen_count = np.count_nonzero(~confusion.any(axis=1))
        is_determined = unseen_count == 0 or (unseen_count == 1 and len(observed) == class_count)
        recall = compute_mean_recall(matched)
        is_reliable = is_determined and recall > (1 + 1 / class_count) / 2
        if is_reliable and (conventional is None or recall > compute_mean_recall(conventional)):
            note = f"The float model's predictions give the class order: {', '.join(matched)}."
            return _create_mapping(matched)._replace(notes=(note,))
    if conventional is None:
        raise BinsumError(
            f"It is not clear which of the model's {class_count} classes the labels {listed} "
            f"denote. Write them as 0 to {class_count - 1}, in the order of the model's outputs."
        )
    return _create_mapping(conventional)


def _create_mapping(names: Sequence[str]) -> ClassMapping:
    indices = {normalize_label(name): index for index, name in enumerate(names)}
    return ClassMapping(tuple(names), indices)


def _map_model_labels(
    names: tuple[str, ...], datasets: Sequence[Samples], class_count: int
) -> ClassMapping:
    if len(names) != class_count:
        raise BinsumError(
            f"The model lists {len(names)} classes for {class_count} outputs. Export it again."
        )
    mapping = _create_mapping(names)
    if not any(map(_is_integer, mapping.output_indices)):
        mapping.output_indices.update({str(index): index for index in range(class_count)})
    for samples in datasets:
        if samples.labels is None or samples.labels.ndim != 1:
            continue
        if unknown := sorted(
            set(find_distinct_labels(samples.labels)[0]) - set(mapping.output_indices)
        ):
            raise BinsumError(
                f"In {samples.origin}, the label {unknown[0]!r} is none of the model's classes, "
                f"which are {', '.join(map(repr, names))}. Use the labels of the training data."
            )
    return mapping
