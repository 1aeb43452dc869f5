"""An LRU cache of in-memory study states."""

import asyncio
import time
from collections import OrderedDict

from qomax_server.store import Connection, Store
from qomax_server.store.recovery import catch_up_study, rebuild_study
from qomax_server.store.studies import LockedStudy
from qomax_server.study.state import StudyState

MAX_CACHED_STUDIES = 5000
IDLE_TIMEOUT_SECONDS = 600


class StudyCache:
    """Only the commit loop may read the states, because they can be ahead of the store."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._entries: OrderedDict[int, tuple[StudyState, float]] = OrderedDict()
        self._load_tasks: dict[str, asyncio.Task[None]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    async def load_study(self, name: str) -> None:
        """Rebuild a study into the cache. Concurrent callers share one rebuild."""
        if name not in self._load_tasks:
            self._load_tasks[name] = task = asyncio.create_task(self._rebuild_entry(name))
            task.add_done_callback(lambda _: self._load_tasks.pop(name))
        await asyncio.shield(self._load_tasks[name])

    async def check_out_study(self, db: Connection, locked: LockedStudy) -> StudyState | None:
        """Remove and return the up-to-date state, or return None if it needs `load_study`."""
        study, _ = self._entries.pop(locked.id, (None, 0))
        if study is None or study.sequence == locked.sequence:
            return study
        return study if await catch_up_study(db, locked, study) else None

    def check_in_study(self, study_id: int, study: StudyState) -> None:
        """Cache a state whose changes are all durable."""
        self._entries[study_id] = study, time.monotonic()
        self._entries.move_to_end(study_id)

    def evict_idle_studies(self) -> None:
        cutoff = time.monotonic() - IDLE_TIMEOUT_SECONDS
        while self._entries:
            _, last_use_time = next(iter(self._entries.values()))
            if last_use_time > cutoff and len(self._entries) <= MAX_CACHED_STUDIES:
                break
            self._entries.popitem(last=False)

    def clear(self) -> None:
        self._entries.clear()

    async def _rebuild_entry(self, name: str) -> None:
        stored, study = await rebuild_study(self._store, name)
        self.check_in_study(stored.id, study)
