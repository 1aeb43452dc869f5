"""The protocols that a database backend implements."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple, Protocol

type Row = tuple[Any, ...]


class StoreError(Exception):
    """The database is unusable. A commit that raises this may still have succeeded."""


class Dialect(NamedTuple):
    """The SQL fragments that differ between databases."""

    clock: str
    """The Unix time in seconds, from the single clock that all leases use."""
    for_update: str
    in_array: str
    """Follows a column name, and takes a value from `Connection.encode_array`."""
    blob: str
    clustered: str
    """The suffix for a table of small rows that is read by primary key ranges."""
    byte_length: str
    """A format string for the length of a text value in bytes."""


class Connection(Protocol):
    """Statements use `?` placeholders. Writes may be deferred until a read or the commit."""

    @property
    def dialect(self) -> Dialect: ...

    def encode_array(self, values: Iterable[int | str]) -> object: ...

    async def fetch(self, sql: str, *params: object) -> list[Row]: ...

    async def fetch_lazily(self, sql: str, *params: object) -> Iterable[Row]:
        """Like `fetch`, but the database may skip the rows that the caller does not consume."""

    async def fetch_by_keys(
        self, table: str, columns: str, study_id: int, key_column: str, keys: Iterable[int | str]
    ) -> list[Row]:
        """Return rows by the primary key (`study_id`, `key_column`), with no range scan."""

    async def execute(self, sql: str, *params: object) -> None: ...

    async def insert(self, table: str, columns: str, rows: Sequence[Row], suffix: str = "") -> None:
        """Insert `rows`. `columns` is comma-separated, and `suffix` ends the statement."""

    async def update_trials(
        self, study_id: int, columns: str, rows: Sequence[Row], assignments: str = ""
    ) -> None:
        """Update trials. A row is a number, then `columns`. `assignments` applies to every row."""


class Store(Protocol):
    location: str
    """A description for logs. It contains no password."""

    def begin_transaction(self) -> AbstractAsyncContextManager[Connection]:
        """Commit durably when the block ends, or roll back if it raises."""

    def open_reader(self) -> AbstractAsyncContextManager[Connection]:
        """Read committed data. Keep the block short: it may block a writer."""

    async def close(self) -> None: ...


def limit_page(keys: range, rows: Iterable[Row], max_row_count: int, max_bytes: int) -> range:
    """Return the prefix of `keys` up to the row that reaches a limit. A row is a key and a size."""
    byte_count = 0
    for row_count, (key, size) in enumerate(rows, 1):
        byte_count += size
        if byte_count >= max_bytes or row_count == max_row_count:
            return range(keys.start, key + 1)
    return keys
