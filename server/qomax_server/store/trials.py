"""Queries on trials, and on the idempotency keys that refer to them."""

from collections.abc import Iterable, Mapping
from itertools import starmap

from msgspec.structs import astuple

from qomax_server.store.base import Connection, limit_page
from qomax_server.study.trial import Trial, TrialState

# In the field order of `Trial`.
_CORE_COLUMNS = "number, id, arm, seed, started, deadline, lease, state, reward, worker, params"
_ALL_COLUMNS = f"{_CORE_COLUMNS}, finished, cost, reason, metadata, source_id"

MAX_PAGE_TRIALS = 5000
MAX_PAGE_TEXT_BYTES = 2**21
_MAX_SCANNED_TRIALS = 50_000


async def fetch_trials(
    db: Connection, study_id: int, numbers: Iterable[int], *, include_text: bool = False
) -> dict[int, Trial]:
    """Return trials by number. Without `include_text`, the fields after `params` are unset."""
    columns = _ALL_COLUMNS if include_text else _CORE_COLUMNS
    rows = await db.fetch_by_keys("qomax_trials", columns, study_id, "number", numbers)
    return {trial.number: trial for trial in starmap(Trial, rows)}


async def list_trials(
    db: Connection, study_id: int, numbers: range, state: TrialState | None = None
) -> list[Trial]:
    """Return trials in order."""
    rows = await db.fetch(*_build_query(_ALL_COLUMNS, study_id, numbers, state))
    return list(starmap(Trial, rows))


async def list_replayed_trials(db: Connection, study_id: int, numbers: range) -> list[Trial]:
    """Return trials in order, with only the fields that a policy or a sampler reads."""
    columns = "number, arm, started, state, reward, params, finished, cost"
    rows = await db.fetch(*_build_query(columns, study_id, numbers, None))
    return [
        Trial(number, "", arm, None, started, None, 0, state, reward, "", params, finished, cost)
        for number, arm, started, state, reward, params, finished, cost in rows
    ]


async def find_page_numbers(
    db: Connection, study_id: int, numbers: range, state: TrialState | None, max_text_length: int
) -> range:
    """Return the prefix of `numbers` whose trials in `state` make one page.

    The page is bounded in trials, in bytes of text and in scanned rows. No trial of the study has
    more than `max_text_length` characters of text.
    """
    numbers = numbers[: _MAX_SCANNED_TRIALS if state else MAX_PAGE_TRIALS]
    if state is None and len(numbers) * max_text_length <= MAX_PAGE_TEXT_BYTES:
        return numbers
    lengths = map(db.dialect.byte_length.format, ("reason", "coalesce(params, '')", "metadata"))
    query, *params = _build_query(f"number, {' + '.join(lengths)}", study_id, numbers, state)
    rows = await db.fetch_lazily(f"{query} LIMIT {MAX_PAGE_TRIALS}", *params)
    return limit_page(numbers, rows, MAX_PAGE_TRIALS, MAX_PAGE_TEXT_BYTES)


def _build_query(
    columns: str, study_id: int, numbers: range, state: TrialState | None
) -> tuple[str, *tuple[object, ...]]:
    query = f"""SELECT {columns} FROM qomax_trials
                WHERE study_id = ? AND number >= ? AND number < ? AND state = COALESCE(?, state)
                ORDER BY number"""
    return query, study_id, numbers.start, numbers.stop, state


async def list_voided_numbers(db: Connection, study_id: int) -> set[int]:
    rows = await db.fetch(
        "SELECT number FROM qomax_trials WHERE study_id = ? AND state = 'voided'", study_id
    )
    return {number for (number,) in rows}


async def list_open_numbers(db: Connection, study_id: int) -> list[int]:
    # `+ 0` makes the planner use the index of open trials instead of the primary key.
    query = "SELECT number FROM qomax_trials WHERE deadline IS NOT NULL AND study_id + 0 = ?"
    return sorted([number for (number,) in await db.fetch(query, study_id)])


