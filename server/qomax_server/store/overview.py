"""Queries for the status page. Each reads a bounded number of trials, and none of their text."""

from collections.abc import Iterable
from typing import NamedTuple

from qomax_server.store.base import Connection, Row

MAX_SCANNED_OPEN_TRIALS = 10_000

_IN_RANGE = "study_id = ? AND number >= ? AND number < ?"


class OpenTrial(NamedTuple):
    number: int
    arm: int
    worker: str
    started: float
    deadline: float


type TrialGroups[K] = list[tuple[K, int, int]]
"""For each arm or worker: that key, its trial count and its highest trial number."""


async def list_update_times(db: Connection) -> dict[str, float]:
    """Return the time of each study's latest commit, by name."""
    query = "SELECT study_name, updated FROM qomax_studies WHERE study_name IS NOT NULL"
    return dict(await db.fetch(query))


async def list_oldest_open_trials(
    db: Connection, study_id: int, open_count: int, limit: int
) -> list[OpenTrial]:
    """Return the oldest of the `MAX_SCANNED_OPEN_TRIALS` open trials that expire first."""
    # `+ 0` makes the planner use the index of open trials instead of the primary key.
    query = """SELECT * FROM (
                   SELECT number, arm, worker, started, deadline FROM qomax_trials
                   WHERE deadline IS NOT NULL AND study_id + 0 = ? ORDER BY deadline LIMIT ?
               ) AS open_trials ORDER BY started, number LIMIT ?"""
    rows = await db.fetch(query, study_id, min(open_count, MAX_SCANNED_OPEN_TRIALS), limit)
    return list(map(OpenTrial._make, rows))


async def group_failures_by_arm(db: Connection, study_id: int, numbers: range) -> TrialGroups[int]:
    """Group the failed trials in `numbers`, including those that were voided."""
    condition = "state IN ('failed', 'voided') AND reward IS NULL"
    return await _group_trials(db, study_id, numbers, condition, "arm")


async def group_expiries_by_worker(
    db: Connection, study_id: int, numbers: range
) -> TrialGroups[str]:
    return await _group_trials(db, study_id, numbers, "state = 'expired'", "worker")


async def list_better_results(
    db: Connection, study_id: int, numbers: range, sign: int, min_score: float
) -> list[tuple[int, int, float]]:
    """Return the number, arm and reward of each result whose score exceeds `min_score`."""
    query = f"""SELECT number, arm, reward FROM qomax_trials
                WHERE {_IN_RANGE} AND state = 'completed' AND reward * ? > ?"""
    return await db.fetch(query, study_id, numbers.start, numbers.stop, sign, min_score)


async def fetch_trial_arms(db: Connection, study_id: int, numbers: Iterable[int]) -> dict[int, int]:
    """Return each trial's arm index, by trial number."""
    return dict(await db.fetch_by_keys("qomax_trials", "number, arm", study_id, "number", numbers))


async def fetch_finish_times_and_costs(
    db: Connection, study_id: int, numbers: Iterable[int]
) -> list[tuple[int, float | None, float | None]]:
    columns = "number, finished, cost"
    return await db.fetch_by_keys("qomax_trials", columns, study_id, "number", numbers)


async def _group_trials(
    db: Connection, study_id: int, numbers: range, condition: str, key_column: str
) -> list[Row]:
    query = f"""SELECT {key_column}, count(*), max(number) FROM qomax_trials
                WHERE {_IN_RANGE} AND {condition} GROUP BY {key_column}"""
    return await db.fetch(query, study_id, numbers.start, numbers.stop)
