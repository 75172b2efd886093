"""The layers of a folded engine, from RTL primitives. ``layers`` states each part's latency."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import accumulate, pairwise

from amaranth.hdl import Shape

from binsum.hdl.cost_model import CostTag
from binsum.hdl.folded.control_store import ControlStore, StoreColumn
from binsum.hdl.folded.layers import (
    ACTIVATION_CYCLES,
    LANE_CYCLES,
    ROM_CYCLES,
    Bank,
    FoldedLayer,
    Lane,
    NeuronUnit,
)
from binsum.hdl.folded.microcode import Scaling
from binsum.hdl.folded.windows import WindowCounters
from binsum.hdl.primitives.bus import (
    Bus,
    build_bus_mux,
    build_equality,
    build_nonzero,
    build_selector,
    concatenate_buses,
    invert_if,
    make_constant_bus,
    resize_bus,
    shift_left,
    shift_right,
)
from binsum.hdl.primitives.rtl import RtlBuilder
from binsum.quant.design import get_bit_width

Entries = Mapping[Hashable, Bus]


@dataclass(frozen=True)
class InputFrame:
    """The input's beat, and the signals of its ``FrameCounter``."""

    payload: Bus
    index: Bus
    accepted: Bus
    last: Bus
    keep: Bus
    complete: Bus


@dataclass(frozen=True)
class RowResults:
    """One row of a layer's results. ``last`` is 1 with a sample's last row."""

    values: Sequence[Bus]
    valid: Bus
    last: Bus


@dataclass(frozen=True)
class _WritePort:
    values: Mapping[NeuronUnit, Bus]
    enable: Bus
    address: Bus
    frame: Bus


