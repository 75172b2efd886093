"""The integer model: every operation that affects a value, and its reference evaluation."""

from binsum.quant.design.base import Bounds, Integers
from binsum.quant.design.builder import DesignBuilder
from binsum.quant.design.design import Design
from binsum.quant.design.geometry import FLAT, Axis, Geometry, Grid
from binsum.quant.design.inference import Node
from binsum.quant.design.lookup import Lookup, Pin, TruthTable
from binsum.quant.design.nodes import (
    BinaryAdder,
    Concatenate,
    Neuron,
    PointwiseNode,
    Product,
    Requantize,
    Sum,
    Table,
    Thresholds,
)
from binsum.quant.design.ports import Field, Output, get_bit_width
from binsum.quant.design.spatial import Pixels, Pool, SpatialNode, Window

__all__ = [
    "FLAT",
    "Axis",
    "BinaryAdder",
    "Bounds",
    "Concatenate",
    "Design",
    "DesignBuilder",
    "Field",
    "Geometry",
    "Grid",
    "Integers",
    "Lookup",
    "Neuron",
    "Node",
    "Output",
    "Pin",
    "Pixels",
    "PointwiseNode",
    "Pool",
    "Product",
    "Requantize",
    "SpatialNode",
    "Sum",
    "Table",
    "Thresholds",
    "TruthTable",
    "Window",
    "get_bit_width",
]
