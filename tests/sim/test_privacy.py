"""A simulation leaves no input row, output or path of the user's in the cache or in TMPDIR."""

import tempfile

import numpy as np
import pytest

from binsum.sim import run, verify
from binsum.support.cache import get_cache_root
from binsum.support.errors import BinsumError
from tests.sim.two_class_design import CODES, DESIGN, INTERFACE, write_verilog


def test_only_the_executable_is_left_after_successes_and_failures(tmp_path, monkeypatch):
    names = ("cache", "temporary", "confidential_project")
    cache, temporary, project = directories = [tmp_path / name for name in names]
    for directory in directories:
        directory.mkdir()
    # These take long to fill, and do not depend on the design.
    for kind in ("tools", "runtimes"):
        (get_cache_root() / kind).mkdir(parents=True, exist_ok=True)
        (cache / kind).symlink_to(get_cache_root() / kind)
    monkeypatch.setenv("BINSUM_CACHE", str(cache))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.chdir(project)

    path = write_verilog(project, "if (rst)", "if (a == 255) $finish; if (rst)")
    assert len(run(path, INTERFACE, CODES // 2)) == len(CODES)
    with pytest.raises(BinsumError, match="ended the simulation"):
        run(path, INTERFACE, np.concatenate([CODES, [[255, 0]] * 3]))
    for four_state in (False, True):
        with pytest.raises(BinsumError, match="ended its simulation"):
            verify(DESIGN, path, INTERFACE, CODES, random_rows=10, four_state=four_state)
    verify(DESIGN, write_verilog(project), INTERFACE, CODES, random_rows=10, four_state=True)
    with pytest.raises(BinsumError, match="does not compile"):
        run(write_verilog(project, "endmodule", ""), INTERFACE, CODES)

    assert not list(temporary.iterdir())
    assert list(project.iterdir()) == [path]
    [executable] = [file for file in cache.rglob("*") if file.is_file() and file.stat().st_size]
    assert executable.name == "model"
    for secret in (project.name.encode(), INTERFACE.input.pack(CODES[:8]).tobytes()):
        assert secret not in executable.read_bytes()
