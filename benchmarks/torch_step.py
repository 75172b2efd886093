"""Prints the CPU time of a PyTorch training step. dual_graph.py runs it in a subprocess."""

import sys
import time
import timeit
from itertools import pairwise

import torch


def measure_step_seconds(batch_size: int, sizes: list[int]) -> float:
    layers = [
        part for pair in pairwise(sizes) for part in (torch.nn.Linear(*pair), torch.nn.ReLU())
    ]
    network = torch.nn.Sequential(*layers[:-1])
    optimizer = torch.optim.Adam(network.parameters(), 1e-5, fused=True)
    inputs, targets = torch.randn(batch_size, sizes[0]), torch.rand(batch_size, sizes[-1])
    loss = torch.nn.CrossEntropyLoss() if sizes[-1] > 1 else torch.nn.MSELoss()

    def run_step() -> None:
        optimizer.zero_grad()
        loss(network(inputs), targets).backward()
        optimizer.step()

    return min(timeit.repeat(run_step, timer=time.process_time, number=20, repeat=7)) / 20


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for shape in sys.argv[2:]:
        print(measure_step_seconds(int(sys.argv[1]), [int(size) for size in shape.split("-")]))
