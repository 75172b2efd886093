import subprocess
import sys

import pytest

from binsum.support.cache import Cache, compute_digest, get_cache_root
from binsum.support.errors import BinsumError


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BINSUM_CACHE", str(tmp_path / "cache"))


def test_a_relative_root_is_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BINSUM_CACHE", "here")
    assert get_cache_root() == tmp_path / "here"


def test_a_digest_depends_on_where_parts_end():
    assert (
        len(
            {
                compute_digest("ab", "c"),
                compute_digest("a", "bc"),
                compute_digest("abc"),
                compute_digest("abc", ""),
            }
        )
        == 4
    )
    assert compute_digest("é") == compute_digest("é".encode())


def test_an_entry_is_populated_once_for_each_key():
    populated = []
    entries = [
        Cache("entries").get_or_create(compute_digest(key), populated.append) for key in "aba"
    ]
    assert populated == entries[:2]
    assert entries[0] == entries[2] != entries[1]


def test_an_interrupted_entry_is_discarded():
    def populate_partially(entry):
        (entry / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Cache("entries").get_or_create("key", populate_partially)
    entry = Cache("entries").get_or_create("key", lambda entry: (entry / "complete").touch())
    assert [path.name for path in entry.glob("[!.]*")] == ["complete"]


def test_processes_wait_for_the_one_that_populates():
    script = """
import time
from binsum.support.cache import Cache

def populate(entry):
    print("filling")
    time.sleep(0.5)
    (entry / "file").write_text("complete")

print((Cache("entries").get_or_create("key", populate) / "file").read_text())
"""
    command = [sys.executable, "-c", script]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert sorted(p.communicate()[0] for p in processes) == ["complete\n", "filling\ncomplete\n"]


def test_an_invalid_entry_is_populated_again():
    def populate(entry):
        (entry / "file").write_text("complete")

    def is_valid(entry):
        return (entry / "file").read_text() == "complete"

    (Cache("entries").get_or_create("key", populate, is_valid) / "file").write_text("")
    assert is_valid(Cache("entries").get_or_create("key", populate, is_valid))


def test_a_cache_that_cannot_be_written_is_named():
    get_cache_root().touch()
    with pytest.raises(BinsumError, match="set BINSUM_CACHE to another directory"):
        Cache("entries").get_or_create("key", print)
