"""A dense layer as a list of addends, each with its own weight and bit width."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from binsum.quant.cost_model import AddendCosts
from binsum.quant.design import Integers
from binsum.quant.graph.dual_graph import Duals, Floats, Pullback, Vertex
from binsum.quant.graph.vertices import concatenate_signals, split_dual
from binsum.quant.qat import kernels
from binsum.quant.qat.kernels import BIT_UNIT, BITS, TOLERANCE, WEIGHT, Indices

NO_NOISE = np.empty(0, np.float32)
# Without this floor, the weights of rarely active signals would move too fast.
MIN_DEVIATION = 0.05
INITIAL_TOLERANCE = 0.03

# (dual of the sums, requires_grad) -> (table gradient, offset gradient, input duals)
Backpropagator = Callable[[Floats, bool], tuple[Floats, Floats, Sequence[Floats]]]


class NoiseSource:
    """Returns slices of one long white-noise buffer, which is far faster than new draws."""

    def __init__(self, generator: np.random.Generator) -> None:
        self.generator = generator
        self.values = np.empty(0, np.float32)
        self.offset = 0

    def draw_values(self, count: int) -> Floats:
        if len(self.values) <= 2 * count:
            self.values = self.generator.standard_normal(max(4 * count, 1 << 17), np.float32)
        self.offset = (self.offset + 40_507) % (len(self.values) - count)
        return self.values[self.offset : self.offset + count]


class AddendTable(Vertex):
    """A layer's parameters. Addend ``k`` adds signal ``sources[k]`` to sum ``targets[k]``.

    Parameters are stored in units in which signals and sums have a standard deviation near 1, so
    that one learning rate suits them all. A weight's tolerance is the standard deviation of the
    noise that it receives during pruning.
    """

    def __init__(
        self,
        weights: Floats,
        offsets: Floats,
        *,
        bits: ArrayLike,
        max_bits: Floats,
        sum_deviations: Floats,
    ) -> None:
        targets, sources = np.nonzero(weights.T)
        table = np.empty((3, len(sources)), np.float32)
        table[WEIGHT] = weights[sources, targets] / sum_deviations[targets]
        table[BITS] = np.broadcast_to(bits, len(weights))[sources] / BIT_UNIT
        table[TOLERANCE] = np.log(INITIAL_TOLERANCE)
        super().__init__(table=table, bias=(offsets / sum_deviations).astype(np.float32))
        self.sources: Indices = sources.astype(np.uint32)
        self.targets: Indices = targets.astype(np.uint32)
        self.max_bits = max_bits.astype(np.float32)
        self.sum_deviations = sum_deviations.astype(np.float32)
        self.units: Floats = self.sum_deviations[targets]
        self.centers: Floats = np.zeros(len(weights), np.float32)
        self.trainable: NDArray[np.bool_] = np.ones(table.shape, bool)

    def __len__(self) -> int:
        return len(self.sources)

    @property
    def table(self) -> Floats:
        return self.parameters["table"]

    @property
    def weights(self) -> Floats:
        weights: Floats = self.table[WEIGHT] * self.units
        return weights

    @property
    def bits(self) -> Floats:
        """Each addend's bit width, clamped to its valid range."""
        kernels.clamp_bits(self.table, self.sources, self.max_bits)
        bits: Floats = self.table[BITS] * BIT_UNIT
        return bits

    @property
    def digit_counts(self) -> NDArray[np.int64]:
        """The number of nonzero canonical signed digits in each weight."""
        mantissas = (np.frexp(abs(self.weights))[0] * (1 << 24)).astype(np.int64)
        counts: NDArray[np.int64] = np.bitwise_count(mantissas ^ (3 * mantissas)).astype(np.int64)
        return counts

    @property
    def signal_to_noise(self) -> Floats:
        """Each weight's square divided by the square of its tolerance."""
        ratios: Floats = np.square(self.table[WEIGHT]) * np.exp(-2 * self.table[TOLERANCE])
        return ratios

    @property
    def offsets(self) -> Floats:
        """Each sum's value when every signal is at its center."""
        return self.parameters["bias"] * self.sum_deviations

    def add_to_offsets(self, change: Floats) -> None:
        """Add ``change[j]`` to sum ``j``."""
        self.parameters["bias"] += change / self.sum_deviations

    def sum_by_target(self, values: Floats) -> Floats:
        """Reduce one value per addend to one total per sum."""
        return np.asarray(np.bincount(self.targets, values, len(self.sum_deviations)), float)

    def keep_addends(self, indices: NDArray[np.intp] | NDArray[np.bool_]) -> None:
        """Keep the addends at ``indices``. The others' signals are replaced by their centers."""
        self.parameters["table"] = np.ascontiguousarray(self.table[:, indices])
        self.trainable = np.ascontiguousarray(self.trainable[:, indices])
        self.sources, self.targets = self.sources[indices], self.targets[indices]
        self.units = self.units[indices]

    def append_addends(self, sources: Indices, targets: Indices, bits: Floats) -> None:
        """Append addends of weight 0."""
        added = np.zeros((3, len(sources)), np.float32)
        added[BITS], added[TOLERANCE] = bits / BIT_UNIT, np.log(INITIAL_TOLERANCE)
        self.parameters["table"] = np.concatenate([self.table, added], axis=1)
        self.trainable = np.concatenate([self.trainable, np.ones(added.shape, bool)], axis=1)
        self.sources = np.concatenate([self.sources, sources])
        self.targets = np.concatenate([self.targets, targets])
        self.units = np.concatenate([self.units, self.sum_deviations[targets]])

    def fix_weights(self, indices: NDArray[np.intp], weights: Floats) -> None:
        """Set the weights at ``indices`` and exclude them from training."""
        self.table[WEIGHT, indices], self.units[indices] = weights, 1
        self.trainable[WEIGHT, indices] = False

    def fix_bits(self, indices: NDArray[np.intp] | slice, bits: Floats | float) -> None:
        """Set the bit widths at ``indices`` and exclude them from training."""
        self.table[BITS, indices] = bits / BIT_UNIT
        self.trainable[BITS, indices] = False


