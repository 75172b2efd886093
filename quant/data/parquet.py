"""Reads a Parquet file or dataset directory, after checking the sizes in its metadata."""

from pathlib import Path
from typing import IO

import pandas as pd
import pyarrow.parquet as pq

from binsum.quant.data import limits
from binsum.quant.data.tables import DataTable
from binsum.support.errors import BinsumError


def read_parquet_table(source: IO[bytes] | Path, origin: str) -> DataTable:
    if isinstance(source, Path):
        footers = [fragment.metadata for fragment in pq.ParquetDataset(source).fragments]
    else:
        footers = [pq.read_metadata(source)]
    groups = [each.row_group(index) for each in footers for index in range(each.num_row_groups)]
    for footer in footers:
        for column in map(footer.schema.column, range(footer.num_columns)):
            # The row count does not bound the size of a list.
            if column.max_repetition_level:
                raise BinsumError(
                    f"In {origin}, column {column.path.split('.')[0]!r} contains lists. Expand it "
                    "to one column per value, or remove it."
                )
    value_count = sum(group.num_rows * group.num_columns for group in groups)
    limits.check_limit(origin, sum(group.num_rows for group in groups), limits.MAX_ROWS, "rows")
    limits.check_limit(origin, value_count, limits.MAX_TABLE_VALUES, "values")
    byte_count = sum(group.total_byte_size for group in groups)
    limits.check_limit(origin, byte_count, limits.MAX_BYTES, "bytes when decompressed")
    return DataTable(pd.read_parquet(source), origin)
