"""A report as plain text: a summary, then the tables behind it."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from binsum.reports import formatting
from binsum.reports.formatting import format_score
from binsum.reports.schema import Accuracy, ReportSchema
from binsum.support.text_table import format_table

LINE_WIDTH, TITLE_WIDTH, MAX_NAME_WIDTH = 100, 14, 30


def format_report(report: ReportSchema) -> str:
    sections = (
        _wrap_sentences(filter(None, [formatting.format_exceeded_limit(report)])),
        _format_summary(report),
        chain(_format_accuracy_table(report), _wrap_sentences(formatting.list_caveats(report))),
        _format_drop_table(
            "Perturbed inputs", formatting.list_perturbed_sets(report), report.metric
        ),
        _format_layer_table(report),
        _format_saving_table(report),
        _wrap_sentences(report.notes),
    )
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _wrap_sentences(sentences: Iterable[str]) -> Iterator[str]:
    return (textwrap.fill(sentence, LINE_WIDTH, break_on_hyphens=False) for sentence in sentences)


def _format_nonempty_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Format a table whose first row is its header, without the columns that have no figure."""
    columns = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
    return format_table(list(zip(*columns, strict=True)))


def _format_integer(count: int | None) -> str:
    return "-" if count is None else f"{count:,}"


def _format_summary(report: ReportSchema) -> Iterator[str]:
    entries = {"Accuracy": _format_accuracy(report), "Area": _format_area(report)}
    if saving := formatting.compute_saving(report):
        basis = "counted" if saving.is_counted else "estimated"
        entries["Saving"] = (
            f"{saving.ratio}x {saving.direction} than in 8-bit fixed point "
            f"({basis}, both {formatting.get_baseline_engine_name(report)})"
        )
    entries["Latency"] = f"{formatting.format_latency(report)}: {formatting.format_timing(report)}"
    for title, text in (*entries.items(), formatting.format_verification(report)):
        for index, line in enumerate(text.splitlines()):
            yield ("" if index else title).ljust(TITLE_WIDTH) + line


def _format_accuracy(report: ReportSchema) -> str:
    if not (accuracy := report.final_accuracy):
        exact = "the quantized model's own: no weight was changed"
        return exact if report.method == "exact" else "not measured"
    rows, metric = formatting.list_row_sets(report)[0][0], report.metric
    drop = formatting.format_drop(accuracy)
    if not (scores := formatting.select_deciding_scores(accuracy)):
        return f"on {rows} without labels, by estimate\n{drop}"
    before, after = (format_score(each, metric) for each in (scores.float_model, scores.binarized))
    prefix = "" if metric == "accuracy" else f"{metric}: "
    drop = textwrap.fill(
        drop + formatting.format_drop_qualifiers(accuracy), LINE_WIDTH - TITLE_WIDTH
    )
    return f"{prefix}{before} -> {after} on {rows}\n{drop}"


def _format_area(report: ReportSchema) -> str:
    resources = formatting.format_other_resources(report)
    if area := report.area:
        return f"{area.luts:,} LUTs on {area.family}, counted by Yosys\n{resources}"
    return (
        f"{report.estimated_luts:,} LUTs on {report.family}, estimated until binsum report counts "
        f"them\n{resources}"
    )


def _format_drop_table(
    title: str, entries: Iterable[tuple[str, Accuracy]], metric: str
) -> list[str]:
    rows = [
        [title, "Float model", "After pruning", "Circuit", "Correction", "Drop", "95% interval"]
    ]
    for name, accuracy in entries:
        scores, (low, high) = formatting.select_deciding_scores(accuracy), accuracy.interval
        stages = (scores.float_model, scores.shrunk, scores.binarized) if scores else (None,) * 3
        rows.append(
            [
                name + " (balanced)" * formatting.is_balanced_drop_worse(accuracy),
                *(format_score(score, metric) for score in stages),
                f"{accuracy.flattery:z.2f}" if accuracy.flattery else "-",
                f"{accuracy.drop:z.2f}",
                f"{low:z.2f} to {high:z.2f}",
            ]
        )
    return _format_nonempty_columns(rows) if rows[1:] else []


def _format_accuracy_table(report: ReportSchema) -> Iterator[str]:
    yield from _format_drop_table("Rows", formatting.list_row_sets(report), report.metric)
    yield from _wrap_sentences(formatting.list_differences(report))
    for worst in formatting.sort_recalls_by_drop(report)[:1]:
        if worst.binarized < worst.float_model:
            has_labels = report.final_accuracy and report.final_accuracy.scores
            # repr keeps a label's control characters away from the terminal.
            yield (
                f"{'Recall' if has_labels else 'Agreement'} falls most in the class "
                f"{worst.label!r}: from {worst.float_model:.1f}% to {worst.binarized:.1f}% of "
                f"{formatting.format_count(worst.rows, 'row')}."
            )


def _format_layer_table(report: ReportSchema) -> Iterator[str]:
    rows = [
        [
            "Layer",
            "Inputs",
            "Tables",
            "Neurons",
            "Weights",
            "Binary adders",
            "Addend bits",
            "Estimated LUTs",
        ]
    ]
    for number, layer in enumerate(report.layers, 1):
        sums = (layer.neurons, layer.weights, layer.binary_adders, layer.bits)
        counts = (layer.inputs, layer.tables, *(None if layer.tables else each for each in sums))
        name = repr(layer.name or "")[1:-1]
        name = name if len(name) <= MAX_NAME_WIDTH else f"...{name[3 - MAX_NAME_WIDTH :]}"
        rows.append(
            [f"{number} {name}".rstrip(), *map(_format_integer, (*counts, layer.estimated_luts))]
        )
    if report.layers:
        yield from _format_nonempty_columns(rows)


def _format_saving_table(report: ReportSchema) -> Iterator[str]:
    def format_row(step: formatting.SavingStep) -> list[str]:
        drop = "-" if step.drop is None else f"{step.drop:z.2f}"
        luts = map(_format_integer, (step.estimated_luts, step.luts))
        return [step.title, drop, *luts, f"{formatting.format_ratio(step.saving)}x"]

    if len(report.baselines) > 1:
        engine = formatting.get_baseline_engine_name(report).capitalize()
        title = f"{engine} on {report.baselines[-1].family}"
        header = [title, "Drop", "Estimated LUTs", "Counted LUTs", "Relative area"]
        steps = formatting.list_saving_steps(report)
        yield from _format_nonempty_columns([header, *map(format_row, steps)])
