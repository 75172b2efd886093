"""A dense layer on an image, accumulated as the positions arrive.

Each position is presented for a few *time slots*. In a time slot, each of a neuron's *lanes* takes
one addend: a ROM gives its channel, its shift and its sign.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from binsum.hdl.mapping.arithmetic import ArithmeticBuilder
from binsum.hdl.mapping.words import PendingSum, Word
from binsum.hdl.netlist.cells import BooleanFunction, Cell
from binsum.hdl.netlist.logic import FALSE, build_mux, combine_functions
from binsum.hdl.schedule import Schedule
from binsum.hdl.streaming.area import estimate_reduction
from binsum.hdl.streaming.parts import Reduction
from binsum.hdl.streaming.stages import Serializer
from binsum.hdl.targets import Target
from binsum.quant.design import FLAT, Bounds, Design, Integers, Requantize, Sum, Window
from binsum.quant.design.digits import to_signed_digits


class LaneAddend(NamedTuple):
    """``digit``, a signed power of two, times a position's channel without its low bits."""

    position: int
    channel: int
    dropped_bits: int
    digit: int


class DenseLayer(NamedTuple):
    """Some neurons of a sum, as addends from the tensor ``image`` and offsets."""

    image: int
    addends: dict[int, list[LaneAddend]]
    offsets: dict[int, int]


def find_dense_layer(design: Design, index: int, neurons: Sequence[int]) -> DenseLayer | None:
    """Return node ``index`` as a layer, if it sums one whole window with at most a truncation."""
    node = design.nodes[index]
    if not isinstance(node, Sum) or design.grids[index + 1] != FLAT:
        return None
    tensor = node.sources[0]
    origins = {k: (k, 0) for neuron in neurons for k in node.neurons[neuron].compute_weights()}
    while isinstance(window := design.nodes[tensor - 1], Requantize):
        requantize, before = window, design.bounds[window.sources[0]]
        for key, (channel, dropped_bits) in origins.items():
            origin, shift = requantize.channels[channel], requantize.shifts[channel]
            if design.bounds[tensor][channel] != tuple(end >> shift for end in before[origin]):
                return None
            origins[key] = (origin, dropped_bits + shift)
        tensor = requantize.sources[0]
    if not isinstance(window, Window):
        return None
    layer = DenseLayer(window.sources[0], {}, {})
    positions = window.geometry.tap_positions[:, 0].tolist()
    for neuron in neurons:
        addends: list[LaneAddend] = []
        offset = node.neurons[neuron].offset
        for key, weight in node.neurons[neuron].compute_weights().items():
            window_channel, dropped_bits = origins[key]
            position = positions[window.taps[window_channel]]
            channel = window.channels[window_channel]
            low, high = design.bounds[layer.image][channel]
            if position < 0:
                offset += weight * (window.padding[channel] >> dropped_bits)
            elif low >> dropped_bits == high >> dropped_bits:
                offset += weight * (low >> dropped_bits)
            else:
                addends += (
                    LaneAddend(position, channel, dropped_bits, d) for d in to_signed_digits(weight)
                )
        layer.addends[neuron], layer.offsets[neuron] = addends, offset
    return layer if all(layer.addends.values()) else None


