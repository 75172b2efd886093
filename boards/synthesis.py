"""Synthesis with Yosys: a design's gate-level netlist, its cell counts and its logic depth."""

import gzip
import json
import re
from collections import Counter
from dataclasses import asdict, dataclass
from graphlib import TopologicalSorter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from binsum.hdl.resources import Resources
from binsum.hdl.targets import DEFAULT_FAMILY, get_target
from binsum.hdl.targets.synthesis import SynthesisScript
from binsum.hdl.yosys import get_yosys_version, run_yosys
from binsum.support.cache import Cache, compute_digest
from binsum.support.errors import BinsumError

# Modules with keep_hierarchy are flattened after mapping, so that their cells are counted too.
_FLATTEN = ("setattr -mod -unset keep_hierarchy", "setattr -unset keep_hierarchy", "flatten")


@dataclass(frozen=True, kw_only=True)
class Area(Resources):
    """The cell counts of a module that Yosys version ``yosys`` synthesized for ``family``.

    ``luts`` includes inverters, LUTs used as memory, and the LUTs inside the carry cells of ECP5
    and Gowin. ``depth`` is the maximum number of cells on a path between ports and registers.
    """

    depth: int
    family: str
    yosys: str


def synthesize_area(verilog: str, top: str, family: str = DEFAULT_FAMILY) -> Area:
    """Count the cells of module ``top`` in the text ``verilog``. Results are cached by content."""
    return Area(**json.loads((_run_synthesis(verilog, top, family) / "area.json").read_bytes()))


def synthesize_netlist(verilog: str, top: str, family: str) -> str:
    """Return the cells that ``synthesize`` counts, as one module with the ports of ``top``."""
    path = _run_synthesis(verilog, top, family) / "gates.gz"
    return gzip.decompress(path.read_bytes()).decode()


def make_wrapper_script(top: str, family: str) -> list[str]:
    """Return the Yosys commands that map ``top``, with ``design.v`` as a black box."""
    return ["read_verilog -lib design.v", *_make_mapping_script(top, family)]


def make_link_script(top: str, output_name: str) -> list[str]:
    """Return the Yosys commands that replace that black box, and write nextpnr's input."""
    return [
        "read_verilog -overwrite design.v",
        *_FLATTEN,
        f"hierarchy -check -top {top}",
        "clean",
        # nextpnr would copy these into its log, and they hold the path of Yosys's installation.
        "setattr -unset src",
        f"write_json {output_name}",
    ]


def make_netlist_script(module: str) -> list[str]:
    """Return the Yosys commands that write the mapped ``module`` to ``gates.v``.

    A simulator is fastest on one-bit wires, and the names that Yosys derives are very long.
    """
    cleanup = ["splitnets", "opt_clean -purge", "rename -hide"]
    output = "write_verilog -noattr -selected gates.v"
    return [f"select {module}", *cleanup, output, "select -clear"]


def _make_mapping_script(top: str, family: str) -> list[str]:
    script = get_target(family).synthesis
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_$]*", top):
        raise BinsumError(f"{top!r} is not the name of a Verilog module.")
    return script.format_commands(top)


def _run_synthesis(verilog: str, top: str, family: str) -> Path:
    """Return the cache entry that holds ``area.json`` and ``gates.gz``."""
    script = get_target(family).synthesis
    commands = [
        "read_verilog -sv design.v",
        *_make_mapping_script(top, family),
        *_FLATTEN,
        f"json -o netlist.json {top}",
        *make_netlist_script(top),
    ]

    def fill_entry(entry: Path) -> None:
        with TemporaryDirectory() as name:
            scratch = Path(name)
            (scratch / "design.v").write_text(verilog, encoding="utf-8")
            run_yosys(commands, scratch)
            module = json.loads((scratch / "netlist.json").read_bytes())["modules"][top]
            (entry / "gates.gz").write_bytes(gzip.compress((scratch / "gates.v").read_bytes(), 3))
        cells = list(module["cells"].values())
        resources = script.count_resources(Counter(cell["type"] for cell in cells))
        depth = _compute_depth(cells, script)
        area = Area(**asdict(resources), depth=depth, family=family, yosys=get_yosys_version())
        (entry / "area.json").write_text(json.dumps(asdict(area)))

    key = compute_digest(verilog, get_yosys_version(), repr(script), *commands)
    return Cache("area").get_or_create(key, fill_entry)


def _compute_depth(cells: list[dict[str, Any]], script: SynthesisScript) -> int:
    """Return the maximum number of logic cells on one combinational path."""
    fan_in: dict[int, list[int]] = {}
    for cell in cells:
        if not script.is_logic(cell["type"]):
            continue
        directions, nets = cell["port_directions"], cell["connections"]
        inputs = [port for port in nets if directions[port] == "input"]
        for output in (port for port in nets if directions[port] == "output"):
            for bit_index, net in enumerate(nets[output]):
                slices = script.select_input_bits(cell["type"], output, bit_index, inputs)
                fan_in[net] = [bit for port, bits in slices.items() for bit in nets[port][bits]]
    depths: dict[int, int] = {}
    for net in TopologicalSorter(fan_in).static_order():
        input_depths = (depths[source] for source in fan_in.get(net, ()))
        depths[net] = (net in fan_in) + max(input_depths, default=0)
    return max(depths.values(), default=0)
