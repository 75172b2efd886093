"""The streaming engine for images: one position per cycle, through line buffers."""

from binsum.hdl.streaming.engine import StreamedCircuit

__all__ = ["StreamedCircuit"]
