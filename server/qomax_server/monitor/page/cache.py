"""An LRU cache of page parts, which background tasks load once for all viewers of a study."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from qomax_server.errors import NotFound
from qomax_server.store import Store, StoreError
from qomax_server.store.studies import StoredStudy

_MAX_ENTRY_COUNT = 128
_LOAD_TIMEOUT_SECONDS = 0.5
_DELAY_PER_LOAD_SECOND = 20
_MAX_LOAD_DELAY_SECONDS = 10
_REBUILD_TIMEOUT_SECONDS = 30


class Loader[T](Protocol):
    """Loads one part of a study's page. It may keep state between loads within one epoch."""

    async def load(self, store: Store, stored: StoredStudy) -> T: ...


class _CacheEntry[T]:
    """The latest value of one part, and the task that loads the next one."""

    def __init__(self, loader: Loader[T]) -> None:
        self.loader = loader
        self.value: T | None = None
        self.sequence = -1
        self.was_rebuilding = False
        self.next_load_time = 0.0
        self.task: asyncio.Task[None] | None = None


class PartCache:
    """Loads a part on demand, at a rate limited by the previous load's duration."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._entries: OrderedDict[Hashable, _CacheEntry[Any]] = OrderedDict()
        self._running_tasks: set[asyncio.Task[None]] = set()

    async def get_part[T](
        self,
        stored: StoredStudy,
        create_loader: Callable[..., Loader[T]],
        *args: Hashable,
        timeout_seconds: float = _LOAD_TIMEOUT_SECONDS,
    ) -> T | None:
        """Return a value that may be seconds old, or None if the first load exceeds the timeout.

        The load continues in the background after the timeout.
        """
        key = (stored.id, stored.summary.epoch, create_loader, args)
        entry: _CacheEntry[T] | None = self._entries.pop(key, None)
        # The stored sequence number decreases when a backup is restored.
        if entry is None or entry.sequence > stored.sequence:
            entry = _CacheEntry(create_loader(*args))
        self._entries[key] = entry
        if len(self._entries) > _MAX_ENTRY_COUNT:
            self._entries.popitem(last=False)

        is_current = (entry.sequence, entry.was_rebuilding) == (
            stored.sequence,
            is_rebuilding(stored),
        )
        is_due = not is_current and time.monotonic() > entry.next_load_time
        if is_due and entry.task not in self._running_tasks:
            entry.task = asyncio.create_task(self._refresh_entry(entry, stored))
            self._running_tasks.add(entry.task)
            entry.task.add_done_callback(self._running_tasks.discard)
        if entry.task in self._running_tasks:
            await asyncio.wait([entry.task], timeout=timeout_seconds)
        return entry.value

    async def close(self) -> None:
        for task in self._running_tasks:
            task.cancel()
        await asyncio.gather(*self._running_tasks, return_exceptions=True)

    async def _refresh_entry[T](self, entry: _CacheEntry[T], stored: StoredStudy) -> None:
        start_time = time.monotonic()
        was_rebuilding = is_rebuilding(stored)
        try:
            entry.value = await entry.loader.load(self._store, stored)
            entry.sequence = stored.sequence
            entry.was_rebuilding = was_rebuilding
        except NotFound, StoreError:
            pass  # The next page request reports these errors.
        finally:
            if not stored.summary.is_stale:
                delay = (time.monotonic() - start_time) * _DELAY_PER_LOAD_SECOND
                entry.next_load_time = time.monotonic() + min(delay, _MAX_LOAD_DELAY_SECONDS)


def is_rebuilding(stored: StoredStudy) -> bool:
    """Return whether the commit loop is presumably replaying the whole journal.

    The timeout is needed because the summary stays stale if the journal is corrupt.
    """
    return stored.summary.is_stale and time.time() - stored.updated < _REBUILD_TIMEOUT_SECONDS
