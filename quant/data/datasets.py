"""Reads the training, validation and test sets of one model, with consistent column order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from binsum.quant.data.reading import check_label_option, read_samples
from binsum.quant.data.samples import ColumnRequest, Samples, create_default_names
from binsum.quant.data.sources import identify_source
from binsum.quant.graph.model import Model
from binsum.support.errors import BinsumError


class Datasets(NamedTuple):
    """The datasets of a model. ``notes`` describe how the model and the rows were interpreted."""

    training: Samples
    others: list[Samples | None]
    input_names: tuple[str, ...]
    notes: list[str]


def read_datasets(
    model: Model,
    data: object,
    other_sources: Sequence[object],
    label: str | None,
    output_count: int | None,
) -> Datasets:
    """Read sources that ``read_data`` accepts, or None. The header of ``data`` names the inputs.

    A source that is passed twice is read once, so it may be a pipe.
    """
    input_count = model.network.inputs
    datasets: dict[object, Samples] = {}

    def read_source(
        source: object, input_names: Sequence[str] | None, label_names: Sequence[str] = ()
    ) -> Samples:
        if (key := identify_source(source)) not in datasets:
            request = ColumnRequest(
                input_count, output_count, input_names, label, known_label_names=label_names
            )
            datasets[key] = read_samples(source, request)
            _check_axis_order(datasets[key], model.input_shape)
        return datasets[key]

    if data is None:
        training = Samples(np.empty((0, input_count)), None, "no data", model.input_shape)
    else:
        training = read_source(data, model.input_names)
        training.check_row_count()
    names = training.input_names or model.input_names or create_default_names(input_count)
    label_names = training.label_names or ()
    others = [
        None if source is None else read_source(source, names, label_names)
        for source in other_sources
    ]
    check_label_option(label, list(datasets.values()))
    notes = dict.fromkeys(note for samples in datasets.values() for note in samples.notes)
    return Datasets(training, others, names, [*model.notes, *notes])


def _check_axis_order(samples: Samples, input_shape: tuple[int, ...]) -> None:
    stored, expected = ([size for size in x if size > 1] for x in (samples.shape, input_shape))
    if stored != expected and sorted(stored) == sorted(expected):
        raise BinsumError(
            f"The samples in {samples.origin} have shape {samples.shape}, but the model takes "
            f"{input_shape}. Reorder their axes with numpy.transpose."
        )
