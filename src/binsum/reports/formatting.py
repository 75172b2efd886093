"""The sentences and figures that the text report and the HTML report share."""

from collections.abc import Iterator
from typing import NamedTuple

from binsum.reports.schema import Accuracy, Recall, ReportSchema, StageScores

# Each title has the method's own term, with the field's standard term beside it.
STEP_DESCRIPTIONS = {
    "8-bit": ("8-bit", "the whole network in fixed point"),
    "round": (
        "Rounded (post-training quantization)",
        "the narrowest widths that keep the accuracy",
    ),
    "shrunk": ("Contrasted (pruned)", "quantization-aware training removes weights and bits"),
    "design": ("Binarized (shift-and-add)", "each weight is a sum of a few powers of two"),
    "tables": ("Truth tables", "each output is a sum of small tables over comparisons"),
    "shared": ("Shared (common subexpressions)", "sums that several neurons use are built once"),
}
TEACHERS = {
    "source": "the float model",
    "auxiliary": "a more accurate teacher that binsum trained on the labels",
}
MAX_LISTED_INPUTS = 8


class SavingStep(NamedTuple):
    """One step from the 8-bit network to the design. ``saving`` is its area over the design's."""

    title: str
    description: str
    drop: float | None
    estimated_luts: int
    luts: int | None
    saving: float


def list_saving_steps(report: ReportSchema) -> Iterator[SavingStep]:
    # Rounding is missing from the baselines only where it produced the design itself.
    is_binarized = any(baseline.name == "round" for baseline in report.baselines)
    for baseline in report.baselines:
        is_rounded_design = baseline.name == "design" and not is_binarized
        texts = STEP_DESCRIPTIONS["round" if is_rounded_design else baseline.name]
        if baseline.name == "design" and report.method == "tables":
            texts = STEP_DESCRIPTIONS["tables"]
        if baseline.unshared_luts is not None:
            ratio = baseline.unshared_luts / max(baseline.estimated_luts, 1)
            yield SavingStep(*texts, baseline.drop, baseline.unshared_luts, None, ratio)
            texts = STEP_DESCRIPTIONS["shared"]
        yield SavingStep(
            *texts, baseline.drop, baseline.estimated_luts, baseline.luts, baseline.saving
        )


class Saving(NamedTuple):
    """The ``ratio`` by which the design is smaller or larger than the 8-bit network."""

    ratio: str
    direction: str
    is_counted: bool


def compute_saving(report: ReportSchema) -> Saving | None:
    if len(report.baselines) < 2:
        return None
    fixed_point, *_, design = report.baselines
    is_larger = 0 < fixed_point.saving < 1
    ratio = format_ratio(1 / fixed_point.saving if is_larger else fixed_point.saving)
    is_counted = None not in (fixed_point.luts, design.luts)
    return Saving(ratio, "larger" if is_larger else "smaller", is_counted)


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def capitalize_first(text: str) -> str:
    return text[:1].upper() + text[1:]


def format_score(score: float | None, metric: str) -> str:
    if score is None:
        return "-"
    return f"{score / 100:z.4f}" if metric == "R^2" else f"{score:.2f}%"


def format_ratio(ratio: float) -> str:
    if ratio == 1:
        return "1"
    return f"{ratio:,.{2 if ratio < 2 else 1 if ratio < 20 else 0}f}"


def list_row_sets(report: ReportSchema) -> list[tuple[str, Accuracy]]:
    """Return each evaluated set of rows, with its name in a sentence."""
    # An exact build selects no design, so it holds no rows out.
    data_noun = "data row" if report.method == "exact" else "held-out row"
    row_sets = (("test row", report.test), (data_noun, report.held_out))
    return [
        (format_count(accuracy.rows, noun), accuracy) for noun, accuracy in row_sets if accuracy
    ]


def list_perturbed_sets(report: ReportSchema) -> list[tuple[str, Accuracy]]:
    return [(perturbation.name, perturbation.accuracy) for perturbation in report.robustness]


def format_drop(accuracy: Accuracy) -> str:
    """Return the drop and its confidence interval."""
    low, high = accuracy.interval
    if is_gain := accuracy.drop < 0:
        low, high = -high, -low
    return (
        f"{'gains' if is_gain else 'loses'} {abs(accuracy.drop):.2f} points "
        f"(95% interval {low:z.2f} to {high:z.2f})"
    )


def is_balanced_drop_worse(accuracy: Accuracy) -> bool:
    """Whether the class-balanced accuracy drops visibly more than the plain accuracy."""
    plain, balanced = accuracy.scores, accuracy.balanced
    if plain is None or balanced is None:
        return False
    return balanced.float_model - balanced.binarized > plain.float_model - plain.binarized + 0.005


def select_deciding_scores(accuracy: Accuracy) -> StageScores | None:
    """Return the scores whose difference is the drop, before any correction."""
    return accuracy.balanced if is_balanced_drop_worse(accuracy) else accuracy.scores


def format_drop_qualifiers(accuracy: Accuracy) -> str:
    """Return trailing clauses that say how the drop was measured."""
    clauses = {
        "in class-balanced accuracy": is_balanced_drop_worse(accuracy),
        "with synthetic anomalies": accuracy.made_up_anomalies,
        f"after subtracting a correction of {accuracy.flattery:z.2f}": accuracy.flattery,
    }
    return "".join(f", {clause}" for clause, applies in clauses.items() if applies)


