"""The embedded store, for a single server.

Statements run on the event loop's thread. They take microseconds, less than a thread switch, and
the requests that arrive during an fsync share the next one.
"""

import asyncio
import sqlite3
import stat
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    closing,
    suppress,
)
from itertools import batched, chain
from pathlib import Path
from typing import Self

import msgspec
from filelock import FileLock, Timeout

from qomax_server.store import migrations
from qomax_server.store.base import Connection, Dialect, Row, StoreError
from qomax_server.store.columns import Columns, split_columns

FILE_MODE = 0o600

_IN_MEMORY = ":memory:"
_MIN_VERSION = (3, 35)  # It added RETURNING.
_ROWS_PER_STATEMENT = 50


class _SQLiteConnection:
    dialect = Dialect(
        clock="clock()",
        for_update="",
        in_array="IN (SELECT value FROM json_each(?))",
        blob="BLOB",
        clustered="WITHOUT ROWID",
        byte_length="length(CAST({} AS BLOB))",
    )

    def __init__(self, raw: sqlite3.Connection) -> None:
        self.raw = raw

    def encode_array(self, values: Iterable[int | str]) -> str:
        return msgspec.json.encode(list(values)).decode()

    async def fetch(self, sql: str, *params: object) -> list[Row]:
        return self.raw.execute(sql, params).fetchall()

    async def fetch_lazily(self, sql: str, *params: object) -> Iterable[Row]:
        return self.raw.execute(sql, params)

    async def fetch_by_keys(
        self, table: str, columns: str, study_id: int, key_column: str, keys: Iterable[int | str]
    ) -> list[Row]:
        condition = f"study_id = ? AND {key_column} {self.dialect.in_array}"
        query = f"SELECT {columns} FROM {table} WHERE {condition}"
        return await self.fetch(query, study_id, self.encode_array(keys))

    async def execute(self, sql: str, *params: object) -> None:
        self.raw.execute(sql, params)

    async def insert(self, table: str, columns: str, rows: Sequence[Row], suffix: str = "") -> None:
        bulk_rows, other_rows = _split_rows(rows)
        if bulk_rows:
            split = split_columns(columns, bulk_rows)
            # A failure aborts the transaction anyway, and ROLLBACK needs no statement journal.
            statement = f"""INSERT OR ROLLBACK INTO {table} ({split.names})
                SELECT source.*{", ?" * len(split.constants)} FROM {_build_source(split)}
                WHERE true {suffix}"""
            self._execute_in_bulk(statement, split)
        if other_rows:
            placeholders = "?" + ", ?" * columns.count(",")
            statement = f"INSERT INTO {table} ({columns}) VALUES ({placeholders}) {suffix}"
            self.raw.executemany(statement, other_rows)

    async def update_trials(
        self, study_id: int, columns: str, rows: Sequence[Row], assignments: str = ""
    ) -> None:
        suffix = assignments and f", {assignments}"
        bulk_rows, other_rows = _split_rows(rows)
        if bulk_rows:
            split = split_columns(f"number, {columns}", bulk_rows)
            values = [f"column{index + 1}" for index in range(len(split.varying))]
            values += ["?"] * len(split.constants)
            # `0 * column1` keeps the planner from scanning the study's trials in the outer loop.
            statement = f"""UPDATE OR ROLLBACK qomax_trials
                SET ({split.names.removeprefix("number, ")}) = ({", ".join(values[1:])}){suffix}
                FROM {_build_source(split)} WHERE study_id = ? + 0 * column1 AND number = column1"""
            self._execute_in_bulk(statement, split, study_id)
        study_id_index = columns.count(",") + 3
        placeholders = ", ".join([f"?{index}" for index in range(2, study_id_index)])
        self.raw.executemany(
            f"""UPDATE qomax_trials SET ({columns}) = ({placeholders}){suffix}
                WHERE study_id = ?{study_id_index} AND number = ?1""",
            [(*row, study_id) for row in other_rows],
        )

    def _execute_in_bulk(self, statement: str, split: Columns, *last_params: object) -> None:
        """Bind the constants, the varying values of `_ROWS_PER_STATEMENT` rows and the rest."""
        constants = tuple(split.constants.values())
        values = chain.from_iterable(zip(*split.varying.values(), strict=True))
        chunks = batched(values, _ROWS_PER_STATEMENT * len(split.varying), strict=True)
        self.raw.executemany(statement, [constants + chunk + last_params for chunk in chunks])


