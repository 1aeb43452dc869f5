"""The loop of `Study.optimize`."""

import gc
import logging
import math
import os
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import NoReturn, SupportsFloat

from qomax._connection import before_call
from qomax._converters import convert_number
from qomax._interrupts import InterruptMonitor
from qomax._prefetch import TrialBuffer
from qomax._progress import ProgressBar
from qomax._sync import SyncBackend
from qomax.errors import WorkerStopped
from qomax.records import Outage
from qomax.trial import BaseTrial
from qomax.v1 import qomax_pb2 as pb
lazy from qomax._timeouts import call_with_timeout
lazy from qomax.study import BaseStudy

logger = logging.getLogger("qomax")

_RELEASE_WARNING_COUNT = 20

type Objective[T] = Callable[[T], SupportsFloat | Awaitable[SupportsFloat | None] | None]


class OptimizeLoop[T: BaseTrial]:
    """Evaluates trials until the study finishes, or up to `max_trial_count` or `deadline`."""

    def __init__(
        self,
        study: BaseStudy[T],
        objective: Objective[T],
        *,
        arms: pb.ArmSubset | None,
        max_trial_count: float,
        deadline: float,
        trial_timeout: float | None,
    ) -> None:
        self._study = study
        self._connection = study._connection
        self._objective = objective
        self._arms = arms
        self._max_trial_count = max_trial_count
        self._deadline = deadline
        self._trial_timeout = trial_timeout
        self._buffer = TrialBuffer(study._connection, study.name)
        self._interrupt_monitor = InterruptMonitor()
        self._worker_pid = os.getpid()
        self._trial_count = 0
        self._release_count = 0
        self._last_error: Exception | None = None

    async def run(self, show_progress: bool) -> None:
        async with AsyncExitStack() as stack:
            if show_progress:
                study = await self._study._fetch_study_message()
                await stack.enter_async_context(
                    ProgressBar(
                        self._connection, study, self._max_trial_count, lambda: self._trial_count
                    )
                )
            # Under asyncio, Ctrl-C cancels the task instead of interrupting the objective.
            if isinstance(self._connection.backend, SyncBackend):
                stack.enter_context(self._interrupt_monitor)
            stack.enter_context(before_call.set(self._buffer.prepare_call))
            await self._run_trials()

    async def _run_trials(self) -> None:
        study = self._study
        buffer = self._buffer
        trial = None
        try:
            while await self._fill_buffer():
                while message := buffer.pop_trial():
                    params_json = buffer.params_json_by_arm.get(message.arm, "")
                    trial = study._trial_type(
                        self._connection, study.name, message, params_json, False
                    )
                    await self._evaluate_trial(trial)
                    trial = None
                    self._trial_count += 1
        except BaseException:
            if os.getpid() == self._worker_pid:
                await buffer.close(trial.id if trial and not trial._is_closed else None)
            raise

    async def _fill_buffer(self) -> bool:
        """Send the results, and wait for more trials. Return False if the loop must end."""
        remaining_count = self._max_trial_count - self._trial_count
        if time.monotonic() >= self._deadline:
            remaining_count = 0
        response = await self._buffer.send_results(remaining_count, self._arms, self._deadline)
        if not (response and (response.trials or response.finished)):
            if remaining_count <= 0 or time.monotonic() >= self._deadline:
                return False
            try:
                response = await self._connection.request_trials(
                    self._study.name, count=1, arms=self._arms, deadline=self._deadline
                )
            except TimeoutError:
                if time.monotonic() < self._deadline:
                    raise  # A signal handler raised it.
                return False
            except WorkerStopped as stop:
                self._raise_last_error(stop)
        if response.finished and response.HasField("outage") and self._trial_count:
            outage = Outage.from_message(response.outage)
            self._raise_last_error(WorkerStopped(f"the study finished with no reward: {outage}"))
        self._buffer.add_trials(response, self._deadline)
        return bool(response.trials)

    def _raise_last_error(self, stop: WorkerStopped) -> NoReturn:
        """Raise the latest trial's exception, or `stop` if it had none."""
        if (last_error := self._last_error) is None:
            raise stop
        last_error.add_note(str(stop))
        raise last_error from last_error.__cause__

    async def _evaluate_trial(self, trial: T) -> None:
        """Call the objective, and queue its result unless it closed the trial itself."""
        if self._last_error is not None:
            # This trial needs the memory that the failed trial's frames reference.
            is_out_of_memory = _clear_frames(self._last_error)
            self._last_error = None
            if is_out_of_memory:
                gc.collect()
        trial._watch_interrupts(self._interrupt_monitor)
        trial._optimize_pid = self._worker_pid
        backend = self._connection.backend
        trial._objective_start_time = start_time = time.perf_counter()
        try:
            if self._trial_timeout is not None:
                value = await call_with_timeout(
                    backend, self._objective, trial, self._trial_timeout
                )
            elif type(value := self._objective(trial)) is not float:
                value = await backend.resolve_value(value)
            seconds = time.perf_counter() - start_time
            trial._raise_if_interrupted()
            if trial._is_closed:
                self._buffer.withdraw_trials()  # Its result may have finished the study.
                if trial._is_released_without_delay:
                    self._count_release(trial)
                return
            if value is None and trial._is_release_pending:
                self._buffer.add_result(pb.Result(trial_id=trial.id, release=True), math.nan)
                self._count_release(trial)
                return
            reward = convert_number("reward", value)
        except Exception as error:
            seconds = time.perf_counter() - start_time
            if os.getpid() != self._worker_pid:  # A forked child does not own the trial.
                raise
            trial._raise_if_interrupted()
            logger.warning("Trial %s of arm %r failed", trial.id, trial.arm, exc_info=error)
            self._last_error = error
            if not trial._is_closed:
                result = trial._build_error_result(error, seconds=seconds)
                self._buffer.add_result(result, math.nan)
            return
        if not math.isfinite(reward):
            logger.warning(
                "Trial %s of arm %r failed: the reward was %s", trial.id, trial.arm, reward
            )
        self._buffer.add_result(trial._build_result(reward=reward, seconds=seconds), reward)

    def _count_release(self, trial: T) -> None:
        self._release_count += 1
        if self._release_count == _RELEASE_WARNING_COUNT:
            logger.warning(
                "The objective has released %d trials, the latest of arm %r. The policy selects a "
                "released arm again, so exclude it with `arms`, or pass `retry_after_seconds`",
                self._release_count,
                trial.arm,
            )


def _clear_frames(error: BaseException) -> bool:
    """Clear the local variables of `error` and its chain. Return whether any is a memory error."""
    is_out_of_memory = False
    visited_ids = set()
    pending_errors: list[BaseException | None] = [error]
    while pending_errors:
        if (current := pending_errors.pop()) is None or id(current) in visited_ids:
            continue
        visited_ids.add(id(current))
        traceback.clear_frames(current.__traceback__)
        # The name also matches the `OutOfMemoryError` of PyTorch and CuPy.
        is_out_of_memory |= "MemoryError" in type(current).__name__
        pending_errors += [current.__cause__, current.__context__]
        if isinstance(current, BaseExceptionGroup):
            pending_errors += current.exceptions
    return is_out_of_memory
