"""A device gets the fastest engine that fits it, or an error with both sizes."""

import re
from dataclasses import replace

import numpy as np
import pytest

from binsum.boards.board import Resources
from binsum.boards.catalog import find_board
from binsum.hdl.fitting import check_input_fits, fit_to_device
from binsum.hdl.layout import lay_out
from binsum.hdl.schedule import Schedule
from binsum.quant.design import BinaryAdder, Neuron, Sum
from binsum.support.errors import BinsumError
from tests.hdl.driving import check_engine
from tests.images import make_random_image_design
from tests.strategies import make_linear_design, make_random_codes

DESIGN = make_linear_design(np.random.default_rng(0).integers(-2, 3, (32, 16)))
SCHEDULE = Schedule(family="ecp5", trials=2)


def make_device(luts, flip_flops=100_000, rams=10):
    return {"device": "the part", "available": Resources(luts, flip_flops, rams)}


def get_icebreaker(input_bits):
    return {
        "device": "icebreaker",
        "available": find_board("icebreaker").get_available_resources(input_bits),
    }


def test_a_design_that_fits_stays_unrolled():
    assert fit_to_device(DESIGN, SCHEDULE, **make_device(100_000)) == SCHEDULE


def test_a_smaller_part_gets_a_longer_interval():
    intervals = []
    for luts in (2000, 1200, 700):
        schedule = fit_to_device(DESIGN, SCHEDULE, **make_device(luts))
        area = lay_out(DESIGN, schedule).estimate()
        assert area.luts <= luts
        assert area.rams <= 10
        faster = lay_out(DESIGN, replace(schedule, interval=schedule.interval * 3 // 4)).estimate()
        assert faster.luts > luts or faster.rams > 10
        intervals.append(schedule.interval)
    assert 1 < intervals[0] < intervals[1] < intervals[2]


def test_only_an_eighth_of_the_luts_of_a_gowin_part_become_ram():
    engine = lay_out(
        DESIGN, fit_to_device(DESIGN, replace(SCHEDULE, family="gowin"), **make_device(2000))
    )
    assert 0 < engine.ram_luts <= 2000 / 8


def test_a_beat_that_is_too_wide_is_split_before_anything_is_folded():
    design = make_linear_design([[1], [-1], *[[0]] * 398])
    schedule = fit_to_device(design, SCHEDULE, **make_device(1000, flip_flops=1000))
    assert (schedule.interval, schedule.fold) == (4, False)
    check_engine(design, lay_out(design, schedule), make_random_codes(design, 3))


def test_an_infeasible_interval_is_rejected_with_a_feasible_one():
    with pytest.raises(BinsumError, match=r"interval of 3 .* 700 LUTs") as error:
        fit_to_device(DESIGN, replace(SCHEDULE, interval=3), **make_device(700))
    interval = int(re.search(r"--interval (\d+)", str(error.value))[1])
    assert (
        fit_to_device(DESIGN, replace(SCHEDULE, interval=interval), **make_device(700)).interval
        == interval
    )


def test_requested_stages_are_never_dropped():
    with pytest.raises(BinsumError, match="--stages"):
        fit_to_device(DESIGN, replace(SCHEDULE, stages=2), **make_device(1200))


def test_a_design_that_fits_at_no_interval_is_rejected():
    with pytest.raises(BinsumError, match=r"Even folded, .* \d+ LUTs, .* 50 LUTs"):
        fit_to_device(DESIGN, SCHEDULE, **make_device(50))


def test_an_image_design_is_fitted():
    design = make_random_image_design(2)
    assert (
        lay_out(design, fit_to_device(design, SCHEDULE, **make_device(5000))).estimate().luts
        <= 5000
    )
    with pytest.raises(BinsumError, match="Even folded"):
        fit_to_device(design, SCHEDULE, **make_device(20))


def test_784_by_512_weights_are_rejected_on_an_ice40():
    neuron = Neuron(offset=0, adders=(BinaryAdder(scale=1, members=tuple(range(784))),))
    node = Sum(sources=(0,), neurons=(neuron,) * 512)
    design = make_linear_design(np.zeros((784, 512), int)).model_copy(update={"nodes": (node,)})
    with pytest.raises(BinsumError, match=r"401,408 weights .* icebreaker"):
        fit_to_device(design, Schedule(family="ice40"), **get_icebreaker(6272))


@pytest.mark.parametrize(
    ("bits", "options", "message"),
    [
        (6272, {"stages": 3}, "6,272 bits .* Leave out --stages"),
        (62_720, {"interval": 2}, "longer --interval"),
        (224 * 224 * 8, {}, "more block RAMs than icebreaker has"),
    ],
)
def test_oversized_inputs_are_rejected_before_training(bits, options, message):
    with pytest.raises(BinsumError, match=message):
        check_input_fits(bits, Schedule(family="ice40", **options), **get_icebreaker(bits))
    check_input_fits(6272, Schedule(family="ice40"), **get_icebreaker(6272))
