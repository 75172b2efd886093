"""Small random networks and tasks."""

import numpy as np

from binsum.quant.graph.activations import Tanh
from binsum.quant.graph.dual_graph import Duals, Vertex
from binsum.quant.graph.layers import Layer, LayeredNetwork
from binsum.quant.graph.vertices import Adder, Products
from binsum.quant.problem import Rows


class SineGate(Vertex):
    """A vertex that is neither quasi-linear nor of one variable: ``sin(gain * a) * b``."""

    def rule(self, left, right):
        gain = self.parameters["gain"]

        def pullback(dual, requires_grad):
            inner = dual * right * np.cos(gain * left)
            duals = (inner * gain, dual * np.sin(gain * left))
            return Duals(duals, {"gain": (inner * left).sum(axis=0)})

        return np.sin(gain * left) * right, pullback


def make_random_adder(random, inputs, outputs):
    return Adder(random.normal(size=(inputs, outputs)) / inputs**0.5, random.normal(size=outputs))


def make_random_network(
    random, sizes=(5, 6, 4, 3), activation=Tanh, *, with_skips_and_products=False
):
    """Return a layered network. Skip connections and products are optional."""
    layers = []
    for index, width in enumerate(sizes[1:]):
        sources = (index, 0) if with_skips_and_products and index else (index,)
        reads = sum(sizes[source] for source in sources)
        products = (
            Products(*random.integers(reads, size=(2, 3))) if with_skips_and_products else None
        )
        adder = make_random_adder(random, reads + 3 * with_skips_and_products, width)
        after = activation() if index + 2 < len(sizes) else None
        layers.append(Layer(sources, adder, after, products))
    return LayeredNetwork(sizes[0], layers)


def make_correlated_rows(random, rows, columns):
    mixing = np.eye(columns) + random.normal(size=(columns, columns)) / 2
    return random.normal(size=(rows, columns)) @ mixing + random.normal(size=columns)


def make_quadrant_rows(random, rows=1000, columns=6):
    """Four classes, given by the signs of columns 1 and 3. The other columns are noise."""
    inputs = random.normal(size=(rows, columns))
    inputs[:, [1, 3]] += 0.2 * np.sign(inputs[:, [1, 3]])
    classes = 2 * (inputs[:, 1] > 0) + (inputs[:, 3] > 0)
    return Rows((inputs * 10 + 50).astype(np.float32), classes)
