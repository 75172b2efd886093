"""What the page and the text say about reports of every kind."""

import re
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binsum.quant.design import Field, Sum
from binsum.quant.design.analysis import count_used_input_bits
from binsum.quant.tables.emission import emit_design
from binsum.quant.tables.model import Comparator, InputBit, Table, TableModel, Term
from binsum.reports.page import charts, inputs, neuron, ports, truth_table
from binsum.reports.report import Report
from binsum.reports.schema import ImageLayout, StageScores
from tests.images import make_random_image_design
from tests.report import samples
from tests.report.samples import (
    BASELINES,
    LABELLED,
    NAMES,
    create_classifier,
    create_sample,
    create_sparse_design,
)
from tests.strategies import (
    draw_designs,
    make_linear_design,
    make_output,
    make_random_codes,
    set_ranges,
)


class Page(HTMLParser):
    """The tags of some HTML, the text of each section, and the figures of each kind."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.sections, self.figures = set(), {}, {"measured": [], "estimated": []}
        self.section = self.kind = None
        self.feed(html)
        self.sections = {name: " ".join(text.split()) for name, text in self.sections.items()}

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.section = dict(attributes).get("id", self.section)
        self.kind = dict(attributes).get("class")

    def handle_data(self, text):
        self.sections[self.section] = self.sections.get(self.section, "") + text
        if self.section:
            self.figures.get(self.kind, []).append(text.lstrip("≈\u202f"))
        self.kind = None


def test_the_verdict_comes_first_and_is_complete():
    sections = Page(create_classifier().html).sections
    assert list(sections)[1:] == [
        *("verdict", "saving", "layers", "inputs", "neuron"),
        *("accuracy", "robustness", "classes", "ports", "notes"),
    ]
    first = str(create_classifier().report).split("\n\n")[0]
    for expected in ("93.98%", "93.25%", "loses 0.73 points (95% interval 0.21 to 1.25)", "4,100"):
        assert expected in sections["verdict"]
        assert expected in first
    assert re.findall(r"^\w+", first, re.M) == ["Accuracy", "Area", "Saving", "Latency", "Verified"]
    assert re.search("8-bit.*Rounded.*Contrasted.*Binarized.*4,400.*Shared", sections["saving"])


def test_estimates_are_never_shown_as_measurements():
    figures = Page(create_classifier().html).figures
    assert {"4,100", "41,000", "93.25%"} <= set(figures["measured"]) - set(figures["estimated"])
    assert {"4,000,000", "40,000", "4,400"} <= set(figures["estimated"]) - set(figures["measured"])
    unlabelled = samples.create_unlabelled()
    assert Page(unlabelled.html).figures["measured"] == [
        "41,000",
        "10.0\N{MULTIPLICATION SIGN}",
        "4,100",
    ]
    assert "estimated until binsum report counts" in str(unlabelled.report)
    assert "without labels" in str(unlabelled.report).splitlines()[0]


def test_only_a_passed_simulation_is_called_verified():
    assert "✓ Verified" in Page(create_classifier().html).sections["verdict"]
    for sample, reason in (
        (samples.create_unlabelled(), "Run binsum"),
        (samples.create_detector(), "changed"),
    ):
        for text in (Page(sample.html).sections["verdict"], str(sample.report)):
            assert "Verified" not in text
            assert re.search(f"Not verified.*{reason}", text)


def test_a_larger_design_is_not_called_a_saving():
    plain = BASELINES[0].model_copy(update={"saving": 0.4})
    sample = create_classifier().with_changes(baselines=(plain, BASELINES[-1]))
    assert "2.5x larger than in 8-bit" in str(sample.report)
    assert re.search("No saving.*2.5.*Larger", Page(sample.html).sections["verdict"])
    assert "Binarized" not in Page(sample.html).sections["saving"]


@pytest.mark.parametrize(
    ("limit", "expected"),
    [(2.5, None), (1.5, "includes the limit"), (0.5, "exceeds --max-drop 0.5")],
)
def test_test_rows_beyond_the_limit_are_explained(limit, expected):
    test = LABELLED.model_copy(update={"drop": 2.0, "interval": (1.0, 3.0)})
    report = create_classifier().report.model_copy(update={"test": test, "max_drop": limit})
    text = " ".join(str(report).split())
    assert expected in text if expected else "The limit" not in text


def test_a_drop_that_is_corrected_for_leakage_says_so_in_the_verdict():
    held_out = LABELLED.model_copy(update={"flattery": 2.0})
    report = create_classifier().report.model_copy(update={"test": None, "held_out": held_out})
    assert "a correction of 2.00" in " ".join(str(report).split("Area")[0].split())


def test_a_drop_that_the_rare_classes_decide_is_explained():
    balanced = StageScores(float_model=90, binarized=85)
    sample = create_classifier().with_changes(
        test=LABELLED.model_copy(update={"balanced": balanced})
    )
    assert "90.00% -> 85.00%" in str(sample.report).splitlines()[0]
    assert "90.00% → 85.00%" in Page(sample.html).sections["verdict"]
    assert "93.98% to 93.25%" in " ".join(str(sample.report).split())
    assert "class-balanced" not in str(create_classifier().report)


@pytest.mark.parametrize(
    ("create_report", "section", "expected"),
    [
        (samples.create_detector, "roc", "The class detected is"),
        (samples.create_unlabelled, "classes", "Agreement by class"),
        (samples.create_folded_regression, "verdict", "0.9398 → 0.9325"),
        (samples.create_folded_regression, "verdict", "7 block RAMs, 91.0 kbit of parameters"),
        (samples.create_folded_regression, "verdict", "a new sample every 100 cycles"),
        (samples.create_folded_regression, "fit", "against the true values"),
        (samples.create_exact_convolution, "verdict", "Unchanged"),
        (samples.create_exact_convolution, "layers", "positions"),
        (samples.create_huge, "inputs", "101 of 100,000 inputs"),
        (samples.create_huge, "classes", "the 20 of 1,000 classes that lose most"),
        (samples.create_huge_image, "ports", "x0 to x99999 (100,000) [799999:0] u8"),
    ],
)
def test_each_kind_of_build_is_described(create_report, section, expected):
    sample = create_report()
    html = sample.html
    assert expected in Page(html).sections[section]
    assert len(html) < 100_000
    assert "None" not in html + str(sample.report)
    assert Report.model_validate_json(sample.report.model_dump_json()) == sample.report


@pytest.mark.parametrize(
    "create_report", [create_classifier, samples.create_detector, samples.create_folded_regression]
)
def test_names_stay_text(create_report):
    page = Page(create_report().html)
    assert not page.tags & {"script", "img", "b", "a"}
    for section in ("inputs", "neuron", "ports"):
        assert all(name[:50] in page.sections[section] for name in NAMES)


def test_a_label_cannot_control_the_terminal():
    report = create_classifier().with_changes(
        recalls=samples.create_recalls(["fine"] * 7 + ["\x1b[2J\nVerified"])
    )
    assert r"'\x1b[2J\nVerified'" in str(report.report)


def test_a_report_and_a_design_show_themselves_in_a_notebook():
    report, design, _ = create_classifier()
    shown = report._repr_mimebundle_()
    assert shown["text/plain"] == str(report)
    assert "93.25%" in Page(shown["text/html"]).sections["verdict"]
    assert not Page(shown["text/html"]).tags & {"html", "body", "script"}
    style = re.sub(
        r"/\*.*?\*/|@[^{]*{", "", re.search("<style>(.*?)</s", shown["text/html"], re.S)[1]
    )
    rules = ",".join(re.findall(r"([^{}]+){", style)).split(",")
    assert all(rule.strip().startswith(".binsum") for rule in rules)
    shown = design._repr_mimebundle_()
    assert Page(shown["text/html"]).tags == {"table", "caption", "tr", "th", "td"}
    assert shown["text/plain"].splitlines()[3].split() == ["1", "requantize", "0", "1", "4", "3"]


@settings(max_examples=25)
@given(draw_designs() | st.builds(make_random_image_design, st.integers(0, 2**32)))
def test_any_design_has_a_page_and_its_pruned_inputs_do_not_matter(design):
    kept = count_used_input_bits(design) > 0
    codes, others = make_random_codes(design, 40), make_random_codes(design, 40, seed=1)
    assert (design.scores(np.where(kept, codes, others)) == design.scores(codes)).all()
    text = Page(create_sample(design).html).sections["inputs"]
    assert f"{kept.sum()} of {len(kept)} input" in text


def test_pixels_are_drawn_where_they_lie():
    design = create_sparse_design([f"x{index}" for index in range(12)], ("a", "b"), (1, 3, 10))
    assert count_used_input_bits(design).tolist() == [0, 3, 0, 3, 0, 0, 0, 0, 0, 0, 3, 0]

    def get_paths(planes, channels):
        image = ImageLayout(planes=planes, height=2, width=3, channels=channels)
        return [each.paths[3] for each in inputs.compute_input_usage(design, image).pictures]

    assert get_paths(2, 1) == ["M1 0H2v1H1zM0 1H1v1H0z", "M1 1H2v1H1z"]
    assert get_paths(1, 2) == ["M2 1H3v1H2z", "M0 0H2v1H0z"]


def test_the_drawn_adders_are_the_neuron():
    design = make_linear_design([[3], [-4], [1], [0]], offsets=[9])
    drawing = neuron.create_neuron_diagram(design, None)
    adders = [(adder.scale, [each.name for each in adder.addends]) for adder in drawing.adders]
    assert (adders, drawing.offset) == ([(2, ["x0"]), (1, ["x0", "x2"]), (-4, ["x1"])], 9)
    assert neuron.create_neuron_diagram(make_linear_design([[0]]), None) is None


def test_a_design_of_truth_tables_shows_its_tables():
    fields = tuple(Field(name=name, bits=8, signed=False, scale=0.5) for name in "abcd")
    features = (Comparator((Term(0, 3),), 3), InputBit(1, 7), InputBit(3, 6))
    tables = (Table((0, 1), 0b0110, 0, 1), Table((0, 1, 2), 0b11100010, 0, 1))
    design = emit_design(TableModel(fields, features, tables, (0,), 1.0), make_output(1))
    drawing = truth_table.create_table_diagram(
        design, ImageLayout(planes=1, height=2, width=2, channels=1)
    )
    assert drawing.entries == [[0, 1, 0, 0], [0, 1, 1, 1]]
    assert drawing.mask.paths == {1: "M0 0H2v1H0zM1 1H2v1H1z"}
    sample = create_sample(design, stages=0)
    first, second = sample.report.layers
    assert (first.inputs, first.tables, first.weights, first.estimated_luts) == (3, 2, 0, 3)
    assert (second.tables, second.neurons, second.bits) == (None, 1, 2)
    sections = Page(sample.html).sections
    assert "3 inputs → 2 truth tables" in sections["layers"]
    assert "table 2 of 2. A a ≥ 12 B b has bit 7 set C d has bit 6 set" in sections["truth-table"]
    assert "table 11 + table 21" in sections["neuron"]  # Each name has the subscript 1.
    assert "keeps 7 of" in sections["inputs"]


def test_sums_that_only_scale_start_no_layer_of_an_exact_design():
    design = make_linear_design([[1, 2], [3, 4]])
    scaling = Sum.from_matrix(1, np.diag([3, 5]), np.zeros(2, int))
    design = design.model_copy(update={"nodes": (*design.nodes, scaling)})
    assert [len(create_sample(design, each).report.layers) for each in ("exact", "priced")] == [
        1,
        2,
    ]


def test_a_run_of_fields_ends_where_the_order_has_a_gap():
    port = create_sample(make_linear_design([[1]] * 20, bits=3)).interface.input

    def list_runs(port):
        return [
            (run.first.name, run.last.name, run.field_count) for run in ports.group_fields(port)
        ]

    assert list_runs(port) == list_runs(port.spread_over_beats(8)) == [("x0", "x19", 20)]
    assert list_runs(port.spread_over_beats(11, range(19, -1, -1)))[0] == ("x19", "x9", 11)


@given(st.lists(st.floats(-1e30, 1e30, width=64, allow_subnormal=False), min_size=1))
def test_an_axis_holds_its_values(values):
    axis = charts.create_linear_axis(values)
    assert all(-1e-9 <= axis(value) <= 1 + 1e-9 for value in (*values, *axis.ticks))
    assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= charts.MAX_TICK_COUNT + 1


def test_the_port_table_gives_each_operating_range():
    design = make_linear_design([[1]] * 20, signed=True)
    assert "range" not in Page(create_sample(design).html).sections["ports"]
    ranged = set_ranges(design, [(-3, 19)] * 19 + [(0, 127)])
    text = Page(create_sample(ranged).html).sections["ports"].replace("\N{MINUS SIGN}", "-")
    assert "x0 to x18 (19) [151:0] s8 n -3 to 19 x19 [159:152] s8 n 0 to 127" in text
    assert "m_axis_tuser" in text
