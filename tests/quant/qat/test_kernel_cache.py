"""Kernels compute the same bits whether Numba has just compiled them or loaded them from disk."""

import os
import subprocess
import sys
from hashlib import sha256

import numpy as np
import pytest

from binsum.quant.design import Axis, Geometry
from binsum.quant.graph.spatial import WindowVertex
from binsum.quant.qat.addends import NoiseSource
from binsum.quant.qat.convolution import ConvolutionAddends
from binsum.quant.qat.signed_digits import quantize_weights


def print_result_digests():
    """Run the kernels that call other kernels, and print a digest of each result."""
    rng, axis = np.random.default_rng(0), Axis(size=7, kernel=3)
    addends = ConvolutionAddends(
        WindowVertex(Geometry(rows=axis, columns=axis), np.zeros(2)),
        rng.normal(size=(18, 4)),
        rng.normal(size=4),
        has_padding_flag=False,
        bits=np.full(18, 5),
        max_bits=np.full(18, 8),
        sum_deviations=np.ones(4),
    )
    addends.noise = NoiseSource(rng)
    results = []
    for sample_count in (1, 5, 32, 37):
        sums, pullback = addends.rule(rng.random((49 * sample_count, 2), np.float32))
        duals = pullback(rng.standard_normal(sums.shape, np.float32), True)
        results += [sums, *duals.arguments, *duals.parameters.values()]
    inverse = np.linalg.inv(np.cov(rng.normal(size=(20, 100))))
    results += quantize_weights(inverse, rng.normal(size=20), np.full(20, 1e-3, np.float32))
    print(*(sha256(result.tobytes()).hexdigest() for result in results))


@pytest.mark.heavy
def test_results_do_not_depend_on_the_disk_cache(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, __file__]
    cold_digests = subprocess.check_output(command, env=environment, text=True).split()
    assert any(tmp_path.rglob("*.nbc"))
    warm_digests = subprocess.check_output(command, env=environment, text=True).split()
    assert cold_digests
    assert warm_digests == cold_digests


if __name__ == "__main__":
    print_result_digests()
