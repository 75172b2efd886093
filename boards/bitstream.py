"""Build a board's bitstream from a design's Verilog.

The design is synthesized alone, exactly as for its area report, and nothing is optimized across its
ports. So the placed netlist can be simulated through those ports, and Fmax holds for the design at
full throughput, although the shell feeds it slowly.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from binsum.boards import routing, synthesis
from binsum.boards.flows import get_flow
from binsum.boards.platforms import TOP_MODULE, BoardConfiguration, generate_build_files
from binsum.boards.routing import RoutingResult
from binsum.boards.serial.protocol import SHELL_MODULE
from binsum.boards.serial.shell import generate_shell_verilog
from binsum.hdl.interface import Interface
from binsum.hdl.yosys import get_yosys_version, run_yosys
from binsum.support.cache import Cache, compute_digest
from binsum.support.errors import BinsumError
from binsum.support.progress import show_progress

# Another placement seed gains a few percent at best, so only a near miss is retried.
MAX_PLACEMENTS, MIN_RETRY_FMAX_RATIO = 3, 0.93


@dataclass(frozen=True, kw_only=True)
class Bitstream:
    """A packed bitstream. ``netlist`` holds the shell and the design as they were placed."""

    content: bytes
    netlist: str
    routing_result: RoutingResult
    log_path: Path


def build_bitstream(
    configuration: BoardConfiguration, verilog: str, interface: Interface, identity: bytes
) -> Bitstream:
    """Return a bitstream that meets timing at the clock of ``configuration``."""
    clock_mhz, failures = configuration.clock.frequency, []
    for seed in range(1, MAX_PLACEMENTS + 1):
        bitstream = _build_with_seed(configuration, verilog, interface, identity, seed=seed)
        result = bitstream.routing_result
        if result.fmax >= clock_mhz and result.meets_hold:
            return bitstream
        failures.append(bitstream)
        if result.fmax < MIN_RETRY_FMAX_RATIO * clock_mhz:
            break
    best = max(failures, key=lambda failure: failure.routing_result.fmax)
    fmax = best.routing_result.fmax
    cause = (
        f"Fmax is {fmax:.1f} MHz, below the clock of {clock_mhz:g} MHz. Build with a lower "
        f"--clock, or deepen the pipeline: compile with --clock {1.2 * clock_mhz**2 / fmax:.0f} "
        f"and build with --clock {clock_mhz:g}"
        if fmax < clock_mhz
        else "a path violates its hold time. Compile with another --seed"
    )
    raise BinsumError(
        f"Timing is not met on {configuration.board.name}: {cause}. The timing report is in "
        f"{best.log_path}."
    )


def _build_with_seed(
    configuration: BoardConfiguration,
    verilog: str,
    interface: Interface,
    identity: bytes,
    *,
    seed: int,
) -> Bitstream:
    family, clock_mhz = configuration.board.family, configuration.clock.frequency
    flow, files = get_flow(family), generate_build_files(configuration)
    commands = json.loads(files[f"build_{TOP_MODULE}.json"])["commands"]
    _, router, packer = map(flow.translate_command, commands)
    versions = [
        get_yosys_version(),
        *(routing.get_tool_version(tool[0]) for tool in (router, packer)),
    ]
    files["shell.v"] = generate_shell_verilog(interface, identity, clock_mhz, configuration.baud)
    with show_progress(f"Synthesizing for {family}"):
        files["design.v"] = synthesis.synthesize_netlist(verilog, interface.module, family)
        lut_count = synthesis.synthesize_area(verilog, interface.module, family).luts
    if lut_count > flow.static_placer_luts:
        router += ["--placer", "static"]
    script = [
        "read_verilog shell.v",
        f"read_rtlil {TOP_MODULE}.il",
        f"setattr -mod -set keep_hierarchy 1 {SHELL_MODULE}",
        *synthesis.make_wrapper_script(TOP_MODULE, family),
        *synthesis.make_netlist_script(SHELL_MODULE),
        *synthesis.make_link_script(TOP_MODULE, router[router.index("--json") + 1]),
    ]

    def fill_entry(entry: Path) -> None:
        with TemporaryDirectory(dir=entry) as name:
            scratch = Path(name)
            for file_name, text in files.items():
                (scratch / file_name).write_text(text, encoding="utf-8")
            with show_progress(f"Placing and routing for {clock_mhz:g} MHz"):
                run_yosys(script, scratch)
                result = routing.place_and_route(
                    router, scratch, cell_labels=flow.cell_labels, clock_mhz=clock_mhz, seed=seed
                )
                routing.pack_bitstream(packer, scratch)
            (entry / "routed.json").write_text(result.model_dump_json())
            shutil.move(scratch / f"{TOP_MODULE}.{flow.bitstream_suffix}", entry / "bitstream")
            for file_name in ("gates.v", routing.LOG_FILE):
                shutil.move(scratch / file_name, entry)

    # The baud rate is in shell.v, and the pins are in the constraints file.
    key = compute_digest(str(seed), *versions, *script, *router, *packer, *files.values())
    entry = Cache("bitstreams").get_or_create(key, fill_entry)
    return Bitstream(
        content=(entry / "bitstream").read_bytes(),
        netlist=(entry / "gates.v").read_text(encoding="utf-8") + files["design.v"],
        routing_result=RoutingResult.model_validate_json((entry / "routed.json").read_bytes()),
        log_path=entry / routing.LOG_FILE,
    )
