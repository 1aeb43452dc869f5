"""Delete the idempotency keys, journal commits and staged trials that nothing needs any more."""

from bisect import bisect_left
from collections.abc import AsyncIterator, Sequence

from qomax_server.store import codec, journal, staging, studies, trials
from qomax_server.store.base import Connection, Store
from qomax_server.store.studies import LockedStudy, StoredStudy
from qomax_server.study.limits import MAX_TRIALS_PER_STUDY
from qomax_server.study.reconstruction import filter_queue_records
from qomax_server.study.trial import STATES_WITHOUT_RESULT

PRUNE_INTERVAL_SECONDS = 24 * 3600
RETENTION_SECONDS_BY_PREFIX = frozendict({"n:": 24 * 3600, "u:": 30 * 24 * 3600})
"""For the request ids of NextArm and UpdateStudy. A repeated update could undo a later one."""
MIN_PRUNED_SIZE = 10_000
"""A study with fewer commits and fewer trials keeps its journal, and so its exact replay."""
IMPORT_TIMEOUT_SECONDS = 24 * 3600
"""An older import that is still unpublished was left by a server that crashed."""

_KEYS_PER_STEP = 1000


async def claim_due_study(store: Store) -> str | None:
    """Return the name of a study to prune, which no replica then claims for one interval."""
    async with store.open_reader() as db:
        now = await studies.read_clock(db)
        # An idle study is skipped once its last request id has been pruned.
        rows = await db.fetch(
            """SELECT id, prune_time FROM qomax_studies WHERE study_name IS NOT NULL
               AND prune_time <= ? AND prune_time <= updated + ? LIMIT 1""",
            now - PRUNE_INTERVAL_SECONDS,
            RETENTION_SECONDS_BY_PREFIX["n:"],
        )
    if not rows:
        return None
    async with store.begin_transaction() as db:
        rows = await db.fetch(
            """UPDATE qomax_studies SET prune_time = ? WHERE id = ? AND prune_time = ?
               RETURNING study_name""",
            now,
            *rows[0],
        )
    return rows[0][0] if rows else None


async def prune_study(store: Store, name: str) -> AsyncIterator[None]:
    """Yield after each short transaction. The study is consistent if the caller stops there."""
    async with store.begin_transaction() as db:
        if not (locked := await studies.lock_studies(db, [name])):
            return
        stored = await studies.find_study(db, name)
        assert stored is not None
        study_id = stored.id
        last_sequence = await _advance_pruned_sequence(db, stored)
        staged_numbers = await _cancel_overdue_import(db, locked[0], stored)
        open_numbers = await trials.list_open_numbers(db, study_id)
    has_staged_trials = bool(staged_numbers)
    while has_staged_trials:
        yield
        async with store.begin_transaction() as db:
            await studies.lock_study_id(db, study_id)
            has_staged_trials = await staging.delete_staged_batch(db, study_id, staged_numbers)
    key: str | None = ""
    while key is not None:
        yield
        async with store.begin_transaction() as db:
            key = await _prune_keys(db, study_id, key, open_numbers)
    sequences = range(1, last_sequence + 1)
    while sequences:
        yield
        async with store.begin_transaction() as db:
            await studies.lock_study_id(db, study_id)
            page, commits = await journal.read_commit_page(db, study_id, sequences)
            retained = {sequence: filter_queue_records(records) for sequence, records in commits}
            await journal.delete_commits(db, study_id, page)
            for sequence, records in retained.items():
                if records:
                    await journal.append_commit(db, study_id, sequence, records)
        sequences = sequences[len(page) :]


async def _cancel_overdue_import(db: Connection, locked: LockedStudy, stored: StoredStudy) -> range:
    """Return a range of staged trials that no import can publish from now on."""
    summary = stored.summary
    numbers = range(
        summary.first_staged_number, (summary.import_generation + 1) * MAX_TRIALS_PER_STUDY
    )
    query = "SELECT 1 FROM qomax_trials WHERE study_id = ? AND number >= ? LIMIT 1"
    is_overdue = summary.import_start_time + IMPORT_TIMEOUT_SECONDS <= locked.now
    if not (is_overdue and await db.fetch(query, stored.id, numbers.start)):
        return range(0)
    await studies.replace_summary(db, locked, codec.cancel_import(locked.summary_blob))
    return numbers


async def _advance_pruned_sequence(db: Connection, stored: StoredStudy) -> int:
    """Return the last commit that no rebuild or catch-up replays from now on."""
    is_large = max(stored.sequence, stored.summary.next_number) >= MIN_PRUNED_SIZE
    snapshot = await journal.find_snapshot(db, stored.name) if is_large else None
    if snapshot is None or snapshot.epoch != stored.summary.epoch:
        return stored.pruned_sequence
    sequence = min(snapshot.sequence, stored.sequence - journal.MAX_CATCH_UP_COMMITS)
    sequence = max(sequence, stored.pruned_sequence)
    statement = "UPDATE qomax_studies SET pruned_sequence = ? WHERE id = ?"
    await db.execute(statement, sequence, stored.id)
    return sequence


async def _prune_keys(
    db: Connection, study_id: int, after: str, open_numbers: Sequence[int]
) -> str | None:
    """Prune one page of keys. Return its last key, or None if it is the last page.

    The keys of imported and enqueued trials are permanent. `open_numbers` is sorted.
    """
    await studies.lock_study_id(db, study_id)  # A command can move a trial key to a new trial.
    now = await studies.read_clock(db)
    rows = await db.fetch(
        """SELECT name, start, stop, created FROM qomax_receipts WHERE study_id = ? AND name > ?
           ORDER BY name LIMIT ?""",
        study_id,
        after,
        _KEYS_PER_STEP,
    )
    unused_keys = []
    number_by_trial_key = {}
    for key, start, stop, created in rows:
        if key.startswith("k:"):
            number_by_trial_key[key] = start
        elif (
            (retention_seconds := RETENTION_SECONDS_BY_PREFIX.get(key[:2]))
            and created + retention_seconds <= now
            and bisect_left(open_numbers, start) == bisect_left(open_numbers, stop)
        ):
            unused_keys.append(key)
    if number_by_trial_key:
        # A key whose trial has a result opens a new trial, as an unknown key does.
        states = await db.fetch_by_keys(
            "qomax_trials", "number, state", study_id, "number", number_by_trial_key.values()
        )
        resumable = {number for number, state in states if state in STATES_WITHOUT_RESULT}
        unused_keys += [key for key, n in number_by_trial_key.items() if n not in resumable]
    if unused_keys:
        statement = f"""DELETE FROM qomax_receipts WHERE study_id = ? AND name > ? AND name <= ?
                        AND name {db.dialect.in_array}"""
        await db.execute(statement, study_id, after, rows[-1][0], db.encode_array(unused_keys))
    return rows[-1][0] if len(rows) == _KEYS_PER_STEP else None
