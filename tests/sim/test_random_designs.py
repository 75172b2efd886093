"""Random designs agree across the reference, their saved file and their Verilog."""

import numpy as np
import pytest

from binsum.hdl.interface import Interface
from binsum.hdl.schedule import Schedule
from binsum.hdl.unrolled.engine import UnrolledEngine
from binsum.quant.design import Design
from binsum.sim import run, verify
from binsum.support.errors import BinsumError
from tests.strategies import KINDS, make_linear_design, make_random_codes, make_random_design


def save_and_reload(directory, design, **schedule):
    """Save a design, and return the arguments of ``verify`` as read back from the files."""
    circuit = UnrolledEngine(design, Schedule(**schedule))
    design.save(directory / "design.json")
    circuit.interface("net").save(directory / "interface.json")
    (directory / "net.v").write_text(circuit.verilog("net"))
    interface = Interface.load(directory / "interface.json")
    return Design.load(directory / "design.json"), directory / "net.v", interface


@pytest.mark.parametrize(
    ("kind", "stages"), [("class", 0), ("class", 4), ("scores", 1), ("values", 0)]
)
def test_on_verilator(tmp_path, kind, stages):
    design = make_random_design(stages + KINDS.index(kind), kind=kind, steps=6)
    loaded, verilog, interface = save_and_reload(tmp_path, design, stages=stages)
    codes = make_random_codes(design, 200)
    assert interface.latency == stages
    assert verify(loaded, verilog, interface, codes, random_rows=300).rows["real"] == 200
    np.testing.assert_array_equal(run(verilog, interface, codes), design.evaluate(codes))


@pytest.mark.parametrize("seed", range(100, 116))
def test_with_unknown_values(tmp_path, seed):
    design = make_random_design(seed)
    family = ("xc7", "ecp5", "ice40", "gowin")[seed % 4]
    files = save_and_reload(tmp_path, design, family=family, stages=(0, 1, 2, 5, None)[seed % 5])
    verdict = verify(*files, seed=seed, random_rows=50, four_state=True)
    assert verdict.covers(design, files[1].read_bytes())


def test_the_verilog_of_a_slightly_different_design_fails(tmp_path):
    _, verilog, interface = save_and_reload(
        tmp_path, make_linear_design([[5, 1], [3, -2]]), stages=1
    )
    other = make_linear_design([[5, 1], [3, -2]], offsets=[0, 1])
    with pytest.raises(BinsumError, match="real row 1: the output 'y1' in m_axis_tdata is -3,"):
        verify(other, verilog, interface, [[1, 2]], random_rows=10, four_state=True)
