"""The prefetched trials and the unsent results of one `optimize` call."""

import functools
import logging
import math
import os
import threading
import time
from collections import deque
from contextlib import suppress

from qomax import errors
from qomax._connection import Connection
from qomax._sync import SYNC_BACKEND, Backend, run_sync
from qomax.trial import CLOSE_TIMEOUT_SECONDS
from qomax.v1 import qomax_pb2 as pb

logger = logging.getLogger("qomax")

_MAX_DELAY_SECONDS = 0.035
"""How long a result may stay unsent, and how long prefetched trials may wait behind one trial."""
_MAX_BULK_SIZE = 1000
_POLL_INTERVAL_SECONDS = 0.01
_IDLE_TIMEOUT_SECONDS = 1
_RETRY_DELAY_SECONDS = 1
_DEFERRAL_SECONDS = 0.3
"""Each retry costs the server a transaction, so shorter delays slow the active workers."""
_ROUND_TRIPS_PER_BULK = 10
_MAX_BULK_SECONDS = 0.1
"""It bounds the time until a worker notices that another has finished or changed the study."""
_BULK_METADATA_LENGTH = 2**18


class TrialBuffer:
    """The worker pops trials and adds results. Any thread may call `flush` meanwhile."""

    def __init__(self, connection: Connection, study_name: str) -> None:
        self.bulk_size = 1
        """The number of trials to request next."""
        self.params_json_by_arm: dict[str, str] = {}
        self._connection = connection
        self._study_name = study_name
        self._pid = os.getpid()
        self._trials = deque[pb.Trial]()
        self._results: list[pb.Result] = []
        self._unanswered_request: pb.NextArmRequest | None = None
        self._flush_lock = threading.Lock()
        self._is_flushable = False
        self._round_trip_seconds = 0.0
        self._start_deadline = math.inf
        self._target_sign = 0
        self._target = 0.0
        self._bulk_start_time = self._last_flush_time = self._trial_start_time = 0.0
        self._result_count = 0
        self._metadata_length = 0
        self._is_interrupted = False

    def add_trials(self, response: pb.NextArmResponse, deadline: float) -> None:
        """Start a bulk. Its first trial always runs, and the others only until `deadline`."""
        now = time.monotonic()
        self._bulk_start_time = self._last_flush_time = self._trial_start_time = now
        self._result_count = self._metadata_length = 0
        self._is_interrupted = False
        self._trials.extend(response.trials)
        self.params_json_by_arm = dict(response.params_json)
        if len(self._trials) > 1:
            if response.HasField("start_within_seconds"):
                # The server's clock was read at some time during the round trip.
                seconds = response.start_within_seconds - self._round_trip_seconds
                deadline = min(deadline, now + seconds)
            self._start_deadline = deadline
            sign = -1 if response.direction == pb.DIRECTION_MINIMIZE else 1
            self._target_sign = sign if response.HasField("target") else 0
            self._target = response.target
            self._is_flushable = True
            _get_flush_scheduler(self._pid).add_buffer(self)

    def pop_trial(self) -> pb.Trial | None:
        self._trial_start_time = now = time.monotonic()
        if self._result_count and now >= self._start_deadline:
            self.withdraw_trials()
        try:
            return self._trials.popleft()
        except IndexError:
            return None

    def add_result(self, result: pb.Result, reward: float) -> None:
        """Queue `result`. `reward` is not finite for a failure, which ends the bulk."""
        self._results.append(result)
        self._result_count += 1
        self._metadata_length += len(result.metadata_json)
        if (
            not math.isfinite(reward)
            or (self._target_sign and self._target_sign * (reward - self._target) >= 0)
            or self._metadata_length > 4 * _BULK_METADATA_LENGTH
        ):
            self.withdraw_trials()

    async def send_results(
        self, max_count: float, arms: pb.ArmSubset | None, deadline: float
    ) -> pb.NextArmResponse | None:
        """End the bulk, and request up to `max_count` trials in the same call.

        Returns:
            The response to that request, or None if none was made.
        """
        self._update_bulk_size()
        backend = self._connection.backend
        self._is_flushable = False
        if self._flush_lock.locked():
            await backend.run_blocking(self.flush, is_long_running=True)  # Waits for the lock.
        count = math.ceil(min(max_count, self.bulk_size))
        if count <= 0 or not self._results:
            return await self._send_results(backend)
        while True:
            start_time = time.monotonic()
            self._unanswered_request = self._connection.build_next_arm_request(
                self._study_name, count=count, arms=arms, prefetch=count > 1
            )
            try:
                response = await self._send_results(backend, self._unanswered_request)
            except errors.InvalidArgument:
                self._unanswered_request = None  # `close` must send the results without it.
                raise
            self._unanswered_request = None
            self._round_trip_seconds = time.monotonic() - start_time
            if not (response and response.deferred):
                return response
            await backend.sleep(max(0, min(_DEFERRAL_SECONDS, deadline - time.monotonic())))
            if time.monotonic() >= deadline:
                return None

    async def close(self, interrupted_trial_id: str | None) -> None:
        """Send the results and return the trials. After a short timeout, continue in a thread."""
        self._is_flushable = False
        self.withdraw_trials()
        if interrupted_trial_id:
            self._results.append(pb.Result(trial_id=interrupted_trial_id, release=True))
        backend = self._connection.backend
        deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS
        try:
            # Repeating an interrupted request reveals the trials that it opened.
            if response := await self._send_results(backend, self._unanswered_request, deadline):
                self._trials.extend(response.trials)
                self.withdraw_trials()
                await self._send_results(backend, deadline=deadline)
        except errors.Unavailable:
            self._retry_in_background()
        except errors.Error:
            pass  # The exception that ends `optimize` takes precedence.
        self._connection.lease_manager.untrack_trials([result.trial_id for result in self._results])

    async def prepare_call(self, backend: Backend) -> None:
        """End the bulk before a call by the objective, which must see all earlier results."""
        self._is_interrupted = True
        if self._is_flushable and self._pid == os.getpid():
            await backend.run_blocking(functools.partial(self.flush, should_withdraw=True))

    def flush(self, should_withdraw: bool = False) -> None:
        """Send the results so far. Withdraw the other trials if the current one is slow."""
        with self._flush_lock:
            if not self._is_flushable:
                return
            self._last_flush_time = now = time.monotonic()
            if should_withdraw or now >= self._trial_start_time + _MAX_DELAY_SECONDS:
                self.withdraw_trials()
            with suppress(errors.Error):  # The worker's next call sends them again.
                run_sync(self._send_results(SYNC_BACKEND))

    @property
    def is_idle(self) -> bool:
        return not (self._is_flushable and (self._trials or self._results))

    def is_flush_due(self, now: float) -> bool:
        return now >= self._last_flush_time + _MAX_DELAY_SECONDS and not self._flush_lock.locked()

    def withdraw_trials(self) -> None:
        with suppress(IndexError):
            while True:  # From the right, so that a concurrent `pop_trial` leaves no gap.
                self._results.append(pb.Result(trial_id=self._trials.pop().id, withdraw=True))
                self._is_interrupted = True

    def _retry_in_background(self) -> None:
        if rewards := [result.reward for result in self._results if result.HasField("reward")]:
            logger.warning(
                "Study %r has not received its last rewards (count %d, from %s to %s); "
                "retrying until the client is closed",
                self._study_name,
                len(rewards),
                min(rewards),
                max(rewards),
            )
            threading.Thread(target=self._retry_results, name="qomax-flush", daemon=True).start()

    def _retry_results(self) -> None:
        with suppress(errors.Error):  # The client is closed, or the study is deleted.
            while self._results:
                try:
                    run_sync(self._send_results(SYNC_BACKEND))
                except errors.Unavailable:
                    time.sleep(_RETRY_DELAY_SECONDS)

    def _update_bulk_size(self) -> None:
        if self._is_interrupted or not self._result_count:
            self.bulk_size = 1
            return
        trial_seconds = (time.monotonic() - self._bulk_start_time) / self._result_count + 1e-9
        if trial_seconds >= min(self._round_trip_seconds, _MAX_DELAY_SECONDS):
            self.bulk_size = 1
            return
        bulk_seconds = min(_ROUND_TRIPS_PER_BULK * self._round_trip_seconds, _MAX_BULK_SECONDS)
        self.bulk_size = min(
            2 * self.bulk_size,
            _MAX_BULK_SIZE,
            int(bulk_seconds / trial_seconds),
            1 + _BULK_METADATA_LENGTH * self._result_count // (self._metadata_length + 1),
        )

    async def _send_results(
        self,
        backend: Backend,
        request: pb.NextArmRequest | None = None,
        deadline: float = math.inf,
    ) -> pb.NextArmResponse | None:
        if not (results := self._results.copy()):
            return request and await self._connection.prefetch_trials(request, deadline, backend)
        report = functools.partial(
            self._connection.report_results, self._study_name, deadline=deadline, backend=backend
        )
        response = None
        try:
            response = await report(results, next_request=request)
        except errors.Conflict:  # Another client voided or closed one of the trials.
            for result in results:
                try:
                    await report([result])
                except errors.Conflict as conflict:
                    self._connection.discard_result(result.trial_id, conflict)
        del self._results[: len(results)]
        return response if request else None


