"""Assign trials to a worker, optionally after reporting its results."""

import copy
from collections.abc import Sequence, Set
from typing import override

from msgspec import Struct

from qomax_server.errors import InvalidArgument
from qomax_server.study import limits
from qomax_server.study.arm import Arm
from qomax_server.study.journal import ParamsAssigned, PullsStarted, TrialDequeued
from qomax_server.study.outages import Outage
from qomax_server.study.prefetch import MIN_DEFERRED_COUNT, should_defer_prefetch
from qomax_server.study.reporting import report_results
from qomax_server.study.requests import TrialRequest, TrialResult
from qomax_server.study.sampling import assign_params, assign_queued_proposals
from qomax_server.study.selection import ArmSelector, Selection
from qomax_server.study.settings import Direction
from qomax_server.study.transaction import Command, ReadSet, StudyTransaction
from qomax_server.study.trial import (
    STATES_WITHOUT_RESULT,
    Trial,
    format_trial_id,
    generate_trial_seeds,
)


class TrialAssignment(Struct):
    trials: list[Trial]
    arms: tuple[Arm, ...]
    is_finished: bool = False
    """If this is false and `trials` is empty, the worker should retry later."""
    outage: Outage | None = None
    """The outage that is the reason to retry later, or in which the study ended with no reward."""
    has_reward: bool = False
    target: tuple[float, Direction] | None = None
    start_within_seconds: float | None = None
    """With `target`, the limits that a worker must check between prefetched trials."""
    is_deferred: bool = False
    warning: str = ""


class ReportAndAssign(Command[TrialAssignment], frozen=True):
    """Apply `results`, then serve `request`, atomically."""

    results: Sequence[TrialResult]
    request: TrialRequest | None
    nonce: str

    @property
    @override
    def read_set(self) -> ReadSet:
        keys = self.request.idempotency_keys if self.request else ()
        return ReadSet([result.number for result in self.results], keys)

    @property
    @override
    def max_new_trial_count(self) -> int:
        return self.request.count if self.request else 0

    @override
    def apply(self, transaction: StudyTransaction) -> TrialAssignment:
        request = self.request
        subset = None
        if request:
            _validate_trial_limits(transaction, request, len(self.results))
            if request.arms is not None:
                subset = set(transaction.study.settings.get_arm_indices("arms", request.arms))
        if self.results:
            report_results(transaction, self.results)
        settings = transaction.study.settings
        if request:
            assignment = _assign_trials(transaction, request, subset, self.nonce)
            if request.is_prefetch and len(assignment.trials) > 1:
                _add_prefetch_limits(transaction, assignment)
                if request.count >= MIN_DEFERRED_COUNT:
                    transaction.study.last_prefetch_time = transaction.now
        else:
            assignment = TrialAssignment([], settings.arms)
        if settings.max_cost is not None and any(
            result.state == "completed" and result.cost is None for result in self.results
        ):
            assignment.warning = "a reward has no cost, so it does not count towards max_cost"
        return assignment


def _validate_trial_limits(
    transaction: StudyTransaction, request: TrialRequest, result_count: int
) -> None:
    if request.stored_request_id in transaction.idempotency_keys:
        return
    summary = transaction.study.summary
    count = 1 if request.is_prefetch else request.count
    open_trial_count = summary.open_trial_count - result_count + count
    if (budget := transaction.study.settings.budget) is not None:
        open_trial_count = min(open_trial_count, budget - summary.budget_used)
    if open_trial_count > limits.MAX_OPEN_TRIALS:
        raise InvalidArgument(
            f"count: {request.count:,} would raise the open trial count to {open_trial_count:,}, "
            f"above the limit of {limits.MAX_OPEN_TRIALS:,} open trials; "
            "report or release trials first"
        )
    trial_count = summary.next_number + request.count
    limits.validate_at_most(
        "count", trial_count, limits.MAX_TRIALS_PER_STUDY, "trials in one study"
    )


