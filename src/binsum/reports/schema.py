"""The schema of ``report.json``, which docs/report.md describes. Field names are its keys."""

from collections.abc import Sequence
from typing import Literal

from binsum.boards.synthesis import Area
from binsum.quant.design.file import JsonFile
from binsum.quant.design.ports import Record
from binsum.sim import Verdict

REPORT_FILE, HTML_FILE, BASELINES_FILE = "report.json", "report.html", "baselines.json.gz"

BaselineName = Literal["8-bit", "round", "shrunk", "design"]


class StageScores(Record):
    """A score after each stage: the accuracy or efficiency in percent, or 100 times R^2."""

    float_model: float
    shrunk: float | None = None
    binarized: float


class Accuracy(Record):
    """The points lost on some rows, with the 95% interval, and the scores if the rows have labels.

    A classifier's drop is the worse of those in ``scores`` and in ``balanced``, where all classes
    have equal weight. ``flattery`` is the measured drop minus ``drop``, where that is an estimate
    for new rows: mostly what the float model has gained by training on these rows.
    """

    rows: int
    scores: StageScores | None = None
    balanced: StageScores | None = None
    drop: float
    interval: tuple[float, float]
    flattery: float = 0.0
    made_up_anomalies: bool = False

    @property
    def is_measured(self) -> bool:
        """Whether the drop is computed from labels alone, without any estimate."""
        return bool(self.scores) and not self.flattery and not self.made_up_anomalies


class Perturbation(Record):
    """The ``accuracy`` on a copy of the rows, after the perturbation ``name``."""

    name: str
    accuracy: Accuracy


class ClassRate(Record):
    """The percentage of all rows for which each model predicts the class ``label``."""

    label: str
    float_model: float
    binarized: float


class Recall(Record):
    """The percentage of one class's rows that are recognized.

    Without labels, a row's class is the float model's prediction.
    """

    label: str
    rows: int
    float_model: float
    binarized: float


class Roc(Record):
    """The percentage of positives that is detected at each of the ``rates`` of false positives.

    ``label`` is the class that is detected, if it is one of the model's two.
    """

    label: str | None = None
    rates: tuple[float, ...]
    float_model: tuple[float, ...]
    binarized: tuple[float, ...]


class ScatterPlot(Record):
    """The true value and the design's, for a few rows of the output that the design fits worst."""

    name: str
    points: tuple[tuple[float, float], ...]


class ImageLayout(Record):
    """The axes of a row of inputs that is an image. Colours are ``planes`` or ``channels``."""

    planes: int
    height: int
    width: int
    channels: int


class NetworkSize(Record):
    """A network's size. ``bits`` counts an addend's bits once for each signed digit of its weight.

    A dense layer on an image is time-multiplexed, so only a fraction of its digits is counted.
    """

    neurons: int
    weights: int
    digits: int
    bits: int


class LayerSummary(Record):
    """One layer of sums, or of truth ``tables``. ``bits`` is the total width of its addends.

    ``name`` is the layer's name in the source model. A convolution is applied at several
    ``positions``, and counted once. A layer of tables has no neurons, weights or addends.
    """

    name: str | None = None
    inputs: int
    tables: int | None = None
    neurons: int
    weights: int
    binary_adders: int
    addends: int
    bits: int
    positions: int = 1
    estimated_luts: int | None = None


class Baseline(Record):
    """A network as unrolled logic without registers, and its drop on the rows that are scored.

    ``luts`` is Yosys's count, where that was made. ``saving`` is this area over the design's, from
    two counts or else from two estimates. ``unshared_luts`` estimates it without shared sums.
    """

    name: BaselineName
    drop: float | None = None
    size: NetworkSize | None = None
    family: str = "xc7"
    estimated_luts: int = 0
    unshared_luts: int | None = None
    luts: int | None = None
    saving: float = 1.0


def compute_savings(baselines: Sequence[Baseline]) -> tuple[Baseline, ...]:
    """Return ``baselines`` with each one's area ratio to the last, which is the design."""
    design = baselines[-1]

    def compute_ratio(baseline: Baseline) -> float:
        if baseline.luts is None or design.luts is None:
            return baseline.estimated_luts / max(design.estimated_luts, 1)
        return baseline.luts / max(design.luts, 1)

    return tuple(each.model_copy(update={"saving": compute_ratio(each)}) for each in baselines)


class ReportSchema(JsonFile):
    """``area`` and ``verification`` are about the Verilog file with the digest ``verilog_sha256``.

    ``disagreement`` is the percentage of rows on which the design and the float model predict
    different classes. It, ``recalls``, ``class_rates``, ``robustness``, ``roc`` and ``fit`` are
    measured on the rows of ``final_accuracy``.
    """

    module: str
    method: str
    teacher: Literal["source", "auxiliary"] | None = None
    unused_inputs: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    image: ImageLayout | None = None

    metric: str = "accuracy"
    max_drop: float | None = None
    max_disagreement: float | None = None
    false_positives: float | None = None
    held_out: Accuracy | None = None
    test: Accuracy | None = None
    recalls: tuple[Recall, ...] = ()
    disagreement: float | None = None
    class_rates: tuple[ClassRate, ...] = ()
    robustness: tuple[Perturbation, ...] = ()
    range_deviations: dict[str, float] = {}  # noqa: RUF012
    roc: Roc | None = None
    fit: ScatterPlot | None = None

    layers: tuple[LayerSummary, ...]
    family: str
    board: str | None = None
    clock: float | None = None
    latency: int
    interval: int
    estimated_luts: int
    estimated_flip_flops: int = 0
    estimated_rams: int = 0
    parameter_bits: int = 0
    baselines: tuple[Baseline, ...] = ()

    verilog_sha256: str | None = None
    edited: tuple[str, ...] = ()
    area: Area | None = None
    verification: Verdict | None = None

    def _get_required_format(self) -> int:
        return 2 if self.class_rates or self.robustness or self.teacher else self.format

    @property
    def final_accuracy(self) -> Accuracy | None:
        """The test rows' accuracy, or else that of the held-out rows."""
        return self.test or self.held_out

    @property
    def exceeds_max_drop(self) -> bool:
        """Whether the whole 95% interval of the test rows' drop is above ``max_drop``."""
        return bool(
            self.test and self.max_drop is not None and self.test.interval[0] > self.max_drop
        )
