"""The table learner's kernels and conversions, against direct computations."""

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from binsum.quant.design import Field
from binsum.quant.tables.backfitting import (
    THRESHOLD_MARGIN,
    SweepSettings,
    compute_effects,
    evaluate_tables,
    run_sweep,
)
from binsum.quant.tables.conversion import create_table_arrays, export_model
from binsum.quant.tables.features import find_roundest_integer
from binsum.quant.tables.losses import Effects, compute_deltas, create_loss_state
from binsum.quant.tables.model import InputBit
from binsum.quant.tables.wiring import build_histogram, create_signals

ROW_COUNT, FEATURE_COUNT, TABLE_COUNT, READABLE_COUNT, OUTPUT_COUNT, GAIN = 600, 12, 14, 5, 3, 0.1


def pack_planes(bits):
    padded = np.zeros((64, bits.shape[1]), np.uint8)
    padded[: len(bits)] = bits
    return np.packbits(padded.reshape(8, 8, -1), axis=0, bitorder="little")[0]


def draw_network(rng, lut_size):
    """Return features, of which the first is constant, and tables with the readable ones first."""
    features = rng.integers(2, size=(FEATURE_COUNT, ROW_COUNT))
    features[0] = 0
    tables = create_table_arrays(TABLE_COUNT, lut_size)
    tables.pins[:] = rng.integers(FEATURE_COUNT + READABLE_COUNT, size=tables.pins.shape)
    tables.pins[:READABLE_COUNT] %= FEATURE_COUNT
    tables.signals[:READABLE_COUNT] = FEATURE_COUNT + np.arange(READABLE_COUNT)
    tables.entries[:] = rng.integers(2, size=tables.entries.shape)
    tables.entries[rng.integers(TABLE_COUNT, size=2)] = [[0], [1]]
    tables.outputs[:] = rng.integers(OUTPUT_COUNT, size=TABLE_COUNT)
    tables.weights[:] = 1 << rng.integers(3, size=TABLE_COUNT)
    tables.weights[0] = 0
    return features, tables


def evaluate_directly(features, tables, forced=None):
    """Return all signals and the scores. ``forced`` maps a table's index to its value."""
    signals, scores = list(features), np.zeros((OUTPUT_COUNT, ROW_COUNT))
    for index, pins in enumerate(tables.pins):
        bits = tables.entries[index, sum(signals[pin] << bit for bit, pin in enumerate(pins))]
        signals.append(np.broadcast_to((forced or {}).get(index, bits), ROW_COUNT).astype(int))
        scores[tables.outputs[index]] += tables.weights[index] * signals[-1]
    return np.array(signals), scores


def compute_losses(outputs, targets, classifier):
    if classifier:
        return -(targets * log_softmax(outputs, axis=0)).sum(axis=0)
    return np.square(outputs - targets).sum(axis=0) / 2


def create_batch(rng, lut_size, classifier):
    features, tables = draw_network(rng, lut_size)
    planes, scores = pack_planes(features), np.zeros((OUTPUT_COUNT, ROW_COUNT), np.float32)
    evaluate_tables(planes, tables, np.arange(TABLE_COUNT), scores)
    targets = softmax(rng.normal(size=(OUTPUT_COUNT, FEATURE_COUNT)) @ features, axis=0)
    state = create_loss_state(GAIN * scores, targets.astype(np.float32), classifier=classifier)
    return features, tables, planes, state


@pytest.mark.parametrize("classifier", [False, True])
@pytest.mark.parametrize("lut_size", [4, 6])
def test_deltas_are_the_loss_differences_through_all_readers(lut_size, classifier):
    features, tables, planes, state = create_batch(np.random.default_rng(0), lut_size, classifier)
    effects = Effects(np.empty((OUTPUT_COUNT, ROW_COUNT), np.int16), np.empty(OUTPUT_COUNT, bool))
    signals, deltas = evaluate_directly(features, tables)[0], np.empty(ROW_COUNT, np.float32)
    for table in range(TABLE_COUNT):
        compute_effects(planes, tables, table, effects)
        compute_deltas(
            state, effects, GAIN, signals[FEATURE_COUNT + table].astype(np.uint8), deltas
        )
        low, high = (
            compute_losses(
                GAIN * evaluate_directly(features, tables, {table: value})[1],
                state.targets,
                classifier,
            )
            for value in (0, 1)
        )
        assert deltas == pytest.approx(high - low, abs=1e-4)


