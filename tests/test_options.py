"""Every option of ``compile`` takes effect or is rejected, also beside each other option."""

from dataclasses import fields
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

import binsum
from binsum import BinsumError
from binsum.commands.verify import load_saved_codes
from binsum.options import Options, format_flag
from binsum.quant.graph.model import Model
from binsum.quant.settings import EFFORTS
from tests.problems import BRIEF, classification, regression, waves
from tests.quant.methods.exact.quantized import QuantizedGraphBuilder
from tests.test_exact import build_convolutional_graph, build_dense_graph


def get_max_fan_in(build):
    first_layer = next(node for node in build.design.nodes if node.kind == "sum")
    views = build.design.nodes[first_layer.sources[0] - 1]
    return max(
        len({views.channels[k] for k in neuron.compute_weights()}) for neuron in first_layer.neurons
    )


def has_binary_hidden_signals(build):
    """Whether each sum but the last has one bit in the next node that reads it."""
    design = build.design
    sums = [index + 1 for index, node in enumerate(design.nodes[:-1]) if node.kind == "sum"]
    return all(
        high - low <= 1
        for node, bounds in zip(design.nodes, design.bounds[1:], strict=True)
        if node.kind != "sum" and node.sources[0] in sums
        for low, high in bounds
    )


# Each option has a value, and a predicate on the build that shows its effect.
EFFECTS = {
    "max_drop": (30, lambda build: build.report.max_drop == 30 >= build.report.held_out.drop),
    "luts": (900, lambda build: build.report.area.luts <= 900),
    "max_disagreement": (
        25,
        lambda build: build.report.max_disagreement == 25 >= build.report.disagreement,
    ),
    "false_positives": (0.1, lambda build: build.report.false_positives == 0.1),
    "method": ("round", lambda build: build.report.method == "round"),
    "exact": (True, lambda build: build.report.method == "exact"),
    "activation": ("threshold", has_binary_hidden_signals),
    "max_inputs": (2, lambda build: build.report.layers[0].inputs <= 2),
    "max_fan_in": (2, lambda build: get_max_fan_in(build) <= 2),
    "effort": ("low", lambda build: build.schedule.trials == 50),
    "output": ("scores", lambda build: build.design.output.kind == "scores"),
    "name": ("top", lambda build: "module top(" in build.verilog),
    "family": ("ecp5", lambda build: "family ecp5" in build.verilog),
    "board": ("ulx3s", lambda build: build.board == "ulx3s" and build.schedule.family == "ecp5"),
    "interval": (40, lambda build: build.interface.interval == 40),
    "stages": (9, lambda build: build.interface.latency == 9),
    "clock": (
        40,
        lambda build: "25.000" in build.read_file(f"{build.interface.module}.sdc").decode(),
    ),
    "input_format": ("s12.2", lambda build: build.design.inputs[0].bits == 12),
    "input_range": ("x0=-9:255", lambda build: build.design.inputs[0].range == (-9, 255)),
    "label": ("second", lambda build: build.report.held_out.scores.float_model > 75),
    "task": ("classify", lambda build: build.design.output.kind != "values"),
    "save_rows": (True, lambda build: len(load_saved_codes(build)) > 0),
    "validation": (None, lambda build: build.report.held_out.rows == 301),
    "test": (None, lambda build: build.report.test.rows == 302),
}
# These change the numbers in the design, which a predicate on one build cannot show.
NUMERIC_OPTIONS = {"seed": 1, "input_mean": 0.5, "input_std": 1.05}
SEARCH_OPTIONS = ["max_drop", "luts", "false_positives", "method", "activation", "max_inputs"]
CONFLICTS = {
    *(
        frozenset({"exact", name})
        for name in [*SEARCH_OPTIONS, "max_fan_in", "max_disagreement", "validation", "seed"]
    ),
    *map(frozenset, [("max_drop", "luts"), ("stages", "clock"), ("stages", "interval")]),
    frozenset({"method", "activation"}),
    frozenset({"max_disagreement", "false_positives"}),
}
VALUES = {name: value for name, (value, _) in EFFECTS.items()} | NUMERIC_OPTIONS


class Case(NamedTuple):
    model: object
    frame: pd.DataFrame

    def compile_with(self, directory, names, **overrides):
        options = {name: VALUES[name] for name in names} | overrides
        frame = self.frame if "label" in names else self.frame.drop(columns="second")
        for name, row_count in (("validation", 301), ("test", 302)):
            if name in names:
                options[name] = frame[-row_count:]
        if not {"exact", "luts"} & options.keys():
            options.setdefault("max_drop", 40)
        return binsum.compile(self.model, frame[:-302], directory, **options)


def create_case(names):
    """With ``label`` among the option ``names``, only the column "second" has the true labels."""
    if "exact" in names:
        graph = QuantizedGraphBuilder()
        model = graph.model(build_dense_graph(graph))
        inputs = np.random.default_rng(0).integers(-7, 8, (1500, 3)) / 4
        labels = binsum.quant.importers.load_model(model).network(inputs).argmax(axis=1)
    else:
        problem = classification()
        model = Model(problem.network, (6,), classifier=True)
        inputs, labels = problem.rows.inputs, problem.rows.targets
    frame = pd.DataFrame(inputs).add_prefix("x")
    if "label" in names:
        return Case(model, frame.assign(second=labels))
    return Case(model, frame.assign(label=labels, second=0))


