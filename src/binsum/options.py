"""The options of ``compile`` and ``sweep``, validated before any file is read."""

import os
from collections.abc import Mapping
from typing import Annotated, Any

import pydantic
from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt

from binsum.option_values import Activation, Effort, Method, Output, Task
from binsum.support.errors import BinsumError

DEFAULT_MAX_DROP = 1.0
# These options only steer the search for a design, and --exact does not search.
SEARCH_OPTIONS = (
    "max_drop",
    "luts",
    "max_disagreement",
    "false_positives",
    "method",
    "activation",
    "max_inputs",
    "max_fan_in",
    "seed",
)
EXCLUSIVE_OPTIONS = (
    ("max_drop", "luts"),
    ("max_disagreement", "false_positives"),
    ("stages", "clock"),
)


def _convert_path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _parse_ranges(value: object) -> object:
    """Convert ``[NAME=]LOW:HIGH``, a list of those, or ``(low, high)`` to a mapping by name."""
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        return value if isinstance(value, Mapping) else {None: value}
    ranges: dict[str | None, list[str]] = {}
    for text in texts:
        name, separator, interval = text.rpartition("=")
        if interval.count(":") != 1:
            raise ValueError("Write LOW:HIGH for all inputs, or NAME=LOW:HIGH for one")
        if (key := name if separator else None) in ranges:
            raise ValueError(f"It gives {repr(name) if separator else 'all inputs'} two ranges")
        ranges[key] = interval.split(":")
    return ranges


def _check_interval(interval: tuple[float, float]) -> tuple[float, float]:
    if interval[0] > interval[1]:
        raise ValueError("The low bound is above the high bound")
    return interval


_Interval = Annotated[tuple[FiniteFloat, FiniteFloat], pydantic.AfterValidator(_check_interval)]


@pydantic.dataclasses.dataclass(
    frozen=True, kw_only=True, config=pydantic.ConfigDict(extra="forbid")
)
class Options:
    """Each field is the command-line option of the same name in docs/commands.md."""

    max_drop: FiniteFloat | None = None
    luts: PositiveInt | None = None
    max_disagreement: Annotated[FiniteFloat, Field(ge=0, lt=100)] | None = None
    false_positives: Annotated[float, Field(gt=0, lt=1)] | None = None
    method: Method = "priced"
    exact: bool = False
    activation: Activation = "keep"
    max_inputs: PositiveInt | None = None
    max_fan_in: PositiveInt | None = None
    effort: Effort = "normal"
    seed: NonNegativeInt = 0
    output: Output | None = None
    name: str | None = None
    family: str | None = None
    board: str | None = None
    interval: PositiveInt | None = None
    stages: NonNegativeInt | None = None
    clock: Annotated[FiniteFloat, Field(gt=0)] | None = None
    input_format: Annotated[str, pydantic.BeforeValidator(_convert_path)] | None = None
    input_range: (
        Annotated[dict[str | None, _Interval], pydantic.BeforeValidator(_parse_ranges)] | None
    ) = None
    # A number or an array of any shape, which is validated against the model's inputs.
    input_mean: Any = None
    input_std: Any = None
    label: str | None = None
    task: Task | None = None
    save_rows: bool = False

    @property
    def effective_max_drop(self) -> float:
        return DEFAULT_MAX_DROP if self.max_drop is None else self.max_drop


def parse_options(
    keywords: Mapping[str, Any], *, data: object, test: object, validation: object
) -> Options:
    """Validate ``keywords``, and reject each option that another one would leave without effect.

    A keyword whose value is ``None`` has its default.
    """
    given = {name: value for name, value in keywords.items() if value is not None}
    try:
        options = Options(**given)
    except pydantic.ValidationError as error:
        detail = error.errors()[0]
        name, reason = str(detail["loc"][0]), detail["msg"].removeprefix("Value error, ")
        value = given[name] if name == "input_range" else detail["input"]
        raise BinsumError(f"{format_flag(name)} {value!r} is invalid. {reason}.") from None
    for first, second in EXCLUSIVE_OPTIONS:
        if first in given and second in given:
            raise BinsumError(f"Give {format_flag(first)} or {format_flag(second)}, not both.")
    if options.activation == "threshold" and options.method != "priced":
        raise BinsumError(
            f"--activation threshold needs quantization-aware training, which --method "
            f"{options.method} does not do. Remove one of the two options."
        )
    if options.method == "tables" and options.max_fan_in:
        raise BinsumError("--method tables makes no neurons, so --max-fan-in has no effect.")
    if options.output == "error" and options.task is not None:
        raise BinsumError("--output error treats the model as an autoencoder. Remove --task.")
    if options.exact:
        _check_exact_options(options, given, has_rows=data is not None or test is not None)
        if validation is not None:
            raise BinsumError(
                "--exact selects no design, so --validation has no effect. Give those rows as "
                "--test."
            )
    elif data is None:
        raise BinsumError("--data FILE is required: rows like the model's training rows.")
    return options


def _check_exact_options(options: Options, given: Mapping[str, Any], *, has_rows: bool) -> None:
    defaults = Options()
    for name in SEARCH_OPTIONS:
        # The other defaults, such as --activation keep, also describe an exact build.
        if getattr(options, name) != getattr(defaults, name) or (
            name == "method" and name in given
        ):
            flag = format_flag(name)
            raise BinsumError(f"--exact keeps the model unchanged, so {flag} has no effect.")
    if options.output == "error":
        raise BinsumError("--exact keeps the model's own outputs. Remove --output error.")
    for name in ("label", "save_rows"):
        if getattr(options, name) and not has_rows:
            raise BinsumError(f"{format_flag(name)} has no effect without --data or --test.")


def format_flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")
