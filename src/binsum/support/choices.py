"""Validation of enumerated parameters."""

from typing import get_args

from binsum.support.errors import BinsumError


def check_choice(parameter: str, value: object, choices: object) -> None:
    """Reject a ``value`` that is not a member of the ``Literal`` type ``choices``."""
    if value not in get_args(choices):
        listed = ", ".join(map(str, get_args(choices)))
        raise BinsumError(f"{value!r} is not a known {parameter}. Choose one of: {listed}.")
