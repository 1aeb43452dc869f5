"""Group commit: every command runs through this loop, and concurrent commands share one fsync."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from typing import Any

from msgspec import Struct

from qomax_server.errors import RequestError, Unavailable
from qomax_server.service.clock import ClockMonitor
from qomax_server.service.study_cache import StudyCache
from qomax_server.store import Connection, Store, StoreError, studies, transactions
from qomax_server.study.state import StudyState
from qomax_server.study.transaction import Command, ReadSet, StudyTransaction

logger = logging.getLogger("qomax")

_MAX_GROUP_SIZE = 10_000
_ITERATIONS_PER_ARRIVAL = 6


class _RetryAfterLoad(Exception):
    """The command did not run, because the study's state is not in the cache."""


class _NoOp(Command[None], frozen=True):
    def apply(self, transaction: StudyTransaction) -> None:
        pass


class _PendingCommand(Struct):
    study_name: str
    command: Command[Any]
    read_set: ReadSet
    size: int
    """One more than the number of trials that the command reads or opens."""
    future: asyncio.Future[Any]
    result: object = None
    error: Exception | None = None


class CommitLoop:
    def __init__(
        self,
        store: Store,
        on_commit: Callable[[float], None],
        clock_monitor: ClockMonitor | None = None,
    ) -> None:
        self.study_cache = StudyCache(store)
        self.is_failing = False
        """Set by a failed commit, and cleared by the next successful write probe."""
        self._store = store
        self._on_commit = on_commit
        self._lock_studies = clock_monitor.lock_studies if clock_monitor else studies.lock_studies
        self._queue: deque[_PendingCommand] = deque()
        self._queue_not_empty = asyncio.Event()

    async def submit[T](self, study_name: str, command: Command[T]) -> T:
        """Return the result of `command` once it is durable. It is atomic under cancellation."""
        read_set = command.read_set
        size = 1 + len(read_set.trial_numbers) + command.max_new_trial_count
        while True:
            future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
            self._queue.append(_PendingCommand(study_name, command, read_set, size, future))
            self._queue_not_empty.set()
            try:
                return await future
            except _RetryAfterLoad:
                await self.study_cache.load_study(study_name)

    async def refresh_summary(self, study_name: str) -> None:
        """Commit the summary that results from a void, an import or the passing of time."""
        await self.submit(study_name, _NoOp())

    @asynccontextmanager
    async def begin_transaction(self) -> AsyncIterator[Connection]:
        """Begin a write that is not a command. Its failure sets `is_failing` too."""
        try:
            async with self._store.begin_transaction() as db:
                yield db
        except StoreError:
            self.is_failing = True
            raise

    async def run(self) -> None:
        while True:
            await self._queue_not_empty.wait()
            await self._wait_for_arrivals()
            group: list[_PendingCommand] = []
            self._fill_group(group)
            try:
                await self._commit_group(group)
            except Exception as error:
                self._fail_group(group, error)
            for pending in group:
                if pending.future.cancelled():
                    continue
                if pending.error:
                    pending.future.set_exception(pending.error)
                else:
                    pending.future.set_result(pending.result)
            await asyncio.sleep(0)

    async def _wait_for_arrivals(self) -> None:
        """Yield until the queue stops growing, because a commit costs more than a command.

        gRPC delivers one request every few loop iterations. `ConcurrencyLimiter` bounds the queue.
        """
        idle_iteration_count = 0
        while idle_iteration_count < _ITERATIONS_PER_ARRIVAL:
            previous_length = len(self._queue)
            await asyncio.sleep(0)
            has_grown = len(self._queue) > previous_length
            idle_iteration_count = 0 if has_grown else idle_iteration_count + 1

    def _fill_group(
        self, group: list[_PendingCommand], study_names: Collection[str] | None = None
    ) -> None:
        """Dequeue commands until `group` is full, or the next one is not for `study_names`."""
        queue = self._queue
        size = sum([pending.size for pending in group])
        while queue and size < _MAX_GROUP_SIZE:
            if study_names is not None and queue[0].study_name not in study_names:
                break
            if not (pending := queue.popleft()).future.cancelled():
                group.append(pending)
                size += pending.size
        if not queue:
            self._queue_not_empty.clear()

    async def _commit_group(self, group: list[_PendingCommand]) -> None:
        start_time = time.perf_counter()
        study_names = {pending.study_name for pending in group}
        commands_by_study: dict[str, list[_PendingCommand]] = {}
        cacheable_states: dict[int, StudyState] = {}
        async with self._store.begin_transaction() as db:
            locked_studies = await self._lock_studies(db, study_names)
            # More commands may have arrived while another replica held the locks.
            self._fill_group(group, study_names)
            for pending in group:
                commands_by_study.setdefault(pending.study_name, []).append(pending)
            for locked in locked_studies:
                commands = commands_by_study.pop(locked.name)
                if study := await self._execute_commands(db, locked, commands):
                    cacheable_states[locked.id] = study
        for study_id, study in cacheable_states.items():
            self.study_cache.check_in_study(study_id, study)
        for study_name, commands in commands_by_study.items():
            for pending in commands:
                pending.error = studies.StudyNotFound(study_name)
        self._on_commit(time.perf_counter() - start_time)

    async def _execute_commands(
        self, db: Connection, locked: studies.LockedStudy, commands: list[_PendingCommand]
    ) -> StudyState | None:
        """Run the commands of one study. Return its state if that can be cached afterwards."""
        study = await self.study_cache.check_out_study(db, locked)
        if study is None:
            for pending in commands:
                pending.error = _RetryAfterLoad()
            return None
        read_sets = [pending.read_set for pending in commands]
        transaction = await transactions.begin_study_transaction(db, locked, study, read_sets)
        for pending in commands:
            try:
                if transaction.starts_epoch:
                    raise _RetryAfterLoad
                pending.result = pending.command.apply(transaction)
            except (RequestError, _RetryAfterLoad) as error:
                pending.error = error
            except Exception as error:
                # The state may be partly modified. Discard it, and retry the other commands.
                for other in commands:
                    other.error = error if other is pending else _RetryAfterLoad()
                return None
        await transactions.save_write_set(db, locked.id, transaction.prepare_commit())
        return None if transaction.starts_epoch else study

    def _fail_group(self, group: list[_PendingCommand], error: Exception) -> None:
        # Invalidate the cache: after a restore, a sequence number may refer to another commit.
        self.study_cache.clear()
        self.is_failing = True
        if not isinstance(error, StoreError):
            logger.error("A commit failed", exc_info=error)
            error = Unavailable("the commit failed; see the server's log")
        for pending in group:
            pending.error = error
