"""One module per FPGA family, named after the family, that defines its ``FLOW``."""

from importlib import import_module
from pkgutil import iter_modules

from binsum.boards.flows.flow import Flow
from binsum.support.errors import BinsumError


def get_flow(family: str) -> Flow:
    """Return the bitstream flow of ``family``."""
    families = sorted({module.name for module in iter_modules(__path__)} - {"flow"})
    if family not in families:
        raise BinsumError(
            f"There is no bitstream flow for family={family!r}. Supported: {', '.join(families)}."
        )
    flow: Flow = import_module(f"{__name__}.{family}").FLOW
    return flow
