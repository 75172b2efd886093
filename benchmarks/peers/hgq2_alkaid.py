"""Tune a float network with HGQ2's quantization-aware training, and compile it with alkaid.

Training and calibration see the training rows only, and the last step's network is the result.
"""

import os

# Keras picks its backend on import.
os.environ["KERAS_BACKEND"] = "jax"

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
from alkaid.converter import trace_model
from harness import (
    Dense,
    Floats,
    Integers,
    Stopwatch,
    compile_logic,
    compute_activations,
    create_argument_parser,
    read_dataset,
    read_network,
    write_results,
)
from hgq.config import QuantizerConfig
from hgq.constraints import MinMax
from hgq.layers import QDense
from hgq.utils import trace_minmax
from scipy.special import softmax

STEPS_PER_CALL = 1000
BETA_GROWTH_FACTOR = 50
# Adam's step size is scale-invariant, so inputs are scaled to the deviation of pixels in 0..1.
INPUT_STD = 1 / 3


def build_model(layers: list[Dense], *, input_shift: int, weight_bits: int) -> keras.Model:
    """Convert the float network to HGQ2. Its inputs are the ports divided by `2**input_shift`."""
    activation = source = keras.Input((len(layers[0].weights),))
    for index, (weights, bias) in enumerate(layers):
        if index == 0:
            weights = weights * 2.0**input_shift
            # Truncating a port costs no logic; bits below its LSB would only add resource loss.
            input_options = {"round_mode": "TRN", "f0": input_shift, "fc": MinMax(-24, input_shift)}
        else:
            input_options = {"round_mode": "RND", "f0": 5}
        layer = QDense(
            len(bias),
            activation="relu" if index < len(layers) - 1 else None,
            iq_conf=QuantizerConfig(
                "kif", "datalane", k0=0, i0=4, overflow_mode="WRAP", **input_options
            ),
            kq_conf=QuantizerConfig(
                "kbi",
                "weight",
                b0=weight_bits,
                i0=float(np.ceil(np.log2(np.abs(weights).max()))),
                overflow_mode="SAT_SYM",
            ),
        )
        activation = layer(activation)
        layer.kernel.assign(weights)
        layer.bias.assign(bias)
    return keras.Model(source, activation)


def generate_batches(rows: int, *, steps: int, batch_size: int, seed: int) -> Iterator[Integers]:
    """Yield row indices for up to `STEPS_PER_CALL` steps at a time, in complete shuffled epochs."""
    generator = np.random.default_rng(seed)
    order = np.empty(0, dtype=np.int64)
    for start in range(0, steps, STEPS_PER_CALL):
        index_count = min(STEPS_PER_CALL, steps - start) * batch_size
        epochs = -((len(order) - index_count) // rows)
        order = np.concatenate([order, *(generator.permutation(rows) for _ in range(epochs))])
        yield order[:index_count].reshape(-1, batch_size)
        order = order[index_count:]


def train_model(
    model: keras.Model,
    x: Floats,
    targets: Floats,
    *,
    beta: float,
    steps: int,
    batch_size: int,
    learning_rate: float,
    seed: int,
) -> None:
    """Minimize cross-entropy plus HGQ2's resource loss, whose weight reaches `beta` halfway.

    This is what `model.fit` computes, without a return to Python after every step.
    """
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(learning_rate, steps))
    optimizer.build(model.trainable_variables)
    groups = (model.trainable_variables, model.non_trainable_variables, optimizer.variables)
    is_beta = [variable.name == "beta" for variable in model.non_trainable_variables]

    def compute_loss(
        trainable: Any, non_trainable: Any, inputs: jax.Array, target_probabilities: jax.Array
    ) -> Any:
        scores, non_trainable, penalties = model.stateless_call(
            trainable, non_trainable, inputs, training=True, return_losses=True
        )
        cross_entropy = -jnp.mean(
            jnp.sum(target_probabilities * jax.nn.log_softmax(scores), axis=1)
        )
        return cross_entropy + sum(penalties), non_trainable

    @jax.jit
    def run_steps(
        state: Any, batches: jax.Array, inputs: jax.Array, target_probabilities: jax.Array
    ) -> Any:
        def run_step(state: Any, row_indices: jax.Array) -> Any:
            trainable, non_trainable, optimizer_state, step_index = state
            current_beta = beta * BETA_GROWTH_FACTOR ** jnp.minimum(2 * step_index / steps - 1, 0)
            non_trainable = [
                current_beta if flag else old
                for flag, old in zip(is_beta, non_trainable, strict=True)
            ]
            gradients, non_trainable = jax.grad(compute_loss, has_aux=True)(
                trainable, non_trainable, inputs[row_indices], target_probabilities[row_indices]
            )
            trainable, optimizer_state = optimizer.stateless_apply(
                optimizer_state, gradients, trainable
            )
            return (trainable, non_trainable, optimizer_state, step_index + 1), None

        return jax.lax.scan(run_step, state, batches)[0]

    state = (*([variable.value for variable in group] for group in groups), jnp.int32(0))
    data = jnp.asarray(x, jnp.float32), jnp.asarray(targets, jnp.float32)
    for batches in generate_batches(len(x), steps=steps, batch_size=batch_size, seed=seed):
        state = jax.block_until_ready(run_steps(state, batches, *data))
    for group, values in zip(groups[:2], state[:2], strict=True):
        for variable, value in zip(group, values, strict=True):
            variable.assign(value)


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--beta", type=float, required=True, help="final weight of resource loss")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--learning-rate", type=float, default=5e-3)
    parser.add_argument("--weight-bits", type=int, default=7, help="at the start of training")
    arguments = parser.parse_args()
    rows = read_dataset(arguments.rows, input_bits=arguments.input_bits)
    inputs = rows.x_train.shape[1]
    layers = read_network(arguments.model, inputs=inputs)

    stopwatch = Stopwatch()
    keras.utils.set_random_seed(arguments.seed)
    input_shift = round(np.log2(rows.x_train.std() / INPUT_STD))
    input_scale = 2.0**-input_shift
    model = build_model(layers, input_shift=input_shift, weight_bits=arguments.weight_bits)
    probabilities = softmax(compute_activations(layers, rows.x_train)[-1], axis=1)
    labels = np.eye(probabilities.shape[1])[rows.y_train]
    x_train = rows.x_train.astype(np.float32) * input_scale
    train_model(
        model,
        x_train,
        (labels + probabilities) / 2,
        beta=arguments.beta,
        steps=arguments.steps,
        batch_size=arguments.batch,
        learning_rate=arguments.learning_rate,
        seed=arguments.seed,
    )
    ebops = trace_minmax(model, x_train, batch_size=4096)
    training = stopwatch.get_elapsed()

    stopwatch = Stopwatch()
    logic = compile_logic(
        lambda ports: trace_model(model, inputs=ports * input_scale)[1],
        inputs=inputs,
        input_bits=arguments.input_bits,
    )
    measurements = {
        "peer": "hgq2+alkaid",
        "training": training,
        "compiling": stopwatch.get_elapsed(),
        "details": {"ebops": ebops, "input_shift": input_shift},
    }
    expected = np.asarray(model(rows.x_test.astype(np.float32) * input_scale, training=False))
    write_results(logic, layers, rows, arguments, expected=expected, measurements=measurements)


if __name__ == "__main__":
    main()
