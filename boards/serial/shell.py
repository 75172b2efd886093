"""The serial shell: the adapter between a board's UART and a design's AXI4-Stream ports."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from amaranth.back import rtlil
from amaranth.hdl import Cat, ClockDomain, ClockSignal, Const, Instance, Module, ResetSignal, Signal
from amaranth.lib import cdc, memory, wiring

from binsum.boards.serial.packets import PacketDecoder, PacketEncoder
from binsum.boards.serial.protocol import CHECKSUM_BYTES, IDENTITY_BYTES, SHELL_MODULE
from binsum.boards.serial.uart import UartReceiver, UartTransmitter
from binsum.hdl.interface import Interface
from binsum.hdl.yosys import run_yosys

# The block RAMs of an iCE40 read as zero for some microseconds after it is configured.
RESET_MICROSECONDS = 20


def generate_shell_verilog(
    interface: Interface, identity: bytes, clock_mhz: float, baud: int
) -> str:
    """Return the module ``SHELL_MODULE``. It instantiates the design, but does not define it."""
    shell = _SerialShell(interface, identity, clock_mhz, baud)
    text = rtlil.convert(shell, name=SHELL_MODULE, emit_src=False)
    with TemporaryDirectory() as name:
        scratch = Path(name)
        (scratch / "shell.il").write_text(text, encoding="utf-8")
        passes = ["proc -norom", "flatten", f"hierarchy -top {SHELL_MODULE}", "memory_collect"]
        run_yosys(["read_rtlil shell.il", *passes, "opt_clean", "write_verilog shell.v"], scratch)
        return (scratch / "shell.v").read_text(encoding="utf-8")


class _SerialShell(wiring.Component):  # type: ignore[misc]
    """Serves one request at a time, and holds itself and the design in reset until ``locked``.

    A request is buffered in a block RAM until its checksum is known, so the design never receives a
    corrupt frame and may apply backpressure for any number of cycles.
    """

    def __init__(self, interface: Interface, identity: bytes, clock_mhz: float, baud: int) -> None:
        self.interface, self.identity = interface, identity
        self.clock_mhz, self.baud = clock_mhz, baud
        inputs = {name: wiring.In(1) for name in ("clk", "locked", "rx")}
        super().__init__({**inputs, "tx": wiring.Out(1)})

    def elaborate(self, platform: Any) -> Module:
        m = Module()
        cycles_per_bit = self.clock_mhz * 1e6 / self.baud
        m.submodules.receiver = receiver = UartReceiver(cycles_per_bit)
        m.submodules.decoder = decoder = PacketDecoder()
        m.submodules.encoder = encoder = PacketEncoder()
        m.submodules.transmitter = transmitter = UartTransmitter(cycles_per_bit)
        wiring.connect(m, receiver.output, decoder.input)
        wiring.connect(m, encoder.output, transmitter.input)
        m.d.comb += [receiver.line.eq(self.rx), self.tx.eq(transmitter.line)]
        self._add_power_on_reset(m)
        handler = _RequestHandler(m, self.interface)
        handler.add_request_receiver(decoder)
        handler.add_input_driver()
        handler.add_response_sender(encoder, self.identity)
        return m

    def _add_power_on_reset(self, m: Module) -> None:
        m.domains += [ClockDomain("sync"), ClockDomain("power", reset_less=True)]
        m.d.comb += [ClockSignal("sync").eq(self.clk), ClockSignal("power").eq(self.clk)]
        locked = Signal()
        timer = Signal(round(RESET_MICROSECONDS * self.clock_mhz).bit_length() + 1)
        m.submodules.lock = cdc.FFSynchronizer(self.locked, locked, o_domain="power")
        with m.If(~locked):
            m.d.power += timer.eq(0)
        with m.Elif(~timer[-1]):
            m.d.power += timer.eq(timer + 1)
        m.d.comb += ResetSignal("sync").eq(~timer[-1])


class _RequestHandler:
    """The design, the request buffer, and the three state machines around them."""

    def __init__(self, m: Module, interface: Interface) -> None:
        self.m, self.port = m, interface.input
        self.request_bytes = interface.input.frame_bytes + CHECKSUM_BYTES
        # Two extra words absorb the excess bytes of an overlong request.
        m.submodules.buffer = self.buffer = memory.Memory(
            shape=8,
            depth=self.request_bytes + 2,
            init=[],
            attrs={"ram_style": "block", "no_rw_check": 1},
        )
        self.request_checksum = Signal(8 * CHECKSUM_BYTES, reset_less=True)
        self.busy, self.accepted, self.start = Signal(), Signal(), Signal()
        self.source = _AxiStreamSignals(interface.input.width)
        self.sink = _AxiStreamSignals(interface.output.width)
        self.flag = Signal() if interface.out_of_range else None
        m.submodules.design = Instance(
            interface.module,
            ("i", "clk", ClockSignal()),
            ("i", "rst", ResetSignal()),
            *self.source.get_ports("s_axis", "i", "o"),
            *self.sink.get_ports("m_axis", "o", "i"),
            *([] if self.flag is None else [("o", "m_axis_tuser", self.flag)]),
        )

    def add_request_receiver(self, decoder: PacketDecoder) -> None:
        """Buffer a request, and pulse ``start`` if its CRC and length are valid."""
        m, byte, overflow_count = self.m, decoder.output, self.request_bytes + 1
        count, write = Signal(range(overflow_count + 1)), self.buffer.write_port()
        m.d.comb += [write.addr.eq(count), write.data.eq(byte.payload)]
        m.d.sync += self.start.eq(0)
        with m.If(decoder.end):
            m.d.sync += count.eq(0)
            with m.If(~self.busy & (count != 0)):
                is_valid = decoder.crc_valid & (count == self.request_bytes)
                m.d.sync += [self.busy.eq(1), self.accepted.eq(is_valid), self.start.eq(is_valid)]
        with m.Elif(byte.valid & self.busy):
            m.d.sync += count.eq(overflow_count)  # A request that lost a byte here is rejected.
        with m.Elif(byte.valid):
            m.d.comb += write.en.eq(1)
            m.d.sync += self.request_checksum.eq(Cat(self.request_checksum[8:], byte.payload))
            m.d.sync += count.eq(count + (count != overflow_count))

    def add_input_driver(self) -> None:
        """After ``start``, send the buffered frame to the design, beat by beat."""
        m, beat, read = self.m, self.source, self.buffer.read_port()
        byte_count, shift = Signal(range(self.port.width // 8 + 1)), Signal()
        with m.If(shift):
            m.d.sync += beat.data.eq(Cat(beat.data[8:], read.data))
        m.d.sync += shift.eq(0)
        with m.FSM():
            with m.State("idle"):
                m.d.sync += read.addr.eq(0)
                with m.If(self.start):
                    m.next = "read"
            with m.State("read"):
                m.d.sync += [shift.eq(1), read.addr.eq(read.addr + 1)]
                m.d.sync += byte_count.eq(byte_count + 1)
                with m.If(byte_count == self.port.width // 8 - 1):
                    m.next = "complete"
            with m.State("complete"):
                m.d.sync += [beat.valid.eq(1), beat.last.eq(read.addr == self.port.frame_bytes)]
                m.next = "transfer"
            with m.State("transfer"), m.If(beat.ready):
                m.d.sync += [beat.valid.eq(0), byte_count.eq(0)]
                with m.If(beat.last):
                    m.next = "idle"
                with m.Else():
                    m.next = "read"

    def add_response_sender(self, encoder: PacketEncoder, identity: bytes) -> None:
        """Send the response header and, for an accepted request, the output frame and flag."""
        m, byte, beat = self.m, encoder.input, self.sink
        output, last, empty = Signal(len(beat.data), reset_less=True), Signal(), Signal(init=1)
        # Driven directly by a register, because it is the enable of all the design's registers.
        m.d.comb += beat.ready.eq(empty)
        with m.If(empty):
            m.d.sync += [output.eq(beat.data), last.eq(beat.last), empty.eq(~beat.valid)]
        has_flag, flag = self.flag is not None, Signal(reset_less=True)
        if has_flag:
            with m.If(beat.ready & beat.valid):
                m.d.sync += flag.eq(self.flag)

        # Registering the handshake keeps paths short. The encoder is not ready twice in a row.
        byte_sent, index = Signal(), Signal(range(max(IDENTITY_BYTES, len(output) // 8)))
        m.d.sync += byte_sent.eq(byte.valid & byte.ready)
        with m.If(byte_sent):
            m.d.sync += index.eq(index + 1)
        with m.FSM():
            with m.State("identity"):
                constant = Const(int.from_bytes(identity, "little"), 8 * IDENTITY_BYTES)
                m.d.comb += byte.payload.eq(constant.word_select(index[:3], 8))
                m.d.comb += byte.valid.eq(self.busy)
                with m.If(byte_sent & (index == IDENTITY_BYTES - 1)):
                    m.d.sync += index.eq(0)
                    m.next = "acknowledge"
            with m.State("acknowledge"):
                is_last_byte = index == CHECKSUM_BYTES - 1
                m.d.comb += byte.payload.eq(self.request_checksum.word_select(index[:2], 8))
                m.d.comb += [byte.valid.eq(1), encoder.last.eq(is_last_byte & ~self.accepted)]
                with m.If(byte_sent & is_last_byte):
                    m.d.sync += [index.eq(0), self.busy.eq(self.accepted)]
                    with m.If(self.accepted):
                        m.next = "output"
                    with m.Else():
                        m.next = "identity"
            with m.State("output"):
                is_last_byte = index == len(output) // 8 - 1
                m.d.comb += [byte.payload.eq(output[:8]), byte.valid.eq(~empty)]
                m.d.comb += encoder.last.eq(0 if has_flag else is_last_byte & last)
                with m.If(byte_sent):
                    m.d.sync += output.eq(output >> 8)
                with m.If(byte_sent & is_last_byte):
                    m.d.sync += [index.eq(0), empty.eq(1), self.busy.eq(~last | has_flag)]
                    with m.If(last):
                        m.next = "flag" if has_flag else "identity"
            if has_flag:
                with m.State("flag"):
                    m.d.comb += [byte.payload.eq(flag), byte.valid.eq(1), encoder.last.eq(1)]
                    with m.If(byte_sent):
                        m.d.sync += [index.eq(0), self.busy.eq(0)]
                        m.next = "identity"


class _AxiStreamSignals:
    """The four signals of an AXI4-Stream."""

    def __init__(self, width: int) -> None:
        self.data = Signal(width, reset_less=True)
        self.valid, self.ready, self.last = Signal(), Signal(), Signal()

    def get_ports(self, prefix: str, forward: str, backward: str) -> list[tuple[str, str, Signal]]:
        """Return ``Instance`` arguments. ``forward`` and ``backward`` are "i" or "o"."""
        directions = {"data": forward, "valid": forward, "last": forward, "ready": backward}
        return [
            (direction, f"{prefix}_t{name}", getattr(self, name))
            for name, direction in directions.items()
        ]
