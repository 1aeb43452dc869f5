"""Rebuild the in-memory state of a study from its snapshot and journal, or from its trials."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Set
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from itertools import batched

from msgspec import DecodeError

from qomax_server.errors import DataLossError
from qomax_server.store import codec, journal, studies, trials
from qomax_server.store.base import Connection, Store
from qomax_server.store.preloading import preload_search_spaces
from qomax_server.store.studies import LockedStudy, StoredStudy, StudyNotFound
from qomax_server.study.imports import build_import_records
from qomax_server.study.journal import TrialsImported
from qomax_server.study.limits import quote
from qomax_server.study.reconstruction import Reconstruction
from qomax_server.study.state import StudyState
from qomax_server.study.trial import Trial
from qomax_server.time_slicing import TimeSlicer

logger = logging.getLogger("qomax")

_COMMITS_PER_PAGE = 200
_RECORDS_PER_STEP = 8
_TRIALS_PER_PAGE = 1000
# A corrupt record may still decode, and refer to an arm that does not exist.
_CORRUPTION_ERRORS = ValueError, LookupError, DecodeError

type _ReaderFactory = Callable[[], AbstractAsyncContextManager[Connection]]


async def rebuild_study(store: Store, name: str) -> tuple[StoredStudy, StudyState]:
    """Restore the snapshot if it is valid, and replay the later commits.

    With no snapshot, replay the whole journal, or read the trials if the journal was pruned.
    """
    while True:
        async with store.open_reader() as db:
            # The snapshot is read first, so that it cannot be newer than the summary.
            snapshot = await journal.find_snapshot(db, name)
        stored = await studies.read_study(store, name)
        async with preload_search_spaces(stored.settings.arms):
            study = await asyncio.to_thread(_restore_snapshot, stored, snapshot)
            if study.sequence >= stored.pruned_sequence:
                if await _replay_from_store(store, stored, study):
                    break
                latest = await studies.read_study(store, name)
                has_changed = latest.pruned_sequence != stored.pruned_sequence
            elif stored.summary.is_stale:
                # No trial changes until a commit ends the stale state, and saves a snapshot.
                reconstructed = await _reconstruct_study(store, stored)
                latest = await studies.read_study(store, name)
                has_changed = (latest.id, latest.sequence) != (stored.id, stored.sequence)
                if reconstructed and not has_changed:
                    study = reconstructed
                    break
            else:
                await _start_epoch(store, name, snapshot)
                continue
        if latest.id != stored.id:
            raise StudyNotFound(name)  # It was deleted during the replay.
        if not has_changed:
            raise DataLossError(
                f"the history of study {quote(name)} is damaged; restore a backup, "
                "or export its trials and import them into a new study"
            )
    study.restore_summary(stored.summary, stored.policy_stats)
    return stored, study


async def catch_up_study(db: Connection, locked: LockedStudy, study: StudyState) -> bool:
    """Replay other replicas' commits. Return False if the study needs `rebuild_study` instead."""
    if not 0 < locked.sequence - study.sequence <= journal.MAX_CATCH_UP_COMMITS:
        return False
    try:
        stored = _decode_with_cached_parts(locked, study) or await studies.find_study(
            db, locked.name
        )
    except DataLossError:
        return False
    if stored is None or stored.summary.epoch != study.summary.epoch:
        return False
    study.open_trials.clear()
    study.set_committed_summary(stored.summary, stored.policy_stats)
    return await _replay_journal(lambda: nullcontext(db), stored, study, frozenset())


def _decode_with_cached_parts(locked: LockedStudy, study: StudyState) -> StoredStudy | None:
    """Return None if the settings or the arm table have changed. The stats may omit the arms."""
    arm_table = codec.ArmTable(study.summary.arm_table_version, study.summary.arms, [], [])
    try:
        summary, stats = codec.decode_summary(locked.summary_blob, arm_table)
    except DecodeError:
        return None
    is_current = summary.settings_version == study.summary.settings_version
    if not is_current or len(summary.arms) != len(study.settings.arms):
        return None
    return StoredStudy(
        locked.id, locked.name, locked.sequence, locked.updated, study.settings, summary, stats
    )