def allocate_time_slots(layer: DenseLayer, positions: int, max_slots: int) -> Integers:
    """Return each position's time slots: ``max_slots`` at most in all, with the fewest lanes."""
    counts = [
        np.bincount([addend.position for addend in addends], minlength=positions)
        for addends in layer.addends.values()
    ]
    busiest = np.max(counts, axis=0)
    lanes = -(-busiest.sum() // max_slots)
    while (time_slots := -(-busiest // lanes)).sum() > max_slots:
        lanes += 1
    return np.asarray(time_slots, np.int64)


def estimate_unrolled_cost(layer: DenseLayer, words: dict[int, Word], target: Target) -> float:
    """Return the layer's cost in LUTs if unrolled, with a register for each value that it reads."""
    addends = [addend for addends in layer.addends.values() for addend in addends]
    added = sum(max(len(words[addend.channel].bits) - addend.dropped_bits, 1) for addend in addends)
    held = sum(len(words[channel].bits) for _, channel in {addend[:2] for addend in addends})
    return added * target.costs.addend_bit + held * target.costs.flip_flop


def estimate_lane_cost(
    serializer: Serializer,
    cells: Sequence[Cell],
    reductions: Sequence[Reduction],
    schedule: Schedule,
) -> float:
    """Return the layer's cost in LUTs if built from lanes, whose logic is ``cells``."""
    target = schedule.target
    weights = target.memories.map_rom(serializer.min_period, len(serializer.columns))
    depth = int(np.count_nonzero(serializer.time_slots))
    fifo = target.memories.map_ram(depth, len(serializer.values.wires))
    logic = sum(len(cell.outputs) for cell in cells)
    logic += sum(estimate_reduction(target, reduction).luts for reduction in reductions)
    return logic + target.weigh_resources(weights.resources + fifo.resources)


class LaneBuilder:
    """Builds lanes on ``words``: the two's complement channels that enter ``serializer``."""

    def __init__(
        self, serializer: Serializer, words: dict[int, Word], arithmetic: ArithmeticBuilder
    ) -> None:
        self.serializer, self.arithmetic, self.netlist = serializer, arithmetic, arithmetic.netlist
        self.words = {
            channel: word._replace(bits=tuple(map(serializer.values.connect_bit, word.bits)))
            for channel, word in words.items()
        }
        self.firsts = (np.cumsum(serializer.time_slots) - serializer.time_slots).tolist()
        self.known: dict[bytes, int] = {}

    def build_neuron(self, addends: Sequence[LaneAddend]) -> tuple[PendingSum, int]:
        """Return a neuron's increment per time slot, and the constant that completes its sum."""
        lanes: dict[int, dict[int, LaneAddend]] = defaultdict(dict)
        assigned = [0] * len(self.firsts)
        for addend in sorted(addends):
            lane, time_slot = divmod(
                assigned[addend.position], int(self.serializer.time_slots[addend.position])
            )
            assigned[addend.position] += 1
            # Truncating beyond the sign bit changes nothing.
            dropped_bits = min(addend.dropped_bits, len(self.words[addend.channel].bits) - 1)
            lanes[lane][self.firsts[addend.position] + time_slot] = addend._replace(
                dropped_bits=dropped_bits
            )
        words, corrections = zip(*map(self._build_lane, lanes.values()), strict=True)
        return self.arithmetic.make_sum([(word, 1) for word in words]), sum(corrections)

    def _build_lane(self, addends: dict[int, LaneAddend]) -> tuple[Word, int]:
        netlist = self.netlist
        channels = {time_slot: addend.channel for time_slot, addend in addends.items()}
        selected = self._build_selector(channels, lambda channel: self.words[channel].bits)
        bits = list(map(netlist.add_lut, selected))
        # An idle time slot drops every bit.
        shifts = dict.fromkeys(range(self.serializer.min_period), (0, len(bits)))
        for time_slot, addend in addends.items():
            shifts[time_slot] = (
                addend.digit.bit_length() - 1 - addend.dropped_bits,
                addend.dropped_bits,
            )
        shifted = self._build_selector(shifts, lambda shift: [0] * sum(shift) + bits[shift[1] :])
        # The bits that no addend reaches stay zero.
        reached = [bit_index for bit_index, bit in enumerate(shifted) if bit != FALSE] or [0]
        zeros, shifted = reached[0], shifted[: reached[-1] + 1]
        signs = [time_slot in addends and addends[time_slot].digit < 0 for time_slot in shifts]
        negative = BooleanFunction.from_literal(self._add_rom_column(signs))
        flipped = (
            combine_functions(netlist, int.__xor__, bit, negative) for bit in shifted[zeros:]
        )
        ones = (1 << len(shifted)) - (1 << zeros)
        offsets = sum(
            a.digit * (self.words[a.channel].offset >> a.dropped_bits) for a in addends.values()
        )
        word = Word((*[0] * zeros, *map(netlist.add_lut, flipped)), 0, Bounds(0, ones))
        return word, offsets - ones * sum(signs)

    def _build_selector[Option: (int, tuple[int, int])](
        self, choices: dict[int, Option], get_bits: Callable[[Option], Sequence[int]]
    ) -> list[BooleanFunction]:
        """Return the bits of each time slot's choice. A slot without a choice is a don't-care."""
        ranks = {option: rank for rank, option in enumerate(sorted(set(choices.values())))}
        codes = np.zeros(self.serializer.min_period, np.int64)
        codes[list(choices)] = [ranks[option] for option in choices.values()]
        columns = zip_longest(*map(get_bits, ranks), fillvalue=0)
        trees = [list(map(BooleanFunction.from_literal, bits)) for bits in columns]
        for level in range((len(ranks) - 1).bit_length()):
            odd = BooleanFunction.from_literal(self._add_rom_column(codes >> level & 1))
            for tree in trees:
                pairs = zip(tree[1::2], tree[::2], strict=False)
                tree[: len(tree) & -2] = [build_mux(self.netlist, odd, *pair) for pair in pairs]
        return [tree[0] for tree in trees]

    def _add_rom_column(self, entries: ArrayLike) -> int:
        """Return a bit that equals each time slot's entry."""
        column = np.asarray(entries, bool)
        if column.all() or not column.any():
            return int(column[0])
        if column.tobytes() not in self.known:
            self.known[column.tobytes()] = bit = self.netlist.add_inputs(1)[0]
            self.serializer.columns[bit] = column
        return self.known[column.tobytes()]
