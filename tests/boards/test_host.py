"""The real driver, through a pseudo-terminal, against the Verilated shell."""

import os
import termios
from random import Random

import numpy as np
import pytest
import serial
from hypothesis import given
from hypothesis import strategies as st

import binsum
from binsum.boards.serial import protocol
from binsum.boards.serial.host import run_on_board
from binsum.hdl.schedule import Schedule
from binsum.support.errors import BinsumError
from tests.boards.builds import create_test_build
from tests.boards.serial_link import DisconnectError, relay_port, simulate_build
from tests.strategies import make_linear_design, make_random_codes, set_ranges

# The first output repeats the first input, so a test can choose the bytes of a response.
WEIGHTS = [[1, 7], [0, -100], [0, 3]]
DESIGN = set_ranges(make_linear_design(WEIGHTS, offsets=[0, -5], signed=True), (-128, 99))
CODES = make_random_codes(DESIGN, 100)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    return create_test_build(tmp_path_factory.mktemp("build"), DESIGN, Schedule(stages=2))


@pytest.fixture
def port(build):
    with simulate_build(build) as name:
        yield name


def send_rows(build, port, codes=CODES, timeout=60):
    return run_on_board(port, build.design, build.interface, codes, timeout=timeout).outputs


def send_rows_with_short_timeout(build, port, codes=CODES):
    """Each lost packet costs one timeout, so tests that lose many use a short one."""
    return send_rows(build, port, codes, timeout=0.2)


@given(st.lists(st.sampled_from([0xC0, 0xDB, 0xDC, 0xDD, 0]), min_size=1).map(bytes))
def test_packets_escape_the_delimiter(payload):
    before, content, after = protocol.encode_packet(payload).split(bytes([protocol.END]))
    assert (before, protocol.decode_packet(content), after) == (b"", payload, b"")


def test_an_asymmetric_signed_vector(build, port):
    rows = np.array([[-128, 1, 127], [3, -2, -1]])
    outputs, flags = binsum.predict(build, rows, on="board", port=port, flags=True)
    assert (outputs.tolist(), flags.tolist()) == ([[-128, -620], [3, 213]], [True, False])


def test_every_byte_value_survives_the_round_trip(build, port):
    codes = np.stack([np.roll(np.arange(-128, 128), shift) for shift in (0, 1, -27)], axis=1)
    np.testing.assert_array_equal(send_rows(build, port, codes), DESIGN.evaluate(codes))


@pytest.mark.parametrize("ranges", [None, (-700, 1023)])
def test_frames_of_several_beats(tmp_path, ranges):
    design = make_linear_design(np.arange(-60, 60).reshape(20, 6) % 23 - 11, bits=12, signed=True)
    design = set_ranges(design, ranges) if ranges else design
    build = create_test_build(tmp_path, design, Schedule(interval=300, fold=True))
    assert min(build.interface.input.beats, build.interface.output.beats) > 1
    codes = make_random_codes(design, 50)
    with simulate_build(build) as port:
        outputs, flags = run_on_board(port, design, build.interface, codes, timeout=60)
    np.testing.assert_array_equal(outputs, design.evaluate(codes))
    np.testing.assert_array_equal(flags, design.is_out_of_range(codes))
    assert len(set(flags)) == (2 if ranges else 1)


def get_port_speed(port):
    descriptor = os.open(port, os.O_RDWR | os.O_NOCTTY)
    try:
        return termios.tcgetattr(descriptor)[5]
    finally:
        os.close(descriptor)


@pytest.mark.usefixtures("routed_configurations")
def test_predict_uses_the_baud_rate_of_the_bitstream(tmp_path):
    build, rows = create_test_build(tmp_path, DESIGN, Schedule(stages=2)), CODES[:3]
    expected = binsum.predict(build, rows)
    binsum.build(build, board="icebreaker", baud=115200)
    with simulate_build(build, baud=115200) as port:
        np.testing.assert_array_equal(binsum.predict(build, rows, on="board", port=port), expected)
        assert get_port_speed(port) == termios.B115200

        binsum.build(build, board="ulx3s", baud=57600)
        with pytest.raises(BinsumError, match=r"icebreaker: 115200, ulx3s: 57600.*--board"):
            binsum.predict(build, rows, on="board", port=port)
        binsum.predict(build, rows, on="board", port=port, board="ulx3s")
        assert get_port_speed(port) == termios.B57600

        with pytest.raises(BinsumError, match="no bitstream for --board tangnano9k"):
            binsum.predict(build, rows, on="board", port=port, board="tangnano9k")
    with pytest.raises(BinsumError, match=r"--board ulx3s .* --on reference"):
        binsum.predict(build, rows, board="ulx3s")


