"""Collects the signals that affine maps read, and converts them to layers."""

import math
from copy import copy

import numpy as np

from binsum.quant.graph.activations import Activation, Clip, Identity, Relu, Sign, Threshold
from binsum.quant.graph.layers import Layer, LayeredNetwork, join_layer_names
from binsum.quant.graph.quantizers import Quantizer
from binsum.quant.graph.vertices import Products
from binsum.quant.importers.affine import Affine, Array
from binsum.quant.importers.images import build_image_layers
from binsum.quant.importers.limits import check_signal_size, check_size
from binsum.quant.importers.merging import merge_layers
from binsum.quant.importers.stages import TracedStage, WindowOp, create_finite_adder
from binsum.support.errors import BinsumError

PRODUCT = -1
# The float64 error of multiplying by a scale and dividing by it again.
SCALE_TOLERANCE = 1e-12


class NetworkBuilder:
    """Numbers the signals: the inputs, the outputs of each stage, and products of two of these.

    ``producers`` has the origin of each signal: 0 is the input, and ``k + 1`` is stage ``k``.
    """

    def __init__(self, inputs: int) -> None:
        check_signal_size(inputs)
        self.inputs = Affine.from_signals(np.arange(inputs))
        self.producers = np.zeros(inputs, np.intp)
        self.integer_mask = np.zeros(inputs, bool)
        # The minimum and the maximum of each signal.
        self.bounds = np.tile([-np.inf, np.inf], (inputs, 1))
        self.stages: list[TracedStage] = []
        self.products: dict[tuple[int, int], int] = {}

    def _add_signals(
        self,
        producer: int,
        count: int,
        activation: Activation | None = None,
        *,
        is_integer: bool = False,
    ) -> None:
        check_size(len(self.producers) + count, "values in its layers")
        bounds = -np.inf, np.inf
        if isinstance(activation, Quantizer | Clip):
            bounds = activation.low, activation.high
        elif isinstance(activation, Threshold | Sign):
            bounds = -isinstance(activation, Sign), 1
        self.bounds = np.vstack([self.bounds, np.tile(bounds, (count, 1))])
        self.producers = np.append(self.producers, np.full(count, producer))
        self.integer_mask = np.append(self.integer_mask, np.full(count, is_integer))

    def add_activation(
        self, sums: Affine, activation: Activation, *, is_integer: bool = False
    ) -> Affine:
        """Add a stage that applies ``activation`` to ``sums``, and return its outputs."""
        columns = len(self.producers) + sums.indices
        self.stages.append(TracedStage(copy(sums), activation))
        self._add_signals(len(self.stages), sums.size, activation, is_integer=is_integer)
        return Affine.from_signals(columns)

    def add_window(self, image: Affine, window_op: WindowOp) -> Affine:
        """Add a convolution or pooling. Its input and output have the axes row, column, channel."""
        channels = (
            image.shape[2] if isinstance(window_op.kernel, str) else window_op.kernel.shape[2]
        )
        shape = window_op.geometry.rows.outputs, window_op.geometry.columns.outputs, channels
        check_signal_size(math.prod(shape))
        check_size(window_op.geometry.taps * window_op.geometry.grid.positions, "taps in one layer")
        columns = len(self.producers) + np.arange(math.prod(shape)).reshape(shape)
        self.stages.append(TracedStage(image, None, window_op))
        self._add_signals(len(self.stages), columns.size)
        return Affine.from_signals(columns)

    def add_quantizer(self, tensor: Affine, quantizer: Quantizer) -> Affine:
        """Add a quantizer stage, fused with a preceding ReLU, clip or compatible quantizer."""
        producers = np.unique(self.producers[tensor.matrix.indices])
        if (
            tensor.mixes_signals
            or tensor.matrix.nnz != tensor.size
            or len(producers) != 1
            or producers[0] < 1
        ):
            return self.add_activation(tensor, quantizer, is_integer=True)
        sums, previous, _ = self.stages[producers[0] - 1]
        indices = tensor.matrix.indices - np.argmax(self.producers == producers[0])
        gains, offsets = tensor.matrix.data.reshape(tensor.shape), tensor.offset
        if isinstance(previous, Relu | Clip | Quantizer) and (gains > 0).all():
            limits = (0, np.inf) if isinstance(previous, Relu) else (previous.low, previous.high)
            lows, highs = (np.unique(quantizer.value(gains * end + offsets)) for end in limits)
            inner = sums.gather_elements(indices.reshape(tensor.shape))
            if len(lows) == len(highs) == 1 and not isinstance(previous, Quantizer):
                fused = Quantizer(lows[0], highs[0], quantizer.rounding)
                return self.add_quantizer(inner.scale_by(gains).add_tensor(offsets), fused)
            shift = np.rint(offsets.flat[0])
            unchanged = max(abs(gains - 1).max(), abs(offsets - shift).max()) < SCALE_TOLERANCE
            if isinstance(previous, Quantizer) and unchanged:
                low, high = np.clip(limits, quantizer.low - shift, quantizer.high - shift)
                fused = Quantizer(low, high, previous.rounding)
                return self.add_activation(inner, fused, is_integer=True).add_tensor(shift)
        return self.add_activation(tensor, quantizer, is_integer=True)

    def is_integer_valued(self, tensor: Affine) -> bool:
        fractions = (tensor.matrix.data % 1).any() or (tensor.offset % 1).any()
        return bool(self.integer_mask[tensor.matrix.indices].all() and not fractions)

    def get_bounds(self, tensor: Affine) -> tuple[float, float]:
        """Return a lower and an upper bound on all the elements of ``tensor``."""
        matrix = tensor.matrix.tocoo()
        terms = np.sort(matrix.data[:, None] * self.bounds[matrix.col], axis=1)[matrix.data != 0]
        lows, highs = (
            np.bincount(matrix.row[matrix.data != 0], each, tensor.size) + tensor.offset.ravel()
            for each in terms.T
        )
        return lows.min(), highs.max()

    def _materialize_tensor(self, tensor: Affine) -> None:
        """Make each element of ``tensor`` a signal, in place, so that later readers share it."""
        signals = self.add_activation(tensor, Identity())
        tensor.matrix, tensor.offset = signals.matrix, signals.offset
        tensor.layer_names = ()

    def multiply_matrix(self, tensor: Affine, weights: Array, layer_name: str | None) -> Affine:
        """Multiply the last axis by ``weights``. Two matrices merge if that saves weights."""
        if tensor.mixes_signals:
            merged = len(np.unique(tensor.matrix.indices)) * weights.shape[1]
            if merged > tensor.matrix.nnz + weights.size:
                self._materialize_tensor(tensor)
        return tensor.multiply_matrix(weights, layer_name)

    def multiply_tensors(self, left: Affine, right: Affine) -> Affine:
        """Return the elementwise product."""
        for tensor in (left, right):
            if tensor.mixes_signals or (self.producers[tensor.matrix.indices] == PRODUCT).any():
                self._materialize_tensor(tensor)
        left, right = left.broadcast_to(right.shape), right.broadcast_to(left.shape)
        gains = left.matrix.sum(axis=1) * right.matrix.sum(axis=1)
        columns, first_free = np.zeros(left.size, np.intp), len(self.producers) - len(self.products)
        for index in np.flatnonzero(gains):
            left_signal, right_signal = (
                int(x.matrix.indices[x.matrix.indptr[index]]) for x in (left, right)
            )
            pair = min(left_signal, right_signal), max(left_signal, right_signal)
            columns[index] = self.products.setdefault(pair, first_free + len(self.products))
        self._add_signals(PRODUCT, first_free + len(self.products) - len(self.producers))
        quadratic = Affine.from_signals(columns.reshape(left.shape)).scale_by(
            gains.reshape(left.shape)
        )
        linear = left.scale_by(right.offset).add_tensor(right.scale_by(left.offset))
        return quadratic.add_tensor(linear).subtract_tensor(left.offset * right.offset)

    def build_network(self, output: Affine) -> LayeredNetwork:
        """Return the layers that ``output`` depends on, and a last layer that computes it."""
        stages = [*self.stages, TracedStage(output, None)]
        if not any(stage.window_op for stage in stages):
            return LayeredNetwork(self.inputs.size, self._build_dense_layers(stages))
        if self.products:
            raise BinsumError(
                "The model has convolutions or pooling, and also multiplies two signals, as a gate "
                "or a squeeze-and-excitation block does. Train it without such products."
            )
        return LayeredNetwork(
            self.inputs.size, merge_layers(build_image_layers(self.producers, stages))
        )

    def _build_dense_layers(self, stages: list[TracedStage]) -> list[Layer]:
        factors = np.zeros((len(self.producers), 2), np.intp)
        factors[list(self.products.values())] = np.reshape(list(self.products), (-1, 2))

        reads: dict[int, tuple[list[int], Array]] = {}
        live = {len(stages)}
        for producer in range(len(stages), 0, -1):
            if producer in live:
                used = np.unique(stages[producer - 1].sums.matrix.indices)
                products = used[self.producers[used] == PRODUCT]
                producers = set(self.producers[np.append(used, factors[products])].tolist())
                reads[producer] = sorted(producers - {PRODUCT}) or [0], products
                live |= producers

        source_indices = {producer: number for number, producer in enumerate([0, *sorted(reads)])}
        layers, count = [], 0
        for producer in sorted(reads):
            (sums, activation, _), (sources, products) = stages[producer - 1], reads[producer]
            linear_columns = np.flatnonzero(np.isin(self.producers, sources))
            columns = np.append(linear_columns, products)
            count += math.prod((len(columns), sums.size))
            check_size(count, "weights or more")
            adder = create_finite_adder(
                sums.pad_columns(len(self.producers))[:, columns].toarray().T, sums.offset
            )
            pairs = np.searchsorted(linear_columns, factors[products]).T.tolist()
            read = tuple(source_indices[source] for source in sources)
            name = join_layer_names(sums.layer_names)
            layers.append(
                Layer(read, adder, activation, Products(*pairs) if pairs[0] else None, name=name)
            )
        return layers
