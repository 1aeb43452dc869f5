"""Create the schema, or upgrade it from an earlier release.

The caller holds an exclusive lock and one transaction, so a migration is atomic and runs once.
Servers check the version only at startup. Each migration must therefore make every write of the
previous release fail, because its PostgreSQL replicas may still be running.
"""

import logging
from collections.abc import Awaitable, Callable
from typing import Literal

from msgspec import DecodeError, msgpack

from qomax_server.store import schema
from qomax_server.store.base import Connection, StoreError

logger = logging.getLogger("qomax")

type Backend = Literal["sqlite", "postgres"]

_V2_RENAMES = (
    # Every transaction of version 1 names one of these columns, and fails after this.
    "ALTER TABLE qomax_studies RENAME COLUMN name TO study_name",
    "ALTER TABLE qomax_trials RENAME COLUMN study TO study_id",
    "ALTER TABLE qomax_changes RENAME COLUMN study TO study_id",
    "ALTER TABLE qomax_events RENAME COLUMN study TO study_id",
    "ALTER TABLE qomax_receipts RENAME COLUMN study TO study_id",
    "ALTER TABLE qomax_settings RENAME COLUMN study TO study_id",
    "ALTER TABLE qomax_snapshots RENAME COLUMN study TO study_id",
)
_V2_TABLE_CHANGES: frozendict[str, tuple[str, ...]] = frozendict(
    postgres=(
        "DROP INDEX qomax_failed_trials",
        "ALTER TABLE qomax_trials ADD COLUMN params TEXT DEFAULT ''",
        "ALTER TABLE qomax_trials ADD COLUMN cost DOUBLE PRECISION",
        "ALTER TABLE qomax_trials ADD COLUMN source_id TEXT NOT NULL DEFAULT ''",
    ),
    # These tables were WITHOUT ROWID, which only a copy can change.
    sqlite=(
        "ALTER TABLE qomax_trials RENAME TO qomax_old_trials",
        """CREATE TABLE qomax_trials (
            study_id BIGINT NOT NULL,
            number BIGINT NOT NULL,
            id TEXT NOT NULL,
            arm INTEGER NOT NULL,
            seed INTEGER,
            started DOUBLE PRECISION NOT NULL,
            deadline DOUBLE PRECISION,
            lease DOUBLE PRECISION NOT NULL,
            state TEXT NOT NULL DEFAULT 'open',
            reward DOUBLE PRECISION,
            worker TEXT NOT NULL,
            finished DOUBLE PRECISION,
            cost DOUBLE PRECISION,
            source_id TEXT NOT NULL DEFAULT '',
            reason TEXT NOT NULL DEFAULT '',
            params TEXT DEFAULT '',
            metadata TEXT NOT NULL DEFAULT '',
            PRIMARY KEY (study_id, number)
        )""",
        """INSERT INTO qomax_trials
           SELECT study_id, number, id, arm, seed, started, deadline, lease, state, reward, worker,
                  finished, NULL, '', reason, '', metadata
           FROM qomax_old_trials""",
        "DROP TABLE qomax_old_trials",
        "CREATE INDEX qomax_open_trials ON qomax_trials (deadline) WHERE deadline IS NOT NULL",
        "CREATE INDEX qomax_voided_trials ON qomax_trials (study_id, number) "
        "WHERE state = 'voided'",
        "ALTER TABLE qomax_changes RENAME TO qomax_old_changes",
        """CREATE TABLE qomax_changes (
            study_id BIGINT NOT NULL,
            sequence BIGINT NOT NULL,
            body BLOB NOT NULL,
            PRIMARY KEY (study_id, sequence)
        )""",
        "INSERT INTO qomax_changes SELECT study_id, sequence, body FROM qomax_old_changes",
        "DROP TABLE qomax_old_changes",
    ),
)
_V2_ADDITIONS = (
    """UPDATE qomax_trials SET source_id = substr(name, 3) FROM qomax_receipts
       WHERE substr(name, 1, 2) = 'i:'
       AND qomax_trials.study_id = qomax_receipts.study_id AND number = start""",
    "ALTER TABLE qomax_events ADD COLUMN host TEXT",
    "ALTER TABLE qomax_events ADD COLUMN reason TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE qomax_studies ADD COLUMN finish_time DOUBLE PRECISION",
    """CREATE INDEX qomax_timed_studies ON qomax_studies (finish_time)
       WHERE finish_time IS NOT NULL""",
    "ALTER TABLE qomax_receipts ADD COLUMN created DOUBLE PRECISION NOT NULL DEFAULT 0",
    "ALTER TABLE qomax_studies ADD COLUMN prune_time DOUBLE PRECISION NOT NULL DEFAULT 0",
    "ALTER TABLE qomax_studies ADD COLUMN pruned_sequence BIGINT NOT NULL DEFAULT 0",
    # The existing keys have no creation time, and stay until the first pruning, a day from now.
    "UPDATE qomax_studies SET prune_time = {clock}",
    "CREATE TABLE qomax_arm_tables (study_id BIGINT PRIMARY KEY, body {blob} NOT NULL)",
    # These have no format version. They are rebuilt from the journal.
    "DELETE FROM qomax_snapshots",
)


async def _migrate_to_version_2(db: Connection, backend: Backend) -> None:
    await _execute_statements(db, (*_V2_RENAMES, *_V2_TABLE_CHANGES[backend], *_V2_ADDITIONS))
    # The first trial can be reopened later, so its successors are checked too.
    rows = await db.fetch(
        """SELECT id, (SELECT min(started) FROM qomax_trials
                       WHERE study_id = qomax_studies.id AND number < 100)
           FROM qomax_studies"""
    )
    for study_id, first_trial_time in rows:
        [(blob,)] = await db.fetch("SELECT summary FROM qomax_studies WHERE id = ?", study_id)
        try:
            summary = msgpack.decode(blob) | {"first_trial_time": first_trial_time}
        except DecodeError, TypeError, UnicodeDecodeError:
            continue  # A corrupt study must not prevent the migration of the others.
        statement = "UPDATE qomax_studies SET summary = ? WHERE id = ?"
        await db.execute(statement, msgpack.encode(summary), study_id)


MIGRATIONS: frozendict[int, Callable[[Connection, Backend], Awaitable[None]]] = frozendict(
    {2: _migrate_to_version_2}
)
"""The function that upgrades the previous version to each version."""

SCHEMA_VERSION = max(MIGRATIONS)


async def create_schema(db: Connection) -> None:
    await _execute_statements(db, schema.STATEMENTS)
    await db.execute("INSERT INTO qomax_schema (version) VALUES (?)", SCHEMA_VERSION)


async def migrate_schema(db: Connection, backend: Backend) -> None:
    """Upgrade to `SCHEMA_VERSION`. Raise `StoreError` if the database is from a later release."""
    [(stored_version,)] = await db.fetch("SELECT version FROM qomax_schema")
    if stored_version > SCHEMA_VERSION:
        raise StoreError(
            f"the database has schema version {stored_version}, and this qomax reads up to version "
            f"{SCHEMA_VERSION}; upgrade qomax"
        )
    for version in range(stored_version + 1, SCHEMA_VERSION + 1):
        logger.info("Migrating the database to schema version %d", version)
        await MIGRATIONS[version](db, backend)
        await db.execute("UPDATE qomax_schema SET version = ?", version)


async def _execute_statements(db: Connection, statements: tuple[str, ...]) -> None:
    for statement in statements:
        await db.execute(statement.format_map(db.dialect._asdict()))
