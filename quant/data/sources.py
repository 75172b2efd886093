"""Opens a data file or a pipe as a seekable binary file, and identifies its format."""

import os
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Literal, TypeGuard

from binsum.quant.data import limits
from binsum.support.errors import BinsumError

type FileFormat = Literal["arrays", "parquet", "workbook", "text"]

STANDARD_INPUT = "-"
CHUNK_BYTES = 1 << 20
FORMATS_BY_SUFFIX: dict[str, FileFormat] = {
    ".npz": "arrays",
    ".npy": "arrays",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".xlsx": "workbook",
    ".xlsm": "workbook",
}
UNSUPPORTED_SUFFIXES = (".xls", ".ods", ".pkl", ".pickle", ".pt", ".h5", ".mat", ".json", ".gz")


def describe_source(source: object) -> str:
    """Return the name that messages use for ``source``."""
    if not isinstance(source, str | os.PathLike):
        return "the data"
    return "standard input" if os.fspath(source) == STANDARD_INPUT else os.fspath(source)


def is_regular_file(source: object) -> TypeGuard[str | os.PathLike[str]]:
    """Return whether ``source`` is a path that gives the same bytes each time that it is opened.

    A path to a file descriptor does not: on macOS it shares the descriptor's offset.
    """
    if not isinstance(source, str | os.PathLike) or os.fspath(source) == STANDARD_INPUT:
        return False
    path = Path(source)
    return path.is_file() and not str(path).startswith(("/dev/stdin", "/dev/fd/"))


def identify_source(source: object) -> object:
    """Return a key that is equal for two names of one file or pipe, such as - and /dev/stdin."""
    if not isinstance(source, str | os.PathLike):
        return id(source)
    try:
        status = os.fstat(0) if os.fspath(source) == STANDARD_INPUT else Path(source).stat()
    except OSError:
        return source  # The reader reports the error.
    return status.st_dev, status.st_ino


@contextmanager
def open_source(source: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Open ``source`` once. A pipe is copied to an anonymous temporary file, to be seekable."""
    origin = describe_source(source)
    if Path(source).suffix.lower() in UNSUPPORTED_SUFFIXES:
        raise BinsumError(
            f"The format of {origin} is not supported. Save it as CSV, Parquet, .xlsx or .npz."
        )
    with ExitStack() as stack:
        if os.fspath(source) != STANDARD_INPUT:
            file: IO[bytes] = stack.enter_context(Path(source).open("rb"))
        elif sys.stdin is None:
            raise BinsumError("Standard input is closed. Pipe the rows in, or name a file.")
        else:
            file = sys.stdin.buffer
        if file.isatty():
            raise BinsumError(f"Cannot read {origin}: it is a terminal. Pipe the rows in.")
        if is_regular_file(source):
            limits.check_limit(origin, Path(source).stat().st_size, limits.MAX_BYTES, "bytes")
            yield file
            return
        copy = stack.enter_context(tempfile.TemporaryFile())
        while chunk := file.read(CHUNK_BYTES):
            copy.write(chunk)
            limits.check_limit(origin, copy.tell(), limits.MAX_BYTES, "bytes")
        copy.seek(0)
        yield copy


def detect_format(file: IO[bytes], suffix: str) -> FileFormat:
    """Return the format that ``suffix`` names, or else the one that the magic bytes show."""
    if file_format := FORMATS_BY_SUFFIX.get(suffix.lower()):
        return file_format
    magic = file.read(6)
    file_format = "text"
    if magic == b"\x93NUMPY":
        file_format = "arrays"
    elif magic.startswith(b"PAR1\x15"):
        file_format = "parquet"
    elif magic.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(file) as archive:
            file_format = "workbook" if "xl/workbook.xml" in archive.namelist() else "arrays"
    file.seek(0)
    return file_format
