"""Calls a function in a subprocess."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from typing import cast

from binsum.support.errors import BinsumError

_PROGRAM = """
import gc, os, pickle, sys
gc.disable()
try:
    outcome = pickle.load(sys.stdin.buffer)(), None
except Exception as error:
    outcome = None, error
pickle.dump(outcome, sys.stdout.buffer)
sys.stdout.flush()
os._exit(0)
"""


def call_in_subprocess[Result](function: Callable[[], Result]) -> Result:
    """Run a step that allocates millions of objects, whose release would block all threads.

    multiprocessing and loky cannot start a child from a daemonic process such as a Dask worker.
    The pickles pass between two of binsum's own processes, and never come from a file.
    """
    child = subprocess.run(
        [sys.executable, "-P", "-c", _PROGRAM],
        input=pickle.dumps(function),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )
    if child.returncode:
        raise BinsumError(
            f"A subprocess exited with status {child.returncode}. It may have run out of memory."
        )
    result, error = pickle.loads(child.stdout)
    if error:
        raise error
    return cast("Result", result)
