"""Open the source file of `qomax copy` without migrating it."""

import sqlite3
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing
from pathlib import Path

from qomax_server.store.backup import back_up_database
from qomax_server.store.base import Store, StoreError
from qomax_server.store.migrations import SCHEMA_VERSION
from qomax_server.store.sqlite import SQLiteStore, lock_database


@asynccontextmanager
async def open_copy_source(path: Path) -> AsyncIterator[Store]:
    """Open a server's current file in place, and a backup or an older file as a temporary copy."""
    path = path.resolve()
    with ExitStack() as stack:
        opened_path = path
        try:
            is_outdated = _read_schema_version(path) < SCHEMA_VERSION
            is_backup = not Path(f"{path}.lock").exists()
            if is_outdated and not is_backup:
                stack.enter_context(lock_database(path))
            if is_outdated or is_backup:
                directory = tempfile.TemporaryDirectory(dir=path.parent, prefix=".qomax-")
                opened_path = Path(stack.enter_context(directory)) / path.name
                back_up_database(path, opened_path)
        except (OSError, sqlite3.Error, StoreError) as error:
            raise StoreError(f"cannot open {path}: {error}") from None
        store = await SQLiteStore.open(str(opened_path))
        store.location = str(path)
        try:
            yield store
        finally:
            await store.close()


def _read_schema_version(path: Path) -> int:
    # A read-only connection would leave the files of the write-ahead log behind.
    with closing(sqlite3.connect(path)) as db:
        [(version,)] = db.execute("SELECT version FROM qomax_schema")
    return int(version)