def _restore_snapshot(stored: StoredStudy, snapshot: codec.Snapshot | None) -> StudyState:
    """Return the state of `snapshot`, or the initial state if it is invalid."""
    study = StudyState.create_initial(stored.settings)
    if snapshot and (snapshot.study_id, snapshot.epoch) == (stored.id, stored.summary.epoch):
        with suppress(DecodeError):
            study.policy_state = codec.decode_policy_state(
                snapshot.encoded_state, stored.settings.policy, stored.settings.arms
            )
            study.sequence = snapshot.sequence
    return study


async def _start_epoch(store: Store, name: str, invalid_snapshot: codec.Snapshot | None) -> None:
    """Invalidate every cached state, because a reconstruction would not equal them."""
    async with store.begin_transaction() as db:
        for locked in await studies.lock_studies(db, [name]):
            if await journal.find_snapshot(db, name) == invalid_snapshot:
                await studies.replace_summary(db, locked, codec.start_epoch(locked.summary_blob))


async def _reconstruct_study(store: Store, stored: StoredStudy) -> StudyState | None:
    """Return None if the rows are corrupt, or inconsistent because the study has changed."""
    reconstruction = Reconstruction(stored.settings, stored.summary)
    time_slicer = TimeSlicer()
    sequences = range(1, stored.sequence + 1)
    try:
        while sequences:
            async with store.open_reader() as db:
                page, commits = await journal.read_commit_page(db, stored.id, sequences)
            for _, records in commits:
                reconstruction.add_records(records)
            sequences = sequences[len(page) :]
            await time_slicer.yield_if_due()
        for numbers in stored.summary.list_number_ranges():
            async for trial_page in _iterate_trial_pages(store.open_reader, stored, numbers):
                reconstruction.add_trials(trial_page)
    except _CORRUPTION_ERRORS as error:
        logger.error("Cannot reconstruct the policy of study %s: %r", quote(stored.name), error)
        return None
    study = reconstruction.finish()
    study.sequence = stored.sequence
    return study


async def _replay_from_store(store: Store, stored: StoredStudy, study: StudyState) -> bool:
    voided_numbers: Set[int] = frozenset()
    if not study.sequence:
        async with store.open_reader() as db:
            voided_numbers = await trials.list_voided_numbers(db, stored.id)
    return await _replay_journal(store.open_reader, stored, study, voided_numbers)


async def _replay_journal(
    open_reader: _ReaderFactory, stored: StoredStudy, study: StudyState, voided_numbers: Set[int]
) -> bool:
    """Advance `study` to `stored.sequence`. Return False if a commit is missing or corrupt."""
    study.settings = stored.settings
    time_slicer = TimeSlicer()
    sequences = range(study.sequence + 1, stored.sequence + 1)
    try:
        for offset in range(0, len(sequences), _COMMITS_PER_PAGE):
            page = sequences[offset : offset + _COMMITS_PER_PAGE]
            async with open_reader() as db:
                commits = await journal.read_commits(db, stored.id, page)
            for records in commits:
                sequence = study.sequence + 1
                # One commit can be slow: version 1 wrote a record for each paused arm.
                for step in batched(records, _RECORDS_PER_STEP, strict=False):
                    study.replay_commit(step, voided_numbers)
                    await time_slicer.yield_if_due()
                study.sequence = sequence
                for record in records:
                    if type(record) is TrialsImported:
                        await _replay_import(open_reader, stored, study, record)
    except _CORRUPTION_ERRORS as error:
        logger.error("Cannot replay the journal of study %s: %r", quote(stored.name), error)
        return False
    return study.sequence == stored.sequence


async def _replay_import(
    open_reader: _ReaderFactory, stored: StoredStudy, study: StudyState, imported: TrialsImported
) -> None:
    numbers = range(imported.start, imported.stop)
    async for page in _iterate_trial_pages(open_reader, stored, numbers):
        for record in build_import_records(page, stored.settings):
            study.apply_record(record)


async def _iterate_trial_pages(
    open_reader: _ReaderFactory, stored: StoredStudy, numbers: range
) -> AsyncIterator[list[Trial]]:
    time_slicer = TimeSlicer()
    for offset in range(0, len(numbers), _TRIALS_PER_PAGE):
        page_numbers = numbers[offset : offset + _TRIALS_PER_PAGE]
        async with open_reader() as db:
            page = await trials.list_replayed_trials(db, stored.id, page_numbers)
        yield page
        await time_slicer.yield_if_due()
