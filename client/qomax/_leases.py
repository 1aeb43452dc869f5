"""Tracking, renewal and release of the leases of this process's open trials."""

import asyncio
import atexit
import gc
import itertools
import logging
import math
import pickle
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, override

from qomax import _fork, errors
from qomax._config import ClientConfig
from qomax._retry import RetryingStub
from qomax._sync import SYNC_BACKEND, Backend, run_sync
from qomax._watchdog import watchdog
from qomax.v1 import qomax_pb2 as pb

logger = logging.getLogger("qomax")

MAX_TRIALS_PER_CALL = 10_000
_RELEASE_TIMEOUT_SECONDS = 3
# A renewal this short extends no lease, but its response lists the closed trials.
_PROBE_LEASE_SECONDS = 1e-3
_MAX_STALE_WATCHDOG_TRIALS = 1000

_lease_managers: weakref.WeakSet[LeaseManager] = weakref.WeakSet()


class Lease(NamedTuple):
    study_name: str
    owner: weakref.ref[object]
    """The thread or asyncio task that requested the trial."""
    expires_at: float
    """The monotonic time at which a fixed lease expires, or infinity for a renewable lease."""
    is_shared: bool
    """Whether the trial has a key, so that other processes may hold it too."""
    is_orphaned: bool = False
    """Whether the owner is known to have ended."""

    @property
    def is_renewable(self) -> bool:
        return self.expires_at == math.inf


class LeaseRenewer(NamedTuple):
    stub: RetryingStub
    lease_seconds: float

    def renew_leases(
        self,
        trial_ids_by_study: Mapping[str, Sequence[str]],
        on_closed: Callable[[Iterable[str]], None],
    ) -> bool:
        """Renew concurrently, so that a failing study delays no other.

        Return whether all calls ended within a third of the lease. The others continue.
        """
        deadline = time.monotonic() + self.lease_seconds / 3
        threads = [
            threading.Thread(
                target=self._renew_chunk, args=(*chunk, on_closed), name="qomax-renew", daemon=True
            )
            for chunk in _split_into_calls(trial_ids_by_study)
        ]
        for thread in threads:
            try:
                thread.start()
            except RuntimeError:  # The process is at its thread limit, or is exiting.
                thread.run()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in threads)

    async def renew_or_list_closed(
        self, backend: Backend, study_name: str, trial_ids: Sequence[str], deadline: float
    ) -> Sequence[str]:
        """Renew the open trials in `trial_ids`, and return the other ids."""
        request = pb.RenewLeasesRequest(
            study=study_name, trial_ids=trial_ids, lease_seconds=self.lease_seconds
        )
        try:
            response = await self.stub.call_method(backend, "RenewLeases", request, deadline)
        except errors.NotFound:
            return trial_ids
        return list(response.closed_trial_ids)

    def _renew_chunk(
        self, study_name: str, trial_ids: Sequence[str], on_closed: Callable[[Iterable[str]], None]
    ) -> None:
        deadline = time.monotonic() + self.lease_seconds
        try:
            on_closed(
                run_sync(self.renew_or_list_closed(SYNC_BACKEND, study_name, trial_ids, deadline))
            )
        except errors.Error as error:
            if not self.stub.is_closed:
                logger.warning("Could not renew the leases of study %r: %s", study_name, error)


