"""The part of a report that needs no data: a design's layers and its hardware estimate."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from binsum.hdl.cost_model import Estimate
from binsum.hdl.engine import Engine
from binsum.hdl.schedule import Schedule
from binsum.quant.design import Design
from binsum.quant.design.analysis import compute_layer_statistics, find_layers, mixes_channels
from binsum.reports.report import Report
from binsum.reports.schema import ImageLayout, LayerSummary

COLOR_CHANNEL_COUNTS = (1, 3, 4)


def build_hardware_report(
    design: Design,
    engine: Engine,
    schedule: Schedule,
    *,
    module: str,
    method: str,
    board: str | None = None,
    notes: Sequence[str] = (),
    input_shape: Sequence[int] = (),
    layer_names: Mapping[int, str] | None = None,
) -> Report:
    """Return a report without accuracy or baselines. ``layer_names`` are by node index."""
    estimate = engine.estimate()
    return Report(
        module=module,
        method=method,
        notes=tuple(notes),
        image=_infer_image(input_shape),
        layers=tuple(describe_layers(design, estimate, layer_names or {}, exact=method == "exact")),
        family=schedule.family,
        board=board,
        clock=schedule.clock if schedule.stages is None else None,
        latency=engine.latency,
        interval=engine.interval,
        estimated_luts=estimate.luts,
        estimated_flip_flops=estimate.flip_flops,
        estimated_rams=estimate.rams,
        parameter_bits=estimate.parameter_bits,
    )


def describe_layers(
    design: Design, estimate: Estimate, layer_names: Mapping[int, str], *, exact: bool
) -> Iterator[LayerSummary]:
    """Yield each layer, with the area of all nodes from its own up to the next layer's.

    An ``exact`` design also has sums that only scale or round each channel. They start no layer.
    """
    indices = find_layers(design)
    if exact:
        indices = [index for index in indices if mixes_channels(design, index)] or indices
    bounds = pairwise([0, *indices[1:], len(design.nodes)])
    for index, (start, end) in zip(indices, bounds, strict=False):
        statistics = compute_layer_statistics(design, index)
        luts = [estimate.by_node[k].luts for k in range(start, end) if k in estimate.by_node]
        yield LayerSummary(
            name=layer_names.get(index),
            inputs=statistics.input_count,
            tables=statistics.table_count or None,
            neurons=statistics.neuron_count,
            weights=statistics.weight_count,
            binary_adders=statistics.adder_count,
            addends=statistics.addend_count,
            bits=statistics.addend_bits,
            positions=statistics.position_count,
            estimated_luts=sum(luts) if luts else None,
        )


def _infer_image(shape: Sequence[int]) -> ImageLayout | None:
    """Return the image of a model's input shape, if that has two axes besides its channels."""
    match [side for side in shape if side > 1]:
        case [height, width]:
            return ImageLayout(planes=1, height=height, width=width, channels=1)
        case [planes, height, width] if (
            planes in COLOR_CHANNEL_COUNTS or width not in COLOR_CHANNEL_COUNTS
        ):
            return ImageLayout(planes=planes, height=height, width=width, channels=1)
        case [height, width, channels]:
            return ImageLayout(planes=1, height=height, width=width, channels=channels)
    return None
