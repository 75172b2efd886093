"""``interface.json``: the position and the meaning of each integer on the ports."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import pydantic
from numpy.typing import ArrayLike, NDArray

from binsum.quant.design import Design, Field, Integers, get_bit_width
from binsum.quant.design.file import JsonFile
from binsum.quant.design.ports import Record, has_ranges
from binsum.support.errors import BinsumError

Bytes = NDArray[np.uint8]

WORD_BITS = 64
# Rows are packed in blocks, so that the working memory does not grow with the row count.
BLOCK_ROWS = 4096


class Slot(Field):
    """A field and its position: ``bits`` bits from ``lsb`` upwards, in beat ``beat`` of a frame."""

    bits: Annotated[int, pydantic.Field(ge=1, le=WORD_BITS)]
    beat: pydantic.NonNegativeInt = 0
    lsb: pydantic.NonNegativeInt


class Port(Record):
    """The layout of one frame: ``beats`` words of ``width`` bits. Unused bits are zero."""

    beats: pydantic.PositiveInt = 1
    width: Annotated[int, pydantic.Field(gt=0, multiple_of=8)]
    fields: tuple[Slot, ...] = pydantic.Field(min_length=1)

    @pydantic.model_validator(mode="after")
    def _check_layout(self) -> Self:
        for field in self.fields:
            if field.beat >= self.beats or field.lsb + field.bits > self.width:
                raise ValueError(f"the field {field.name!r} lies outside its port")
            if field.bits == WORD_BITS and not field.signed:
                raise ValueError(f"the field {field.name!r} does not fit a signed 64-bit integer")
        for one, other in pairwise(sorted(self.fields, key=self._get_start_bit)):
            if self._get_start_bit(one) + one.bits > self._get_start_bit(other):
                raise ValueError(f"the fields {one.name!r} and {other.name!r} overlap")
        return self

    @property
    def frame_bytes(self) -> int:
        return self.beats * self.width // 8

    @property
    def formats(self) -> tuple[Field, ...]:
        """The fields without their positions."""
        return tuple(
            Field.model_construct(**slot.model_dump(exclude={"beat", "lsb"}))
            for slot in self.fields
        )

    def copy_ranges(self, fields: Sequence[Field]) -> Self:
        """Return this layout with the operating ranges of ``fields``, which have its formats."""
        pairs = zip(self.fields, fields, strict=True)
        slots = tuple(slot.model_copy(update={"range": field.range}) for slot, field in pairs)
        return self.model_copy(update={"fields": slots})

    def spread_over_beats(self, per_beat: int, order: Sequence[int] | None = None) -> Self:
        """Return a port with ``per_beat`` fields in each beat, transmitted in ``order``."""
        pitch = max(field.bits for field in self.fields)
        slots = list(self.fields)
        for rank, index in enumerate(range(len(slots)) if order is None else order):
            beat, slot_index = divmod(rank, per_beat)
            slots[index] = slots[index].model_copy(update={"beat": beat, "lsb": slot_index * pitch})
        beats, width = -(-len(slots) // per_beat), _round_up_to_bytes(per_beat * pitch)
        return self.model_copy(update={"beats": beats, "width": width, "fields": tuple(slots)})

    def pack(self, rows: ArrayLike) -> Bytes:
        """Return ``frame_bytes`` bytes, least significant first, for each row of integers."""
        rows = np.asarray(rows)
        if rows.ndim != 2 or rows.shape[1] != len(self.fields) or rows.dtype.kind not in "iub":
            raise BinsumError(
                f"The port takes rows of {len(self.fields)} integers, not an array of "
                f"{rows.dtype} with shape {rows.shape}. Design.encode converts real values."
            )
        self._check_ranges(rows)
        frames = np.empty((len(rows), self.frame_bytes), np.uint8)
        for start in range(0, len(rows), BLOCK_ROWS):
            columns = np.ascontiguousarray(rows[start : start + BLOCK_ROWS].T)
            words = np.zeros((self._word_count, columns.shape[1]), np.uint64)
            for column, (field, word, shift) in zip(columns, self._locate_fields(), strict=True):
                value = column.astype(np.uint64) & ((1 << field.bits) - 1)
                words[word] |= value << shift
                if shift + field.bits > WORD_BITS:
                    words[word + 1] |= value >> (WORD_BITS - shift)
            packed = np.ascontiguousarray(words.T, "<u8").view(np.uint8)
            frames[start : start + BLOCK_ROWS] = packed[:, : self.frame_bytes]
        return frames

    def unpack(self, frames: Bytes) -> Integers:
        """Return the integers in each row of ``frame_bytes`` bytes: the inverse of ``pack``."""
        if frames.ndim != 2 or frames.shape[1] != self.frame_bytes or frames.dtype != np.uint8:
            raise BinsumError(
                f"The port has frames of {self.frame_bytes} bytes, not an array of "
                f"{frames.dtype} with shape {frames.shape}."
            )
        rows = np.empty((len(frames), len(self.fields)), np.int64)
        for start in range(0, len(frames), BLOCK_ROWS):
            block = frames[start : start + BLOCK_ROWS]
            padded = np.zeros((len(block), self._word_count), "<u8")
            padded.view(np.uint8)[:, : self.frame_bytes] = block
            words = np.ascontiguousarray(padded.T, np.uint64)
            columns = np.empty((len(self.fields), len(block)), np.int64)
            for column, (field, word, shift) in zip(columns, self._locate_fields(), strict=True):
                value = words[word] >> shift
                if shift + field.bits > WORD_BITS:
                    value |= words[word + 1] << (WORD_BITS - shift)
                # Shifting left and then right clears the adjacent fields and extends the sign.
                value <<= WORD_BITS - field.bits
                column[:] = (value.view(np.int64) if field.signed else value) >> (
                    WORD_BITS - field.bits
                )
            rows[start : start + BLOCK_ROWS] = columns.T
        return rows

    @property
    def _word_count(self) -> int:
        return -(-self.beats * self.width // WORD_BITS)

    def _get_start_bit(self, field: Slot) -> int:
        return field.beat * self.width + field.lsb

    def _locate_fields(self) -> Iterator[tuple[Slot, int, int]]:
        return ((field, *divmod(self._get_start_bit(field), WORD_BITS)) for field in self.fields)

    def _check_ranges(self, rows: NDArray[Any]) -> None:
        for extremes in (rows.min(axis=0, initial=0), rows.max(axis=0, initial=0)):
            for field, value in zip(self.fields, extremes.tolist(), strict=True):
                if not field.low <= value <= field.high:
                    raise BinsumError(
                        f"{value} does not fit the field {field.name!r}, which holds {field.low} "
                        f"to {field.high}. Design.encode saturates."
                    )


class OutputPort(Port):
    """With the kind ``class``, the one field is an index into ``labels``."""

    kind: Literal["class", "scores", "values"]
    labels: tuple[str, ...] = ()


class FlagPosition(Record):
    """The position of a flag, which has one value on all beats of an output frame."""

    signal: Literal["m_axis_tuser"] = "m_axis_tuser"
    bit: Literal[0] = 0


class FlaggedOutputs(NamedTuple):
    """For each sample, the output port's integers and the out-of-range flag, or False if none."""

    outputs: Integers
    out_of_range: NDArray[np.bool_]


