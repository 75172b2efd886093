import logging
from io import StringIO
from queue import Queue

from rich.console import Console

from binsum.support import progress


def test_messages_go_to_standard_error_as_they_are(capsys):
    message = "[bold]x[/nothing] :smile: " + "long " * 50 + "end"
    progress.log_info(message)
    assert capsys.readouterr() == ("", message + "\n")


def test_without_a_terminal_a_step_is_one_plain_line(capsys):
    with progress.show_progress("Counting", 2) as advance:
        advance(2)
    assert capsys.readouterr() == ("", "Counting ...\n")


def test_a_terminal_gets_a_bar(monkeypatch):
    terminal = StringIO()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "console", Console(file=terminal, force_terminal=True, width=80))
    with progress.show_progress("Counting [/x]", 4) as advance:
        advance(3)
    assert "Counting [/x]" in terminal.getvalue()
    assert "75%" in terminal.getvalue()


def test_a_heartbeat_is_logged_within_steps_and_between_them(monkeypatch):
    lines = Queue()
    monkeypatch.setattr(progress, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(progress.console, "print", lines.put)

    def wait_for(suffix):
        assert any(lines.get(timeout=60).endswith(suffix) for _ in range(1000))

    with progress.emit_heartbeat():
        wait_for("Working ...")
        with progress.show_progress("Counting", 4) as advance:
            advance(1)
            wait_for("s, 25%")


def test_a_muted_thread_shows_nothing(capsys):
    with progress.mute_progress(), progress.show_progress("Counting"):
        progress.log_info("Half way")
    progress.log_info("Done")
    assert capsys.readouterr().err == "Done\n"


def test_the_log_level_silences_messages_and_steps(capsys, caplog):
    with caplog.at_level(logging.WARNING, "binsum"), progress.show_progress("Counting"):
        progress.log_info("Half way")
    assert capsys.readouterr().err == ""
