import pytest

from binsum.support.tools import make_python_command, run_tool


def test_tool_gets_arguments_directory_variables_and_empty_input(tmp_path):
    (tmp_path / "json.py").write_text("raise SystemExit('shadowed')")
    program = (
        "import json, os, sys;"
        "print(sys.argv[1], os.getcwd(), os.environ['NAME'], 'PATH' in os.environ,"
        " len(sys.stdin.read()), sep='|', flush=True);"
        "os.write(2, b'\\xff')"
    )
    command = make_python_command(program, "a b")
    result = run_tool(command, directory=tmp_path, variables={"NAME": "value"})
    assert not result.failed
    assert result.output == f"a b|{tmp_path.resolve()}|value|True|0\n\ufffd"


@pytest.mark.parametrize(
    ("program", "exit_code", "expected"),
    [
        (r"print('a\nx.v:1: ERROR: first.\nERROR: second'); exit(1)", 1, "x.v:1: ERROR: first"),
        (r"print('a\nb\n\nc'); exit(2)", 2, "b; c"),
        ("exit(3)", 3, "exit code 3"),
        ("import os; print('a', flush=True); os.kill(os.getpid(), 9)", -9, "signal 9"),
    ],
)
def test_failure_is_described_by_its_cause(program, exit_code, expected):
    result = run_tool(make_python_command(program))
    assert result.failed
    assert result.exit_code == exit_code
    assert expected in result.describe_failure(line_count=2)


def test_timeout_kills_the_tool():
    result = run_tool(make_python_command("import time; time.sleep(600)"), timeout=0.1)
    assert result.failed
    assert "0.1 seconds" in result.describe_failure()


def test_missing_executable_is_a_failure(tmp_path):
    result = run_tool([tmp_path / "missing"])
    assert result.failed
    assert str(tmp_path / "missing") in result.describe_failure()
