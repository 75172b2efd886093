"""The input and output ports of a design, and the real values that their integers represent."""

import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic

MAX_FIELD_BITS = 32


class Record(pydantic.BaseModel):
    """An immutable part of a saved file. Unknown keys are rejected, never silently dropped."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a validated copy. pydantic's would keep stale cached attributes (bounds)."""
        fields = {name: getattr(self, name) for name in type(self).model_fields}
        return type(self)(**{**fields, **(update or {})})


def get_bit_width(low: int, high: int) -> int:
    """Return the bit width that holds ``low`` to ``high``; it is signed if ``low`` is negative."""
    if low >= 0:
        return high.bit_length()
    return max(~low, high).bit_length() + 1


class Field(Record):
    """One input. Its real value is ``scale * integer + offset``.

    ``range`` is the operating range, in real values and inclusive. A sample with an input outside
    it is flagged. A design in which no field has a range has no flag.
    """

    name: str
    bits: Annotated[int, pydantic.Field(ge=1, le=MAX_FIELD_BITS)]
    signed: bool
    scale: pydantic.PositiveFloat = 1.0
    offset: float = 0.0
    # An absent range is never serialized, since saved digests of format 1 designs lack the key.
    range: Annotated[
        tuple[float, float] | None, pydantic.Field(exclude_if=lambda value: value is None)
    ] = None

    @pydantic.model_validator(mode="after")
    def _validate_range(self) -> Self:
        if self.range is None:
            return self
        subject = f"range=[{self.range[0]:g}, {self.range[1]:g}] of input {self.name!r}"
        if self.range[0] > self.range[1]:
            raise ValueError(f"{subject} is not in increasing order")
        if not all(self.low <= self._convert_to_code(bound) <= self.high for bound in self.range):
            low, high = (self.scale * code + self.offset for code in (self.low, self.high))
            raise ValueError(f"{subject} exceeds its port, which holds {low:g} to {high:g}")
        if self.range_codes[0] > self.range_codes[1]:
            raise ValueError(f"{subject} contains no value of its port")
        return self

    @property
    def low(self) -> int:
        return -(1 << (self.bits - 1)) if self.signed else 0

    @property
    def high(self) -> int:
        return self.low + (1 << self.bits) - 1

    @property
    def range_codes(self) -> tuple[int, int]:
        """The lowest and the highest port integer in ``range``, or in the port if there is none."""
        if self.range is None:
            return self.low, self.high
        low, high = map(self._convert_to_code, self.range)
        return math.ceil(low), math.floor(high)

    @property
    def needs_range_check(self) -> bool:
        """Whether the port holds integers outside ``range``."""
        return self.range_codes != (self.low, self.high)

    def _convert_to_code(self, value: float) -> float:
        """Invert ``scale * code + offset``. A result within rounding error of an integer is one."""
        code = (value - self.offset) / self.scale
        if not math.isfinite(code):
            return code
        tolerance = 8 * math.ulp(max(abs(value), abs(self.offset))) / self.scale
        return round(code) if abs(code - round(code)) <= tolerance else code


def has_ranges(fields: Iterable[Field]) -> bool:
    """Return whether any of ``fields`` has a range, so that their design has the flag."""
    return any(field.range is not None for field in fields)


class Output(Record):
    """The format of the output port, which carries the last tensor (the scores).

    Score ``k`` is named ``names[k]``, which for a classifier is its class label, and its real value
    is ``scales[k] * integer + offsets[k]``. With the kind ``class`` the port carries only the
    argmax; a tie selects the lowest index.
    """

    kind: Literal["class", "scores", "values"]
    names: tuple[str, ...]
    scales: tuple[pydantic.PositiveFloat, ...]
    offsets: tuple[float, ...]
