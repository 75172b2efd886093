"""Plans a compressor tree of carry chains from the column heights of a bit heap.

Each position of a chain takes one bit by wire and, through its LUT, one output of a *counter*: the
sum of up to five more bits of two adjacent columns. The first position also takes a carry-in. A
full counter of three outputs removes five bits from the heap for three LUTs.

A counter inverts its inputs at no cost, but a wire cannot. So a chain has a polarity: an inverted
chain takes inverted bits on its wires, and outputs inverted bits.

Dynamic programming finds the best single chain. A seeded local search then adds such chains under
randomly perturbed costs, restarting repeatedly from a prefix of the best plan so far.
"""

# Inside Numba, the np.random functions have a state of their own, and no generator to pass.
# ruff: noqa: NPY002

import numpy as np
from numpy.typing import NDArray

from binsum.support.kernels import inlined_kernel, strict_kernel

Counts = NDArray[np.int64]
Costs = NDArray[np.float64]


# A step of a plan has these rows, with an entry for each column.
COUNTER = 0  # One more than the index of the counter that starts here.
TAKEN = 1  # Two rows: the plain and the inverted bits that a counter takes here.
ABSORBED = 3  # Whether the counter takes this column's constant bit.
DIRECT, CARRY_IN = 4, 5  # NOTHING, BIT or ONE.
OUTPUT = 6  # Whether the chain outputs a bit here.
POLARITY = 7  # The chain's, in column 0.
STEP_ROWS = 8
NOTHING, BIT, ONE = 0, 1, 2

# A state has these rows. READY and PENDING are two each, for plain and inverted bits.
READY, PENDING, CONSTANT, TOTAL = 0, 2, 4, 5
STATE_ROWS = 6

# A counter's role in its chain. A TRUNCATING one starts the chain, takes the last bits of an unused
# column, and has no output there.
INSIDE, FIRST, TRUNCATING = 0, 1, 2

IMPOSSIBLE = -1e9
SEARCHED_STEPS = 40


@inlined_kernel
def _get_shape(counters: Counts, index: int) -> tuple[int, int, int]:
    return counters[index, 0], counters[index, 1], counters[index, 2]


@inlined_kernel
def _evaluate_counter(
    state: Counts,
    step: Counts,
    write: bool,
    counter_shape: tuple[int, int, int],
    fused: bool,
    polarity: int,
    start: int,
    counter: int,
    role: int,
    values: Costs,
) -> tuple[float, int]:
    """Return the value of the bits that a counter and its positions remove, and their LUTs."""
    width = state.shape[1]
    outputs = min(counter_shape[2], width - start)
    slack = (1 << outputs) - 1 - counter_shape[0] - 2 * counter_shape[1]
    if start + outputs == width:
        slack = 16  # Overflow from the top column is discarded.
    if slack < 0 or outputs > 3 or (outputs == 1 and (counter_shape[1] or role == TRUNCATING)):
        return IMPOSSIBLE, 0
    removed, luts = 0.0, 0
    inverts = fused or counter > 1
    for offset in range(outputs):
        column = start + offset
        take = counter_shape[offset] if offset < 2 else 0
        same, other = state[READY + polarity, column], state[READY + 1 - polarity, column]
        constant = state[CONSTANT, column]
        spare = same + other - take
        if spare < 0:
            return IMPOSSIBLE, 0
        absorbed = 0
        if constant and slack >= 1 << offset and (counter or same):
            absorbed, constant, slack = 1, 0, slack - (1 << offset)
        direct = carry_in = NOTHING
        dropped = role == TRUNCATING and offset == 0
        if dropped:
            if take + absorbed != state[TOTAL, column]:
                return IMPOSSIBLE, 0
        else:
            if spare and same:
                direct, same, spare = BIT, same - 1, spare - 1
            elif constant:
                direct, constant = ONE, 0
            if role != INSIDE and offset == role - FIRST:
                if spare and same and (inverts or same > take or not other):
                    carry_in, same = BIT, same - 1
                elif constant:
                    carry_in = ONE
            if counter == 0 and direct == NOTHING:
                return IMPOSSIBLE, 0
            # A wire beside a constant needs no LUT, unless the constant inverts it.
            luts += not fused or counter > 0 or (direct == BIT and absorbed != polarity)
        others = min(take, other) if inverts else take - min(take, same)
        luts += 0 if fused else not dropped if inverts else others
        taken = take + absorbed + (direct != NOTHING) + (carry_in != NOTHING)
        removed += values[column] * (taken - 1)
        if write:
            step[TAKEN + 1 - polarity, column] = others
            step[TAKEN + polarity, column] = take - others
            step[ABSORBED, column] = absorbed
            step[DIRECT, column], step[CARRY_IN, column] = direct, carry_in
            step[OUTPUT, column] = not dropped
    if write:
        step[COUNTER, start] = counter + 1
    return removed, luts


