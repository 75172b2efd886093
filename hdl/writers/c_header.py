"""Writes a C header that packs a design's frames and computes its outputs."""

import re
from collections.abc import Iterable, Sequence
from importlib.resources import files

import jinja2

from binsum.hdl.interface import Interface
from binsum.hdl.writers.c_nodes import translate_nodes
from binsum.quant.design import Design, get_bit_width

VALUES_PER_LINE = 16


def write_c_header(design: Design, interface: Interface) -> str:
    environment = jinja2.Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(
        integers=_format_integer_array, braces=_format_initializer, literal=_format_string_literal
    )
    template = environment.from_string((files(__package__) / "header.h.jinja").read_text())
    return template.render(
        name=interface.module,
        interface=interface,
        input=interface.input,
        output=interface.output,
        loops=translate_nodes(design),
    )


def _format_integer_array(values: Sequence[int], name: str) -> str:
    """Return the definition of an array of the narrowest type. C has no empty arrays."""
    values = values or [0]
    low, high = min(values), max(values)
    bits = max(8, 1 << (get_bit_width(low, high) - 1).bit_length())
    # Mixing in an unsigned 64-bit operand would make a whole expression unsigned.
    sign = "u" if low >= 0 and bits < 64 else ""
    return f"static const {sign}int{bits}_t {name}[] = {_format_initializer(values)};"


def _format_initializer(values: Iterable[object]) -> str:
    words = list(map(str, values))
    if len(words) <= VALUES_PER_LINE:
        return f"{{{', '.join(words)}}}"
    starts = range(0, len(words), VALUES_PER_LINE)
    lines = (f"  {', '.join(words[start : start + VALUES_PER_LINE])},\n" for start in starts)
    return f"{{\n{''.join(lines)}}}"


def _format_string_literal(text: str) -> str:
    """Return a UTF-8 literal. An octal escape ends after three digits, and leaves no trigraph."""
    escaped = re.sub(rb"[^\w .+-]", lambda byte: b"\\%03o" % ord(byte[0]), text.encode())
    return f'"{escaped.decode()}"'