def _assign_trials(
    transaction: StudyTransaction, request: TrialRequest, subset: Set[int] | None, nonce: str
) -> TrialAssignment:
    study = transaction.study
    settings = study.settings
    summary = study.summary
    if (numbers := transaction.idempotency_keys.get(request.stored_request_id)) is not None:
        # A delayed duplicate of a call can arrive after its trials were withdrawn.
        trials = [transaction.trials[number] for number in numbers if number in transaction.trials]
        return TrialAssignment(trials, settings.arms)

    is_finished = summary.is_finished(settings)
    transaction.offer_arms(subset)
    selector = ArmSelector(transaction, subset)
    count = 0 if is_finished or not selector.has_capacity() else request.count
    if settings.budget is not None:
        count = min(count, settings.budget - summary.budget_used - summary.open_trial_count)

    keyed_trial = _find_keyed_trial(transaction, request)
    if keyed_trial and keyed_trial.state == "open":
        transaction.extend_lease(keyed_trial, request.lease_seconds)
        trials = [keyed_trial]
    elif count <= 0:
        is_finished_without_reward = is_finished and not summary.best_trial_id
        outage = summary.outage_state.find_outage() if is_finished_without_reward else None
        return TrialAssignment([], settings.arms, is_finished, copy.copy(outage))
    elif keyed_trial and selector.is_arm_available(keyed_trial.arm):
        _reopen_trial(transaction, keyed_trial, request)
        trials = [keyed_trial]
    elif outage := selector.find_outage(request.worker):
        has_reward = bool(summary.best_trial_id)
        if not outage.is_probe_due(
            transaction.now, use_short_interval=not (has_reward or summary.cost_used)
        ):
            return TrialAssignment(
                [], settings.arms, outage=copy.copy(outage), has_reward=has_reward
            )
        trials = _open_trials(transaction, request, selector.select_probe(outage), nonce)
    elif request.is_prefetch and should_defer_prefetch(transaction, request.count):
        return TrialAssignment([], settings.arms, is_deferred=True)
    else:
        selection = selector.select_arms(count, is_prefetch=request.is_prefetch)
        trials = _open_trials(transaction, request, selection, nonce)
    for key in request.idempotency_keys:
        transaction.save_idempotency_key(key, range(trials[0].number, trials[-1].number + 1))
    return TrialAssignment(trials, settings.arms)


def _add_prefetch_limits(transaction: StudyTransaction, assignment: TrialAssignment) -> None:
    settings = transaction.study.settings
    if settings.target is not None:
        assignment.target = settings.target, settings.direction
    if (deadline := transaction.study.summary.get_deadline(settings)) is not None:
        assignment.start_within_seconds = deadline - transaction.now


def _find_keyed_trial(transaction: StudyTransaction, request: TrialRequest) -> Trial | None:
    if (numbers := transaction.idempotency_keys.get(request.stored_key)) is None:
        return None
    trial = transaction.trials.get(numbers.start)  # A withdrawal may have removed it.
    return trial if trial and trial.state in STATES_WITHOUT_RESULT else None


def _open_trials(
    transaction: StudyTransaction, request: TrialRequest, selection: Selection, nonce: str
) -> list[Trial]:
    study = transaction.study
    arms = selection.arms
    samplers = study.policy_state.samplers
    numbers = range(study.summary.next_number, study.summary.next_number + len(arms))
    seeds = generate_trial_seeds(study.settings.seed, numbers)
    deadline = transaction.now + request.lease_seconds
    trials = [
        Trial(
            number,
            format_trial_id(number, nonce),
            arm,
            seed,
            transaction.now,
            deadline,
            request.lease_seconds,
            worker=request.worker,
            params=None if arm in samplers else "",
        )
        for number, arm, seed in zip(numbers, arms, seeds, strict=True)
    ]
    transaction.add_open_trials(trials)
    for index, params in selection.params_by_index.items():
        assign_params(transaction, [trials[index]], [params])
    if samplers:
        assign_queued_proposals(transaction, trials)
    return trials


def _reopen_trial(transaction: StudyTransaction, trial: Trial, request: TrialRequest) -> None:
    transaction.apply_record(PullsStarted([(trial.arm, 1)]))
    transaction.retract_expiry(trial)
    if trial.params:
        transaction.apply_record(ParamsAssigned(trial.arm, [trial.params]))
    queue = transaction.study.policy_state.trial_queue
    if (entry_id := queue.find_waiting_entry_id(trial.number)) is not None:
        transaction.apply_record(TrialDequeued(entry_id, trial.number))
    trial.started = transaction.now
    trial.worker = request.worker
    trial.lease_seconds = request.lease_seconds
    transaction.transition_trial(trial, "open")