class _FlushScheduler:
    """One thread per process, which starts the flush of each buffer that is overdue."""

    def __init__(self) -> None:
        self._buffers: set[TrialBuffer] = set()
        self._lock = threading.Lock()
        self._is_running = False

    def add_buffer(self, buffer: TrialBuffer) -> None:
        with self._lock:
            self._buffers.add(buffer)
            if not self._is_running:
                threading.Thread(target=self._run_loop, name="qomax-prefetch", daemon=True).start()
                self._is_running = True

    def _run_loop(self) -> None:
        last_busy_time = time.monotonic()
        while True:
            time.sleep(_POLL_INTERVAL_SECONDS)
            now = time.monotonic()
            with self._lock:
                self._buffers = {buffer for buffer in self._buffers if not buffer.is_idle}
                if self._buffers:
                    last_busy_time = now
                elif now > last_busy_time + _IDLE_TIMEOUT_SECONDS:
                    self._is_running = False
                    return
                due_buffers = [buffer for buffer in self._buffers if buffer.is_flush_due(now)]
            for buffer in due_buffers:
                # A thread each, so that one unavailable server delays no other flush.
                with suppress(RuntimeError):  # At the thread limit, the next poll tries again.
                    threading.Thread(target=buffer.flush, name="qomax-flush", daemon=True).start()


@functools.cache
def _get_flush_scheduler(pid: int) -> _FlushScheduler:
    """`pid` gives a forked child its own scheduler."""
    return _FlushScheduler()
