"""An engine behind a rate limiter."""

from dataclasses import replace
from functools import cached_property

from binsum.hdl.cost_model import Estimate
from binsum.hdl.engine import Engine
from binsum.hdl.interface import Port
from binsum.hdl.rate_limiting.component import RateLimiter
from binsum.hdl.resources import Resources


class RateLimitedEngine(Engine):
    """``inner``, accepting a frame from ``port`` every ``interval`` cycles, with the same latency.

    If ``port`` differs from that of ``inner``, it has several beats and ``inner`` takes a sample in
    one. Registers then hold all beats but the last, and synthesis keeps at most ``read_bits`` of
    their bits.
    """

    def __init__(self, inner: Engine, port: Port, interval: int, *, read_bits: int = 0) -> None:
        self.inner, self.schedule, self.read_bits = inner, inner.schedule, read_bits
        interval = max(interval, port.beats, inner.interval)
        self.ports = inner.ports.model_copy(update={"input": port, "interval": interval})

    @cached_property
    def _estimate(self) -> Estimate:
        inner, beats = self.inner.estimate(), self.ports.input.beats
        counter_bits = (beats - 1).bit_length() + (self.interval - 1).bit_length()
        decoders = min(beats - 1, self.read_bits)
        limiter = Resources(
            luts=2 * counter_bits + decoders,
            carries=counter_bits // self.schedule.target.carry.cell_positions,
            flip_flops=counter_bits + self.read_bits * (beats - 1) // beats,
        )
        return replace(
            inner,
            **vars(inner + limiter),
            by_node=inner.by_node | {None: inner.by_node.get(None, Resources()) + limiter},
            by_kind=inner.by_kind | {"pacing": limiter},
        )

    def component(self) -> RateLimiter:
        return RateLimiter(self.inner, self.ports)