@strict_kernel
def find_best_chain(
    state: Counts,
    step: Counts,
    backpointers: Counts,
    gains: Costs,
    counters: Counts,
    fused: bool,
    unused_bits: int,
    values: Costs,
    group_cost: float,
    noise: float,
) -> int:
    """Write the chain with the highest gain to ``step``. Return its LUTs, or -1 if none gains.

    ``counters`` has a row for each ``ParallelCounter``. Removing one bit from a column is worth
    that column's entry in ``values``, in LUTs. Each started group of ``gains.shape[2]`` positions
    costs ``group_cost``.
    """
    width, phases = state.shape[1], gains.shape[2]
    lowest = 0
    while lowest < width and state[TOTAL, lowest] < 2:
        lowest += 1
    # By polarity, next column, and phase: the chain's positions modulo the size of a group.
    gains[:] = IMPOSSIBLE
    best, end = 1e-6, (-1, 0, 0)
    for polarity in range(2):
        for column in range(lowest, width + 1):
            reachable = False
            for phase in range(phases):
                gain = gains[polarity, column, phase]
                if gain > IMPOSSIBLE:
                    reachable = True
                    if column < width:
                        gain -= values[column]
                        gain -= group_cost * (phase == 0)
                    if gain > best:
                        best, end = gain, (polarity, column, phase)
            if column == width:
                break
            ready = state[READY, column] + state[READY + 1, column]
            for counter in range(len(counters)):
                shape = _get_shape(counters, counter)
                if shape[0] > ready:
                    continue
                jitter = noise * np.random.random() if noise and counter else 0.0
                for role in range(INSIDE if reachable else FIRST, TRUNCATING + 1):
                    if role == TRUNCATING and not column == lowest < unused_bits:
                        continue
                    if role == FIRST and not state[READY + polarity, column]:
                        continue
                    removed, luts = _evaluate_counter(
                        state, step, False, shape, fused, polarity, column, counter, role, values
                    )
                    if removed == IMPOSSIBLE or (role != INSIDE and removed <= 0):
                        continue
                    after = min(column + shape[2], width)
                    positions = after - column - (role == TRUNCATING)
                    for phase in range(phases if role == INSIDE else 1):
                        before = gains[polarity, column, phase] if role == INSIDE else 0.0
                        if before == IMPOSSIBLE:
                            continue
                        gain = before + removed - luts - jitter
                        gain -= group_cost * (phase == 0 or phase + positions > phases)
                        following = (phase + positions) % phases
                        if gain > gains[polarity, after, following]:
                            gains[polarity, after, following] = gain
                            move = column << 24 | counter << 16 | role << 8 | phase
                            backpointers[polarity, after, following] = move
    polarity, column, phase = end
    if polarity < 0:
        return -1
    step[:] = 0
    step[POLARITY, 0] = polarity
    if column < width:
        step[OUTPUT, column] = 1
    total, role = 0, INSIDE
    while role == INSIDE:
        move = backpointers[polarity, column, phase]
        column, counter, role, phase = move >> 24, move >> 16 & 255, move >> 8 & 255, move & 255
        shape = _get_shape(counters, counter)
        total += _evaluate_counter(
            state, step, True, shape, fused, polarity, column, counter, role, values
        )[1]
    return total


@strict_kernel
def apply_chain(state: Counts, step: Counts) -> int:
    """Replace a chain's inputs with its outputs in ``state``, and return the number of outputs."""
    polarity, positions, excess = step[POLARITY, 0], 0, 0
    for column in range(state.shape[1]):
        wired = (step[DIRECT, column] == BIT) + (step[CARRY_IN, column] == BIT)
        ones = (step[DIRECT, column] == ONE) + (step[CARRY_IN, column] == ONE)
        ones += step[ABSORBED, column]
        taken = wired + ones + step[TAKEN, column] + step[TAKEN + 1, column]
        # The maximum sum, in units of this column, determines whether an output can be 1.
        excess = excess // 2 + taken
        if not excess:
            step[OUTPUT, column] = 0
        state[READY + polarity, column] -= wired
        state[READY, column] -= step[TAKEN, column]
        state[READY + 1, column] -= step[TAKEN + 1, column]
        state[CONSTANT, column] -= ones
        state[PENDING + polarity, column] += step[OUTPUT, column]
        state[TOTAL, column] += step[OUTPUT, column] - taken
        positions += step[OUTPUT, column]
    return positions


@strict_kernel
def _is_complete(
    state: Counts, unused_bits: int, first_open_column: int, reader_inputs: int
) -> bool:
    width, first = state.shape[1], 0
    while first < width and state[TOTAL, first] < 2:
        first += 1
    remaining = 0
    for column in range(min(first, first_open_column), width):
        remaining += state[TOTAL, column] - state[CONSTANT, column]
    # Unless only the open columns are used, each LUT also takes one bit from below them.
    return (
        first == width or remaining + (min(first, first_open_column) > unused_bits) <= reader_inputs
    )


