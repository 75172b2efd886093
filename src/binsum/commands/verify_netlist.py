"""``verify --netlist``: simulate a build's gate-level netlist against the reference."""

import numpy as np

from binsum import sim
from binsum.bitstream_records import BitstreamRecord, get_file_name, load_records
from binsum.boards.catalog import find_board
from binsum.boards.serial.host import run_on_board
from binsum.boards.serial.protocol import BITS_PER_CHARACTER, SHELL_MODULE
from binsum.boards.synthesis import synthesize_netlist
from binsum.build_directory import Build
from binsum.hdl.targets import get_target
from binsum.quant.design import Integers
from binsum.sim import Verdict
from binsum.sim.cells import append_cell_models
from binsum.sim.serial import simulate_board
from binsum.sim.stimulus import generate_coverage_rows, generate_range_rows
from binsum.support.cache import compute_digest
from binsum.support.errors import BinsumError
from binsum.support.progress import log_info, show_progress

# The cycle budget for all rows that go through a simulated shell, and the timeout for that many.
SHELL_CYCLES, SHELL_TIMEOUT_SECONDS = 200_000, 600
# The delimiters, header and checksums of one request and its response.
PACKET_OVERHEAD_BYTES = 24


def verify_netlist(
    build: Build, codes: Integers, *, family: str | None, four_state: bool, seed: int
) -> Verdict:
    """Simulate the netlist that Yosys synthesizes from the Verilog file, against the reference.

    If the directory has a bitstream of that file for ``family``, its netlist is used, and some rows
    also go through its serial shell. ``family`` defaults to that of the last bitstream.
    """
    verilog, interface = build.verilog, build.interface
    records = {
        find_board(record.board).family: record
        for record in load_records(build)
        if record.source == compute_digest(verilog)
    }
    get_target(family := family or [build.schedule.family, *records][-1])
    if record := records.get(family):
        netlist = _read_netlist(build, record)
        log_info(f"Verifying {record.netlist}, the netlist in {record.bitstream}.")
    else:
        with show_progress(f"Synthesizing for {family}"):
            netlist = synthesize_netlist(verilog, interface.module, family)
    netlist = append_cell_models(netlist, family)
    name = record.netlist if record else f"The {family} netlist of {build.verilog_path.name}"
    result = sim.verify_gates(
        build.design, netlist, interface, codes, name=name, seed=seed, four_state=four_state
    )
    if record:
        row_counts = result.rows | {"serial": _verify_shell(build, record, netlist, codes, seed)}
        result = result.model_copy(update={"rows": row_counts})
    return result


def _read_netlist(build: Build, record: BitstreamRecord) -> str:
    """Return the netlist of ``record``. It matches the bitstream only if neither was modified."""
    record_name = get_file_name(build, record.board, "json")
    if edited_files := build.list_edited_files([record.netlist, record.bitstream, record_name]):
        raise BinsumError(
            f"{build.path / edited_files[0]} has been edited or removed since it was built, so the "
            "bitstream cannot be verified. Run binsum build again."
        )
    return build.read_file(record.netlist).decode(errors="replace")


def _verify_shell(
    build: Build, record: BitstreamRecord, netlist: str, codes: Integers, seed: int
) -> int:
    """Send rows through the host driver and the shell's netlist, and return the row count.

    Rows around the bounds of any operating ranges precede ``codes``, which may be empty. Generated
    rows follow.
    """
    design, interface = build.design, build.interface
    cycles_per_bit = record.clock * 1e6 / record.baud
    byte_count = interface.input.frame_bytes + interface.output.frame_bytes + PACKET_OVERHEAD_BYTES
    cycles_per_row = BITS_PER_CHARACTER * cycles_per_bit * byte_count + interface.latency
    row_count = max(int(SHELL_CYCLES / cycles_per_row), 2)
    generated_rows = generate_coverage_rows(design, row_count, seed=seed)
    range_rows = generate_range_rows(design, 0, np.random.default_rng(seed))
    groups = [range_rows[: max(row_count // 2, 2)], codes[:row_count], generated_rows]
    rows = np.concatenate(groups)[:row_count]
    timeout = SHELL_TIMEOUT_SECONDS * max(cycles_per_row / SHELL_CYCLES, 1)
    with simulate_board(netlist, SHELL_MODULE, interface, cycles_per_bit) as port:
        try:
            outputs, flags = run_on_board(port, design, interface, rows, timeout=timeout)
            matches = (outputs == design.evaluate(rows)).all()
            matches &= (flags == design.is_out_of_range(rows)).all()
        except BinsumError:
            matches = False
    if not matches:
        raise BinsumError(
            f"{build.path / record.netlist} does not match the reference when simulated through "
            "its serial shell. Do not use its bitstream."
        )
    return len(rows)
