"""Run an objective with a time limit."""

import asyncio
import contextvars
import ctypes
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from qomax._sync import AsyncioBackend, Backend


async def call_with_timeout(
    backend: Backend, objective: Callable[[Any], Any], trial: object, timeout: float
) -> Any:
    """Return the objective's value, or raise `TimeoutError` after `timeout` seconds.

    A coroutine is cancelled. A function runs in a thread, because native code cannot be interrupted
    and the worker must continue. That thread exits when it next runs Python code.
    """
    timeout_error = TimeoutError(f"the trial ran for longer than trial_timeout={timeout:g} s")
    if not isinstance(backend, AsyncioBackend):
        with _ObjectiveThread(objective, trial) as future:
            if not wait([future], min(timeout, threading.TIMEOUT_MAX)).done:
                raise timeout_error
            return future.result()
    try:
        async with asyncio.timeout(timeout) as scope:
            if inspect.iscoroutinefunction(objective):
                return await objective(trial)
            with _ObjectiveThread(objective, trial) as future:
                value = await asyncio.wrap_future(future)
            return await backend.resolve_value(value)
    except TimeoutError:
        if scope.expired():
            raise timeout_error from None
        raise


class _ObjectiveThread:
    """A daemon thread, unlike an executor's, does not keep the process alive."""

    def __init__(self, objective: Callable[[Any], Any], trial: object) -> None:
        self._future = Future[Any]()
        self._thread = threading.Thread(
            target=self._run,
            args=(objective, trial),
            name="qomax-objective",
            daemon=True,
            context=contextvars.copy_context(),
        )

    def __enter__(self) -> Future[Any]:
        self._future.set_running_or_notify_cancel()
        self._thread.start()
        return self._future

    def __exit__(self, *_: object) -> None:
        if not self._future.done():
            thread_id = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(SystemExit))

    def _run(self, objective: Callable[[Any], Any], trial: object) -> None:
        try:
            self._future.set_result(objective(trial))
        except BaseException as error:
            self._future.set_exception(error)
