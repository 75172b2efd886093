"""Code shared by the peers' scripts: arguments, the float network, and alkaid's back end.

These scripts run in an environment of their own (requirements.txt) and never import binsum.

A run writes these files to its output directory:

peer.v
    The combinational design. Input `n` is bits `n * input_bits` and up of `model_inp`. The scores
    are packed in `model_out` likewise, in the fixed-point format that result.json gives.
pipelined.v
    The same function and ports, plus `clk`, with registered inputs and outputs.
logic.json.gz
    alkaid's own program, which `alkaid.types.CombLogic.load` reads back.
result.json
    The measurements. It is written last, so a directory that contains it is complete.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from alkaid.codegen import RTLModel
from alkaid.trace import FVArray, HWConfig, trace
from alkaid.types import CombLogic
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.integer[Any]]


class Dense(NamedTuple):
    """`x @ weights + bias`. A ReLU follows every layer of a network but the last."""

    weights: Floats
    bias: Floats


@dataclass(frozen=True)
class Dataset:
    """Raw integer port values, and each row's class as an index into the scores."""

    x_train: Integers
    y_train: Integers
    x_test: Integers
    y_test: Integers


class Stopwatch:
    """Measures the time since its creation. CPU time covers all threads of the process."""

    def __init__(self) -> None:
        self._cpu, self._wall = time.process_time(), time.perf_counter()

    def get_elapsed(self) -> dict[str, float]:
        return {
            "cpu_seconds": round(time.process_time() - self._cpu, 2),
            "wall_seconds": round(time.perf_counter() - self._wall, 2),
        }


def create_argument_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser of the arguments that are common to all peers."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", type=Path, help="a dense ReLU classifier, as ONNX")
    parser.add_argument("rows", type=Path, help=".npz with x_train, y_train, x_test and y_test")
    parser.add_argument("--input-bits", type=int, required=True, help="of each unsigned input")
    parser.add_argument("--out", type=Path, required=True, help="the output directory")
    parser.add_argument(
        "--latency-cutoff",
        type=float,
        default=2.5,
        help="alkaid's delay per pipeline stage, where an adder takes about 1.2",
    )
    return parser


def read_dataset(path: Path, *, input_bits: int) -> Dataset:
    """Read the rows, and exit unless every input fits its port."""
    with np.load(path) as stored:
        x_train, x_test = (stored[name] for name in ("x_train", "x_test"))
        y_train, y_test = (stored[name].astype(np.int64).ravel() for name in ("y_train", "y_test"))
    port_type = np.min_scalar_type(2**input_bits - 1)
    for x in (x_train, x_test):
        if x.min() < 0 or x.max() >= 2**input_bits or np.any(x != np.floor(x)):
            raise SystemExit(f"{path}: inputs must be integers from 0 to {2**input_bits - 1}")
    x_train, x_test = (x.reshape(len(x), -1).astype(port_type) for x in (x_train, x_test))
    return Dataset(x_train, y_train, x_test, y_test)


def read_network(path: Path, *, inputs: int) -> list[Dense]:
    """Read a chain of affine steps and ReLUs, folding each run of affine steps into one layer.

    A final softmax is dropped, since it does not change which score is highest.
    """
    graph = onnx.load(path).graph
    constants = {
        tensor.name: onnx.numpy_helper.to_array(tensor).astype(np.float64)
        for tensor in graph.initializer
    }
    layers: list[Dense] = []
    weights, bias = np.eye(inputs), np.zeros(inputs)
    activation = next(port.name for port in graph.input if port.name not in constants)
    for node_number, node in enumerate(graph.node, start=1):
        operands = [constants[name] for name in node.input if name in constants]
        chained = [name for name in node.input if name and name not in constants] == [activation]
        ordered = node.op_type in ("Add", "Mul") or node.input[:1] == [activation]
        options = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
        match node.op_type if chained and ordered else None:
            case "Mul" | "Div":
                scale = operands[0].ravel() ** (1 if node.op_type == "Mul" else -1)
                weights, bias = weights * scale, bias * scale
            case "Add" | "Sub":
                bias = bias + operands[0].ravel() * (1 if node.op_type == "Add" else -1)
            case "Gemm" | "MatMul" if not options.get("transA"):
                matrix = operands[0].T if options.get("transB") else operands[0]
                matrix = matrix * options.get("alpha", 1)
                weights, bias = weights @ matrix, bias @ matrix
                if len(operands) == 2:
                    bias = bias + operands[1].ravel() * options.get("beta", 1)
            case "Relu":
                layers.append(Dense(weights, bias))
                weights, bias = np.eye(len(bias)), np.zeros(len(bias))
            case "Cast" | "Flatten" | "Identity" | "Reshape":
                pass
            case "Softmax" | "LogSoftmax" if node_number == len(graph.node):
                pass
            case _:
                raise SystemExit(
                    f"{path}: node {node_number} ({node.op_type}) is not a dense ReLU operation"
                )
        activation = node.output[0]
    return [*layers, Dense(weights, bias)]


