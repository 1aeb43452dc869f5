"""Queries on events. They are stored so that a watcher can reconnect without a gap."""

from collections.abc import Iterable

from msgspec.structs import astuple

from qomax_server.store.base import Connection
from qomax_server.study.events import Event

# In the field order of `Event`.
_COLUMNS = "sequence, kind, time, trials, arm, trial_id, reward, host, reason"


async def append_events(db: Connection, study_id: int, events: Iterable[Event]) -> None:
    rows = [(study_id, *astuple(event)) for event in events]
    await db.insert("qomax_events", f"study_id, {_COLUMNS}", rows)


async def list_events(db: Connection, study_id: int, after: int, limit: int) -> list[Event]:
    """Return up to `limit` events whose sequence number exceeds `after`."""
    query = f"""SELECT {_COLUMNS} FROM qomax_events WHERE study_id = ? AND sequence > ?
                ORDER BY sequence LIMIT ?"""
    return [Event(*row) for row in await db.fetch(query, study_id, after, limit)]
