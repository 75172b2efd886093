"""The position of a folded layer's sliding windows."""

from functools import partial

from binsum.hdl.primitives.bus import Bus, build_bus_mux, make_constant_bus
from binsum.hdl.primitives.rtl import RtlBuilder
from binsum.quant.design import Axis, Geometry


class WindowCounters:
    """Tracks the windows of one layer. They move at ``advance``, and restart at ``last``."""

    def __init__(self, rtl: RtlBuilder, advance: Bus, last: Bus) -> None:
        self.rtl, self.advance, self.last = rtl, advance, last
        self._columns: dict[Geometry, tuple[Bus, Bus]] = {}
        self._origins: dict[tuple[Geometry, int], Bus] = {}
        self._inside: dict[Geometry, dict[str, list[Bus]]] = {}

    def get_origin(self, geometry: Geometry, pitch: int) -> Bus:
        """Return the window's address offset, with ``pitch`` words per position."""
        if (geometry, pitch) not in self._origins:
            rows, columns, graph = geometry.rows, geometry.columns, self.rtl.graph
            along = columns.stride * pitch
            down = rows.stride * columns.size * pitch - (columns.outputs - 1) * along
            origin = self.rtl.add_register(
                "origin", (geometry.source.positions * pitch).bit_length()
            )
            step = make_constant_bus(graph, along)
            if rows.outputs > 1:
                _, row_ends = self._get_column(geometry)
                step = build_bus_mux(row_ends, make_constant_bus(graph, down), step)
            following = build_bus_mux(self.last, make_constant_bus(graph, 0), origin + step)
            self.rtl.drive_register(origin, following, self.advance)
            self._origins[geometry, pitch] = origin
        return self._origins[geometry, pitch]

    def get_inside_flags(self, geometry: Geometry) -> dict[str, list[Bus]]:
        """Return, for each padded axis, whether each of its taps is now inside the image."""
        if geometry not in self._inside:
            column, wraps = self._get_column(geometry)
            row, _ = self.rtl.add_counter("window_row", geometry.rows.outputs, wraps)
            axes = {"row": (geometry.rows, row), "column": (geometry.columns, column)}
            self._inside[geometry] = {
                name: self._build_inside_flags(axis, index)
                for name, (axis, index) in axes.items()
                if axis.padded
            }
        return self._inside[geometry]

    def _get_column(self, geometry: Geometry) -> tuple[Bus, Bus]:
        if geometry not in self._columns:
            length = geometry.columns.outputs
            self._columns[geometry] = self.rtl.add_counter("window_column", length, self.advance)
        return self._columns[geometry]

    def _build_inside_flags(self, axis: Axis, index: Bus) -> list[Bus]:
        flags, make_bus = [], partial(make_constant_bus, self.rtl.graph)
        for sources in axis.tap_positions:
            first, end = int((sources < 0).sum()), int((sources < axis.size).sum())
            inside = make_bus(int(first < end))
            if 0 < first < end:
                inside = index > make_bus(first - 1)
            if first < end < axis.outputs:
                inside &= make_bus(end) > index
            flags.append(self.rtl.add_wire("inside", inside))
        return flags
