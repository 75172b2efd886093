"""Part 1 of the method: gradients by the dual graph, that is, by backpropagation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]

BLOCK_ROWS = 2048
BLOCK_POSITIONS = 1 << 15


class Duals(NamedTuple):
    """The result of a pullback: a dual (adjoint) per argument, and a gradient per parameter."""

    arguments: Sequence[Floats | None]
    parameters: dict[str, Floats]


# Takes the dual of the vertex's output, which it must not change, and ``requires_grad``: whether
# the duals of its arguments are needed. Parameter gradients are summed over the rows.
Pullback = Callable[[Floats, bool], Duals]


class Vertex(ABC):
    """One operation of a network. Signals have a row per sample, and samples do not interact."""

    # The rows per sample in the output, which is above 1 for an image.
    positions = 1

    def __init__(self, **parameters: Floats) -> None:
        self.parameters = parameters

    @abstractmethod
    def rule(self, *arguments: Floats) -> tuple[Floats, Pullback]:
        """Return the output for ``arguments``, and the pullback that propagates its dual."""


class NetworkStep(NamedTuple):
    """A vertex, and the signals that are its arguments. A signal may be named twice."""

    vertex: Vertex
    sources: tuple[int, ...]


@dataclass
class Gradients:
    """The dual of every signal, and for every step the gradients of its parameters.

    A signal that the output does not depend on has the dual ``None``.
    """

    signals: list[Floats | None]
    parameters: list[dict[str, Floats]]


@dataclass
class Trace:
    """One forward pass: every signal's values, and the dual graph at that point."""

    steps: Sequence[NetworkStep]
    signals: list[Floats]
    pullbacks: list[Pullback]

    @property
    def output(self) -> Floats:
        return self.signals[-1]

    def backward(self, seed: Floats, *, by_input: bool = True) -> Gradients:
        """Propagate ``seed``, the dual of the output, back through the graph.

        Without ``by_input``, the dual of the network's input is skipped. Training never reads it.
        """
        duals: list[Floats | None] = [None] * len(self.steps) + [seed]
        parameters: list[dict[str, Floats]] = [{} for _ in self.steps]
        # A first step that makes an image only rearranges the input.
        inputs = sum(vertex.positions > 1 for vertex, _ in self.steps[:1])
        for index in reversed(range(len(self.steps))):
            dual, sources = duals[index + 1], self.steps[index].sources
            if dual is None:
                continue
            requires_grad = by_input or max(sources) > inputs
            arguments, parameters[index] = self.pullbacks[index](dual, requires_grad)
            for source, part in zip(sources, arguments, strict=False):
                if part is not None:
                    accumulated = duals[source]
                    duals[source] = part if accumulated is None else accumulated + part
        return Gradients(duals, parameters)


class Network:
    """An acyclic graph of vertices.

    Signal 0 is the input, with ``inputs`` columns. Step ``k`` makes signal ``k + 1``, and the last
    signal is the output.
    """

    def __init__(self, inputs: int, steps: Sequence[NetworkStep] = ()) -> None:
        self.inputs = inputs
        self.steps = list(steps)

    def add(self, vertex: Vertex, *sources: int) -> int:
        """Append a vertex on ``sources`` (by default the last signal), and return its signal."""
        if not all(0 <= source <= len(self.steps) for source in sources):
            raise ValueError(f"Signals {sources} are not all among 0 to {len(self.steps)}.")
        self.steps.append(NetworkStep(vertex, sources or (len(self.steps),)))
        return len(self.steps)

    @property
    def positions(self) -> int:
        """The size of the largest image, which is above 1 in a convolutional network."""
        return max((vertex.positions for vertex, _ in self.steps), default=1)

    def forward(self, rows: Floats) -> Trace:
        signals, pullbacks = [rows], []
        for vertex, sources in self.steps:
            output, pullback = vertex.rule(*[signals[source] for source in sources])
            signals.append(output)
            pullbacks.append(pullback)
        return Trace(self.steps, signals, pullbacks)

    def __call__(self, rows: NDArray[Any]) -> Floats:
        """Return the output for any number of ``rows``, in float32 unless they are float64."""
        size = min(BLOCK_ROWS, get_samples_per_batch(BLOCK_POSITIONS, self.positions))
        return np.concatenate(
            [self.forward(block).output for _, block in iterate_batches(rows, size)]
        )


def get_samples_per_batch(rows: int, positions: int) -> int:
    """Return how many images fit in ``row_count`` rows, as a power of two for vectorization."""
    return 1 << (max(rows // positions, 1).bit_length() - 1)


def iterate_batches(rows: NDArray[Any], size: int = BLOCK_ROWS) -> Iterator[tuple[slice, Floats]]:
    """Yield ``rows`` in one or more batches, in float32 unless they are float64."""
    precision = np.float64 if rows.dtype == np.float64 else np.float32
    for start in range(0, max(len(rows), 1), size):
        row_slice = slice(start, start + size)
        yield row_slice, rows[row_slice].astype(precision, copy=False)
