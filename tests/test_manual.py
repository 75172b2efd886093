"""The manual's examples run, and its links and options exist."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

from binsum.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]
COMMANDS = get_command(app).commands


@pytest.mark.parametrize(
    "page", ["method.md", "api.md", pytest.param("tutorial.md", marks=pytest.mark.heavy)]
)
def test_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = (ROOT / "docs" / page).read_text("utf-8"), {"__name__": "examples"}
    examples = re.findall(r"^```(python|sh)\n(.*?)^```", text, re.M | re.S)
    assert len(examples) >= 3
    for number, (language, example) in enumerate(examples, 1):
        if language == "python":
            exec(compile(example, f"example {number} of {page}", "exec"), namespace)
        for program, *arguments in map(shlex.split, example.splitlines() * (language == "sh")):
            subprocess.run([Path(sys.executable).with_name(program), *arguments], check=True)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_links_resolve_and_readme_links_every_page():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            assert not anchor or anchor in list_anchors(target), f"{page.name}: {name}#{anchor}"
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in PAGES if page.name not in readme] == ["README.md"]


def find_options(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text))


def list_spellings(command):
    """Return the spellings of each option of ``command``."""
    options = (each for each in COMMANDS[command].params if each.param_type_name == "option")
    return [{*option.opts, *option.secondary_opts} for option in options]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_is_documented(command):
    text = (ROOT / "docs" / "commands.md").read_text("utf-8")
    [usage] = re.findall(rf"^\| `binsum {command}\b([^`]*)`", text, re.M)
    if command in ("compile", "sweep"):
        usage += text.partition("\n## compile\n")[2].partition("\n## ")[0]
    documented = find_options(usage)
    assert [names for names in list_spellings(command) if not names & documented] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_documented_command_lines_use_existing_options(command):
    text = "\n".join(page.read_text("utf-8") for page in PAGES)
    lines = re.findall(rf"\bbinsum {command}\b([^`&#\n]*)", text)
    assert lines
    assert find_options(" ".join(lines)) <= set().union(*list_spellings(command))
