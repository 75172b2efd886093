"""The elementwise functions between an integer sum and its quantized value, and their steps."""

from typing import NamedTuple

import numpy as np

from binsum.quant.design import Integers
from binsum.quant.graph.activations import Activation, Identity
from binsum.quant.graph.dual_graph import Floats
from binsum.quant.importers.merging import is_nondecreasing
from binsum.quant.methods.exact.tensors import PendingSums
from binsum.support.errors import BinsumError

# Folding scales together leaves relative errors below this, and what lies as near a tie is one.
RELATIVE_ERROR = 2.0**-46
# Zero points of about this size may have cancelled within an offset.
ZERO_POINT = 256
MAX_LEVELS, MAX_ENUMERATED_VALUES = 1 << 18, 1 << 22


class ChainLink(NamedTuple):
    """``activation(gains * x + offsets)``, with a gain and an offset for each channel."""

    gains: Floats
    offsets: Floats
    activation: Activation


class StepFunction(NamedTuple):
    """A step function on the integers from ``low`` to ``high``.

    It is ``values[k]`` for an integer that reaches ``k`` of the ascending ``levels``. ``slope`` is
    its mean slope, if it is a rounded linear function.
    """

    low: int
    high: int
    levels: Integers
    values: Integers
    slope: float


class ActivationChain(NamedTuple):
    """Channels that each apply ``links`` in order to a sum. ``noise`` bounds the offsets' error."""

    sums: PendingSums
    links: tuple[ChainLink, ...]
    noise: Floats

    @staticmethod
    def from_sums(sums: PendingSums, link: ChainLink) -> ActivationChain:
        cancelled = ZERO_POINT * link.gains * abs(sums.weights).sum(axis=0, dtype=float)
        return ActivationChain(sums, (link,), RELATIVE_ERROR * cancelled)

    @property
    def monotonic(self) -> bool:
        return all(is_nondecreasing(link.activation) for link in self.links)

    def append_link(self, channels: Integers, link: ChainLink) -> ActivationChain:
        """Return these ``channels``, with ``link`` applied to them."""
        links = [ChainLink(a[channels], b[channels], activation) for a, b, activation in self.links]
        noise = self.noise[channels]
        if isinstance(links[-1].activation, Identity):
            gains, offsets, _ = links.pop()
            noise = noise if links else noise * abs(link.gains)
            link = ChainLink(
                gains * link.gains, offsets * link.gains + link.offsets, link.activation
            )
        return ActivationChain(self.sums.select_channels(channels), (*links, link), noise)

    def make_increasing(self) -> ActivationChain:
        """Return the same values, with each sum negated for which the chain would decrease."""
        signs = np.where(np.prod([np.sign(link.gains) for link in self.links], axis=0) < 0, -1, 1)
        first, *others = self.links
        links = first._replace(gains=first.gains * signs), *others
        return ActivationChain(
            self.sums._replace(weights=self.sums.weights * signs), links, self.noise
        )

    def find_step_functions(self, lows: Integers, highs: Integers) -> list[StepFunction]:
        """Return each channel's step function. The chains must increase and end in integers."""
        find = self._find_steps_by_bisection if self.monotonic else self._find_steps_exhaustively
        slopes = np.prod([link.gains for link in self.links], axis=0).tolist()
        return [
            StepFunction(low, high, *find(channel, low, high), slopes[channel])
            for channel, (low, high) in enumerate(zip(lows.tolist(), highs.tolist(), strict=True))
        ]

    def _evaluate_channel(self, channel: int, sums: Integers) -> Integers:
        values, noise = sums.astype(float), self.noise[channel]
        for index, (gains, offsets, activation) in enumerate(self.links):
            gain, offset = gains[channel], offsets[channel]
            noise = noise * (abs(gain) if index else 1) + RELATIVE_ERROR * (
                abs(gain * values) + abs(offset)
            )
            values = gain * values + offset
            ties = np.rint(2 * values) / 2
            errors = abs(values - ties)
            # No rounding leaves an error far below the gain's last bit: the model means that one.
            tied = (errors <= noise) & (errors > RELATIVE_ERROR * abs(gain) / 2**14)
            values = activation.value(np.where(tied, ties, values))
        return values.astype(np.int64)

    def _find_steps_by_bisection(
        self, channel: int, low: int, high: int
    ) -> tuple[Integers, Integers]:
        first, last = self._evaluate_channel(channel, np.array([low, high])).tolist()
        if last - first > MAX_LEVELS:
            raise BinsumError(
                f"A quantizer of the model has more than {MAX_LEVELS:,} levels in use. Give it "
                "fewer bits, or leave out --exact."
            )
        values = np.arange(first, last + 1)
        below, above = np.full(last - first, low), np.full(last - first, high)
        for _ in range((high - low).bit_length()):
            middle = (below + above) >> 1
            reached = self._evaluate_channel(channel, middle) >= values[1:]
            below, above = np.where(reached, below, middle), np.where(reached, middle, above)
        return above, values

    def _find_steps_exhaustively(
        self, channel: int, low: int, high: int
    ) -> tuple[Integers, Integers]:
        if high - low > MAX_ENUMERATED_VALUES:
            raise BinsumError(
                "An activation that is not monotonic reads a sum of more than "
                f"{MAX_ENUMERATED_VALUES:,} values. Quantize the sum before it, or leave out "
                "--exact."
            )
        values = self._evaluate_channel(channel, np.arange(low, high + 1))
        changes = np.flatnonzero(np.diff(values)) + 1
        return low + changes, values[np.append(0, changes)]
