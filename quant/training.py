"""Training by gradient descent, with gradients from the dual graph (backpropagation)."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from binsum.quant.accuracy import compute_class_weights
from binsum.quant.graph.activations import Relu, Tanh, Threshold
from binsum.quant.graph.dual_graph import Floats, Network, get_samples_per_batch
from binsum.quant.graph.layers import (
    Layer,
    LayeredNetwork,
    concatenate_source_values,
    create_default_layer_names,
    fold_input_affine,
    replace_weights,
)
from binsum.quant.graph.losses import Loss, create_loss, softmax
from binsum.quant.graph.optimizer import Adam
from binsum.quant.graph.spatial import PixelsVertex
from binsum.quant.graph.training_vertices import NoisyAdder, SoftThreshold
from binsum.quant.graph.vertices import Adder, Products
from binsum.quant.moments import check_rows
from binsum.quant.problem import Rows
from binsum.support.choices import check_choice
from binsum.support.errors import BinsumError

ActivationName = Literal["relu", "tanh", "threshold"]
# Called with the completed fraction of the steps and the current network. True stops training.
StopCallback = Callable[[float, Network], object]

ACTIVATIONS = {"relu": Relu, "tanh": Tanh, "threshold": Threshold}
BATCH_ROWS, MIN_BATCH_ROWS, BATCH_POSITIONS = 256, 32, 1 << 16
REFERENCE_MACS_PER_STEP = 16_000_000
MAX_WEIGHTS = 50_000_000
MAX_QUADRATIC_INPUTS = 256
WEIGHT_DECAY = 0.03


def get_batch_size(pixels: PixelsVertex | None) -> int:
    """Return the batch size. An image contributes a row per position, so it needs fewer samples."""
    sample_count = get_samples_per_batch(BATCH_POSITIONS, pixels.positions if pixels else 1)
    return min(max(sample_count, MIN_BATCH_ROWS), BATCH_ROWS)


def scale_step_count(network: LayeredNetwork, steps: int, *, min_steps: int) -> int:
    """Reduce ``steps``, to no fewer than ``min_steps``, for an expensive convolutional network.

    Steps become cheaper as the network is pruned, so their count falls more slowly than their cost
    rises.
    """
    if not (pixels := network.pixels):
        return steps
    # A layer without a window has the positions of its source.
    positions, mac_count = [pixels.positions], 0
    for layer in network.layers:
        position_count = layer.window.positions if layer.window else positions[layer.sources[0]]
        mac_count += (
            position_count * int(np.count_nonzero(layer.adder.weights)) * get_batch_size(pixels)
        )
        positions.append(layer.pool.positions if layer.pool else position_count)
    fraction = (REFERENCE_MACS_PER_STEP / max(mac_count, REFERENCE_MACS_PER_STEP)) ** 0.75
    return min(max(round(fraction * steps), min_steps), steps)


def descend(
    network: Network,
    batches: Iterable[tuple[Floats, Floats]],
    loss: Loss,
    rates: Iterable[float],
    *,
    after_step: Callable[[int], object] | None = None,
    optimizer: Adam | None = None,
) -> Adam:
    """Take one in-place Adam step per learning rate, each on the mean loss of the next batch.

    A batch is a pair of inputs and targets. ``after_step`` is called with the number of completed
    steps, and stops the descent by returning a true value. Pass the returned ``optimizer`` to a
    later call to resume with its moment estimates.
    """
    optimizer = optimizer or Adam(network)
    for step, (rate, (inputs, targets)) in enumerate(zip(rates, batches, strict=False), 1):
        trace = network.forward(inputs)
        seed = loss.compute_dual(trace.output, targets)
        seed *= 1 / len(inputs)
        optimizer.apply_gradients(trace.backward(seed, by_input=False), rate)
        if after_step and after_step(step):
            break
    return optimizer


def _generate_batches(
    inputs: NDArray[Any],
    targets: Floats,
    generator: np.random.Generator,
    *,
    batch_size: int = BATCH_ROWS,
) -> Iterator[tuple[Floats, Floats]]:
    """Yield full batches indefinitely, reshuffled for each epoch, with float32 inputs."""
    batch_size = min(batch_size, len(inputs))
    while True:
        order = generator.permutation(len(inputs))
        for indices in order[: len(order) - len(order) % batch_size].reshape(-1, batch_size):
            batch = inputs.take(indices, axis=0).astype(np.float32, copy=False)
            yield batch, targets.take(indices, axis=0)


def make_rate_schedule(peak: float, steps: int) -> list[float]:
    """Return learning rates that warm up over 5% of ``steps`` and decay to 0 over the last half."""
    progress = (np.arange(steps) + 0.5) / max(steps, 1)
    return list(map(float, peak * np.minimum(1, np.minimum(20 * progress, 2 - 2 * progress))))


def fit(
    rows: Rows,
    *,
    classifier: bool,
    hidden: Sequence[int] = (64, 32),
    activation: ActivationName = "relu",
    quadratic: bool = False,
    balance: bool = False,
    steps: int | None = None,
    noise: float = 0.04,
    seed: int = 0,
    stop: StopCallback | None = None,
) -> LayeredNetwork:
    """Train a new layered network whose inputs are the unnormalized rows.

    With ``quadratic``, the first layer also reads every product of two inputs. With ``balance``,
    all classes have equal weight in the loss. ``steps`` defaults to 300 epochs, clipped to between
    1,000 and 20,000 batches. Each step multiplies every weight by random noise of relative size
    ``noise``, which favours flat minima. ``stop`` is called after each epoch.
    """
    check_choice("activation", activation, ActivationName)
    if rows.targets is None or not len(rows):
        raise BinsumError("Training needs rows with labels. Name the label column with --label.")
    if min(hidden, default=1) < 1:
        raise BinsumError(f"hidden={list(hidden)}: each layer needs at least one neuron.")
    input_count = rows.inputs.shape[1]
    if quadratic and input_count > MAX_QUADRATIC_INPUTS:
        raise BinsumError(
            f"quadratic supports up to {MAX_QUADRATIC_INPUTS} inputs, not {input_count}. "
            "Train without it, and use binsum explain to select the columns to keep."
        )
    output_count = max(2, int(rows.targets.max()) + 1) if classifier else rows.targets.shape[1]
    sizes = [input_count + quadratic * input_count * (input_count + 1) // 2, *hidden, output_count]
    if (weight_count := sum(left * right for left, right in pairwise(sizes))) > MAX_WEIGHTS:
        raise BinsumError(
            f"hidden={list(hidden)} gives {weight_count:,} weights; the limit is {MAX_WEIGHTS:,}. "
            "Choose smaller hidden layers."
        )
    generator = np.random.default_rng(seed)
    layers, names = [], create_default_layer_names(len(hidden) + 1)
    for index, shape in enumerate(pairwise(sizes)):
        weights = generator.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)
        adder = Adder(weights, np.zeros(shape[1], np.float32))
        function = ACTIVATIONS[activation]() if index < len(hidden) else None
        layers.append(Layer((index,), adder, function, name=names[index]))
    if quadratic:
        left, right = np.triu_indices(input_count)
        layers[0] = replace(layers[0], products=Products(left.tolist(), right.tolist()))
    targets = np.eye(output_count, dtype=np.float32)[rows.targets] if classifier else rows.targets
    if classifier and balance:
        targets *= compute_class_weights(rows.targets)[:, None]
    if steps is None:
        steps = min(max(300 * len(rows) // BATCH_ROWS, 1_000), 20_000)
    standardizer = _Standardizer(rows.inputs, targets, classifier=classifier)
    # The data cannot train the weights of a constant column, so zero their random initial values.
    varying = rows.inputs.min(axis=0) < rows.inputs.max(axis=0)
    layers[0] = fold_input_affine(layers[0], varying.astype(float), np.zeros(input_count))
    return _train_layers(
        layers,
        standardizer,
        make_rate_schedule(1e-2, steps),
        noise,
        generator,
        stop,
        from_scratch=True,
    )


def compute_distillation_targets(teacher: Network, rows: Rows, *, classifier: bool) -> Floats:
    """Return the outputs of ``teacher``, averaged with the labels if ``rows`` has any."""
    outputs = teacher(rows.inputs).astype(np.float32)
    targets = softmax(outputs) if classifier else outputs
    if rows.targets is not None and classifier:
        targets /= 2
        targets[np.arange(len(rows)), rows.targets] += 0.5
    elif rows.targets is not None:
        targets += (rows.targets - targets) / 2
    return targets


def retrain(
    network: Network,
    inputs: NDArray[Any],
    targets: Floats,
    *,
    classifier: bool,
    steps: int = 1_000,
    rate: float = 3e-3,
    noise: float = 0.0,
    reinitialize: bool = False,
    seed: int = 0,
    stop: StopCallback | None = None,
) -> LayeredNetwork:
    """Return a fine-tuned copy of a layered network. Weights that are zero stay zero.

    ``targets`` has the shape of the outputs: class probabilities, or real values. With
    ``reinitialize`` the copy starts from random weights.
    """
    check_rows(inputs, network.inputs)
    network = LayeredNetwork.from_graph(network)
    standardizer = _Standardizer(inputs, targets, classifier=classifier, pixels=network.pixels)
    if any(layer.products for layer in network.layers):
        # Centring a product's factors would create linear terms whose weights must stay zero.
        standardizer.scale = np.hypot(standardizer.scale, standardizer.mean)
        standardizer.mean = np.zeros_like(standardizer.mean)
    generator, layers = np.random.default_rng(seed), standardizer.standardize_layers(network.layers)
    # Sum pooling scales a signal by its tap count, so initial weights on it are divided by that.
    tap_counts = [1] + [
        layer.pool.geometry.taps if layer.pool and layer.pool.operation == "sum" else 1
        for layer in layers
    ]
    for layer in layers if reinitialize else ():
        adder, nonzero = layer.adder, layer.adder.weights != 0
        initial_weights = generator.standard_normal(nonzero.shape) * nonzero
        initial_weights /= max(tap_counts[source] for source in layer.sources)
        adder.weights[:], adder.bias[:] = initial_weights / np.sqrt(nonzero.sum(axis=0).clip(1)), 0
    return _train_layers(
        layers,
        standardizer,
        make_rate_schedule(rate, steps),
        noise,
        generator,
        stop,
        from_scratch=reinitialize,
    )


class _Standardizer:
    """Standardizes inputs and targets, so that one learning rate suits all weights."""

    def __init__(
        self,
        inputs: NDArray[Any],
        targets: Floats,
        *,
        classifier: bool,
        pixels: PixelsVertex | None = None,
    ) -> None:
        check_rows(inputs)
        check_rows(targets)
        if len(inputs) != len(targets):
            raise BinsumError(f"inputs has {len(inputs)} rows, but targets has {len(targets)}.")
        self.loss = create_loss(classifier=classifier)
        self.mean, self.scale = _compute_mean_and_scale(inputs)
        if pixels:
            means, scales = self.mean[pixels.table], self.scale[pixels.table]
            self.mean[pixels.table] = means.mean(axis=0)
            self.scale[pixels.table] = np.sqrt(np.square(scales).mean(axis=0) + means.var(axis=0))
        self.channels = pixels.table[0] if pixels else slice(None)
        self.batch_rows = get_batch_size(pixels)
        identity: tuple[Floats, Floats] = (np.zeros(1), np.ones(1))
        self.output_mean, self.output_scale = (
            identity if classifier else _compute_mean_and_scale(targets)
        )
        self.inputs = inputs
        self.targets = ((targets - self.output_mean) / self.output_scale).astype(np.float32)

    def generate_batches(self, generator: np.random.Generator) -> Iterator[tuple[Floats, Floats]]:
        mean, gain = self.mean.astype(np.float32), (1 / self.scale).astype(np.float32)
        for inputs, targets in _generate_batches(
            self.inputs, self.targets, generator, batch_size=self.batch_rows
        ):
            inputs -= mean
            inputs *= gain
            yield inputs, targets

    def standardize_layers(self, layers: Sequence[Layer]) -> list[Layer]:
        """Return copies of ``layers``, converted from the data's units to standardized units."""
        shift = -self.output_mean / self.output_scale
        scale, mean = self.scale[self.channels], self.mean[self.channels]
        return _fold_affine_maps(layers, scale, mean, 1 / self.output_scale, shift)

    def unstandardize_layers(self, layers: Sequence[Layer]) -> list[Layer]:
        """Invert ``standardize_layers``."""
        scale, mean = self.scale[self.channels], self.mean[self.channels]
        return _fold_affine_maps(
            layers, 1 / scale, -mean / scale, self.output_scale, self.output_mean
        )


