"""A quick estimate of a design's area without folding, in seconds at any size."""

from binsum.hdl.cost_model import count_addend_bits, count_bits_by_channel
from binsum.hdl.interface import make_input_port
from binsum.hdl.mapping.arithmetic import ArithmeticBuilder
from binsum.hdl.mapping.maximum import build_argmax
from binsum.hdl.mapping.range_check import build_range_check
from binsum.hdl.mapping.subexpression_sharing import BLOCK_BITS, BLOCK_NEURONS, share_sums
from binsum.hdl.mapping.words import Word, word_from_bits
from binsum.hdl.netlist.area import estimate_netlist
from binsum.hdl.netlist.netlist import Netlist
from binsum.hdl.netlist.pipeline import Pipeline
from binsum.hdl.schedule import Schedule
from binsum.hdl.streaming.engine import StreamedCircuit
from binsum.hdl.targets import get_target
from binsum.hdl.unrolled.engine import UnrolledEngine
from binsum.hdl.unrolled.lowering import Tensor, lower_node
from binsum.quant.design import Bounds, Design, Neuron, Sum, get_bit_width
from binsum.quant.design.analysis import count_readers, select_varying_channels

TRIALS = 20


def forecast_luts(design: Design, family: str) -> int:
    """Return the estimated LUTs of ``design``: streamed if it has images, else combinational.

    Sums share subexpressions only within blocks, so one block of each large layer is extrapolated
    to the others.
    """
    if design.pixels:
        return StreamedCircuit(design, Schedule(family=family, trials=1)).estimate().luts
    if count_addend_bits(design) <= BLOCK_BITS:
        return (
            UnrolledEngine(design, Schedule(family=family, stages=0, trials=TRIALS)).estimate().luts
        )
    netlist = Netlist(get_target(family), 0)
    arithmetic, readers = ArithmeticBuilder(netlist, trials=TRIALS), count_readers(design)
    tensors: list[Tensor] = [{k: _add_input_word(netlist, design.bounds[0][k]) for k in readers[0]}]
    luts = 0.0
    for index, node in enumerate(design.nodes):
        live, bounds = readers[index + 1], design.bounds[index + 1]
        if isinstance(node, Sum):
            neurons = [node.neurons[k] for k in select_varying_channels(design, index + 1, live)]
            source = design.bounds[node.sources[0]], tensors[node.sources[0]]
            luts += _extrapolate_layer_luts(arithmetic, neurons, *source)
            tensors.append({k: _add_input_word(netlist, bounds[k]) for k in live})
        else:
            tensors.append(lower_node(design, index, arithmetic, tensors, live))
    if design.output.kind == "class":
        build_argmax(
            [arithmetic.build_twos_complement(score) for _, score in sorted(tensors[-1].items())],
            netlist,
            trials=TRIALS,
        )
    port = make_input_port(design)
    build_range_check(check_netlist := Netlist(netlist.target, port.width), port.fields)
    return round(luts) + _count_luts(netlist, 0) + _count_luts(check_netlist, 0)


def _extrapolate_layer_luts(
    arithmetic: ArithmeticBuilder, neurons: list[Neuron], bounds: list[Bounds], source: Tensor
) -> float:
    """Build one block, scale its LUTs by the layer's addend bits, and remove it again."""
    netlist = arithmetic.netlist
    sample = neurons[:: -(-len(neurons) // BLOCK_NEURONS) or 1]
    bits = count_bits_by_channel(sample, bounds)
    blocks = -(-bits.total() // BLOCK_BITS)
    # Adjacent channels are often truncations of one signal, and so share the most.
    channels, before = set(), 0
    for channel in sorted(bits):
        if bits[channel] and before * blocks // bits.total() == blocks // 2:
            channels.add(channel)
        before += bits[channel]
    weights = [
        {k: w for k, w in neuron.compute_weights().items() if k in channels} for neuron in sample
    ]
    words = {k: arithmetic.build_word(source[k]) for k in sorted(set().union(*weights))}
    first, kept = len(netlist.cells), 0
    for terms in share_sums(arithmetic, words, weights):
        kept += len(arithmetic.build_word(arithmetic.make_sum(terms)).bits)
    luts = _count_luts(netlist, first)
    del netlist.cells[first:]
    removed = sum(bits[channel] for channel in channels) - kept
    if removed <= 0:
        return luts
    layer_bits = count_bits_by_channel(neurons, bounds).total() - kept * len(neurons) / len(sample)
    return luts * layer_bits / removed


def _add_input_word(netlist: Netlist, bounds: Bounds) -> Word:
    return word_from_bits(netlist.add_inputs(get_bit_width(*bounds)), bounds)


def _count_luts(netlist: Netlist, first: int) -> int:
    cells = netlist.cells[first:]
    return estimate_netlist(cells, [], Pipeline(0, [0] * len(cells), 1.0), netlist.target).luts
