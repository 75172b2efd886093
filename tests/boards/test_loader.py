"""Programming a board, against a mock openFPGALoader."""

import pytest

from binsum.boards import loader
from binsum.boards.catalog import find_board
from binsum.support.errors import BinsumError


@pytest.mark.parametrize(
    ("board", "expected_options"),
    [
        ("icebreaker", ["ice40_generic", "--write-flash", "--verify"]),
        ("tangnano9k", ["tangnano9k", "--write-sram"]),
        ("ulx3s", ["ulx3s", "--write-sram"]),
    ],
)
def test_flash_writes_are_announced_and_verified(
    tmp_path, monkeypatch, capsys, install_mock_loader, board, expected_options
):
    argument_log, path = install_mock_loader(), tmp_path / "-f; $HOME 'é'.bit"
    monkeypatch.chdir(tmp_path)
    loader.program_board(find_board(board), path.relative_to(tmp_path))
    assert argument_log.read_text().splitlines() == ["--board", *expected_options, str(path)]
    messages = capsys.readouterr().err
    assert ("Overwriting the flash" in messages) == ("--write-flash" in expected_options)
    assert ("verified" in messages) == ("--verify" in expected_options)


@pytest.mark.parametrize(
    ("body", "expected_cause"),
    [
        ("echo no cable >&2; exit 1", "no cable"),
        ("echo CRC check : FAIL; echo; echo a; echo b; echo c", "CRC check : FAIL"),
        (r"printf 'Wait for CDONE \033[31mFAIL\033[0m\n' >&2", "Wait for CDONE FAIL"),
        (r"printf 'Writing: [==  ] 40.00%%\rFail\nDone\n'", "Fail"),
        ("echo Verification failed at 4096", "Verification failed at 4096"),
        ("echo 'Error: block protection is set'", "block protection"),
        ("echo timeout", "timeout"),
    ],
)
def test_a_printed_failure_is_an_error_whatever_the_exit_code(
    tmp_path, capsys, install_mock_loader, body, expected_cause
):
    install_mock_loader(body)
    with pytest.raises(BinsumError, match=f"icebreaker: .*{expected_cause}"):
        loader.program_board(find_board("icebreaker"), tmp_path / "net.bin")
    assert "Wrote" not in capsys.readouterr().err


def test_an_echoed_path_is_not_a_failure(tmp_path, capsys, install_mock_loader):
    install_mock_loader('echo "Open file $4 DONE"; echo CRC check: Success')
    loader.program_board(find_board("tangnano9k"), tmp_path / "errors" / "failure_model.fs")
    assert "Wrote" in capsys.readouterr().err


def test_a_hanging_loader_times_out(tmp_path, monkeypatch, install_mock_loader):
    install_mock_loader("exec sleep 60")
    monkeypatch.setattr(loader, "TIMEOUT_SECONDS", 0.2)
    with pytest.raises(BinsumError, match="ulx3s: timed out"):
        loader.program_board(find_board("ulx3s"), tmp_path / "net.bit")
