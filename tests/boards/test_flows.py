"""PLL settings, checked against each family's limits from their parameters alone."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from binsum.boards.flows import get_flow
from binsum.support.errors import BinsumError

BOARD_OSCILLATORS_MHZ = {"ice40": 12, "ecp5": 25, "gowin": 27}
# The iCE40's loop filter ranges, as phase detector frequencies in MHz.
FILTER_RANGES = {1: (10, 17), 2: (17, 26), 3: (26, 44), 4: (44, 66), 5: (66, 101), 6: (101, 133.1)}


def decode_ice40(oscillator_mhz, parameters):
    assert 10 <= oscillator_mhz <= 133
    assert parameters["DIVR"] in range(16)
    assert parameters["DIVF"] in range(128)
    assert parameters["DIVQ"] in range(1, 7)
    detector_mhz = oscillator_mhz / (parameters["DIVR"] + 1)
    low, high = FILTER_RANGES[parameters["FILTER_RANGE"]]
    assert low <= detector_mhz < high
    vco_mhz = detector_mhz * (parameters["DIVF"] + 1)
    assert 533 <= vco_mhz <= 1066
    output_mhz = vco_mhz / (1 << parameters["DIVQ"])
    assert 16 <= output_mhz <= 275
    return output_mhz


def decode_ecp5(oscillator_mhz, parameters):
    assert 8 <= oscillator_mhz <= 400
    assert all(1 <= parameters[f"CLK{name}_DIV"] <= 128 for name in ("I", "FB", "OP", "OS"))
    assert all(0 <= parameters[f"CLK{name}_CPHASE"] <= 127 for name in ("OP", "OS"))
    detector_mhz = oscillator_mhz / parameters["CLKI_DIV"]
    assert 10 <= detector_mhz <= 400
    feedback_mhz = detector_mhz * parameters["CLKFB_DIV"]
    assert 10 <= feedback_mhz <= 400
    vco_mhz = feedback_mhz * parameters["CLKOP_DIV"]
    assert 400 <= vco_mhz <= 800
    output_mhz = vco_mhz / parameters["CLKOS_DIV"]
    assert 3.125 <= output_mhz <= 400
    return output_mhz


def decode_gowin(oscillator_mhz, parameters):
    assert parameters["IDIV_SEL"] in range(64)
    assert parameters["FBDIV_SEL"] in range(64)
    assert parameters["ODIV_SEL"] in (2, 4, 8, *range(16, 129, 16))
    detector_mhz = oscillator_mhz / (parameters["IDIV_SEL"] + 1)
    assert 3 <= detector_mhz <= 400
    output_mhz = detector_mhz * (parameters["FBDIV_SEL"] + 1)
    assert 3.125 <= output_mhz <= 600
    assert 400 <= output_mhz * parameters["ODIV_SEL"] <= 1200
    return output_mhz


DECODERS = {"ice40": decode_ice40, "ecp5": decode_ecp5, "gowin": decode_gowin}


def check_setting(family, oscillator_mhz, setting):
    decode = DECODERS[family]
    actual = decode(oscillator_mhz, setting.parameters) if setting.parameters else oscillator_mhz
    assert abs(actual - setting.frequency) < 1e-9


@pytest.mark.parametrize(("family", "oscillator_mhz"), BOARD_OSCILLATORS_MHZ.items())
def test_every_pll_setting_of_a_board_is_within_limits(family, oscillator_mhz):
    settings = list(get_flow(family).enumerate_pll_settings(oscillator_mhz))
    assert len(settings) > 100
    for setting in settings:
        check_setting(family, oscillator_mhz, setting)


# An iCE40's PLL takes at most 133 MHz.
@given(st.sampled_from(list(DECODERS)), st.floats(8, 133), st.floats(20, 500))
def test_the_selected_clock_is_within_limits_for_any_oscillator(family, oscillator, requested):
    setting = get_flow(family).select_clock(oscillator, requested)
    assert setting.frequency <= requested + 1e-6
    check_setting(family, oscillator, setting)


def test_the_ecp5_has_fine_steps():
    frequencies = {setting.frequency for setting in get_flow("ecp5").enumerate_pll_settings(25)}
    for requested_mhz in range(10, 151):
        assert any(0.98 * requested_mhz <= mhz <= requested_mhz for mhz in frequencies)


@pytest.mark.parametrize(
    ("family", "requested_mhz", "expected_mhz"),
    [
        ("ice40", 24, 24),
        ("ice40", 15, 12),
        ("ice40", 50, 49.5),
        ("ecp5", 100, 100),
        ("ecp5", 99, 98.4375),
        ("gowin", 27, 27),
        ("gowin", 55, 54),
    ],
)
def test_the_clock_is_rounded_down(family, requested_mhz, expected_mhz):
    setting = get_flow(family).select_clock(BOARD_OSCILLATORS_MHZ[family], requested_mhz)
    assert setting.frequency == pytest.approx(expected_mhz)


def test_a_family_without_a_flow_is_rejected():
    with pytest.raises(BinsumError, match=r"'xc7'.*ecp5, gowin, ice40"):
        get_flow("xc7")
