"""The timeouts of a worker that waits during an outage of the study or of its host."""

import logging
import math
import time
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

from qomax.errors import WorkerStopped
from qomax.records import Outage
from qomax.v1 import qomax_pb2 as pb

logger = logging.getLogger("qomax")

NEW_STUDY_TIMEOUT_SECONDS = 5
"""For a study with no reward, whose script is probably broken."""
NEW_WORKER_TIMEOUT_SECONDS = 30
"""For a client that has reported no reward to a study that has some."""


@dataclass
class _WaitState:
    has_failed: bool = False
    outage_start: float | None = None
    """Identifies the outage."""
    first_wait_time: float = 0


class OutageTracker:
    """Keeps one timeout per study and per thread or task, which a success resets."""

    def __init__(self, retry_seconds: float) -> None:
        self._retry_seconds = retry_seconds
        self._successful_studies: set[str] = set()
        self._states: weakref.WeakKeyDictionary[object, dict[str, _WaitState]] = (
            weakref.WeakKeyDictionary()
        )

    def record_results(self, owner: object, study_name: str, results: Iterable[pb.Result]) -> None:
        for result in results:
            if result.expected or (result.HasField("reward") and math.isfinite(result.reward)):
                self._successful_studies.add(study_name)
                self._states.get(owner, {}).pop(study_name, None)
                return
            if not (result.release or result.withdraw):
                self._get_state(owner, study_name).has_failed = True

    def handle_wait(self, owner: object, study_name: str, response: pb.NextArmResponse) -> None:
        """Log a new outage. Raise `WorkerStopped` once the timeout of a failing caller expires."""
        state = self._get_state(owner, study_name)
        outage = Outage.from_message(response.outage)
        if state.outage_start != response.outage.started:
            state.outage_start = response.outage.started
            state.first_wait_time = time.monotonic()
            logger.warning("Study %r assigns only occasional probes: %s", study_name, outage)
        if study_name in self._successful_studies:
            timeout = self._retry_seconds
        elif response.has_reward:
            timeout = NEW_WORKER_TIMEOUT_SECONDS
        else:
            timeout = NEW_STUDY_TIMEOUT_SECONDS
        if state.has_failed and time.monotonic() - state.first_wait_time >= timeout:
            del self._states[owner][study_name]
            raise WorkerStopped(
                f"qomax stopped this worker after {timeout:g} s without a reward: {outage}"
            )

    def _get_state(self, owner: object, study_name: str) -> _WaitState:
        return self._states.setdefault(owner, {}).setdefault(study_name, _WaitState())
