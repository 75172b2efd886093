"""The interface that all engines share."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

from binsum.hdl.cost_model import Estimate
from binsum.hdl.interface import Interface
from binsum.hdl.names import check_module_name
from binsum.hdl.schedule import Schedule
from binsum.hdl.writers.verilog import write_verilog
from binsum.support.subprocess_call import call_in_subprocess

# Above this size, starting a process is quicker than freeing Amaranth's objects.
SUBPROCESS_MIN_LUTS = 5000


class Engine(ABC):
    """A design laid out as hardware. All engines of one design compute the same outputs.

    Constructing one plans its parts, but neither elaborates them nor runs Yosys.
    """

    schedule: Schedule
    ports: Interface  # With a placeholder for the module name.

    @property
    def latency(self) -> int:
        """The cycles from an input frame's last beat to its output's last beat, without stalls."""
        return self.ports.latency

    @property
    def interval(self) -> int:
        """The initiation interval: the cycles from one sample to the next, at full rate."""
        return self.ports.interval

    @property
    @abstractmethod
    def _estimate(self) -> Estimate: ...

    def estimate(self) -> Estimate:
        """Return the area that Yosys is expected to report."""
        return self._estimate

    @abstractmethod
    def component(self) -> Any:
        """Return a new Amaranth component with the streams ``input`` and ``output``."""

    def interface(self, name: str) -> Interface:
        check_module_name(name)
        return self.ports.model_copy(update={"module": name})

    def verilog(self, name: str) -> str:
        """Return self-contained Verilog-2005 whose top module ``name`` has AXI4-Stream ports."""
        write = partial(self._write_verilog, self.interface(name))
        return call_in_subprocess(write) if self.estimate().luts > SUBPROCESS_MIN_LUTS else write()

    def _write_verilog(self, interface: Interface) -> str:
        return write_verilog(self.component(), interface, self.schedule.family)
