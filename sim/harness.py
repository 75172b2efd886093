"""The test harness: a fixed top module around a Verilog file, for every simulator."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from binsum.hdl.interface import Interface
from binsum.support.errors import BinsumError

# No generated module's name has a double underscore.
TOP_MODULE = "binsum__harness"
SOURCE_FILES = ("harness.v", "design.v")
MAX_LOG_LINES = 8


def read_resource(name: str) -> bytes:
    """Return the content of this package's file ``name``."""
    return Path(__file__).with_name(name).read_bytes()


@dataclass(frozen=True)
class Harness:
    """A design under test. Errors name its ``path`` and end with ``hint``.

    The file is read once, so that all steps see the same ``source`` even if it is being edited.
    """

    path: Path
    source: bytes
    interface: Interface
    hint: str = "If it was edited or is stale, compile the model again."

    @classmethod
    def from_file(cls, verilog: str | Path, interface: Interface) -> Self:
        try:
            return cls(Path(verilog), Path(verilog).read_bytes(), interface)
        except OSError as error:
            raise BinsumError(f"Cannot read {verilog}: {error.strerror}.") from None

    @property
    def timeout_cycles(self) -> int:
        """The number of cycles without an output after which the design counts as hung."""
        return 4 * (self.interface.latency + self.interface.interval) + 64

    @property
    def score_bytes(self) -> int:
        """The size of ``scores``, which is recorded after the beats of each output frame."""
        return self.interface.score_signal.frame_bytes if self.interface.score_signal else 0

    @property
    def output_bytes(self) -> int:
        """The size of one recorded output frame, followed by ``scores`` and the flag."""
        return self.interface.output.frame_bytes + self.score_bytes + self.interface.flag_bytes

    @property
    def defines(self) -> list[str]:
        interface = self.interface
        return [
            f"-DMODULE={interface.module}",
            f"-DINPUT_BITS={interface.input.width}",
            f"-DOUTPUT_BITS={interface.output.width}",
            f"-DSCORE_BITS={8 * self.score_bytes or interface.output.width}",
            f"-DSCORES={'dut.scores' if interface.score_signal else 'm_axis_tdata'}",
            *["-DFRAMED"] * (interface.input.beats > 1),
            *["-DFLAGGED"] * interface.flag_bytes,
        ]

    def read_sources(self) -> dict[str, bytes]:
        """Return the ``SOURCE_FILES``. Fixed names keep ``path`` out of commands and the cache."""
        return {"harness.v": read_resource("harness.v"), "design.v": self.source}

    def make_compile_error(self, log: str) -> BinsumError:
        """Return the error for the ``log`` of a simulator that rejected the sources."""
        offsets = {name: log.index(f"{name}:") for name in SOURCE_FILES if f"{name}:" in log}
        problem = (
            f"does not have the module {self.interface.module} with the ports and signals that "
            "its interface states"
            if min(offsets, key=offsets.__getitem__, default=None) == "harness.v"
            else "does not compile"
        )
        return self.make_error(problem, log)

    def make_error(self, problem: str, log: str = "") -> BinsumError:
        """Return the error for a ``problem`` of the file, with the first lines of ``log``."""
        lines = log.replace("design.v:", f"{self.path.name}:").splitlines()[:MAX_LOG_LINES]
        return BinsumError(
            f"{self.path} {problem}. {self.hint}" + "".join(f"\n  {line[:200]}" for line in lines)
        )
