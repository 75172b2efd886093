"""The build directory: a design, its Verilog, its interface and its report."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from binsum.file_store import Files, FileStore, Manifest
from binsum.hdl.interface import Interface
from binsum.hdl.schedule import Schedule
from binsum.quant.design import Design
from binsum.quant.design.ports import has_ranges
from binsum.support.cache import compute_digest
from binsum.support.errors import BinsumError

if TYPE_CHECKING:
    from binsum.reports.report import Report

MANIFEST_FILE, DESIGN_FILE, INTERFACE_FILE = "build.json", "design.json", "interface.json"
ROWS_FILE = "rows.npz"


class BuildManifest(Manifest):
    """How the design was laid out. ``origin`` identifies a sweep and the point within it.

    ``copy_of`` is the digest of the cached build's manifest, before any file was added.
    """

    schedule: Schedule
    board: str | None = None
    origin: str | None = None
    copy_of: str | None = None

    def _get_required_format(self) -> int:
        return 2 if self.schedule.input and has_ranges(self.schedule.input.fields) else 1


@dataclass
class Build:
    """An opened build directory."""

    path: Path
    manifest: BuildManifest
    design: Design
    interface: Interface

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        store = open_store(directory := Path(path))
        if not store.has_manifest():
            if point := min(directory.glob(f"point-*/{MANIFEST_FILE}"), default=None):
                raise BinsumError(f"{directory} is a sweep. Name a point, such as {point.parent}.")
            raise BinsumError(
                f"{directory} is not a build directory: it has no {MANIFEST_FILE}. Create one with "
                "binsum compile MODEL --data FILE -o DIR."
            )
        with store.acquire_lock():
            return cls(directory, *_load_contents(store))

    def add_files(self, files: Files) -> None:
        """Write further files, or new versions of existing ones."""
        store = open_store(self.path)
        with store.acquire_lock():
            self.manifest = store.commit_files(_load_current_manifest(self), files)

    def check_current(self) -> None:
        """Raise if another command has replaced this build since it was opened."""
        with open_store(self.path).acquire_lock():
            _load_current_manifest(self)

    def __fspath__(self) -> str:
        return str(self.path)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return self.report.render_mime_bundle(self.design, self.interface)

    @property
    def schedule(self) -> Schedule:
        return self.manifest.schedule

    @property
    def board(self) -> str | None:
        return self.manifest.board

    @property
    def verilog_path(self) -> Path:
        return self.path / f"{self.interface.module}.v"

    @property
    def verilog(self) -> str:
        """The current text of the Verilog file."""
        return self.read_file(self.verilog_path.name).decode(errors="replace")

    @property
    def report(self) -> Report:
        """The saved report, without any verification or cell count that is stale."""
        return load_report(self)

    def read_file(self, name: str) -> bytes:
        try:
            return (self.path / name).read_bytes()
        except OSError as error:
            raise BinsumError(
                f"Cannot read {self.path / name}: {error.strerror}. Compile the model again."
            ) from error

    def list_edited_files(self, names: Iterable[str] | None = None) -> list[str]:
        """Return those ``names`` (default: design, interface, Verilog) whose digest has changed."""
        store, digests = open_store(self.path), self.manifest.files
        names = names or _get_core_files(self)
        return [name for name in names if not store.has_digest(name, digests.get(name))]

    def describe_edits(self) -> str:
        """Return a sentence for each edited file."""
        names = self.list_edited_files()
        return " ".join(f"{name} has been edited since it was compiled." for name in names)


def open_store(directory: Path) -> FileStore[BuildManifest]:
    return FileStore(directory, MANIFEST_FILE, BuildManifest)


def create_build(path: str | os.PathLike[str], manifest: BuildManifest, files: Files) -> Build:
    """Write a build to ``path``, replacing any earlier one."""
    store = open_store(Path(path))
    with store.acquire_lock():
        store.commit_files(manifest, files)
        return Build(store.directory, *_load_contents(store))


def copy_build(build: Build, path: str | os.PathLike[str]) -> Build:
    """Copy ``build`` to ``path``, replacing any earlier one.

    An intact copy that is already there is kept, with its verification, counts and bitstreams.
    """
    store, digest = open_store(Path(path)), compute_digest(build.manifest.to_json())
    with store.acquire_lock():
        if not (_has_all_digests(store) and (manifest := store.load_manifest()).copy_of == digest):
            files = {name: build.read_file(name) for name in build.manifest.files}
            manifest = build.manifest.model_copy(update={"copy_of": digest})
            manifest = store.commit_files(manifest, files)
    return Build(store.directory, manifest, build.design, build.interface)


def load_report(build: Build, **changes: object) -> Report:
    """Return the saved report with ``changes``, less any result that is about other files."""
    # predict starts faster without these.
    from binsum.reports.report import Report
    from binsum.reports.schema import REPORT_FILE

    report = Report.load(build.path / REPORT_FILE).model_copy(update=changes)
    verilog, edited = build.read_file(build.verilog_path.name), tuple(build.list_edited_files())
    verdict, digest = report.verification, hashlib.sha256(verilog).hexdigest()
    is_verified = verdict and not edited and verdict.covers(build.design, verilog)
    return report.model_copy(
        update={
            "verilog_sha256": digest,
            "edited": edited,
            "area": report.area if report.verilog_sha256 == digest else None,
            "verification": verdict if is_verified else None,
        }
    )


def check_destination(directory: Path, names: Iterable[str]) -> None:
    """Raise if the files ``names`` cannot be written, or would overwrite a user's file."""
    open_store(directory).check_writable(names)


def is_intact(directory: Path) -> bool:
    """Whether ``directory`` contains a build in which every file has its recorded digest."""
    store = open_store(directory)
    if not store.has_manifest():
        return False
    with store.acquire_lock():
        return _has_all_digests(store)


def _has_all_digests(store: FileStore[BuildManifest]) -> bool:
    try:
        return all(store.has_digest(*entry) for entry in store.load_manifest().files.items())
    except BinsumError:
        return False


def _get_core_files(build: Build) -> tuple[str, ...]:
    return DESIGN_FILE, INTERFACE_FILE, build.verilog_path.name


def _load_contents(store: FileStore[BuildManifest]) -> tuple[BuildManifest, Design, Interface]:
    manifest, design = store.load_manifest(), Design.load(store.directory / DESIGN_FILE)
    return manifest, design, Interface.load(store.directory / INTERFACE_FILE)


def _load_current_manifest(build: Build) -> BuildManifest:
    current, opened = open_store(build.path).load_manifest(), build.manifest
    if any(current.files.get(name) != opened.files.get(name) for name in _get_core_files(build)):
        raise BinsumError(f"{build.path} was recompiled meanwhile. Run this command again.")
    return current
