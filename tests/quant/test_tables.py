"""The table learner, through its public functions."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from binsum.quant.design import Field
from binsum.quant.tables.model import Comparator, InputBit, Table, TableCosts, TableModel, Term
from binsum.quant.tables.pool import create_pool
from binsum.quant.tables.training import fit_tables
from binsum.support.errors import BinsumError


def make_costs(lut_size):
    per_addend_bit = 0.55 if lut_size == 6 else 1.5
    return TableCosts(
        lut_size, 1, per_addend_bit, lambda bits: math.ceil((bits - 1) / (lut_size - 1))
    )


def make_fields(count, bits, signed=False):
    return tuple(Field(name=f"x{index}", bits=bits, signed=signed) for index in range(count))


def draw_codes(fields, row_count, rng):
    return np.stack([rng.integers(field.low, field.high + 1, row_count) for field in fields], 1)


def compute_scores_with_python_ints(model, row):
    signals, scores = [], list(model.offsets)
    for feature in model.features:
        if isinstance(feature, InputBit):
            signals.append(row[feature.input_index] >> feature.bit_index & 1)
        else:
            total = sum(sign * (row[index] >> shift) for index, shift, sign in feature.terms)
            signals.append(int(total >= feature.threshold))
    for table in model.tables:
        address = sum(signals[pin] << index for index, pin in enumerate(table.pins))
        signals.append(table.contents >> address & 1)
        scores[table.output] += table.weight * signals[-1]
    return scores


@pytest.fixture(scope="module")
def clusters():
    """Return a pool of five classes, and a function that scores a model on new rows."""
    rng, fields = np.random.default_rng(0), make_fields(6, 5)
    centers = rng.uniform(4, 28, (5, 6))
    codes = np.rint(centers[rng.integers(5, size=8000)] + rng.normal(0, 6, (8000, 6)))
    codes = codes.clip(0, 31).astype(np.uint8)
    logits = -np.square(codes[:, None] - centers).sum(axis=2) / 36
    pool = create_pool(codes[:6000], fields, logits[:6000], make_costs(6), classifier=True)
    return pool, lambda model: np.mean(
        model.predict(codes[6000:]).argmax(1) == logits[6000:].argmax(1)
    )


def test_model_computes_scores_and_luts():
    features = (
        Comparator((Term(0, 2),), -1),
        InputBit(1, 7),
        Comparator((Term(0, 5), Term(1, 5, -1)), 1),
    )
    tables = (Table((0, 1), 0b0110, 0, 0), Table((3, 2), 0b1000, 1, 4), Table((1,), 0b01, 0, 2))
    model = TableModel(make_fields(2, 8, signed=True), features, tables, (1, -3), 0.5)
    codes = np.array([[-5, -128], [-4, -128], [127, 0], [-128, 127]], np.int8)
    assert model.compute_scores(codes).tolist() == [[1, 1], [1, -3], [3, 1], [3, -3]]
    assert model.predict(codes)[3].tolist() == [1.5, -1.5]
    assert model.read_tables == {0}
    assert model.estimate_luts(make_costs(6)) == pytest.approx(2 + 2 + 2 * 0.55)


@pytest.mark.parametrize("seed", range(24))
def test_random_problems_give_valid_models_within_the_budget(seed):
    rng = np.random.default_rng(seed)
    fields = tuple(
        Field(
            name=f"x{index}",
            bits=int(rng.choice([1, 2, 4, 8, 16, 32])),
            signed=bool(rng.integers(2)),
        )
        for index in range(rng.integers(1, 7))
    )
    classifier, costs = seed % 2 == 0, make_costs((4, 6)[seed // 2 % 2])
    codes = draw_codes(fields, (1, 20, 700)[seed % 3], rng)
    output_count = int(rng.choice([1, 2, 26])) + classifier
    normalized = codes / np.array([2.0**field.bits for field in fields])
    outputs = 3 * np.sin(normalized @ rng.normal(0, 4, (len(fields), output_count)))
    used_inputs = np.flatnonzero(rng.random(len(fields)) < 0.8).tolist()
    pool = create_pool(
        codes, fields, outputs, costs, classifier=classifier, used_inputs=used_inputs
    )
    model, two_levels = None, seed % 5 > 0
    for max_luts in rng.permutation([0, 4, 30, 90]).tolist():
        model = fit_tables(
            pool, max_luts, sweep_count=8, two_levels=two_levels, initial=model, seed=seed
        )
        assert model.estimate_luts(costs) <= max_luts + 1e-9
        assert 0 < model.gain < math.inf
        assert all(feature.inputs <= set(used_inputs) for feature in model.features)
        assert two_levels or not model.read_tables
        first_table = len(model.features)
        assert {pin for table in model.tables for pin in table.pins} >= set(range(first_table))
        for index, table in enumerate(model.tables):
            assert 1 <= len(set(table.pins)) == len(table.pins) <= costs.lut_size
            assert max(table.pins) < first_table + index * (index not in model.read_tables)
            assert table.weight.bit_count() == 1 or (
                table.weight == 0 and index in model.read_tables
            )
        rows = draw_codes(fields, 10, rng)
        expected = [compute_scores_with_python_ints(model, row) for row in rows.tolist()]
        assert model.compute_scores(rows).tolist() == expected


def test_classifier_improves_with_the_budget_from_cold_and_warm_starts(clusters):
    pool, measure_agreement = clusters
    small, large = (fit_tables(pool, luts, sweep_count=12) for luts in (15, 120))
    grown = fit_tables(pool, 120, sweep_count=8, initial=small)
    pruned = fit_tables(pool, 60, sweep_count=8, initial=large)
    for model, max_luts in ((large, 120), (grown, 120), (pruned, 60)):
        assert model.estimate_luts(pool.costs) >= 0.85 * max_luts
        assert measure_agreement(model) > max(0.88, measure_agreement(small) + 0.02)


def test_warm_start_keeps_what_a_new_search_would_not_find():
    fields = make_fields(200, 1)
    codes = draw_codes(fields, 3000, np.random.default_rng(0))
    parity = codes[:, :6].sum(axis=1, keepdims=True) % 2
    contents = sum((address.bit_count() & 1) << address for address in range(64))
    features = tuple(InputBit(index, 0) for index in range(6))
    initial = TableModel(fields, features, (Table(tuple(range(6)), contents, 0, 4),), (0,), 0.25)
    pool = create_pool(codes, fields, parity, make_costs(6), classifier=False)
    model = fit_tables(pool, 2, sweep_count=8, initial=initial)
    assert model.predict(codes) == pytest.approx(parity, abs=0.01)


def test_regression_on_wide_signed_ports_uses_short_thresholds():
    fields = make_fields(4, 16, signed=True)
    codes = draw_codes(fields, 8000, np.random.default_rng(0))
    x = codes / 2**15
    values = np.stack([1.7 * x[:, 0], 3 * x[:, 1] * x[:, 2] + 5], axis=1)
    pool = create_pool(codes[:6000], fields, values[:6000], make_costs(6), classifier=False)
    model = fit_tables(pool, 100, sweep_count=16)
    assert np.square(model.predict(codes[6000:]) - values[6000:]).mean(axis=0).max() < 0.06
    assert np.mean([feature.estimate_luts(fields, pool.costs) for feature in model.features]) < 1.2


def test_binary_classifier_has_one_sum_and_the_logits_scale():
    fields = make_fields(3, 6)
    codes = draw_codes(fields, 5000, np.random.default_rng(0))
    margins = (codes[:, 0] - codes[:, 1]) / 8 - 3
    logits = np.stack([-margins / 2, margins / 2], axis=1)
    model = fit_tables(
        create_pool(codes, fields, logits, make_costs(4), classifier=True), 100, sweep_count=16
    )
    assert {table.output for table in model.tables if table.weight} == {1}
    predicted = np.diff(model.predict(codes))[:, 0]
    assert np.polyfit(margins, predicted, 1)[0] == pytest.approx(1, abs=0.1)
    assert np.mean(predicted > 0) == pytest.approx(np.mean(margins > 0), abs=0.03)


def test_model_depends_on_the_seed_but_not_on_concurrent_calls(clusters):
    def fit(seed):
        return fit_tables(clusters[0], 40, sweep_count=8, seed=seed)

    with ThreadPoolExecutor(2) as executor:
        first, second = executor.map(fit, (1, 2))
    assert first == fit(1) != second


def test_stop_skips_to_the_final_sweeps_and_keeps_the_budget(clusters):
    pool, fractions = clusters[0], []
    large = fit_tables(pool, 80, sweep_count=8)
    model = fit_tables(
        pool,
        30,
        sweep_count=100,
        initial=large,
        stop=lambda done: fractions.append(done) or done > 0.015,
    )
    assert fractions == [0.01, 0.02]
    assert 20 < model.estimate_luts(pool.costs) <= 30


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codes": np.zeros((3, 2))}, "rows of 2 integers"),
        ({"codes": np.zeros((3, 1), int)}, "rows of 2 integers"),
        ({"codes": np.zeros((0, 2), int)}, "no rows"),
        ({"codes": np.full((3, 2), 16)}, "'x0' has codes from 16 to 16"),
        ({"teacher_outputs": np.zeros((3, 1))}, "at least 2 values"),
        ({"teacher_outputs": np.zeros((4, 2))}, "expected 3 rows"),
        ({"teacher_outputs": np.full((3, 2), np.nan)}, "NaN"),
        ({"costs": make_costs(7)}, "lut_size=7"),
        ({"costs": make_costs(6)._replace(per_table=0)}, "per_table=0"),
        ({"used_inputs": [2]}, "used_inputs has 2"),
    ],
)
def test_create_pool_rejects_invalid_arguments(changes, message):
    arguments = {
        "codes": np.zeros((3, 2), int),
        "fields": make_fields(2, 4),
        "teacher_outputs": np.zeros((3, 2)),
        "costs": make_costs(6),
    }
    with pytest.raises(BinsumError, match=message):
        create_pool(**arguments | changes, classifier=True)


FIELDS, BITS = make_fields(2, 4), tuple(InputBit(0, index) for index in range(4))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_luts": -1}, "max_luts=-1"),
        ({"max_luts": math.nan}, "max_luts=nan"),
        ({"sweep_count": 7}, "sweep_count=7"),
        ({"batch_scale": 0.5}, "batch_scale=0.5"),
        ({"initial": TableModel(FIELDS[:1], (), (), (0,), 1)}, "other input fields"),
        ({"initial": TableModel(FIELDS, (), (), (0, 0), 1)}, "2 outputs"),
        ({"initial": TableModel(FIELDS, (InputBit(1, 0),), (), (0,), 1)}, "reads input 1"),
        ({"initial": TableModel(FIELDS, BITS, (Table((0, 1, 2, 3), 1, 0, 1),), (0,), 1)}, "4 pins"),
        (
            {
                "initial": TableModel(
                    FIELDS, BITS, (Table((0,), 1, 0, 0), Table((4,), 1, 0, 1)), (0,), 1
                ),
                "two_levels": False,
            },
            "two levels",
        ),
    ],
)
def test_fit_tables_rejects_invalid_arguments(changes, message):
    codes, values = np.zeros((3, 2), int), np.zeros((3, 1))
    pool = create_pool(codes, FIELDS, values, make_costs(3), classifier=False, used_inputs=[0])
    with pytest.raises(BinsumError, match=message):
        fit_tables(pool, **{"max_luts": 10} | changes)
