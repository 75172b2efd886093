"""Evaluates a netlist's cells without Amaranth or a simulator."""

import numpy as np

from binsum.hdl.netlist.cells import Lut


def evaluate_cells(cells, input_bits, outputs):
    """Return a row of bits for each literal in ``outputs``, given one for each input net."""
    nets = dict(enumerate([np.zeros_like(input_bits[0]), *input_bits]))

    def evaluate_literal(number):
        return nets[number >> 1] ^ (number & 1)

    def evaluate_function(inputs, table):
        rows = sum(
            (evaluate_literal(bit) << bit_index for bit_index, bit in enumerate(inputs)), nets[0]
        )
        return np.array([table >> row & 1 for row in range(1 << len(inputs))])[rows]

    for cell in cells:
        if isinstance(cell, Lut):
            nets[cell.outputs[0]] = evaluate_function(*cell.function)
            continue
        carry = evaluate_literal(cell.carry_in)
        for bit_index, net in enumerate(cell.outputs):
            if bit_index < len(cell.direct):
                carry = (
                    carry
                    + evaluate_literal(cell.direct[bit_index])
                    + evaluate_function(*cell.operand[bit_index])
                )
            nets[net], carry = carry & 1, carry >> 1
    return np.array([evaluate_literal(number) for number in outputs])


def compute_outputs(engine, codes):
    """Return the integers on an engine's output port, for rows of input integers."""
    columns = zip(np.asarray(codes).T, engine.design.inputs, strict=True)
    bits = [column >> bit_index & 1 for column, field in columns for bit_index in range(field.bits)]
    padded = engine.outputs + [0] * (engine.ports.output.width - len(engine.outputs))
    outputs = evaluate_cells(engine.cells, bits, padded).T.astype(np.uint8)
    return engine.ports.output.unpack(np.packbits(outputs, axis=1, bitorder="little"))
