"""Fork safety for gRPC: no RPC may be in flight during a fork, and the child needs new channels."""

import os
import threading
from contextlib import ContextDecorator
from weakref import WeakSet

# Prevents a deadlock if a signal handler forks while its own thread is in an RPC.
_DRAIN_TIMEOUT_SECONDS = 35


class ForkListener:
    """The base class of objects in `listeners`, which are notified of each fork."""

    def before_fork(self) -> None:
        """Run in the parent, when new RPCs are blocked. The fork then waits for active ones."""

    def after_fork_in_child(self) -> None:
        """Run in the child, before `os.fork` returns."""


class _ForkBarrier(ContextDecorator):
    """A readers-writer lock. RPCs share it as a context manager, and a fork excludes them."""

    def __init__(self) -> None:
        self.reset_state()

    def reset_state(self) -> None:
        self._condition = threading.Condition()
        self._active_call_count = 0
        self._pending_fork_count = 0

    def __enter__(self) -> None:
        with self._condition:
            while self._pending_fork_count:
                self._condition.wait()
            self._active_call_count += 1

    def __exit__(self, *_: object) -> None:
        with self._condition:
            self._active_call_count -= 1
            if self._pending_fork_count:
                self._condition.notify_all()

    def block_calls(self) -> None:
        with self._condition:
            self._pending_fork_count += 1

    def wait_for_active_calls(self) -> None:
        with self._condition:
            self._condition.wait_for(lambda: not self._active_call_count, _DRAIN_TIMEOUT_SECONDS)

    def unblock_calls(self) -> None:
        with self._condition:
            self._pending_fork_count -= 1
            self._condition.notify_all()


barrier = _ForkBarrier()
listeners: WeakSet[ForkListener] = WeakSet()


def _prepare_fork() -> None:
    barrier.block_calls()
    for listener in list(listeners):
        listener.before_fork()
    barrier.wait_for_active_calls()


def _reset_child() -> None:
    barrier.reset_state()
    for listener in list(listeners):
        listener.after_fork_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_prepare_fork, after_in_parent=barrier.unblock_calls, after_in_child=_reset_child
    )
