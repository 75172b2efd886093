"""What differs between classification, regression and anomaly detection."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from binsum.quant.calibration import calibrate_scores, calibrate_values
from binsum.quant.design import Design
from binsum.quant.distillation.teacher import fit_temperature
from binsum.quant.evaluation.evaluator import Evaluator
from binsum.quant.graph.dual_graph import Floats, Network
from binsum.quant.graph.layers import LayeredNetwork, replace_weights
from binsum.quant.problem import Rows
from binsum.quant.splitting import split_validation_rows


class DataSplit(NamedTuple):
    """``may_leak`` is true if the validation rows could favor a model that was trained on them."""

    training: Rows
    validation: Rows
    may_leak: bool


class OutputScaling(NamedTuple):
    """The source model's outputs equal the normalized outputs times ``scales`` plus ``offsets``."""

    scales: Floats
    offsets: Floats

    def normalize_network(self, network: LayeredNetwork) -> LayeredNetwork:
        *hidden, last = network.layers
        weights = last.adder.weights / self.scales
        bias = (last.adder.bias - self.offsets) / self.scales
        return network.replace_layers([*hidden, replace_weights(last, weights, bias)])

    def denormalize_outputs(self, outputs: Floats) -> Floats:
        return outputs * self.scales + self.offsets


class Task(Protocol):
    # Whether the network's outputs are class logits.
    classifier: ClassVar[bool]
    # Whether all outputs are quantized with the same step.
    has_shared_output_scale: ClassVar[bool]
    # The bit width of addends before training. With fewer bits, more outliers saturate.
    initial_bits: ClassVar[int]

    def split_rows(self, rows: Rows, validation: Rows | None, seed: int) -> DataSplit:
        """Return the training and validation rows. ``validation`` is the user's, if given."""

    def create_evaluator(self, network: Network, rows: Rows) -> Evaluator:
        """Return the evaluator that compares with ``network`` on ``rows``."""

    def fit_output_scaling(self, network: Network, inputs: NDArray[Any]) -> OutputScaling:
        """Return the normalization under which the outputs of ``network`` are distilled."""

    def calibrate_outputs(self, design: Design, inputs: NDArray[Any], expected: Floats) -> Design:
        """Give ``design`` the operating point of the source model's outputs, ``expected``."""

    def add_output_stage(
        self, design: Design, get_evaluators: Callable[[], Sequence[Evaluator]]
    ) -> Design:
        """Append any nodes between the network and the output port.

        They are calibrated on the evaluators of the validation rows, then of their perturbed
        copies.
        """


class _Prediction:
    """A task whose result is the network's own output."""

    classifier: ClassVar[bool]
    initial_bits: ClassVar[int] = 4

    def split_rows(self, rows: Rows, validation: Rows | None, seed: int) -> DataSplit:
        if validation is not None:
            return DataSplit(rows, validation, may_leak=False)
        return DataSplit(
            *split_validation_rows(rows, classifier=self.classifier, seed=seed), may_leak=True
        )

    def add_output_stage(
        self, design: Design, get_evaluators: Callable[[], Sequence[Evaluator]]
    ) -> Design:
        return design


@dataclass(frozen=True)
class Classification(_Prediction):
    """The fields are those of ``Evaluator``. Logits are normalized by a temperature."""

    classifier: ClassVar[bool] = True
    has_shared_output_scale: ClassVar[bool] = True

    false_positives: float | None = None
    positive: int = 1

    def create_evaluator(self, network: Network, rows: Rows) -> Evaluator:
        outputs = network(rows.inputs)
        return Evaluator(rows, outputs, True, self.false_positives, positive=self.positive)

    def fit_output_scaling(self, network: Network, inputs: NDArray[Any]) -> OutputScaling:
        class_count = network(inputs[:1]).shape[1]
        temperatures = np.full(class_count, fit_temperature(network, inputs))
        return OutputScaling(temperatures, np.zeros(class_count))

    def calibrate_outputs(self, design: Design, inputs: NDArray[Any], expected: Floats) -> Design:
        return calibrate_scores(design, inputs, expected)


@dataclass(frozen=True)
class Regression(_Prediction):
    """Each output is standardized separately."""

    classifier: ClassVar[bool] = False
    has_shared_output_scale: ClassVar[bool] = False

    def create_evaluator(self, network: Network, rows: Rows) -> Evaluator:
        return Evaluator(rows, network(rows.inputs), classifier=False)

    def fit_output_scaling(self, network: Network, inputs: NDArray[Any]) -> OutputScaling:
        outputs = network(inputs).astype(float)
        deviations = outputs.std(axis=0)
        return OutputScaling(np.where(deviations > 0, deviations, 1), outputs.mean(axis=0))

    def calibrate_outputs(self, design: Design, inputs: NDArray[Any], expected: Floats) -> Design:
        return calibrate_values(design, inputs, expected)
