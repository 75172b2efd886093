"""Loading and validation of all inputs, so that no error surfaces after a long step."""

import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from binsum.build_directory import (
    DESIGN_FILE,
    INTERFACE_FILE,
    MANIFEST_FILE,
    ROWS_FILE,
    check_destination,
)
from binsum.hdl.names import check_module_name, make_module_name
from binsum.hdl.schedule import Schedule
from binsum.hdl.writers.integration import list_integration_files
from binsum.options import Options
from binsum.pipeline.hardware import check_board_capacity, create_schedule
from binsum.quant.anomalies.detection import DEFAULT_FALSE_POSITIVES, AnomalyDetection
from binsum.quant.anomalies.loading import load_autoencoder
from binsum.quant.data.operating_range import (
    assign_ranges,
    remove_flagged_rows,
    resolve_requested_ranges,
)
from binsum.quant.design import Field
from binsum.quant.graph.layers import check_dense
from binsum.quant.importers import load_model
from binsum.quant.methods.exact import method as exact_method
from binsum.quant.methods.interface import QuantizationMethod
from binsum.quant.methods.registry import METHODS
from binsum.quant.problem import Problem, Rows
from binsum.quant.problem_loading import load_problem
from binsum.quant.tasks import Classification, Regression, Task
from binsum.reports.schema import BASELINES_FILE, HTML_FILE, REPORT_FILE
from binsum.support.errors import BinsumError
from binsum.support.progress import log_info, show_progress


@dataclass(frozen=True)
class Job:
    """Everything that determines a build. Its hash is the build's cache key."""

    problem: Problem
    task: Task
    test: Rows | None
    validation: Rows | None
    input_fields: tuple[Field, ...]
    module_name: str
    schedule: Schedule
    options: Options


def get_method(options: Options) -> QuantizationMethod:
    return METHODS[exact_method.NAME if options.exact else options.method]


def load_job(
    model: object,
    data: object,
    output_directory: Path,
    test: object,
    validation: object,
    options: Options,
) -> Job:
    name, schedule = _get_module_name(model, options), create_schedule(options)
    check_output_directory(output_directory, name)
    method, is_detector = get_method(options), options.output == "error"
    load = load_autoencoder if is_detector else partial(load_problem, task=options.task)
    with show_progress("Reading the model and the rows"):
        problem, test_rows, validation_rows = load(
            load_model(model, test if data is None else data, precision=method.precision),
            data,
            test=test,
            validation=validation,
            label=options.label,
            input_mean=options.input_mean,
            input_std=options.input_std,
        )
        _check_options(problem, validation_rows, options)
        task = _create_task(problem, options)
        ranges = resolve_requested_ranges(problem, options.input_range or {})
        ports = method.select_ports(problem, options.input_format, ranges)
        fields = assign_ranges(ports.fields, problem, ranges, is_exact=method.is_lossless)
        notes = ports.notes
        if ranges and not method.is_lossless:
            rows, range_notes = remove_flagged_rows(fields, problem.rows)
            problem, notes = replace(problem, rows=rows), notes + range_notes
            if validation_rows:
                validation_rows, _ = remove_flagged_rows(fields, validation_rows)
    check_board_capacity(fields, schedule, options)
    problem = replace(problem, notes=problem.notes + notes)
    for note in problem.notes:
        log_info(note)
    return Job(problem, task, test_rows, validation_rows, fields, name, schedule, options)


def check_output_directory(output_directory: Path, name: str) -> None:
    """Raise ``BinsumError`` if a build of the module ``name`` cannot be written there."""
    file_names = (
        MANIFEST_FILE,
        DESIGN_FILE,
        INTERFACE_FILE,
        ROWS_FILE,
        REPORT_FILE,
        HTML_FILE,
        BASELINES_FILE,
        f"{name}.v",
    )
    check_destination(output_directory, [*file_names, *list_integration_files(name)])


def _get_module_name(model: object, options: Options) -> str:
    stem = Path(model).stem if isinstance(model, str | os.PathLike) else "network"
    name = make_module_name(stem) if options.name is None else options.name
    check_module_name(name)
    return name


def _create_task(problem: Problem, options: Options) -> Task:
    if options.output == "error":
        return AnomalyDetection(options.false_positives or DEFAULT_FALSE_POSITIVES)
    if problem.classifier:
        return Classification(options.false_positives, problem.positive_class)
    if options.output == "class" or options.false_positives:
        flag = "--output class" if options.output == "class" else "--false-positives"
        raise BinsumError(f"{flag} needs a classifier, but the model outputs real values.")
    return Regression()


def _check_options(problem: Problem, validation: Rows | None, options: Options) -> None:
    """Reject the options that do not apply to this model or these rows."""
    position_count = problem.network.positions
    if options.interval is not None and options.interval < position_count:
        raise BinsumError(
            f"--interval {options.interval:,} is less than the {position_count:,} positions of the "
            f"image, which takes one cycle for each. Set it to at least {position_count:,}."
        )
    if options.max_disagreement is not None and (
        options.output == "error" or not problem.classifier
    ):
        raise BinsumError(
            "--max-disagreement compares classes, but the design outputs real values."
        )
    if options.method == "tables" and problem.network.pixels:
        raise BinsumError(
            "--method tables takes only dense networks, and this one is convolutional."
        )
    if options.max_inputs or options.max_fan_in:
        check_dense(problem.network, "--max-inputs or --max-fan-in")
    if options.effective_max_drop < 0 and (validation or problem.rows).targets is None:
        raise BinsumError(
            f"--max-drop {options.effective_max_drop:g} requires a gain, which only labels can "
            "show. Give labeled rows, or set it to at least 0."
        )
