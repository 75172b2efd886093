"""Streaming engines match the reference, at their stated interval and latency."""

from random import Random

import numpy as np
import pytest

from binsum.boards.synthesis import synthesize_area
from binsum.hdl.schedule import Schedule
from binsum.hdl.streaming.engine import StreamedCircuit
from binsum.hdl.streaming.parts import DelayLine, Fifo, WeightRom
from binsum.hdl.targets import TARGETS
from binsum.quant.design import (
    Axis,
    Design,
    Field,
    Geometry,
    Grid,
    Output,
    Pixels,
    Pool,
    Sum,
    Window,
)
from binsum.sim import verify
from binsum.sim.toolchain import find_verilator
from binsum.support.errors import BinsumError
from tests.hdl.driving import check_engine, drive_engine, make_frames
from tests.images import make_random_image_design, make_sequential_design, make_square_window
from tests.strategies import make_linear_design, make_random_codes


def make_classifier(size=8, kind="scores"):
    layers = [
        (make_square_window(size, 3, padding=1), 3),
        (make_square_window(size, 2, stride=2), "maximum"),
    ]
    return make_sequential_design(Grid(size, size), layers, kind=kind, density=0.8)


def make_image_design(grid, nodes, *, channels=1, bits=8):
    """Return ``nodes`` on an image whose inputs are ordered channel by channel."""
    count = grid.positions * channels
    order = np.arange(count).reshape(channels, -1).T.ravel().tolist()
    scores = len(nodes[-1].neurons if isinstance(nodes[-1], Sum) else nodes[-1].taps)
    return Design(
        inputs=[Field(name=f"x{k}", bits=bits, signed=False) for k in range(count)],
        nodes=[Pixels(height=grid.height, width=grid.width, inputs=order), *nodes],
        output=Output(
            kind="values", names=["y"] * scores, scales=[1] * scores, offsets=[0] * scores
        ),
    )


def make_window(source, geometry, padding=0):
    taps = range(geometry.taps)
    return Window(
        sources=[source], geometry=geometry, padding=[padding], taps=taps, channels=[0] * len(taps)
    )


def simulate_outputs(design, codes):
    engine = StreamedCircuit(design)
    return drive_engine(engine, make_frames(engine.ports, np.array(codes))).outputs


def find_parts(engine, kind):
    return [part for _, part in engine.datapath.parts if isinstance(part, kind)]


def check_streaming(design, schedule=None, rows=4, seed=0):
    """Check the engine without stalls, and then with stalls and frames of wrong lengths."""
    engine, codes = StreamedCircuit(design, schedule), make_random_codes(design, rows, seed)
    check_engine(design, engine, codes)
    frames = make_frames(engine.ports, codes)
    broken = [frames[0], frames[1][1:], *frames[1:-1], [*frames[0], 0], frames[-1]]
    trace = drive_engine(engine, broken, stalls=0.45, seed=seed)
    assert (trace.outputs, trace.errors) == (design.evaluate(codes).tolist(), 2)
    assert trace.flags == design.is_out_of_range(codes).tolist()
    return engine


@pytest.mark.parametrize("seed", [*range(16), 76])
def test_random_designs_match_the_reference(seed):
    rng = Random(seed)
    schedule = Schedule(rng.choice([*TARGETS]), clock=rng.choice([10, 100, 400]), trials=2)
    check_streaming(make_random_image_design(seed), schedule, seed=seed)


@pytest.mark.parametrize("seed", range(20, 28))
def test_any_dense_layer_works_in_lanes(seed, monkeypatch):
    monkeypatch.setattr("binsum.hdl.streaming.lowering.estimate_unrolled_cost", lambda *_: np.inf)
    check_streaming(make_random_image_design(seed, steps=seed % 2), Schedule(trials=2), seed=seed)


@pytest.mark.parametrize(
    ("layers", "interval"),
    [
        (
            [
                (make_square_window(7, 5, padding=2), 2),
                (make_square_window(7, 3, padding=2, dilation=2), 1),
            ],
            49,
        ),
        (
            [
                (make_square_window(7, 3, stride=2, padding=1), 2),
                (make_square_window(4, 3, padding=1), 2),
            ],
            49,
        ),
        (
            [
                (make_square_window(7, 3, stride=2, padding=1), "maximum"),
                (make_square_window(4, 2, stride=2), "sum"),
            ],
            49,
        ),
        ([(make_square_window(7, 3), 2), (make_square_window(5, 5), "maximum")], 49),
        ([(make_square_window(7, 3, stride=3), "maximum")], 49),
        ([(make_square_window(7, 3, stride=4), "sum")], 49),
        ([(make_square_window(7, 3, padding=2), 1)], 81),
    ],
)
def test_frames_go_back_to_back_unless_padding_enlarges_the_image(layers, interval):
    design = make_sequential_design(Grid(7, 7), layers, classes=2, signed=True, density=0.7)
    assert check_streaming(design, rows=3).interval == interval


@pytest.mark.parametrize(("family", "signed"), [("xc7", False), ("ecp5", True)])
def test_a_dense_layer_stores_no_image(family, signed):
    design = make_sequential_design(Grid(10, 10), [], classes=2, signed=signed, density=0.9)
    engine = check_streaming(design, Schedule(family), rows=3)
    assert find_parts(engine, WeightRom)
    assert engine.estimate().flip_flops < 100 * 4 / 2


def test_a_small_dense_layer_is_unrolled():
    assert not find_parts(StreamedCircuit(make_sequential_design(Grid(2, 2), [])), WeightRom)


