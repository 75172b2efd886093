"""Limits on the size of a model, which are checked before the memory is allocated."""

from binsum.support.errors import BinsumError

MAX_PARAMETERS = 20_000_000
# For a tensor that depends on the input. Each element takes a row of a sparse matrix.
MAX_SIGNAL_ELEMENTS = 1 << 23
# For all the tensors that the nodes compute, together.
MAX_TOTAL_BYTES = 1 << 30


def check_size(count: int, description: str, limit: int = MAX_PARAMETERS) -> None:
    if count > limit:
        raise BinsumError(
            f"The model has {count:,} {description}, and the limit is {limit:,}. "
            "Train a smaller one, or distil this one."
        )


def check_signal_size(element_count: int) -> None:
    check_size(element_count, "values in one tensor of a sample", MAX_SIGNAL_ELEMENTS)


def check_total_bytes(byte_count: int) -> None:
    check_size(byte_count, "bytes of computed tensors or more", MAX_TOTAL_BYTES)
