"""Cell counts: what a device provides, or what a circuit uses."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Resources:
    """LUTs as synthesis counts them, flip-flops, block RAMs and carry cells."""

    luts: int = 0
    flip_flops: int = 0
    rams: int = 0
    carries: int = 0

    def __add__(self, other: Resources) -> Resources:
        return Resources(
            self.luts + other.luts,
            self.flip_flops + other.flip_flops,
            self.rams + other.rams,
            self.carries + other.carries,
        )

    def compute_utilization(self, available: Resources) -> float:
        """Return the utilization of the scarcest resource: at most 1 if ``available`` suffices.

        Carry cells are not compared, since a device has one beside every LUT.
        """
        pairs = (
            (self.luts, available.luts),
            (self.flip_flops, available.flip_flops),
            (self.rams, available.rams),
        )
        return max((used + 1) / max(limit + 1, 0.5) for used, limit in pairs)

    def __str__(self) -> str:
        return f"{self.luts:,} LUTs, {self.flip_flops:,} flip-flops and {self.rams:,} block RAMs"
