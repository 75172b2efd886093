"""The lookup node, and the designs of table models."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binsum.quant.design import Design, Output
from binsum.quant.design.analysis import count_used_input_bits
from binsum.quant.tables.emission import emit_design
from binsum.quant.tables.model import Comparator, InputBit, Table, Term
from tests.strategies import make_output, make_random_codes
from tests.table_models import make_random_model


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.sampled_from([4, 6]), st.integers(0, 25))
def test_the_design_computes_the_model(seed, lut_size, table_count):
    model = make_random_model(seed, lut_size=lut_size, table_count=table_count)
    output = Output(kind="values", names=tuple("abc"), scales=(0.5, 3, 7), offsets=(1, -2, 0))
    design = Design.parse_json(emit_design(model, output).to_json().encode(), "design.json")
    codes = make_random_codes(design, 100, seed)
    np.testing.assert_array_equal(design.scores(codes), model.compute_scores(codes))
    np.testing.assert_allclose(
        design.decode(design.scores(codes)),
        model.predict(codes) * output.scales + output.offsets,
        atol=1e-12,
    )
    assert design.format == 2 or not table_count


def test_used_input_bits_are_those_that_tables_and_comparators_read():
    features = (
        Comparator((Term(0, 3),), 3),
        InputBit(0, 0),
        InputBit(0, 7),
        InputBit(1, 2),
        Comparator((Term(2, 6), Term(3, 5, -1)), 0),
        InputBit(4, 1),
    )
    tables = (Table((0, 1, 2, 3, 4), 0x96696996, 0, 1), Table((5,), 0b10, 0, 0))
    model = replace(make_random_model(0, widths=[8] * 5), features=features, tables=tables)
    assert count_used_input_bits(emit_design(model, make_output(3))).tolist() == [6, 1, 2, 3, 0]


def test_a_comparator_that_exceeds_a_table_is_rejected():
    features = (Comparator((Term(0, 0), Term(1, 0)), 3),)
    model = replace(make_random_model(0, widths=[32, 32]), features=features, tables=())
    with pytest.raises(ValueError, match="reads 64 bits"):
        emit_design(model, make_output(3))