def _split_rows(rows: Sequence[Row]) -> tuple[Sequence[Row], Sequence[Row]]:
    """Return the rows that fill multi-row statements, and the remainder."""
    count = len(rows) - len(rows) % _ROWS_PER_STATEMENT
    return rows[:count], rows[count:]


def _build_source(split: Columns) -> str:
    row = f"({', '.join('?' * len(split.varying))})"
    return f"(VALUES {', '.join([row] * _ROWS_PER_STATEMENT)}) AS source"


class SQLiteStore:
    def __init__(self, raw: sqlite3.Connection, resources: ExitStack, location: str) -> None:
        self.location = location
        self._db = _SQLiteConnection(raw)
        self._resources = resources
        self._lock = asyncio.Lock()

    @classmethod
    async def open(cls, location: str) -> Self:
        try:
            validate_sqlite_version()
            with ExitStack() as resources:
                if location != _IN_MEMORY:
                    path = Path(location).expanduser().resolve()
                    if not path.parent.is_dir():
                        raise StoreError(f"there is no directory {path.parent}")
                    resources.enter_context(lock_database(path))
                    with suppress(FileExistsError):
                        path.touch(FILE_MODE, exist_ok=False)  # The WAL inherits this mode.
                    location = str(path)
                raw = sqlite3.connect(location, autocommit=True, timeout=1)
                store = cls(resources.enter_context(closing(raw)), resources, location)
                await store._initialize()
                if location != _IN_MEMORY:
                    _restrict_file_modes(location)
                store._resources = resources.pop_all()
                return store
        except (OSError, sqlite3.Error, StoreError) as error:
            raise StoreError(f"cannot open {location}: {error}") from None

    def begin_transaction(self) -> AbstractAsyncContextManager[Connection]:
        return self._acquire_connection(write=True)

    def open_reader(self) -> AbstractAsyncContextManager[Connection]:
        return self._acquire_connection(write=False)

    async def close(self) -> None:
        async with self._lock:
            self._resources.close()

    async def _initialize(self) -> None:
        raw = self._db.raw
        raw.create_function("clock", 0, time.time)
        raw.execute("PRAGMA synchronous = FULL")
        raw.execute("PRAGMA fullfsync = ON")  # On macOS, fsync does not flush the drive's cache.
        tables = {name for (name,) in raw.execute("SELECT name FROM sqlite_schema")}
        if tables and "qomax_schema" not in tables:
            raise StoreError("it is another program's database")
        async with self.begin_transaction() as db:
            await (
                migrations.migrate_schema(db, "sqlite") if tables else migrations.create_schema(db)
            )
        raw.execute("PRAGMA journal_mode = WAL")

    @asynccontextmanager
    async def _acquire_connection(self, *, write: bool) -> AsyncIterator[Connection]:
        raw = self._db.raw
        async with self._lock:
            try:
                try:
                    if write:
                        raw.execute("BEGIN IMMEDIATE")
                    yield self._db
                    if write:
                        raw.execute("COMMIT")
                finally:
                    if raw.in_transaction:
                        raw.execute("ROLLBACK")
            except sqlite3.DatabaseError as error:
                raise StoreError(str(error)) from error


def lock_database(path: Path) -> AbstractContextManager[object]:
    """Exclude every other server from the file, until the returned context exits."""
    try:
        return FileLock(f"{path}.lock", mode=FILE_MODE).acquire(blocking=False)
    except Timeout:
        raise StoreError("another server is using this file; stop it first") from None


def validate_sqlite_version() -> None:
    if sqlite3.sqlite_version_info < _MIN_VERSION:
        raise StoreError(
            f"this Python uses SQLite {sqlite3.sqlite_version}, and qomax requires "
            f"{'.'.join(map(str, _MIN_VERSION))} or later; upgrade SQLite, or use PostgreSQL"
        )


def _restrict_file_modes(location: str) -> None:
    """Make world-accessible files private. A mode such as 0640 is deliberate, and is kept."""
    for suffix in ("", "-wal", "-shm"):
        path = Path(location + suffix)
        with suppress(OSError):  # The file is absent, or only its owner may change the mode.
            if path.stat().st_mode & stat.S_IRWXO:
                path.chmod(FILE_MODE)
