"""Runs study commands without a server or a store, on a simulated clock."""

import math

from qomax_server.study.arm import Arm
from qomax_server.study.assignment import ReportAndAssign
from qomax_server.study.leases import ExpireLeases
from qomax_server.study.requests import TrialRequest, TrialResult
from qomax_server.study.settings import StudySpec
from qomax_server.study.state import StudyState
from qomax_server.study.transaction import StudyTransaction


def create_spec(arms="ab", **settings):
    return StudySpec(arms=[Arm(arm) if isinstance(arm, str) else arm for arm in arms], **settings)


class StudyHarness:
    """Applies every command to one long transaction."""

    def __init__(self, arms="ab", **settings):
        self.study = StudyState.create_initial(create_spec(arms, **settings).resolve_settings(0))
        self.transaction = StudyTransaction(self.study, 0.0, {}, {})
        self.summary = self.study.summary
        self.policy = self.study.policy_state.policy

    def apply(self, command):
        return command.apply(self.transaction)

    def request_trials(self, count=1, **fields):
        request = TrialRequest(count, **{"lease_seconds": 10} | fields)
        return self.apply(ReportAndAssign([], request, "nonce"))

    def request_trial(self, **fields):
        [trial] = self.request_trials(**fields).trials
        return trial

    def report_results(self, *results):
        self.apply(ReportAndAssign(results, None, "nonce"))

    def report_reward(self, trial, reward, cost=None):
        result = TrialResult.from_reward(trial.id, reward)
        result.cost = cost
        self.report_results(result)

    def get_finish_reason(self):
        return self.summary.get_finish_reason(self.study.settings)

    def release_trial(self, trial):
        self.report_results(TrialResult.from_release(trial.id))

    def advance_clock(self, seconds, uptime_seconds=math.inf):
        """Advance the clock, and return the trials that expire."""
        self.transaction.now += seconds
        self.transaction.check_limits()
        return self.apply(ExpireLeases(list(self.transaction.trials), uptime_seconds))

    def commit_events(self):
        events = self.transaction.prepare_commit().commit.events
        return [(event.kind, event.reward) for event in events]
