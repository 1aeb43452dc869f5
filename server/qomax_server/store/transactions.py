"""Load the read set of a study transaction, and persist its write set."""

from collections.abc import Sequence

from qomax_server.store import codec, events, journal, studies, trials
from qomax_server.store.base import Connection
from qomax_server.study.limits import MAX_TRIALS_PER_STUDY
from qomax_server.study.state import StudyState
from qomax_server.study.transaction import ReadSet, StudyTransaction
from qomax_server.study.write_set import Commit, WriteSet


async def begin_study_transaction(
    db: Connection, locked: studies.LockedStudy, study: StudyState, read_sets: Sequence[ReadSet]
) -> StudyTransaction:
    open_trials = study.open_trials
    unused_numbers = range(study.summary.next_number, MAX_TRIALS_PER_STUDY)
    trial_by_number = {}
    numbers: list[int] = []
    for read_set in read_sets:
        for number in read_set.trial_numbers:
            if number in open_trials and not read_set.needs_deadlines:
                trial_by_number[number] = open_trials[number]
            elif number not in unused_numbers:
                numbers.append(number)
    keys = [key for read_set in read_sets for key in read_set.idempotency_keys]
    numbers_by_key = await trials.fetch_idempotency_keys(db, locked.id, keys) if keys else {}
    for key_numbers in numbers_by_key.values():
        numbers += key_numbers
    if study.summary.is_stale and (best_number := study.find_best_trial_number()) is not None:
        numbers.append(best_number)
    if numbers:
        trial_by_number |= await trials.fetch_trials(db, locked.id, numbers)
    transaction = StudyTransaction(study, locked.now, trial_by_number, numbers_by_key)
    if study.summary.is_stale:
        transaction.refresh_stale_summary()
    return transaction


async def save_write_set(db: Connection, study_id: int, write_set: WriteSet) -> None:
    if write_set.removed_numbers:
        await trials.delete_trials(db, study_id, write_set.removed_numbers)
    if write_set.opened_trials:
        await trials.insert_open_trials(db, study_id, write_set.opened_trials)
    if write_set.staged_trials:
        await trials.insert_closed_trials(db, study_id, write_set.staged_trials)
    if write_set.leased_trials:
        await trials.save_leases(db, study_id, write_set.leased_trials)
    if write_set.sampled_trials:
        await trials.save_params(db, study_id, write_set.sampled_trials)
    if write_set.closed_trials:
        await trials.save_outcomes(db, study_id, write_set.closed_trials)
    if write_set.voided_numbers:
        await trials.mark_voided(db, study_id, write_set.voided_numbers)
    if write_set.idempotency_keys:
        await trials.save_idempotency_keys(db, study_id, write_set.idempotency_keys, write_set.time)
    if write_set.commit:
        await _save_commit(db, study_id, write_set.commit)


async def _save_commit(db: Connection, study_id: int, commit: Commit) -> None:
    await journal.append_commit(db, study_id, commit.sequence, commit.records)
    await studies.save_summary(db, study_id, commit)
    if commit.events:
        await events.append_events(db, study_id, commit.events)
    if commit.settings:
        await studies.save_settings(db, study_id, commit.settings)
    if commit.snapshot:
        state = codec.encode_policy_state(commit.snapshot)
        await journal.save_snapshot(
            db, codec.Snapshot(study_id, commit.summary.epoch, commit.sequence, state)
        )
