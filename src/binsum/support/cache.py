"""A content-addressed cache of directories."""

import hashlib
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from binsum.support.disk import lock_directory, sync_to_disk, translate_write_errors

SOURCE_SUFFIXES = (".py", ".jinja", ".css", ".v", ".vlt", ".cpp")
COMPLETION_MARKER = ".complete"
CACHE_HINT = "set BINSUM_CACHE to another directory"


def get_cache_root() -> Path:
    """Return ``$BINSUM_CACHE``, or else binsum's directory in the user's cache."""
    return Path(os.environ.get("BINSUM_CACHE") or user_cache_path("binsum")).absolute()


def compute_digest(*parts: str | bytes) -> str:
    """Return a hexadecimal SHA-256 that depends on every part and on the parts' boundaries."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
    return digest.hexdigest()


@cache
def compute_source_digest() -> str:
    """Return a digest of binsum's source, for cached results that depend on all of it."""
    package = Path(__file__).parents[1]
    roots = [package, *filter(Path.is_symlink, package.iterdir())]
    paths = {path for root in roots for path in root.rglob("*") if path.suffix in SOURCE_SUFFIXES}
    return compute_digest(*map(Path.read_bytes, sorted(paths)))


@dataclass(frozen=True)
class Cache:
    """The entries of one ``namespace``. Each is a directory, named by a digest of its inputs."""

    namespace: str

    def find_entry(self, key: str) -> Path | None:
        """Return the entry for ``key`` if it is complete."""
        directory = self._get_directory(key)
        return directory if (directory / COMPLETION_MARKER).exists() else None

    def get_or_create(
        self,
        key: str,
        populate: Callable[[Path], object],
        is_valid: Callable[[Path], bool] = lambda _: True,
    ) -> Path:
        """Return the entry for ``key``, calling ``populate`` if it is missing or not ``is_valid``.

        The entry is populated at its final path, because installed tools record their own path. It
        is complete only once its files are on the disk, and other processes wait until then.
        """
        directory = self._get_directory(key)
        if self.find_entry(key) and is_valid(directory):
            return directory
        with lock_directory(directory.with_suffix(".lock"), CACHE_HINT):
            if not (self.find_entry(key) and is_valid(directory)):
                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir()
                try:
                    populate(directory)
                    with translate_write_errors(directory, CACHE_HINT):
                        sync_to_disk(filter(Path.is_file, directory.rglob("*")))
                        (directory / COMPLETION_MARKER).touch()
                except BaseException:
                    # The partial entry may be what filled the disk.
                    shutil.rmtree(directory, ignore_errors=True)
                    raise
        return directory

    def _get_directory(self, key: str) -> Path:
        return get_cache_root() / self.namespace / key[:32]
