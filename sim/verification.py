"""Verification by simulation: a bit-exact comparison of a Verilog file with the reference."""

from collections.abc import Callable, Mapping
from hashlib import sha256
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from binsum.hdl.interface import Bytes, Interface, Port, Slot
from binsum.quant.design import Design, Integers
from binsum.quant.design.encoding import get_code_dtype
from binsum.quant.design.ports import Record
from binsum.sim.harness import Harness
from binsum.sim.simulation import run_stream_driver, run_testbench
from binsum.sim.stimulus import RowGroups, generate_row_groups, sample_row_group
from binsum.support.errors import BinsumError
from binsum.support.progress import show_progress

# The cycle budget of each row group, if the initiation interval is more than 1.
TESTBENCH_CYCLES, STREAM_CYCLES, NETLIST_CYCLES = 2000, 2_000_000, 200_000
NETLIST_BORDER_CYCLES = 1_000_000
# The maximum row count of each group in the testbench, if the initiation interval is 1.
TESTBENCH_ROWS = 20_000
# In RTL the scores are compared directly, so border rows only have to exercise the argmax.
MAX_RTL_BORDER_ROWS = 500
# The byte in which the simulators record m_axis_tuser.
FLAG_PORT = Port(width=8, fields=(Slot(name="out_of_range", bits=1, signed=False, lsb=0),))


class Verdict(Record):
    """The extent of a passed verification, and the digests of the files that it applies to.

    ``rows`` has the row count of each group. ``dropped`` counts the frames that were sent with a
    wrong length, and that ``frame_error`` reported.
    """

    verilog_sha256: str
    design_sha256: str
    simulator: str
    seed: int
    rows: dict[str, int]
    cycles: int
    resets: int
    dropped: int = 0

    @property
    def vectors(self) -> int:
        """The total number of test vectors, which are the rows of all groups."""
        return sum(self.rows.values())

    def covers(self, design: Design, verilog: bytes) -> bool:
        """Return whether this is the result for ``design`` and the file content ``verilog``."""
        return (self.design_sha256, self.verilog_sha256) == compute_digests(design, verilog)


def verify(
    design: Design,
    verilog: str | Path,
    interface: Interface,
    codes: ArrayLike = (),
    *,
    seed: int = 0,
    random_rows: int = 2000,
    four_state: bool = False,
) -> Verdict:
    """Check by simulation that the file ``verilog`` computes ``design`` and obeys ``interface``.

    The stimulus is ``codes``, which are zero or more real rows as port integers, and rows that are
    generated from the design: up to ``random_rows`` in each random group. With ``four_state``,
    Icarus Verilog replaces Verilator; it detects X and Z, and is much slower on a large design.
    Any failure raises ``BinsumError``.
    """
    harness = Harness.from_file(verilog, interface)
    border_row_count = min(random_rows, MAX_RTL_BORDER_ROWS)
    groups = _prepare_stimulus(design, interface, codes, random_rows, border_row_count, seed)
    cycle_budgets = dict.fromkeys(groups, STREAM_CYCLES)
    for name in groups.keys() & {"real", "lookup"}:
        cycle_budgets[name] = len(groups[name]) * interface.interval
    return _verify_harness(design, harness, groups, cycle_budgets, seed=seed, four_state=four_state)


def verify_gates(
    design: Design,
    gates: str,
    interface: Interface,
    codes: ArrayLike = (),
    *,
    name: str,
    seed: int = 0,
    random_rows: int = 2000,
    four_state: bool = False,
) -> Verdict:
    """Like ``verify``, for the text ``gates`` of a netlist and its cell models.

    Error messages call it ``name``. A netlist has no ``scores`` signal, so a classifier gets more
    border rows, at which a small error in a score changes the class.
    """
    border_row_count = min(random_rows, _count_rows(NETLIST_BORDER_CYCLES, interface))
    groups = _prepare_stimulus(design, interface, codes, random_rows, border_row_count, seed)
    cycle_budgets = dict.fromkeys(groups, NETLIST_CYCLES)
    cycle_budgets |= dict.fromkeys(("border", "range", "lookup"), NETLIST_BORDER_CYCLES)
    harness = Harness(
        Path(name),
        gates.encode(),
        interface.model_copy(update={"score_signal": None}),
        hint="Do not use it. If the Verilog file passes and no file was edited, the error is in "
        "synthesis: try another version of pyosys.",
    )
    return _verify_harness(design, harness, groups, cycle_budgets, seed=seed, four_state=four_state)


def _prepare_stimulus(
    design: Design,
    interface: Interface,
    codes: ArrayLike,
    random_rows: int,
    border_row_count: int,
    seed: int,
) -> RowGroups:
    if not interface.matches_design(design):
        raise BinsumError("The interface does not describe this design. Compile the model again.")
    for parameter, value in (("random_rows", random_rows), ("seed", seed)):
        if value < 0:
            raise BinsumError(f"{parameter}={value} is negative; set it to 0 or more.")
    real_rows = np.asarray(codes)
    if real_rows.shape[:1] == (0,):
        real_rows = np.empty((0, len(design.inputs)), np.int64)
    # These calls reject a wrong shape, type or value before other rows are derived from it.
    design.scores(real_rows[:1] if real_rows.ndim == 2 else real_rows)
    interface.input.pack([real_rows.min(axis=0, initial=0), real_rows.max(axis=0, initial=0)])
    with show_progress("Generating test rows"):
        return generate_row_groups(
            design, real_rows, row_count=random_rows, border_row_count=border_row_count, seed=seed
        )


