"""Give sampled parameters to open trials.

A trial of an arm with a search space takes a queued proposal when it is opened. If there is none,
it is committed with `params` set to None. The server then runs `AssignParams` for the sampling
tasks, runs those outside any transaction, and runs `AssignParams` again with their results.
"""

from collections.abc import Iterable, Sequence
from typing import override

from msgspec import Struct

from qomax_server.policies.prng import hash_counter
from qomax_server.samplers.tasks import SamplingResult, SamplingTask
from qomax_server.study.journal import ParamsAssigned, ProposalsQueued
from qomax_server.study.state import StudyState
from qomax_server.study.transaction import Command, ReadSet, StudyTransaction
from qomax_server.study.trial import STATES_WITHOUT_RESULT, Trial, parse_trial_number


class SamplingProgress(Struct, frozen=True):
    params_by_trial_id: dict[str, str | None]
    task_by_arm: dict[int, SamplingTask]
    """Empty once every trial has its parameters."""
    epoch: int


class AssignParams(Command[SamplingProgress], frozen=True):
    """Assign the proposals in `result_by_arm`, or else queued ones, to trials that have none."""

    trial_ids: Sequence[str]
    result_by_arm: dict[int, SamplingResult] = {}  # noqa: RUF012 (msgspec copies it)
    epoch: int = -1
    """The epoch of the tasks that gave `result_by_arm`. A later one may have other spaces."""

    @property
    @override
    def read_set(self) -> ReadSet:
        return ReadSet([parse_trial_number(trial_id) for trial_id in self.trial_ids])

    @override
    def apply(self, transaction: StudyTransaction) -> SamplingProgress:
        study = transaction.study
        found = (transaction.find_trial(parse_trial_number(id_), id_) for id_ in self.trial_ids)
        trials = [trial for trial in found if trial]
        if self.epoch == study.summary.epoch:
            for arm, arm_trials in _group_unsampled_trials(trials).items():
                if result := self.result_by_arm.get(arm):
                    _apply_result(transaction, arm_trials, result)
        assign_queued_proposals(transaction, trials)
        prior = study.settings.prior
        task_by_arm = {
            arm: SamplingTask.create(
                study.settings.sampler,
                study.policy_state.samplers[arm],
                trial_count=len(arm_trials),
                seed=hash_counter(study.settings.seed, arm_trials[0].number),
                cost_limit=_get_cost_limit(study),
                prior_configurations=prior.get_configurations(arm) if prior else (),
            )
            for arm, arm_trials in _group_unsampled_trials(trials).items()
        }
        params_by_trial_id = {trial.id: trial.params for trial in trials}
        return SamplingProgress(params_by_trial_id, task_by_arm, study.summary.epoch)


def assign_queued_proposals(transaction: StudyTransaction, trials: Iterable[Trial]) -> None:
    for arm, arm_trials in _group_unsampled_trials(trials).items():
        sampler = transaction.study.policy_state.samplers[arm]
        if proposals := sampler.state.proposals:
            arm_definition = transaction.study.settings.arms[arm]
            params = arm_definition.encode_trial_params(sampler.space, proposals[: len(arm_trials)])
            assign_params(transaction, arm_trials, params)


def assign_params(
    transaction: StudyTransaction, trials: Sequence[Trial], params: Sequence[str]
) -> None:
    """Store `params` with the first `len(params)` of `trials`, which have the same arm."""
    for trial, trial_params in zip(trials, params, strict=False):
        transaction.set_trial_params(trial, trial_params)
    if open_params := [t.params for t in trials if t.params and t.state == "open"]:
        transaction.apply_record(ParamsAssigned(trials[0].arm, open_params))


def _apply_result(
    transaction: StudyTransaction, trials: Sequence[Trial], result: SamplingResult
) -> None:
    arm = trials[0].arm
    sampler = transaction.study.policy_state.samplers[arm]
    # Another replica may have assigned the same configuration during the fit.
    proposals = [
        params
        for params, is_repeat in zip(result.proposals, result.repeat_flags, strict=True)
        if is_repeat or not sampler.is_tried(params)
    ]
    params = transaction.study.settings.arms[arm].encode_trial_params(
        sampler.space, proposals[: len(trials)]
    )
    assign_params(transaction, trials, params)
    transaction.apply_record(ProposalsQueued(arm, proposals[len(trials) :], result.model_state))


def _get_cost_limit(study: StudyState) -> float | None:
    """Return the limit on the costs that the policy uses, or else their total so far."""
    settings = study.settings
    if not (study.has_cost_option and study.summary.is_cost_enabled):
        return None
    if settings.uses_reported_cost:
        return settings.max_cost or sum(totals.cost for totals in study.summary.arms)
    return settings.max_seconds or sum(totals.seconds for totals in study.summary.arms)


def _group_unsampled_trials(trials: Iterable[Trial]) -> dict[int, list[Trial]]:
    trials_by_arm: dict[int, list[Trial]] = {}
    for trial in trials:
        if trial.params is None and trial.state in STATES_WITHOUT_RESULT:
            trials_by_arm.setdefault(trial.arm, []).append(trial)
    return trials_by_arm
