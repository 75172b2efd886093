"""Synthetic reports of every kind, each with a design and an interface."""

from functools import cache
from typing import NamedTuple

import numpy as np

from binsum.boards.synthesis import Area
from binsum.hdl.interface import Interface
from binsum.hdl.layout import lay_out
from binsum.hdl.schedule import Schedule
from binsum.quant.design import Design, Field, Output, Requantize, Sum
from binsum.reports import page
from binsum.reports.hardware_summary import build_hardware_report
from binsum.reports.report import Report
from binsum.reports.schema import (
    Accuracy,
    Baseline,
    ClassRate,
    ImageLayout,
    NetworkSize,
    Perturbation,
    Recall,
    Roc,
    ScatterPlot,
    StageScores,
)
from binsum.sim import Verdict
from tests.images import make_random_image_design
from tests.table_models import make_table_design

NAMES = ('<img src="x.png">', "</style><script>alert(1)</script>", '"><b>{{ 7*7 }}&lt;', "W" * 500)
LABELLED = Accuracy(
    rows=4000,
    scores=StageScores(float_model=93.98, shrunk=93.5, binarized=93.25),
    drop=0.73,
    interval=(0.21, 1.25),
)
BASELINES = (
    Baseline(
        name="8-bit",
        drop=0.1,
        size=NetworkSize(neurons=90, weights=670_000, digits=10**6, bits=10**7),
        estimated_luts=4_000_000,
        saving=1000,
    ),
    Baseline(name="round", drop=0.8, estimated_luts=40_000, luts=41_000, saving=10),
    Baseline(name="shrunk", drop=0.7, estimated_luts=8000, saving=2),
    Baseline(name="design", drop=0.73, estimated_luts=4000, unshared_luts=4400, luts=4100),
)
AREA = Area(luts=4100, carries=900, flip_flops=0, rams=2, depth=31, family="xc7", yosys="0.69")
VERDICT = Verdict(
    verilog_sha256="a" * 64,
    design_sha256="b" * 64,
    simulator="Verilator 5.036",
    seed=0,
    rows={"real": 4000, "random": 2000},
    cycles=9000,
    resets=1,
)


class Sample(NamedTuple):
    report: Report
    design: Design
    interface: Interface

    def with_changes(self, **changes):
        return self._replace(report=self.report.model_copy(update=changes))

    @property
    def html(self):
        return page.render_document(*self)


def create_sample(design, method="priced", **schedule):
    schedule = Schedule(trials=1, **schedule)
    engine = lay_out(design, schedule)
    report = build_hardware_report(design, engine, schedule, module="net", method=method)
    return Sample(report, design, engine.interface("net"))


def create_sparse_design(names, labels, read, kind="class"):
    """A design that reads the top three bits of some inputs."""
    count = len(read)
    cut = Requantize(
        sources=(0,), channels=read, shifts=(5,) * count, lows=(0,) * count, highs=(7,) * count
    )
    weights = np.random.default_rng(0).choice([-3, -1, 1, 2], (count, len(labels)))
    weights[:, 4:] = 0
    return Design(
        inputs=tuple(Field(name=name, bits=8, signed=False) for name in names),
        nodes=(cut, Sum.from_matrix(1, weights, np.zeros(len(labels), int))),
        output=Output(
            kind=kind, names=labels, scales=(0.1,) * len(labels), offsets=(-2.0,) * len(labels)
        ),
    )


def create_recalls(labels):
    return tuple(
        Recall(label=label, rows=40, float_model=100 - k % 7, binarized=100 - k % 23)
        for k, label in enumerate(labels)
    )


@cache
def create_classifier():
    return create_sample(create_sparse_design(NAMES, NAMES, (0, 1, 2, 3))).with_changes(
        test=LABELLED,
        held_out=LABELLED.model_copy(update={"flattery": 1.5}),
        max_drop=1.0,
        recalls=create_recalls(NAMES),
        teacher="auxiliary",
        unused_inputs=NAMES,
        disagreement=2.5,
        class_rates=tuple(ClassRate(label=name, float_model=20, binarized=30) for name in NAMES),
        robustness=(Perturbation(name="offset -5%", accuracy=LABELLED),),
        baselines=BASELINES,
        area=AREA,
        verification=VERDICT,
        notes=NAMES,
    )


def create_detector():
    return create_classifier().with_changes(
        metric="efficiency at 0.1% false positives",
        false_positives=0.001,
        recalls=create_recalls(NAMES[:2]),
        roc=Roc(
            label=NAMES[1], rates=(1e-6, 0.001, 1), float_model=(5, 60, 100), binarized=(0, 58, 100)
        ),
        verification=None,
        edited=("net.v",),
    )


def create_unlabelled():
    guess = LABELLED.model_copy(update={"scores": None})
    return create_classifier().with_changes(
        test=None, held_out=guess, robustness=(), area=None, verification=None
    )


def create_folded_regression():
    sample = create_sample(create_sparse_design(NAMES, NAMES, (0, 1, 2, 3), "values"), interval=100)
    return sample.with_changes(
        metric="R^2",
        test=LABELLED,
        fit=ScatterPlot(name=NAMES[0], points=((-1.5e9, -1.4e9), (0, 1e7), (2.5e9, 2.4e9))),
        board="icebreaker",
        estimated_rams=7,
        parameter_bits=91_000,
        baselines=BASELINES,
    )


def create_exact_convolution():
    return create_sample(make_random_image_design(3, steps=4), "exact")


def create_truth_tables():
    design = make_table_design(1, kind="class", widths=[8] * 64, feature_count=100, table_count=100)
    return create_sample(design).with_changes(
        image=ImageLayout(planes=1, height=8, width=8, channels=1)
    )


@cache
def create_huge():
    """100,000 inputs and 1,000 classes."""
    names = tuple(f"x{index}" for index in range(100_000))
    labels = tuple(f"kind {index}" for index in range(1000))
    sample = create_sample(
        create_sparse_design(names, labels, tuple(range(0, 100_000, 997))), stages=0
    )
    return sample.with_changes(test=LABELLED, recalls=create_recalls(labels), baselines=BASELINES)


def create_huge_image():
    return create_huge().with_changes(
        image=ImageLayout(planes=1, height=250, width=400, channels=1)
    )


SAMPLES = (
    create_classifier,
    create_detector,
    create_unlabelled,
    create_folded_regression,
    create_exact_convolution,
    create_truth_tables,
    create_huge,
    create_huge_image,
)
