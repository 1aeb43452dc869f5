"""Queries on the staged trials of imports that were never published."""

from qomax_server.store import trials
from qomax_server.store.base import Connection
from qomax_server.study.imports import KEY_PREFIX

_TRIALS_PER_BATCH = 500


async def delete_staged_batch(db: Connection, study_id: int, numbers: range) -> bool:
    """Delete the first trials in `numbers`, with their keys. Return whether there were any."""
    query = """SELECT number, source_id FROM qomax_trials
               WHERE study_id = ? AND number >= ? AND number < ? ORDER BY number LIMIT ?"""
    if not (
        rows := await db.fetch(query, study_id, numbers.start, numbers.stop, _TRIALS_PER_BATCH)
    ):
        return False
    # One statement per key: for an array, PostgreSQL would scan all keys of a new study.
    statement = "DELETE FROM qomax_receipts WHERE study_id = ? AND name = ? AND start = ?"
    for number, source_id in rows:
        await db.execute(statement, study_id, KEY_PREFIX + source_id, number)
    await trials.delete_trials(db, study_id, range(rows[0][0], rows[-1][0] + 1))
    return True
