"""Back up a SQLite file, and copy its studies to another store."""

import os
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from qomax_server.errors import Conflict, InvalidArgument, NotFound
from qomax_server.store import studies
from qomax_server.store.base import Connection, Store, StoreError
from qomax_server.store.schema import STUDY_TABLES
from qomax_server.store.sqlite import FILE_MODE, validate_sqlite_version
from qomax_server.study.limits import quote
from qomax_server.writeback import sync_periodically


def back_up_database(source: Path, target: Path) -> None:
    """Replace `target` atomically with a consistent copy. A server may be writing to `source`."""
    if any(Path(f"{target}{suffix}").exists() for suffix in ("-wal", ".lock")) or (
        target.exists() and target.samefile(source)
    ):
        raise InvalidArgument(f"{target} is a server's database; back up to another file")
    validate_sqlite_version()
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".qomax-") as directory:
        temporary_path = Path(directory) / target.name
        temporary_path.touch(FILE_MODE)
        try:
            with closing(sqlite3.connect(f"{source.resolve().as_uri()}?mode=ro", uri=True)) as db:
                db.execute("SELECT version FROM qomax_schema").fetchall()
                with sync_periodically(lambda: _sync_path(temporary_path)):
                    db.execute("VACUUM INTO ?", (str(temporary_path),))
        except sqlite3.Error as error:
            raise StoreError(f"cannot back up {source}: {error}") from None
        temporary_path.replace(target)
    _sync_path(target.parent)  # Makes the rename durable.


async def copy_study(source: Store, target: Store, name: str) -> None:
    """Copy one study atomically. `source` must be a SQLite store with no other writer."""
    async with source.open_reader() as source_db, target.begin_transaction() as target_db:
        if (stored := await studies.find_study(source_db, name)) is None:
            raise NotFound(f"{source.location} has no study {quote(name)}")
        if await studies.find_study(target_db, name):
            raise Conflict(f"{target.location} already has a study {quote(name)}")
        columns = ", ".join(await _list_columns(source_db, "qomax_studies"))
        rows = await source_db.fetch(f"SELECT {columns} FROM qomax_studies WHERE id = ?", stored.id)
        await target_db.insert("qomax_studies", columns, rows)
        for table in STUDY_TABLES:
            await _copy_rows(source_db, target_db, table, stored.id, stored.summary.get_page_size())


def _sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


async def _copy_rows(
    source_db: Connection, target_db: Connection, table: str, study_id: int, page_size: int
) -> None:
    column_names = await _list_columns(source_db, table)
    columns = ", ".join(column_names)
    key = STUDY_TABLES[table]
    query = f"SELECT {columns} FROM {table} WHERE study_id = ? AND {key} > ? ORDER BY {key} LIMIT ?"
    last_key: object = -1  # In SQLite a number sorts before any text.
    while rows := await source_db.fetch(query, study_id, last_key, page_size):
        await target_db.insert(table, columns, rows)
        await target_db.fetch("SELECT 1")  # Flushes the deferred insert.
        last_key = rows[-1][column_names.index(key)]


async def _list_columns(sqlite_db: Connection, table: str) -> list[str]:
    rows = await sqlite_db.fetch("SELECT name FROM pragma_table_info(?)", table)
    return [name for (name,) in rows]
