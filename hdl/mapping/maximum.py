"""Maximum and argmax of words in two's complement."""

from collections.abc import Sequence

from binsum.hdl.cost_model import CostTag
from binsum.hdl.mapping.arithmetic import ArithmeticBuilder
from binsum.hdl.mapping.words import Word, extend_word, word_from_bits
from binsum.hdl.netlist.netlist import Netlist
from binsum.quant.design import (
    Bounds,
    get_bit_width,
)


def build_argmax(scores: Sequence[Word], netlist: Netlist, *, trials: int) -> list[int]:
    """Return the bits of the highest score's index, from a tree in which the left wins ties."""
    arithmetic = ArithmeticBuilder(netlist, trials=trials)
    index_bits = get_bit_width(0, len(scores) - 1)
    candidates = [
        (score, [index >> bit_index & 1 for bit_index in range(index_bits)])
        for index, score in enumerate(scores)
    ]
    with netlist.tag_cells(CostTag(None, "argmax")):
        while len(candidates) > 1:
            winners = []
            pairs = zip(candidates[::2], candidates[1::2], strict=False)
            for (left, left_index), (right, right_index) in pairs:
                left_wins, winner = build_maximum(arithmetic, left, right)
                winners.append(
                    (winner, arithmetic.build_select(left_wins, left_index, right_index))
                )
            candidates = winners + candidates[2 * len(winners) :]
    return candidates[0][1]


def build_maximum(arithmetic: ArithmeticBuilder, left: Word, right: Word) -> tuple[int, Word]:
    """Return the literal of ``left >= right``, and the larger word."""
    left_wins = arithmetic.build_comparison(arithmetic.make_sum([(left, 1), (right, -1)]), 0)
    bounds = Bounds(*map(max, left.bounds, right.bounds, strict=True))
    width = get_bit_width(*bounds)
    bits = arithmetic.build_select(left_wins, extend_word(left, width), extend_word(right, width))
    return left_wins, word_from_bits(bits, bounds)
