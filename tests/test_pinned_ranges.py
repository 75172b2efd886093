"""``--input-format OLD/interface.json`` pins the layout, but not the operating ranges."""

import pytest

from binsum.hdl.interface import Interface
from binsum.options import Options
from binsum.pipeline.hardware import create_schedule, fit_schedule
from tests.strategies import make_linear_design, set_ranges

DESIGN = make_linear_design([[1], [2]])


@pytest.mark.parametrize("old_design", [DESIGN, set_ranges(DESIGN, (0, 31))])
def test_the_schedule_has_the_old_layout_and_the_new_ranges(tmp_path, old_design):
    interface = Interface.from_design(old_design, module="old", latency=1)
    reversed_port = interface.input.spread_over_beats(1, [1, 0])
    interface.model_copy(update={"input": reversed_port}).save(path := tmp_path / "interface.json")
    options = Options(input_format=str(path))
    port = fit_schedule(set_ranges(DESIGN, (4, 99)), create_schedule(options), options).input
    assert [(field.beat, field.range) for field in port.fields] == [(1, (4, 99)), (0, (4, 99))]