@pytest.mark.parametrize("error", [-0.025, 0.025])
def test_a_baud_mismatch_is_tolerated(build, error):
    with simulate_build(build, host_error=error) as port:
        np.testing.assert_array_equal(send_rows(build, port), DESIGN.evaluate(CODES))


@pytest.mark.parametrize(
    "other",
    [make_linear_design(WEIGHTS, offsets=[0, -4], signed=True), make_linear_design([[1]] * 40)],
    ids=["same ports", "other ports"],
)
def test_an_identity_mismatch_is_reported(tmp_path, build, port, other):
    expected_build = create_test_build(tmp_path, other, Schedule(stages=1))
    actual_identity = protocol.compute_identity(DESIGN, build.interface).hex()
    with pytest.raises(BinsumError, match=f"holds another design: {actual_identity}, not"):
        send_rows(expected_build, port, make_random_codes(other, 3))


FAULTS = {
    "corrupted": lambda byte: bytes([byte ^ 0x10]),
    "dropped": lambda byte: b"",
    "doubled": lambda byte: bytes([byte, byte]),
    "split": lambda byte: bytes([protocol.END, byte]),
}


@pytest.mark.parametrize("direction", ["to_board", "to_host"])
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_corrupt_packet_is_retransmitted(build, port, capsys, direction, fault):
    # The stride is prime, so that the fault hits every byte offset of a packet in sequence.
    stride = 37 if direction == "to_board" else 89

    def inject_fault(index, byte):
        return fault(byte) if index % stride == 2 else bytes([byte])

    with relay_port(port, **{direction: inject_fault}) as faulty_port:
        outputs = send_rows_with_short_timeout(build, faulty_port, CODES[:30])
    np.testing.assert_array_equal(outputs, DESIGN.evaluate(CODES[:30]))
    assert "Retransmitted" in capsys.readouterr().err


def test_a_stale_response_is_ignored(build, port):
    history = bytearray()

    def replay_history(index, byte):
        """Replay all history responses before each new one."""
        starts_packet = byte == protocol.END and history.count(protocol.END) % 2 == 0
        history.append(byte)
        return bytes(history) if starts_packet else bytes([byte])

    with relay_port(port, to_host=replay_history) as faulty_port:
        np.testing.assert_array_equal(
            send_rows(build, faulty_port, CODES[:8]), DESIGN.evaluate(CODES[:8])
        )


def test_the_board_recovers_from_noise_and_half_a_request(build, port):
    with serial.Serial(port) as connection:
        connection.write(Random(0).randbytes(2000) + protocol.encode_packet(b"abc")[:-3])
    np.testing.assert_array_equal(send_rows(build, port, timeout=2), DESIGN.evaluate(CODES))


@pytest.mark.parametrize(
    ("direction", "fault", "message"),
    [
        ("to_board", "dropped", "no response to row 1 in 5 attempts"),
        ("to_host", "corrupted", "only corrupt responses to row 1 in 5 attempts"),
    ],
)
def test_repeated_failures_are_an_error(build, port, direction, fault, message):
    with (
        relay_port(port, **{direction: lambda index, byte: FAULTS[fault](byte)}) as faulty_port,
        pytest.raises(BinsumError, match=message),
    ):
        send_rows_with_short_timeout(build, faulty_port)


def test_a_disconnect_is_an_error(build, port):
    def disconnect_after_100_bytes(index, byte):
        if index == 100:
            raise DisconnectError
        return bytes([byte])

    with (
        relay_port(port, to_host=disconnect_after_100_bytes) as faulty_port,
        pytest.raises(BinsumError, match="lost at row 5"),
    ):
        send_rows(build, faulty_port)
    np.testing.assert_array_equal(send_rows(build, port, timeout=2), DESIGN.evaluate(CODES))


def test_an_invalid_or_busy_port_is_rejected(tmp_path, build, port):
    (tmp_path / "file").write_text("mine")
    with serial.Serial(port, exclusive=True):
        for name in (tmp_path / "absent", tmp_path / "file", tmp_path, "", port):
            with pytest.raises(BinsumError, match="as a serial port"):
                send_rows(build, str(name))
    assert (tmp_path / "file").read_text() == "mine"
