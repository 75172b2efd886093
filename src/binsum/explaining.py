"""The ``explain`` command: which inputs and neurons a model needs."""

import json
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from rich.cells import cell_len

from binsum.quant.accuracy import Drop, compute_drop
from binsum.quant.contrasting import Contrasting
from binsum.quant.cutting import find_live_signals
from binsum.quant.graph.dual_graph import Network, iterate_batches
from binsum.quant.graph.layers import LayeredNetwork, check_dense
from binsum.quant.graph.losses import create_loss
from binsum.quant.importers import load_model
from binsum.quant.moments import moments
from binsum.quant.problem import Problem, Rows
from binsum.quant.problem_loading import load_problem
from binsum.quant.selection import select
from binsum.quant.significance import significance
from binsum.quant.splitting import hold_out
from binsum.support.errors import BinsumError
from binsum.support.progress import emit_heartbeat, log_info, show_progress

HELD_OUT_FRACTION = 0.25
RETRAINING_STEPS, CONTROL_STEPS = 1_500, 6_000
SAMPLED_ROWS = 16_384
# A neuron is redundant if others in its layer explain all but this fraction of its variance.
MAX_RESIDUAL_VARIANCE = 1e-3


@dataclass(frozen=True)
class RankedInput:
    """An input, and its fraction of the total significance."""

    name: str
    significance: float


class NeuronIndex(NamedTuple):
    """A hidden neuron. The first hidden layer is 1, and a layer's first neuron is 0."""

    layer: int
    neuron: int


@dataclass(frozen=True)
class Explanation:
    """The inputs, most significant first, and the removable inputs and neurons.

    ``reduced`` is the retrained network that reads only the ``sufficient`` inputs, and ``drop``
    its accuracy drop on the held-out rows that selected them. ``str`` returns the table.
    ``layer_names`` has the source model's name, if any, for each hidden layer.
    """

    inputs: tuple[RankedInput, ...]
    sufficient: tuple[str, ...]
    dead: tuple[NeuronIndex, ...]
    redundant: tuple[NeuronIndex, ...]
    drop: Drop
    reduced: Network
    layer_names: tuple[str | None, ...] = ()

    def to_json(self) -> str:
        content = {
            "inputs": [asdict(each) for each in self.inputs],
            "sufficient": self.sufficient,
            "drop": {"points": self.drop.points, "error": self.drop.error},
            "dead": [each._asdict() for each in self.dead],
            "redundant": [each._asdict() for each in self.redundant],
            "layer_names": self.layer_names,
        }
        return json.dumps(content, indent=2)

    def __str__(self) -> str:
        names = [x.name if x.name.isprintable() else repr(x.name) for x in self.inputs]
        width, sufficient = max(map(cell_len, ["Input", *names])), set(self.sufficient)
        lines = [f"Rank  {'Input':{width}}  Significance  Sufficient"]
        for rank, (name, each) in enumerate(zip(names, self.inputs, strict=True), 1):
            padding, mark = " " * (width - cell_len(name)), "  yes" * (each.name in sufficient)
            lines.append(f"{rank:4}  {name}{padding}  {each.significance:12.2%}{mark}")
        low, high = self.drop.confidence_interval
        summary = (
            f"{len(self.sufficient)} of {len(self.inputs)} inputs are sufficient. Retrained on "
            f"them, the model loses {self.drop.points:.2f} points ({low:.2f} to {high:.2f}) "
            "against one with all inputs, on the held-out rows that selected them."
        )
        dead, redundant = (
            _format_neurons(each, self.layer_names) for each in (self.dead, self.redundant)
        )
        return "\n".join(
            [*lines, "", summary, f"Dead neurons: {dead}", f"Redundant neurons: {redundant}"]
        )


