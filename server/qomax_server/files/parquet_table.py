"""Read a Parquet file in batches. Cells are converted to JSON values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from qomax_server.errors import InvalidArgument
from qomax_server.files.io import MAX_LINE_CHARACTERS
from qomax_server.files.table import HeaderNotFound, TableRow, count_matching_columns

_MAX_BATCH_ROW_COUNT = 256
"""Small, because a row's size is unknown until its batch is decoded."""
_MAX_BATCH_BYTES = 2**29
_BUFFER_BYTES = 2**16


class ParquetTable:
    """A Parquet file whose decoded size is at most `max_bytes`."""

    row_noun = "row"
    has_json_text = True
    delimiter: str | None = None

    def __init__(self, path: Path, required_columns: Sequence[str], max_bytes: float) -> None:
        self._path = path
        self._max_bytes = max_bytes
        with self._open_file() as file:
            self._columns = tuple(map(str.strip, file.schema_arrow.names))
        if count_matching_columns(required_columns, self._columns) < len(required_columns):
            raise HeaderNotFound(required_columns, "the file", self._columns)

    def __iter__(self) -> Iterator[TableRow]:
        row_number = 0
        byte_count = 0
        with self._open_file() as file:
            for batch in file.iter_batches(_compute_batch_size(file.metadata), use_threads=False):
                batch_byte_count = batch.get_total_buffer_size()
                byte_count += batch_byte_count
                if byte_count > self._max_bytes:
                    raise InvalidArgument(
                        f"the file exceeds the limit of {self._max_bytes / 2**20:g} MiB"
                    )
                if batch_byte_count > MAX_LINE_CHARACTERS:
                    _validate_row_sizes(batch, row_number + 1)
                for cells in zip(*map(_convert_column, batch.columns), strict=True):
                    row_number += 1
                    if cells[0] is not None or cells.count(None) < len(cells):
                        yield row_number, self._columns, list(cells)

    @contextmanager
    def _open_file(self) -> Iterator[Any]:
        try:
            with pq.ParquetFile(self._path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
                yield file
        except (pa.ArrowException, UnicodeDecodeError, OverflowError) as error:
            raise InvalidArgument(f"the file is not valid Parquet: {error}") from None


def _compute_batch_size(metadata: Any) -> int:
    """Return a row count that is safe even if every row repeats one value of a dictionary."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    max_value_bytes: int = max([1, *(group.total_byte_size for group in groups)])
    return max(1, min(_MAX_BATCH_ROW_COUNT, _MAX_BATCH_BYTES // max_value_bytes))


def _validate_row_sizes(batch: Any, first_row_number: int) -> None:
    for index in range(batch.num_rows):
        if batch.slice(index, 1).nbytes > MAX_LINE_CHARACTERS:
            raise InvalidArgument(
                f"row {first_row_number + index} exceeds the limit of "
                f"{MAX_LINE_CHARACTERS / 2**20:g} MiB"
            )


def _remove_null_fields(value: Any) -> Any:
    """A struct has the keys of every row, with null for those that its own row lacks."""
    if not isinstance(value, dict):
        return value
    return {key: _remove_null_fields(item) for key, item in value.items() if item is not None}


def _convert_column(column: Any) -> list[Any]:
    column_type = column.type
    if pa.types.is_timestamp(column_type):
        # Arrow formats text much faster than it creates `datetime` objects.
        naive_times = column.cast(pa.timestamp("us"), safe=False).cast(pa.string())
        suffix = "Z" if column_type.tz else ""
        return [text and text + suffix for text in naive_times.to_pylist()]
    if pa.types.is_duration(column_type):
        durations = column.cast(pa.duration("us"), safe=False).to_pylist()
        return [None if value is None else value.total_seconds() for value in durations]
    if pa.types.is_decimal(column_type):
        column = column.cast(pa.float64())
    if pa.types.is_binary(column_type):
        with suppress(pa.ArrowInvalid):  # Some writers do not mark text as UTF-8.
            column = column.cast(pa.string())
    maps_as_pydicts = "lossy" if pa.types.is_nested(column_type) else None
    values: list[Any] = msgspec.to_builtins(
        column.to_pylist(maps_as_pydicts=maps_as_pydicts), enc_hook=str, str_keys=True
    )
    if pa.types.is_struct(column_type):
        return list(map(_remove_null_fields, values))
    return values
