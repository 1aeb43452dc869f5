"""Trials: single evaluations of an arm."""

import json
import logging
import math
import os
import sys
import time
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from types import TracebackType
from typing import Any, Self, SupportsFloat

from qomax import errors
from qomax._connection import Connection
from qomax._converters import (
    Metadata,
    build_message,
    convert_cost,
    convert_number,
    encode_metadata,
    encode_valid_entries,
    format_reason,
)
from qomax._interrupts import InterruptMonitor
from qomax._sync import make_async, make_sync, run_sync
from qomax.v1 import qomax_pb2 as pb

logger = logging.getLogger("qomax")

CLOSE_TIMEOUT_SECONDS = 3


class BaseTrial:
    """The implementation that `Trial` and `AsyncTrial` share."""

    id: str
    arm: str
    seed: int
    metadata: dict[str, Any]
    cost: SupportsFloat | None = None
    _rejected_report: tuple[Exception, float, Any, Any] | None = None
    _measured_seconds: float | None = None
    """If it is set, `report` and `fail` store it as the duration."""
    _objective_start_time: float | None = None
    """The performance counter when `optimize` called the objective."""
    _optimize_pid: int | None = None
    """The process whose `optimize` may still report or fail the trial after a `with` block."""
    _is_release_pending = False
    _is_released_without_delay = False

    def __init__(
        self,
        connection: Connection,
        study_name: str,
        message: pb.Trial,
        arm_params_json: str,
        is_shared: bool,
    ) -> None:
        self.id = message.id
        self.arm = message.arm
        self.seed = message.seed
        self.metadata = {}
        self._connection = connection
        self._study_name = study_name
        self._params_json = message.params_json or arm_params_json
        self._is_shared = is_shared
        self._is_closed = False
        self._context_pid: int | None = None
        self._interrupt_monitor: InterruptMonitor | None = None
        self._initial_interrupt_count = math.inf
        connection.lease_manager.set_handle(self.id, weakref.ref(self))

    def __getstate__(self) -> dict[str, Any]:
        # A copy may be in use anywhere, so renewal no longer depends on this object.
        self._connection.lease_manager.set_handle(self.id, lambda: True)
        return vars(self) | {
            "_interrupt_monitor": None,
            "_initial_interrupt_count": math.inf,
            "_objective_start_time": None,
            "_optimize_pid": None,
        }

    def __repr__(self) -> str:
        return f"{type(self).__name__}(id={self.id!r}, arm={self.arm!r}, seed={self.seed})"

    @cached_property
    def params(self) -> Any:
        """The arm's constants and the sampled values, or an empty dict if there are none."""
        return json.loads(self._params_json or "{}")

    async def _report(
        self,
        reward: SupportsFloat,
        metadata: Metadata | None = None,
        *,
        cost: SupportsFloat | None = None,
    ) -> None:
        """Store the trial's reward.

        Args:
            reward: Any value with `__float__`. NaN or infinity fails the trial.
            metadata: A dict of JSON or NumPy values, merged over `trial.metadata`.
            cost: The trial's cost in any unit, 0 or more. The default is `trial.cost`.

        Raises:
            InvalidArgument: `reward` is not a number, the cost is negative or not finite, or the
                metadata is not JSON serializable or exceeds 256 KiB. The trial stays open.
            Conflict: The trial has a different result.
        """
        self._raise_if_interrupted()
        reward = convert_number("reward", reward)
        if metadata is None:
            metadata = self.metadata
        elif isinstance(metadata, Mapping):
            metadata = {**self.metadata, **metadata}
        cost = self.cost if cost is None else cost
        try:
            result = pb.Result(
                trial_id=self.id,
                reward=reward,
                metadata_json=encode_metadata(metadata),
                cost=convert_cost(cost),
                seconds=self._measure_seconds(),
            )
        except errors.InvalidArgument as error:
            self._rejected_report = error, reward, metadata, cost
            raise
        await self._submit_result(result)

    async def _fail(
        self, reason: object = "", *, expected: bool = False, cost: SupportsFloat | None = None
    ) -> None:
        """Record that the trial produced no reward. This uses budget, unless there is an outage.

        Args:
            reason: A message or an exception, stored as at most 4,096 characters of text.
            expected: Whether the failure is a deliberate outcome, such as a pruned or infeasible
                trial. It then always uses budget and counts against the arm.
            cost: The trial's cost in any unit, 0 or more. The default is `trial.cost`.

        Raises:
            InvalidArgument: `cost` is negative or not finite. The trial stays open.
            Conflict: The trial has a different result.
        """
        self._raise_if_interrupted()
        if cost is not None:
            self.cost = convert_cost(cost)
        result = self._build_result(failure=format_reason(reason), seconds=self._measure_seconds())
        result.expected = expected
        await self._submit_result(result)

    async def _release(self, retry_after_seconds: float | None = None) -> None:
        """Close the trial without a result. This uses no budget, and stores no cost.

        Args:
            retry_after_seconds: Also suspend the arm for this long, as after a rate limit.
        """
        await self._submit_result(
            build_message(
                pb.Result, trial_id=self.id, release=True, retry_after_seconds=retry_after_seconds
            )
        )
        self._is_released_without_delay = not retry_after_seconds

    def _measure_seconds(self) -> float | None:
        if self._objective_start_time is None:
            return self._measured_seconds
        return time.perf_counter() - self._objective_start_time

    async def _submit_result(self, result: pb.Result, deadline: float = math.inf) -> None:
        try:
            await self._connection.report_results(self._study_name, [result], deadline=deadline)
        except errors.Conflict as conflict:
            # A worker cannot know that its expired trial was voided while it was suspended.
            if self._is_closed or not str(conflict).endswith("it is voided"):
                raise
            self._connection.discard_result(self.id, conflict)
        self._is_closed = True

    def _watch_interrupts(self, monitor: InterruptMonitor) -> None:
        if monitor.is_active:
            self._initial_interrupt_count = min(
                self._initial_interrupt_count, monitor.interrupt_count
            )

    def _raise_if_interrupted(self) -> None:
        """Raise a `KeyboardInterrupt` that was caught during this trial, except in its handler."""
        if InterruptMonitor.interrupt_count > self._initial_interrupt_count and not isinstance(
            sys.exception(), KeyboardInterrupt
        ):
            raise KeyboardInterrupt

    async def _close_best_effort(self) -> None:
        """Release the trial, with a short timeout. Ignore SDK errors."""
        result = pb.Result(trial_id=self.id, release=True)
        with suppress(errors.Error):
            await self._submit_result(result, time.monotonic() + CLOSE_TIMEOUT_SECONDS)
        self._connection.lease_manager.untrack_trials([self.id])

    def _build_error_result(self, error: Exception, **fields: Any) -> pb.Result:
        """Build a failure, unless `error` only rejected the cost or the metadata of a reward."""
        if self._rejected_report and self._rejected_report[0] is error:
            _, reward, self.metadata, self.cost = self._rejected_report
            return self._build_result(reward=reward, **fields)
        return self._build_result(failure=format_reason(error), **fields)

    def _build_result(self, **fields: Any) -> pb.Result:
        """Build a result. An invalid cost or metadata entry is omitted, and its error is stored."""
        result = pb.Result(trial_id=self.id, **fields)
        metadata = self.metadata
        if self.cost is not None:
            try:
                result.cost = convert_cost(self.cost) or 0
            except errors.InvalidArgument as error:
                logger.warning("Trial %s is stored without its %s", self.id, error)
                if isinstance(metadata, Mapping):
                    metadata = {**metadata, "cost_error": str(error)}
        if type(metadata) is not dict or metadata:
            try:
                result.metadata_json = encode_metadata(metadata)
            except errors.InvalidArgument as error:
                logger.warning("Trial %s is stored without its invalid %s", self.id, error)
                result.metadata_json = encode_valid_entries(metadata, error)
        return result

    async def _exit_context(self, error: BaseException | None) -> None:
        # A child forked inside the `with` block also exits it, but does not own the trial.
        if self._is_closed or self._context_pid != os.getpid():
            return
        if isinstance(error, errors.Unavailable):  # A server outage is not a failure of the arm.
            await self._close_best_effort()
        elif isinstance(error, Exception):
            with suppress(errors.Conflict, errors.NotFound):  # Do not mask `error`.
                await self._submit_result(self._build_error_result(error))
        elif error is None and self._is_shared:  # Another process with the same key reports it.
            self._connection.lease_manager.untrack_trials([self.id])
        elif self._optimize_pid == os.getpid():
            self._is_release_pending = True
        else:
            await self._close_best_effort()


