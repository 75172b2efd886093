"""The error that users see."""


class BinsumError(Exception):
    """An error that the user can correct. The message names the cause and gives a hint."""