class Interface(JsonFile):
    """Everything that another program needs to drive a circuit.

    Without stalls, a frame is accepted every ``interval`` cycles, and the last beat of its output
    follows its own last beat after ``latency`` cycles. If the input fields have ranges,
    ``out_of_range`` is 1 for a sample with a field outside its range.
    """

    module: str = pydantic.Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    latency: pydantic.NonNegativeInt
    interval: pydantic.PositiveInt = 1
    input: Port
    output: OutputPort
    score_signal: Port | None = None
    out_of_range: FlagPosition | None = None

    @pydantic.model_validator(mode="after")
    def _check_flag(self) -> Self:
        if has_ranges(self.input.fields) != bool(self.out_of_range):
            raise ValueError("out_of_range must be present exactly if an input field has a range")
        return self

    def _get_required_format(self) -> int:
        return 2 if self.out_of_range else 1

    @property
    def flag_bytes(self) -> int:
        """The bytes for ``out_of_range`` after an output frame that is stored or transmitted."""
        return int(bool(self.out_of_range))

    def unpack_outputs(self, records: Bytes) -> FlaggedOutputs:
        """Decode ``records`` that each start with an output frame, and end with ``flag_bytes``."""
        flags = records[:, -1] & self.flag_bytes != 0
        return FlaggedOutputs(self.output.unpack(records[:, : self.output.frame_bytes]), flags)

    @classmethod
    def from_design(cls, design: Design, *, module: str, latency: int) -> Self:
        """Return the interface of ``design`` unrolled: one input and one output beat per sample."""
        output = design.output
        lows, highs = zip(*design.bounds[-1], strict=True)
        bits = _round_up_to_bytes(get_bit_width(min(*lows, -1), max(highs)))
        scores = _make_packed_port(
            {"name": name, "bits": bits, "signed": True, "scale": scale, "offset": offset}
            for name, scale, offset in zip(output.names, output.scales, output.offsets, strict=True)
        )
        index_bits = _round_up_to_bytes(get_bit_width(0, len(output.names) - 1))
        index = _make_packed_port([{"name": "class", "bits": index_bits, "signed": False}])
        return cls(
            module=module,
            latency=latency,
            input=make_input_port(design),
            output=OutputPort(
                kind=output.kind,
                labels=() if output.kind == "values" else output.names,
                **dict(index if output.kind == "class" else scores),
            ),
            score_signal=scores if output.kind == "class" else None,
            out_of_range=FlagPosition() if has_ranges(design.inputs) else None,
        )

    def matches_design(self, design: Design) -> bool:
        """Return whether the ports carry the fields of ``design``, at any positions."""
        unrolled = self.from_design(design, module=self.module, latency=self.latency)
        meanings = [
            (one.input.formats, one.output.formats, one.output.kind, one.output.labels)
            for one in (self, unrolled)
        ]
        return meanings[0] == meanings[1] and self.score_signal == unrolled.score_signal

    @property
    def scores(self) -> Port:
        """The layout of the scores.

        With the kind ``class`` it is that of the top module's signal ``scores``, which is aligned
        in time with ``m_axis_tdata``. With the other kinds it is the output port.
        """
        return self.score_signal or self.output


def make_input_port(design: Design) -> Port:
    """Return the port that has the inputs of ``design`` in one beat, in order and without gaps."""
    return _make_packed_port(dict(field) for field in design.inputs)


def _round_up_to_bytes(bits: int) -> int:
    return max(-(-bits // 8), 1) * 8


def _make_packed_port(fields: Iterable[dict[str, Any]]) -> Port:
    slots, end = [], 0
    for field in fields:
        slots.append(Slot(lsb=end, **field))
        end += slots[-1].bits
    return Port(width=_round_up_to_bytes(end), fields=tuple(slots))
