"""The ``train`` command: trains a network on labelled rows and exports it as ONNX."""

import os
import tempfile
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binsum.option_values import Task
from binsum.quant.accuracy import score
from binsum.quant.data.cells import normalize_name
from binsum.quant.data.classes import find_distinct_labels
from binsum.quant.data.reading import read_data
from binsum.quant.data.samples import (
    Samples,
    check_finite,
    create_default_names,
    has_few_integer_values,
    is_one_hot,
)
from binsum.quant.exporting import export_onnx, is_exported
from binsum.quant.graph.dual_graph import Network
from binsum.quant.graph.model import Model
from binsum.quant.problem import Rows
from binsum.quant.splitting import hold_out
from binsum.quant.training import ActivationName, fit
from binsum.support.choices import check_choice
from binsum.support.errors import BinsumError
from binsum.support.progress import emit_heartbeat, log_info, show_progress

MAX_CLASSES = 2_000
# The default is to balance if the rarest class has less than this fraction of the commonest's rows.
IMBALANCE_RATIO = 0.1


@dataclass(frozen=True)
class TrainingResult:
    """A trained model, its path, and its scores on the held-out rows.

    A score is the accuracy in percent, or 100 times R^2. Only a classifier has a ``balanced`` one.
    """

    model: Model
    path: Path | None
    held_out_rows: int
    score: float
    balanced: float | None

    def __str__(self) -> str:
        rows = f"on {self.held_out_rows:,} held-out rows"
        if self.balanced is None:
            return f"R^2 {rows}: {self.score / 100:.4f}"
        return f"Accuracy {rows}: {self.score:.2f}% (class-balanced {self.balanced:.2f}%)"


@emit_heartbeat()
def train(
    data: object,
    output: str | os.PathLike[str] | None = None,
    *,
    label: str | None = None,
    task: Task | None = None,
    hidden: int | Sequence[int] = (64, 32),
    activation: ActivationName = "relu",
    quadratic: bool = False,
    balance: bool | None = None,
    held_out: float = 0.1,
    steps: int | None = None,
    seed: int = 0,
) -> TrainingResult:
    """Train a network on a table, an ``.npz`` file or an ``(x, y)`` pair, and write it as ONNX.

    ``task`` is inferred from the labels by default. ``balance`` weights all classes equally, which
    is the default if one class is ten times rarer than another. The fraction ``held_out`` of the
    rows is used only for scoring. The other options are those of ``binsum.quant.training.fit``.
    """
    if seed < 0:
        raise BinsumError(f"--seed must not be negative, got {seed}.")
    if task is not None:
        check_choice("task", task, Task)
    hidden_sizes = (hidden,) if isinstance(hidden, int) else tuple(hidden)
    if not hidden_sizes and activation != "relu":
        raise BinsumError(
            f"--activation {activation} has no effect without a hidden layer. Omit it, or set "
            "--hidden."
        )
    path = None if output is None else _validate_output_path(Path(output), data)
    samples = read_data(data, input_count=None, label=label)
    if samples.labels is None:
        raise BinsumError(
            f"There are no labels in {samples.origin}. Name their column with --label, or save "
            "them as the array y beside x."
        )
    samples.check_row_count()
    is_classifier = (task or _infer_task(samples.labels)) == "classify"
    if balance is not None and not is_classifier:
        raise BinsumError(
            f"--{'' if balance else 'no-'}balance has no effect on a regression. Omit it, or use "
            "--task classify."
        )
    class_names, targets = (
        _encode_classes(samples, samples.labels) if is_classifier else (None, _get_targets(samples))
    )
    training_rows, test_rows = hold_out(
        Rows(samples.inputs, targets), held_out, classifier=is_classifier, seed=seed
    )
    if is_classifier and balance is None:
        counts = np.bincount(targets.astype(np.intp))
        if balance := bool(counts[counts > 0].min() < IMBALANCE_RATIO * counts.max()):
            log_info("The classes are imbalanced, so they are weighted equally (see --no-balance).")
    kind = f"a classifier of {len(class_names)} classes" if class_names else "a regression"
    with show_progress(f"Training {kind} on {len(training_rows):,} rows", 1) as advance:
        reported_fraction = 0.0

        def report_progress(fraction: float, network: Network) -> None:
            nonlocal reported_fraction
            advance(fraction - reported_fraction)
            reported_fraction = fraction

        network = fit(
            training_rows,
            classifier=is_classifier,
            hidden=hidden_sizes,
            activation=activation,
            quadratic=quadratic,
            balance=bool(balance),
            steps=steps,
            seed=seed,
            stop=report_progress,
        )
    model = Model(network, (network.inputs,), is_classifier, class_names, samples.input_names)
    if path:
        _write_atomically(path, export_onnx(model).SerializeToString())
    outputs, expected = network(test_rows.inputs), np.asarray(test_rows.targets)
    overall, balanced = (
        score(outputs, expected, classifier=is_classifier, balanced=each) for each in (False, True)
    )
    return TrainingResult(model, path, len(test_rows), overall, balanced if is_classifier else None)