class LeaseManager(_fork.ForkListener):
    """Tracks a connection's open trials, and renews their leases in a background thread."""

    _is_renewal_running: bool
    _watchdog_trial_count: int

    def __init__(self, stub: RetryingStub, config: ClientConfig) -> None:
        self._stub = stub
        self._config = config
        self._reset_state()
        _fork.listeners.add(self)
        _lease_managers.add(self)

    @override
    def after_fork_in_child(self) -> None:
        # A child must neither renew nor release its parent's trials.
        self._reset_state()

    def track_trials(self, trial_ids: Sequence[str], lease: Lease) -> None:
        if not trial_ids:
            return
        with self._lock:
            self._lease_by_trial_id.update(dict.fromkeys(trial_ids, lease))
            if not self._is_renewal_running:
                settings = f"{float(self._config.lease_seconds)} {pickle.dumps(self._config).hex()}"
                watchdog.send_command(id(self), "start", settings)
                threading.Thread(
                    target=self._run_renewal_loop, name="qomax-leases", daemon=True
                ).start()
                self._is_renewal_running = True
            stale_count = self._watchdog_trial_count - 2 * len(self._lease_by_trial_id)
            if stale_count > _MAX_STALE_WATCHDOG_TRIALS:
                self._replace_watchdog_trials()
            elif lease.is_renewable:
                self._add_watchdog_trials(lease.study_name, trial_ids)

    def set_handle(self, trial_id: str, handle: Callable[[], object]) -> None:
        """Keep renewing the trial after its owner ends, until `handle` returns None."""
        self._handle_by_trial_id[trial_id] = handle

    def untrack_trials(self, trial_ids: Iterable[str]) -> None:
        with self._lock:
            for trial_id in trial_ids:
                self._lease_by_trial_id.pop(trial_id, None)
                self._handle_by_trial_id.pop(trial_id, None)

    async def caller_has_open_trial(self, backend: Backend, study_name: str) -> bool:
        """Return whether the current thread or task owns an open trial of the study.

        It may have used any client. This server reports the trials of other servers as closed.
        """
        owner = backend.get_lease_owner()
        prober = LeaseRenewer(self._stub, _PROBE_LEASE_SECONDS)
        for manager in list(_lease_managers):
            if manager._stop_event.is_set():
                continue
            with manager._lock:
                owned_trial_ids = manager._group_trial_ids(
                    lambda lease: lease.study_name == study_name and lease.owner() is owner
                )
            for _, trial_ids in _split_into_calls(owned_trial_ids):
                closed_ids = await prober.renew_or_list_closed(
                    backend, study_name, trial_ids, math.inf
                )
                self.untrack_trials(closed_ids)
                if len(closed_ids) < len(trial_ids):
                    return True
        return False

    def release_trials(self) -> None:
        """Stop renewal, and release the trials with a renewable, unshared lease.

        If the server does not respond within the release timeout, their leases expire instead.
        """
        self._stop_event.set()
        deadline = time.monotonic() + _RELEASE_TIMEOUT_SECONDS
        with self._lock:
            groups = self._group_trial_ids(lambda lease: lease.is_renewable and not lease.is_shared)
        for study_name, trial_ids in _split_into_calls(groups):
            results = [pb.Result(trial_id=trial_id, release=True) for trial_id in trial_ids]
            request = pb.ReportRequest(study=study_name, results=results)
            with suppress(errors.Error):
                run_sync(self._stub.call_method(SYNC_BACKEND, "Report", request, deadline))
            self.untrack_trials(trial_ids)

    def _reset_state(self) -> None:
        self._lease_by_trial_id: dict[str, Lease] = {}
        self._handle_by_trial_id: dict[str, Callable[[], object]] = {}
        # Reentrant, because garbage collection can run a finalizer that calls `release_trials`.
        self._lock = threading.RLock()
        self._stop_event = threading.Event()
        self._is_renewal_running = False
        self._watchdog_trial_count = 0

    def _run_renewal_loop(self) -> None:
        renewer = LeaseRenewer(self._stub, self._config.lease_seconds)
        interval = renewer.lease_seconds / 3
        start_time = time.monotonic()
        while not self._stop_event.wait(start_time + interval - time.monotonic()):
            start_time = time.monotonic()
            self._mark_orphaned_leases()
            with self._lock:
                self._lease_by_trial_id = {
                    trial_id: lease
                    for trial_id, lease in self._lease_by_trial_id.items()
                    if lease.expires_at > start_time
                    and (not lease.is_orphaned or self._is_referenced(trial_id))
                }
                for trial_id in set(self._handle_by_trial_id).difference(self._lease_by_trial_id):
                    del self._handle_by_trial_id[trial_id]
                if not self._lease_by_trial_id:
                    watchdog.send_command(id(self), "stop")
                    self._is_renewal_running = False
                    return
                trial_ids_by_study = self._replace_watchdog_trials()
            if renewer.renew_leases(trial_ids_by_study, self.untrack_trials):
                watchdog.send_command(id(self), "heartbeat")
        watchdog.send_command(id(self), "stop")

    def _is_referenced(self, trial_id: str) -> bool:
        handle = self._handle_by_trial_id.get(trial_id)
        return handle is not None and handle() is not None

    def _mark_orphaned_leases(self) -> None:
        """Mark the leases whose owner has ended, and free the trials that only it referenced."""
        has_referenced_trial = False
        with self._lock:
            leases = list(self._lease_by_trial_id.items())
        # Unlike `is_alive`, this supports native threads, and the main thread during exit.
        live_threads = set(threading.enumerate())
        for trial_id, lease in leases:
            if lease.is_orphaned or _is_alive(owner := lease.owner(), live_threads):
                continue
            if isinstance(owner, asyncio.Task):
                for frame in owner.get_stack():  # The traceback, if the task failed.
                    with suppress(RuntimeError):
                        frame.clear()
            with self._lock:
                if self._lease_by_trial_id.get(trial_id) is lease:
                    self._lease_by_trial_id[trial_id] = lease._replace(is_orphaned=True)
            has_referenced_trial |= self._is_referenced(trial_id)
        if has_referenced_trial:
            gc.collect()  # An idle process would never free a trial in a reference cycle.

    def _replace_watchdog_trials(self) -> dict[str, list[str]]:
        """Send all renewable trials to the watchdog, and return them. The caller holds the lock."""
        trial_ids_by_study = self._group_trial_ids(lambda lease: lease.is_renewable)
        lines = [_encode_group(*group) for group in trial_ids_by_study.items()]
        watchdog.send_command(id(self), "replace", "\r".join(lines))
        self._watchdog_trial_count = len(self._lease_by_trial_id)
        return trial_ids_by_study

    def _add_watchdog_trials(self, study_name: str, trial_ids: Sequence[str]) -> None:
        watchdog.send_command(id(self), "add", _encode_group(study_name, trial_ids))
        self._watchdog_trial_count += len(trial_ids)

    def _group_trial_ids(self, predicate: Callable[[Lease], bool]) -> dict[str, list[str]]:
        """Return the ids of the matching trials by study name. The caller holds the lock."""
        trial_ids_by_study: dict[str, list[str]] = {}
        for trial_id, lease in self._lease_by_trial_id.items():
            if predicate(lease):
                trial_ids_by_study.setdefault(lease.study_name, []).append(trial_id)
        return trial_ids_by_study


def _encode_group(study_name: str, trial_ids: Sequence[str]) -> str:
    return "\t".join((study_name, *trial_ids))  # The server rejects control characters in names.


def _is_alive(owner: object, live_threads: set[threading.Thread]) -> bool:
    if isinstance(owner, asyncio.Task):
        return not owner.done()
    return owner in live_threads


def _split_into_calls(
    trial_ids_by_study: Mapping[str, Sequence[str]],
) -> Iterator[tuple[str, tuple[str, ...]]]:
    for study_name, trial_ids in trial_ids_by_study.items():
        for chunk in itertools.batched(trial_ids, MAX_TRIALS_PER_CALL, strict=False):
            yield study_name, chunk


@atexit.register
def _release_trials_at_exit() -> None:
    for lease_manager in list(_lease_managers):
        lease_manager.release_trials()