class FoldedDatapath:
    """Has no internal handshake: a sample's last beat starts one layer after another."""

    def __init__(self, rtl: RtlBuilder, layers: Sequence[FoldedLayer]) -> None:
        self.rtl, self.layers, self.zero = rtl, layers, make_constant_bus(rtl.graph, 0)
        self.frames = max((lane.frames for layer in layers for lane in layer.lanes), default=1)
        self.write_ports: dict[Bank, _WritePort] = {}

    def build_scores(self, frame: InputFrame) -> RowResults:
        self._start_layer(self.layers[0], "input_")
        start = self._build_input_stage(self.layers[0], frame)
        for number, layer in enumerate(self.layers[1:], 1):
            self._start_layer(layer, f"layer{number}_")
            results, start = self._build_layer(layer, start)
        return results

    def _start_layer(self, layer: FoldedLayer, prefix: str) -> None:
        """Attribute the following primitives' names and costs to ``layer``."""
        cells = (cell for unit in layer.units for cell in unit.cells if cell)
        node = next((cell.form.node for cell in cells if cell.form.node is not None), None)
        self.rtl.prefix, self.rtl.graph.tag = prefix, CostTag(node, "control")

    def _set_cost_kind(self, kind: str) -> None:
        self.rtl.graph.tag = self.rtl.graph.tag._replace(kind=kind)

    def _delay_flag(self, name: str, flag: Bus, cycles: int) -> Bus:
        return self.rtl.add_delay(name, flag, cycles, reset=True)

    def _build_input_stage(self, layer: FoldedLayer, frame: InputFrame) -> Bus:
        """Return the start signal of the first layer."""
        rtl = self.rtl
        row = self._read_store("rows", layer.rows, frame.index)
        keep = self._delay_flag("keep", frame.keep, ROM_CYCLES)
        values = []
        for unit in layer.units:
            mask = row[unit, "mask"]
            field = frame.payload[unit.lsb : unit.lsb + len(mask)]
            field = (rtl.add_delay("field", field, ROM_CYCLES) & mask) ^ row[unit, "sign"]
            values.append(self._build_activation(layer, unit, field, row))
        writes = {bank.write_rows: row[bank, "write"] for bank in layer.banks}
        enables = {
            rows: self._delay_flag("write", keep & write, layer.activation_delay)
            for rows, write in writes.items()
        }
        # The next frame overwrites what a dropped frame wrote, and no layer starts on that.
        frame_ends = frame.complete | (frame.accepted & frame.last)
        rewind = self._delay_flag("rewind", frame_ends, layer.delay)
        start = self._delay_flag("start", frame.complete, layer.delay - ROM_CYCLES)
        done = self._delay_flag("done", start, ROM_CYCLES)
        self._add_write_ports(layer, values, enables, rewind, done)
        return start

    def _build_layer(self, layer: FoldedLayer, start: Bus) -> tuple[RowResults, Bus]:
        """Return the layer's results, and the start signal of the next layer."""
        rtl, steps = self.rtl, layer.steps
        assert steps
        running = rtl.add_register("running")
        step, wraps = rtl.add_counter("step", steps.depth, running)
        _, last = rtl.add_counter("position", layer.positions, wraps)
        rtl.drive_register(running, start | (running & ~last))
        entries = self._read_store("steps", steps, step)
        valid = self._delay_flag("valid", running, ROM_CYCLES) & entries["ends"]
        advance = self._delay_flag("advance", wraps, ROM_CYCLES)
        last = self._delay_flag("last", last, ROM_CYCLES)
        frame, _ = rtl.add_counter("read_frame", self.frames, last)
        windows = WindowCounters(rtl, advance, last)
        totals = []
        for unit in layer.units:
            lanes = (self._build_lane(layer, lane, entries, windows, frame) for lane in unit.lanes)
            addends = [resize_bus(addend, unit.width) for addend in lanes]
            totals.append(self._build_accumulator(layer, unit, addends, entries))

        self._set_cost_kind("control")
        valid = self._delay_flag("valid", valid, layer.total_delay - 2 * ROM_CYCLES)
        row_index, _ = rtl.add_counter("row", layer.rows.depth, valid)
        row = self._read_store("rows", layer.rows, row_index)
        pairs = zip(layer.units, totals, strict=True)
        values = [self._build_activation(layer, unit, total, row) for unit, total in pairs]
        valid = self._delay_flag("valid", valid, ROM_CYCLES + layer.activation_delay)
        start = self._delay_flag("start", last, layer.delay - 2 * ROM_CYCLES)
        done = self._delay_flag("done", start, ROM_CYCLES)
        if not layer.is_output:
            self._add_write_ports(layer, values, {layer.banks[0].write_rows: valid}, done, done)
        return RowResults(values, valid, done), start

    def _build_lane(
        self, layer: FoldedLayer, lane: Lane, entries: Entries, windows: WindowCounters, frame: Bus
    ) -> Bus:
        """Return the lane's addend: fetched, shifted, and inverted if it is negative."""
        rtl, write = self.rtl, self.write_ports[lane.source]
        self._set_cost_kind("lanes")
        frame_bits = (lane.frames - 1).bit_length()
        address = entries[lane, "address"]
        if lane.geometry.grid.positions > 1:
            address = address + windows.get_origin(lane.geometry, lane.source.pitch)
        sign_extension = [address[-1]] * (lane.depth.bit_length() * address.signed)
        fields = [write.values[unit] for unit in lane.fields]
        self._set_cost_kind("memories")
        word = rtl.add_ram(
            "activations",
            lane.depth,
            concatenate_buses(*fields),
            enable=write.enable,
            write_address=concatenate_buses(write.frame[:frame_bits], write.address),
            read_address=concatenate_buses(frame[:frame_bits], address, *sign_extension),
        )
        self._set_cost_kind("lanes")

        def delay_entry(name: str, early: int = 0) -> Bus:
            return rtl.add_delay(name, entries[lane, name], layer.lane_cycles - 1 - early)

        # If the word has a register of its own, the following cycle has time for one shifter.
        early = layer.lane_cycles - LANE_CYCLES
        word = rtl.add_delay("word", word, early)
        ranges = pairwise(accumulate(map(len, fields), initial=0))
        value = build_selector([word[start:end] for start, end in ranges], delay_entry("field", 1))
        value = rtl.add_delay("field", value, 1 - early)
        value = rtl.add_delay("field", shift_right(value, delay_entry("right", early)), early)
        if lane.geometry.padded:
            axes = windows.get_inside_flags(lane.geometry).items()
            flags = (build_selector(taps, entries[lane, name]) for name, taps in axes)
            inside = rtl.add_delay("inside", reduce(Bus.__and__, flags), layer.lane_cycles - 1)
            value = build_bus_mux(inside, value, delay_entry("padding"))
        assert layer.steps
        width = len(value) + layer.steps.columns[lane, "left"].high
        value = shift_left(value, delay_entry("left"), width)
        return rtl.add_delay("addend", invert_if(value, delay_entry("negative")))

    def _build_accumulator(
        self, layer: FoldedLayer, unit: NeuronUnit, addends: list[Bus], entries: Entries
    ) -> Bus:
        """Return the sum or maximum of a row's ``addends``, times their odd scales."""
        rtl, width = self.rtl, unit.width
        if not addends:
            return self.zero
        self._set_cost_kind("sums")

        def combine_pair(one: Bus, other: Bus) -> Bus:
            if layer.is_max_pool:
                return build_bus_mux(other > one, other, one)
            return resize_bus(one + other, width)

        def delay_entry(name: str, extra_cycles: int = 0) -> Bus:
            cycles = layer.lane_cycles + layer.levels + extra_cycles
            return rtl.add_delay(name, entries[unit, name], cycles)

        register = partial(rtl.add_delay, "partial_sum")
        combined = build_pipelined_tree(addends, layer.levels, combine_pair, register)
        running = rtl.add_register("sum", width, signed=True, reset=False)
        # A multiplexer after the adder needs no LUTs in front of it.
        following = build_bus_mux(delay_entry("restart"), combined, combine_pair(running, combined))
        rtl.drive_register(running, following)
        if not layer.has_scaler:
            return running
        scaling = delay_entry("scaling", 1)
        adds = build_nonzero(scaling)
        if unit.gate_bits:
            gate = rtl.add_register("gate", unit.gate_bits, reset=False)
            gated = build_equality(scaling, Scaling.GATED)
            rtl.drive_register(gate, build_bus_mux(gated, gate[1:], running))
            adds &= ~gated | gate[0]
        shifted = shift_left(running, delay_entry("digit", 1), width)
        shifted = invert_if(shifted, build_equality(scaling, Scaling.SUBTRACT))
        scaled = rtl.add_delay("scaled", build_bus_mux(adds, resize_bus(shifted, width), self.zero))
        total = rtl.add_register("total", width, signed=True, reset=False)
        rtl.drive_register(total, build_bus_mux(delay_entry("fresh", 2), scaled, total + scaled))
        return total

    def _build_activation(
        self, layer: FoldedLayer, unit: NeuronUnit, total: Bus, row: Entries
    ) -> Bus:
        """Return ``total`` after its row's offset, shift, clip and table."""
        rtl = self.rtl

        def delay_entry(name: str, cycles: int) -> Bus:
            return rtl.add_delay(name, row[unit, name], cycles)

        self._set_cost_kind("offsets")
        value = rtl.add_delay("offset", resize_bus(total + row[unit, "offset"], unit.width))
        if not layer.is_output:
            self._set_cost_kind("saturation")
            value = rtl.add_delay("shifted", shift_right(value, delay_entry("shift", 1)))
            tops = (cell.top or 0 for cell in unit.cells if cell and cell.table)
            bits = max(max(tops, default=0).bit_length(), unit.bits)
            if unit.clips:
                value = _build_clip(value, bits, delay_entry("top", 2))
            clipped = rtl.add_delay("clipped", value[:bits])
            table_cycles = layer.activation_delay - ACTIVATION_CYCLES
            value = rtl.add_delay("clipped", clipped[: unit.bits], table_cycles)
            if unit.table:
                address = delay_entry("base", ACTIVATION_CYCLES) + clipped
                entry = self._read_store("table", unit.table, address)["entry"]
                value = build_bus_mux(delay_entry("tabled", layer.activation_delay), entry, value)
            value = rtl.add_wire("result", value[: unit.bits], Shape(unit.bits))
        self._set_cost_kind("control")
        return value

    def _add_write_ports(
        self,
        layer: FoldedLayer,
        values: list[Bus],
        enables: Mapping[tuple[bool, ...], Bus],
        rewind: Bus,
        done: Bus,
    ) -> None:
        frame, _ = self.rtl.add_counter("write_frame", self.frames, done)
        results, addresses = dict(zip(layer.units, values, strict=True)), {}
        for rows, words in {bank.write_rows: bank.words for bank in layer.banks}.items():
            address = self.rtl.add_register("address", max(words - 1, 1).bit_length())
            following = build_bus_mux(rewind, self.zero, address + enables[rows])
            self.rtl.drive_register(address, following)
            addresses[rows] = address
        for bank in layer.banks:
            rows = bank.write_rows
            self.write_ports[bank] = _WritePort(results, enables[rows], addresses[rows], frame)

    def _read_store(self, name: str, store: ControlStore, address: Bus) -> Entries:
        """Return each column's entry, ``ROM_CYCLES`` after ``address``."""
        rtl, tag = self.rtl, self.rtl.graph.tag
        self._set_cost_kind("memories")
        parts = [
            rtl.add_delay(name, part) for part in rtl.add_rom(name, store.to_bit_matrix(), address)
        ]
        entries, start = {}, 0
        for key, column in store.columns.items():
            code = self.zero[:0]
            if column.bits:
                # A column can straddle two parts.
                index, lsb = divmod(start, len(parts[0]))
                code = parts[index][lsb : lsb + column.bits]
                if len(code) < column.bits:
                    code = concatenate_buses(code, parts[index + 1][: column.bits - len(code)])
            entries[key] = _decode_entry(rtl, code, column)
            start += column.bits
        rtl.graph.tag = tag
        return entries


