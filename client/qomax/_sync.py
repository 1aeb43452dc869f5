"""Adapters that let the blocking and the asyncio client share one implementation.

The implementation consists of coroutines that block only through a backend. `SyncBackend` never
suspends, so `run_sync` can run those coroutines to completion without an event loop.
"""

import asyncio
import contextvars
import functools
import os
import sys
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType
from typing import Any, cast

from qomax._waiters import AsyncioWaiter, SyncWaiter

_MAX_SHORT_CALL_THREADS = 32


class SyncBackend:
    """Blocks the calling thread."""

    create_waiter = SyncWaiter

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def run_blocking[T](self, function: Callable[[], T], is_long_running: bool = False) -> T:
        return function()

    async def resolve_value[T](self, value: T | Awaitable[T]) -> T:
        return cast(T, value)

    def get_lease_owner(self) -> object:
        """Return the current thread."""
        return threading.current_thread()


class AsyncioBackend:
    """Suspends the calling task."""

    create_waiter = AsyncioWaiter

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def run_blocking[T](self, function: Callable[[], T], is_long_running: bool = False) -> T:
        executor = _get_executor(os.getpid(), is_long_running)
        run_in_context = functools.partial(contextvars.copy_context().run, function)
        return await asyncio.get_running_loop().run_in_executor(executor, run_in_context)

    async def resolve_value[T](self, value: T | Awaitable[T]) -> T:
        return await value if isinstance(value, Awaitable) else value

    def get_lease_owner(self) -> object:
        """Return the current task."""
        return asyncio.current_task()


@functools.cache
def _get_executor(pid: int, is_long_running: bool) -> ThreadPoolExecutor:
    """Return an executor for RPCs, which must not queue behind the user's jobs or an idle watch.

    `pid` gives a forked child its own executors. Threads start on demand.
    """
    max_workers = sys.maxsize if is_long_running else _MAX_SHORT_CALL_THREADS
    return ThreadPoolExecutor(max_workers, thread_name_prefix="qomax-calls")


type Backend = SyncBackend | AsyncioBackend

SYNC_BACKEND = SyncBackend()
ASYNCIO_BACKEND = AsyncioBackend()


def run_sync[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that uses `SyncBackend`, and return its result."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return cast(T, stop.value)
    raise AssertionError("a coroutine of the blocking client was suspended")


def make_sync[**P, T](method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """Build the blocking method `X.name` from the coroutine function `BaseX._name`."""
    method = _copy_with_public_name(method)

    @functools.wraps(method)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        return run_sync(method(*args, **kwargs))

    return wrapper


def make_sync_iterator[**P, T](method: Callable[P, AsyncIterator[T]]) -> Callable[P, Iterator[T]]:
    """Build the generator method `X.name` from the asynchronous generator `BaseX._name`."""
    method = _copy_with_public_name(method)

    @functools.wraps(method)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        return _iterate_sync(method(*args, **kwargs))

    return wrapper


def _iterate_sync[T](iterator: AsyncIterator[T]) -> Iterator[T]:
    while True:
        try:
            yield run_sync(cast(Coroutine[Any, Any, T], anext(iterator)))
        except StopAsyncIteration:
            return


def make_async[F: Callable[..., Any]](method: F) -> F:
    """Build the method `AsyncX.name` from `BaseX._name`."""
    return _copy_with_public_name(method, class_prefix="Async")


def _copy_with_public_name[F: Callable[..., Any]](method: F, class_prefix: str = "") -> F:
    """Copy `method` under its public name, which pickle and `TypeError` messages use."""
    assert isinstance(method, FunctionType)
    base_class_name, _, name = method.__qualname__.rpartition("._")
    copy = FunctionType(
        method.__code__,
        method.__globals__,
        name=name,
        argdefs=method.__defaults__,
        closure=method.__closure__,
        kwdefaults=method.__kwdefaults__,
    )
    copy.__qualname__ = f"{class_prefix}{base_class_name.removeprefix('Base')}.{name}"
    copy.__annotate__ = method.__annotate__
    return cast(F, copy)
