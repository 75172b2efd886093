"""Integer operations in a netlist: sums, clips, comparisons, tables and products."""

from collections.abc import Iterable, Mapping, Sequence

from binsum.hdl.mapping.bit_heap import compress_heap
from binsum.hdl.mapping.words import Operand, PendingSum, Word, extend_word, to_bit_heap
from binsum.hdl.netlist.cells import BooleanFunction
from binsum.hdl.netlist.logic import (
    build_at_least,
    build_lookup,
    build_mux,
    build_parity,
    combine_functions,
)
from binsum.hdl.netlist.netlist import Netlist
from binsum.quant.design import Bounds, TruthTable, get_bit_width


class ArithmeticBuilder:
    """Builds operations in ``netlist``.

    ``trials`` is the number of compressor trees tried for each sum, and ``sharing`` lets neurons
    share partial sums.
    """

    def __init__(self, netlist: Netlist, *, trials: int, sharing: bool = True) -> None:
        self.netlist = netlist
        self.trials = trials
        self.sharing = sharing

    def make_sum(self, terms: Sequence[tuple[Word, int]], offset: int = 0) -> PendingSum:
        """Return the pending sum of ``offset`` and of each word times its weight."""
        ends = [sorted(weight * end for end in word.bounds) for word, weight in terms]
        bounds = Bounds(*(offset + sum(pair[side] for pair in ends) for side in (0, 1)))
        return PendingSum(terms, offset, bounds, self.netlist.tag)

    def build_word(
        self, value: Operand, *, align: int = 0, base: int = 0, unused_bits: int = 0
    ) -> Word:
        """Return ``value`` with an offset that equals ``base`` in its lowest ``align`` bits.

        The lowest ``unused_bits`` bits of the word are undefined.
        """
        if isinstance(value, Word) and (value.offset - base) % (1 << align) == 0:
            return value
        total = self._as_pending_sum(value)
        columns, offset = to_bit_heap(total)
        ones = (offset - base) % (1 << align)
        width = (total.bounds.high - offset + ones).bit_length()
        bits = self._compress_sum(
            total, columns, ones, width, unused_bits=unused_bits, avoid_inverted=False
        )
        return Word(bits, offset - ones, total.bounds)

    def build_twos_complement(self, value: Operand, *, avoid_inverted: bool = False) -> Word:
        """Return ``value`` in the fewest two's complement bits, with a sign bit inverted."""
        total, width = self._as_pending_sum(value), get_bit_width(*value.bounds)
        columns, offset = to_bit_heap(total)
        if value.bounds.low >= 0:
            return Word(
                self._compress_sum(total, columns, offset, width, 0, avoid_inverted),
                0,
                value.bounds,
            )
        half = 1 << (width - 1)
        # A constant 1 in the top column is cheaper to apply by inversion than by addition.
        flip = 0 if avoid_inverted else offset // half & 1
        *bits, sign = self._compress_sum(
            total, columns, offset - flip * half, width, 0, avoid_inverted
        )
        return Word((*bits, sign ^ flip ^ 1), -half, value.bounds)

    def build_requantize(self, value: Operand, shift: int, bounds: Bounds) -> Word:
        """Return ``value >> shift`` clipped to ``bounds``, both ends of which it attains."""
        low, high = bounds
        shifted_bounds = Bounds(value.bounds.low >> shift, value.bounds.high >> shift)
        if shifted_bounds == bounds:
            word = self.build_word(value, align=shift, unused_bits=shift)
            return Word(word.bits[shift:], word.offset >> shift, bounds)
        base, width = _choose_encoding(bounds)
        limit = self.netlist.target.lut_inputs
        # The sum's upper part counts overflows of the encoding, and must leave a LUT one input.
        fills_encoding = low in (base, shifted_bounds.low) and high in (
            base + (1 << width) - 1,
            shifted_bounds.high,
        )
        wrap_count = ((shifted_bounds.high - base) >> width) - (
            (shifted_bounds.low - base) >> width
        )
        if fills_encoding and wrap_count.bit_length() < limit:
            return Word(
                self._build_saturation(self._as_pending_sum(value), shift, base, width),
                base,
                bounds,
            )
        # One LUT can both add the offset's upper part and clip, if it reads every bit.
        raw = value.offset if isinstance(value, Word) else to_bit_heap(value)[1]
        fits_table = (shifted_bounds.high - (raw >> shift)).bit_length() <= limit
        align = shift if fits_table else shift + width
        word = self.build_word(value, align=align, base=base << shift, unused_bits=shift)
        word = Word(word.bits[shift:], word.offset >> shift, shifted_bounds)
        if fits_table:
            entries = [
                min(max(x, low), high) for x in range(shifted_bounds.low, shifted_bounds.high + 1)
            ]
            return self.build_table(word, shifted_bounds.low, entries, bounds)
        return Word(self._build_clip(word, base, width, bounds), base, bounds)

    def build_thresholds(self, value: Operand, levels: Iterable[int], bounds: Bounds) -> Word:
        """Return the number of ``levels`` that are at most ``value``."""
        low, high = value.bounds
        levels = sorted(level for level in levels if low < level <= high)
        if len(levels) == 1 and isinstance(value, PendingSum):
            return Word((self.build_comparison(value, levels[0]),), bounds.low, bounds)
        word = self.build_word(value)
        bits = []
        for bit_index in range(len(levels).bit_length()):
            # A bit of the count toggles every 2 ** bit_index levels.
            changes = levels[(1 << bit_index) - 1 :: 1 << bit_index]
            bit = build_parity(
                self.netlist, [self._build_at_least(word, level) for level in changes]
            )
            bits.append(self.netlist.add_lut(bit))
        return Word(tuple(bits), bounds.low, bounds)

    def build_comparison(self, total: PendingSum, level: int) -> int:
        """Return the literal of ``total >= level``: the sign of ``total - level``."""
        low, high = total.bounds
        if not low < level <= high:
            return int(level <= low)
        top = get_bit_width(low - level, high - level) - 1
        columns, offset = to_bit_heap(total)
        flip, ones = divmod(offset - level, 1 << top)
        return self._compress_sum(total, columns, ones, top + 1, top, False)[top] ^ (flip & 1) ^ 1

    def build_table(
        self, value: Operand, first: int, entries: Sequence[int], bounds: Bounds
    ) -> Word:
        """Return ``entries[value - first]``, which lies within ``bounds``."""
        word = self.build_word(value)
        low, high = word.bounds
        index = word.bits[: (high - word.offset).bit_length()]
        base, width = _choose_encoding(bounds)
        rows = [
            entries[x - first] - base if low <= x <= high else None
            for x in range(word.offset, word.offset + (1 << len(index)))
        ]
        columns = ([row and row >> bit_index & 1 for row in rows] for bit_index in range(width))
        bits = (
            self.netlist.add_lut(build_lookup(self.netlist, index, column)) for column in columns
        )
        return Word(tuple(bits), base, bounds)

    def build_truth_table(self, words: Mapping[int, Word], table: TruthTable) -> Word:
        """Return the value of ``table``, given its pins' channels from ``build_twos_complement``.

        A table with more pins than a LUT has inputs becomes a tree of multiplexers.
        """
        bits = tuple(extend_word(words[k], index + 1)[index] for k, index in table.pins)
        if len(bits) <= self.netlist.target.lut_inputs:
            function = combine_functions(self.netlist, int, BooleanFunction(bits, table.contents))
        else:
            function = build_lookup(self.netlist, bits, table.entries)
        return Word((self.netlist.add_lut(function),), 0, Bounds(0, 1))

    def build_product(self, left: Word, right: Word, bounds: Bounds) -> PendingSum:
        terms = [(left, right.offset), (right, left.offset)]
        for bit_index, gate in enumerate(map(BooleanFunction.from_literal, right.bits)):
            row = (
                combine_functions(
                    self.netlist, int.__and__, gate, BooleanFunction.from_literal(bit)
                )
                for bit in left.bits
            )
            bits = tuple(map(self.netlist.add_lut, row))
            terms.append((Word(bits, 0, Bounds(0, (1 << len(bits)) - 1)), 1 << bit_index))
        return PendingSum(terms, -left.offset * right.offset, bounds, self.netlist.tag)

    def _as_pending_sum(self, value: Operand) -> PendingSum:
        if isinstance(value, PendingSum):
            return value
        return PendingSum([(value, 1)], 0, value.bounds, self.netlist.tag._replace(kind="offsets"))

    def _compress_sum(
        self,
        total: PendingSum,
        columns: list[list[int]],
        ones: int,
        width: int,
        unused_bits: int,
        avoid_inverted: bool,
    ) -> tuple[int, ...]:
        with self.netlist.tag_cells(total.tag):
            columns = compress_heap(
                self.netlist,
                _resize_columns(columns, width),
                ones,
                unused_bits=unused_bits,
                avoid_inverted=avoid_inverted,
                trials=self.trials,
            )
        return tuple(bits[0] if bits else 0 for bits in columns)

    def _build_saturation(
        self, total: PendingSum, shift: int, base: int, width: int
    ) -> tuple[int, ...]:
        """Return ``width`` bits of ``(total >> shift) - base``, saturated at all zeros and all
        ones.

        Each bit takes one LUT, whose spare inputs finish the sum's upper columns and add the
        offset.
        """
        netlist, top = self.netlist, shift + width
        min_upper, max_upper = ((end - (base << shift)) >> top for end in total.bounds)
        span = top + (max_upper - min_upper).bit_length()
        columns, offset = to_bit_heap(total)
        # Relative to this origin, the sum is nonnegative and fits ``span`` bits.
        upper, ones = divmod(offset - (base << shift) - (min_upper << top), 1 << top)
        with netlist.tag_cells(total.tag):
            columns = compress_heap(
                netlist,
                _resize_columns(columns, span),
                ones,
                unused_bits=shift,
                avoid_inverted=False,
                trials=self.trials,
                first_open_column=top,
            )
        first = next((bit_index for bit_index in range(top) if len(columns[bit_index]) > 1), top)
        inputs, sums = [], [upper << top]
        for bit_index in range(first, span):
            for bit in columns[bit_index]:
                more = [value + (1 << bit_index) for value in sums]
                inputs += [bit] * (bit > 1)
                sums = sums + more if bit > 1 else more if bit else sums
        sums = [value % (1 << span) + (min_upper << top) for value in sums]
        bits = []
        for bit_index in range(shift, top):
            own = columns[bit_index] if bit_index < first else []
            values = [value + (bit << bit_index) for bit in range(len(own) + 1) for value in sums]
            rows = (min(max(value, 0), (1 << top) - 1) >> bit_index & 1 for value in values)
            table = sum(bit << row for row, bit in enumerate(rows))
            bits.append(
                netlist.add_lut(
                    combine_functions(netlist, int, BooleanFunction((*inputs, *own), table))
                )
            )
        return tuple(bits)

    def _build_at_least(self, word: Word, level: int) -> BooleanFunction:
        if not word.bounds.low < level <= word.bounds.high:
            return BooleanFunction.from_literal(level <= word.bounds.low)
        return build_at_least(self.netlist, word.bits, level - word.offset)

    def _build_clip(self, word: Word, base: int, width: int, bounds: Bounds) -> tuple[int, ...]:
        """Return the clipped word minus ``base``. Its low bits are already relative to it."""
        netlist = self.netlist
        not_below = self._build_at_least(word, bounds.low)
        above = self._build_at_least(word, bounds.high + 1)
        bits = []
        for bit_index, bit in enumerate((word.bits + (0,) * width)[:width]):
            low, high = (-((end - base) >> bit_index & 1) for end in bounds)

            def clip_bit(
                inside: int, above: int, bit: int, low: int = low, high: int = high
            ) -> int:
                return ~inside & low | inside & (above & high | ~above & bit)

            bits.append(
                netlist.add_lut(
                    combine_functions(
                        netlist, clip_bit, not_below, above, BooleanFunction.from_literal(bit)
                    )
                )
            )
        return tuple(bits)

    def build_select(
        self, condition: int, if_true: Sequence[int], if_false: Sequence[int]
    ) -> list[int]:
        return [
            self.netlist.add_lut(
                build_mux(self.netlist, *map(BooleanFunction.from_literal, (condition, one, other)))
            )
            for one, other in zip(if_true, if_false, strict=True)
        ]


def _resize_columns(columns: list[list[int]], width: int) -> list[list[int]]:
    return columns[:width] + [[]] * (width - len(columns))


def _choose_encoding(bounds: Bounds) -> tuple[int, int]:
    """Return an offset and the fewest bits for ``bounds``. An aligned offset keeps shifts free."""
    low, high = bounds
    width = (high - low).bit_length()
    bases = (low >> zeros << zeros for zeros in range(width, -1, -1))
    return next(base for base in bases if high - base < 1 << width), width
