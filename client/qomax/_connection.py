"""The connection that a client shares with its studies and trials."""

import logging
import math
import os
import socket
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any

from qomax import errors
from qomax._channel import Request
from qomax._config import ClientConfig
from qomax._converters import build_message
from qomax._leases import Lease, LeaseManager
from qomax._outages import OutageTracker
from qomax._retry import RetryingStub, generate_backoff_delays
from qomax._sync import Backend
from qomax.records import Outage
from qomax.v1 import qomax_pb2 as pb

logger = logging.getLogger("qomax")

_HOSTNAME = socket.gethostname()

before_call = ContextVar[Callable[[Backend], Awaitable[None]] | None]("before_call", default=None)
"""Set by `optimize`, so that it can send its buffered results before a call by the objective."""


class Connection:
    """Makes RPCs, and tracks the lease of each trial that they open or close."""

    def __init__(self, config: ClientConfig, backend: Backend, has_connected: bool = False) -> None:
        self.config = config
        self.backend = backend
        self._stub = RetryingStub(config, has_connected)
        self.lease_manager = LeaseManager(self._stub, config)
        self._outage_tracker = OutageTracker(config.retry_seconds)
        self._warnings: set[tuple[str, str]] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the settings: a copy opens its own channels and tracks no trials."""
        return Connection, (self.config, self.backend, self._stub.has_connected)

    async def call_method(
        self,
        method: str,
        request: Request,
        deadline: float = math.inf,
        backend: Backend | None = None,
    ) -> Any:
        """Return the response to `request`. Retries stop at `deadline`, in monotonic time.

        The SDK's own background work passes `backend`, and the user's calls do not.
        """
        if backend is None:
            backend = self.backend
            if prepare_call := before_call.get():
                await prepare_call(backend)
        return await self._stub.call_method(backend, method, request, deadline)

    async def request_trials(
        self,
        study_name: str,
        *,
        count: int,
        arms: pb.ArmSubset | None,
        deadline: float,
        fixed_lease_seconds: float | None = None,
        key: str | None = None,
    ) -> pb.NextArmResponse:
        """Call `NextArm` until it returns trials or the study is finished.

        If the caller has an open trial of the study, return an empty response instead of waiting,
        which could deadlock.

        Raises:
            TimeoutError: No trial was available by `deadline`.
            WorkerStopped: The caller's trials kept failing during an outage.
        """
        delays = generate_backoff_delays()
        while True:
            request = self.build_next_arm_request(
                study_name, count=count, arms=arms, fixed_lease_seconds=fixed_lease_seconds, key=key
            )
            try:
                response: pb.NextArmResponse = await self.call_method("NextArm", request, deadline)
            except errors.Unavailable as error:
                if time.monotonic() < deadline:
                    raise
                raise TimeoutError(f"timed out waiting for a trial: {error}") from None
            if not response.wait or await self.lease_manager.caller_has_open_trial(
                self.backend, study_name
            ):
                self._track_trials(study_name, response, fixed_lease_seconds, key)
                return response
            cause: object = (
                "open trials reserve the remaining budget or cost, "
                "or the worker's arms are paused or suspended"
            )
            if response.HasField("outage"):
                cause = Outage.from_message(response.outage)
                owner = self.backend.get_lease_owner()
                self._outage_tracker.handle_wait(owner, study_name, response)
            if (remaining_seconds := deadline - time.monotonic()) <= 0:
                raise TimeoutError(
                    f"timed out waiting for a trial of study {study_name!r}: {cause}"
                )
            await self.backend.sleep(min(remaining_seconds, next(delays)))

    async def prefetch_trials(
        self, request: pb.NextArmRequest, deadline: float, backend: Backend
    ) -> pb.NextArmResponse:
        """Call `NextArm` once."""
        response: pb.NextArmResponse = await self.call_method("NextArm", request, deadline, backend)
        self._track_trials(request.study, response)
        return response

    async def report_results(
        self,
        study_name: str,
        results: Sequence[pb.Result],
        *,
        next_request: pb.NextArmRequest | None = None,
        deadline: float = math.inf,
        backend: Backend | None = None,
    ) -> pb.NextArmResponse:
        """Store `results`, and send `next_request` in the same round trip."""
        request = pb.ReportRequest(study=study_name, results=results, next=next_request)
        response: pb.ReportResponse = await self.call_method("Report", request, deadline, backend)
        self.lease_manager.untrack_trials([result.trial_id for result in results])
        owner = (backend or self.backend).get_lease_owner()
        self._outage_tracker.record_results(owner, study_name, results)
        if response.warning and (warning := (study_name, response.warning)) not in self._warnings:
            self._warnings.add(warning)
            logger.warning("Study %r: %s", *warning)
        if next_request:
            self._track_trials(study_name, response.next)
        return response.next

    def discard_result(self, trial_id: str, conflict: errors.Conflict) -> None:
        logger.warning("The result of trial %s is discarded: %s", trial_id, conflict)
        self.lease_manager.untrack_trials([trial_id])

    def close(self) -> None:
        self.lease_manager.release_trials()
        self._stub.close()

    def build_next_arm_request(
        self,
        study_name: str,
        *,
        count: int,
        arms: pb.ArmSubset | None,
        prefetch: bool = False,
        fixed_lease_seconds: float | None = None,
        key: str | None = None,
    ) -> pb.NextArmRequest:
        return build_message(
            pb.NextArmRequest,
            study=study_name,
            count=count,
            lease_seconds=(
                self.config.lease_seconds if fixed_lease_seconds is None else fixed_lease_seconds
            ),
            worker=self.config.worker or f"{_HOSTNAME}:{os.getpid()}",
            # Time-ordered ids keep the server's index of request ids compact.
            request_id=f"{time.time_ns() // 1000:014x}{os.urandom(9).hex()}",
            key=key,
            arms=arms,
            prefetch=prefetch,
        )

    def _track_trials(
        self,
        study_name: str,
        response: pb.NextArmResponse,
        fixed_lease_seconds: float | None = None,
        key: str | None = None,
    ) -> None:
        expires_at = math.inf
        if fixed_lease_seconds is not None:
            expires_at = time.monotonic() + fixed_lease_seconds
        owner = weakref.ref(self.backend.get_lease_owner())
        lease = Lease(study_name, owner, expires_at, is_shared=bool(key))
        self.lease_manager.track_trials([trial.id for trial in response.trials], lease)
