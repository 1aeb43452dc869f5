"""Write pages of export columns as Parquet."""

from collections.abc import Iterable
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from qomax_server.files.export_columns import Columns, Schema
from qomax_server.files.flat_columns import coerce_flat_columns

_ROW_GROUP_BYTES = 4 * 2**20
"""`ParquetTable` reads larger row groups in smaller batches."""
_ARROW_TYPES = frozendict(
    time=pa.timestamp("us", "UTC"), int=pa.int64(), float=pa.float64(), bool=pa.bool_()
)


def write_parquet(schema: Schema, pages: Iterable[Columns], file: IO[bytes]) -> None:
    arrow_schema = pa.schema({name: _ARROW_TYPES.get(schema[name], pa.string()) for name in schema})
    with pq.ParquetWriter(file, arrow_schema) as writer:
        batches = []
        byte_count = 0
        for page in pages:
            coerce_flat_columns(page, schema)
            batches.append(pa.record_batch(page, arrow_schema))
            byte_count += batches[-1].nbytes
            if byte_count >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(batches))
                batches = []
                byte_count = 0
        if batches:
            writer.write_table(pa.Table.from_batches(batches))