def compute_activations(layers: list[Dense], x: Integers) -> list[Floats]:
    """Return the input activations of each layer of the float network, then the scores."""
    activations = [x.astype(np.float64)]
    for layer in layers[:-1]:
        activations.append(np.maximum(activations[-1] @ layer.weights + layer.bias, 0))
    return [*activations, activations[-1] @ layers[-1].weights + layers[-1].bias]


def compute_accuracy(scores: Floats, labels: Integers) -> float:
    """Return the fraction of rows whose argmax (the first, in a tie) equals the label."""
    return float(np.mean(scores.argmax(axis=1) == labels))


def compile_logic(
    network: Callable[[FVArray], FVArray], *, inputs: int, input_bits: int
) -> CombLogic:
    """Compile `network`, applied to one row of raw ports, with alkaid and no delay constraint."""
    zeros = np.zeros((1, inputs), dtype=np.int64)
    ports = FVArray.from_kif(
        zeros, zeros + input_bits, zeros, HWConfig(1, 1, -1), solver_options={"hard_dc": -1}
    )
    return trace(ports, network(ports))


def _write_verilog(
    logic: CombLogic, path: Path, *, input_bits: int, latency_cutoff: float = -1
) -> RTLModel:
    with tempfile.TemporaryDirectory() as directory:
        # Yosys has no three-input carry chain to map alkaid's ternary adders to.
        design = RTLModel(
            logic, directory, path.stem, latency_cutoff=latency_cutoff, ternary_fuse=False
        )
        design.write()
        path.write_text(
            "\n".join(file.read_text() for file in sorted(Path(directory).rglob("*.v")))
        )
    # alkaid's wrapper pads every input to the widest one, which must be the port's own format.
    port = np.max(design.fsm.inp_signals[0].precisions, axis=0).tolist()
    if port != [0, input_bits, 0]:
        raise SystemExit(f"{path}: alkaid made ports of format {port}, not u{input_bits}")
    return design


def write_results(
    logic: CombLogic,
    layers: list[Dense],
    rows: Dataset,
    arguments: argparse.Namespace,
    *,
    expected: Floats,
    measurements: dict[str, Any],
) -> None:
    """Write the output files. `expected` contains the test scores of the quantized model."""
    output_directory: Path = arguments.out
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "result.json").unlink(missing_ok=True)
    logic.save(output_directory / "logic.json.gz")
    bits = arguments.input_bits
    design = _write_verilog(logic, output_directory / "peer.v", input_bits=bits)
    pipelined = _write_verilog(
        logic,
        output_directory / "pipelined.v",
        input_bits=bits,
        latency_cutoff=arguments.latency_cutoff,
    )
    scores = logic.predict(rows.x_test.astype(np.float64), n_threads=1)
    signed, integer_bits, fraction_bits = np.max(
        design.fsm.out_signals[0].precisions, axis=0
    ).tolist()
    result = {
        **measurements,
        "top": "peer_wrapper",
        "pipelined_top": "pipelined_wrapper",
        "inputs": logic.shape[0],
        "scores": logic.shape[1],
        "score_format": {
            "signed": bool(signed),
            "bits": signed + integer_bits + fraction_bits,
            "fraction_bits": fraction_bits,
        },
        "test_accuracy": compute_accuracy(scores, rows.y_test),
        "float_test_accuracy": compute_accuracy(
            compute_activations(layers, rows.x_test)[-1], rows.y_test
        ),
        "test_rows": len(scores),
        "rows_differing_from_model": int(np.any(scores != expected, axis=1).sum()),
        "estimated_luts": round(logic.cost),
        "estimated_delay": round(logic.latency[1], 2),
        "pipeline_latency_cycles": pipelined.fsm.out_signals[0].schedule.bias,
        "pipeline_register_bits": int(pipelined.reg_bits),
        "total_cpu_seconds": round(time.process_time(), 2),
        "settings": {
            name: value for name, value in vars(arguments).items() if not isinstance(value, Path)
        },
        "versions": dict(sorted((package.name, package.version) for package in distributions())),
    }
    partial_path = output_directory / "result.json.part"
    partial_path.write_text(json.dumps(result, indent=2) + "\n")
    partial_path.replace(output_directory / "result.json")
    accuracy, luts = result["test_accuracy"], result["estimated_luts"]
    print(f"{output_directory}: {accuracy:.2%}, an estimated {luts} LUTs")
