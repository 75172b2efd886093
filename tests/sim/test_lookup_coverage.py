"""The ``lookup`` rows read every reachable table entry, and expose every error in one."""

import re
from itertools import product
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from binsum.hdl.schedule import Schedule
from binsum.hdl.unrolled.engine import UnrolledEngine
from binsum.quant.design import DesignBuilder, Field, Lookup, Pin, Thresholds, TruthTable
from binsum.quant.design.analysis import count_readers
from binsum.sim import lookup_coverage, verify
from binsum.sim.lookup_coverage import compute_addresses, generate_lookup_rows
from binsum.sim.lookup_solver import CodeSet
from binsum.sim.stimulus import generate_row_groups
from binsum.support.errors import BinsumError
from tests.images import make_lookup_image_design
from tests.strategies import make_output, make_random_codes
from tests.table_models import make_table_design


def generate_rows(design):
    return generate_lookup_rows(design, make_random_codes(design, 0), np.random.default_rng(0))


@given(st.integers(-40, 40), st.integers(-40, 40), st.integers(0, 31), st.integers(0, 31))
def test_a_code_set_starts_at_its_lowest_member(low, high, mask, pattern):
    members = [code for code in range(low, high + 1) if code & mask == pattern & mask]
    result = CodeSet(low, high).intersect_with(CodeSet(-99, 99, mask, pattern & mask))
    assert ([result.low] if result else []) == members[:1]


@pytest.mark.parametrize("seed", range(6))
def test_the_rows_match_an_exhaustive_enumeration(seed, monkeypatch):
    # With so few random rows, the solver has to find most entries.
    monkeypatch.setattr(lookup_coverage, "RANDOM_ROW_RATIO", 1)
    design = make_table_design(seed, widths=(3, 4, 4), table_count=20, score_count=2)
    all_rows = np.array(list(product(*(range(low, high + 1) for low, high in design.bounds[0]))))
    rows, readers = generate_rows(design), count_readers(design)
    addresses, all_addresses = (compute_addresses(design, each) for each in (rows, all_rows))
    scores, all_scores = design.scores(rows), design.scores(all_rows)
    assert len(rows) < len(all_rows) / 2
    for tensor in addresses:
        node = design.nodes[tensor - 1]
        for k in (k for k in readers[tensor] if design.bounds[tensor][k].range_bits):
            read, all_read = addresses[tensor][:, 0, k], all_addresses[tensor][:, 0, k]
            assert set(read) == set(all_read)
            # A row reads one entry, so inverting all entries tests each of them alone.
            inverted = node.tables[k].contents ^ (1 << node.tables[k].entry_count) - 1
            nodes, tables = list(design.nodes), list(node.tables)
            tables[k] = tables[k]._replace(contents=inverted)
            nodes[tensor - 1] = Lookup.from_tables(node.sources[0], tables)
            mutant = design.model_copy(update={"nodes": tuple(nodes)})
            exposed = read[(mutant.scores(rows) != scores).any(axis=1)]
            assert set(exposed) == set(
                all_read[(mutant.scores(all_rows) != all_scores).any(axis=1)]
            )


def make_narrow_interval_design():
    """Return a table whose address 0b010101 needs three exact values of 32-bit inputs."""
    builder = DesignBuilder(Field(name=name, bits=32, signed=True) for name in "abc")
    levels = [(level + step,) for level in (-(10**9), 12_345, 10**9) for step in (0, 1)]
    builder.add_node(Thresholds(sources=(0,), channels=(0, 0, 1, 1, 2, 2), levels=levels))
    table = TruthTable(tuple(map(Pin, range(6))), Random(0).getrandbits(64))
    builder.add_node(Lookup.from_tables(1, [table]))
    return builder.build(make_output(1, "values"))


def test_verify_catches_a_changed_entry_unless_it_is_unreachable(tmp_path):
    design, path = make_narrow_interval_design(), tmp_path / "net.v"
    engine = UnrolledEngine(design, Schedule(stages=1))
    verilog = engine.verilog("net")
    ((literals, upper, lower),) = re.findall(r"(32'd(\d+) : 32'd(\d+))", verilog)

    def verify_mutant(address):
        halves = divmod((int(upper) << 32 | int(lower)) ^ 1 << address, 1 << 32)
        path.write_text(verilog.replace(literals, "32'd{} : 32'd{}".format(*halves)))
        return verify(design, path, engine.interface("net"), random_rows=0, four_state=True)

    assert verify_mutant(0b000010).rows["lookup"] == 3**3
    with pytest.raises(BinsumError, match="lookup row"):
        verify_mutant(0b010101)


@pytest.mark.parametrize("seed", range(3))
def test_a_convolutional_design_gets_lookup_rows(seed):
    design = make_lookup_image_design(seed)
    groups = generate_row_groups(
        design, make_random_codes(design, 0), row_count=20, border_row_count=0, seed=0
    )
    assert len(design.scores(groups["lookup"])) > 1
