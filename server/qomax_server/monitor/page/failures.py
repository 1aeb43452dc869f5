"""Find each arm's latest failure, and the workers whose leases expired."""

from collections import Counter
from typing import NamedTuple

from qomax_server.monitor.page.trial_reading import (
    iterate_scan_ranges,
    iterate_trials,
    list_descending_ranges,
)
from qomax_server.store import Store, overview
from qomax_server.store.studies import StoredStudy
from qomax_server.study.trial import Trial

MAX_LISTED_ARMS = 200
_MAX_LISTED_WORKERS = 50
_RECENT_EXPIRY_COUNT = 1000
_MAX_TEXT_LENGTH = 2**23


class Failures(NamedTuple):
    latest_failures: list[Trial]
    """One per arm, in arm order."""
    latest_expiries: list[tuple[Trial, int]]
    """Each worker's latest expired trial, and the number of its recent expiries."""


class FailureLoader:
    """Scans backwards from the latest trial, only for the counts that changed since the last load.

    Indexes would avoid the scans, but slow every write.
    """

    def __init__(self) -> None:
        self._failure_count_by_arm: dict[int, int] = {}
        self._number_by_arm: dict[int, int] = {}
        self._expiry_count = 0
        self._expiry_count_by_number: dict[int, int] = {}

    async def load(self, store: Store, stored: StoredStudy) -> Failures:
        await self._update_failures(store, stored)
        await self._update_expiries(store, stored)
        latest_numbers = sorted(self._number_by_arm.values())[-MAX_LISTED_ARMS:]
        failures = []
        async for trial, _ in iterate_trials(
            store, stored, latest_numbers, max_text_length=_MAX_TEXT_LENGTH
        ):
            trial.metadata = trial.params = ""  # The cache must not retain them.
            failures.append(trial)
        expiries = [
            (trial, self._expiry_count_by_number[trial.number])
            async for trial, _ in iterate_trials(
                store, stored, self._expiry_count_by_number, max_text_length=_MAX_TEXT_LENGTH
            )
        ]
        return Failures(sorted(failures, key=lambda trial: trial.arm), expiries)

    async def _update_failures(self, store: Store, stored: StoredStudy) -> None:
        count_by_arm = {
            arm: count
            for arm, totals in enumerate(stored.summary.arms)
            if (count := totals.failed + totals.voided_failed)
        }
        changed_arms = {arm for arm, _ in count_by_arm.items() - self._failure_count_by_arm.items()}
        async for numbers in iterate_scan_ranges(list_descending_ranges(stored)):
            if not changed_arms:
                break
            async with store.open_reader() as db:
                groups = await overview.group_failures_by_arm(db, stored.id, numbers)
            for arm, _, last_number in groups:
                if arm in changed_arms:
                    changed_arms.remove(arm)
                    self._number_by_arm[arm] = last_number
        self._failure_count_by_arm = count_by_arm

    async def _update_expiries(self, store: Store, stored: StoredStudy) -> None:
        expiry_count = sum([totals.expired for totals in stored.summary.arms])
        if expiry_count == self._expiry_count:
            return
        count_by_worker: Counter[str] = Counter()
        number_by_worker: dict[str, int] = {}
        async for numbers in iterate_scan_ranges([range(stored.summary.next_number)[::-1]]):
            async with store.open_reader() as db:
                groups = await overview.group_expiries_by_worker(db, stored.id, numbers)
            for worker, count, last_number in groups:
                count_by_worker[worker] += count
                number_by_worker.setdefault(worker, last_number)
            if count_by_worker.total() >= min(expiry_count, _RECENT_EXPIRY_COUNT):
                break
        workers = sorted(number_by_worker, key=number_by_worker.__getitem__, reverse=True)
        self._expiry_count_by_number = {
            number_by_worker[worker]: count_by_worker[worker]
            for worker in workers[:_MAX_LISTED_WORKERS]
        }
        self._expiry_count = expiry_count
