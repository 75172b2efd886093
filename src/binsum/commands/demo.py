"""The ``demo`` command: the complete flow, on scikit-learn's digits."""

import os
from pathlib import Path

import numpy as np

from binsum.commands.compile import compile
from binsum.commands.report import report
from binsum.commands.verify import verify
from binsum.reports.report import Report
from binsum.support.cache import CACHE_HINT, Cache, compute_source_digest
from binsum.support.disk import translate_write_errors
from binsum.support.progress import emit_heartbeat, log_info

DEMO_FILES = "digits.onnx", "train.npz", "test.npz"


@emit_heartbeat()
def demo(folder: str | os.PathLike[str] = "build/demo") -> Report:
    """Train a small classifier of 8-by-8 digits, then compile, verify and report it."""
    entry = Cache("demo").get_or_create(
        compute_source_digest(),
        _create_demo_files,
        lambda entry: all((entry / name).exists() for name in DEMO_FILES),
    )
    model, rows, test = (entry / name for name in DEMO_FILES)
    build = compile(model, rows, folder, test=test)
    verify(build)
    return report(build)


def _create_demo_files(entry: Path) -> None:
    # These take seconds to import, and a repeated demo does not need them.
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    from binsum.training import train

    model, rows, test = (entry / name for name in DEMO_FILES)
    images, digits = load_digits(return_X_y=True)
    inputs, test_inputs, labels, test_labels = train_test_split(
        images, digits, test_size=0.25, stratify=digits, random_state=0
    )
    with translate_write_errors(entry, CACHE_HINT):
        np.savez(rows, x=inputs, y=labels)
        np.savez(test, x=test_inputs, y=test_labels)
    log_info(str(train(rows, model, hidden=(32,))))
