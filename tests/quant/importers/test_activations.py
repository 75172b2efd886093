import numpy as np
import pytest

from binsum.quant.graph import activations as a

SMOOTH = [
    *(a.Sigmoid(), a.LeakyRelu(0.1), a.Clip(-1, 2), a.Elu(0.7), a.Softplus(), a.Softsign()),
    *(a.Silu(), a.HardSwish(), a.Mish(), a.Gelu(), a.TanhGelu()),
]


@pytest.mark.parametrize("activation", SMOOTH, ids=lambda each: type(each).__name__)
def test_the_derivative_is_the_slope_of_the_value(activation):
    sums = np.linspace(-6, 6, 121) + 0.013
    slopes = (activation.value(sums + 1e-6) - activation.value(sums - 1e-6)) / 2e-6
    derivatives = activation.derivative(sums, activation.value(sums))
    np.testing.assert_allclose(derivatives, slopes, atol=1e-6)


@pytest.mark.parametrize("activation", [*SMOOTH, a.Sign()], ids=lambda each: type(each).__name__)
@pytest.mark.filterwarnings("error")
def test_huge_sums_stay_finite_and_in_single_precision(activation):
    sums = np.array([-1e9, 0, 1e9], np.float32)
    values = activation.value(sums)
    for result in (values, activation.derivative(sums, values)):
        assert result.dtype == np.float32
        assert np.isfinite(result).all()
