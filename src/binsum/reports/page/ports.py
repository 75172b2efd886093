"""Groups a port's fields into the rows of a short table."""

from collections.abc import Iterator
from typing import NamedTuple

from binsum.hdl.interface import Port, Slot

MAX_UNGROUPED_FIELDS, MAX_ROWS = 16, 32


class FieldRun(NamedTuple):
    """Consecutive fields of one format and range."""

    first: Slot
    last: Slot
    field_count: int


def group_fields(port: Port) -> list[FieldRun]:
    """Return the fields in transmission order. A port with few fields has one run for each."""
    slots = sorted(port.fields, key=lambda slot: (slot.beat, slot.lsb))
    if len(slots) <= MAX_UNGROUPED_FIELDS:
        return [FieldRun(slot, slot, 1) for slot in slots]
    return list(_merge_consecutive(slots, port.width))


def format_type(slot: Slot) -> str:
    return f"{'s' if slot.signed else 'u'}{slot.bits}"


def format_real_value(slot: Slot) -> str:
    """Return the real value as a formula in the field's integer n."""
    scaled = "n" if slot.scale == 1 else f"{slot.scale:.6g} n"
    if slot.scale < 1 and (1 / slot.scale).is_integer():
        scaled = f"n / {1 / slot.scale:.10g}"
    if not slot.offset:
        return scaled
    return f"{scaled} {'-' if slot.offset < 0 else '+'} {abs(slot.offset):.6g}"


def format_range(slot: Slot) -> str:
    """Return the lowest and the highest real value of the field that is not flagged."""
    return " to ".join(f"{slot.scale * code + slot.offset:.10g}" for code in slot.range_codes)


def _merge_consecutive(slots: list[Slot], width: int) -> Iterator[FieldRun]:
    run = FieldRun(slots[0], slots[0], 1)
    for slot in slots[1:]:
        last = run.last
        end = last.lsb + last.bits
        next_position = (last.beat, end) if end + slot.bits <= width else (last.beat + 1, 0)
        if (slot.beat, slot.lsb) == next_position and _get_format(slot) == _get_format(last):
            run = FieldRun(run.first, slot, run.field_count + 1)
        else:
            yield run
            run = FieldRun(slot, slot, 1)
    yield run


def _get_format(slot: Slot) -> tuple[object, ...]:
    return slot.bits, slot.signed, slot.scale, slot.offset, slot.range_codes