class Trial(BaseTrial):
    """One evaluation of an arm, obtained from `Study.next_arm`.

    As a context manager, it fails an unreported trial if the block raises an `Exception` other
    than `Unavailable`, and releases it on any other exit, unless it is in an objective that then
    returns a reward or times out. If `report` rejected only the cost or the metadata, the reward is
    stored without the invalid values. A trial with a `key` stays open after a normal exit, so that
    another process can report it.

    Attributes:
        id: The opaque trial id.
        arm: The name of the arm to evaluate.
        params: The arm's constants and the sampled values, or an empty dict if there are none.
        seed: A 31-bit random seed that is unique in the study.
        metadata: Values that the worker adds. They are stored with the result.
        cost: The trial's cost in any unit, which the worker sets. It is stored with the result.
    """

    report = make_sync(BaseTrial._report)
    fail = make_sync(BaseTrial._fail)
    release = make_sync(BaseTrial._release)

    def __enter__(self) -> Self:
        self._context_pid = os.getpid()
        self._interrupt_monitor = InterruptMonitor().__enter__()
        self._watch_interrupts(self._interrupt_monitor)
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._interrupt_monitor:
            self._interrupt_monitor.__exit__()
        try:
            if not self._is_closed and isinstance(error, Exception | None):
                self._raise_if_interrupted()
        except KeyboardInterrupt as interrupt:
            run_sync(self._exit_context(interrupt))
            raise
        run_sync(self._exit_context(error))


class AsyncTrial(BaseTrial):
    """The asyncio version of `Trial`, with the same attributes. It supports `async with`."""

    report = make_async(BaseTrial._report)
    fail = make_async(BaseTrial._fail)
    release = make_async(BaseTrial._release)

    async def __aenter__(self) -> Self:
        self._context_pid = os.getpid()
        return self

    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._exit_context(error)
