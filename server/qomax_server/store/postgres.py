"""The shared store, for any number of replicas.

Statements are buffered and sent several per message, with client-side parameter binding. That saves
round trips and leaves no session state, so it works with PgBouncer's transaction mode. Unlike
pipeline mode, it also lets PostgreSQL time out a frozen replica at any point.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Self

import msgspec
import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import DeadlockDetected, ReadOnlySqlTransaction
from psycopg.pq import TransactionStatus
from psycopg_pool import AsyncConnectionPool, PoolTimeout

from qomax_server.store import migrations
from qomax_server.store.base import Connection, Dialect, Row, StoreError
from qomax_server.store.columns import Columns, split_columns

_STATEMENT_TIMEOUT_SECONDS = 20
_POOL_TIMEOUT_SECONDS = 3
_POOL_TIMEOUT_SECONDS_WHILE_DOWN = 0.1
_SCHEMA_LOCK_ID = int.from_bytes(b"qomax")
_DEFAULT_OPTIONS = frozendict(
    connect_timeout=5,
    tcp_user_timeout=10_000,
    application_name="qomax",
    target_session_attrs="read-write",
)
# A new study is missing from the table statistics, so the planner would scan all of its rows.
# With `extra_float_digits` below 1, which some providers configure, results are rounded.
_QUERY_SETTINGS = """SET LOCAL enable_seqscan = off; SET LOCAL enable_bitmapscan = off;
    SET LOCAL jit = off; SET LOCAL extra_float_digits = 3"""
# The timeouts release a frozen replica's locks. The last setting makes every commit durable.
_BEGIN = """BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL idle_in_transaction_session_timeout = 3000; SET LOCAL tcp_user_timeout = 3000;
    SET LOCAL synchronous_commit = on"""

type Pool = AsyncConnectionPool[psycopg.AsyncConnection[Row]]


class _PostgresConnection:
    dialect = Dialect(
        clock="date_part('epoch', clock_timestamp())",
        for_update="FOR UPDATE",
        in_array="= ANY (?)",
        blob="BYTEA",
        clustered="",
        byte_length="octet_length({})",
    )

    def __init__(self, raw: psycopg.AsyncConnection[Row], timeout: float | None) -> None:
        self._timeout = timeout
        self._cursor = psycopg.AsyncClientCursor(raw)
        self._pending_statements: list[str] = []

    def encode_array(self, values: Iterable[int | str]) -> str:
        # For text without control characters, JSON and array literals use the same quoting.
        return f"{{{msgspec.json.encode(list(values)).decode()[1:-1]}}}"

    async def fetch(self, sql: str, *params: object) -> list[Row]:
        await self.execute(sql, *params)
        await self.flush()
        await self._cursor.set_result(-1)
        return await self._cursor.fetchall()

    fetch_lazily = fetch

    async def fetch_by_keys(
        self, table: str, columns: str, study_id: int, key_column: str, keys: Iterable[int | str]
    ) -> list[Row]:
        if not (unique_keys := list(set(keys))):
            return []
        source, *params = _build_source(Columns({key_column: unique_keys}, {}))
        query = f"""SELECT found.* FROM {source},
                    LATERAL ({_build_key_lookup(table, columns, key_column)}) AS found"""
        return await self.fetch(query, *params, study_id)

    async def execute(self, sql: str, *params: object) -> None:
        statement = self._cursor.mogrify(sql.replace("?", "%s"), params) if params else sql
        self._pending_statements.append(statement)

    async def insert(self, table: str, columns: str, rows: Sequence[Row], suffix: str = "") -> None:
        if not rows:
            return
        split = split_columns(columns, rows)
        source, *params = _build_source(split) if split.varying else ("",)
        await self.execute(
            f"""INSERT INTO {table} ({split.names}) SELECT {_list_values(split)}
                {source and f"FROM {source}"} {suffix}""",
            *split.constants.values(),
            *params,
        )

    async def update_trials(
        self, study_id: int, columns: str, rows: Sequence[Row], assignments: str = ""
    ) -> None:
        numbers = [row[0] for row in rows]
        split = split_columns(f"number, {columns}", rows)
        split.varying.pop("number", None)
        split.constants.pop("number", None)
        statement = f"""UPDATE qomax_trials AS old SET ({split.names}) = ROW({_list_values(split)})
                        {assignments and f", {assignments}"}"""
        params: list[object]
        if len(rows) == 1 and not split.varying:  # This is several times faster to plan.
            statement += " WHERE number = ? AND study_id = ?"
            params = [numbers[0]]
        else:
            source, *params = _build_source(Columns({"number": numbers} | split.varying, {}))
            statement += f""" FROM {source},
                LATERAL ({_build_key_lookup("qomax_trials", "ctid", "number")}) AS found
                WHERE old.ctid = found.ctid"""
        await self.execute(statement, *split.constants.values(), *params, study_id)

    async def flush(self) -> None:
        if self._cursor.connection.pgconn.transaction_status == TransactionStatus.IDLE:
            self._pending_statements.insert(0, _QUERY_SETTINGS)
        statements = ";\n".join(self._pending_statements)
        self._pending_statements = []
        async with asyncio.timeout(self._timeout):
            await self._cursor.execute(statements.encode())


class PostgresStore:
    def __init__(self, pool: Pool, location: str) -> None:
        self.location = location
        self._pool = pool
        self._is_down = False

    @classmethod
    async def open(cls, url: str) -> Self:
        options = {
            **_DEFAULT_OPTIONS,
            **_parse_url(url),
            "client_encoding": "utf8",
            "autocommit": True,
        }
        location = f"PostgreSQL at {options.get('host', 'localhost')}/{options.get('dbname', '')}"
        logging.getLogger("psycopg").setLevel(logging.ERROR)  # The server logs each outage once.
        pool: Pool = AsyncConnectionPool(
            kwargs=options, min_size=2, max_size=8, reconnect_timeout=1, open=False
        )
        store = cls(pool, location)
        try:
            # Connect directly first, because the pool hides the cause of a failure.
            await (await psycopg.AsyncConnection.connect(**options)).close()
            await pool.open()
            await store._initialize()
        except (psycopg.Error, StoreError) as error:
            await pool.close()
            raise StoreError(f"cannot open {location}: {error}") from None
        return store

    def begin_transaction(self) -> AbstractAsyncContextManager[Connection]:
        return self._acquire_connection(write=True)

    def open_reader(self) -> AbstractAsyncContextManager[Connection]:
        return self._acquire_connection(write=False)

    async def close(self) -> None:
        await self._pool.close(timeout=1)

    async def _initialize(self) -> None:
        while True:
            try:
                # A migration takes time in proportion to the data, so only its lock waits time out.
                async with self._acquire_connection(write=True, has_timeout=False) as db:
                    return await _prepare_schema(db)
            except StoreError as error:
                # A migration locks every table, and can deadlock with a running replica's query.
                if not isinstance(error.__cause__, DeadlockDetected):
                    raise

    async def _get_pool_connection(self) -> psycopg.AsyncConnection[Row]:
        """Fail fast while the database is down, so that clients can try another replica."""
        timeout = _POOL_TIMEOUT_SECONDS_WHILE_DOWN if self._is_down else _POOL_TIMEOUT_SECONDS
        try:
            return await self._pool.getconn(timeout)
        except PoolTimeout:
            self._is_down = True
            raise

    @asynccontextmanager
    async def _acquire_connection(
        self, *, write: bool, has_timeout: bool = True
    ) -> AsyncIterator[Connection]:
        try:
            raw = await self._get_pool_connection()
            try:
                db = _PostgresConnection(raw, _STATEMENT_TIMEOUT_SECONDS if has_timeout else None)
                if write:
                    await db.execute(_BEGIN)
                yield db
                if write:
                    await db.execute("COMMIT")
                    await db.flush()
            finally:
                self._is_down = raw.broken
                if raw.pgconn.transaction_status != TransactionStatus.IDLE:
                    await raw.close()  # Rolls back without waiting for an unresponsive server.
                await self._pool.putconn(raw)
        except TimeoutError:
            raise StoreError(f"no response in {_STATEMENT_TIMEOUT_SECONDS} s") from None
        except psycopg.Error as error:
            if isinstance(error, ReadOnlySqlTransaction):
                await self._pool.drain()  # The other connections would read from a former primary.
            # The remaining lines quote the statement, which contains user data.
            raise StoreError(str(error).partition("\n")[0]) from error


async def _prepare_schema(db: Connection) -> None:
    await db.execute("SELECT pg_advisory_xact_lock(?)", _SCHEMA_LOCK_ID)
    await db.execute("SET LOCAL lock_timeout = ?", _STATEMENT_TIMEOUT_SECONDS * 1000)
    await db.execute("SET LOCAL statement_timeout = 0")
    [(has_schema, encoding)] = await db.fetch(
        """SELECT EXISTS (SELECT FROM pg_class
                          WHERE relname = 'qomax_schema' AND pg_table_is_visible(oid)),
                  current_setting('server_encoding')"""
    )
    if encoding not in ("UTF8", "SQL_ASCII"):
        raise StoreError(f"its encoding is {encoding}; create it with ENCODING 'UTF8'")
    await (
        migrations.migrate_schema(db, "postgres") if has_schema else migrations.create_schema(db)
    )


def _build_key_lookup(table: str, columns: str, key_column: str) -> str:
    """Return a subquery. `LIMIT 1` prevents its merging into a join that uses part of the key."""
    condition = f"study_id = ? AND {key_column} = new.{key_column}"
    return f"SELECT {columns} FROM {table} WHERE {condition} LIMIT 1"


def _list_values(split: Columns) -> str:
    return ", ".join([f"new.{name}" for name in split.varying] + ["?"] * len(split.constants))


def _build_source(split: Columns) -> tuple[str, *tuple[object, ...]]:
    """Return a FROM item named `new` with the varying columns, followed by its parameters."""
    functions, params = zip(*map(_encode_column, split.varying.values()), strict=True)
    return f"ROWS FROM ({', '.join(functions)}) AS new ({', '.join(split.varying)})", *params


def _encode_column(values: Sequence[Any]) -> tuple[str, object]:
    """Return a function that yields `values`, and its parameter. It is faster than psycopg's."""
    types = set(map(type, values))
    if bytes in types:
        return "unnest(?::bytea[])", list(values)
    text = msgspec.json.encode(values).decode()
    if str in types:
        return "json_array_elements_text(?)", text
    # An array literal could not contain nulls under the setting `array_nulls = off`.
    sql_type = "float8" if float in types else "bigint"
    return f"unnest(string_to_array(?, ',', 'null')::{sql_type}[])", text[1:-1]


def _parse_url(url: str) -> dict[str, Any]:
    """Parse `url`. libpq's errors are replaced, because they can quote a misparsed password."""
    credentials, separator, _ = url.partition("://")[2].rpartition("@")
    try:
        if not (separator and set(credentials) & set("@/")):
            options = conninfo_to_dict(url)
            if set(str(options.get("port", ""))) <= set("0123456789,"):
                return options
    except psycopg.Error:
        pass
    raise StoreError("the PostgreSQL URL is malformed; percent-encode any @, / or % in its values")
