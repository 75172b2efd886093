"""Every folded engine matches the reference, at its stated interval and latency."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from binsum.hdl.folded.engine import FoldedEngine, FoldingPlan
from binsum.hdl.interface import Port, Slot
from binsum.hdl.layout import lay_out
from binsum.hdl.schedule import Schedule
from binsum.hdl.streaming.engine import StreamedCircuit
from binsum.hdl.targets import TARGETS
from binsum.quant.design import BinaryAdder, Neuron, Sum
from binsum.sim import verify
from binsum.sim.toolchain import find_verilator
from binsum.support.errors import BinsumError
from tests.hdl.driving import check_engine, drive_engine, make_frames
from tests.images import make_random_image_design
from tests.strategies import draw_designs, make_linear_design, make_random_codes, make_random_design

families = st.sampled_from(sorted(TARGETS))
folded_or_not = pytest.mark.parametrize("fold", [True, False])


def make_layer(inputs, outputs, *, max_weight=9, **options):
    weights = np.random.default_rng(0).integers(-max_weight, max_weight + 1, (inputs, outputs))
    return make_linear_design(weights, **options)


def make_folded_engine(design, factor, family="xc7"):
    folding_plan = FoldingPlan(design)
    interval = folding_plan.min_interval * factor + 1
    return FoldedEngine(folding_plan, Schedule(family=family, interval=interval))


@settings(max_examples=30)
@given(draw_designs(), st.sampled_from([1, 2, 3, 8, 30]), families, st.sampled_from([0, 0, 0.4]))
def test_random_designs(design, factor, family, stalls):
    check_engine(
        design,
        make_folded_engine(design, factor, family),
        make_random_codes(design, 12),
        stalls=stalls,
    )


@pytest.mark.parametrize("seed", range(16))
def test_random_convolutions(seed):
    design = make_random_image_design(seed)
    engine = make_folded_engine(design, 1 + seed % 3, sorted(TARGETS)[seed % 4])
    check_engine(design, engine, make_random_codes(design, 4), stalls=0.3 * (seed % 5 == 4))


def test_a_7_by_5_layer_keeps_its_predicted_cycles_at_every_fold():
    design, lanes = make_layer(7, 5, max_weight=2), []
    while lanes[-1:] != [1]:
        engine = lay_out(design, Schedule(interval=len(lanes) + 2, fold=True))
        assert engine.interval == len(lanes) + 2
        check_engine(design, engine, make_random_codes(design, 5))
        lanes.append(len(engine.layers[1].lanes))
    assert lanes[0] > 10
    assert engine.interval == np.count_nonzero(design.nodes[0].to_matrix(7))


def test_members_of_one_adder_share_its_odd_scale():
    adders = (
        BinaryAdder(scale=85, members=tuple(range(20))),
        BinaryAdder(scale=-43, members=tuple(range(20, 40))),
    )
    node = Sum(sources=(0,), neurons=(Neuron(offset=-7, adders=adders),))
    design = make_layer(40, 1, signed=True).model_copy(update={"nodes": (node,)})
    engine = lay_out(design, Schedule(interval=50, fold=True))
    assert len(engine.layers[1].lanes) == 1  # Signed digits would make 160 addends.
    check_engine(design, engine, make_random_codes(design, 6))


@pytest.mark.parametrize(
    ("weights", "signed", "value", "total"),
    [([[1]] * 256, False, 255, 65_280), ([[-1]], True, -128, 128), ([[0], [0]], False, 9, 0)],
)
def test_extreme_and_dead_sums(weights, signed, value, total):
    engine = lay_out(make_linear_design(weights, signed=signed), Schedule(interval=64, fold=True))
    frames = make_frames(engine.interface("net"), [[value] * len(weights)])
    assert drive_engine(engine, frames).outputs == [[total]]


def test_a_control_store_is_read_across_the_parts_of_a_wide_rom(monkeypatch):
    monkeypatch.setattr("binsum.hdl.primitives.rtl.MAX_ROM_WORD_BITS", 7)
    design = make_layer(12, 5)
    engine = lay_out(design, Schedule(interval=12, fold=True))
    assert len(engine.layers[1].steps.to_bit_matrix()) > 3 * 7
    check_engine(design, engine, make_random_codes(design, 4))


def test_sums_of_sixty_bits():
    design = make_linear_design([[2**27 - 3, 1], [-(2**27) - 5, 3], [7, -1]], bits=32, signed=True)
    check_engine(
        design, lay_out(design, Schedule(interval=9, fold=True)), make_random_codes(design, 20)
    )


@folded_or_not
def test_a_tie_goes_to_the_lowest_class(fold):
    design = make_linear_design([[0, 1, 1, 0, 1, 1, 1]], kind="class")
    engine = lay_out(design, Schedule(interval=4, fold=fold))
    assert drive_engine(engine, make_frames(engine.interface("net"), [[0], [3]])).outputs == [
        [0],
        [1],
    ]


@folded_or_not
@pytest.mark.parametrize("length", [1, 6, 8, 14])
def test_a_frame_of_the_wrong_length_is_flagged_and_dropped(fold, length):
    design = make_layer(7, 5)
    engine, codes = lay_out(design, Schedule(interval=9, fold=fold)), make_random_codes(design, 3)
    invalid_frame, *valid_frames = make_frames(engine.interface("net"), codes)
    trace = drive_engine(engine, [valid_frames[0], (invalid_frame * 2)[:length], *valid_frames])
    assert (trace.errors, trace.outputs) == (1, design.evaluate(codes[[1, 1, 2]]).tolist())


@settings(max_examples=10)
@given(draw_designs(), st.integers(2, 9), st.sampled_from([0, 0.4]))
def test_an_unrolled_design_at_a_lower_rate(design, interval, stalls):
    engine = lay_out(design, Schedule(interval=interval, fold=False, trials=1))
    assert engine.interval == interval
    check_engine(design, engine, make_random_codes(design, 6), stalls=stalls)


@pytest.mark.parametrize(
    ("beats", "options"),
    [
        (1, {}),
        (1, {"stages": 0}),
        (1, {"interval": 6, "fold": True}),
        (4, {"stages": 2}),
        (4, {"interval": 6, "fold": True}),
        (4, {"interval": 6, "fold": False}),
    ],
)
def test_a_pinned_port_is_kept(beats, options):
    design = make_layer(4, 3, bits=5, signed=True)
    positions = zip(design.inputs, (3, 0, 3, 1), (20, 9, 1, 26), strict=True)
    slots = (Slot(**dict(field), beat=beat % beats, lsb=lsb) for field, beat, lsb in positions)
    port = Port(beats=beats, width=32, fields=tuple(slots))
    engine = lay_out(design, Schedule(input=port, **options))
    assert engine.interface("net").input == port
    assert engine.latency == options.get("stages", engine.latency)
    check_engine(design, engine, make_random_codes(design, 6))


def test_a_design_is_folded_only_where_that_makes_it_smaller():
    design = make_layer(16, 8)
    fast, slow = (lay_out(design, Schedule(interval=k, trials=1)) for k in (2, 200))
    forced = lay_out(design, Schedule(interval=2, fold=True))
    assert isinstance(slow, FoldedEngine)
    assert slow.estimate().luts < fast.estimate().luts < forced.estimate().luts


@pytest.mark.parametrize("seed", range(3))
def test_a_streamed_image_is_never_slower_than_requested(seed):
    design = make_random_image_design(seed)
    fastest = lay_out(design, Schedule(trials=1))
    assert isinstance(fastest, StreamedCircuit)
    for interval in (fastest.interval + 1, 2 * fastest.interval + 1, 4 * fastest.interval + 50):
        engine = lay_out(design, Schedule(interval=interval, fold=False, trials=1))
        assert interval - fastest.interval < engine.interval <= interval
        check_engine(design, engine, make_random_codes(design, 3))


def test_a_sample_too_wide_for_one_beat_needs_enough_beats():
    design = make_linear_design([[0]] * 4099 + [[1]], bits=32)
    with pytest.raises(BinsumError, match=r"65,600 bits for its input.* longer --interval"):
        lay_out(design, Schedule(interval=2)).component()
    check_engine(design, lay_out(design, Schedule(interval=100)), make_random_codes(design, 2))


def test_impossible_intervals_are_rejected():
    design = make_random_image_design(1)
    min_interval = FoldingPlan(design).min_interval
    for fold in (None, True):
        with pytest.raises(BinsumError, match=f"at least {min_interval} cycles"):
            lay_out(design, Schedule(interval=min_interval - 1, fold=fold))
    with pytest.raises(BinsumError, match=r"interval=3 .* input\.beats=7"):
        Schedule(interval=3, input=Schedule(interval=7).get_input_port(make_layer(7, 5)))


@pytest.mark.parametrize(
    ("design", "fold", "four_state"),
    [
        (make_random_design(3, kind="class", steps=6), True, False),
        (make_random_design(4, kind="values", steps=6), True, True),
        (make_random_image_design(5, kind="class"), True, True),
        (make_layer(7, 5, kind="class"), False, True),
    ],
)
def test_the_verilog_passes_verification(tmp_path, design, fold, four_state):
    """Verification stalls both ports, resets in mid-frame, and sends frames of wrong lengths."""
    interval = FoldingPlan(design).min_interval + 8
    engine = lay_out(design, Schedule(interval=interval, fold=fold))
    (tmp_path / "net.v").write_text(engine.verilog("net"))
    lint = find_verilator().run("--lint-only", "-Wall", "-Wno-DECLFILENAME", tmp_path / "net.v")
    assert lint.exit_code == 0, lint.output
    files = design, tmp_path / "net.v", engine.interface("net")
    result = verify(*files, make_random_codes(design, 5), random_rows=5, four_state=four_state)
    assert result.resets
    assert result.dropped or engine.interface("net").input.beats == 1
