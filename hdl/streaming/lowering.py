"""Lowering of a design's nodes to stages. The arithmetic is the unrolled engine's, built once."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, assert_never

import numpy as np

from binsum.hdl.cost_model import CostTag
from binsum.hdl.interface import Interface, Slot
from binsum.hdl.mapping.arithmetic import ArithmeticBuilder
from binsum.hdl.mapping.maximum import build_argmax, build_maximum
from binsum.hdl.mapping.range_check import build_range_check
from binsum.hdl.mapping.words import Word, extend_word, make_constant, word_from_bits
from binsum.hdl.netlist.netlist import Netlist
from binsum.hdl.schedule import Schedule
from binsum.hdl.streaming.dense import (
    DenseLayer,
    LaneBuilder,
    allocate_time_slots,
    estimate_lane_cost,
    estimate_unrolled_cost,
    find_dense_layer,
)
from binsum.hdl.streaming.parts import Reduction
from binsum.hdl.streaming.sliding_window import SlidingWindow
from binsum.hdl.streaming.stages import (
    ComputeStage,
    InputStage,
    Join,
    Serializer,
    StreamStage,
    WindowReducer,
)
from binsum.hdl.unrolled.lowering import Tensor, build_scores, lower_node
from binsum.quant.design import (
    Axis,
    Bounds,
    Concatenate,
    Design,
    Geometry,
    Pixels,
    Pool,
    SpatialNode,
    Window,
    get_bit_width,
)
from binsum.quant.design.analysis import (
    count_readers,
    list_source_channels,
    select_varying_channels,
)

Words = dict[int, Word]
Operation = Literal["maximum", "sum"]


class StreamLowering:
    """The ``stages`` of a design, in topological order.

    ``output_stage`` gives ``outputs`` and ``scores``, and ``flag_stage`` the out-of-range ``flag``.
    ``channels`` are the slots of a position's channels on the input port. All stages share one
    netlist, and every tensor has an *owner*: the ``ComputeStage`` that builds it.
    """

    def __init__(
        self, design: Design, schedule: Schedule, ports: Interface, channels: Sequence[Slot]
    ) -> None:
        self.design, self.schedule, self.channels = design, schedule, channels
        self.netlist = Netlist(schedule.target, ports.input.width)
        self.arithmetic = ArithmeticBuilder(
            self.netlist, trials=max(schedule.trials, 1), sharing=schedule.sharing
        )
        self.readers = count_readers(design)
        self.stages: list[StreamStage] = []
        self.tensors: list[Tensor] = [{}]
        self.owners = [self._add_stage(InputStage(ports.input.beats))]
        for index in range(len(design.nodes)):
            owner, tensor = self._lower_node(index)
            for channel in self.readers[index + 1]:
                tensor.setdefault(channel, make_constant(design.bounds[index + 1][channel].low))
            self.owners.append(owner)
            self.tensors.append(tensor)
        self.outputs, self.scores = self._lower_outputs(ports)
        self.output_stage = self.owners[-1]
        self.flag_stage, self.flag = self._lower_range_check(ports.input.beats)
        self._prune_stages()

    def _lower_node(self, index: int) -> tuple[ComputeStage, Tensor]:
        node, readers = self.design.nodes[index], self.readers[index + 1]
        varying = select_varying_channels(self.design, index + 1, readers)
        if isinstance(node, SpatialNode):
            return self._lower_spatial_node(index, node, varying)
        if isinstance(node, Concatenate):
            return self._lower_concatenate(index, node, varying)
        layer = find_dense_layer(self.design, index, varying) if varying else None
        if layer and (accumulated := self._lower_dense_layer(index, layer)):
            return accumulated
        tensor = lower_node(self.design, index, self.arithmetic, self.tensors, readers)
        return self.owners[node.sources[0]], tensor

    def _lower_spatial_node(
        self, index: int, node: SpatialNode, varying: list[int]
    ) -> tuple[ComputeStage, Tensor]:
        match node:
            case Pixels():
                words = map(
                    _make_field_word, self.channels, self.design.bounds[index + 1], strict=True
                )
                return self.owners[0], dict(enumerate(words))
            case Window():
                return self._lower_window(index, node, varying)
            case Pool():
                with self.netlist.tag_cells(CostTag(index, "pooling")):
                    return self._lower_pool(index, node, varying)
            case _:
                assert_never(node)

    def _add_stage(self, stage: StreamStage) -> ComputeStage:
        owner = ComputeStage(stage, self.netlist)
        self.stages += [stage, owner]
        return owner

    def _export_words(self, owner: ComputeStage, tensor: Tensor, channels: Iterable[int]) -> Words:
        """Return ``channels`` in two's complement, as they leave their ``owner``."""
        words = {}
        for channel in sorted(set(channels)):
            tensor[channel] = word = self.arithmetic.build_twos_complement(tensor[channel])
            words[channel] = _connect_word(word, owner.results.connect_bit)
        return words

    def _lower_window(
        self, index: int, node: Window, varying: list[int]
    ) -> tuple[ComputeStage, Tensor]:
        owner, source = self.owners[node.sources[0]], self.tensors[node.sources[0]]
        with self.netlist.tag_cells(CostTag(index, "offsets")):
            words = self._export_words(owner, source, (node.channels[k] for k in varying))
        window = SlidingWindow(index, owner, node.geometry, self.netlist)
        tensor: Tensor = {}
        for k in varying:
            channel, bounds = node.channels[k], self.design.bounds[index + 1][k]
            tensor[k] = _read_tap_word(
                window, node.taps[k], words[channel], node.padding[channel], bounds
            )
        return self._add_stage(window), tensor

    def _lower_pool(
        self, index: int, node: Pool, varying: list[int]
    ) -> tuple[ComputeStage, Tensor]:
        """Pool along the rows first, which leaves fewer bits to delay and to combine."""
        owner, tensor = self.owners[node.sources[0]], self.tensors[node.sources[0]]
        full, summing = node.geometry, node.operation == "sum"
        across = Geometry(rows=Axis(size=full.rows.size), columns=full.columns)
        down = Geometry(rows=full.rows, columns=Axis(size=full.columns.outputs))
        tap_count, before = full.taps if summing else 1, 1
        tap_bounds = {
            k: Bounds(*(end // tap_count for end in self.design.bounds[index + 1][k]))
            for k in varying
        }
        for geometry in [full] if _has_disjoint_windows(full) else [across, down]:
            words = self._export_words(owner, tensor, varying)
            after = before * geometry.taps if summing else 1
            # Two rows cost no more to combine from a delay line than in an accumulator.
            columns = (
                geometry is down
                and down.taps > 2
                and _has_disjoint_windows(Geometry(rows=down.rows))
            )
            if columns or _has_disjoint_windows(geometry):
                stage = WindowReducer(
                    index, owner, geometry.tap_positions, down.columns.size if columns else 1
                )
                tensor = {
                    k: self._add_reduction(
                        stage, node.operation, words[k], _scale_bounds(tap_bounds[k], after)
                    )
                    for k in varying
                }
                owner = self._add_stage(stage)
            else:
                window, tensor = SlidingWindow(index, owner, geometry, self.netlist), {}
                for k in varying:
                    view = (
                        words[k],
                        node.padding[k] * before,
                        _scale_bounds(tap_bounds[k], before),
                    )
                    taps = [_read_tap_word(window, tap, *view) for tap in range(geometry.taps)]
                    tensor[k] = self._reduce_words(node.operation, taps)
                owner = self._add_stage(window)
            before = after
        return owner, tensor

    def _reduce_words(self, operation: Operation, words: list[Word]) -> Word:
        if operation == "sum":
            return self.arithmetic.build_twos_complement(
                self.arithmetic.make_sum([(w, 1) for w in words])
            )
        while len(words) > 1:
            words = [*words[2:], build_maximum(self.arithmetic, *words[:2])[1]]
        return words[0]

    def _add_reduction(
        self,
        stage: WindowReducer,
        operation: Operation,
        word: Word,
        bounds: Bounds,
        offset: int = 0,
    ) -> Word:
        """Return the maximum of ``word`` over each group, or its sum plus ``offset``."""
        if operation == "maximum":
            bits = self.netlist.add_inputs(len(word.bits))
            stage.reductions.append(Reduction(bits, operation, word.bits))
            width = get_bit_width(*bounds)
            return word_from_bits(extend_word(word._replace(bits=tuple(bits)), width), bounds)
        bits = self.netlist.add_inputs(get_bit_width(*bounds))
        start = (offset + len(stage.groups) * word.offset) % (1 << len(bits))
        stage.reductions.append(Reduction(bits, operation, word.bits[: len(bits)], start))
        return word_from_bits(bits, bounds)

    def _lower_concatenate(
        self, index: int, node: Concatenate, varying: list[int]
    ) -> tuple[ComputeStage, Tensor]:
        """Wait only for the branches of which a channel is read."""
        sources = list_source_channels(self.design, index)
        owners = list(dict.fromkeys(self.owners[sources[k][0]] for k in varying))
        if len(owners) < 2:
            live = self.readers[index + 1]
            tensor = lower_node(self.design, index, self.arithmetic, self.tensors, live)
            return owners[0] if owners else self.owners[node.sources[0]], tensor
        join, tensor = Join(index, owners, self.netlist), {}
        with self.netlist.tag_cells(CostTag(index, "offsets")):
            for k in varying:
                source, channel = sources[k]
                owner = self.owners[source]
                word = self._export_words(owner, self.tensors[source], [channel])[channel]
                tensor[k] = _connect_word(word, join.branches[owner].connect_bit)
        return self._add_stage(join), tensor

    def _lower_dense_layer(
        self, index: int, layer: DenseLayer
    ) -> tuple[ComputeStage, Tensor] | None:
        """Build ``layer`` from lanes, or return None if it is smaller unrolled."""
        netlist, grids, source = self.netlist, self.design.grids, self.owners[layer.image]
        positions = grids[layer.image].positions
        time_slots = allocate_time_slots(layer, positions, max(positions, grids[1].positions))
        serializer = Serializer(index, source, time_slots, netlist)
        channels = (addend.channel for addends in layer.addends.values() for addend in addends)
        words = self._export_words(source, self.tensors[layer.image], channels)
        owner = self._add_stage(serializer)
        stage = WindowReducer(index, owner, np.arange(serializer.min_period)[:, None])
        lanes = LaneBuilder(serializer, words, self.arithmetic)
        tensor = Tensor()
        first = len(netlist.cells)
        with netlist.tag_cells(CostTag(index, "lanes")):
            for neuron, addends in layer.addends.items():
                increment, correction = lanes.build_neuron(addends)
                word = _connect_word(
                    self.arithmetic.build_twos_complement(increment, avoid_inverted=True),
                    owner.results.connect_bit,
                )
                bounds, offset = self.design.bounds[index + 1][neuron], layer.offsets[neuron]
                tensor[neuron] = self._add_reduction(
                    stage, "sum", word, bounds, offset + correction
                )
        cost = estimate_lane_cost(
            serializer, netlist.cells[first:], stage.reductions, self.schedule
        )
        cheaper = cost < estimate_unrolled_cost(layer, words, netlist.target)
        return (self._add_stage(stage), tensor) if cheaper else None

    def _lower_outputs(self, ports: Interface) -> tuple[list[int], list[int]]:
        words = build_scores(self.design, self.arithmetic, self.tensors[-1])
        scores = [bit for word in words for bit in extend_word(word, ports.scores.fields[0].bits)]
        outputs = scores
        if ports.score_signal:
            outputs = build_argmax(words, self.netlist, trials=self.arithmetic.trials)
        connect_bit = self.owners[-1].results.connect_bit
        return list(map(connect_bit, outputs)), list(map(connect_bit, scores))

    def _lower_range_check(self, positions: int) -> tuple[StreamStage, int]:
        """Check each position as it arrives, and take the maximum over the frame."""
        violation = build_range_check(self.netlist, self.channels)
        if not violation:
            return self.output_stage, 0
        check = ComputeStage(self.stages[0], self.netlist)
        reducer = WindowReducer(None, check, np.arange(positions)[:, None])
        (flag,) = bits = self.netlist.add_inputs(1)
        reducer.reductions.append(
            Reduction(bits, "maximum", [check.results.connect_bit(violation)])
        )
        self.stages += [check, reducer]
        return reducer, flag

    def _prune_stages(self) -> None:
        """Keep only the stages and bits that the outputs depend on."""
        live = {bit & -2 for bit in (*self.outputs, *self.scores, self.flag)}
        needed: set[StreamStage] = {self.output_stage, self.flag_stage}
        for stage in reversed(self.stages):
            if stage in needed:
                needed.update(stage.sources)
                live.update([bit & -2 for bit in stage.prune_outputs(live)])
        self.stages = [stage for stage in self.stages if stage in needed]


def _make_field_word(slot: Slot, bounds: Bounds) -> Word:
    return word_from_bits(
        [2 * (slot.lsb + bit_index + 1) for bit_index in range(slot.bits)], bounds
    )


def _connect_word(word: Word, connect_bit: Callable[[int], int]) -> Word:
    return word._replace(bits=tuple(map(connect_bit, word.bits)))


def _read_tap_word(
    window: SlidingWindow, tap: int, word: Word, padding: int, bounds: Bounds
) -> Word:
    bits = enumerate(extend_word(word, get_bit_width(*bounds)))
    return word_from_bits(
        [window.read_tap(tap, bit, padding >> bit_index & 1) for bit_index, bit in bits], bounds
    )


def _has_disjoint_windows(geometry: Geometry) -> bool:
    """Return whether the windows have several taps and no padding, and do not interleave."""
    if geometry.padded or geometry.taps == 1:
        return False
    positions = geometry.tap_positions
    return bool((positions[-1, :-1] < positions[0, 1:]).all())


def _scale_bounds(bounds: Bounds, factor: int) -> Bounds:
    return Bounds(bounds.low * factor, bounds.high * factor)
