"""The distillation dataset: real and synthetic rows with the teacher's soft targets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binsum.quant.distillation.augmentation import Augmentation
from binsum.quant.evaluation.evaluator import Predictor
from binsum.quant.graph.dual_graph import Floats
from binsum.quant.graph.losses import CrossEntropy, Loss, RelativeError, softmax
from binsum.quant.problem import Rows
from binsum.quant.training import BATCH_ROWS

MAX_DATASET_BYTES = 700 << 20
# A real row's target is the teacher's output, moved this far toward the row's label.
LABEL_WEIGHT = 0.3
MAX_SAMPLING_WEIGHT = 60

# Encoded inputs and their targets.
type Batch = tuple[Floats, Floats]


@dataclass(frozen=True)
class DistillationDataset:
    """Batches that are encoded in advance, so that a training step spends no time on them."""

    batches: Sequence[Batch]
    loss: Loss

    def sample_batches(self, count: int, rng: np.random.Generator) -> Batch:
        """Return the concatenation of up to ``count`` random batches."""
        selected = [self.batches[index] for index in rng.permutation(len(self.batches))[:count]]
        signals, targets = (np.concatenate(arrays) for arrays in zip(*selected, strict=True))
        return signals, targets

    def iterate_batches(self, rng: np.random.Generator) -> Iterator[Batch]:
        """Yield batches indefinitely, reshuffled for each epoch."""
        while True:
            yield from map(self.batches.__getitem__, rng.permutation(len(self.batches)).tolist())


def create_dataset(
    teacher: Predictor,
    source: Predictor,
    rows: Rows,
    augmentations: Sequence[Augmentation],
    encode_inputs: Callable[[Floats], NDArray[Any]],
    *,
    classifier: bool,
    batch_count: int,
    batch_size: int = BATCH_ROWS,
    seed: int,
) -> DistillationDataset:
    """Draw up to ``batch_count * BATCH_ROWS`` rows, and split them into batches of ``batch_size``.

    The ``augmentations`` change slices of every ``BATCH_ROWS`` rows, and ``teacher`` or ``source``
    alone labels those. ``encode_inputs`` converts real-valued rows to the trained model's inputs.
    """
    rng, inputs = np.random.default_rng(seed), rows.inputs

    def predict_targets(inputs: Floats, model: Predictor = teacher) -> Floats:
        outputs = model(inputs).astype(np.float32)
        return softmax(outputs) if classifier else outputs

    targets = predict_targets(inputs)
    weights = _compute_sampling_weights(targets) if classifier else np.ones(len(rows))
    if rows.targets is not None:
        labels = np.eye(targets.shape[1], dtype=bool)[rows.targets] if classifier else rows.targets
        targets += LABEL_WEIGHT * (labels - targets)
    row_bytes = encode_inputs(inputs[:1].astype(np.float32)).nbytes + targets[0].nbytes
    batch_count = max(min(batch_count, MAX_DATASET_BYTES // (BATCH_ROWS * row_bytes)), 1)
    by_teacher, by_source = np.zeros((2, BATCH_ROWS), bool)
    for augmentation in augmentations:
        (by_source if augmentation.is_labeled_by_source else by_teacher)[augmentation.rows] = True
    stride, batches = BATCH_ROWS // batch_size, list[Batch]()
    for indices in _sample_indices(weights, batch_count * BATCH_ROWS, rng).reshape(batch_count, -1):
        block, block_targets = inputs[indices].astype(np.float32), targets[indices]
        for synthetic, transform, _ in augmentations:
            block[synthetic] = transform(block[synthetic], rng)
        for model, is_labeled in ((teacher, by_teacher), (source, by_source)):
            if is_labeled.any():
                block_targets[is_labeled] = predict_targets(block[is_labeled], model)
        batches += [
            (encode_inputs(block[first::stride]), np.asfortranarray(block_targets[first::stride]))
            for first in range(stride)
        ]
    if classifier:
        return DistillationDataset(batches, CrossEntropy())
    return DistillationDataset(batches, RelativeError(float(np.square(targets).sum(axis=1).max())))


def _compute_sampling_weights(probabilities: Floats) -> Floats:
    """Distribute half of the total weight evenly over the classes, so that rare ones are learned.

    The classes are the teacher's. Weighting by the labels would train for false positives.
    """
    counts = np.bincount(probabilities.argmax(axis=1), minlength=probabilities.shape[1]) + 1
    weights: Floats = np.minimum(1 + probabilities @ (counts.mean() / counts), MAX_SAMPLING_WEIGHT)
    return weights


def _sample_indices(weights: Floats, count: int, rng: np.random.Generator) -> NDArray[np.intp]:
    """Systematic sampling: each row occurs in proportion to its weight, to within one."""
    ends = np.cumsum(weights, dtype=float)
    return rng.permutation(np.searchsorted(ends, (np.arange(count) + 0.5) * ends[-1] / count))
