"""The student network: addend layers between signals in [0, 1)."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binsum.quant.cost_model import AddendCosts
from binsum.quant.design import Integers
from binsum.quant.graph.dual_graph import Floats, Network, Vertex, get_samples_per_batch
from binsum.quant.graph.spatial import PoolVertex
from binsum.quant.graph.vertices import concatenate_signals
from binsum.quant.qat.activations import OutputGain, QuantizedActivation
from binsum.quant.qat.addends import Addends, NoiseSource
from binsum.quant.qat.input_windows import InputWindows

MAX_TRACED_ROWS, MIN_TRACED_SAMPLES = 1 << 19, 16


def get_max_traced_samples(network: Network) -> int:
    """Return how many samples one traced pass may hold. An image has a row per position."""
    return max(get_samples_per_batch(MAX_TRACED_ROWS, network.positions), MIN_TRACED_SAMPLES)


@dataclass(frozen=True)
class StudentStage:
    """A layer on the signals ``sources``: 0 is the input, and ``k + 1`` is stage ``k``'s output.

    In an image, ``sum_pool`` precedes the activation and ``max_pool`` follows it.
    """

    sources: tuple[int, ...]
    addends: Addends
    activation: QuantizedActivation | OutputGain
    channels: int
    sum_pool: PoolVertex | None = None
    max_pool: PoolVertex | None = None
    layer_name: str | None = None

    @property
    def vertices(self) -> list[Vertex]:
        chain = self.addends, self.sum_pool, self.activation, self.max_pool
        return [vertex for vertex in chain if vertex is not None]


@dataclass(frozen=True)
class Student:
    """A trainable network with the structure of its hardware, which ``emit_design`` converts.

    Signals lie in [0, 1), so the scale of every signal and sum is a power of two, and an addend is
    a signal's top bits times a weight. Once all weights are signed powers of two and all bit widths
    are integers, the addends of one weight and width form one binary adder.
    """

    input_windows: InputWindows
    stages: tuple[StudentStage, ...]

    @property
    def network(self) -> Network:
        network, output_indices = Network(len(self.input_windows.fields)), self._output_indices
        if self.input_windows.pixels:
            network.add(self.input_windows.pixels)
        for stage in self.stages:
            network.add(stage.addends, *(output_indices[source] for source in stage.sources))
            for vertex in stage.vertices[1:]:
                network.add(vertex)
        return network

    @property
    def _output_indices(self) -> list[int]:
        """The indices of the signals of ``network`` that hold the input and each stage's output."""
        lengths = (len(stage.vertices) for stage in self.stages)
        return list(accumulate(lengths, initial=int(self.input_windows.pixels is not None)))

    @property
    def layers(self) -> list[Addends]:
        return [stage.addends for stage in self.stages]

    def __len__(self) -> int:
        return sum(map(len, self.layers))

    def __call__(self, rows: NDArray[Any]) -> Floats:
        return self.network(self.input_windows.encode_signals(rows))

    def trace_signals(self, sample: Floats) -> list[Floats]:
        """Return all signals of ``network``, for as many rows of ``sample`` as memory allows."""
        network = self.network
        return network.forward(sample[: get_max_traced_samples(network)]).signals

    def iterate_stage_inputs(self, signals: list[Floats]) -> Iterator[Floats]:
        """Yield each stage's concatenated inputs, given the ``signals`` of one forward pass."""
        output_indices = self._output_indices
        for stage in self.stages:
            yield concatenate_signals([signals[output_indices[source]] for source in stage.sources])

    def get_sum_index(self, stage: int) -> int:
        """Return the index of the signal of ``network`` that holds the sums of ``stage``."""
        return self._output_indices[stage] + 1

    def compute_cost(self, costs: AddendCosts) -> float:
        return sum(
            addends.get_cost_multiplier(costs)
            * costs.compute_addend_costs(addends.bits).sum(dtype=float)
            for addends in self.layers
        )

    def set_cost_penalty(self, costs: AddendCosts, noise: NoiseSource | None = None) -> None:
        """Set the area penalty. Without ``noise``, it applies only to the bit widths."""
        for stage in self.stages:
            multiplier = (
                stage.activation.cost_multiplier
                if isinstance(stage.activation, QuantizedActivation)
                else 1
            )
            multiplier *= stage.addends.get_cost_multiplier(costs)
            stage.addends.bit_cost, stage.addends.noise = costs.per_bit * multiplier, noise
            stage.addends.overhead = costs.per_addend / costs.per_bit

    def count_bits_read(self) -> list[Integers]:
        """Return the largest bit width read of each input channel and each hidden channel."""
        widths = [len(self.input_windows.channels)] + [stage.channels for stage in self.stages[:-1]]
        bit_counts = [np.zeros(width, np.int64) for width in widths]
        for stage in self.stages:
            joined = stage.addends.count_bits_read()
            for source in stage.sources:
                np.maximum(bit_counts[source], joined[: widths[source]], out=bit_counts[source])
                joined = joined[widths[source] :]
        return bit_counts

    def prune_and_recenter(self, sample: Floats) -> None:
        """Remove the addends of unused sums, and recenter on the input signals ``sample``."""
        for index, stage in reversed(list(enumerate(self.stages))):
            if isinstance(stage.activation, QuantizedActivation):
                needed = stage.activation.get_operand_sums(
                    np.flatnonzero(self.count_bits_read()[index + 1])
                )
                stage.addends.keep_addends(np.isin(stage.addends.targets, needed))
        signals = self.trace_signals(sample)
        for addends, stage_input in zip(
            self.layers, self.iterate_stage_inputs(signals), strict=True
        ):
            addends.recenter_signals(stage_input)
