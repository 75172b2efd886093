"""Module names: none that is accepted collides with a keyword, a signal or another module."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import binsum
from binsum.hdl.names import check_module_name, make_module_name
from binsum.hdl.targets import TARGETS
from binsum.support.errors import BinsumError

LIST_MODULES = """
import sys
from pyosys import libyosys
design = libyosys.Design()
for command in sys.argv[1:]:
    libyosys.run_pass(command, design)
"""


@pytest.mark.parametrize("family", TARGETS)
def test_every_library_module_that_synthesis_loads_is_rejected(tmp_path, family):
    (tmp_path / "net.v").write_text("module net(input a, output b); assign b = a; endmodule\n")
    # The first step of each script reads the family's libraries.
    script = TARGETS[family].synthesis.commands[0].format(top="net").split(" -run")[0]
    commands = ["read_verilog net.v", f"{script} -run :coarse", "tee -o modules.txt ls =*"]
    arguments = [sys.executable, "-c", LIST_MODULES, *commands]
    subprocess.run(arguments, cwd=tmp_path, check=True, capture_output=True)
    listing = (tmp_path / "modules.txt").read_text()
    names = set(re.findall(r"(?m)^  (\S+)$", listing)) - {"net"}
    assert len(names) > 40
    assert [name for name in names if make_module_name(name) == name] == []


@pytest.mark.parametrize(
    "name", ["FDRE", "SB_LUT4", "CCU2C", "ALU", "rPLL", "adff2dff", "wire", "clk"]
)
def test_a_conflicting_name_is_rejected_with_a_legal_alternative(name):
    with pytest.raises(BinsumError, match=f"'{name}'.*'{make_module_name(name)}'"):
        check_module_name(name)
    check_module_name(make_module_name(name))


def test_the_modules_that_surround_a_design_have_no_legal_name():
    """The board shell, the top levels and the testbench are all named with the prefix binsum_."""
    root = Path(binsum.__file__).parent
    paths = [path for name in ("boards", "sim") for path in (root / name).rglob("*.*")]
    texts = [path.read_text() for path in paths if path.suffix in (".py", ".v", ".jinja")]
    pattern = r'(?:module |= ")(binsum_\w+)'
    names = {name for text in texts for name in re.findall(pattern, text)}
    assert len(names) >= 4
    assert [name for name in names if make_module_name(name) == name] == []


@pytest.mark.parametrize("name", ["net", "MLP", "fdre", "alu", "binsum_net", "Lut4"])
def test_a_name_without_a_conflict_is_kept(name):
    assert make_module_name(name) == name


@given(st.text())
def test_every_generated_name_is_legal(stem):
    name = make_module_name(stem)
    check_module_name(name)
    assert re.fullmatch(r"[A-Za-z](_?[A-Za-z0-9])*", name)
