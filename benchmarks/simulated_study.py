"""Run one worker against the server's study layer, with no store and a simulated clock."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from qomax_server.samplers.registry import run_sampling_task
from qomax_server.study.arm import Arm
from qomax_server.study.assignment import ReportAndAssign
from qomax_server.study.prior_sources import PriorBuilder
from qomax_server.study.requests import TrialRequest, TrialResult
from qomax_server.study.sampling import AssignParams
from qomax_server.study.settings import StudySpec
from qomax_server.study.state import StudyState
from qomax_server.study.transaction import StudyTransaction

type Objective = Callable[[str, dict[str, Any]], tuple[float, float]]
"""Maps an arm and its parameters to a reward and a cost, which is also the trial's duration."""


class Result(NamedTuple):
    arm: str
    params: dict[str, Any]
    reward: float
    end_time: float


def create_study(
    spaces: Mapping[str, Mapping[str, Any]], sources: Sequence[StudyState] = (), **fields: Any
) -> StudyState:
    """Create a study from the fields of `StudySpec`, with `sources` as its prior."""
    arms = [Arm(name, space=json.dumps(space) if space else "") for name, space in spaces.items()]
    source_names = [str(index) for index in range(len(sources))]
    settings = StudySpec(arms=arms, prior=source_names, **fields).resolve_settings(default_seed=0)
    if sources:
        builder = PriorBuilder(settings)
        for name, source in zip(source_names, sources, strict=True):
            builder.add_source(name, source)
        settings = replace(settings, prior=builder.build_prior())
    return StudyState.create_initial(settings)


def run_study(study: StudyState, objective: Objective) -> list[Result]:
    """Run trials until the study finishes."""
    return list(_generate_results(StudyTransaction(study, 0.0, {}, {}), objective))


def _generate_results(transaction: StudyTransaction, objective: Objective) -> Iterator[Result]:
    request = TrialRequest()
    reports: list[TrialResult] = []
    while trials := ReportAndAssign(reports, request, "nonce").apply(transaction).trials:
        [trial] = trials
        if trial.params is None:
            progress = AssignParams([trial.id]).apply(transaction)
            results = {arm: run_sampling_task(task) for arm, task in progress.task_by_arm.items()}
            AssignParams([trial.id], results, progress.epoch).apply(transaction)
        arm = transaction.study.settings.arms[trial.arm].name
        params = json.loads(trial.params or "{}")
        reward, cost = objective(arm, params)
        transaction.now += cost
        reports = [replace(TrialResult.from_reward(trial.id, reward), cost=cost)]
        yield Result(arm, params, reward, transaction.now)
