"""Module names that every tool accepts."""

import re
import unicodedata
from functools import cache

from binsum.hdl.targets import TARGETS
from binsum.hdl.targets.libraries import read_module_names
from binsum.support.errors import BinsumError

MAX_NAME_LENGTH = 100

# Many tools read a .v file as SystemVerilog, so its keywords count too.
_KEYWORDS = """
accept_on alias always always_comb always_ff always_latch and assert assign assume automatic before
begin bind bins binsof bit bool break buf bufif0 bufif1 byte case casex casez cell chandle checker
class clocking cmos config const constraint context continue cover covergroup coverpoint cross
deassign default defparam design disable dist do edge else end endcase endchecker endclass
endclocking endconfig endfunction endgenerate endgroup endinterface endmodule endpackage
endprimitive endprogram endproperty endsequence endspecify endtable endtask enum event eventually
expect export extends extern final first_match for force foreach forever fork forkjoin function
generate genvar global highz0 highz1 if iff ifnone ignore_bins illegal_bins implements implies
import incdir include initial inout input inside instance int integer interconnect interface
intersect join join_any join_none large let liblist library local localparam logic longint
macromodule mailbox matches medium modport module nand negedge nettype new nexttime nmos nor
noshowcancelled not notif0 notif1 null or output package packed parameter pmos posedge primitive
priority process program property protected pull0 pull1 pulldown pullup pulsestyle_ondetect
pulsestyle_onevent pure rand randc randcase randsequence rcmos real realtime ref reg reject_on
release repeat restrict return rnmos rpmos rtran rtranif0 rtranif1 s_always s_eventually s_nexttime
s_until s_until_with scalared semaphore sequence shortint shortreal showcancelled signed small soft
solve specify specparam static std string strong strong0 strong1 struct super supply0 supply1
sync_accept_on sync_reject_on table tagged task this throughout time timeprecision timeunit tran
tranif0 tranif1 tri tri0 tri1 triand trior trireg type typedef union unique unique0 unsigned until
until_with untyped use uwire var vectored virtual void wait wait_order wand weak weak0 weak1 while
wildcard wire with within wone wor wreal xnor xor
"""
_KEYWORD_SET = frozenset(_KEYWORDS.split())
# Verilator rejects a top module with the name of one of its own signals, or of Verilator's root.
# The generator's other signals start with an underscore.
_SIGNAL_NAME = re.compile(
    r"clk|rst|scores|frame_error|[sm]_axis_t(data|valid|ready|last)|m_axis_tuser|TOP"
)


def check_module_name(name: str) -> None:
    """Raise a ``BinsumError`` unless ``name`` can name the top module."""
    if name == (legal_name := make_module_name(name)):
        return
    cause = _describe_conflict(name) or (
        f"it must be up to {MAX_NAME_LENGTH} letters and digits, with single underscores between "
        "them and a letter first"
    )
    raise BinsumError(f"{name!r} cannot name a module: {cause}. Try {legal_name!r}.")


def make_module_name(stem: str) -> str:
    """Return a legal module name that resembles ``stem``, and equals it if ``stem`` is legal.

    No legal name has two consecutive underscores. The modules that binsum puts around a design
    (the board shell, the testbench) and into it all have them, and so never collide with it.
    """
    ascii_stem = unicodedata.normalize("NFKD", stem).encode("ascii", "ignore").decode()
    name = "_".join(re.findall(r"[A-Za-z0-9]+", ascii_stem))
    if not name[:1].isalpha() or _describe_conflict(name):
        name = f"net_{name}"
    return name[:MAX_NAME_LENGTH].rstrip("_")


def _describe_conflict(name: str) -> str | None:
    if name in _KEYWORD_SET:
        return "it is a Verilog keyword"
    if _SIGNAL_NAME.fullmatch(name):
        return "it is the name of a signal"
    if name in _get_library_modules():
        return "it is the name of a cell in an FPGA family's library"
    return None


@cache
def _get_library_modules() -> frozenset[str]:
    """Return the modules of all families, since a build can be synthesized for any of them."""
    libraries = (target.library for target in TARGETS.values())
    return read_module_names(name for library in libraries for name in library.directories)