def _verify_harness(
    design: Design,
    harness: Harness,
    groups: RowGroups,
    cycle_budgets: Mapping[str, int],
    *,
    seed: int,
    four_state: bool,
) -> Verdict:
    """Run the testbench on a sample of ``groups``, and the faster stream driver on more rows."""
    interface = harness.interface
    testbench_cycles = TESTBENCH_ROWS if interface.interval == 1 else TESTBENCH_CYCLES
    sample = _sample_groups(groups, dict.fromkeys(groups, testbench_cycles), interface)
    frames = np.concatenate([interface.input.pack(rows) for rows in sample.values()])
    result = run_testbench(harness, frames, seed=seed, four_state=four_state)
    if result.violation:
        row = _describe_row(sample, len(result.outputs))
        raise harness.make_error(f"fails in cycle {result.cycles}, at {row}: {result.violation}")
    if len(result.outputs) < len(frames):
        raise harness.make_error(f"output only {len(result.outputs)} of {len(frames)} frames")
    if _get_row_counts(sample) == _get_row_counts(groups) or four_state:
        groups = sample
    else:
        groups = _sample_groups(groups, cycle_budgets, interface)
        # The narrowest type: a few int64 rows must not widen a million others.
        dtype = get_code_dtype(design.inputs)
        codes = np.concatenate(list(groups.values()), dtype=dtype, casting="unsafe")
        _check_outputs(design, harness, groups, run_stream_driver(harness, codes))
    _check_outputs(design, harness, sample, result.outputs)
    design_sha256, verilog_sha256 = compute_digests(design, harness.source)
    return Verdict(
        verilog_sha256=verilog_sha256,
        design_sha256=design_sha256,
        simulator=result.simulator,
        seed=seed,
        rows=_get_row_counts(groups),
        cycles=result.cycles,
        resets=result.resets,
        dropped=result.dropped,
    )


def _count_rows(cycle_budget: int, interface: Interface) -> int:
    """Return the number of rows that take ``cycle_budget`` cycles, but at least 2."""
    return max(cycle_budget // interface.interval, 2)


def _sample_groups(
    groups: RowGroups, cycle_budgets: Mapping[str, int], interface: Interface
) -> RowGroups:
    return {
        name: sample_row_group(name, rows, _count_rows(cycle_budgets[name], interface))
        for name, rows in groups.items()
    }


def _get_row_counts(groups: RowGroups) -> dict[str, int]:
    return {name: len(rows) for name, rows in groups.items()}


def _check_outputs(design: Design, harness: Harness, groups: RowGroups, outputs: Bytes) -> None:
    interface = harness.interface
    starts = np.cumsum([interface.output.frame_bytes, harness.score_bytes])
    data, scores, flags = np.split(outputs, starts, axis=1)
    signals: list[tuple[str, Port, Callable[[Integers], ArrayLike], Bytes]]
    signals = [("m_axis_tdata", interface.output, design.evaluate, data)]
    if interface.score_signal:
        signals.append(("scores", interface.score_signal, design.scores, scores))
    if interface.out_of_range:
        signals.append(
            ("m_axis_tuser", FLAG_PORT, lambda rows: design.is_out_of_range(rows)[:, None], flags)
        )
    for signal, port, reference, actual in signals:
        expected = np.concatenate([port.pack(reference(rows)) for rows in groups.values()])
        expected = np.resize(expected, actual.shape)
        if mismatch := _describe_mismatch(signal, port, expected, actual, groups):
            raise harness.make_error(mismatch)


def _describe_mismatch(
    signal: str, port: Port, expected: Bytes, actual: Bytes, groups: RowGroups
) -> str | None:
    """Describe the first frame of ``actual`` that differs from ``expected``, if there is one."""
    mismatches = np.flatnonzero((actual != expected).any(axis=1))
    if not len(mismatches):
        return None
    first = mismatches[0]
    actual_row, expected_row = port.unpack(np.stack([actual[first], expected[first]]))
    details = (
        f"the output {field.name!r} in {signal} is {value}, and the reference gives {reference}"
        for field, value, reference in zip(port.fields, actual_row, expected_row, strict=True)
        if value != reference
    )
    detail = next(details, f"the unused bits of {signal} are not zero")
    row_count = sum(map(len, groups.values()))
    # The testbench sends some rows twice.
    mismatch_count = len(np.unique(mismatches % row_count))
    return (
        f"differs from the reference on {mismatch_count:,} of {row_count:,} rows. First at "
        f"{_describe_row(groups, first)}: {detail}"
    )


def _describe_row(groups: RowGroups, frame_index: int) -> str:
    """Return the group and the 1-based row number that belong to an output frame."""
    starts = np.cumsum([0, *map(len, groups.values())])
    row_index = frame_index % starts[-1]
    group_index = np.searchsorted(starts, row_index, side="right") - 1
    return f"{list(groups)[group_index]} row {row_index - starts[group_index] + 1}"


def compute_digests(design: Design, verilog: bytes) -> tuple[str, str]:
    return sha256(design.model_dump_json().encode()).hexdigest(), sha256(verilog).hexdigest()
