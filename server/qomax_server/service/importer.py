"""Run an import's commits, and delete what a failed import has staged."""

import asyncio
import itertools
import logging
import secrets
from collections.abc import AsyncIterable, Sequence
from contextlib import suppress

from qomax_server.errors import RequestError
from qomax_server.service.commit_loop import CommitLoop
from qomax_server.store import Store, StoreError, staging, studies
from qomax_server.study.imports import (
    BeginImport,
    FindAbandonedNumbers,
    ImportedTrial,
    ImportProgress,
    PublishImport,
    StageTrials,
)
from qomax_server.study.limits import quote
from qomax_server.time_slicing import TimeSlicer

logger = logging.getLogger("qomax")

_STAGED_TRIALS_PER_COMMIT = 2000


class TrialImporter:
    def __init__(self, store: Store, commit_loop: CommitLoop) -> None:
        self._store = store
        self._commit_loop = commit_loop
        self._cleanup_tasks: set[asyncio.Task[None]] = set()

    async def import_trials(
        self, name: str, chunks: AsyncIterable[Sequence[ImportedTrial]]
    ) -> ImportProgress:
        study_id = (await studies.read_study(self._store, name)).id
        progress = await self._commit_loop.submit(name, BeginImport(secrets.token_hex(6)))
        try:
            await self._delete_staged_trials(name, study_id, progress.abandoned_numbers)
            time_slicer = TimeSlicer()
            async for chunk in chunks:
                for page in itertools.batched(chunk, _STAGED_TRIALS_PER_COMMIT, strict=False):
                    staged = await self._commit_loop.submit(name, StageTrials(progress, page))
                    progress.add_staged_trials(staged, len(page))
                    await time_slicer.yield_if_due()
            await self._commit_loop.submit(name, PublishImport(progress))
        except BaseException:
            # A separate task, because gRPC cancels this one when the client disconnects.
            task = asyncio.create_task(self._discard_import(name, study_id, progress))
            self._cleanup_tasks.add(task)
            task.add_done_callback(self._cleanup_tasks.discard)
            raise
        logger.info("Imported %d results into study %s", len(progress.trial_numbers), quote(name))
        await self._commit_loop.refresh_summary(name)
        return progress

    async def wait_for_cleanups(self) -> None:
        await asyncio.gather(*self._cleanup_tasks)

    async def _discard_import(self, name: str, study_id: int, progress: ImportProgress) -> None:
        # If this fails, the study's next import deletes the rows.
        with suppress(RequestError, StoreError):
            # As a command, this runs after any commit of the import that is still in progress.
            numbers = await self._commit_loop.submit(name, FindAbandonedNumbers(progress))
            await self._delete_staged_trials(name, study_id, numbers)

    async def _delete_staged_trials(self, name: str, study_id: int, numbers: range) -> None:
        time_slicer = TimeSlicer()
        has_rows = bool(numbers)
        while has_rows:
            async with self._commit_loop.begin_transaction() as db:
                await studies.lock_studies(db, [name])  # Excludes the commits of a newer import.
                has_rows = await staging.delete_staged_batch(db, study_id, numbers)
            await time_slicer.yield_if_due()
