"""Persistent storage. The SQL is written once, and each database implements `Store`."""

import re
from importlib.util import find_spec

from qomax_server.store.base import Connection, Store, StoreError
from qomax_server.store.sqlite import SQLiteStore
lazy from qomax_server.store.postgres import PostgresStore

__all__ = ["Connection", "Store", "StoreError", "is_file_path", "open_store"]


def is_file_path(location: str) -> bool:
    """Return whether `location` is a path. Any other value may contain a password."""
    return bool(location) and not re.search("://|:.*@|password=", location)


async def open_store(location: str) -> Store:
    """Open the database at `location`, and create or migrate its schema."""
    if is_file_path(location):
        return await SQLiteStore.open(location)
    if not location.startswith(("postgresql://", "postgres://")):
        raise StoreError("the database must be a file, :memory: or a postgresql:// URL")
    if not (find_spec("psycopg") and find_spec("psycopg_pool")):
        raise StoreError("PostgreSQL needs the extra: in a checkout, pip install '.[postgres]'")
    return await PostgresStore.open(location)