def cover_compatible_pairs():
    """Return a few option sets, in which every pair without a conflict occurs."""
    uncovered = {frozenset(pair) for pair in combinations(VALUES, 2)} - CONFLICTS
    option_sets = []
    while uncovered:
        names = min(map(sorted, uncovered))
        while candidates := [
            name
            for name in VALUES
            if name not in names and not any({name, other} in CONFLICTS for other in names)
        ]:
            gains = [sum({name, other} in uncovered for other in names) for name in candidates]
            if not max(gains):
                break
            names.append(candidates[np.argmax(gains)])
        uncovered -= set(map(frozenset, combinations(names, 2)))
        option_sets.append(sorted(names))
    return option_sets


@pytest.fixture(autouse=True)
def _train_briefly(monkeypatch):
    for effort in ("low", "normal"):
        monkeypatch.setitem(EFFORTS, effort, BRIEF)


def test_every_option_has_a_value_here():
    assert VALUES.keys() == {field.name for field in fields(Options)} | {"validation", "test"}


def test_no_effect_shows_without_its_option(tmp_path):
    build = create_case([]).compile_with(tmp_path, [], max_drop=0.5)
    binsum.report(build)
    build = binsum.Build.open(build)
    # The other options either state a default, or fail the compile where they are ignored.
    names = EFFECTS.keys() - {"label", "task", "luts", "test"}
    assert [name for name in names if EFFECTS[name][1](build)] == []


@pytest.mark.parametrize("names", sorted(map(sorted, CONFLICTS)), ids="+".join)
def test_conflicting_options_are_rejected_by_name(tmp_path, names):
    with pytest.raises(BinsumError) as error:
        create_case(names).compile_with(tmp_path, names)
    assert all(format_flag(name) in str(error.value) for name in names)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("names", cover_compatible_pairs(), ids=lambda names: str(len(names)))
def test_compatible_options_all_take_effect(tmp_path, names):
    build = create_case(names).compile_with(tmp_path, names)
    assert [name for name in EFFECTS.keys() & names if not EFFECTS[name][1](build)] == []


@pytest.mark.parametrize(
    ("base", "name"),
    [
        (base, name)
        for base in ("method", "exact")
        for name in NUMERIC_OPTIONS
        if {base, name} not in CONFLICTS
    ],
)
def test_numeric_options_change_the_design(tmp_path, base, name):
    case = create_case([base])
    assert (
        case.compile_with(tmp_path, [base]).design
        != case.compile_with(tmp_path, [base, name]).design
    )


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"interval": 1}, "--interval 1"),
        ({"interval": 19}, "--interval 19"),
        ({"stages": 0}, "stages"),
        ({"method": "priced"}, "--method"),
        ({"label": "class"}, "--label"),
        ({"save_rows": True}, "--save-rows"),
        ({"output": "error"}, "--output"),
        ({"max_dorp": 2}, "--max-dorp"),
        ({"luts": 2.5}, "--luts 2.5"),
        ({"family": "xc9"}, "xc9"),
    ],
)
def test_options_that_a_convolutional_exact_build_cannot_keep(tmp_path, options, flag):
    graph = QuantizedGraphBuilder()
    with pytest.raises(BinsumError, match=flag):
        binsum.compile(
            graph.model(build_convolutional_graph(graph)), None, tmp_path, exact=True, **options
        )


@pytest.mark.parametrize("options", [{"output": "class"}, {"false_positives": 0.1}])
def test_classifier_options_are_rejected_for_a_regression(tmp_path, options):
    model = Model(regression().network, (3,), classifier=False)
    with pytest.raises(BinsumError, match=format_flag(*options)):
        binsum.compile(model, waves(300).inputs, tmp_path, **options)


def test_an_autoencoder_takes_no_task(tmp_path):
    with pytest.raises(BinsumError, match="--task"):
        binsum.compile("model.onnx", "rows.csv", tmp_path, output="error", task="regress")


def test_an_interval_of_one_is_kept_or_rejected_on_a_board(tmp_path):
    graph = QuantizedGraphBuilder()
    hidden = graph.MatMul(
        graph.add_quantizer(graph.input("n", 40), 0.25, 8),
        graph.add_quantizer(graph.normal(40, 30), 2**-5, 8),
    )
    model, options = graph.model(hidden), {"exact": True, "board": "icebreaker", "effort": "low"}
    with pytest.raises(BinsumError, match=r"--interval 1 .* --interval \d+"):
        binsum.compile(model, None, tmp_path, interval=1, **options)


def test_an_interval_below_the_pinned_beats_is_rejected(tmp_path):
    case = create_case([])
    pinned = case.compile_with(tmp_path / "old", ["method", "interval"]).path / "interface.json"
    with pytest.raises(BinsumError, match=r"--interval 1 .* 6 beats"):
        case.compile_with(tmp_path / "new", ["method"], interval=1, input_format=pinned)


def test_options_of_verify_and_report_that_have_no_effect_are_rejected(tmp_path):
    build = create_case(["exact"]).compile_with(tmp_path, ["exact"])
    for command, options in (
        (binsum.verify, {"label": "class"}),
        (binsum.verify, {"family": "ecp5"}),
        (binsum.report, {"baselines": True}),
    ):
        with pytest.raises(BinsumError, match=format_flag(*options)):
            command(build, **options)
