"""Execution of a sweep's tasks in local processes or on a Dask cluster.

Workers receive their inputs as bytes and return their results, so they need no shared file system.
"""

import logging
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import BrokenExecutor, as_completed
from contextlib import contextmanager
from functools import partial
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

from joblib.externals import loky

from binsum.support.errors import BinsumError
from binsum.support.progress import log_info, show_progress

# In seconds.
CONNECT_TIMEOUT, WORKER_TIMEOUT, POLL_INTERVAL = 10, 120, 1
MAX_POOL_ATTEMPTS = 3
RESUME_HINT = "The finished points are kept, and the same command resumes from them."

type Results[Result] = Generator[tuple[int, Result]]
# Calls a function with the shared bytes and each task's bytes, and yields results as they complete.
type TaskRunner[Result] = Callable[
    [Callable[[bytes, bytes], Result], bytes, Mapping[int, bytes]], Results[Result]
]


@contextmanager
def open_workers(scheduler: str | None) -> Iterator[TaskRunner[Any]]:
    """Yield a task runner, which resubmits the tasks of a worker that dies."""
    try:
        if scheduler is None:
            yield run_locally
        else:
            with _suppress_dask_log(), _connect_client(scheduler) as client:
                yield partial(_run_on_cluster, client)
    except KeyboardInterrupt:
        log_info(RESUME_HINT)
        raise


def run_locally[Result](
    function: Callable[[bytes, bytes], Result], shared: bytes, tasks: Mapping[int, bytes]
) -> Results[Result]:
    pending, worker_count = dict(tasks), loky.cpu_count()
    for _ in range(MAX_POOL_ATTEMPTS):
        worker_count = min(worker_count, len(pending))
        pool = loky.ProcessPoolExecutor(
            worker_count, initializer=_initialize_worker, initargs=(os.getpid(),)
        )
        try:
            futures = {pool.submit(function, shared, task): key for key, task in pending.items()}
            for future in as_completed(futures):
                yield futures[future], future.result()
                del pending[futures[future]]
            return
        except BrokenExecutor:
            # The usual cause is the out-of-memory killer.
            worker_count = max(worker_count // 2, 1)
            log_info(f"A worker process died. Continuing with {worker_count} workers.")
        finally:
            pool.shutdown(kill_workers=True)
    raise BinsumError(f"Worker processes died repeatedly, probably out of memory. {RESUME_HINT}")


def _initialize_worker(parent_pid: int) -> None:
    """Leave SIGINT to the parent process, and exit when it does."""

    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=exit_with_parent, daemon=True).start()


@contextmanager
def _suppress_dask_log() -> Iterator[None]:
    """Dask's client logs a traceback for each error that it also raises."""
    logger, reject_all = logging.getLogger("distributed.client"), logging.Filter("nothing")
    logger.addFilter(reject_all)
    try:
        yield
    finally:
        logger.removeFilter(reject_all)


def _connect_client(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise BinsumError(
            "--scheduler needs Dask. Install binsum with it, as in pip install '.[cluster]'."
        ) from error
    try:
        with show_progress(f"Connecting to {address}"):
            return Client(address, timeout=CONNECT_TIMEOUT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise BinsumError(
            f"No Dask scheduler responds at {address!r}: {error}. Start one with dask scheduler, "
            "and give the address that it prints."
        ) from error


def _run_on_cluster[Result](
    client: Any,
    function: Callable[[bytes, bytes], Result],
    shared: bytes,
    tasks: Mapping[int, bytes],
) -> Results[Result]:
    """Run one task at a time on each worker, as workers join and leave.

    Dask's own scheduling would queue all tasks on the worker that holds ``shared``.
    """
    import dask
    from distributed.comm import CommClosedError

    queued = deque(tasks)
    running: dict[Any, tuple[int, str]] = {}
    finished: SimpleQueue[Any] = SimpleQueue()
    try:
        # Scattered data is lost with its worker, whereas the scheduler keeps a task's arguments.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
            shared_future = client.submit(bytes, shared, pure=False)
        submit = partial(
            client.submit, function, shared_future, pure=False, allow_other_workers=True
        )
        while queued or running:
            client.wait_for_workers(1, timeout=WORKER_TIMEOUT)
            idle = client.nthreads().keys() - {address for _, address in running.values()}
            for address in sorted(idle)[: len(queued)]:
                key = queued.popleft()
                future = submit(tasks[key], workers=[address])
                running[future] = key, address
                future.add_done_callback(finished.put)
            try:
                future = finished.get(timeout=POLL_INTERVAL)
            except Empty:
                continue
            yield running.pop(future)[0], future.result()
    except BinsumError:
        raise
    except Exception as error:
        if client.status != "running" or isinstance(error, CommClosedError):
            raise BinsumError(f"The Dask scheduler no longer responds. {RESUME_HINT}") from error
        # Dask re-raises any machine's error with its original type.
        raise BinsumError(
            f"The cluster failed: {error or type(error).__name__}\nCheck that it has workers with "
            "enough memory, and that they and the scheduler have this version of binsum. "
            f"{RESUME_HINT}"
        ) from error
