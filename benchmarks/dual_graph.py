"""Benchmarks autodiff: backward against forward passes, and a training step against PyTorch's.

    python benchmarks/dual_graph.py [--cases DIRECTORY [--torch PYTHON]]

DIRECTORY has a subdirectory with a model.onnx for each case. PYTHON is an interpreter that has
PyTorch. Times are CPU time on one thread, the best of seven runs, in single precision.
"""

import argparse
import subprocess
import time
import timeit
from collections.abc import Callable, Sequence
from itertools import pairwise, repeat
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from binsum.quant.graph.activations import Relu
from binsum.quant.graph.dual_graph import Network
from binsum.quant.graph.losses import create_loss
from binsum.quant.graph.vertices import Adder
from binsum.quant.importers import load_model
from binsum.quant.training import BATCH_ROWS, descend

RNG = np.random.default_rng(0)


def measure_seconds(call: Callable[[], object]) -> float:
    return min(timeit.repeat(call, timer=time.process_time, number=20, repeat=7)) / 20


def make_dense_network(sizes: Sequence[int]) -> Network:
    network = Network(sizes[0])
    for shape in pairwise(sizes):
        weights = RNG.standard_normal(shape, np.float32) / shape[0] ** 0.5
        network.add(Adder(weights, np.zeros(shape[1], np.float32)))
        network.add(Relu())
    return Network(sizes[0], network.steps[:-1])


def benchmark_passes(width: int) -> str:
    """Time both passes; the backward pass computes all gradients, including the inputs'."""
    network = make_dense_network([width] * 4)
    rows = RNG.standard_normal((BATCH_ROWS, width), np.float32)
    trace = network.forward(rows)
    forward = measure_seconds(lambda: network.forward(rows))
    backward = measure_seconds(lambda: trace.backward(rows))
    return (
        f"{3 * width * (width + 1):>9,} parameters: forward {forward * 1e6:6.0f} us, "
        f"backward {backward * 1e6:6.0f} us, ratio {backward / forward:.2f}"
    )


def measure_step_seconds(sizes: Sequence[int]) -> float:
    network, loss = make_dense_network(sizes), create_loss(classifier=sizes[-1] > 1)
    inputs = RNG.standard_normal((BATCH_ROWS, sizes[0]), np.float32)
    batches = repeat((inputs, RNG.random((BATCH_ROWS, sizes[-1]), np.float32)))
    adam = descend(network, batches, loss, [1e-5])
    return measure_seconds(lambda: descend(network, batches, loss, [1e-5], optimizer=adam))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--cases", type=Path)
    parser.add_argument("--torch", type=Path)
    options = parser.parse_args()
    for width in (18, 57, 182, 577):
        print(benchmark_passes(width))
    if not options.cases:
        return
    paths = sorted([*options.cases.glob("*/model.onnx"), *options.cases.glob("*/large.onnx")])
    networks = [load_model(path).network for path in paths]
    sizes = [network.channel_counts for network in networks]
    shapes = ["-".join(map(str, each)) for each in sizes]
    torch_timings = [""] * len(shapes)
    if options.torch:
        command = [options.torch, Path(__file__).with_name("torch_step.py"), str(BATCH_ROWS)]
        times = subprocess.check_output([*command, *shapes], text=True).split()
        torch_timings = [f", PyTorch {float(each) * 1e6:.0f} us" for each in times]
    for path, each, shape, torch_timing in zip(paths, sizes, shapes, torch_timings, strict=True):
        microseconds = measure_step_seconds(each) * 1e6
        print(f"{path.parent.name} {shape}: {microseconds:.0f} us per step{torch_timing}")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
