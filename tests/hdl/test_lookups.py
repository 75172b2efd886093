"""Truth tables in each engine, and the LUTs that they map to."""

from random import Random

import numpy as np
import pytest

from binsum.boards.synthesis import synthesize_area
from binsum.hdl.cost_model import compute_lut_lower_bound
from binsum.hdl.forecast import forecast_luts
from binsum.hdl.schedule import Schedule
from binsum.hdl.targets import TARGETS
from binsum.hdl.unrolled.engine import UnrolledEngine
from binsum.quant.design import DesignBuilder, Field, Lookup, Pin, Thresholds, TruthTable
from binsum.sim.toolchain import find_verilator
from tests.hdl.driving import check_engine
from tests.hdl.test_folded import make_folded_engine
from tests.hdl.test_streaming import check_streaming
from tests.images import make_lookup_image_design
from tests.strategies import make_output, make_random_codes
from tests.table_models import make_table_design


@pytest.mark.parametrize(("seed", "family"), list(enumerate(TARGETS)))
def test_every_engine_matches_the_reference(seed, family):
    design, image_design = make_table_design(seed), make_lookup_image_design(seed)
    codes, schedule = make_random_codes(design, 24), Schedule(family=family, trials=2, clock=300)
    check_engine(design, UnrolledEngine(design, schedule), codes)
    check_engine(design, make_folded_engine(design, 1 + seed, family), codes)
    check_streaming(image_design, schedule)
    folded = make_folded_engine(image_design, 2, family)
    check_engine(image_design, folded, make_random_codes(image_design, 3))


def make_contents(rng, pin_count):
    """Return random contents, or a chain of two-input gates, which synthesis could split."""
    if rng.random() < 0.5:
        return rng.getrandbits(1 << pin_count)
    contents = 0b10
    for size in (1 << index for index in range(1, pin_count)):
        full = (1 << size) - 1
        contents |= rng.choice([0, full, contents ^ full]) << size
    return contents


def make_two_level_design(lut_size, table_count):
    """Return tables on comparators, input bits and other tables. Each of them is an output."""
    rng = Random(0)
    builder = DesignBuilder(Field(name=f"x{k}", bits=8, signed=k % 2) for k in range(6))
    levels = {
        (index, field.low + ((rng.getrandbits(width) | 1) << 8 - width))
        for index, field in enumerate(builder.inputs)
        for width in range(2, lut_size + 1)
    }
    channels, values = zip(*sorted(levels), strict=True)
    tensors = [
        0,
        builder.add_node(Thresholds(sources=(0,), channels=channels, levels=zip(values))),
    ]
    for _ in range(2):
        source = builder.add_concatenate(tensors)
        pins = [
            Pin(k, 7 if k < len(builder.inputs) else 0) for k in range(len(builder.bounds[source]))
        ]
        tables = [
            TruthTable(tuple(rng.sample(pins, count)), make_contents(rng, count))
            for count in rng.choices([3, lut_size - 1, lut_size, lut_size], k=table_count // 2)
        ]
        tensors.append(builder.add_node(Lookup.from_tables(source, tables)))
    builder.add_concatenate(tensors[2:])
    return builder.build(make_output(len(builder.bounds[-1]), "values"))


@pytest.mark.parametrize("family", TARGETS)
def test_each_table_and_narrow_comparator_is_one_lut(family):
    design = make_two_level_design(TARGETS[family].lut_inputs, table_count=40)
    engine = UnrolledEngine(design, Schedule(family=family, stages=0))
    estimate = engine.estimate()
    assert 38 <= estimate.by_kind["lookups"].luts <= 40  # Two tables may be constant or equal.
    assert estimate.by_kind["thresholds"].luts <= len(design.bounds[1])
    assert estimate.by_kind.keys() == {"lookups", "thresholds"}
    assert synthesize_area(engine.verilog("net"), "net", family).luts == estimate.luts
    assert compute_lut_lower_bound(design) <= estimate.luts == forecast_luts(design, family)


@pytest.mark.heavy
def test_tables_stay_whole_before_a_sum():
    builder = DesignBuilder.from_design(make_two_level_design(6, table_count=30))
    builder.add_sum(builder.last_tensor, np.ones((30, 1), int))
    engine = UnrolledEngine(builder.build(make_output(1, "values")), Schedule(stages=0))
    assert synthesize_area(engine.verilog("net"), "net").luts == engine.estimate().luts


@pytest.mark.parametrize(("family", "stages"), [("xc7", 0), ("ice40", 3)])
def test_the_verilog_passes_lint(tmp_path, family, stages):
    design = make_table_design(0, kind="class", table_count=100)
    engine = UnrolledEngine(design, Schedule(family=family, stages=stages, trials=2))
    (tmp_path / "net.v").write_text(engine.verilog("net"))
    lint = find_verilator().run("--lint-only", "-Wall", tmp_path / "net.v")
    assert (lint.exit_code, lint.output.count("%")) == (0, 0), lint.output
