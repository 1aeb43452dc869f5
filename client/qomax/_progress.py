"""The progress bar of `Study.optimize`."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

lazy from tqdm.auto import tqdm

from qomax import errors
from qomax._connection import Connection
from qomax._sync import SYNC_BACKEND, Backend, run_sync
from qomax.v1 import qomax_pb2 as pb

_REFRESH_INTERVAL_SECONDS = 0.5


class ProgressBar:
    """Shows the whole study's best reward, and its result count unless this call has a limit."""

    def __init__(
        self,
        connection: Connection,
        study: pb.Study,
        max_trial_count: float,
        get_trial_count: Callable[[], int],
    ) -> None:
        self._get_trial_count = get_trial_count
        self._connection = connection
        self._study_name = study.name
        remaining_count = study.budget - study.spent if study.HasField("budget") else math.inf
        self._counts_own_trials = max_trial_count < remaining_count
        if self._counts_own_trials:
            self._bar = tqdm(desc=study.name, unit="trial", total=math.ceil(max_trial_count))
        else:
            total = study.budget or None
            self._bar = tqdm(desc=study.name, unit="trial", total=total, initial=study.spent)
        self._stop_event = threading.Event()

    async def __aenter__(self) -> Self:
        threading.Thread(target=self._run_loop, name="qomax-progress", daemon=True).start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stop_event.set()
        try:
            await self._refresh(self._connection.backend)
        finally:
            self._bar.close()

    def _run_loop(self) -> None:
        while not self._stop_event.wait(_REFRESH_INTERVAL_SECONDS):
            run_sync(self._refresh(SYNC_BACKEND))

    async def _refresh(self, backend: Backend) -> None:
        request = pb.GetStudyRequest(study=self._study_name)
        with suppress(errors.Error):
            response = await self._connection.call_method(
                "GetStudy", request, time.monotonic() + 1, backend
            )
            study: pb.Study = response.study
            if self._counts_own_trials:
                self._bar.n = self._get_trial_count()
            else:
                self._bar.n = study.spent
                self._bar.total = study.budget or None
            self._bar.set_postfix_str(_describe_study(study))


def _describe_study(study: pb.Study) -> str:
    parts = []
    if study.HasField("best"):
        parts.append(f"best {study.best.reward:.6g} ({study.best.arm})")
    if study.HasField("max_cost"):
        parts.append(f"cost {study.cost:.4g} of {study.max_cost:g}")
    if study.finish_reason:
        parts.append(f"finished by {study.finish_reason}")
    elif study.HasField("max_seconds") and study.started:
        parts.append(f"{max(0, study.started + study.max_seconds - time.time()):.0f} s left")
    return ", ".join(parts)
