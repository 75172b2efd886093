"""Adam, on the gradients that the dual graph gives."""

import numpy as np

from binsum.quant.graph.dual_graph import Floats, Gradients, Network
from binsum.support.kernels import kernel

FIRST_DECAY, SECOND_DECAY = np.float32(0.9), np.float32(0.995)


@kernel
def _update_parameter(values: Floats, gradient: Floats, moments: Floats, rate: float) -> None:
    first, second, size = moments[0], moments[1], np.float32(rate)
    for index in range(values.size):
        # The small terms keep the moments for a zero gradient out of the slow denormal range.
        slope = gradient[index] + np.float32(1e-30)
        first[index] = slope + FIRST_DECAY * (first[index] - slope)
        square = slope * slope + np.float32(1e-20)
        second[index] = square + SECOND_DECAY * (second[index] - square)
        values[index] -= size * first[index] / np.sqrt(second[index])


class Adam:
    """Updates a network's parameters in place. Those without a gradient stay unchanged."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.step_count = 0
        self.moments: dict[tuple[int, str], Floats] = {}

    def apply_gradients(self, gradients: Gradients, rate: float) -> None:
        self.step_count += 1
        rate *= (1 - float(SECOND_DECAY) ** self.step_count) ** 0.5
        rate /= 1 - float(FIRST_DECAY) ** self.step_count
        for index, named_gradients in enumerate(gradients.parameters):
            parameters = self.network.steps[index].vertex.parameters
            for name, gradient in named_gradients.items():
                if (index, name) not in self.moments:
                    # The update writes through a flat view, which needs contiguous memory.
                    parameters[name] = np.ascontiguousarray(parameters[name])
                    self.moments[index, name] = np.zeros((2, gradient.size), gradient.dtype)
                _update_parameter(
                    parameters[name].ravel(), gradient.ravel(), self.moments[index, name], rate
                )
