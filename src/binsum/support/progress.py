"""Log messages and progress bars, all on standard error.

Both follow the level of the logger ``binsum``, so setting it to ``WARNING`` silences them.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Event, Lock, Thread

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

type ProgressCallback = Callable[[float], object]

# The longest interval without output, with a margin for a thread that wakes late.
HEARTBEAT_SECONDS = 2.0

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    """Prints above any progress bar, and records when it last did."""

    last_output_time = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        self.last_output_time = time.monotonic()
        console.print(self.format(record))


_logger, _handler = logging.getLogger("binsum"), _ConsoleHandler()
_logger.addHandler(_handler)
_logger.setLevel(_logger.level or logging.INFO)
_logger.propagate = False

_is_muted = ContextVar("is_muted", default=False)
_active_bars: list[Progress] = []
# A command and its current step each run a heartbeat thread, and only one of them may print.
_heartbeat_lock = Lock()


def _is_enabled() -> bool:
    return _logger.isEnabledFor(logging.INFO) and not _is_muted.get()


def log_info(message: str) -> None:
    """Log ``message`` verbatim: nothing in it is markup."""
    if _is_enabled():
        _logger.info(message)


@contextmanager
def show_progress(description: str, total: float | None = None) -> Iterator[ProgressCallback]:
    """Show a bar during a long step, and yield a callback that advances it by an amount.

    Without ``total`` the bar is indeterminate. Without a terminal, a line is logged periodically.
    """
    label = TextColumn("{task.description}", markup=False)
    columns = (label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=console, transient=True, disable=not _is_enabled())
    task = bar.add_task(description, total=total)
    if not console.is_terminal:
        log_info(f"{description} ...")
    _active_bars.append(bar)
    try:
        with bar if console.is_terminal else emit_heartbeat():
            yield lambda amount: bar.advance(task, amount)
    finally:
        _active_bars.remove(bar)


@contextmanager
def emit_heartbeat() -> Iterator[None]:
    """Log a line after each ``HEARTBEAT_SECONDS`` without output. Also usable as a decorator."""
    start_time, finished = time.monotonic(), Event()

    def get_seconds_until_due() -> float:
        return max(start_time, _handler.last_output_time) + HEARTBEAT_SECONDS - time.monotonic()

    def run_heartbeat() -> None:
        while not finished.wait(max(get_seconds_until_due(), HEARTBEAT_SECONDS / 10)):
            with _heartbeat_lock:
                tasks = [bar.tasks[0] for bar in _active_bars[-1:]]
                if get_seconds_until_due() > 0 or (tasks and console.is_terminal):
                    continue
                for task in tasks:
                    percentage = f", {task.percentage:.0f}%" if task.total else ""
                    log_info(f"{task.description} ... {task.elapsed:.0f} s{percentage}")
                if not tasks:
                    log_info("Working ...")

    if _is_enabled():
        Thread(target=run_heartbeat, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


@contextmanager
def mute_progress() -> Iterator[None]:
    """Suppress this thread's output, in a worker whose parent command shows its own bar."""
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)
