"""Background tasks: enforce deadlines, remove unused rows and check the store's health."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from qomax_server.errors import RequestError
from qomax_server.formatting import format_count
from qomax_server.monitor.server_metrics import ServerMetrics
from qomax_server.service.clock import ClockMonitor, read_uptime
from qomax_server.service.commit_loop import CommitLoop
from qomax_server.service.pruning import run_pruning_loop
from qomax_server.store import Store, StoreError, schema, studies, trials
from qomax_server.study import limits
from qomax_server.study.leases import ExpireLeases
from qomax_server.time_slicing import TimeSlicer

logger = logging.getLogger("qomax")

_INTERVAL_SECONDS = 0.25
_OUTAGE_THRESHOLD_SECONDS = 3
_RETRY_DELAY_SECONDS = 60


class MaintenanceLoop:
    def __init__(
        self,
        store: Store,
        commit_loop: CommitLoop,
        clock_monitor: ClockMonitor,
        metrics: ServerMetrics,
        on_health_change: Callable[[bool], Awaitable[None]],
    ) -> None:
        self._store = store
        self._commit_loop = commit_loop
        self._clock_monitor = clock_monitor
        self._handled_step_count: int | None = None
        self._metrics = metrics
        self._on_health_change = on_health_change
        self._is_healthy = True
        self._last_outage_time = self._last_step_time = self._last_check_time = read_uptime()
        self._retry_time_by_study: dict[str, float] = {}

    async def run(self) -> None:
        await asyncio.gather(
            self._run_checks(), run_pruning_loop(self._store, self._get_stable_seconds)
        )

    def _get_stable_seconds(self) -> float:
        is_available = self._is_healthy and not self._commit_loop.is_failing
        start_time = max(self._last_outage_time, self._last_step_time)
        return self._last_check_time - start_time if is_available else 0

    async def _run_checks(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            self._commit_loop.study_cache.evict_idle_studies()
            try:
                await self._adjust_leases()
                await self._expire_leases()
                await self._purge_deleted_studies()
                await self._probe_store()
            except StoreError as error:
                # Invalidate the cache: the database may be restored from a backup.
                self._commit_loop.study_cache.clear()
                self._metrics.record_store_error()
                await self._update_health(error)
            else:
                await self._update_health(None)

    async def _adjust_leases(self) -> None:
        """Shift the deadlines of idle studies, at startup and after each step of the clock."""
        async with self._store.open_reader() as db:
            request_uptime = read_uptime()
            self._clock_monitor.observe_time(await studies.read_clock(db), request_uptime)
            if (step_count := self._clock_monitor.step_count) == self._handled_step_count:
                return
            names = await trials.list_study_names_with_open_trials(db)
            names += await studies.list_timed_study_names(db)
        time_slicer = TimeSlicer()
        for name in names:
            async with self._store.begin_transaction() as db:
                await self._clock_monitor.lock_studies(db, [name])
            await time_slicer.yield_if_due()
        self._handled_step_count = step_count
        self._last_step_time = read_uptime()

    async def _expire_leases(self) -> None:
        # Corrupt studies are excluded in the query, because their trials could fill its limit.
        self._retry_time_by_study = {
            name: retry_time
            for name, retry_time in self._retry_time_by_study.items()
            if retry_time > time.monotonic()
        }
        async with self._store.open_reader() as db:
            numbers_by_study = await trials.list_expired_leases(
                db, limits.MAX_TRIALS_PER_CALL, excluded_study_names=self._retry_time_by_study
            )
            # Any command finishes a study that is past its `max_seconds`.
            for name in await studies.list_overdue_study_names(db):
                if name not in self._retry_time_by_study:
                    numbers_by_study.setdefault(name, [])
        # A gap between checks means an outage or a suspended process, so workers could not renew.
        now = read_uptime()
        has_gap = now - self._last_check_time > _OUTAGE_THRESHOLD_SECONDS
        if has_gap or self._commit_loop.is_failing or not self._is_healthy:
            self._last_outage_time = now
        self._last_check_time = now
        await asyncio.gather(*(self._expire_study(*item) for item in numbers_by_study.items()))

    async def _expire_study(self, name: str, numbers: list[int]) -> None:
        command = ExpireLeases(numbers, self._last_check_time - self._last_outage_time)
        try:
            if expired_trials := await self._commit_loop.submit(name, command):
                logger.warning(
                    "%s of study %s expired, among them %s of worker %s",
                    format_count(len(expired_trials), "trial"),
                    limits.quote(name),
                    expired_trials[0].id,
                    expired_trials[0].worker or "?",
                )
        except RequestError:
            pass
        except StoreError:
            raise
        except Exception:  # One corrupt study must not crash the server at every start.
            logger.exception("Cannot expire the trials of study %s", limits.quote(name))
            self._retry_time_by_study[name] = time.monotonic() + _RETRY_DELAY_SECONDS

    async def _purge_deleted_studies(self) -> None:
        async with self._store.open_reader() as db:
            study_ids = await studies.list_deleted_study_ids(db)
        time_slicer = TimeSlicer()
        deadline = time.monotonic() + _INTERVAL_SECONDS
        while study_ids and time.monotonic() < deadline:
            async with self._store.begin_transaction() as db:
                if not await studies.purge_row_batch(db, study_ids[-1]):
                    study_ids.pop()
            await time_slicer.yield_if_due()

    async def _probe_store(self) -> None:
        """Test a write after a failed commit: a full disk or a standby still serves reads."""
        if self._commit_loop.is_failing:
            async with self._store.begin_transaction() as db:
                await schema.probe_write(db)
            self._commit_loop.is_failing = False

    async def _update_health(self, error: StoreError | None) -> None:
        if self._is_healthy == (error is None):
            return
        self._is_healthy = error is None
        if error:
            logger.error("The store is down: %s", error)
        else:
            logger.info("The store is available again")
        await self._on_health_change(self._is_healthy)
