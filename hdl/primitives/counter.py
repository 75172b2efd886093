"""A modulo counter."""

from dataclasses import dataclass

from amaranth.hdl import Module, Mux, Signal, Value

from binsum.hdl.resources import Resources
from binsum.hdl.targets import Target


@dataclass(frozen=True)
class ModuloCounter:
    """Counts enabled cycles modulo ``length``."""

    length: int

    @property
    def width(self) -> int:
        return (self.length - 1).bit_length()

    def estimate_resources(self, target: Target) -> Resources:
        width, carry = self.width, target.carry
        if width < carry.min_width:
            return Resources(luts=width + bool(width), flip_flops=width)
        luts = round(width * target.costs.counter_bit) + 1
        return Resources(luts, width, carries=carry.count_cells(width))

    def emit_logic(
        self,
        m: Module,
        register: Signal,
        enable: Value,
        *,
        wrap: Value | None = None,
        restart: Value | None = None,
    ) -> None:
        """Make ``register`` count in ``m``.

        ``wrap`` replaces the comparison with ``length - 1``, where the caller already has that
        signal. ``restart`` loads the register's initial value, even without ``enable``.
        """
        if not len(register):
            return
        if wrap is None and self.length != 1 << len(register):
            wrap = register == self.length - 1
        following = register + 1 if wrap is None else Mux(wrap, 0, register + 1)
        following = Mux(enable, following[: len(register)], register)
        if restart is not None:
            following = Mux(restart, register.init, following)
        m.d.sync += register.eq(following)
