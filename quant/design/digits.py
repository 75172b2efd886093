"""Minimal signed-digit representation of integer weights."""


def to_signed_digits(value: int) -> list[int]:
    """Return the fewest signed powers of two that sum to ``value``, smallest first."""
    digits = []
    while value:
        lowest_bit = value & -value
        # A run of ones is cheaper as one subtraction, but 3 = 2 + 1 is narrower than 4 - 1.
        if abs(value) == 3 * lowest_bit:
            digit = lowest_bit if value > 0 else -lowest_bit
        else:
            digit = -lowest_bit if value & (2 * lowest_bit) else lowest_bit
        digits.append(digit)
        value -= digit
    return digits
