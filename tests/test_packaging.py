"""What users install works outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from zipfile import ZipFile

import pytest

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[1]
PACKAGE_DIRECTORIES = ("quant", "hdl", "sim", "boards")


def run_command(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository of the working tree, as it is checked out script links do not work."""
    directory = tmp_path_factory.mktemp("source")
    names = run_command(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT
    )
    for name in filter(None, names.split("\0")):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_symlink():
            (directory / name).write_text(str((ROOT / name).readlink()))
        elif (ROOT / name).exists():
            shutil.copy(ROOT / name, directory / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    run_command("git", "init", cwd=directory)
    run_command("git", "add", ".", cwd=directory)
    run_command("git", *identity, "commit", "--no-gpg-sign", "-m", "Snapshot", cwd=directory)
    return directory


def build_wheel(project, directory, *options):
    run_command(
        sys.executable, "-m", "build", *options, "--outdir", directory, project, cwd=directory
    )
    return next(directory.glob("*.whl"))


def create_environment(directory):
    run_command(sys.executable, "-m", "venv", "venv", cwd=directory)
    packages = sysconfig.get_path("purelib", "venv", {"base": str(directory / "venv")})
    return directory / "venv" / "bin", Path(packages)


def test_wheels_from_the_checkout_and_from_the_sdist_hold_every_file(source, tmp_path_factory):
    expected = {
        f"binsum/{path.relative_to(base)}"
        for base, roots in ((source, PACKAGE_DIRECTORIES), (source / "src" / "binsum", (".",)))
        for root in roots
        for path in (base / root).rglob("*")
        if path.is_file() and str(path.relative_to(base)) not in PACKAGE_DIRECTORIES
    }
    assert {"binsum/sim/main.cpp", "binsum/py.typed"} < expected
    for options in (["--wheel"], []):
        with ZipFile(build_wheel(ROOT, tmp_path_factory.mktemp("dist"), *options)) as wheel:
            assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_a_wheel_and_then_a_git_url_run_the_demo(source, tmp_path):
    bin_directory, packages = create_environment(tmp_path)
    script = "import binsum.sim.toolchain as module; print(module.__file__)"
    for requirement in (build_wheel(source, tmp_path), f"git+{source.as_uri()}"):
        run_command(bin_directory / "pip", "install", "--no-compile", requirement, cwd=tmp_path)
        assert run_command(bin_directory / "python", "-c", script, cwd=tmp_path).startswith(
            str(packages)
        )
        assert "LUTs" in run_command(bin_directory / "binsum", "demo", "-o", "demo", cwd=tmp_path)
        assert list((tmp_path / "demo").glob("*.v"))
        run_command(bin_directory / "pip", "uninstall", "--yes", "binsum", cwd=tmp_path)
        shutil.rmtree(tmp_path / "demo")


def test_an_editable_install_copies_nothing(tmp_path):
    bin_directory, packages = create_environment(tmp_path)
    run_command(bin_directory / "pip", "install", "--no-deps", "--editable", ROOT, cwd=tmp_path)
    script = "import binsum, os; print(os.path.realpath(binsum.__path__[0] + '/sim'))"
    assert run_command(bin_directory / "python", "-c", script, cwd=tmp_path).strip() == str(
        ROOT.resolve() / "sim"
    )
    assert not (packages / "binsum").exists()
