"""The read path. Queries read committed data, and do not need the study in the cache."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

from qomax_server.errors import InvalidArgument
from qomax_server.monitor.page.report import render_report
from qomax_server.service.commit_loop import CommitLoop
from qomax_server.store import Store, events, studies, trials
from qomax_server.store.studies import StoredStudy, StudyNotFound
from qomax_server.study.arm import Arm
from qomax_server.study.best_trials import ListBestNumbers
from qomax_server.study.events import Event
from qomax_server.study.trial import Trial, TrialState, parse_trial_number

_EVENTS_PER_MESSAGE = 500
_POLL_INTERVAL_SECONDS = 0.1
_HEARTBEAT_INTERVAL_SECONDS = 1


class StudyStatus(NamedTuple):
    stored: StoredStudy
    best_trial: Trial | None
    suspension_end_by_arm: dict[int, float]
    """Only the suspensions that are in effect."""


class TrialPage(NamedTuple):
    trials: list[Trial]
    arms: tuple[Arm, ...]
    next_start: int | None


class EventPage(NamedTuple):
    events: list[Event]
    arms: tuple[Arm, ...]
    is_last: bool


class StudyReader:
    def __init__(self, store: Store, commit_loop: CommitLoop) -> None:
        self._store = store
        self._commit_loop = commit_loop

    async def get_status(self, name: str) -> StudyStatus:
        stored = await self._read_fresh_study(name)
        suspension_end_by_arm = await self._read_suspension_ends(stored)
        if not stored.summary.best_trial_id:
            return StudyStatus(stored, None, suspension_end_by_arm)
        number = parse_trial_number(stored.summary.best_trial_id)
        async with self._store.open_reader() as db:
            best_trials = await trials.list_trials(db, stored.id, range(number, number + 1))
        if not best_trials:
            raise StudyNotFound(name)  # It was deleted between the two reads.
        return StudyStatus(stored, best_trials[0], suspension_end_by_arm)

    async def list_study_names(self, *, after: str, limit: int) -> list[str]:
        async with self._store.open_reader() as db:
            return await studies.list_study_names(db, after=after, limit=limit)

    async def list_trials(
        self, name: str, start: int | None, state: TrialState | None
    ) -> TrialPage:
        stored = await studies.read_study(self._store, name)
        ranges = stored.summary.list_number_ranges()
        if start is not None:
            while ranges and start not in ranges[0]:
                del ranges[0]
            if not ranges:
                raise InvalidArgument(
                    "page_token or start_trial_id: matches no trial of this study"
                )
            ranges[0] = range(start, ranges[0].stop)
        first_range, *later_ranges = ranges or [range(0)]
        async with self._store.open_reader() as db:
            page_numbers = await trials.find_page_numbers(
                db, stored.id, first_range, state, stored.summary.max_text_length
            )
            page = await trials.list_trials(db, stored.id, page_numbers, state)
        remaining_ranges = filter(None, (first_range[len(page_numbers) :], *later_ranges))
        next_start = next((numbers.start for numbers in remaining_ranges), None)
        return TrialPage(page, stored.settings.arms, next_start)

    async def list_best_trials(self, name: str, count: int, arm: str | None) -> TrialPage:
        numbers = await self._commit_loop.submit(name, ListBestNumbers(count, arm))
        stored = await studies.read_study(self._store, name)
        async with self._store.open_reader() as db:
            trial_by_number = await trials.fetch_trials(db, stored.id, numbers, include_text=True)
        # A trial can be voided, or the study deleted, between the reads.
        found = filter(None, map(trial_by_number.get, numbers))
        best_trials = [trial for trial in found if trial.state == "completed"]
        return TrialPage(best_trials, stored.settings.arms, None)

    async def render_report(self, name: str) -> str:
        return await render_report(self._store, await self._read_fresh_study(name))

    async def watch_study(
        self, name: str, after: int, study_id: int | None
    ) -> AsyncIterator[EventPage]:
        """Yield events by polling the store, which covers every replica and needs no buffer."""
        stored = await self._read_fresh_study(name)
        if study_id not in (None, stored.id):
            raise StudyNotFound(name)
        study_id = stored.id
        while True:
            page = await self._wait_for_events(stored, after)
            # Read after the events, so that the settings include every arm that they refer to.
            stored = await self._read_fresh_study(name)
            if stored.id != study_id:
                raise StudyNotFound(name)
            after = page[-1].sequence if page else after
            is_last = _is_stream_complete(stored, after)
            yield EventPage(page, stored.settings.arms, is_last)
            if is_last:
                return

    async def _wait_for_events(self, stored: StoredStudy, after: int) -> list[Event]:
        deadline = time.monotonic() + _HEARTBEAT_INTERVAL_SECONDS
        while True:
            async with self._store.open_reader() as db:
                page = await events.list_events(db, stored.id, after, _EVENTS_PER_MESSAGE)
            if page or _is_stream_complete(stored, after) or time.monotonic() > deadline:
                return page
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    async def _read_suspension_ends(self, stored: StoredStudy) -> dict[int, float]:
        if not (suspension_by_arm := stored.summary.suspension_by_arm):
            return {}
        async with self._store.open_reader() as db:
            now = await studies.read_clock(db)
        return {arm: end for arm, (start, end) in suspension_by_arm.items() if start <= now < end}

    async def _read_fresh_study(self, name: str) -> StoredStudy:
        while (stored := await studies.read_study(self._store, name)).summary.is_stale:
            await self._commit_loop.refresh_summary(name)
        return stored


def _is_stream_complete(stored: StoredStudy, after: int) -> bool:
    return stored.summary.is_finished(stored.settings) and after >= stored.summary.event_count
