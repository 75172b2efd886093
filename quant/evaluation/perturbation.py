"""Small changes of the inputs, under which a design must keep its source model's accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from binsum.quant.data.spans import InputSpans
from binsum.quant.design import Field
from binsum.quant.design.encoding import decode_codes, encode_rows
from binsum.quant.evaluation.evaluator import Evaluator, Predictor
from binsum.quant.graph.dual_graph import Floats
from binsum.quant.problem import Rows


class Perturbation(NamedTuple):
    """``noise`` (a deviation) and ``offset`` are fractions of an input's span.

    ``gain_error`` scales the distance from the bottom of the span, or from zero if it is signed.
    """

    name: str
    noise: float = 0.0
    offset: float = 0.0
    gain_error: float = 0.0


NOISE = Perturbation("noise 5%", noise=0.05)
PERTURBATIONS = (
    NOISE,
    Perturbation("offset +5%", offset=0.05),
    Perturbation("offset -5%", offset=-0.05),
    Perturbation("gain +15%", gain_error=0.15),
    Perturbation("gain -15%", gain_error=-0.15),
)


@dataclass(frozen=True)
class InputDomain:
    """The inputs' ports and ``spans``. ``lows`` and ``highs`` bound the operating ranges."""

    fields: Sequence[Field]
    spans: InputSpans
    lows: Floats
    highs: Floats
    scales: Floats
    offsets: Floats

    def perturb_rows(
        self,
        inputs: NDArray[Any],
        perturbation: Perturbation,
        rng: np.random.Generator,
        strengths: Floats | float = 1.0,
    ) -> Floats:
        """Return ``inputs`` after ``strengths`` times the perturbation. Flags stay unchanged."""
        spans, is_numeric = self.spans, ~self.spans.is_flag
        widths = np.float32(is_numeric * (spans.highs - spans.lows))
        if perturbation.noise:
            change = perturbation.noise * widths * rng.standard_normal(inputs.shape, np.float32)
        else:
            distances = is_numeric * (inputs - np.maximum(spans.lows, 0).astype(np.float32))
            change = perturbation.offset * widths + perturbation.gain_error * distances
        return np.asarray((inputs + strengths * change).clip(self.lows, self.highs))

    def round_rows(self, inputs: NDArray[Any]) -> Floats:
        """Round to the port, so that the source model gets the same values as the design."""
        return decode_codes(self.fields, encode_rows(self.fields, inputs)[0]).astype(np.float32)


def create_domain(fields: Sequence[Field], spans: InputSpans) -> InputDomain:
    """Spans are cut to the operating ranges, which a user may have set narrower."""
    lows, highs = decode_codes(fields, np.array([field.range_codes for field in fields]).T)
    spans = InputSpans(spans.lows.clip(lows, highs), spans.highs.clip(lows, highs), spans.is_flag)
    scales, offsets = np.array([(field.scale, field.offset) for field in fields]).T
    return InputDomain(
        fields, spans, lows.astype(np.float32), highs.astype(np.float32), scales, offsets
    )


def perturb_evaluator(
    evaluator: Evaluator,
    source: Predictor,
    domain: InputDomain,
    perturbation: Perturbation,
    rng: np.random.Generator,
) -> Evaluator:
    """Return the evaluator of a perturbed copy of ``evaluator.rows``."""
    inputs = domain.round_rows(domain.perturb_rows(evaluator.rows.inputs, perturbation, rng))
    rows = Rows(inputs, evaluator.rows.targets)
    # A perturbation does not change a row's label.
    soft_labels = (
        evaluator.source_outputs if evaluator.soft_labels is None else evaluator.soft_labels
    )
    return replace(evaluator, rows=rows, source_outputs=source(inputs), soft_labels=soft_labels)


def select_perturbations(
    evaluator: Evaluator, source: Predictor, domain: InputDomain, rng: np.random.Generator
) -> tuple[Perturbation, ...]:
    """Return those that change a value of ``evaluator.rows``, but do not destroy the label.

    Without labels, the source model's results for the unperturbed rows serve as labels.
    """
    rows, outputs = evaluator.rows, evaluator.source_outputs
    if rows.targets is None:
        rows = Rows(rows.inputs, outputs.argmax(axis=1) if evaluator.classifier else outputs)
    original = domain.round_rows(rows.inputs.clip(domain.lows, domain.highs))

    def is_informative(perturbation: Perturbation) -> bool:
        copy = perturb_evaluator(replace(evaluator, rows=rows), source, domain, perturbation, rng)
        return bool((copy.rows.inputs != original).any()) and not copy.is_near_chance

    return tuple(filter(is_informative, PERTURBATIONS))
