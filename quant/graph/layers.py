"""The layered form of a network, which importers produce and the compiler reads."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike

from binsum.quant.graph.activations import Activation
from binsum.quant.graph.dual_graph import Floats, Network, NetworkStep, Vertex
from binsum.quant.graph.spatial import PixelsVertex, PoolVertex, WindowVertex
from binsum.quant.graph.vertices import Adder, Products, concatenate_signals
from binsum.support.errors import BinsumError


@dataclass(frozen=True)
class Layer:
    """Adders and the activation that follows them.

    ``sources`` are the layers whose outputs it concatenates, where 0 is the network's input
    and ``k + 1`` is the output of layer ``k``. After these, the adders also read their
    ``products``, if any. The last layer, and only that one, has no activation.

    In a convolutional network, the layers that read the input do so through its ``pixels``. The
    adders of a layer with a ``window`` read that instead of the sources, and a ``pool`` follows
    the activation. An image is flattened by a window that covers it.

    ``name`` identifies the source model's layer whose weights the adders hold. A layer that only
    pools, adds or quantizes has none.
    """

    sources: tuple[int, ...]
    adder: Adder
    activation: Activation | None
    products: Products | None = None
    pixels: PixelsVertex | None = None
    window: WindowVertex | None = None
    pool: PoolVertex | None = None
    name: str | None = None

    def add_steps(self, network: Network, sources: Sequence[int]) -> int:
        """Append the layer's vertices, which read the signals ``sources``. Return its output."""
        if self.window:
            sources = [network.add(self.window, *sources)]
        if self.products:
            sources = [*sources, network.add(self.products, *sources)]
        output = network.add(self.adder, *sources)
        for vertex in filter(None, (self.activation, self.pool)):
            output = network.add(vertex)
        return output


class LayeredNetwork(Network):
    """A network whose steps are derived from its ``layers``, with which it shares the vertices.

    ``output_signals[k]`` is the index of the signal that layers read as source ``k``.
    """

    def __init__(self, inputs: int, layers: Iterable[Layer]) -> None:
        super().__init__(inputs)
        self.layers = tuple(layers)
        self.pixels = next((layer.pixels for layer in self.layers if layer.pixels), None)
        signals = [self.add(self.pixels) if self.pixels else 0]
        for layer in self.layers:
            signals.append(layer.add_steps(self, [signals[source] for source in layer.sources]))
        self.output_signals = tuple(signals)
        self._derived_steps = list(self.steps)

    @classmethod
    def from_graph(cls, network: Network) -> LayeredNetwork:
        """Return the layered form of any network, for the entry points that users call.

        Only a graph that was built or edited by hand is matched against the layer pattern.
        """
        if isinstance(network, cls) and network.steps == network._derived_steps:
            return network
        layered = cls(network.inputs, layers := _match_layers(network.steps))
        is_linear = [layer.activation is None for layer in layers]
        if is_linear != [False] * (len(layers) - 1) + [True] or layered.steps != network.steps:
            raise BinsumError(
                "The network is not made of layers: each adder must be followed by one activation, "
                "except the last. Build it as a binsum.quant.graph.layers.LayeredNetwork."
            )
        return layered

    @property
    def channel_counts(self) -> list[int]:
        """The channel count of each source: the input, then each layer."""
        return [self.inputs] + [len(layer.adder.bias) for layer in self.layers]

    def replace_layers(self, layers: Iterable[Layer]) -> LayeredNetwork:
        """Return the network of ``layers`` on the same inputs."""
        return LayeredNetwork(self.inputs, layers)

    def cast_weights(self, precision: DTypeLike) -> LayeredNetwork:
        """Return a copy whose weights have the type ``precision``."""
        return self.replace_layers(
            replace(
                layer, adder=Adder(*(x.astype(precision) for x in layer.adder.parameters.values()))
            )
            for layer in self.layers
        )


def _match_layers(steps: Sequence[NetworkStep]) -> list[Layer]:
    """Return a layer for each adder in ``steps``, with the adjacent vertices that fit it."""

    def get_vertex[Kind: Vertex](index: int, kind: type[Kind]) -> Kind | None:
        vertex = steps[index].vertex if 0 <= index < len(steps) else None
        return vertex if isinstance(vertex, kind) else None

    layers: list[Layer] = []
    pixels = get_vertex(0, PixelsVertex)
    outputs = {1 if pixels else 0: 0}
    for index, (vertex, sources) in enumerate(steps):
        if isinstance(vertex, Adder):
            window, pool = get_vertex(index - 1, WindowVertex), get_vertex(index + 2, PoolVertex)
            sources = steps[index - 1].sources if window else sources
            read = tuple(outputs[source] for source in sources if source in outputs)
            neighbors = get_vertex(index + 1, Activation), get_vertex(index - 1, Products)  # type: ignore[type-abstract]
            layers.append(
                Layer(read, vertex, *neighbors, pixels if 0 in read else None, window, pool)
            )
            outputs[index + 2 + bool(pool)] = len(layers)
    return layers


def join_layer_names(names: Iterable[str | None]) -> str | None:
    """Return the name of a layer that merges the source model's layers ``names``."""
    return " + ".join(dict.fromkeys(filter(None, names))) or None


def create_default_layer_names(layer_count: int) -> list[str]:
    """Return names for the layers of a multilayer perceptron that has none of its own."""
    return [*(f"hidden_{number}" for number in range(1, layer_count)), "output"]


def check_dense(network: Network, operation: str) -> None:
    if network.positions > 1:
        raise BinsumError(
            f"{operation} takes only dense networks, and this one is convolutional. "
            "binsum compile takes it as it is, and prunes its kernels."
        )


def concatenate_source_values(layer: Layer, per_source: Sequence[Floats]) -> Floats:
    """Concatenate the per-channel values of the sources that ``layer`` reads."""
    return concatenate_signals([per_source[source][None] for source in layer.sources]).ravel()


def fold_input_affine(layer: Layer, scale: Floats, offset: Floats) -> Layer:
    """Return the layer that computes for ``u`` what ``layer`` computes for ``scale * u + offset``.

    Both have one value for each channel that the layer reads. A scale of 0 makes the channel a
    constant, except in a window.
    """
    if window := layer.window:
        layer = replace(
            layer, window=WindowVertex(window.geometry, (window.padding - offset) / scale)
        )
        scale, offset = np.tile(scale, window.geometry.taps), np.tile(offset, window.geometry.taps)
    weights = layer.adder.weights.astype(float)
    linear, quadratic = weights[: len(scale)], weights[len(scale) :]
    bias = layer.adder.bias + offset @ linear
    if layer.products:
        left, right = layer.products.left, layer.products.right
        bias += (offset[left] * offset[right]) @ quadratic
        np.add.at(linear, left, offset[right, None] * quadratic)
        np.add.at(linear, right, offset[left, None] * quadratic)
        quadratic *= scale[left, None] * scale[right, None]
    linear *= scale[:, None]
    return replace_weights(layer, weights, bias)


def replace_weights(layer: Layer, weights: Floats, bias: Floats) -> Layer:
    """Return ``layer`` with copies of ``weights`` and ``bias``, in its adder's precision."""
    precision = layer.adder.weights.dtype
    return replace(layer, adder=Adder(weights.astype(precision, "C"), bias.astype(precision)))
