"""Run samplers in threads, between transactions, for the trials that await parameters."""

import asyncio
import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from msgspec import Struct
from msgspec.structs import replace

from qomax_server.samplers.registry import run_sampling_task
from qomax_server.samplers.tasks import SamplingResult, SamplingTask
from qomax_server.service.commit_loop import CommitLoop
from qomax_server.study.sampling import AssignParams

logger = logging.getLogger("qomax")

_executor = ThreadPoolExecutor(thread_name_prefix="qomax-sampler")
"""Separate from the default executor, so that loading a study does not queue behind model fits."""

type ParamsByTrialId = dict[str, str | None]


class _Group(Struct):
    """The trials of one study that share a model fit."""

    trial_ids: dict[str, None]
    task: asyncio.Task[ParamsByTrialId]
    has_started: bool = False


class SamplingScheduler:
    """Fits one model at a time per study, so that each fit accounts for the previous proposals."""

    def __init__(self, commit_loop: CommitLoop) -> None:
        self._commit_loop = commit_loop
        self._last_group_by_study: dict[str, _Group] = {}

    async def sample_params(self, study_name: str, trial_ids: Iterable[str]) -> ParamsByTrialId:
        """Return the trials' parameters once they are durable. Deleted trials are omitted."""
        group = self._last_group_by_study.get(study_name)
        if group is None or group.has_started:
            task = asyncio.create_task(self._run_group(study_name, previous_group=group))
            group = self._last_group_by_study[study_name] = _Group({}, task)
        group.trial_ids |= dict.fromkeys(trial_ids)
        return await asyncio.shield(group.task)

    async def _run_group(self, study_name: str, previous_group: _Group | None) -> ParamsByTrialId:
        if previous_group:
            await asyncio.wait([previous_group.task])
        group = self._last_group_by_study[study_name]
        group.has_started = True
        command = AssignParams(list(group.trial_ids))
        try:
            while (progress := await self._commit_loop.submit(study_name, command)).task_by_arm:
                future = _executor.submit(_run_tasks, progress.task_by_arm)
                result_by_arm = await asyncio.wrap_future(future)
                command = AssignParams(command.trial_ids, result_by_arm, progress.epoch)
            return progress.params_by_trial_id
        finally:
            if self._last_group_by_study[study_name] is group:
                del self._last_group_by_study[study_name]


def _run_tasks(task_by_arm: dict[int, SamplingTask]) -> dict[int, SamplingResult]:
    result_by_arm = {}
    for arm, task in task_by_arm.items():
        try:
            result_by_arm[arm] = run_sampling_task(task)
        except Exception:  # A numerical failure must not stop an unattended study.
            logger.exception("The %s sampler failed; sampling uniformly", task.sampler_name)
            result_by_arm[arm] = run_sampling_task(replace(task, sampler_name="random"))
    return result_by_arm
