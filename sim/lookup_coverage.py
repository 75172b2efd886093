"""Stimulus that reads every reachable entry of every truth table.

Random rows read most entries, and ``LookupSolver`` finds a row for each of the others. An error in
a table that other tables read can be masked, so its entries also get a row at which inverting the
entry changes the scores.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import cycle, islice

import numpy as np
from numpy.typing import NDArray

from binsum.quant.design import Concatenate, Design, Integers, Lookup
from binsum.quant.design.analysis import (
    count_readers,
    list_source_channels,
    resolve_channel,
    select_varying_channels,
)
from binsum.quant.design.encoding import get_code_dtype
from binsum.sim.coverage import BATCH_VALUE_COUNT, count_values_per_row
from binsum.sim.lookup_solver import Bit, Clause, LookupSolver

# The random rows, as a multiple of the entries of the largest table.
RANDOM_ROW_RATIO = 16
# The solutions that are tried for a masked entry, on each path from its table to a sum.
ATTEMPTS_PER_PATH = 8


def generate_lookup_rows(
    design: Design, seed_rows: Integers, generator: np.random.Generator
) -> Integers:
    """Return the rows, which are none without a lookup. Those that read the most come first.

    ``seed_rows`` join the random rows, for pins whose logic the solver does not know.
    """
    if not any(isinstance(node, Lookup) for node in design.nodes):
        return seed_rows[:0]
    return _LookupCoverage(design, seed_rows, generator).generate_rows()


def compute_addresses(design: Design, rows: Integers) -> dict[int, NDArray[np.uint8]]:
    """Return, by the tensor of each lookup, the addresses by row, position and channel."""
    batch_size = BATCH_VALUE_COUNT // count_values_per_row(design) + 1
    batches = defaultdict(list)
    for start in range(0, len(rows), batch_size):
        tensors = design.evaluate_tensors(rows[start : start + batch_size])
        for tensor, node in enumerate(design.nodes, 1):
            if isinstance(node, Lookup):
                shape = (len(tensors[0]), design.grids[tensor].positions, len(node.tables))
                batches[tensor].append(
                    node.compute_addresses(tensors[node.sources[0]]).reshape(shape)
                )
    return {tensor: np.concatenate(parts) for tensor, parts in batches.items()}


class _LookupCoverage:
    def __init__(self, design: Design, seed_rows: Integers, generator: np.random.Generator) -> None:
        self._design, self._generator = design, generator
        self._solver = solver = LookupSolver(design, int(generator.integers(1 << 32)))
        # The tables that read each live table, and the channels that any other logic reads.
        self._readers: dict[Bit, list[Bit]] = {}
        score_count = len(design.output.names)
        self._exits = {resolve_channel(design, len(design.nodes), k) for k in range(score_count)}
        for tensor, live in enumerate(count_readers(design)[1:], 1):
            node = design.nodes[tensor - 1]
            channels = select_varying_channels(design, tensor, live)
            if isinstance(node, Lookup):
                for table in (Bit(tensor, k) for k in channels):
                    self._readers[table] = []
                    for pin in self._readers.keys() & solver.tables[table].pins:
                        self._readers[pin].append(table)
            elif not isinstance(node, Concatenate):
                sources = list_source_channels(design, tensor - 1)
                operands = {operand for k in channels for operand in node.get_operands(k)}
                self._exits.update(resolve_channel(design, *sources[j]) for j in operands)
        max_pins = max((len(solver.tables[table].pins) for table in self._readers), default=0)
        random_rows = self._generate_random_rows(RANDOM_ROW_RATIO << max_pins)
        rows = np.concatenate([random_rows, seed_rows[: len(random_rows)]])
        self._rows = rows.astype(get_code_dtype(design.inputs))

    def generate_rows(self) -> Integers:
        addresses = compute_addresses(self._design, self._rows)
        is_flat = not self._design.pixels
        maskable = [table for table, readers in self._readers.items() if readers and is_flat]
        flips = self._design.simulate_bit_flips(self._rows, (table[:2] for table in maskable))
        is_kept = np.zeros(len(self._rows), bool)
        solved_rows: list[Integers] = []
        for table, readers in self._readers.items():
            read = addresses[table.tensor][:, :, table.channel]
            reached, first_indices = np.unique(read, return_index=True)
            is_kept[first_indices // read.shape[1]] = True
            entries = set(range(1 << len(self._solver.tables[table].pins)))
            rows = self._solve_rows(table, sorted(entries - set(reached.tolist())), ())
            solved_rows += rows.values()
            if readers and is_flat:
                visible = np.flatnonzero(next(flips))
                observed, first_indices = np.unique(read[visible], return_index=True)
                is_kept[visible[first_indices]] = True
                masked = {*reached.tolist(), *rows} - set(observed.tolist())
                solved_rows += self._expose_entries(table, masked)
        return np.vstack([self._rows[is_kept], *solved_rows])

    def _generate_random_rows(self, row_count: int) -> Integers:
        """Return rows in which each interval between an input's thresholds is equally likely."""
        edges = [{low, high + 1} for low, high in self._design.bounds[0]]
        for index, code_sets in self._solver.leaves.values():
            edges[index].update(each.low for each in code_sets if each.low <= each.high)
        columns = []
        for ends in (np.array(sorted(each)) for each in edges):
            intervals = self._generator.integers(len(ends) - 1, size=row_count)
            columns.append(self._generator.integers(ends[intervals], ends[intervals + 1]))
        return np.column_stack(columns)

    def _solve_rows(
        self, table: Bit, addresses: Sequence[int], clauses: Sequence[Clause]
    ) -> dict[int, Integers]:
        """Return a row for each of ``addresses`` that has a solution. Other inputs are random."""
        rows = {}
        for address in addresses:
            if (codes := self._solver.solve_address(table, address, clauses)) is not None:
                rows[address] = self._rows[self._generator.integers(len(self._rows))].copy()
                rows[address][list(codes)] = list(codes.values())
        return rows

    def _expose_entries(self, table: Bit, masked: set[int]) -> Iterator[Integers]:
        """Yield a row for each address in ``masked`` at which that entry affects the scores.

        The changes on several paths can cancel, so each solution is checked.
        """
        paths = [(clauses, set(masked)) for clauses in self._list_paths(table)]
        for clauses, feasible in islice(cycle(paths), ATTEMPTS_PER_PATH * len(paths)):
            solutions = self._solve_rows(table, sorted(feasible & masked), clauses)
            feasible.intersection_update(solutions)
            if solutions:
                rows = np.stack(list(solutions.values()))
                (is_visible,) = self._design.simulate_bit_flips(rows, [table[:2]])
                masked.difference_update(np.array(list(solutions))[is_visible].tolist())
                yield from rows[is_visible]

    def _list_paths(self, table: Bit) -> Iterator[list[Clause]]:
        """Yield, for each path through tables to other logic, the clauses that sensitize it."""
        if (table.tensor, table.channel) in self._exits:
            yield []
        for reader in self._readers[table]:
            clause = self._solver.make_sensitivity_clause(reader, table)
            yield from ([clause, *rest] for rest in self._list_paths(reader))
