"""Creation of a sweep's points: planned in this process, and built on the workers."""

import io
import pickle
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from threading import Lock
from typing import Any

from threadpoolctl import threadpool_limits

from binsum.build_directory import BuildManifest
from binsum.file_store import Files
from binsum.pipeline.job import Job, get_method
from binsum.pipeline.steps import create_build_files, create_job_context
from binsum.quant.candidate import Candidate
from binsum.quant.context import QuantizationContext
from binsum.support.cache import compute_digest, compute_source_digest
from binsum.support.errors import BinsumError
from binsum.support.progress import log_info, mute_progress, show_progress
from binsum.sweeps.workers import open_workers

DEFAULT_MAX_DROP = 5.0

type WorkerState = tuple[Job, QuantizationContext, Callable[[Any], Candidate]]

# The thread limit applies to a whole process, so a worker builds one point at a time.
_worker_lock = Lock()
_worker_states: dict[str, WorkerState] = {}


def build_points(
    job: Job, point_count: int, indices: Sequence[int], scheduler: str | None
) -> Generator[tuple[int, tuple[BuildManifest, Files]]]:
    """Yield the points at ``indices``, each with its index, in order of completion."""
    plan_sweep = get_method(job.options).plan_sweep
    assert plan_sweep is not None
    with open_workers(scheduler) as run_tasks:
        with threadpool_limits(1):
            context = create_job_context(job)
            plan = plan_sweep(context, point_count, job.options.max_drop or DEFAULT_MAX_DROP)
        # The context already holds every row, so the job's unsplit copy is not sent.
        state = replace(job, problem=context.problem), context, plan.create_quantizer
        shared = pickle.dumps(scheduler and compute_source_digest()) + pickle.dumps(state)
        tasks = {index: pickle.dumps(plan.points[index]) for index in indices}
        with (
            show_progress("Building the sweep's designs", len(tasks)) as advance,
            closing(run_tasks(_build_point, shared, tasks)) as results,
        ):
            for index, result in results:
                if isinstance(result, BinsumError):
                    log_info(f"Point {index + 1} is skipped. {result}")
                else:
                    yield index, result
                advance(1)


def _build_point(shared: bytes, parameters: bytes) -> tuple[BuildManifest, Files] | BinsumError:
    """A worker's task. Its pickles come from the running command, never from a file."""
    with _worker_lock, mute_progress(), threadpool_limits(1):
        job, context, quantize = _load_worker_state(shared)
        try:
            return create_build_files(job, context, quantize(pickle.loads(parameters)))
        except BinsumError as error:  # A design that is too large must not stop the smaller ones.
            return error


def _load_worker_state(shared: bytes) -> WorkerState:
    """A worker caches the state of the latest sweep, which includes its distillation dataset."""
    if (key := compute_digest(shared)) not in _worker_states:
        _worker_states.clear()
        stream = io.BytesIO(shared)
        if (version := pickle.load(stream)) and version != compute_source_digest():
            raise BinsumError(
                "A worker has a different version of binsum. Install this version on all workers."
            )
        job, context, create_quantizer = pickle.load(stream)
        _worker_states[key] = job, context, create_quantizer(context)
    return _worker_states[key]
