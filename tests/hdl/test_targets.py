"""A family is described by its ``Target`` alone."""

from dataclasses import replace

import numpy as np
import pytest

from binsum.hdl.layout import lay_out
from binsum.hdl.schedule import Schedule
from binsum.hdl.targets import TARGETS, get_target
from binsum.hdl.targets.target import BASIC_COUNTERS
from binsum.support.errors import BinsumError
from tests.hdl.netlists import compute_outputs
from tests.strategies import make_linear_design, make_random_codes


def test_an_unknown_family_is_rejected_with_the_known_ones():
    with pytest.raises(BinsumError, match=r"'xc2'.*xc7.*gowin"):
        get_target("xc2")


@pytest.mark.parametrize("family", TARGETS)
def test_counters_begin_with_the_basic_ones_and_fit_a_lut(family):
    target = TARGETS[family]
    assert target.carry.counters[: len(BASIC_COUNTERS)] == BASIC_COUNTERS
    max_inputs = target.lut_inputs - target.carry.fused
    assert all(low + high <= max_inputs for low, high, _ in target.carry.counters)


def test_a_new_target_with_other_counters_and_carry_cells_maps_exactly(monkeypatch):
    xc7 = TARGETS["xc7"]
    carry = replace(xc7.carry, cell_positions=8, group_positions=8, counters=BASIC_COUNTERS)
    monkeypatch.setitem(TARGETS, "new", replace(xc7, name="new", carry=carry))
    design = make_linear_design(np.random.default_rng(0).integers(-9, 10, (14, 5)), bits=4)
    new, old = (lay_out(design, Schedule(family, stages=0, trials=5)) for family in ("new", "xc7"))
    codes = make_random_codes(design, 60)
    np.testing.assert_array_equal(compute_outputs(new, codes), design.evaluate(codes))
    assert new.estimate().luts > old.estimate().luts
    assert new.estimate().carries < old.estimate().carries
