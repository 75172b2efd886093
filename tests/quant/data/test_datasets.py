"""The training set decides how the other datasets' columns are read."""

import numpy as np
import pandas as pd
import pytest

from binsum import BinsumError
from binsum.quant.data.datasets import read_datasets
from binsum.quant.graph.layers import Layer, LayeredNetwork
from binsum.quant.graph.model import Model
from binsum.quant.graph.vertices import Adder

MODEL = Model(LayeredNetwork(2, [Layer((0,), Adder(np.eye(2), np.zeros(2)), None)]), (2,))
FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)), columns=["a", "b"])
LABELLED = FRAME.assign(state=["ok", "bad"] * 15)


@pytest.mark.parametrize("extra", [{"timestamp": "2026-01-01 00:00"}, {"class": 3}, {"c": 0.5}])
def test_a_test_set_with_extra_columns_keeps_the_label_column(extra):
    datasets = read_datasets(MODEL, LABELLED, [LABELLED.assign(**extra), FRAME], None, 2)
    labelled, unlabelled = datasets.others
    assert labelled.labels.tolist() == LABELLED["state"].tolist()
    assert np.array_equal(labelled.inputs, datasets.training.inputs)
    assert unlabelled.labels is None


def test_a_surplus_text_column_is_named():
    with pytest.raises(BinsumError, match="'timestamp'") as error:
        read_datasets(MODEL, LABELLED.assign(timestamp="2026-01-01 00:00"), [], "state", 2)
    assert "--label" not in str(error.value)