def list_caveats(report: ReportSchema) -> Iterator[str]:
    """Yield what a reader must know to interpret the accuracy."""
    if not (accuracy := report.final_accuracy):
        return
    if report.metric == "R^2":
        yield "A point is 0.01 of R^2."
    if (plain := accuracy.scores) and is_balanced_drop_worse(accuracy):
        yield (
            "The scores are class-balanced accuracies, on which the circuit compares worse. Plain "
            f"accuracy: {plain.float_model:.2f}% to {plain.binarized:.2f}%."
        )
    if unlabelled := [title for title, each in list_row_sets(report) if not each.scores]:
        yield (
            f"Without labels on the {' and the '.join(unlabelled)}, the drop is estimated from the "
            "float model's own outputs."
        )
    if synthetic := [title for title, each in list_row_sets(report) if each.made_up_anomalies]:
        yield (
            f"The anomalies among the {' and the '.join(synthetic)} are synthetic: normal rows "
            "with columns from other rows. Real anomalies may be harder to detect."
        )
    if report.held_out and report.held_out.flattery:
        yield (
            "The held-out drop is an estimate for new rows. Its correction is for data leakage, "
            "since the float model may have been trained on these rows, and for sampling error."
        )
    test, max_drop = report.test, report.max_drop
    if test and max_drop is not None and test.drop > max_drop and not report.exceeds_max_drop:
        yield (
            f"The limit of {max_drop:g} was applied to the held-out rows. The test rows lose more, "
            "but their interval includes the limit."
        )
    if not report.test and report.method != "exact":
        yield "The held-out rows selected the design. --test FILE gives an independent figure."


def format_exceeded_limit(report: ReportSchema) -> str | None:
    """Return the sentence that opens the report if the test rows exceed ``max_drop``."""
    if not (report.exceeds_max_drop and report.test):
        return None
    return (
        f"On the test rows the design {format_drop(report.test)}, which exceeds --max-drop "
        f"{report.max_drop:g}. Lower --max-drop, or give --validation rows like the test rows."
    )


def list_differences(report: ReportSchema) -> Iterator[str]:
    """Yield how the design differs from the float model."""
    if report.teacher:
        yield f"The circuit is a retrained network, distilled from {TEACHERS[report.teacher]}."
    if unused := report.unused_inputs:
        names = ", ".join(repr(name[:30]) for name in unused[:MAX_LISTED_INPUTS])
        ellipsis = ", ..." * (len(unused) > MAX_LISTED_INPUTS)
        yield f"The circuit does not read {format_count(len(unused), 'input')}: {names}{ellipsis}."
    if deviations := report.range_deviations:
        name = max(deviations, key=deviations.__getitem__)
        yield (
            "Within the operating range, the circuit follows the float model least where "
            f"{name[:30]!r} moves: it deviates by up to {deviations[name]:.1f} points."
        )
    if report.disagreement is not None:
        yield (
            f"The circuit and the float model disagree on {report.disagreement:.2f}% of the "
            f"{list_row_sets(report)[0][0]}."
        )
    if report.disagreement and report.class_rates:
        rate = max(report.class_rates, key=lambda rate: abs(rate.binarized - rate.float_model))
        # repr keeps a label's control characters away from the terminal.
        yield (
            f"The largest change in how often a class is predicted is that of {rate.label[:60]!r}: "
            f"from {rate.float_model:.1f}% to {rate.binarized:.1f}% of the rows."
        )


def sort_recalls_by_drop(report: ReportSchema) -> list[Recall]:
    """Return the classes' recalls, the largest drop first."""
    return sorted(report.recalls, key=lambda recall: recall.binarized - recall.float_model)


def get_baseline_engine_name(report: ReportSchema) -> str:
    return "streamed" if any(layer.positions > 1 for layer in report.layers) else "unrolled"


def format_latency(report: ReportSchema) -> str:
    return format_count(report.latency, "cycle") if report.latency else "combinational"


def format_timing(report: ReportSchema) -> str:
    """Return the latency as a time at the target clock, and the initiation interval."""
    rate = "every cycle" if report.interval == 1 else f"every {report.interval:,} cycles"
    if not report.clock or not report.latency:
        return f"a new sample {rate}"
    microseconds = report.latency / report.clock
    time = (
        f"{1000 * microseconds:.0f} ns" if microseconds < 1 else f"{microseconds:,.1f} microseconds"
    )
    return f"{time} at a target of {report.clock:g} MHz; a new sample {rate}"


def format_other_resources(report: ReportSchema) -> str:
    """Return the resources besides LUTs: counted if the LUTs are, and otherwise estimated."""
    area = report.area
    counts = {
        "carry cell": area.carries if area else 0,
        "flip-flop": area.flip_flops if area else report.estimated_flip_flops,
        "block RAM": area.rams if area else report.estimated_rams,
    }
    parts = [format_count(count, noun) for noun, count in counts.items() if count]
    if report.parameter_bits:
        parts.append(f"{report.parameter_bits / 1000:,.1f} kbit of parameters")
    return ", ".join([*parts, "no DSPs"]) + (f" and a logic depth of {area.depth}" if area else "")


def format_verification(report: ReportSchema) -> tuple[str, str]:
    """Return the verification status of the Verilog file, as a title and as a sentence."""
    name = f"{report.module}.v"
    if verdict := report.verification:
        rows = format_count(verdict.vectors, "row")
        return "Verified", f"{name} matched the reference bit for bit in a simulation of {rows}."
    if report.edited:
        return "Not verified", (
            f"{' and '.join(report.edited)} changed after compiling, so this report may not "
            "describe the circuit."
        )
    return "Not verified", f"Run binsum verify to simulate {name} against the reference."
