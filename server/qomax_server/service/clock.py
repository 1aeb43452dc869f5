"""Keep leases, durations and `max_seconds` correct when the database's clock is stepped.

A step is a change in the offset between that clock and this process's uptime. A study's start and
its open trials are shifted by it under the study's lock. Its `updated` time shows whether any
replica has done so.
"""

import logging
import time
from collections.abc import Iterable
from typing import NamedTuple

from qomax_server.store import Connection, studies, trials
from qomax_server.store.studies import LockedStudy

logger = logging.getLogger("qomax")

_MIN_STEP_SECONDS = 1
# Both include the time in system sleep: the first on Linux, and the second on macOS.
_UPTIME_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def read_uptime() -> float:
    return time.clock_gettime(_UPTIME_CLOCK)


class _Reading(NamedTuple):
    """A value of the database's clock, and the uptimes before and after the query."""

    database_time: float
    request_uptime: float
    response_uptime: float


class _Step(NamedTuple):
    seconds: float
    max_old_time: float
    """An upper bound on the clock's values before the step."""
    min_new_time: float
    """A lower bound on its values after the step."""


class ClockMonitor:
    def __init__(self) -> None:
        self.step_count = 0
        self._last_reading: _Reading | None = None
        self._last_step: _Step | None = None

    def observe_time(self, database_time: float, request_uptime: float) -> None:
        """Record the result of a query that was sent at `request_uptime` and has just returned."""
        previous = self._last_reading
        if previous and request_uptime < previous.response_uptime:
            return  # The order of concurrent readings is unknown.
        self._last_reading = current = _Reading(database_time, request_uptime, read_uptime())
        if previous is None:
            return
        elapsed = database_time - previous.database_time
        min_elapsed = current.request_uptime - previous.response_uptime
        max_elapsed = current.response_uptime - previous.request_uptime
        if not min_elapsed - _MIN_STEP_SECONDS <= elapsed <= max_elapsed + _MIN_STEP_SECONDS:
            seconds = elapsed - (min_elapsed + max_elapsed) / 2
            logger.warning("The database's clock changed by %+.1f s; adjusting leases", seconds)
            self._last_step = _Step(
                seconds,
                max_old_time=previous.database_time + max_elapsed,
                min_new_time=database_time - max_elapsed,
            )
            self.step_count += 1

    async def lock_studies(self, db: Connection, names: Iterable[str]) -> list[LockedStudy]:
        """Lock the studies, and shift the times of those that predate a step."""
        request_uptime = read_uptime()
        locked_studies = await studies.lock_studies(db, names)
        if locked_studies:
            self.observe_time(locked_studies[-1].now, request_uptime)
        for index, locked in enumerate(locked_studies):
            if seconds := self._compute_shift(locked):
                await trials.shift_open_trials(db, locked.id, seconds)
                locked_studies[index] = await studies.shift_study_times(db, locked, seconds)
        return locked_studies

    def _compute_shift(self, locked: LockedStudy) -> float:
        step = self._last_step
        if step and locked.updated <= step.max_old_time:
            is_shifted = step.min_new_time <= locked.updated <= locked.now + _MIN_STEP_SECONDS
            return 0 if is_shifted else step.seconds
        # If the clock was set back while no server ran, this is the smallest possible step.
        seconds = locked.now - locked.updated
        return seconds if seconds < -_MIN_STEP_SECONDS else 0
