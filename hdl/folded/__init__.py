"""The folded engine: a design that a few adders execute from memory, with no multiplier."""

from binsum.hdl.folded.engine import FoldedEngine, FoldingPlan

__all__ = ["FoldedEngine", "FoldingPlan"]
