"""Queries on studies: their names, settings and summaries."""

import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from functools import lru_cache
from itertools import batched
from typing import NamedTuple

from msgspec import DecodeError

from qomax_server.errors import DataLossError, NotFound
from qomax_server.policies import PolicyStats
from qomax_server.store import codec, journal
from qomax_server.store.base import Connection, Row, Store
from qomax_server.store.schema import STUDY_TABLES
from qomax_server.study.limits import quote
from qomax_server.study.settings import Settings
from qomax_server.study.state import StudyState
from qomax_server.study.summary import Summary
from qomax_server.study.write_set import Commit

logger = logging.getLogger("qomax")

_ROWS_PER_PURGE = 1000
_STUDIES_PER_QUERY = 50
_SELECT_STUDIES = """SELECT id, study_name, sequence, updated, pruned_sequence,
    (SELECT body FROM qomax_settings WHERE study_id = id), summary,
    (SELECT body FROM qomax_arm_tables WHERE study_id = id) FROM qomax_studies"""


class StudyNotFound(NotFound):
    def __init__(self, name: str) -> None:
        super().__init__(f"study: there is no study {quote(name)}")


class StoredStudy(NamedTuple):
    id: int
    name: str
    sequence: int
    updated: float
    settings: Settings
    summary: Summary
    policy_stats: PolicyStats
    pruned_sequence: int = 0
    """The last commit that the journal may lack."""


class LockedStudy(NamedTuple):
    id: int
    name: str
    sequence: int
    updated: float
    now: float
    """The database's clock."""
    summary_blob: bytes


async def insert_study(db: Connection, study_id: int, name: str, study: StudyState) -> bool:
    """Insert a new study. Return False if a study with that name exists."""
    summary = codec.encode_summary(study.summary, study.policy_state.policy.get_stats())
    statement = f"""
        INSERT INTO qomax_studies (id, study_name, sequence, updated, prune_time, summary)
        VALUES (?, ?, ?, {db.dialect.clock}, {db.dialect.clock}, ?)
        ON CONFLICT (study_name) DO NOTHING RETURNING id"""
    if not await db.fetch(statement, study_id, name, study.sequence, summary):
        return False
    await save_settings(db, study_id, study.settings)
    return True


async def find_study(db: Connection, name: str) -> StoredStudy | None:
    rows = await db.fetch(f"{_SELECT_STUDIES} WHERE study_name = ?", name)
    return _decode_study(rows[0]) if rows else None


async def read_study(store: Store, name: str) -> StoredStudy:
    """Return the committed state of a study, or raise `StudyNotFound` or `DataLossError`."""
    async with store.open_reader() as db:
        stored = await find_study(db, name)
    if stored is None:
        raise StudyNotFound(name)
    return stored


async def iterate_studies(store: Store, names: Iterable[str]) -> AsyncIterator[StoredStudy]:
    """Yield the studies in order, except missing and corrupt ones. Rows are decoded lazily."""
    for page in batched(names, _STUDIES_PER_QUERY, strict=False):
        async with store.open_reader() as db:
            query = f"{_SELECT_STUDIES} WHERE study_name {db.dialect.in_array}"
            rows = await db.fetch(query, db.encode_array(page))
        for row in sorted(rows, key=lambda row: page.index(row[1])):
            with suppress(DataLossError):
                yield _decode_study(row)


async def list_study_names(db: Connection, *, after: str, limit: int) -> list[str]:
    rows = await db.fetch(
        "SELECT study_name FROM qomax_studies WHERE study_name > ? ORDER BY 1 LIMIT ?", after, limit
    )
    return [name for (name,) in rows]


async def list_study_names_by_activity(db: Connection) -> list[str]:
    """Return all names, starting with the study that has the latest commit."""
    rows = await db.fetch(
        "SELECT study_name FROM qomax_studies WHERE study_name IS NOT NULL ORDER BY updated DESC"
    )
    return [name for (name,) in rows]


async def list_overdue_study_names(db: Connection) -> list[str]:
    """Return the studies that are past their `max_seconds`, but not yet finished."""
    rows = await db.fetch(
        f"""SELECT study_name FROM qomax_studies
            WHERE finish_time <= (SELECT {db.dialect.clock}) AND study_name IS NOT NULL"""
    )
    return [name for (name,) in rows]


async def list_timed_study_names(db: Connection) -> list[str]:
    """Return the studies whose `max_seconds` is running."""
    rows = await db.fetch(
        """SELECT study_name FROM qomax_studies
           WHERE finish_time IS NOT NULL AND study_name IS NOT NULL"""
    )
    return [name for (name,) in rows]


async def lock_studies(db: Connection, names: Iterable[str]) -> list[LockedStudy]:
    """Lock the studies in id order, which prevents deadlocks between replicas."""
    dialect = db.dialect
    rows = await db.fetch(
        f"SELECT id, study_name, sequence, updated, {dialect.clock}, summary FROM qomax_studies "
        f"WHERE study_name {dialect.in_array} ORDER BY id {dialect.for_update}",
        db.encode_array(names),
    )
    return list(map(LockedStudy._make, rows))