@emit_heartbeat()
def explain(
    model: object,
    data: object,
    *,
    validation: object = None,
    label: str | None = None,
    task: str | None = None,
    input_mean: ArrayLike | None = None,
    input_std: ArrayLike | None = None,
    max_drop: float = 1.0,
    seed: int = 0,
) -> Explanation:
    """Rank a model's inputs, and find its dead and redundant neurons and a minimal input subset.

    An input's significance is the first-order effect on the outputs of replacing it by its mean.
    The sufficient inputs are the smallest set that contrasting (pruning) finds with which the
    retrained model drops at most ``max_drop`` points. The data need no labels.

    The drop is measured on ``validation``, rows that the model was not trained on. Without it, part
    of ``data`` is held out. A model that has memorized those rows scores lower on them after any
    retraining, so the reference is then the model retrained with all of its inputs, if that scores
    lower than the source model.
    """
    if not np.isfinite(max_drop):
        raise BinsumError(f"--max-drop must be a finite number, got {max_drop}.")
    if seed < 0:
        raise BinsumError(f"--seed must not be negative, got {seed}.")
    if data is None:
        raise BinsumError("explain needs --data: rows like those that the model was trained on.")
    source_model = load_model(model, data)
    check_dense(source_model.network, "binsum explain")
    problem, _, validation_rows = load_problem(
        source_model,
        data,
        validation=validation,
        label=label,
        task=task,
        input_mean=input_mean,
        input_std=input_std,
    )
    network, rows, classifier = problem.network, problem.rows, problem.classifier
    if max_drop < 0 and (validation_rows or rows).targets is None:
        raise BinsumError(
            f"--max-drop {max_drop} requests a gain, which only labelled rows can show. Provide "
            "labels, or set --max-drop to at least 0."
        )
    for note in problem.notes:
        log_info(note)
    with show_progress("Ranking the inputs and searching for a minimal subset"):
        sample = rows.inputs[np.random.default_rng(seed).permutation(len(rows))[:SAMPLED_ROWS]]
        ranked = _rank_inputs(problem, sample, seed)
        dead, redundant = _find_removable_neurons(network, rows.inputs, sample)
        training_rows, test_rows = (
            (rows, validation_rows)
            if validation_rows
            else hold_out(rows, HELD_OUT_FRACTION, classifier=classifier, seed=seed)
        )
        contrasting = Contrasting(
            network, training_rows, classifier, steps=RETRAINING_STEPS, seed=seed
        )
        reference = network
        if not validation_rows and test_rows.targets is not None:
            control = contrasting.fine_tune(network, CONTROL_STEPS)
            if _measure_drop(network, control, test_rows, classifier=classifier).points > 0:
                reference = control
        reduced = contrasting.to_accuracy("inputs", test_rows, max_drop, reference=reference)
    kept = {problem.input_names[index] for index in np.flatnonzero(find_live_signals(reduced)[0])}
    sufficient = tuple(each.name for each in ranked if each.name in kept)
    measured_drop = _measure_drop(reference, reduced, test_rows, classifier=classifier)
    layer_names = tuple(layer.name for layer in network.layers[:-1])
    return Explanation(ranked, sufficient, dead, redundant, measured_drop, reduced, layer_names)


def _measure_drop(before: Network, after: Network, rows: Rows, *, classifier: bool) -> Drop:
    return compute_drop(
        before(rows.inputs), after(rows.inputs), rows.targets, classifier=classifier
    )


def _rank_inputs(problem: Problem, sample: NDArray[Any], seed: int) -> tuple[RankedInput, ...]:
    loss = create_loss(classifier=problem.classifier)
    result = significance(
        problem.network, sample, kind="curvature", loss=loss, norm="sum", seed=seed
    )
    fractions = result.signals[0].astype(float)
    fractions /= fractions.sum() or 1
    order = np.argsort(-fractions, kind="stable")
    return tuple(RankedInput(problem.input_names[i], float(fractions[i])) for i in order)


def _find_removable_neurons(
    network: LayeredNetwork, inputs: NDArray[Any], sample: NDArray[Any]
) -> tuple[tuple[NeuronIndex, ...], tuple[NeuronIndex, ...]]:
    """Return the dead neurons (unread, or constant on ``inputs``) and the redundant neurons."""
    indices = network.output_signals[1:-1]
    signals = network.forward(sample.astype(np.float32)).signals
    varying_masks = [np.zeros(signals[index].shape[1], bool) for index in indices]
    for _, block in iterate_batches(inputs):
        values = network.forward(block.astype(np.float32)).signals
        for mask, index in zip(varying_masks, indices, strict=True):
            mask |= ~np.isclose(values[index], signals[index][0], 1e-6, 0).all(axis=0)
    dead: list[NeuronIndex] = []
    redundant: list[NeuronIndex] = []
    read_masks = find_live_signals(network)[1:]
    for layer, (index, is_read) in enumerate(zip(indices, read_masks, strict=False), 1):
        is_live, statistics = varying_masks[layer - 1] & is_read, moments(signals[index])
        deviations = np.sqrt(statistics.covariance.diagonal())
        is_candidate = is_live & (deviations > 0)
        # Each neuron is a target of unit variance, so selection continues until all are explained.
        targets = np.diag(is_candidate / np.where(is_candidate, deviations, 1))
        basis = select(
            statistics, targets, candidates=is_candidate, rank_tolerance=MAX_RESIDUAL_VARIANCE
        )
        is_candidate[basis.chosen] = False
        dead += [NeuronIndex(layer, int(each)) for each in np.flatnonzero(~is_live)]
        redundant += [NeuronIndex(layer, int(each)) for each in np.flatnonzero(is_candidate)]
    return tuple(dead), tuple(redundant)


def _format_neurons(neurons: tuple[NeuronIndex, ...], layer_names: tuple[str | None, ...]) -> str:
    suffixes = {layer: f" ({name})" for layer, name in enumerate(layer_names, 1) if name}
    parts = [
        f"{', '.join(str(x.neuron) for x in neurons if x.layer == layer)} in layer {layer}"
        + suffixes.get(layer, "")
        for layer in sorted({each.layer for each in neurons})
    ]
    return "; ".join(parts) or "none"