def test_long_delay_lines_use_ram():
    layers = [(Geometry(columns=Axis(size=150, kernel=3, dilation=61, before=122)), 1)]
    engine = check_streaming(
        make_sequential_design(Grid(1, 150), layers, density=1), Schedule("ice40"), rows=2
    )
    assert [
        line.ram.mapping.style for line in find_parts(engine, DelayLine) if line.length == 61
    ] == ["block"]


@pytest.mark.parametrize(("scale", "offset", "pixel"), [(1, 0, 1), (2, -1, 1), (1, 1, 0)])
def test_padding_is_zero_at_any_scale_and_offset(scale, offset, pixel):
    signal = Sum.from_matrix(1, np.array([[scale]]), np.array([offset]))
    kernel = Sum.from_matrix(3, np.ones((9, 1), int), np.zeros(1, int))
    nodes = [
        signal,
        make_window(2, make_square_window(3, 3, padding=1)),
        kernel,
        make_window(4, make_square_window(3, 3)),
    ]
    outputs = simulate_outputs(make_image_design(Grid(3, 3), nodes, bits=1), [[pixel] * 9] * 2)
    assert outputs == [[4, 6, 4, 6, 9, 6, 4, 6, 4]] * 2


def test_an_average_of_maxima_does_not_wrap():
    pool = Pool(sources=[1], geometry=make_square_window(16, 16), padding=[0], operation="sum")
    design = make_image_design(Grid(16, 16), [pool, make_window(2, Geometry())])
    assert simulate_outputs(design, [[255] * 256]) == [[65_280]]


def test_the_interface_gives_the_beat_of_each_input():
    flat = Window(
        sources=[1],
        geometry=Geometry.make_global(Grid(1, 2)),
        padding=[0, 0],
        taps=[0, 1, 0, 1],
        channels=[0, 0, 1, 1],
    )
    dense = Sum.from_matrix(2, np.array([[1], [10], [100], [1000]]), np.zeros(1, int))
    design = make_image_design(Grid(1, 2), [flat, dense], channels=2)
    interface = StreamedCircuit(design).interface("net")
    positions = [(field.beat, field.lsb) for field in interface.input.fields]
    assert positions == [(0, 0), (1, 0), (0, 8), (1, 8)]
    assert interface.matches_design(design)
    assert simulate_outputs(design, [[1, 2, 3, 4]]) == [[4321]]


@pytest.mark.parametrize("length", [1, 63, 65, 128])
def test_only_a_frame_of_the_wrong_length_is_dropped(length):
    design = make_classifier()
    engine, codes = StreamedCircuit(design), make_random_codes(design, 2)
    trace = drive_engine(engine, [[255] * length, *make_frames(engine.ports, codes)])
    assert (trace.outputs, trace.errors) == (design.evaluate(codes).tolist(), 1)


def test_more_stages_give_a_longer_latency_and_a_faster_clock():
    design = make_classifier(4)
    min_latency = StreamedCircuit(design, Schedule(clock=1)).latency
    engines = [
        check_streaming(design, Schedule(stages=min_latency + more), rows=3) for more in (0, 6, 50)
    ]
    assert [engine.latency - min_latency for engine in engines] == [0, 6, 50]
    assert engines[0].estimate().clock < engines[1].estimate().clock
    for stages in (0, min_latency - 1):
        with pytest.raises(BinsumError, match=f"stages={stages} .* at least {min_latency} cycles"):
            StreamedCircuit(design, Schedule(stages=stages))


def test_a_pinned_port_must_carry_a_position_in_each_beat():
    design = make_classifier(4)
    port = StreamedCircuit(design).ports.input
    fields = tuple(field.model_copy(update={"lsb": 11}) for field in port.fields)
    moved = port.model_copy(update={"width": 24, "fields": fields})
    assert check_streaming(design, Schedule(input=moved), rows=2).interface("net").input == moved
    with pytest.raises(BinsumError, match="puts 'x0' at bit 0 of beat 0"):
        StreamedCircuit(design, Schedule(input=port.spread_over_beats(1, range(15, -1, -1))))


def test_a_design_without_an_image_is_rejected():
    with pytest.raises(BinsumError, match="inputs are an image"):
        StreamedCircuit(make_linear_design([[1]]))


def verify_verilog(directory, design, schedule, **options):
    """Verification stalls both ports, resets in mid-frame, and sends frames of wrong lengths."""
    engine, file = StreamedCircuit(design, schedule), directory / "net.v"
    file.write_text(engine.verilog("net"))
    lint = find_verilator().run("--lint-only", "-Wall", "-Wno-DECLFILENAME", file)
    assert lint.exit_code == 0, lint.output
    codes = make_random_codes(design, 4)
    result = verify(design, file, engine.interface("net"), codes, **options)
    assert result.dropped
    assert result.resets
    return engine


def test_on_verilator(tmp_path):
    engine = verify_verilog(tmp_path, make_classifier(kind="class"), Schedule(), random_rows=200)
    assert find_parts(engine, Fifo)


@pytest.mark.parametrize(("seed", "family"), [(76, "gowin"), (3, "xc7")])
def test_with_unknown_values(tmp_path, seed, family):
    verify_verilog(
        tmp_path, make_random_image_design(seed), Schedule(family), random_rows=4, four_state=True
    )


@pytest.mark.parametrize("family", ["xc7", pytest.param("ice40", marks=pytest.mark.heavy)])
def test_the_estimate_is_near_synthesis(family):
    engine = StreamedCircuit(make_classifier(12), Schedule(family))
    estimate, area = engine.estimate(), synthesize_area(engine.verilog("net"), "net", family)
    assert estimate.luts == pytest.approx(area.luts, rel=0.15)
    assert estimate.flip_flops == pytest.approx(area.flip_flops, rel=0.15)
    for split in (estimate.by_node, estimate.by_kind):
        assert sum(cost.luts for cost in split.values()) == estimate.luts
