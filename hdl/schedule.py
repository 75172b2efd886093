"""The parameters of a layout. All schedules of one design give the same outputs."""

import math
from dataclasses import dataclass

from binsum.hdl.interface import Port, make_input_port
from binsum.hdl.targets import DEFAULT_FAMILY, Target, get_target
from binsum.quant.design import Design
from binsum.support.errors import BinsumError

MAX_STAGES = 1000
MAX_INTERVAL = 1 << 24
MAX_PORT_BITS = 65528  # Amaranth numbers the bits of all a module's inputs in 16 bits.


@dataclass(frozen=True)
class Schedule:
    """Everything that determines how a design is laid out.

    The latency is exactly ``stages`` cycles, or else enough for ``clock`` MHz. With an ``interval``
    above 1, one sample is accepted every ``interval`` cycles, and the design is folded if that
    makes it smaller or if ``fold`` is true. ``input`` pins the position of every input field,
    but not its range. ``trials`` is the number of compressor trees tried for each unrolled sum, and
    ``sharing`` enables common-subexpression elimination among those sums.
    """

    family: str = DEFAULT_FAMILY
    stages: int | None = None
    clock: float = 100.0
    interval: int = 1
    input: Port | None = None
    trials: int = 500
    sharing: bool = True
    fold: bool | None = None

    def __post_init__(self) -> None:
        get_target(self.family)
        if self.stages is not None and not 0 <= self.stages <= MAX_STAGES:
            raise BinsumError(f"stages must be from 0 to {MAX_STAGES}, not {self.stages}.")
        if not 0 < self.clock < math.inf:
            raise BinsumError(f"clock must be a positive number of MHz, not {self.clock}.")
        if not 1 <= self.interval <= MAX_INTERVAL:
            raise BinsumError(
                f"interval must be from 1 to {MAX_INTERVAL:,} cycles, not {self.interval:,}."
            )
        if self.stages is not None and self.interval > 1:
            raise BinsumError(
                f"stages={self.stages} conflicts with interval={self.interval}: the latency of a "
                "folded design follows from its interval. Leave out --stages or --interval."
            )
        if self.stages == 0 and self.input and self.input.beats > 1:
            raise BinsumError(
                f"input.beats={self.input.beats} needs registers, and --stages 0 allows none."
            )
        if self.fold and self.interval == 1:
            raise BinsumError("fold=True needs an interval above 1.")
        if self.input and 1 < self.interval < self.input.beats:
            raise BinsumError(
                f"interval={self.interval} is less than input.beats={self.input.beats}; set "
                f"--interval to at least {self.input.beats}."
            )

    @property
    def target(self) -> Target:
        return get_target(self.family)

    def get_pinned_port(self, design: Design) -> Port | None:
        """Return ``input``, if any, with the operating ranges of ``design``."""
        if self.input is None:
            return None
        formats = [
            [(field.bits, field.signed, field.scale, field.offset) for field in fields]
            for fields in (self.input.fields, design.inputs)
        ]
        if formats[0] != formats[1]:
            raise BinsumError(
                "Schedule.input does not have the formats of the design's own input fields. Pin "
                "the port of a design with the same inputs."
            )
        return self.input.copy_ranges(design.inputs)

    def get_input_port(self, design: Design) -> Port:
        """Return the pinned input port, or else the narrowest one that sustains the interval."""
        unrolled = make_input_port(design)
        if pinned := self.get_pinned_port(design):
            return pinned
        if pixels := design.pixels:
            return unrolled.spread_over_beats(pixels.table.shape[1], pixels.inputs)
        return (
            unrolled.spread_over_beats(-(-len(design.inputs) // self.interval))
            if self.interval > 1
            else unrolled
        )
