"""Finds the images in a traced network, and emits each stage once for all its positions.

Tracing gives every position of every channel its own signal, so that reshaping, transposing and
scaling need no special case for images. A stage is an image if all positions share its weights.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from binsum.quant.design.geometry import FLAT, Axis, Geometry, Grid
from binsum.quant.graph.activations import Activation, Identity, Relu
from binsum.quant.graph.layers import Layer, join_layer_names
from binsum.quant.graph.spatial import PixelsVertex, PoolVertex, WindowVertex
from binsum.quant.graph.vertices import Adder
from binsum.quant.importers.affine import Affine, Array
from binsum.quant.importers.limits import check_size
from binsum.quant.importers.stages import TracedStage, WindowOp
from binsum.support.errors import BinsumError

# Equal sums can differ by this fraction, since matrix products round by their memory alignment.
RELATIVE_TOLERANCE = 1e-9


class Terms(NamedTuple):
    """Sums of the layers' outputs.

    Term ``k`` adds to ``elements[k]`` a weight times a position and channel of ``sources[k]``.
    """

    elements: Array
    sources: Array
    positions: Array
    channels: Array
    weights: Array
    offsets: Array
    layer_name: str | None

    def select_terms(self, mask: Array) -> Terms:
        return Terms._make([*(part[mask] for part in self[:-2]), self.offsets, self.layer_name])


class ChannelMap(NamedTuple):
    """Weights on the concatenated channels of ``sources``, and a bias."""

    sources: tuple[int, ...]
    weights: Array
    bias: Array
    layer_name: str | None = None


def build_image_layers(producers: Array, stages: Sequence[TracedStage]) -> list[Layer]:
    """Return layers for the ``stages`` of a ``NetworkBuilder``. The last is the output."""
    emitter = _LayerEmitter(
        len(producers), int(np.sum(producers == 0)), _find_pixels(producers, stages)
    )
    for producer, (sums, activation, window_op) in enumerate(stages, 1):
        signals, terms = np.flatnonzero(producers == producer), emitter.expand_terms(sums)
        if window_op:
            emitter.emit_window(signals, terms, window_op)
        elif not activation or not emitter.emit_image(signals, terms, activation):
            emitter.emit_flat(signals, terms, activation)
    return emitter.layers


def _create_window_error(window_op: WindowOp, cause: str) -> BinsumError:
    return BinsumError(
        f"Node {window_op.node} cannot be imported: {cause}. docs/convolutions.md lists what "
        "may come between the input and a convolution or pooling."
    )


def _find_pixels(producers: Array, stages: Sequence[TracedStage]) -> PixelsVertex | None:
    """Return the layout of the inputs as the image that the first window reads."""
    for count, (sums, _, window_op) in enumerate(stages):
        if not window_op or window_op.geometry.source == FLAT:
            continue
        cells = sparse.kron(
            sparse.eye_array(window_op.geometry.source.positions), np.ones((1, sums.shape[2]))
        )
        dependencies = sparse.csr_array(cells @ abs(sums.pad_columns(len(producers))))
        for producer in range(count, 0, -1):
            if not stages[producer - 1].window_op:
                previous_weights = abs(stages[producer - 1].sums.pad_columns(len(producers)))
                dependencies += (
                    dependencies[:, np.flatnonzero(producers == producer)] @ previous_weights
                )
        read = sparse.coo_array(dependencies[:, np.flatnonzero(producers == 0)])
        used, positions = np.unique(read.row, return_inverse=True)
        if len(used) > 1:
            rows, columns = np.divmod(used, window_op.geometry.columns.size)
            grid = Grid.from_size(len(set(rows)), len(set(columns)))
            return PixelsVertex(
                grid, _build_pixel_table(window_op, grid, read.shape[1], read.col, positions)
            )
    return None


def _build_pixel_table(
    window_op: WindowOp, grid: Grid, count: int, inputs: Array, positions: Array
) -> Array:
    """Return the input indices by position. Unread inputs follow the usual channel orders."""
    input_indices, channels = np.arange(count), max(count // grid.positions, 1)
    for candidate in (
        input_indices % grid.positions,
        input_indices // channels,
        np.full(count, grid.positions),
    ):
        if np.array_equal(candidate[inputs], positions):
            break
    candidate[inputs] = positions
    is_balanced = np.array_equal(np.sort(candidate), np.repeat(np.arange(grid.positions), channels))
    if not is_balanced or not np.array_equal(candidate[inputs], positions):
        raise _create_window_error(
            window_op, "what it reads is not one image that holds all the model's inputs"
        )
    return np.argsort(candidate, kind="stable")


class _LayerEmitter:
    """Signal ``k`` is ``offsets[k]`` plus ``gains[k]`` times a layer's output, or an input."""

    def __init__(self, signals: int, inputs: int, pixels: PixelsVertex | None) -> None:
        self.sources, self.positions, self.channels = np.zeros((3, signals), np.intp)
        self.gains, self.offsets = np.zeros((2, signals))
        self.pixels = pixels
        self.layers: list[Layer] = []
        table = pixels.table if pixels else np.arange(inputs)[None]
        self.grids, self.widths = [pixels.grid if pixels else FLAT], [table.shape[1]]
        self._bind_signals(table, 0)

    def expand_terms(self, sums: Affine) -> Terms:
        matrix = sums.pad_columns(len(self.gains))
        entries = sparse.coo_array(matrix)
        read = entries.col
        locations = self.sources[read], self.positions[read], self.channels[read]
        offsets = sums.offset.ravel() + matrix @ self.offsets
        name = join_layer_names(sums.layer_names)
        terms = Terms(entries.row, *locations, entries.data * self.gains[read], offsets, name)
        return terms.select_terms(terms.weights != 0)

    def emit_image(self, signals: Array, terms: Terms, activation: Activation) -> bool:
        """Emit a stage whose positions share their weights. Return whether it is such a stage."""
        grids = self._get_grids(terms)
        if len(grids) != 1 or grids == [FLAT]:
            return False
        positions = np.full(len(signals), -1)
        positions[terms.elements] = terms.positions
        constant = positions < 0
        table = np.argsort(positions, kind="stable")[constant.sum() :]
        if len(table) % grids[0].positions:
            return False
        table = table.reshape(grids[0].positions, -1)
        if not (shared := _find_shared_map(self.widths, terms, table)):
            return False
        self._bind_signals(signals[table], self._add_layer(shared, activation))
        self.offsets[signals[constant]] = activation.value(terms.offsets[None])[0, constant]
        return True

    def emit_flat(self, signals: Array, terms: Terms, activation: Activation | None) -> None:
        source = self._add_layer(self._build_flat_map(terms), activation)
        if activation:
            self._bind_signals(signals[None], source)

    def _build_flat_map(self, terms: Terms) -> ChannelMap:
        parts = [
            self._flatten_image(
                terms.select_terms(np.array([each == grid for each in self.grids])[terms.sources]),
                grid,
            )
            for grid in self._get_grids(terms) or self.grids[:1]
        ]
        sources = tuple(source for part in parts for source in part.sources)
        weights = np.concatenate([part.weights for part in parts])
        name = join_layer_names(part.layer_name for part in parts)
        return ChannelMap(sources, weights, terms.offsets, name)

    def emit_window(self, signals: Array, terms: Terms, window_op: WindowOp) -> None:
        window_op, shared, padding = self._extract_padding(terms, window_op)
        geometry, kernel, channels = window_op.geometry, window_op.kernel, len(padding)
        table: Array = signals.reshape(geometry.rows.outputs, geometry.columns.outputs, -1)
        if geometry.source != self.grids[shared.sources[0]]:
            geometry = Geometry(rows=geometry.columns, columns=geometry.rows)
            table = table.swapaxes(0, 1)
            if not isinstance(kernel, str):
                taps = np.arange(len(kernel)).reshape(geometry.columns.kernel, -1)
                kernel = kernel[taps.T.ravel()]
        table = table.reshape(geometry.grid.positions, -1)
        if geometry.source == FLAT and geometry.grid != FLAT:
            raise _create_window_error(window_op, "it makes an image of a single position")
        if isinstance(kernel, str) and (kernel == "maximum" or not geometry.padded):
            self._emit_pool(table, shared, PoolVertex(geometry, kernel))
            return
        if isinstance(kernel, str):
            check_size(geometry.taps * channels**2, "weights in one layer")
            kernel = np.tile(np.eye(channels), (geometry.taps, 1, 1))
        source, bias = self._add_layer(shared, Identity()), np.zeros(kernel.shape[2])
        if geometry.source == FLAT:
            inside = geometry.tap_positions[:, 0] >= 0
            dense = ChannelMap(
                (source,),
                kernel[inside].sum(axis=0),
                padding @ kernel[~inside].sum(axis=0),
                window_op.layer_name,
            )
            self._bind_signals(table, self._add_layer(dense, Identity()))
        else:
            windowed = ChannelMap((source,), np.concatenate(kernel), bias, window_op.layer_name)
            self._bind_signals(
                table, self._add_layer(windowed, Identity(), window=WindowVertex(geometry, padding))
            )

    def _emit_pool(self, table: Array, shared: ChannelMap, pool: PoolVertex) -> None:
        """Pool the sources directly, unless a negative gain turns a maximum into a minimum."""
        weights = shared.weights
        commutes = pool.operation == "sum" or (weights >= 0).all()
        pooling = None if pool.geometry.source == FLAT else pool
        if not commutes or np.count_nonzero(weights, axis=0).max() > 1:
            self._bind_signals(table, self._add_layer(shared, Identity(), pool=pooling))
            return
        self._bind_signals(
            table, self._add_layer(_make_identity_map(shared), Identity(), pool=pooling)
        )
        self.channels[table], self.gains[table] = abs(weights).argmax(axis=0), weights.sum(axis=0)
        self.offsets[table] = shared.bias * (pool.geometry.taps if pool.operation == "sum" else 1)

    def _extract_padding(
        self, terms: Terms, window_op: WindowOp
    ) -> tuple[WindowOp, ChannelMap, Array]:
        """Return the window with any constant border as padding, its input, and the padding."""
        geometry = window_op.geometry
        if geometry.source == FLAT:
            return window_op, self._build_flat_map(terms), np.zeros(len(terms.offsets))
        table = np.arange(len(terms.offsets)).reshape(*geometry.source, -1)
        varying: Array = np.asarray(np.isin(table, terms.elements).any(axis=2))
        grids = self._get_grids(terms)
        if len(grids) != 1:
            raise _create_window_error(
                window_op, "what it reads is constant, or comes from images of several sizes"
            )
        rows, columns = (np.flatnonzero(varying.any(axis=axis)) for axis in (1, 0))
        inner = table[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        height, width, channels = inner.shape
        shared = _find_shared_map(self.widths, terms, inner.reshape(-1, channels))
        if not shared or Grid.from_size(height, width) != grids[0]:
            raise _create_window_error(
                window_op, "what it reads is not computed alike at each position of an image"
            )
        border = terms.offsets[table[~varying]]
        padding = border[0] if len(border) else np.zeros(channels)
        axes = _crop_axis(geometry.rows, rows), _crop_axis(geometry.columns, columns)
        window_op = window_op._replace(geometry=Geometry(rows=axes[0], columns=axes[1]))
        if isinstance(window_op.kernel, str) and window_op.kernel == "maximum":
            if (border > self._get_lower_bounds(shared)).any() or (
                window_op.geometry.tap_positions < 0
            ).all(axis=0).any():
                raise _create_window_error(window_op, "its padding can be a maximum")
        elif (border != padding).any() or (geometry.padded and padding.any()):
            raise _create_window_error(window_op, "its image is padded with several values")
        return window_op, shared, padding

    def _get_lower_bounds(self, shared: ChannelMap) -> Array:
        """Return a lower bound for each channel."""
        rectified = all(
            source and isinstance(self.layers[source - 1].activation, Relu)
            for source in shared.sources
        )
        # Exporters write the lowest float for minus infinity.
        return np.where(rectified & (shared.weights >= 0).all(axis=0), shared.bias, -1e38)

    def _flatten_image(self, terms: Terms, grid: Grid) -> ChannelMap:
        """Return a map on flat sources for terms on one grid. Uniform weights become pooling."""
        sources, totals = _build_matrix(self.widths, terms, terms.weights)
        check_size(totals.shape[0] * totals.shape[1], "weights in one layer")
        means = ChannelMap(
            sources,
            totals.toarray().T / grid.positions,
            np.zeros(totals.shape[0]),
            terms.layer_name,
        )
        if grid == FLAT:
            return means
        geometry, squares = (
            Geometry.make_global(grid),
            _build_matrix(self.widths, terms, terms.weights**2)[1],
        )
        if np.allclose(
            squares.toarray().T / grid.positions, means.weights**2, RELATIVE_TOLERANCE**1.5, 0
        ):
            pooled = self._add_layer(
                _make_identity_map(means), Identity(), pool=PoolVertex(geometry, "sum")
            )
            return means._replace(sources=(pooled,))
        check_size(grid.positions * means.weights.size, "weights in one layer")
        weights = np.zeros((grid.positions, *means.weights.shape))
        np.add.at(
            weights,
            (terms.positions, _get_column_indices(self.widths, terms), terms.elements),
            terms.weights,
        )
        window = WindowVertex(geometry, np.zeros(weights.shape[1]))
        source = self._add_layer(
            means._replace(weights=np.concatenate(weights)), Identity(), window=window
        )
        return ChannelMap((source,), np.eye(len(means.bias)), means.bias)

    def _get_grids(self, terms: Terms) -> list[Grid]:
        return sorted({self.grids[source] for source in np.unique(terms.sources)})

    def _add_layer(
        self,
        sums: ChannelMap,
        activation: Activation | None,
        *,
        window: WindowVertex | None = None,
        pool: PoolVertex | None = None,
    ) -> int:
        """Append a layer, and return its source index."""
        pixels = self.pixels if 0 in sums.sources else None
        adder = Adder(sums.weights, sums.bias)
        self.layers.append(
            Layer(sums.sources, adder, activation, None, pixels, window, pool, sums.layer_name)
        )
        window_vertex = pool or window
        self.grids.append(
            window_vertex.geometry.grid if window_vertex else self.grids[sums.sources[0]]
        )
        self.widths.append(len(sums.bias))
        return len(self.layers)

    def _bind_signals(self, table: Array, source: int) -> None:
        """Bind the signal ``table[p, c]`` to channel ``c`` of ``source`` at position ``p``."""
        self.sources[table], self.gains[table] = source, 1
        self.positions[table], self.channels[table] = np.indices(table.shape)


def _find_shared_map(widths: Sequence[int], terms: Terms, table: Array) -> ChannelMap | None:
    """Return the one map that computes ``table[p]`` from each position ``p``, if any."""
    positions = np.full(len(terms.offsets), -1)
    positions[table] = np.arange(len(table))[:, None]
    if not np.array_equal(positions[terms.elements], terms.positions):
        return None
    sources, matrix = _build_matrix(widths, terms, terms.weights)
    check_size(table.shape[1] * matrix.shape[1], "weights in one layer")
    first = np.tile(table[0], len(table))
    if abs(matrix[table.ravel()] - matrix[first]).max() > RELATIVE_TOLERANCE * abs(matrix).max():
        return None
    offsets = terms.offsets[table]
    if abs(offsets - offsets[0]).max() > RELATIVE_TOLERANCE * abs(offsets).max():
        return None
    return ChannelMap(sources, matrix[table[0]].toarray().T, offsets[0], terms.layer_name)


def _get_column_indices(widths: Sequence[int], terms: Terms) -> Array:
    """Return each term's index among the channels of the sources, which have ``widths``."""
    read_widths = np.isin(np.arange(len(widths)), terms.sources) * np.array(widths)
    columns: Array = (np.cumsum(read_widths) - read_widths)[terms.sources] + terms.channels
    return columns


def _build_matrix(
    widths: Sequence[int], terms: Terms, values: Array
) -> tuple[tuple[int, ...], sparse.csr_array]:
    """Return the sources, and the sums of ``values`` by element and channel."""
    sources = tuple(np.unique(terms.sources).tolist()) or (0,)
    shape = len(terms.offsets), sum(widths[source] for source in sources)
    return sources, sparse.csr_array(
        (values, (terms.elements, _get_column_indices(widths, terms))), shape
    )


def _make_identity_map(sums: ChannelMap) -> ChannelMap:
    """Return the identity map on the sources of ``sums``."""
    check_size(len(sums.weights) ** 2, "weights in one layer")
    return ChannelMap(sums.sources, np.eye(len(sums.weights)), np.zeros(len(sums.weights)))


def _crop_axis(axis: Axis, inner: Array) -> Axis:
    """Return the same window, with all but the ``inner`` positions counted as padding."""
    first, end = int(inner[0]), int(inner[-1]) + 1
    margins = {"before": axis.before + first, "after": axis.after + axis.size - end}
    return axis.model_copy(update={"size": end - first, **margins})
