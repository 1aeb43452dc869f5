"""The write path: operations that change studies, in the study layer's types."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterable, Sequence

from msgspec.structs import replace

from qomax_server.formatting import format_count
from qomax_server.service.commit_loop import CommitLoop
from qomax_server.service.importer import TrialImporter
from qomax_server.service.priors import load_prior
from qomax_server.service.sampling import SamplingScheduler
from qomax_server.store import Store, studies
from qomax_server.store.preloading import preload_search_spaces
from qomax_server.store.studies import StudyNotFound
from qomax_server.study.assignment import ReportAndAssign, TrialAssignment
from qomax_server.study.enqueuing import EnqueueTrial
from qomax_server.study.imports import (
    ImportedTrial,
    ImportProgress,
)
from qomax_server.study.leases import RenewLeases
from qomax_server.study.limits import quote
from qomax_server.study.requests import TrialRequest, TrialResult
from qomax_server.study.settings import StudySpec
from qomax_server.study.state import StudyState
from qomax_server.study.updates import UpdateStudy, VoidTrials

logger = logging.getLogger("qomax")


class StudyWriter:
    def __init__(self, store: Store, commit_loop: CommitLoop) -> None:
        self._store = store
        self._commit_loop = commit_loop
        self._sampling_scheduler = SamplingScheduler(commit_loop)
        self._importer = TrialImporter(store, commit_loop)

    async def create_study(self, name: str, spec: StudySpec) -> bool:
        """Create the study, or validate `spec` against it. Return whether it was created."""
        while True:
            try:
                stored = await studies.read_study(self._store, name)
                await asyncio.to_thread(spec.validate_matches_settings, name, stored.settings)
                return False
            except StudyNotFound:
                settings = spec.resolve_settings(default_seed=secrets.randbits(31))
            if spec.prior:
                prior = await load_prior(self._store, spec.prior, settings)
                settings = replace(settings, prior=prior)
            study = await asyncio.to_thread(StudyState.create_initial, settings)
            async with self._commit_loop.begin_transaction() as db:
                is_created = await studies.insert_study(db, secrets.randbits(53), name, study)
            if is_created:
                logger.info(
                    "Created study %s: %d arms, %s", quote(name), len(spec.arms), settings.policy
                )
                return True

    async def delete_study(self, name: str, study_id: int | None) -> None:
        """Delete the study. With `study_id`, do nothing unless the study has that id."""
        async with self._commit_loop.begin_transaction() as db:
            locked = await studies.lock_studies(db, [name])
            if not locked and study_id is None:
                raise StudyNotFound(name)
            if not locked or study_id not in (None, locked[0].id):
                return
            await studies.mark_deleted(db, locked[0].id)
        logger.info("Deleted study %s", quote(name))

    async def report_and_assign(
        self, name: str, results: Sequence[TrialResult], request: TrialRequest | None
    ) -> TrialAssignment:
        command = ReportAndAssign(results, request, secrets.token_hex(6))
        assignment = await self._commit_loop.submit(name, command)
        if unsampled := [trial for trial in assignment.trials if trial.params is None]:
            trial_ids = [trial.id for trial in unsampled]
            params_by_id = await self._sampling_scheduler.sample_params(name, trial_ids)
            for trial in unsampled:
                if trial.id not in params_by_id:
                    raise StudyNotFound(name)  # It was deleted and created again.
                trial.params = params_by_id[trial.id]
        return assignment

    async def enqueue_trial(self, name: str, command: EnqueueTrial) -> bool:
        return await self._commit_loop.submit(name, command)

    async def renew_leases(
        self, name: str, trial_ids: Sequence[str], lease_seconds: float
    ) -> list[str]:
        return await self._commit_loop.submit(name, RenewLeases(trial_ids, lease_seconds))

    async def update_study(self, name: str, update: UpdateStudy) -> None:
        async with preload_search_spaces([*update.add_arms, *update.update_spaces]):
            await self._commit_loop.submit(name, update)
        logger.info("Updated study %s", quote(name))

    async def void_trials(self, name: str, trial_ids: Sequence[str]) -> None:
        await self._commit_loop.submit(name, VoidTrials(trial_ids))
        logger.info("Voided %s of study %s", format_count(len(trial_ids), "trial"), quote(name))
        await self._commit_loop.refresh_summary(name)

    async def import_trials(
        self, name: str, chunks: AsyncIterable[Sequence[ImportedTrial]]
    ) -> ImportProgress:
        return await self._importer.import_trials(name, chunks)

    async def wait_for_cleanups(self) -> None:
        """Wait until the staged trials of failed imports are deleted."""
        await self._importer.wait_for_cleanups()