async def list_expired_leases(
    db: Connection, limit: int, excluded_study_names: Iterable[str] = ()
) -> dict[str, list[int]]:
    """Return the numbers of open trials that are past their deadline, by study name."""
    rows = await db.fetch(
        f"""SELECT study_name, number FROM qomax_trials CROSS JOIN qomax_studies
            WHERE deadline <= (SELECT {db.dialect.clock})
            AND qomax_studies.id = study_id AND study_name IS NOT NULL
            AND NOT (study_name {db.dialect.in_array}) ORDER BY deadline LIMIT ?""",
        db.encode_array(excluded_study_names),
        limit,
    )
    numbers_by_study: dict[str, list[int]] = {}
    for study_name, number in rows:
        numbers_by_study.setdefault(study_name, []).append(number)
    return numbers_by_study


async def list_study_names_with_open_trials(db: Connection) -> list[str]:
    rows = await db.fetch(
        """SELECT study_name FROM qomax_studies WHERE study_name IS NOT NULL
           AND id IN (SELECT study_id + 0 FROM qomax_trials WHERE deadline IS NOT NULL)"""
    )
    return [name for (name,) in rows]


async def shift_open_trials(db: Connection, study_id: int, seconds: float) -> None:
    """Add `seconds` to the start time and the deadline of each open trial."""
    # `+ 0` makes the planner use the index of open trials instead of the primary key.
    statement = """UPDATE qomax_trials SET started = started + ?, deadline = deadline + ?
                   WHERE deadline IS NOT NULL AND study_id + 0 = ?"""
    await db.execute(statement, seconds, seconds, study_id)


async def insert_open_trials(db: Connection, study_id: int, trials: Iterable[Trial]) -> None:
    columns = "study_id, number, id, arm, seed, started, deadline, lease, worker, params"
    rows = [
        (
            study_id,
            t.number,
            t.id,
            t.arm,
            t.seed,
            t.started,
            t.deadline,
            t.lease_seconds,
            t.worker,
            t.params,
        )
        for t in trials
    ]
    await db.insert("qomax_trials", columns, rows)


async def insert_closed_trials(db: Connection, study_id: int, trials: Iterable[Trial]) -> None:
    rows = [(study_id, *astuple(trial)) for trial in trials]
    await db.insert("qomax_trials", f"study_id, {_ALL_COLUMNS}", rows)


async def save_leases(db: Connection, study_id: int, trials: Iterable[Trial]) -> None:
    """Save renewed or reopened trials."""
    rows = [(t.number, t.started, t.deadline, t.lease_seconds, t.worker) for t in trials]
    assignments = "state = 'open', finished = NULL"
    await db.update_trials(study_id, "started, deadline, lease, worker", rows, assignments)


async def save_params(db: Connection, study_id: int, trials: Iterable[Trial]) -> None:
    await db.update_trials(
        study_id, "params, started", [(t.number, t.params, t.started) for t in trials]
    )


async def save_outcomes(db: Connection, study_id: int, trials: Iterable[Trial]) -> None:
    rows = [(t.number, t.state, t.reward, t.finished, t.cost, t.reason, t.metadata) for t in trials]
    columns = "state, reward, finished, cost, reason, metadata"
    await db.update_trials(study_id, columns, rows, "deadline = NULL")


async def mark_voided(db: Connection, study_id: int, numbers: Iterable[int]) -> None:
    rows = [(number, "voided") for number in numbers]
    await db.update_trials(study_id, "state", rows)


async def delete_trials(db: Connection, study_id: int, numbers: range) -> None:
    statement = "DELETE FROM qomax_trials WHERE study_id = ? AND number >= ? AND number < ?"
    await db.execute(statement, study_id, numbers.start, numbers.stop)


async def fetch_idempotency_keys(
    db: Connection, study_id: int, keys: Iterable[str]
) -> dict[str, range]:
    rows = await db.fetch_by_keys("qomax_receipts", "name, start, stop", study_id, "name", keys)
    return {key: range(start, stop) for key, start, stop in rows}


async def save_idempotency_keys(
    db: Connection, study_id: int, numbers_by_key: Mapping[str, range], now: float
) -> None:
    rows = [(study_id, key, n.start, n.stop, now) for key, n in numbers_by_key.items()]
    upsert = """ON CONFLICT (study_id, name)
        DO UPDATE SET (start, stop) = (excluded.start, excluded.stop)"""
    await db.insert("qomax_receipts", "study_id, name, start, stop, created", rows, upsert)
