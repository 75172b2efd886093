import os
from functools import partial

import pytest

from binsum.support.errors import BinsumError
from binsum.support.subprocess_call import call_in_subprocess


def test_the_call_runs_in_a_subprocess():
    assert call_in_subprocess(os.getppid) == os.getpid()


def test_its_error_is_raised_here():
    with pytest.raises(ValueError, match="nine"):
        call_in_subprocess(partial(int, "nine"))


def test_a_process_that_dies_is_an_error():
    with pytest.raises(BinsumError, match="status 9"):
        call_in_subprocess(partial(os._exit, 9))
