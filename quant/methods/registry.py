"""The table of quantization methods, by the name that options and reports use."""

import numpy as np

from binsum.quant.methods import cost_aware, cost_aware_sweep, recursive, rounding, tables
from binsum.quant.methods.cost_aware_training import NAME as COST_AWARE_NAME
from binsum.quant.methods.exact import method
from binsum.quant.methods.interface import QuantizationMethod

METHODS = {
    COST_AWARE_NAME: QuantizationMethod(
        quantize=cost_aware.quantize, plan_sweep=cost_aware_sweep.plan_sweep
    ),
    recursive.NAME: QuantizationMethod(quantize=recursive.quantize),
    rounding.NAME: QuantizationMethod(quantize=rounding.quantize, plan_sweep=rounding.plan_sweep),
    tables.NAME: QuantizationMethod(quantize=tables.quantize),
    method.NAME: QuantizationMethod(
        quantize=method.quantize,
        select_ports=method.select_ports,
        precision=np.float64,
        is_lossless=True,
    ),
}
