"""Logic outside the carry chains, packed greedily into LUTs."""

from collections.abc import Callable, Sequence
from functools import cache, reduce

from binsum.hdl.netlist.cells import BooleanFunction
from binsum.hdl.netlist.netlist import Netlist

FALSE, TRUE = BooleanFunction.from_literal(0), BooleanFunction.from_literal(1)


def combine_functions(
    netlist: Netlist, operation: Callable[..., int], *operands: BooleanFunction
) -> BooleanFunction:
    """Return the bitwise ``operation`` on ``operands`` as one function that fits a LUT.

    Operands get LUTs of their own, the widest first, only until the rest fits.
    """
    functions = list(operands)
    while len(nets := _find_support(functions)) > netlist.target.lut_inputs:
        widest = max(range(len(functions)), key=lambda index: len(functions[index].inputs))
        functions[widest] = BooleanFunction.from_literal(netlist.add_lut(functions[widest]))
    columns = {0: 0} | dict(zip(nets, _get_input_tables(len(nets)), strict=True))
    tables = (
        _evaluate_table(table, [columns[literal >> 1] ^ -(literal & 1) for literal in inputs])
        for inputs, table in functions
    )
    kept, table = _remove_unused_inputs(operation(*tables) % (1 << (1 << len(nets))), len(nets))
    return BooleanFunction(tuple(2 * nets[index] for index in kept), table)


def build_mux(
    netlist: Netlist,
    condition: BooleanFunction,
    if_true: BooleanFunction,
    if_false: BooleanFunction,
) -> BooleanFunction:
    if if_true == if_false:
        return if_true
    return combine_functions(netlist, lambda c, t, o: c & t | ~c & o, condition, if_true, if_false)


def build_at_least(netlist: Netlist, bits: Sequence[int], threshold: int) -> BooleanFunction:
    """Return whether the unsigned integer in ``bits`` is at least ``threshold``."""
    if threshold <= 0 or threshold >> len(bits):
        return TRUE if threshold <= 0 else FALSE
    result = TRUE
    for bit_index, bit in enumerate(bits):
        operation = int.__and__ if threshold >> bit_index & 1 else int.__or__
        result = combine_functions(netlist, operation, BooleanFunction.from_literal(bit), result)
    return result


def build_parity(netlist: Netlist, functions: list[BooleanFunction]) -> BooleanFunction:
    while len(functions) > 1:
        pairs = (functions[index : index + 2] for index in range(0, len(functions), 2))
        functions = [
            reduce(lambda a, b: combine_functions(netlist, int.__xor__, a, b), pair)
            for pair in pairs
        ]
    return functions[0] if functions else FALSE


def build_lookup(
    netlist: Netlist, bits: Sequence[int], entries: Sequence[int | None]
) -> BooleanFunction:
    """Return the bit ``entries[index]`` for the index in ``bits``. None is a don't-care."""
    known = set(entries) - {None}
    if len(known) < 2:
        return TRUE if 1 in known else FALSE
    half = len(entries) // 2
    lower, upper = entries[:half], entries[half:]
    pairs = list(zip(lower, upper, strict=True))
    if all(one is None or other is None or one == other for one, other in pairs):
        return build_lookup(
            netlist, bits[:-1], [other if one is None else one for one, other in pairs]
        )
    if_true = build_lookup(netlist, bits[:-1], upper)
    if_false = build_lookup(netlist, bits[:-1], lower)
    return build_mux(netlist, BooleanFunction.from_literal(bits[-1]), if_true, if_false)


def compute_cofactors(table: int, count: int, index: int) -> tuple[int, int]:
    """Return the tables over the other inputs, with input ``index`` of ``count`` at 0 and at 1."""
    rows = [row for row in range(1 << count) if not row >> index & 1]
    low = sum((table >> row & 1) << bit_index for bit_index, row in enumerate(rows))
    high = sum((table >> (row | 1 << index) & 1) << bit_index for bit_index, row in enumerate(rows))
    return low, high


def _find_support(functions: Sequence[BooleanFunction]) -> list[int]:
    return sorted({literal >> 1 for function in functions for literal in function.inputs} - {0})


@cache
def _get_input_tables(count: int) -> list[int]:
    """Return the truth table of each of ``count`` inputs."""
    return [sum((row >> k & 1) << row for row in range(1 << count)) for k in range(count)]


def _evaluate_table(table: int, columns: list[int]) -> int:
    if not columns or not table:
        return -table
    high, low = divmod(table, 1 << (1 << (len(columns) - 1)))
    *rest, last = columns
    return last & _evaluate_table(high, rest) | ~last & _evaluate_table(low, rest)


@cache
def _remove_unused_inputs(table: int, count: int) -> tuple[list[int], int]:
    kept = list(range(count))
    for index in reversed(range(count)):
        low, high = compute_cofactors(table, len(kept), index)
        if low == high:
            table = low
            del kept[index]
    return kept, table
