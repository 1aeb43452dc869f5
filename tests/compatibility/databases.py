"""Load the version-1 fixtures, and read either kind of database without a server."""

import asyncio
import json
import lzma
import sqlite3
import time
from contextlib import closing
from functools import cache
from pathlib import Path

import psycopg

from qomax_server.store import open_store

FIXTURE_DIRECTORY = Path(__file__).parent / "v1"


def get_store_kind(db):
    return "postgres" if db.startswith("postgresql://") else "sqlite"


def execute_sql(db, sql):
    """Execute `sql` on a new connection, and return its rows."""
    connect = psycopg.connect if get_store_kind(db) == "postgres" else sqlite3.connect
    with closing(connect(db, autocommit=True)) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else []


def load_fixture(db):
    """Fill the empty database `db`, and return the results that the release gave for it."""
    restore_fixture(db)
    return load_expected_results()[get_store_kind(db)]


def restore_fixture(db):
    if get_store_kind(db) == "postgres":
        execute_sql(db, _read_fixture("postgres.sql.xz"))
    else:
        Path(db).write_bytes(_read_fixture("sqlite.db.xz"))
    # A lease lasts at most 366 days, so the stored deadlines pass. No other value is modified.
    deadline = time.time() + 86_400
    execute_sql(db, f"UPDATE qomax_trials SET deadline = {deadline} WHERE deadline IS NOT NULL")


@cache
def load_expected_results():
    return json.loads(_read_fixture("expected.json.xz"))


def run_with_store(db, use_store):
    """Open `db` in this process, and await `use_store(store)`."""

    async def open_and_use():
        store = await open_store(db)
        try:
            await use_store(store)
        finally:
            await store.close()

    asyncio.run(open_and_use())


def initialize_database(db):
    """Create or migrate the schema, as a server does at startup."""
    run_with_store(db, lambda _: asyncio.sleep(0))


def get_schema_version(db):
    [(version,)] = execute_sql(db, "SELECT version FROM qomax_schema")
    return version


def describe_schema(db):
    """Return the columns, indexes and constraints, without column order or generated names."""
    queries = (
        _POSTGRES_SCHEMA_QUERIES if get_store_kind(db) == "postgres" else _SQLITE_SCHEMA_QUERIES
    )
    return {topic: sorted(execute_sql(db, query), key=repr) for topic, query in queries.items()}


def dump_database(db):
    """Return the schema and all rows."""
    schema = describe_schema(db)
    tables = {table for table, *_ in schema["columns"]}
    return schema | {
        table: sorted(execute_sql(db, f"SELECT * FROM {table}"), key=repr) for table in tables
    }


@cache
def _read_fixture(name):
    return lzma.decompress((FIXTURE_DIRECTORY / name).read_bytes())


_SQLITE_SCHEMA_QUERIES = frozendict(
    tables="SELECT name, type, wr, strict FROM pragma_table_list WHERE name LIKE 'qomax%'",
    columns="""SELECT t.name, c.name, c.type, c."notnull", c.dflt_value, c.pk
               FROM sqlite_schema t, pragma_table_xinfo(t.name) c WHERE t.type = 'table'""",
    indexed_columns="""SELECT t.name, i.name, i."unique", c.seqno, c.name, c."desc", c.coll
                       FROM sqlite_schema t, pragma_index_list(t.name) i,
                            pragma_index_xinfo(i.name) c
                       WHERE t.type = 'table' AND c.key""",
    indexes="SELECT name, sql FROM sqlite_schema WHERE type != 'table'",
)
_POSTGRES_SCHEMA_QUERIES = frozendict(
    columns="""SELECT table_name, column_name, data_type, is_nullable, column_default
               FROM information_schema.columns WHERE table_schema = 'public'""",
    constraints="""SELECT conrelid::regclass::text, pg_get_constraintdef(oid) FROM pg_constraint
                   WHERE connamespace = 'public'::regnamespace""",
    indexes="""SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'
               AND indexname NOT IN (SELECT conname FROM pg_constraint)""",
)
