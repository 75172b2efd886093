"""Size limits of a data source. Readers check them on metadata, before they allocate memory."""

from binsum.support.errors import BinsumError

MAX_ROWS = 50_000_000
MAX_BYTES = 8 << 30
# A table's value may be converted to float64.
MAX_TABLE_VALUES = MAX_BYTES // 8
# Each cell of a workbook is parsed from XML into a Python object.
MAX_WORKBOOK_CELLS = 10_000_000
MAX_WORKBOOK_BYTES = 256 << 20


def check_limit(
    origin: str, count: int, limit: int, unit: str, hint: str = "Use a random subset of its rows."
) -> None:
    if count > limit:
        raise BinsumError(f"{origin} has more than {limit:,} {unit}. {hint}")