def _compute_mean_and_scale(columns: NDArray[Any]) -> tuple[Floats, Floats]:
    low, high = columns.min(axis=0).astype(float), columns.max(axis=0).astype(float)
    sample = columns[:: len(columns) // 4096 + 1]
    # The standard deviation alone would overscale the rare outliers of a near-constant column.
    scale = np.maximum(sample.std(axis=0, dtype=float), (high - low) / 10)
    return sample.mean(axis=0, dtype=float), np.where(high > low, scale, np.maximum(abs(low), 1))


def _fold_affine_maps(
    layers: Sequence[Layer], scale: Floats, offset: Floats, gain: Floats, shift: Floats
) -> list[Layer]:
    """Return layers for ``u -> gain * F(scale * u + offset) + shift``; ``layers`` computes F."""
    hidden_widths = [len(layer.adder.bias) for layer in layers]
    scales, offsets = [scale, *map(np.ones, hidden_widths)], [offset, *map(np.zeros, hidden_widths)]
    *others, last = [
        fold_input_affine(
            layer,
            concatenate_source_values(layer, scales),
            concatenate_source_values(layer, offsets),
        )
        for layer in layers
    ]
    return [
        *others,
        replace_weights(last, last.adder.weights * gain, last.adder.bias * gain + shift),
    ]


def _train_layers(
    layers: Sequence[Layer],
    standardizer: _Standardizer,
    rates: Sequence[float],
    noise: float,
    generator: np.random.Generator,
    stop: StopCallback | None,
    *,
    from_scratch: bool = False,
) -> LayeredNetwork:
    if not rates:
        raise BinsumError("steps must be at least 1.")
    input_count = len(standardizer.mean)
    soft_threshold = SoftThreshold(softness=float(from_scratch))
    surrogates = [
        replace(
            layer,
            adder=NoisyAdder(layer.adder, noise, generator),
            activation=soft_threshold
            if isinstance(layer.activation, Threshold)
            else layer.activation,
        )
        for layer in layers
    ]
    masks = [
        (layer.adder.weights, (layer.adder.weights != 0).astype(np.float32))
        for layer in surrogates
        if not layer.adder.weights.all()
    ]
    steps_per_epoch = max(len(standardizer.inputs) // standardizer.batch_rows, 1)

    def export_network() -> LayeredNetwork:
        trained = [
            replace(layer, adder=surrogate.adder)
            for layer, surrogate in zip(layers, surrogates, strict=True)
        ]
        return LayeredNetwork(input_count, standardizer.unstandardize_layers(trained))

    def after_step(step: int) -> object:
        for weights, mask in masks:
            weights *= mask
        if from_scratch:
            soft_threshold.softness = max(0.0, 1 - 1.5 * step / len(rates))
            for layer in surrogates:
                layer.adder.parameters["weights"] *= 1 - WEIGHT_DECAY * rates[step - 1]
        return stop and step % steps_per_epoch == 0 and stop(step / len(rates), export_network())

    network = LayeredNetwork(input_count, surrogates)
    descend(
        network,
        standardizer.generate_batches(generator),
        standardizer.loss,
        rates,
        after_step=after_step,
    )
    return export_network()
