"""The steps from a job to the files of a build directory, for every method."""

import io
from functools import partial
from pathlib import Path

import joblib
import numpy as np
from threadpoolctl import threadpool_limits

from binsum.build_directory import (
    DESIGN_FILE,
    INTERFACE_FILE,
    ROWS_FILE,
    BuildManifest,
    create_build,
    is_intact,
)
from binsum.file_store import Files
from binsum.hdl.layout import lay_out
from binsum.hdl.writers.integration import generate_integration_files
from binsum.pipeline.assessment import create_report_files
from binsum.pipeline.hardware import HardwareCostModel, fit_schedule
from binsum.pipeline.job import Job, get_method
from binsum.quant.candidate import AccuracyGoal, AreaGoal, Candidate, Goal
from binsum.quant.context import QuantizationContext, create_context
from binsum.quant.design import Design
from binsum.quant.evaluation.evaluator import Evaluator
from binsum.quant.problem import Rows
from binsum.quant.settings import EFFORTS, OutputKind, Settings
from binsum.reports.formatting import format_score
from binsum.support.cache import Cache, compute_source_digest
from binsum.support.progress import log_info, show_progress

MAX_SAVED_ROWS, MAX_SAVED_VALUES = 20_000, 1 << 24


def get_or_create_build(job: Job) -> Path:
    """Return the cache directory that holds the build of ``job``."""

    def write_build(directory: Path) -> None:
        # Multithreaded sums depend on the thread count, and a seed must determine the files.
        with threadpool_limits(1):
            context = create_job_context(job)
            candidate = get_method(job.options).quantize(context, goal := _create_goal(job))
            manifest, files = create_build_files(job, context, candidate, goal)
        create_build(directory, manifest, files)

    return Cache("builds").get_or_create(
        joblib.hash((job, compute_source_digest())), write_build, is_intact
    )


def create_job_context(job: Job) -> QuantizationContext:
    """Return the context for ``job``, and log the source model's scores."""
    options = job.options
    settings = Settings(
        output_kind=_get_output_kind(job),
        budget=EFFORTS[options.effort],
        thresholds=options.activation == "threshold",
        max_inputs=options.max_inputs,
        max_fan_in=options.max_fan_in,
        max_disagreement=options.max_disagreement,
        seed=options.seed,
    )
    context = create_context(
        job.problem,
        job.input_fields,
        job.problem.rows if get_method(options).is_lossless else job.validation,
        task=job.task,
        settings=settings,
        cost_model=_create_cost_model(job),
    )
    if context.data.validation:
        _log_source_score(context.validation_evaluator, "validation")
    if job.test:
        _log_source_score(context.create_evaluator(job.test), "test")
    return context


def create_build_files(
    job: Job, context: QuantizationContext, candidate: Candidate, goal: Goal | None = None
) -> tuple[BuildManifest, Files]:
    """A sweep's point has no ``goal``."""
    design, name = candidate.design, job.module_name
    with show_progress("Generating the Verilog"):
        schedule = fit_schedule(design, job.schedule, job.options)
        engine = lay_out(design, schedule)
        interface, clock = engine.interface(name), engine.estimate().clock
        if schedule.stages is None and clock < 0.9 * schedule.clock:
            log_info(
                f"Even fully pipelined, the design reaches only about {clock:.0f} MHz (estimate)."
            )
        files: dict[str, str | bytes] = {
            DESIGN_FILE: design.to_json(),
            INTERFACE_FILE: interface.to_json(),
            f"{name}.v": engine.verilog(name),
            **generate_integration_files(design, interface, schedule.clock),
        }
    if job.options.save_rows:
        files[ROWS_FILE] = _encode_rows(design, job.test or context.validation_evaluator.rows)
    files.update(create_report_files(job, context, candidate, goal, engine, schedule))
    return BuildManifest(schedule=schedule, board=job.options.board), files


def _create_cost_model(job: Job) -> HardwareCostModel:
    return HardwareCostModel(job.schedule, job.options, job.problem.network.positions)


def _create_goal(job: Job) -> Goal:
    if job.options.luts is None:
        return AccuracyGoal(job.options.effective_max_drop)
    cost_model = _create_cost_model(job)
    count_luts = partial(cost_model.count_luts, module_name=job.module_name)
    return AreaGoal(job.options.luts, cost_model.estimate_scheduled_luts, count_luts)


def _get_output_kind(job: Job) -> OutputKind:
    if not job.task.classifier:
        return "values"
    return "scores" if job.options.output == "scores" else "class"


def _log_source_score(evaluator: Evaluator, split_name: str) -> None:
    if (score := evaluator.compute_score(evaluator.source_outputs)) is not None:
        metric, rows = evaluator.metric_name, f"{len(evaluator.rows):,} {split_name} rows"
        rows += ", synthetic anomalies included" * evaluator.has_synthetic_anomalies
        log_info(f"The float model's {metric} on {rows}: {format_score(score, metric)}")


def _encode_rows(design: Design, rows: Rows) -> bytes:
    row_count = min(MAX_SAVED_ROWS, MAX_SAVED_VALUES // rows.inputs.shape[1] + 1)
    np.savez_compressed(content := io.BytesIO(), codes=design.encode(rows.inputs[:row_count]))
    return content.getvalue()
