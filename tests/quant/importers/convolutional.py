"""Random convolutional exports."""

from random import Random

import numpy as np

from tests.quant.importers.graphs import OnnxGraphBuilder, run_onnxruntime


def build_random_cnn(seed):
    """A sequence or image in either channel order, some random blocks, and a dense layer."""
    net = _RandomCnnBuilder(seed)
    net.add_convolution()
    blocks = [
        net.add_convolution,
        net.add_activation,
        net.add_normalization,
        net.add_pooling,
        net.add_residual,
        net.add_concatenation,
    ]
    for block in net.draw.choices(blocks, [2, 3, 2, 3, 1, 1], k=net.draw.randint(0, 5)):
        if np.prod(net.sizes) > 1:
            block()
    return net.build_model()


class _RandomCnnBuilder:
    def __init__(self, seed):
        self.draw, self.g = draw, g = Random(seed), OnnxGraphBuilder(19, seed=seed)
        self.rank = draw.randint(1, 2)
        sizes, channels = [draw.randint(4, 9) for _ in range(self.rank)], draw.randint(1, 4)
        if self.rank == 2 and draw.random() < 0.15:
            sizes[draw.randrange(2)] = 1
        self.inputs = channels * int(np.prod(sizes))
        if draw.random() < 0.5:
            self._continue_from(g.input("n", channels, *sizes))
        else:
            order = [0, self.rank + 1, *range(1, self.rank + 1)]
            self._continue_from(g.Transpose(g.input("n", *sizes, channels), perm=order))
        draw.choice(
            [self.add_normalization, self.add_activation, self.add_normalization, list, list]
        )()

    def add_convolution(self):
        draw, g, x = self.draw, self.g, self.x
        groups = draw.choice([k for k in (1, 1, 2, 3, 4) if self.channels % k == 0])
        kernel, window = self._draw_window()
        if "pads" in window and draw.random() < 0.3:
            before, after = np.reshape(window.pop("pads"), (2, -1)).tolist()
            x = g.Pad(x, [0, 0, *before, 0, 0, *after], draw.choice([0.0, 1.5]))
        outputs = groups * draw.randint(1, 3)
        weights = g.normal(outputs, self.channels // groups, *kernel) / 2
        bias = [g.normal(outputs)] * draw.randint(0, 1)
        self._continue_from(g.Conv(x, weights, *bias, group=groups, **window))

    def add_activation(self):
        kind = self.draw.choice(["Relu", "Relu", "Tanh", "Abs", "PRelu"])
        slopes = [self.g.normal(self.channels, *[1] * self.rank)] * (kind == "PRelu")
        self.x = getattr(self.g, kind)(self.x, *slopes)

    def add_normalization(self):
        gains, *others = self.g.normal(3, self.channels)
        gains[1:] *= self.draw.random() < 0.8
        gains = abs(gains) if self.draw.random() < 0.5 else gains
        self.x = self.g.BatchNormalization(self.x, gains, *others, np.ones(self.channels))

    def add_pooling(self):
        kernel, window = self._draw_window(pooling=True)
        if self.draw.random() < 0.6:
            ceiling = self.draw.randint(0, 1) * ("auto_pad" not in window)
            self._continue_from(
                self.g.MaxPool(self.x, kernel_shape=kernel, ceil_mode=ceiling, **window)
            )
        else:
            self._continue_from(
                self.g.AveragePool(self.x, kernel_shape=kernel, count_include_pad=1, **window)
            )

    def add_residual(self):
        self.x = self.g.Add(self.x, self._add_same_convolution(self.channels))

    def add_concatenation(self):
        self._continue_from(self.g.Concat(self._add_same_convolution(2), self.x, axis=1))

    def build_model(self):
        g, axes = self.g, list(range(2, 2 + self.rank))
        endings = [
            g.Identity,
            lambda x: g.Transpose(x, perm=[0, *axes, 1]),
            lambda x: g.AveragePool(
                x,
                kernel_shape=[3] * self.rank,
                strides=[2] * self.rank,
                pads=[1] * 2 * self.rank,
                ceil_mode=1,
            ),
            g.GlobalAveragePool,
            g.GlobalMaxPool,
            lambda x: g.ReduceMax(x, axes, keepdims=0),
        ]
        self._continue_from(g.Flatten(self.draw.choice(endings)(self.x)))
        return g.model(g.dense(self.x, self.channels, 3))

    def _add_same_convolution(self, outputs):
        weights = self.g.normal(outputs, self.channels, *[2] * self.rank) / 2
        return self.g.Relu(self.g.Conv(self.x, weights, auto_pad="SAME_LOWER"))

    def _draw_window(self, *, pooling=False):
        draw = self.draw
        kernel = [draw.randint(1, min(size, 3)) for size in self.sizes]
        window = {"strides": [draw.randint(1, min(k + (not pooling), 2)) for k in kernel]}
        if draw.random() < 0.3:
            return kernel, {
                **window,
                "auto_pad": draw.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]),
            }
        pairs = list(zip(kernel, self.sizes, strict=True))
        window["pads"] = [
            draw.randint(0, k - pooling) * draw.randint(0, n > 1) for k, n in pairs * 2
        ]
        return kernel, {
            **window,
            "dilations": [draw.randint(1, 1 + (2 * k <= n)) for k, n in pairs],
        }

    def _continue_from(self, tensor):
        """Go on from this tensor, whose shape onnxruntime tells."""
        self.x = tensor
        shape = self.g.Shape(tensor)
        _, self.channels, *self.sizes = run_onnxruntime(
            self.g.model(shape), np.zeros((1, self.inputs))
        )[0].tolist()
