"""Atomic updates of the files that binsum owns in a user's directory.

New files are written to a hidden staging directory, whose rename is the commit point. They are then
moved to their final paths, and the next holder of the lock completes an interrupted move.
"""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Annotated

import pydantic

from binsum.quant.design.file import JsonFile
from binsum.support.cache import compute_digest
from binsum.support.disk import lock_directory, sync_to_disk, translate_write_errors
from binsum.support.errors import BinsumError
from binsum.support.progress import log_info

type Files = Mapping[str, bytes | str]
FileName = Annotated[str, pydantic.Field(pattern=r"^\w[\w.-]*$")]


class Manifest(JsonFile):
    """The digest of each file that binsum wrote."""

    files: dict[FileName, str] = pydantic.Field(default_factory=dict)


@dataclass(frozen=True)
class FileStore[ManifestType: Manifest]:
    """The files in ``directory`` that the manifest file ``manifest_name`` lists."""

    directory: Path
    manifest_name: str
    manifest_type: type[ManifestType]

    def has_manifest(self) -> bool:
        return any((each / self.manifest_name).exists() for each in (self._staging, self.directory))

    def load_manifest(self) -> ManifestType:
        return self.manifest_type.load(self.directory / self.manifest_name)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the directory, and complete any interrupted commit."""
        with lock_directory(self.directory):
            with translate_write_errors(self.directory):
                self._move_staged_files()
            yield

    def check_writable(self, names: Iterable[str]) -> None:
        """Raise if the files ``names`` cannot be written, or would overwrite a user's file."""
        ancestors = (self.directory, *self.directory.absolute().parents)
        existing = next(filter(os.path.lexists, ancestors))
        if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
            raise BinsumError(f"Cannot write into {existing}. Give -o a writable directory.")
        if existing == self.directory:
            with self.acquire_lock(), translate_write_errors(self.directory):
                self._reject_untracked_files(names)

    def commit_files(self, manifest: ManifestType, files: Files) -> ManifestType:
        """Write ``files``, keep those in ``manifest``, and delete the other tracked files.

        The caller holds the lock. Returns the manifest that was saved.
        """
        digests = {name: compute_digest(content) for name, content in files.items()}
        manifest = manifest.model_copy(update={"files": manifest.files | digests})
        shutil.rmtree(draft := self._staging.with_suffix(".draft"), ignore_errors=True)
        with translate_write_errors(self.directory):
            self._reject_untracked_files(files)
            try:
                draft.mkdir()
                for name, content in {**files, self.manifest_name: manifest.to_json()}.items():
                    (draft / name).write_bytes(
                        content.encode() if isinstance(content, str) else content
                    )
                sync_to_disk([*draft.iterdir(), draft])
                draft.rename(self._staging)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            self._move_staged_files()
        return manifest

    def remove_files(self) -> None:
        """Delete the unmodified tracked files, and the directory if it is then empty."""
        with self.acquire_lock():
            self.commit_files(self.load_manifest().model_copy(update={"files": {}}), {})
            (self.directory / self.manifest_name).unlink()
            if not any(self.directory.iterdir()):
                self.directory.rmdir()

    def has_digest(self, name: str, expected_digest: str | None) -> bool:
        path = self.directory / name
        return path.is_file() and compute_digest(path.read_bytes()) == expected_digest

    @property
    def _staging(self) -> Path:
        return self.directory / f".{self.manifest_name}.ready"

    def _read_tracked_digests(self) -> dict[str, str] | None:
        path = self.directory / self.manifest_name
        try:
            return self.manifest_type.parse_json(path.read_bytes(), path).files
        except BinsumError, FileNotFoundError:
            return None

    def _reject_untracked_files(self, names: Iterable[str]) -> None:
        digests = self._read_tracked_digests()
        tracked = () if digests is None else {self.manifest_name, *digests}
        if conflicts := [
            name
            for name in dict.fromkeys([self.manifest_name, *names])
            if name not in tracked and os.path.lexists(self.directory / name)
        ]:
            raise BinsumError(
                f"{self.directory} contains {', '.join(conflicts)}, which binsum has no record of "
                "writing and will not overwrite. Move it, or choose another directory."
            )

    def _move_staged_files(self) -> None:
        staging, directory = self._staging, self.directory
        if (staging / self.manifest_name).exists():
            old = self._read_tracked_digests() or {}
            new = self.manifest_type.load(staging / self.manifest_name).files
            for name in old.keys() - new.keys():
                if self.has_digest(name, old[name]):
                    (directory / name).unlink()
            for name in sorted(name for name in new if (staging / name).exists()):
                if os.path.lexists(directory / name) and not self.has_digest(name, old.get(name)):
                    _back_up_edited_file(directory / name)
                (staging / name).replace(directory / name)
            (staging / self.manifest_name).replace(directory / self.manifest_name)
        if staging.exists():
            shutil.rmtree(staging)


def _back_up_edited_file(path: Path) -> None:
    candidates = (path.with_name(f"{path.name}.edited-{number}") for number in count(1))
    backup = path.rename(next(each for each in candidates if not os.path.lexists(each)))
    log_info(f"{path} had been edited. It is kept as {backup.name}.")
