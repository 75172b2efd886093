"""Locking and durable writes, on a disk that is shared and may fill up or lose power."""

import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from binsum.support.errors import BinsumError
from binsum.support.progress import show_progress

DEFAULT_HINT = "choose another directory"


@contextmanager
def translate_write_errors(directory: Path, hint: str = DEFAULT_HINT) -> Iterator[None]:
    """Convert an ``OSError`` into a ``BinsumError`` that names ``directory``."""
    try:
        yield
    except OSError as error:
        raise BinsumError(
            f"Cannot write into {directory}: {error.strerror or error}. Fix that, or {hint}."
        ) from error


@contextmanager
def lock_directory(directory: Path, hint: str = DEFAULT_HINT) -> Iterator[None]:
    """Create ``directory`` and lock it exclusively. The kernel releases a dead process's lock."""
    with translate_write_errors(directory, hint):
        directory.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(directory, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with show_progress(f"Waiting for another binsum command that uses {directory}"):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def sync_to_disk(paths: Iterable[Path]) -> None:
    """Call ``fsync`` on each file or directory in ``paths``."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