def build_pipelined_tree[Item](
    items: Sequence[Item],
    levels: int,
    combine_pair: Callable[[Item, Item], Item],
    register: Callable[[Item], Item],
) -> Item:
    """Combine adjacent ``items`` until one is left, in exactly ``levels`` cycles."""
    for _ in range(levels):
        combined = list(map(combine_pair, items[:-1:2], items[1::2], strict=True))
        items = [register(item) for item in [*combined, *items[2 * len(combined) :]]]
    return items[0]


def _decode_entry(rtl: RtlBuilder, code: Bus, column: StoreColumn) -> Bus:
    if not column.dictionary:
        return code.as_signed() if column.low < 0 else code
    shape = Shape(get_bit_width(min(column.low, 0), max(column.high, 1)), column.low < 0)
    values = [make_constant_bus(rtl.graph, value, shape) for value in column.dictionary]
    return rtl.add_wire("entry", build_selector(values, code))


def _build_clip(value: Bus, bits: int, top: Bus) -> Bus:
    """Return ``value`` clipped to the range from 0 to ``top``, which fits in ``bits`` bits."""
    low_bits, overflows = value[:bits], build_nonzero(value[min(bits, len(value)) :])
    # Lint warns about a comparison that is always false.
    if top.constant is None or top.constant + 1 < 1 << len(low_bits):
        overflows |= low_bits > top
    clipped = build_bus_mux(overflows, top, low_bits)
    if not value.signed:
        return clipped
    return build_bus_mux(value[-1], make_constant_bus(value.graph, 0), clipped)