async def lock_study_id(db: Connection, study_id: int) -> None:
    await db.fetch(f"SELECT 1 FROM qomax_studies WHERE id = ? {db.dialect.for_update}", study_id)


async def read_clock(db: Connection) -> float:
    [(now,)] = await db.fetch(f"SELECT {db.dialect.clock}")
    return float(now)


async def shift_study_times(db: Connection, locked: LockedStudy, seconds: float) -> LockedStudy:
    """Add `seconds` to the times that `max_seconds` depends on. Return the updated `locked`."""
    with suppress(DecodeError):  # The study's next command reports the corruption.
        blob = codec.shift_first_trial_time(locked.summary_blob, seconds)
        locked = await replace_summary(db, locked, blob)
    statement = "UPDATE qomax_studies SET updated = ?, finish_time = finish_time + ? WHERE id = ?"
    await db.execute(statement, locked.now, seconds, locked.id)
    return locked


async def replace_summary(db: Connection, locked: LockedStudy, summary_blob: bytes) -> LockedStudy:
    """Commit a summary with no journal record, so that every cached state reloads it."""
    sequence = locked.sequence + 1
    await journal.append_commit(db, locked.id, sequence, [])
    statement = "UPDATE qomax_studies SET sequence = ?, summary = ? WHERE id = ?"
    await db.execute(statement, sequence, summary_blob, locked.id)
    return locked._replace(sequence=sequence, summary_blob=summary_blob)


async def save_summary(db: Connection, study_id: int, commit: Commit) -> None:
    statement = """UPDATE qomax_studies SET sequence = ?, updated = ?, summary = ?, finish_time = ?
                   WHERE id = ?"""
    summary = codec.encode_summary(commit.summary, commit.policy_stats)
    await db.execute(statement, commit.sequence, commit.time, summary, commit.deadline, study_id)
    if commit.has_new_arm_table:
        arm_table = codec.encode_arm_table(commit.summary, commit.policy_stats)
        await _save_blob(db, "qomax_arm_tables", study_id, arm_table)


async def save_settings(db: Connection, study_id: int, settings: Settings) -> None:
    await _save_blob(db, "qomax_settings", study_id, codec.encode_settings(settings))


async def mark_deleted(db: Connection, study_id: int) -> None:
    await db.execute("UPDATE qomax_studies SET study_name = NULL WHERE id = ?", study_id)


async def list_deleted_study_ids(db: Connection) -> list[int]:
    """Return the deleted studies that still have rows."""
    rows = await db.fetch("SELECT id FROM qomax_studies WHERE study_name IS NULL")
    return [study_id for (study_id,) in rows]


async def purge_row_batch(db: Connection, study_id: int) -> bool:
    """Delete up to 1,000 rows of a deleted study. Return whether more rows may remain."""
    # Without the lock, a replica could mistake rows that another just deleted for the last ones.
    await lock_study_id(db, study_id)
    for table, key in STUDY_TABLES.items():
        statement = f"""DELETE FROM {table} WHERE study_id = ? AND {key} <= (
            SELECT max({key}) FROM (
                SELECT {key} FROM {table} WHERE study_id = ? ORDER BY {key} LIMIT ?) AS batch)
            RETURNING 1"""
        if await db.fetch(statement, study_id, study_id, _ROWS_PER_PURGE):
            return True
    await db.execute("DELETE FROM qomax_studies WHERE id = ?", study_id)
    return False


async def _save_blob(db: Connection, table: str, study_id: int, body: bytes) -> None:
    statement = f"""INSERT INTO {table} (study_id, body) VALUES (?, ?)
                    ON CONFLICT (study_id) DO UPDATE SET body = excluded.body"""
    await db.execute(statement, study_id, body)


def _decode_study(row: Row) -> StoredStudy:
    (
        study_id,
        name,
        sequence,
        updated,
        pruned_sequence,
        settings_blob,
        summary_blob,
        arm_table_blob,
    ) = row
    try:
        settings = codec.decode_settings(settings_blob)
        arm_table = None if arm_table_blob is None else codec.decode_arm_table(arm_table_blob)
        summary, stats = codec.decode_summary(summary_blob, arm_table)
        if not len(settings.arms) == len(summary.arms) == len(stats.counters.duels):
            raise DecodeError("the arm counts differ")
    except DecodeError as error:
        message = (
            f"the settings or the summary of study {quote(name)} are damaged ({error}); "
            "restore a backup, or delete the study"
        )
        _log_corruption_once(message)
        raise DataLossError(message) from None
    return StoredStudy(study_id, name, sequence, updated, settings, summary, stats, pruned_sequence)


@lru_cache(maxsize=1000)
def _log_corruption_once(message: str) -> None:
    logger.error("Cannot read a study: %s", message)
