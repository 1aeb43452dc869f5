"""Queries on the journal, and on the snapshots that shorten its replay."""

import logging
from collections.abc import Iterator, Sequence

from msgspec import DecodeError

from qomax_server.store import codec
from qomax_server.store.base import Connection, limit_page
from qomax_server.study.journal import JournalRecord
from qomax_server.study.limits import quote

logger = logging.getLogger("qomax")

MAX_CATCH_UP_COMMITS = 200
"""A cached state that is further behind is rebuilt. Pruning leaves this many commits."""

_MAX_PAGE_COMMITS = 1000
_MAX_PAGE_BYTES = 2**19


async def append_commit(
    db: Connection, study_id: int, sequence: int, records: Sequence[JournalRecord]
) -> None:
    statement = "INSERT INTO qomax_changes (study_id, sequence, body) VALUES (?, ?, ?)"
    await db.execute(statement, study_id, sequence, codec.encode_records(records))


async def read_commits(
    db: Connection, study_id: int, sequences: range
) -> Iterator[list[JournalRecord]]:
    """Return the records of each commit in `sequences`, decoded lazily."""
    query = """SELECT body FROM qomax_changes WHERE study_id = ? AND sequence >= ? AND sequence < ?
               ORDER BY sequence"""
    rows = await db.fetch(query, study_id, sequences.start, sequences.stop)
    return (codec.decode_records(body) for (body,) in rows)


async def read_commit_page(
    db: Connection, study_id: int, sequences: range
) -> tuple[range, Iterator[tuple[int, list[JournalRecord]]]]:
    """Return a prefix of `sequences` that is bounded in size, and its commits. It may have gaps."""
    source = """FROM qomax_changes WHERE study_id = ? AND sequence >= ? AND sequence < ?
                ORDER BY sequence LIMIT ?"""
    query = f"SELECT sequence, length(body) {source}"
    lengths = await db.fetch_lazily(
        query, study_id, sequences.start, sequences.stop, _MAX_PAGE_COMMITS
    )
    page = limit_page(sequences, lengths, _MAX_PAGE_COMMITS, _MAX_PAGE_BYTES)
    query = f"SELECT sequence, body {source}"
    rows = await db.fetch(query, study_id, page.start, page.stop, _MAX_PAGE_COMMITS)
    return page, ((sequence, codec.decode_records(body)) for sequence, body in rows)


async def delete_commits(db: Connection, study_id: int, sequences: range) -> None:
    statement = "DELETE FROM qomax_changes WHERE study_id = ? AND sequence >= ? AND sequence < ?"
    await db.execute(statement, study_id, sequences.start, sequences.stop)


async def save_snapshot(db: Connection, snapshot: codec.Snapshot) -> None:
    statement = """INSERT INTO qomax_snapshots (study_id, body) VALUES (?, ?)
                   ON CONFLICT (study_id) DO UPDATE SET body = excluded.body"""
    await db.execute(statement, snapshot.study_id, codec.encode_snapshot(snapshot))


async def find_snapshot(db: Connection, study_name: str) -> codec.Snapshot | None:
    """Return None if the snapshot is missing, corrupt or of another format version."""
    rows = await db.fetch(
        "SELECT body FROM qomax_snapshots JOIN qomax_studies ON id = study_id WHERE study_name = ?",
        study_name,
    )
    try:
        return codec.decode_snapshot(rows[0][0]) if rows else None
    except DecodeError:
        logger.warning(
            "The snapshot of study %s is damaged; rebuilding from its history", quote(study_name)
        )
        return None