@strict_kernel
def plan_compressor_tree(
    arrivals: Counts,
    constant: Counts,
    overheads: Costs,
    counters: Counts,
    group_positions: int,
    fused: bool,
    unused_bits: int,
    first_open_column: int,
    reader_inputs: int,
    inverter_cost: float,
    group_cost: float,
    level_cost: float,
    trials: int,
) -> Counts:
    """Return the steps, in order, that leave at most one bit in each column.

    ``arrivals[level, polarity, column]`` counts the heap's bits, and ``constant`` holds its fixed
    ones. The lowest ``unused_bits`` columns of the sum are not read. If its readers are LUTs of
    ``reader_inputs`` inputs that all see the columns from ``first_open_column`` up, the steps end
    as soon as those LUTs can finish the sum. Costs are in LUTs: ``overheads`` for a chain by its
    number of outputs, and the others for an inverted bit of the result, for ``group_positions``
    positions of a chain, and for a level.
    """
    np.random.seed(0)
    width = len(constant)
    state = np.zeros((STATE_ROWS, width), np.int64)
    for column in range(width):
        state[CONSTANT, column] = constant[column]
        state[TOTAL, column] = constant[column] + arrivals[:, :, column].sum()
    gains = np.zeros((2, width + 1, group_positions))
    backpointers = np.zeros(gains.shape, np.int64)
    # Every step removes an excess bit. Index 0 is the best plan, and 1 is the current trial.
    max_steps = state[TOTAL].sum() + 1
    steps = np.empty((2, max_steps, STEP_ROWS, width), np.int64)
    states = np.empty((2, max_steps, STATE_ROWS, width), np.int64)
    levels, costs = np.empty((2, max_steps), np.int64), np.empty((2, max_steps))
    values = np.empty(width)
    best_cost, best_count = np.inf, 0
    for trial in range(trials):
        first, level, cost, noise, value_bonus, empty_column_scale = 0, 0, 0.0, 0.0, 0.1, 1.0
        first_discounted, discount, value_noise = width, 1.0, 0.0
        if trial:
            first = best_count - 1 - np.random.randint(min(best_count, SEARCHED_STEPS))
            level, cost = levels[0, first], costs[0, first]
            _copy_array(states[0, first], state)
            noise, value_bonus = 0.8 * np.random.random(), 0.6 * np.random.random() ** 2
            empty_column_scale = min(3 * np.random.random(), 1.0)
            value_noise = 0.6 * np.random.random()
            # Some trials discount the upper columns, and so leave more of them to the readers.
            if reader_inputs and np.random.random() < 0.8:
                first_discounted = first_open_column - 1 + np.random.randint(3)
                discount = 0.3 + 0.7 * np.random.random()
        count, pressure = first, 0.0
        while (
            not _is_complete(state, unused_bits, first_open_column, reader_inputs)
            and cost <= best_cost
        ):
            bit_value = (0.6 if fused else 1.0) + group_cost / 5 + noise / 10 + value_bonus
            step = steps[1, count]
            for column in range(width):
                # A bit in an empty column is no excess, but a later chain might have put it there.
                values[column] = (
                    bit_value + pressure if state[TOTAL, column] else empty_column_scale * bit_value
                )
                values[column] *= 1 + value_noise * (np.random.random() - 0.5)
                if column >= first_discounted:
                    values[column] *= discount
            luts = find_best_chain(
                state,
                step,
                backpointers,
                gains,
                counters,
                fused,
                unused_bits,
                values,
                group_cost,
                noise,
            )
            if luts >= 0:
                _copy_array(state, states[1, count])
                levels[1, count], costs[1, count] = level, cost
                cost += luts + overheads[apply_chain(state, step)]
                count, pressure = count + 1, 0.0
            elif level < len(arrivals) or state[PENDING : PENDING + 2].any():
                for polarity in range(2):
                    for column in range(width):
                        arriving = arrivals[level, polarity, column] if level < len(arrivals) else 0
                        state[READY + polarity, column] += (
                            state[PENDING + polarity, column] + arriving
                        )
                        state[PENDING + polarity, column] = 0
                level, cost = level + 1, cost + level_cost
            else:
                pressure = 1.5 * pressure + 0.1
        for column in range(unused_bits, width):
            cost += inverter_cost * (state[READY + 1, column] + state[PENDING + 1, column])
        if cost <= best_cost and _is_complete(state, unused_bits, first_open_column, reader_inputs):
            best_cost, best_count = cost, count
            for index in range(first, count):
                _copy_array(steps[1, index], steps[0, index])
                _copy_array(states[1, index], states[0, index])
                levels[0, index], costs[0, index] = levels[1, index], costs[1, index]
        if not best_count:
            break
    return steps[0, :best_count]


@strict_kernel
def _copy_array(source: Counts, target: Counts) -> None:
    """Copy with a loop, which Numba compiles many times faster than an array assignment."""
    for row in range(source.shape[0]):
        for column in range(source.shape[1]):
            target[row, column] = source[row, column]
