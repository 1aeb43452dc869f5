"""Renew leases, and expire the trials whose lease has ended."""

from collections.abc import Sequence
from typing import override

from qomax_server.study import limits
from qomax_server.study.outage_detection import open_expiry_outages
from qomax_server.study.requests import validate_trial_ids
from qomax_server.study.transaction import Command, ReadSet, StudyTransaction
from qomax_server.study.trial import Trial, parse_trial_number

MIN_GRACE_SECONDS = 5
MAX_GRACE_SECONDS = 60


class RenewLeases(Command[list[str]], frozen=True):
    """Extend the leases of open trials, and return the other ids."""

    trial_ids: Sequence[str]
    lease_seconds: float

    def __post_init__(self) -> None:
        limits.validate_lease(self.lease_seconds)
        validate_trial_ids(self.trial_ids)

    @property
    @override
    def read_set(self) -> ReadSet:
        return ReadSet(
            [parse_trial_number(trial_id) for trial_id in self.trial_ids], needs_deadlines=True
        )

    @override
    def apply(self, transaction: StudyTransaction) -> list[str]:
        closed_ids = []
        for trial_id in self.trial_ids:
            trial = transaction.find_trial(parse_trial_number(trial_id), trial_id)
            if trial and trial.state == "open":
                transaction.extend_lease(trial, self.lease_seconds)
            else:
                closed_ids.append(trial_id)
        return closed_ids


class ExpireLeases(Command[list[Trial]], frozen=True):
    """Expire and return the trials that are past their deadline and their grace period."""

    trial_numbers: Sequence[int]
    uptime_seconds: float
    """The time since the last outage. Workers could not renew their leases before that."""

    @property
    @override
    def read_set(self) -> ReadSet:
        return ReadSet(self.trial_numbers, needs_deadlines=True)

    @override
    def apply(self, transaction: StudyTransaction) -> list[Trial]:
        expired_trials = []
        for number in self.trial_numbers:
            trial = transaction.trials.get(number)
            if trial is None or trial.deadline is None or trial.deadline > transaction.now:
                continue
            grace_seconds = min(max(trial.lease_seconds, MIN_GRACE_SECONDS), MAX_GRACE_SECONDS)
            if self.uptime_seconds >= min(grace_seconds, transaction.now - trial.started):
                transaction.transition_trial(trial, "expired")
                transaction.cancel_pull(trial.arm, trial.number, trial.params, is_expiry=True)
                expired_trials.append(trial)
        open_expiry_outages(transaction, {trial.arm for trial in expired_trials})
        return expired_trials
