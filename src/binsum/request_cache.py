"""Recognizes a repeated request by its files, before any is parsed or the compiler is imported."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from binsum.build_directory import Build, copy_build, is_intact
from binsum.options import Options
from binsum.quant.data.sources import is_regular_file
from binsum.support.cache import compute_digest, compute_source_digest, get_cache_root

# The protobuf encoding of the key under which an ONNX file names its external weights file.
EXTERNAL_DATA_KEY = b"\x0a\x08location"


def compute_request_key(model: object, row_sets: Sequence[object], options: Options) -> str | None:
    """Return a digest of all inputs of a build, if ``model`` and ``row_sets`` are regular files."""
    sources = [model, *row_sets]
    if (options.input_format or "").lower().endswith(".json"):
        sources.append(options.input_format)
    mean, std = (np.asarray(each).tolist() for each in (options.input_mean, options.input_std))
    parts = [compute_source_digest(), repr(replace(options, input_mean=mean, input_std=std))]
    for source in sources:
        if (part := "" if source is None else compute_file_key(source)) is None:
            return None
        parts.append(part)
    if isinstance(model, str | os.PathLike) and EXTERNAL_DATA_KEY in Path(model).read_bytes():
        return None
    return compute_digest(*parts)


def compute_file_key(source: object) -> str | None:
    """Return the name and the digest of ``source``, if it is a regular file.

    The name is included because it determines the module's name and the data's format.
    """
    if not (is_regular_file(source) and os.access(path := Path(source), os.R_OK)):
        return None
    with path.open("rb") as file:
        return ascii(path.name) + hashlib.file_digest(file, "sha256").hexdigest()


def copy_cached_build(
    directory: str | os.PathLike[str],
    compute_key: Callable[[], str | None],
    create_entry: Callable[[], Path],
) -> Build:
    """Copy the cached build for this key to ``directory``, calling ``create_entry`` on a miss."""
    key = compute_key()
    link = get_cache_root() / "requests" / str(key)
    if key is not None and is_intact(link):
        return copy_build(Build.open(link), directory)
    entry = create_entry()
    # A file that changed meanwhile may have been read in either state.
    if key is not None and compute_key() == key:
        link.parent.mkdir(exist_ok=True)
        (draft := link.with_suffix(f".{os.urandom(4).hex()}")).symlink_to(entry)
        draft.replace(link)
    return copy_build(Build.open(entry), directory)