class Addends(AddendTable):
    """Sums of signals in [0, 1).

    While ``noise`` is set, each weight is perturbed by noise of its tolerance. The gradients
    include that of the area penalty ``bit_cost * digits * (bits + overhead)``.
    """

    noise: NoiseSource | None = None
    bit_cost = 0.0
    overhead = 0.0

    def get_cost_multiplier(self, costs: AddendCosts) -> float:
        """Return the cost of an addend of this layer relative to one of a dense layer."""
        return 1

    def count_bits_read(self) -> Integers:
        """Return the largest bit width at which each signal is read."""
        bit_counts = np.zeros(len(self.centers), np.int64)
        np.maximum.at(bit_counts, self.sources, np.ceil(self.bits).astype(int))
        return bit_counts

    def read_addends(self, signals: Floats, indices: NDArray[np.intp]) -> Floats:
        """Return the centered values of the addends at ``indices``, at rounded bit widths."""
        cells, sources = np.exp2(np.rint(self.bits[indices])), self.sources[indices]
        values: Floats = (np.floor(self._select_columns(signals, sources) * cells) + 0.5) / cells
        return values - self.centers[sources]

    def recenter_signals(self, signals: Floats) -> None:
        """Recompute the centers and units from ``signals``, without changing any sum."""
        centers, deviations = self._compute_statistics(signals)
        self.add_to_offsets(
            self.sum_by_target(self.weights * (centers - self.centers)[self.sources])
        )
        deviations = np.maximum(deviations, MIN_DEVIATION)
        # Units are powers of two, so that weights that are already fixed stay exact.
        units = np.exp2(
            np.rint(np.log2(self.sum_deviations[self.targets] / deviations[self.sources]))
        )
        self.table[WEIGHT] *= self.units / units
        self.table[TOLERANCE] += np.log(self.units / units)
        self.centers, self.units = centers, units

    def rule(self, *arguments: Floats) -> tuple[Floats, Pullback]:
        variances = np.exp(2 * self.table[TOLERANCE])
        sums, backpropagate = self._compute_sums(arguments, variances * np.square(self.units))

        def pullback(dual: Floats, requires_grad: bool) -> Duals:
            gradient, offset_gradient, duals = backpropagate(dual, requires_grad)
            gradient[WEIGHT] *= self.units
            if self.noise:
                kernels.add_cost_gradient(
                    gradient, self.table, 1 / variances, self.bit_cost, self.overhead
                )
            else:
                gradient[BITS] += self.bit_cost
            gradient *= self.trainable
            return Duals(duals, {"table": gradient, "bias": offset_gradient * self.sum_deviations})

        return sums, pullback

    def _select_columns(self, signals: Floats, columns: Indices) -> Floats:
        return signals[:, columns]

    def _compute_statistics(self, signals: Floats) -> tuple[Floats, Floats]:
        """Return the mean and standard deviation of each source."""
        return signals.mean(axis=0), signals.std(axis=0)

    def _compute_sums(
        self, arguments: Sequence[Floats], weight_variances: Floats
    ) -> tuple[Floats, Backpropagator]:
        signals = np.ascontiguousarray(concatenate_signals(arguments).T)
        layer = self.sources, self.targets, self.weights, self.bits, weight_variances, self.centers
        noise = (
            self.noise.draw_values(len(self.sum_deviations) * signals.shape[1])
            if self.noise
            else NO_NOISE
        )
        sums, variance_derivatives = kernels.compute_sums(signals, *layer, self.offsets, noise)

        def backpropagate(
            dual: Floats, requires_grad: bool
        ) -> tuple[Floats, Floats, Sequence[Floats]]:
            gradient, offset_gradient, duals = kernels.backpropagate_sums(
                signals, *layer, np.ascontiguousarray(dual.T), variance_derivatives, requires_grad
            )
            return (
                gradient,
                offset_gradient,
                split_dual(duals.T, arguments) if requires_grad else (),
            )

        return sums.T, backpropagate
