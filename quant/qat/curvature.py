"""The loss's curvature with respect to each sum on each row: the dual graph's sample weights."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from binsum.quant.distillation.dataset import DistillationDataset
from binsum.quant.graph.dual_graph import Floats
from binsum.quant.graph.spatial import to_planes
from binsum.quant.moments import Moments, moments
from binsum.quant.qat.addends import Addends
from binsum.quant.qat.student import Student, get_max_traced_samples
from binsum.quant.training import get_batch_size

SAMPLED_BATCHES, KEPT_BATCHES, PROBE_COUNT = 64, 16, 4
RELATIVE_FLOOR, ADDENDS_PER_CHUNK = 1e-3, 16


class DenseCurvature(NamedTuple):
    """The ``signals`` that ``addends`` read, and each sum's sample weight for those rows."""

    addends: Addends
    signals: Floats
    weights: Floats

    @property
    def importance(self) -> Floats:
        """For each sum, the curvature of the loss for an error that is independent across rows."""
        importance: Floats = self.weights.mean(axis=0)
        return importance

    def compute_moments(self, target: int, indices: NDArray[np.intp]) -> Moments:
        """Return the weighted moments of the addends ``indices`` of sum ``target``."""
        return moments(self.addends.read_addends(self.signals, indices), self.weights[:, target])


class KernelCurvature(NamedTuple):
    """The curvature of a convolution. The axes of ``duals`` are sum, sample, probe and position.

    A weight change acts at all positions at once, where its effects may add up or cancel. The
    addend values are therefore summed over each image first, weighted by the duals.
    """

    addends: Addends
    signals: Floats
    duals: Floats

    @property
    def importance(self) -> Floats:
        importance: Floats = np.square(self.duals).sum(axis=(2, 3)).mean(axis=1)
        return importance

    def compute_moments(self, target: int, indices: NDArray[np.intp]) -> Moments:
        duals = self.duals[target]
        samples, _, positions = duals.shape
        chunks = np.array_split(indices, -(-len(indices) // ADDENDS_PER_CHUNK))
        values = (self.addends.read_addends(self.signals, chunk) for chunk in chunks)
        slopes = np.concatenate(
            [
                duals @ np.ascontiguousarray(each.reshape(positions, samples, -1).swapaxes(0, 1))
                for each in values
            ],
            axis=2,
        ).reshape(-1, len(indices))
        offset_slopes = duals.sum(axis=2, dtype=float).ravel()
        mean = offset_slopes @ slopes / (offset_slopes @ offset_slopes)
        centered = slopes - np.outer(offset_slopes, mean)
        return Moments(mean, centered.T @ centered / samples)


def estimate_curvature(
    student: Student, dataset: DistillationDataset, stage: int, rng: np.random.Generator
) -> DenseCurvature | KernelCurvature:
    """Estimate the curvature for ``stage`` with random probes.

    The loss is insensitive on most rows, so rows are importance-sampled by their sensitivity.
    """
    network, (signals, targets) = student.network, dataset.sample_batches(SAMPLED_BATCHES, rng)
    outputs = network(signals)
    noise = rng.standard_normal((PROBE_COUNT, *outputs.shape), np.float32)
    sensitivities = np.sum(
        [np.square(dataset.loss.compute_probe(outputs, targets, probe)) for probe in noise], (0, 2)
    )
    probabilities = np.sqrt(sensitivities) + 0.05 * np.sqrt(sensitivities.mean()) + 1e-12
    count = min(
        KEPT_BATCHES * get_batch_size(student.input_windows.pixels), get_max_traced_samples(network)
    )
    probabilities = np.minimum(count * probabilities / probabilities.sum(), 1)
    kept = rng.random(len(probabilities)) < probabilities
    trace = network.forward(np.asfortranarray(signals[kept]))
    scales = np.sqrt(kept.mean() / probabilities[kept, None] / PROBE_COUNT).astype(np.float32)
    duals = []
    for probe in rng.standard_normal((PROBE_COUNT, *trace.output.shape), np.float32):
        seed = scales * dataset.loss.compute_probe(trace.output, targets[kept], probe)
        dual = trace.backward(seed, by_input=False).signals[student.get_sum_index(stage)]
        assert dual is not None
        duals.append(dual)
    addends, stage_input = (
        student.layers[stage],
        list(student.iterate_stage_inputs(trace.signals))[stage],
    )
    # The floor keeps a sum near its value even if its activation saturates on all these rows.
    if addends.positions == 1:
        weights = np.sum(np.square(duals), axis=0)
        # A neuron that a flag switches between its two ends has no gradient, but may be decisive.
        means = weights.mean(axis=0)
        floors = np.where(means > 0, RELATIVE_FLOOR * means, means.mean())
        return DenseCurvature(addends, stage_input, weights + (floors + 1e-12))
    planes = np.stack([to_planes(dual, addends.positions).swapaxes(1, 2) for dual in duals], axis=2)
    floors = np.sqrt(RELATIVE_FLOOR * np.square(planes).mean(axis=(1, 2, 3), keepdims=True) + 1e-15)
    planes += floors * rng.standard_normal(planes.shape[1:], np.float32)
    return KernelCurvature(addends, stage_input, planes)
