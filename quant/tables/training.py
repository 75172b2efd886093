"""Training of a table model for a LUT budget, by backfitting, growth and pruning."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from binsum.quant.tables.backfitting import (
    THRESHOLD_MARGIN,
    SweepSettings,
    evaluate_tables,
    run_sweep,
)
from binsum.quant.tables.conversion import create_table_arrays, export_model, import_tables
from binsum.quant.tables.losses import LossState, Singles, create_loss_state, refit_gain_and_offsets
from binsum.quant.tables.model import TableModel
from binsum.quant.tables.pool import TablePool
from binsum.quant.tables.wiring import Bytes, Indices, create_signals
from binsum.support.errors import BinsumError

DEFAULT_SWEEPS, MIN_SWEEPS, FINAL_SWEEPS = 30, 8, 2
# Small batches are noisy, so their growth anneals the search. Each pair is progress and rows.
BATCH_SCHEDULE = ((0.0, 1 << 14), (0.85, 1 << 16), (1.0, 1 << 18))
# Many tables on one output would overfit a small batch, so it is scaled up, by a limited factor.
TABLES_PER_BATCH_SCALE, MAX_BATCH_SCALE = 64, 4
MIN_FINAL_ROWS, MAX_BATCH_ROWS, MAX_BATCH_VALUES = 1 << 19, 1 << 20, 1 << 24
SAMPLE_SIZE, OFFERED_FEATURES, DEMAND_ROWS = 4000, 768, 1 << 16
# Progress at which the size reaches the budget, and at which the tables stop being replaced.
RESIZE_END, GROWTH_END = 0.3, 0.8
INITIAL_SIZE, REPLACED_FRACTION = 0.7, 0.01
# A weight above 1 leaves room for halving, and gives the integer offsets a finer step.
INITIAL_WEIGHT, CLASSIFIER_STEP, REGRESSION_STEP = 4, 3.5, 1.0
READABLE_FRACTION, MIN_STEP_SCALE = 0.4, 0.5
# The loss that one LUT is worth is this quantile of the tables' importances per LUT.
# Before any is known, it is INITIAL_LOSS divided by the budget.
MARGINAL_QUANTILE, INITIAL_LOSS = 0.2, 0.03
# Multiples of that loss per LUT. An importance overstates what is lost after the others adapt.
FEATURE_COST_SCALE, ADDEND_COST_SCALE = 0.3, 2.0
# The fraction of a table's cost that its readers share although it also has an addend.
READ_COST_FRACTION = 0.5


def fit_tables(
    pool: TablePool,
    max_luts: float,
    *,
    sweep_count: int = DEFAULT_SWEEPS,
    batch_scale: float = 1.0,
    two_levels: bool = True,
    initial: TableModel | None = None,
    seed: int = 0,
    stop: Callable[[float], object] | None = None,
) -> TableModel:
    """Return a model of the teacher whose estimate at ``pool.costs`` is at most ``max_luts``.

    With ``two_levels``, tables may read other tables, which adds one LUT of logic depth. A model
    ``initial`` is grown or pruned to the budget. ``stop`` is called with the completed fraction
    after each sweep but the last two; a true result skips to those. ``batch_scale`` multiplies the
    rows of a sweep. The time grows with it, with ``sweep_count`` and with ``max_luts``. The call
    uses one thread, and mostly releases the GIL.
    """
    if not 0 <= max_luts < math.inf:
        raise BinsumError(f"max_luts={max_luts} must be finite and at least 0.")
    if sweep_count < MIN_SWEEPS:
        raise BinsumError(f"sweep_count={sweep_count} must be at least {MIN_SWEEPS}.")
    if not 1 <= batch_scale < math.inf:
        raise BinsumError(f"batch_scale={batch_scale} must be finite and at least 1.")
    if initial:
        _check_initial_model(initial, pool, two_levels=two_levels)
    trainer = _Trainer(pool, max_luts, initial, np.random.default_rng(seed))
    initial_luts = trainer.estimate_luts() or INITIAL_SIZE * max_luts
    positions, row_counts = np.array(BATCH_SCHEDULE).T
    size_scale = np.clip(trainer.tables_per_output / TABLES_PER_BATCH_SCALE, 1, MAX_BATCH_SCALE)
    row_counts = (batch_scale * size_scale * row_counts).clip(max=MAX_BATCH_ROWS)
    for index, progress in enumerate(np.linspace(0, 1, sweep_count - FINAL_SWEEPS).tolist()):
        budget = float(np.interp(progress, (0, RESIZE_END), (initial_luts, max_luts)))
        if index:  # The first sweep measures the importances.
            trainer.prune(budget * (1 - REPLACED_FRACTION * (progress < GROWTH_END)))
        if progress < GROWTH_END:
            trainer.grow(budget, READABLE_FRACTION if two_levels else 0)
        trainer.sweep(
            round(np.exp(np.interp(progress, positions, np.log(row_counts)))),
            step_scale=float(np.interp(progress, (0, GROWTH_END), (MIN_STEP_SCALE, 1))),
        )
        if stop and stop((index + 1) / sweep_count):
            break
    # Without rewiring, the estimate cannot rise again.
    trainer.prune(max_luts)
    for _ in range(FINAL_SWEEPS):
        trainer.sweep(max(round(row_counts[-1]), MIN_FINAL_ROWS), rewire=False)
    return trainer.export_model()


class _Trainer:
    """A model in training. Its logits or values are ``gain * scores + offsets``."""

    def __init__(
        self, pool: TablePool, max_luts: float, initial: TableModel | None, rng: np.random.Generator
    ) -> None:
        self.pool, self.costs, self.rng = pool, pool.costs, rng
        candidates = dict.fromkeys(initial.features if initial else ()) | pool.candidates
        self.features = list(candidates)
        kinds = {kind: index for index, kind in enumerate(dict.fromkeys(candidates.values()), 1)}
        # These two arrays are indexed by signal, so they start with the constant.
        self.kinds = np.array([0, *(kinds[kind] for kind in candidates.values())])
        self.feature_luts = np.array(
            [0.0, *(feature.estimate_luts(pool.fields, pool.costs) for feature in candidates)]
        )
        means = pool.targets.mean(axis=1, dtype=np.float64)
        # The relative need for tables of an output that has none yet.
        self.demands = pool.targets[:, :DEMAND_ROWS].std(axis=1, dtype=np.float64) + 1e-9
        if pool.classifier and len(means) == 2:
            # One sum suffices, since only the difference of the logits matters.
            self.demands[0] = 0
        self.table_luts = self.costs.per_table + self.costs.per_addend_bit
        self.tables_per_output = max_luts / self.table_luts / np.count_nonzero(self.demands)
        self.loss_per_lut = INITIAL_LOSS / max(max_luts, 1)
        if initial and initial.tables:
            self.tables = import_tables(initial, self.features, self.costs.lut_size)
            self.gain = initial.gain / pool.temperature
            self.offsets = self.gain * np.array(initial.offsets, np.float64)
        else:
            self.tables = create_table_arrays(0, self.costs.lut_size)
            step = CLASSIFIER_STEP if pool.classifier else REGRESSION_STEP
            self.gain = step / INITIAL_WEIGHT / math.sqrt(self.tables_per_output + 4)
            self.offsets = np.log(means + 1e-9) if pool.classifier else means

    def estimate_luts(self) -> float:
        return float(
            self.costs.per_table * len(self.tables.pins)
            + self.costs.per_addend_bit * np.count_nonzero(self.tables.weights)
            + self.feature_luts[self._get_used_features()].sum()
        )

    def prune(self, max_luts: float) -> None:
        """Remove unread tables, least importance per LUT first, until ``max_luts`` holds."""
        while len(self.tables.pins):
            tables, ratios = self.tables, self._compute_importances_per_lut()
            index = ratios.argmin()
            if ratios[index] > 0 and self.estimate_luts() <= max_luts:
                break
            mean_addend = self.gain * tables.weights[index] * tables.means[index]
            self.offsets[tables.outputs[index]] += mean_addend
            self.tables = tables.take(np.arange(len(ratios)) != index)

    def grow(self, max_luts: float, readable_fraction: float) -> None:
        """Fill ``max_luts`` with new tables, mostly on the outputs whose tables matter most."""
        tables, luts = self.tables, self.estimate_luts()
        count = int((max_luts - luts) / self.table_luts)
        if count <= 0:
            return
        output_count = len(self.demands)
        counts = np.bincount(tables.outputs, tables.weights > 0, output_count)
        importances = np.bincount(tables.outputs, tables.importances.clip(0), output_count)
        # The importance of a table falls about inversely with the number on its output.
        demands = np.where(
            counts > 0, importances, self.demands * (importances.sum() or 1) / self.demands.sum()
        )
        new = create_table_arrays(count, self.costs.lut_size)
        for index in range(count):
            new.outputs[index] = output = (demands / (counts + 1)).argmax()
            counts[output] += 1
        sources = self._get_used_features()
        if len(sources) < 2 * self.costs.lut_size:
            sources = np.flatnonzero(self.feature_luts == 0)
        new.pins[:] = self.rng.choice(sources, new.pins.shape)
        weights = tables.weights[tables.weights > 0]
        new.weights[:] = np.sort(weights)[len(weights) // 2] if len(weights) else INITIAL_WEIGHT
        new.is_new[:] = True
        first_signal = tables.signals.max(initial=len(self.features)) + 1
        readable = self.rng.random(count) < readable_fraction
        new.signals[readable] = first_signal + np.arange(readable.sum())
        self.tables = tables.concatenate(new)

    def sweep(self, row_count: int, *, step_scale: float = 1.0, rewire: bool = True) -> None:
        """Refit the gain, the offsets and every table on a batch of up to ``row_count`` rows."""
        output_count, pool_rows = self.pool.targets.shape
        row_count = min(row_count, pool_rows, max(MAX_BATCH_VALUES // output_count, 1))
        start = int(self.rng.integers(pool_rows - row_count + 1))
        rows = slice(start, start + row_count)
        features = self._select_features(OFFERED_FEATURES if rewire else 0)
        readable = self.tables.signals >= 0
        # The kernels see only the batch's signals, numbered from 0.
        signals = np.concatenate([features, self.tables.signals[readable]])
        indices = np.full(signals.max() + 2, -1)
        indices[signals] = np.arange(len(signals))
        tables = self.tables._replace(
            pins=indices[self.tables.pins], signals=indices[self.tables.signals]
        )
        planes = self._pack_features(features, len(signals), rows)
        scores = np.zeros((output_count, row_count), np.float32)
        evaluate_tables(planes, tables, np.argsort(~readable), scores)
        targets = np.ascontiguousarray(self.pool.targets[:, rows])
        self.gain, changes = refit_gain_and_offsets(
            self._create_state(scores, targets), scores, self.gain
        )
        self.offsets += changes

        lut_cost = self._update_loss_per_lut() * row_count
        signal_costs = np.full(8 * len(planes), np.inf, np.float32)
        table_luts = self.costs.per_table * np.maximum(
            tables.weights[readable] == 0, READ_COST_FRACTION
        )
        signal_luts = np.concatenate([self.feature_luts[features], table_luts])
        signal_costs[: len(signals)] = FEATURE_COST_SCALE * lut_cost * signal_luts
        settings = SweepSettings(
            gain=self.gain,
            signal_costs=signal_costs,
            feature_count=len(features),
            addend_cost=ADDEND_COST_SCALE * lut_cost * self.costs.per_addend_bit * (step_scale < 1),
            step_scale=step_scale,
            sample_size=SAMPLE_SIZE if rewire else 0,
            order=self.rng.permutation(len(readable)),
            thresholds=self.rng.random(row_count + THRESHOLD_MARGIN, np.float32),
        )
        run_sweep(
            create_signals(planes),
            self._create_state(scores, targets),
            tables,
            self.offsets,
            settings,
        )
        self.tables.pins[:] = signals[tables.pins]

    def export_model(self) -> TableModel:
        offsets = self.offsets - self.offsets[0] if self.pool.classifier else self.offsets
        return export_model(
            self.tables,
            self.features,
            self.pool.fields,
            offsets / self.gain,
            self.gain * self.pool.temperature,
        )

    def _get_used_features(self) -> Indices:
        return np.unique(self.tables.pins[self.tables.pins <= len(self.features)])

    def _compute_importances_per_lut(self) -> NDArray[np.float64]:
        """Return each table's importance per LUT, or infinity if another table reads it."""
        tables = self.tables
        reader_counts = np.bincount(
            tables.pins.ravel(), minlength=tables.signals.max(initial=0) + 1
        )
        features = np.where(tables.pins <= len(self.features), tables.pins, 0)
        shared_luts = (self.feature_luts[features] / reader_counts[tables.pins]).sum(axis=1)
        is_read = (tables.signals >= 0) & (reader_counts[tables.signals] > 0)
        return np.where(is_read, np.inf, tables.importances / (self.table_luts + shared_luts))

    def _update_loss_per_lut(self) -> float:
        ratios = self._compute_importances_per_lut()
        if len(valid := ratios[(ratios > 0) & (ratios < np.inf)]):
            self.loss_per_lut = float(np.quantile(valid, MARGINAL_QUANTILE))
        return self.loss_per_lut

    def _select_features(self, offered_count: int) -> Indices:
        """Return the constant, the used features, and a sample that favors the much used kinds."""
        used = np.union1d(self._get_used_features(), [0])
        sizes = np.bincount(self.kinds)
        rates = (np.bincount(self.kinds[used], minlength=len(sizes)) + 1) / (sizes + 10)
        keys = self.rng.exponential(size=len(self.kinds)) / rates[self.kinds]
        keys[used] = -1
        return np.argsort(keys, kind="stable")[: len(used) + offered_count]

    def _pack_features(self, features: Indices, signal_count: int, rows: slice) -> Bytes:
        columns, plane_count = self.pool.columns[:, rows], 8 * math.ceil(signal_count / 64)
        planes = np.zeros((plane_count, columns.shape[1]), np.uint8)
        for index, signal in enumerate(features.tolist()):
            if signal:
                bits = self.features[signal - 1].evaluate(columns).view(np.uint8)
                planes[index % plane_count] += bits * np.uint8(1 << index // plane_count)
        return planes

    def _create_state(self, scores: Singles, targets: Singles) -> LossState:
        outputs = np.float32(self.gain) * scores + self.offsets.astype(np.float32)[:, None]
        return create_loss_state(outputs, targets, classifier=self.pool.classifier)


def _check_initial_model(model: TableModel, pool: TablePool, *, two_levels: bool) -> None:
    if not two_levels and model.read_tables:
        raise BinsumError("initial has two levels of tables, but two_levels is false.")
    if unused := set().union(*(feature.inputs for feature in model.features)) - pool.used_inputs:
        raise BinsumError(f"initial reads input {min(unused)}, which is not in used_inputs.")
    if model.fields != pool.fields:
        raise BinsumError("initial has other input fields than the pool.")
    if len(model.offsets) != len(pool.targets):
        raise BinsumError(
            f"initial has {len(model.offsets)} outputs, but the pool has {len(pool.targets)}."
        )
    pin_count = max((len(table.pins) for table in model.tables), default=0)
    if pin_count > pool.costs.lut_size:
        raise BinsumError(
            f"initial has a table of {pin_count} pins, but lut_size={pool.costs.lut_size}."
        )
