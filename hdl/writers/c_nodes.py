"""Each node kind in C: its constant arrays, and statements for one element of its tensor."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import assert_never

from binsum.quant.design import (
    Design,
    Geometry,
    Lookup,
    Node,
    Pixels,
    Pool,
    Window,
)
from binsum.quant.design.nodes import Concatenate, Product, Requantize, Sum, Table, Thresholds

Arrays = Mapping[str, Sequence[int]]


@dataclass(frozen=True)
class NodeLoop:
    """The ``statements`` define ``value``, which is channel ``k`` at ``position``."""

    kind: str
    positions: int
    channels: int
    arrays: Arrays
    statements: Sequence[str]


@dataclass(frozen=True)
class _CArray:
    array: str
    channels: int

    def format_read(self, channel: str, position: str = "position") -> str:
        return f"{self.array}[{position} * {self.channels} + {channel}]"


def translate_nodes(design: Design) -> list[NodeLoop]:
    tensors = [
        _CArray(f"work->tensor{index}" if index else "codes", len(channels))
        for index, channels in enumerate(design.bounds)
    ]
    result = []
    for node, grid, tensor in zip(design.nodes, design.grids[1:], tensors[1:], strict=True):
        code = _translate_node(node, [tensors[source] for source in node.sources])
        result.append(NodeLoop(node.kind, grid.positions, tensor.channels, *code))
    return result


def _translate_node(node: Node, sources: Sequence[_CArray]) -> tuple[Arrays, list[str]]:
    source = sources[0]
    row_loop = "for (long i = starts[k]; i < (long)starts[k + 1]; i++)"
    match node:
        case Sum():
            totals = [neuron.compute_weights() for neuron in node.neurons]
            return {
                "offsets": [neuron.offset for neuron in node.neurons],
                "channels": list(chain(*totals)),
                **_flatten_rows("weights", (list(weights.values()) for weights in totals)),
            }, [
                "int64_t value = offsets[k];",
                row_loop,
                f"  value += weights[i] * {source.format_read('channels[i]')};",
            ]
        case Requantize():
            return node.model_dump(include={"channels", "shifts", "lows", "highs"}), [
                f"int64_t value = {source.format_read('channels[k]')};",
                # C leaves the shift of a negative number to the compiler.
                "value = value < 0 ? ~(~value >> shifts[k]) : value >> shifts[k];",
                "value = value < lows[k] ? lows[k] : value > highs[k] ? highs[k] : value;",
            ]
        case Thresholds():
            return {"channels": node.channels, **_flatten_rows("levels", node.levels)}, [
                "int64_t value = 0;",
                row_loop,
                f"  value += {source.format_read('channels[k]')} >= levels[i];",
            ]
        case Table():
            return {"firsts": node.firsts, **_flatten_rows("entries", node.entries)}, [
                f"const int64_t index = {source.format_read('k')} - firsts[k];",
                "const int64_t value = entries[starts[k] + index];",
            ]
        case Lookup():
            contents = [table.pack_contents() for table in node.tables]
            return {
                **_flatten_rows("channels", node.channels),
                "bits": list(chain(*node.bits)),
                "firsts": list(accumulate(map(len, contents), initial=0)),
                "contents": list(chain(*contents)),
            }, [
                "uint64_t address = 0;",
                row_loop,
                f"  address |= ((uint64_t){source.format_read('channels[i]')} >> bits[i] & 1)"
                " << (i - starts[k]);",
                "const int64_t value = contents[firsts[k] + address / 8] >> address % 8 & 1;",
            ]
        case Product():
            return {"left": node.left, "right": node.right}, [
                f"const int64_t value = {source.format_read('left[k]')}",
                f"  * {source.format_read('right[k]')};",
            ]
        case Concatenate():
            ends = accumulate(part.channels for part in sources)
            choices = (
                f"  k < {end} ? {part.format_read(f'k - {end - part.channels}')} :"
                for part, end in zip(sources, ends, strict=True)
            )
            return {}, ["const int64_t value =", *choices, "  0;"]
        case Pixels():
            return {"inputs": node.inputs}, [
                f"const int64_t value = codes[inputs[position * {node.table.shape[1]} + k]];"
            ]
        case Window():
            return node.model_dump(include={"padding", "taps", "channels"}), [
                "const long tap = taps[k];",
                *_translate_tap(node.geometry, source, "channels[k]"),
                "const int64_t value = tap_value;",
            ]
        case Pool():
            combined = (
                "value + tap_value"
                if node.operation == "sum"
                else "tap_value > value ? tap_value : value"
            )
            return {"padding": node.padding}, [
                "int64_t value = 0;",
                f"for (long tap = 0; tap < {node.geometry.taps}; tap++) {{",
                *(f"  {line}" for line in _translate_tap(node.geometry, source, "k")),
                f"  value = !tap ? tap_value : {combined};",
                "}",
            ]
        case _:
            assert_never(node)


def _translate_tap(geometry: Geometry, source: _CArray, channel: str) -> list[str]:
    """Return statements that define ``tap_value``: a channel at the window's ``tap``."""
    rows, columns = geometry.rows, geometry.columns
    coordinates = [
        f"const long {name} = position {part} {columns.outputs} * {axis.stride}"
        f" + tap {part} {columns.kernel} * {axis.dilation} - {axis.before};"
        for name, part, axis in (("row", "/", rows), ("column", "%", columns))
    ]
    pixel = source.format_read(channel, f"(row * {columns.size} + column)")
    return [
        *coordinates,
        f"const int inside = row >= 0 && row < {rows.size}"
        f" && column >= 0 && column < {columns.size};",
        f"const int64_t tap_value = inside ? {pixel} : padding[{channel}];",
    ]


def _flatten_rows(name: str, rows: Iterable[Sequence[int]]) -> Arrays:
    """Return ``rows`` of any lengths, concatenated. Row ``k`` starts at ``starts[k]``."""
    rows = list(rows)
    return {"starts": list(accumulate(map(len, rows), initial=0)), name: list(chain(*rows))}