def _infer_task(labels: NDArray[Any]) -> Task:
    if labels.ndim == 2:
        return "classify" if is_one_hot(labels) else "regress"
    if labels.dtype.kind not in "iuf" or has_few_integer_values(labels):
        return "classify"
    values = np.unique(labels).astype(float)
    if values[0] in (0, 1) and (np.diff(values) == 1).all():
        raise BinsumError(
            f"The labels are the integers from {values[0]:.0f} to {values[-1]:.0f}, which may be "
            "classes or regression targets. Set --task classify or --task regress."
        )
    return "regress"


def _encode_classes(
    samples: Samples, labels: NDArray[Any]
) -> tuple[tuple[str, ...], NDArray[np.intp]]:
    """Return the class names, and each row's class index."""
    if labels.ndim == 1:
        distinct, indices = find_distinct_labels(labels)
        names = tuple(dict.fromkeys(distinct))
        _check_label_spelling(names, samples.origin)
        indices_by_name = {name: index for index, name in enumerate(names)}
        classes = np.array([indices_by_name[name] for name in distinct], np.intp)[indices]
    elif is_one_hot(labels):
        names = samples.label_names or create_default_names(labels.shape[1], "")
        classes = labels.argmax(axis=1)
    else:
        raise BinsumError(
            "Several label columns must be a one-hot code. Provide one class per row."
        )
    counts = np.bincount(classes, minlength=len(names))
    if np.count_nonzero(counts) < 2:
        raise BinsumError(f"Every row has the label {names[classes[0]]!r}. Check --label.")
    if len(names) > min(MAX_CLASSES, len(labels) / 2):
        raise BinsumError(
            f"There are {len(names):,} different labels in {len(labels):,} rows. A classifier "
            f"takes up to {MAX_CLASSES:,}, with two rows for each on average. Check --label, or "
            "use --task regress for real values."
        )
    if not counts.all():
        raise BinsumError(f"No row has the class {names[counts.argmin()]!r}. Remove its column.")
    return names, classes


def _check_label_spelling(names: Sequence[str], origin: str) -> None:
    """Reject two labels that differ only in case, spacing, character width or a final period."""
    names_by_key: dict[str, str] = {}
    for name in names:
        key = normalize_name(unicodedata.normalize("NFKC", name)).removesuffix(".")
        # In character recognition, "A" and "a" are different classes.
        if len(name) > 1 and names_by_key.setdefault(key, name) != name:
            raise BinsumError(
                f"{origin} has the labels {names_by_key[key]!r} and {name!r}. Use one spelling if "
                "they are one class, or clearly different names if they are two."
            )


def _get_targets(samples: Samples) -> NDArray[np.float64]:
    try:
        values = np.asarray(samples.labels).astype(float).reshape(len(samples.inputs), -1)
    except ValueError as error:
        raise BinsumError(
            f"The labels in {samples.origin} are not all numbers ({error}). Correct them, or use "
            "--task classify."
        ) from error
    check_finite(values, samples.origin, samples.label_names)
    if (values == values[0]).all():
        raise BinsumError(f"Every row of {samples.origin} has the same target. Check --label.")
    return values


def _validate_output_path(path: Path, data: object) -> Path:
    """Reject, before training starts, a ``path`` that cannot or must not be written."""
    if path.is_dir():
        raise BinsumError(f"{path} is a directory. Pass a file name, such as model.onnx.")
    if isinstance(data, str | os.PathLike) and Path(data).resolve() == path.resolve():
        raise BinsumError(f"The model would replace its own data, {path}. Choose another name.")
    if path.exists() and not is_exported(path):
        raise BinsumError(
            f"binsum did not write {path}, and will not replace it. Choose another name."
        )
    _write_atomically(path, None)
    return path


def _write_atomically(path: Path, content: bytes | None) -> None:
    """Replace ``path`` atomically. Without ``content``, only check that it is writable."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".binsum-", dir=path.parent) as directory:
            if content is not None:
                (temporary_path := Path(directory, path.name)).write_bytes(content)
                temporary_path.replace(path)
    except OSError as error:
        raise BinsumError(f"Cannot write {path}: {error.strerror}. Choose another -o.") from error
