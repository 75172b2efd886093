"""Lowering of a design to *cells*, the values that a folded engine stores, and their addends.

Most nodes store nothing. Truncation, windows, concatenation and offsets only change how a later
addend reads a cell, and a sum is stored only after its saturation.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, assert_never

from binsum.quant.design import Bounds, Design, Geometry, Lookup, Pixels, Pool, TruthTable, Window
from binsum.quant.design.nodes import Concatenate, Product, Requantize, Sum, Table, Thresholds

# A cell's origin is aligned, so that its top bits can be read alone, if its values then stay below
# this. Otherwise the origin is its minimum.
MAX_ALIGNED_RANGE = 1 << 16


class CellView(NamedTuple):
    """A cell without its lowest ``shift`` bits, at a window's ``tap`` if it has a ``geometry``."""

    cell: FoldedCell
    shift: int = 0
    geometry: Geometry | None = None
    tap: int = 0
    padding: int = 0

    @property
    def high(self) -> int:
        return max(self.cell.high >> self.shift, self.padding)


Terms = tuple[tuple[CellView, int], ...]


@dataclass(frozen=True, eq=False)
class LinearForm:
    """One channel of a tensor: an offset plus weighted views. ``node`` is the last sum in it."""

    terms: Terms
    offset: int
    bounds: Bounds
    positions: int
    node: int | None = None

    @property
    def view(self) -> CellView | None:
        """The only term, if its weight is 1."""
        return self.terms[0][0] if [weight for _, weight in self.terms] == [1] else None

    def add_offset(self, offset: int) -> LinearForm:
        bounds = Bounds(self.bounds.low + offset, self.bounds.high + offset)
        return replace(self, offset=self.offset + offset, bounds=bounds)


@dataclass(frozen=True, eq=False)
class FoldedCell:
    """The integer ``table[clip(form >> shift, 0, top)]`` at each position of the form.

    The ``operation`` combines the form's terms. An input cell has no terms: it is the field of
    ``inputs`` at each position, minus its minimum. A score has no ``top``, and equals the form.
    """

    form: LinearForm
    shift: int = 0
    top: int | None = None
    table: tuple[int, ...] = ()
    operation: Literal["input", "sum", "maximum", "product"] = "sum"
    inputs: tuple[int, ...] = ()

    @cached_property
    def high(self) -> int:
        return max(self.table, default=self.top or 0)

    @property
    def gate_bits(self) -> int:
        """The bits of a product's first factor, each of which gates a shifted copy of the other."""
        return self.form.terms[0][0].high.bit_length() if self.operation == "product" else 0

    @property
    def clips(self) -> bool:
        low, high = self.form.bounds
        return self.top is not None and (low < 0 or high >> self.shift > self.top)


def lower_to_cells(design: Design) -> list[FoldedCell]:
    """Return a cell for each score. All other cells are reachable through their terms."""
    return [FoldedCell(form) for form in _CellLowering(design).tensors[-1]]


def _read_cell(cell: FoldedCell, offset: int, bounds: Bounds) -> LinearForm:
    return LinearForm(((CellView(cell), 1),), offset, bounds, cell.form.positions)


def _choose_origin(bounds: Bounds, preferred: int) -> int:
    return preferred if bounds.high - MAX_ALIGNED_RANGE < preferred <= bounds.low else bounds.low


def _combine_forms(parts: Iterable[tuple[LinearForm, int]], empty: LinearForm) -> LinearForm:
    """Return the form ``empty``, which has no terms, plus the weighted forms in ``parts``."""
    weights: Counter[CellView] = Counter()
    offset = empty.offset
    for form, scale in parts:
        offset += scale * form.offset
        for view, weight in form.terms:
            weights[view] += scale * weight
    return replace(empty, terms=tuple(term for term in weights.items() if term[1]), offset=offset)


