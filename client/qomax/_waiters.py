"""Waiters, through which a stream's thread passes a result to the calling thread or task."""

import asyncio
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from grpc import StatusCode

from qomax._status import CallError

type Waiter[T] = SyncWaiter[T] | AsyncioWaiter[T]

# A signal does not interrupt a wait on Windows, or if another thread receives it. Each poll
# takes the GIL, so hundreds of threads must not poll more often.
_POLL_SECONDS = 1


def resolve_waiters[T](results: Sequence[tuple[Waiter[T], T]]) -> None:
    """Pass each value to its waiter.

    Only the first thread is woken, and each wakes the next: hundreds that contend for the GIL at
    once double the context switches. If a thread has stopped waiting, the next one's poll finds its
    result.
    """
    next_waiter: SyncWaiter[T] | None = None
    for waiter, value in reversed(results):
        if isinstance(waiter, SyncWaiter):
            waiter.store_result(value, next_waiter)
            next_waiter = waiter
        else:
            waiter.set_result(value)
    if next_waiter:
        next_waiter.wake_thread()


class SyncWaiter[T]:
    def __init__(self) -> None:
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._result: tuple[T, SyncWaiter[T] | None] | None = None

    def store_result(self, value: T, next_waiter: SyncWaiter[T] | None) -> None:
        self._result = value, next_waiter

    def wake_thread(self) -> None:
        self._wakeups.put(None)

    async def wait_for_result(self, timeout: float) -> T:
        deadline = time.monotonic() + timeout
        while self._result is None:
            if timeout <= 0:
                raise _create_deadline_error()
            try:
                self._wakeups.get(timeout=min(timeout, _POLL_SECONDS))
            except Empty:
                timeout = deadline - time.monotonic()
        value, next_waiter = self._result
        if next_waiter:
            next_waiter.wake_thread()
        return value


class AsyncioWaiter[T]:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._future: asyncio.Future[T] = self._loop.create_future()

    def set_result(self, value: T) -> None:
        with suppress(RuntimeError):  # The task was cancelled, and its loop is closed.
            self._loop.call_soon_threadsafe(self._resolve_future, value)

    async def wait_for_result(self, timeout: float) -> T:
        if timeout == math.inf:
            return await self._future
        try:
            return await asyncio.wait_for(self._future, timeout)
        except TimeoutError:
            raise _create_deadline_error() from None

    def _resolve_future(self, value: T) -> None:
        if not self._future.cancelled():
            self._future.set_result(value)


def _create_deadline_error() -> CallError:
    """It is not a `TimeoutError`, which a signal handler may raise during the wait."""
    return CallError(StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded")
