"""Running the command line within a test."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

from binsum import cli


class CommandResult(NamedTuple):
    """Standard output, standard error, and the error message if the command failed."""

    out: str
    err: str
    error: str | int | None


def run_command(*arguments):
    out, err, error = io.StringIO(), io.StringIO(), None
    with patch.object(sys, "argv", ["binsum", *map(str, arguments)]):
        try:
            with redirect_stdout(out), redirect_stderr(err):
                cli.main()
        except SystemExit as exit_request:
            error = exit_request.code or None
    return CommandResult(out.getvalue(), err.getvalue(), error)


def read_files(directory):
    """Return the content of every file below a directory."""
    paths = filter(lambda path: path.is_file(), directory.rglob("*"))
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def edit_file(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))