class _CellLowering:
    def __init__(self, design: Design) -> None:
        self.design = design
        self.stored: dict[tuple[LinearForm, int], LinearForm] = {}
        self.unclipped_inputs: set[FoldedCell] = (
            set()
        )  # Inputs that are not yet clipped as they arrive.
        self.tensors = [[self._lower_input([index]) for index in range(len(design.inputs))]]
        for index in range(len(design.nodes)):
            self.tensors.append(self._lower_node(index))

    def _lower_input(self, indices: Sequence[int]) -> LinearForm:
        low, high = bounds = self.design.bounds[0][indices[0]]
        form = LinearForm((), 0, Bounds(0, high - low), len(indices))
        cell = FoldedCell(form, top=high - low, operation="input", inputs=tuple(indices))
        self.unclipped_inputs.add(cell)
        return _read_cell(cell, low, bounds)

    def _lower_node(self, index: int) -> list[LinearForm]:
        node, positions = self.design.nodes[index], self.design.grids[index + 1].positions
        source = [form for tensor in node.sources for form in self.tensors[tensor]]
        if isinstance(node, Pixels):
            return [self._lower_input(column) for column in node.table.T.tolist()]
        weights = (
            [neuron.compute_weights() for neuron in node.neurons] if isinstance(node, Sum) else []
        )
        readers = Counter(channel for neuron in weights for channel in neuron)

        def lower_channel(k: int, empty: LinearForm) -> LinearForm:
            match node:
                case Sum():
                    parts = (
                        (
                            self._reduce_to_one_term(source[j]) if readers[j] > 1 else source[j],
                            weight,
                        )
                        for j, weight in weights[k].items()
                    )
                    return _combine_forms(
                        parts, replace(empty, offset=node.neurons[k].offset, node=index)
                    )
                case Requantize():
                    form = source[node.channels[k]]
                    return self._lower_requantize(form, node.shifts[k], node.lows[k], empty.bounds)
                case Thresholds():
                    return self._lower_thresholds(source[node.channels[k]], node.levels[k], empty)
                case Table():
                    return self._lower_table(
                        source[k], node.firsts[k], node.entries[k], empty.bounds
                    )
                case Lookup():
                    return self._lower_truth_table(source, node.tables[k], empty)
                case Product():
                    return self._lower_product(source[node.left[k]], source[node.right[k]], empty)
                case Window():
                    j = node.channels[k]
                    return self._lower_tap(
                        source[j], node.geometry, node.taps[k], node.padding[j], empty
                    )
                case Pool():
                    return self._lower_pool(source[k], node, node.padding[k], empty)
                case Concatenate():
                    return source[k]
                case _:
                    assert_never(node)

        return [
            lower_channel(k, LinearForm((), 0, bounds, positions))
            if bounds.low < bounds.high
            else LinearForm((), bounds.low, bounds, positions)
            for k, bounds in enumerate(self.design.bounds[index + 1])
        ]

    def _make_cell(self, form: LinearForm, shift: int, origin: int, high: int) -> FoldedCell:
        """Return the cell ``clip(form >> shift, origin, high) - origin``."""
        form, view = form.add_offset(-origin << shift), form.view
        if view and view == CellView(view.cell) and view.cell in self.unclipped_inputs:
            self.unclipped_inputs.remove(view.cell)
            return replace(view.cell, form=replace(form, terms=()), shift=shift, top=high - origin)
        return FoldedCell(form, shift, high - origin)

    def _materialize_form(self, form: LinearForm, min_value: int) -> LinearForm:
        """Return ``form`` as a cell of its own, whose range also includes ``min_value``."""
        origin = _choose_origin(Bounds(min(form.bounds.low, min_value), form.bounds.high), 0)
        if (form, origin) not in self.stored:
            cell = self._make_cell(form, 0, origin, form.bounds.high)
            self.stored[form, origin] = _read_cell(cell, origin, form.bounds)
        return self.stored[form, origin]

    def _reduce_to_one_term(self, form: LinearForm) -> LinearForm:
        return form if len(form.terms) < 2 else self._materialize_form(form, form.bounds.low)

    def _lower_requantize(
        self, form: LinearForm, shift: int, low: int, bounds: Bounds
    ) -> LinearForm:
        if bounds == tuple(end >> shift for end in form.bounds):
            if not shift:
                return form
            if (view := form.view) and not form.offset % (1 << shift):
                view = view._replace(shift=view.shift + shift, padding=view.padding >> shift)
                return LinearForm(((view, 1),), form.offset >> shift, bounds, form.positions)
        origin = _choose_origin(bounds, low)
        return _read_cell(self._make_cell(form, shift, origin, bounds.high), origin, bounds)

    def _lower_thresholds(
        self, form: LinearForm, levels: Sequence[int], empty: LinearForm
    ) -> LinearForm:
        low, high = form.bounds
        counts = Counter(level for level in levels if low < level <= high)
        terms = (
            (CellView(self._make_cell(form, 0, k - 1, k)), count) for k, count in counts.items()
        )
        return replace(empty, terms=tuple(terms), offset=empty.bounds.low)

    def _lower_table(
        self, form: LinearForm, first: int, entries: Sequence[int], bounds: Bounds
    ) -> LinearForm:
        low, high = form.bounds
        view = form.view
        if (
            view
            and view == CellView(view.cell)
            and not view.cell.table
            and view.high < 2 * len(entries)
        ):
            cell, start = view.cell, form.offset
        else:
            cell, start = self._make_cell(form, 0, low, high), low
        origin = _choose_origin(bounds, 0)
        arguments = (min(max(start + code, low), high) for code in range(cell.high + 1))
        table = tuple(entries[argument - first] - origin for argument in arguments)
        return _read_cell(replace(cell, table=table), origin, bounds)

    def _lower_truth_table(
        self, source: Sequence[LinearForm], table: TruthTable, empty: LinearForm
    ) -> LinearForm:
        """The address is a sum, in which bit ``k`` of ``x`` is ``(x >> k) - 2 (x >> (k + 1))``."""
        parts = []
        for address_bit, (channel, bit_index) in enumerate(table.pins):
            form, weight = self._reduce_to_one_term(source[channel]), 1 << address_bit
            upper = self._shift_form(form, bit_index)
            if upper.bounds == (-1, 0):  # A sign bit.
                parts.append((upper, -weight))
            else:
                parts += [(upper, weight), (self._shift_form(form, bit_index + 1), -2 * weight)]
        address = _combine_forms(parts, replace(empty, bounds=Bounds(0, table.entry_count - 1)))
        if not address.terms:
            return replace(empty, offset=table.entries[address.offset])
        return self._lower_table(address, 0, table.entries, empty.bounds)

    def _shift_form(self, form: LinearForm, shift: int) -> LinearForm:
        bounds = Bounds(form.bounds.low >> shift, form.bounds.high >> shift)
        if not form.terms or not bounds.range_bits:
            value = bounds.low if form.terms else form.offset >> shift
            return LinearForm((), value, Bounds(value, value), form.positions)
        return self._lower_requantize(form, shift, bounds.low, bounds)

    def _lower_product(self, left: LinearForm, right: LinearForm, empty: LinearForm) -> LinearForm:
        """``(a + p) (b + q)`` is ``a b + q (a + p) + p (b + q) - p q``, with ``a, b >= 0``."""
        left, right = (
            form if form.view or not form.terms else self._materialize_form(form, form.bounds.low)
            for form in (left, right)
        )
        parts = [(left, right.offset), (right, left.offset)]
        if left.view and right.view and left.view.high and right.view.high:
            # The first factor takes a cycle for each of its bits.
            factors = sorted((left.view, right.view), key=lambda view: view.high)
            bounds = Bounds(0, factors[0].high * factors[1].high)
            form = replace(empty, terms=tuple((view, 1) for view in factors), bounds=bounds)
            parts.append(
                (_read_cell(FoldedCell(form, top=bounds.high, operation="product"), 0, bounds), 1)
            )
        return _combine_forms(parts, replace(empty, offset=-left.offset * right.offset))

    def _lower_tap(
        self, form: LinearForm, geometry: Geometry, tap: int, padding: int, empty: LinearForm
    ) -> LinearForm:
        min_value = padding if geometry.padded else form.bounds.low
        if not form.view or form.view.geometry or (geometry.padded and min_value < form.offset):
            form = self._materialize_form(form, min_value)
        padding = padding - form.offset if geometry.padded else 0
        view = form.terms[0][0]._replace(geometry=geometry, tap=tap, padding=padding)
        return replace(empty, terms=((view, 1),), offset=form.offset)

    def _lower_pool(
        self, form: LinearForm, node: Pool, padding: int, empty: LinearForm
    ) -> LinearForm:
        geometry = node.geometry
        taps = [
            self._lower_tap(form, geometry, tap, padding, empty) for tap in range(geometry.taps)
        ]
        if node.operation == "sum":
            return _combine_forms(((tap, 1) for tap in taps), empty)
        terms = tuple(tap.terms[0] for tap in taps)
        high = terms[0][0].high
        form = replace(empty, terms=terms, bounds=Bounds(0, high))
        return _read_cell(
            FoldedCell(form, top=high, operation="maximum"), taps[0].offset, empty.bounds
        )