@pytest.mark.parametrize("classifier", [False, True])
@pytest.mark.parametrize("lut_size", [4, 6])
def test_sweep_lowers_the_loss_and_keeps_its_state_current(lut_size, classifier):
    rng = np.random.default_rng(1)
    features, tables, planes, state = create_batch(rng, lut_size, classifier)
    signals, offsets = create_signals(planes), np.zeros(OUTPUT_COUNT)
    before = compute_losses(
        GAIN * evaluate_directly(features, tables)[1], state.targets, classifier
    )
    tables.is_new[-1] = True
    costs = np.where(np.arange(64) < FEATURE_COUNT + READABLE_COUNT, 0, np.inf).astype(np.float32)
    thresholds = rng.random(ROW_COUNT + THRESHOLD_MARGIN, np.float32)
    order = rng.permutation(TABLE_COUNT)
    run_sweep(
        signals,
        state,
        tables,
        offsets,
        SweepSettings(GAIN, costs, FEATURE_COUNT, 1.0, 1.0, 400, order, thresholds),
    )

    bits, scores = evaluate_directly(features, tables)
    outputs = GAIN * scores + offsets[:, None]
    assert compute_losses(outputs, state.targets, classifier).mean() < 0.8 * before.mean()
    actual = state.values / state.totals if classifier else state.values
    assert actual == pytest.approx(softmax(outputs, axis=0) if classifier else outputs, abs=1e-3)
    expected = create_signals(pack_planes(bits[: FEATURE_COUNT + READABLE_COUNT]))
    assert np.array_equal(signals.planes, expected.planes)
    assert np.array_equal(signals.words, expected.words)


def test_histogram_is_exact_for_deltas_that_are_multiples_of_its_unit():
    rng = np.random.default_rng(0)
    bits = (rng.random((64, 3000)) < np.linspace(0, 1, 64)[:, None]).astype(np.uint8)
    # Address 0 overflows the 8-bit counters several times, and address 3 has no rows.
    addresses = rng.choice(3, 3000, p=[0.9, 0.099, 0.001]).astype(np.uint16)
    deltas, thresholds = rng.integers(-2, 4, 3000), np.full(3000, 0.5, np.float32)
    histogram, sums, unit = build_histogram(
        create_signals(pack_planes(bits)),
        addresses,
        deltas.astype(np.float32),
        4,
        int(abs(deltas).sum()),
        thresholds,
    )
    by_address = (addresses == np.arange(4)[:, None]) * deltas
    assert unit == pytest.approx(1)
    assert np.array_equal(histogram, by_address @ bits.T)
    assert np.array_equal(sums, by_address.sum(axis=1))


@pytest.mark.parametrize("seed", range(10))
def test_export_simplifies_tables_without_changing_the_outputs(seed):
    features, tables = draw_network(np.random.default_rng(seed), 2 + seed % 5)
    tables.weights[:] *= 1 << seed % 5
    fields = tuple(
        Field(name=f"x{index}", bits=1, signed=False) for index in range(FEATURE_COUNT - 1)
    )
    candidates = [InputBit(index, 0) for index in range(len(fields))]
    offsets = np.array([0.0, 16, -32])
    model = export_model(tables, candidates, fields, offsets, GAIN)
    expected = GAIN * (evaluate_directly(features, tables)[1].T + offsets)
    assert model.predict(features[1:].T) == pytest.approx(expected)
    assert min(table.weight for table in model.tables if table.weight) <= 16
    for table in model.tables:
        addresses = np.arange(len(table.entries))
        for index in range(len(table.pins)):
            assert (table.entries != table.entries[addresses ^ 1 << index]).any()


def test_roundest_integer_has_the_most_trailing_zeros():
    for low in range(-20, 20):
        for high in range(low + 1, 21):
            expected = max(range(low + 1, high + 1), key=lambda value: value & -value or 64)
            assert find_roundest_integer(low, high) == expected
