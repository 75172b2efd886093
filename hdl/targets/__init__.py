"""The supported FPGA families. To add one, write its ``Target`` and list it in ``TARGETS``."""

from binsum.hdl.targets import ecp5, gowin, ice40, xc7
from binsum.hdl.targets.target import Target
from binsum.support.errors import BinsumError

__all__ = ["DEFAULT_FAMILY", "TARGETS", "Target", "get_target"]

TARGETS = {target.name: target for target in (xc7.TARGET, ecp5.TARGET, ice40.TARGET, gowin.TARGET)}
DEFAULT_FAMILY = "xc7"


def get_target(family: str) -> Target:
    if family not in TARGETS:
        raise BinsumError(f"There is no family {family!r}. Choose from {', '.join(TARGETS)}.")
    return TARGETS[family]
