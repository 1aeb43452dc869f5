"""A reference model of a study's specified behaviour, independent of stores and policies."""

import json
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from qomax_server.errors import Conflict, InvalidArgument, NotFound

RESULT_STATES = "completed", "failed"
STUDY_SCOPE = None, None
DAY_SECONDS = 24 * 3600


class OutageDecision(NamedTuple):
    """What the server decided in one command. A scope is an arm name and a host, or None."""

    scopes_before: set[tuple[str | None, str | None]]
    scopes_after: set[tuple[str | None, str | None]]
    voided_numbers: list[int]
    removed_ids: list[str]
    held_numbers: list[int]


@dataclass
class ModelTrial:
    arm: str
    state: str
    reward: float | None = None
    deadline: float | None = None
    is_imported: bool = False
    host: str = ""
    params: str | None = ""
    is_expected: bool = False
    is_voided_by_outage: bool = False
    cost: float | None = None
    is_withdrawn: bool = False

    def is_in_scope(self, scopes):
        return not scopes.isdisjoint([STUDY_SCOPE, (self.arm, None), (None, self.host)])


def parse_number(trial_id):
    return int(trial_id.partition("-")[0])


def fits_space(params, space):
    """Return whether `params` has a valid value for exactly the parameters of `space`."""
    return params.keys() == space.keys() and all(
        params[name] in definition["choices"]
        if definition["type"] == "categorical"
        else type(params[name]).__name__ == definition["type"]
        and definition["low"] <= params[name] <= definition["high"]
        for name, definition in space.items()
    )


class StudyModel:
    """It does not predict outages or sampled values, but validates those that the server chose."""

    def __init__(self, space_by_arm, budget, sign):
        self.sign = sign
        self.arms = list(space_by_arm)
        self.space_history_by_arm = {arm: [space] for arm, space in space_by_arm.items()}
        self.enqueued_spaces = {}
        """By arm and value of `x`, the space at the time of enqueuing."""
        self.unchecked_trials = []
        self.outage_scopes = set()
        self.paused_arms = set()
        self.budget = budget
        self.now = 1000.0
        self.trials = {}
        self.limits = {}
        """The limits other than the budget, by name."""
        self.first_trial_time = None
        self.cost_used = 0
        self.best_id = None
        self.budget_used_at_best = 0
        self.has_stagnated = False
        self.held_trials = []
        self.numbers_by_request_id = {}
        self.time_by_request_id = {}
        self.id_by_key = {}
        self.time_by_update_id = {}
        self.imported_trial_by_source_id = {}

    def count_trials(self, *states, arm=None):
        return sum(
            trial.state in states and arm in (None, trial.arm) for trial in self.trials.values()
        )

    @property
    def budget_used(self):
        return sum(
            trial.state in RESULT_STATES and not trial.is_imported for trial in self.trials.values()
        )

    @property
    def is_finished(self):
        limits = self.limits
        elapsed = 0 if self.first_trial_time is None else self.now - self.first_trial_time
        target = limits.get("target")
        return (
            self.has_stagnated
            or self.budget_used >= (self.budget or math.inf)
            or self.cost_used >= (limits.get("max_cost") or math.inf)
            or elapsed >= (limits.get("max_seconds") or math.inf)
            or (target is not None and self.get_score(self.best_id) >= self.sign * target)
        )

    def get_trial(self, trial_id):
        if trial_id not in self.trials:
            raise NotFound
        return self.trials[trial_id]

    def get_score(self, trial_id):
        trial = self.trials.get(trial_id)
        return self.sign * trial.reward if trial and trial.state == "completed" else -math.inf

    def check_stagnation(self):
        limit = self.limits.get("max_trials_without_improvement") or math.inf
        if not self.is_finished:
            held_count = sum(trial.state == "failed" for trial in self.held_trials)
            self.has_stagnated = self.budget_used - self.budget_used_at_best - held_count >= limit

    def refresh_best(self):
        """After a void or an import, ties go to the lowest trial number."""
        ids = [trial_id for trial_id, trial in self.trials.items() if trial.state == "completed"]
        best_id = max(ids, key=lambda id_: (self.get_score(id_), -parse_number(id_)), default=None)
        if best_id not in (None, self.best_id):
            self.budget_used_at_best = self.budget_used
        self.best_id = best_id
        self.check_stagnation()

    def void_trial(self, trial):
        is_counted = trial.state in RESULT_STATES and not trial.is_imported
        trial.state = "voided"
        if is_counted:
            best_trial = self.trials.get(self.best_id)
            trials = [
                other for other in self.trials.values() if other is trial or other is best_trial
            ]
            precedes_best = len(trials) == 2 and trials[0] is trial and not best_trial.is_imported
            count_at_best = max(0, self.budget_used_at_best - precedes_best)
            self.budget_used_at_best = min(count_at_best, self.budget_used)
            self.has_stagnated &= precedes_best

    def forget_old_requests(self):
        open_numbers = {parse_number(i) for i, t in self.trials.items() if t.state == "open"}
        self.numbers_by_request_id = {
            request_id: numbers
            for request_id, numbers in self.numbers_by_request_id.items()
            if self.time_by_request_id[request_id] + DAY_SECONDS > self.now
            or open_numbers.intersection(numbers)
        }
        self.time_by_update_id = {
            request_id: time
            for request_id, time in self.time_by_update_id.items()
            if time + 30 * DAY_SECONDS > self.now
        }

    def request_trials(self, request, assigned):
        """Return the expected trial ids. `assigned` has each trial's id, arm and params."""
        if numbers := self.numbers_by_request_id.get(request.request_id):
            return sorted((i for i in self.trials if parse_number(i) in numbers), key=parse_number)
        capacity = 0 if self.paused_arms >= set(self.arms) or self.is_finished else request.count
        if self.limits.get("max_cost") and self.count_trials("open") and not assigned:
            capacity = 0  # The open trials may reserve the remaining cost.
        if self.budget is not None:
            capacity = max(
                0, min(capacity, self.budget - self.budget_used - self.count_trials("open"))
            )
        host = request.worker.partition(":")[0]
        keyed_trial = self.trials.get(self.id_by_key.get(request.key))
        is_unfinished = keyed_trial and keyed_trial.state in ("released", "expired")
        can_reopen = is_unfinished and capacity and keyed_trial.arm not in self.paused_arms
        if (keyed_trial and keyed_trial.state == "open") or can_reopen:
            trial_ids = [self.id_by_key[request.key]]
            if keyed_trial.state != "open":
                keyed_trial.host = host
            keyed_trial.state = "open"
        else:
            if self.outage_scopes & {STUDY_SCOPE, (None, host)}:
                assert len(assigned) <= min(capacity, 1)
            elif request.is_prefetch or self.limits.get("max_cost"):
                assert min(capacity, 1) <= len(assigned) <= capacity
            else:
                assert len(assigned) == capacity
            for trial_id, arm, params in assigned:
                assert trial_id not in self.trials
                assert arm not in self.paused_arms
                self.trials[trial_id] = trial = ModelTrial(arm, "open", host=host, params=params)
                self.first_trial_time = self.first_trial_time or self.now
                self.unchecked_trials.append((trial, len(self.get_space_history(arm)) - 1))
            trial_ids = [trial_id for trial_id, _, _ in assigned]
        self.renew_leases(trial_ids, request.lease_seconds)
        if trial_ids and request.request_id:
            self.numbers_by_request_id[request.request_id] = list(map(parse_number, trial_ids))
            self.time_by_request_id[request.request_id] = self.now
        if trial_ids and request.key:
            [self.id_by_key[request.key]] = trial_ids
        return trial_ids

    def get_space_history(self, arm):
        return self.space_history_by_arm.setdefault(arm, [{}])

    def check_new_params(self):
        """Check the trials of a group of calls, whose space may change before they are sampled."""
        for trial, first_index in self.unchecked_trials:
            params = json.loads(trial.params or "{}")
            spaces = self.get_space_history(trial.arm)[first_index:]
            for (arm, value), space in self.enqueued_spaces.items():
                if arm == trial.arm and value in (None, params.get("x")):
                    spaces.append(space)
            assert any(fits_space(params, space) for space in spaces), (trial, spaces)
        self.unchecked_trials = []

    def enqueue_trial(self, arm, value):
        """Enqueue `{"x": value}`, or `{}` if `value` is None. Return whether it is new."""
        if (arm, value) in self.enqueued_spaces:
            return False
        space = self.get_space_history(arm)[-1]
        if value is not None and not (space and space["x"]["low"] <= value <= space["x"]["high"]):
            raise InvalidArgument
        self.enqueued_spaces[arm, value] = space
        return True

    def apply_outage_decision(self, decision, reported_ids=()):
        """Void the failures that the server voided, which must be in the scope of an outage."""
        assert decision.scopes_before == self.outage_scopes
        self.outage_scopes = decision.scopes_after
        id_by_number = {parse_number(trial_id): trial_id for trial_id in self.trials}
        self.held_trials = [self.trials[id_by_number[n]] for n in decision.held_numbers]
        for number in decision.voided_numbers:
            trial = self.trials[id_by_number[number]]
            assert trial.state == "failed"
            assert not trial.is_expected
            assert not trial.is_imported
            assert trial.is_in_scope(decision.scopes_before | decision.scopes_after)
            self.void_trial(trial)
            trial.is_voided_by_outage = True
        for trial in map(self.trials.get, reported_ids):
            if trial.state == "failed" and not trial.is_expected:
                assert not trial.is_in_scope(decision.scopes_before)
        for trial_id in sorted(decision.removed_ids, key=parse_number, reverse=True):
            assert trial_id in reported_ids
            assert self.trials.pop(trial_id).is_withdrawn
            later_ids = [i for i in self.trials if parse_number(i) > parse_number(trial_id)]
            assert all(self.trials[later_id].is_imported for later_id in later_ids)
        self.check_stagnation()

    def report_results(self, results):
        """Return the ids of the trials that `results` close."""
        closed_trials = {}
        for result in results:
            if result.is_withdrawal and result.trial_id not in self.trials:
                continue
            trial = closed_trials.get(result.trial_id) or self.get_trial(result.trial_id)
            if result.state == "released" and trial.state != "open":
                continue
            if trial.state in ("open", "released", "expired"):
                closed_trials[result.trial_id] = replace(
                    trial,
                    state=result.state,
                    reward=result.reward,
                    deadline=None,
                    is_expected=result.is_expected,
                    cost=result.cost,
                    is_withdrawn=result.is_withdrawal,
                )
            elif trial.reward != result.reward:
                raise Conflict
        for trial_id, trial in closed_trials.items():
            self.trials[trial_id] = trial
            self.cost_used += trial.cost or 0
            if self.get_score(trial_id) > self.get_score(self.best_id):
                self.best_id = trial_id
                self.budget_used_at_best = self.budget_used
            elif self.best_id and self.get_score(trial_id) == self.get_score(self.best_id):
                self.best_id = min(trial_id, self.best_id, key=parse_number)
        return list(closed_trials)

    def renew_leases(self, trial_ids, lease_seconds):
        closed_ids = []
        for trial_id in trial_ids:
            if (trial := self.trials.get(trial_id)) and trial.state == "open":
                trial.deadline = max(trial.deadline or 0, self.now + lease_seconds)
            else:
                closed_ids.append(trial_id)
        return closed_ids

    def expire_leases(self):
        for trial in self.trials.values():
            if trial.state == "open" and trial.deadline <= self.now:
                trial.state = "expired"
                trial.deadline = None

    def void_trials(self, trial_ids):
        trials = list(map(self.get_trial, trial_ids))
        if any(trial.state == "open" for trial in trials):
            raise InvalidArgument
        if trials := [trial for trial in trials if trial.state != "voided"]:
            for trial in trials:
                self.void_trial(trial)
            self.refresh_best()

    def update_limit(self, name, value):
        if name == "max_trials_without_improvement" and value != self.limits.get(name):
            self.has_stagnated = False
        self.limits[name] = value
        self.check_stagnation()

    def update_study(self, request_id, add_arms, pause_arms, resume_arms, budget):
        if request_id in self.time_by_update_id:
            return
        arms = self.arms + [arm for arm in add_arms if arm not in self.arms]
        if not {*pause_arms, *resume_arms} <= set(arms):
            raise InvalidArgument
        self.arms = arms
        self.paused_arms = (self.paused_arms | set(pause_arms)) - set(resume_arms)
        self.budget = budget or self.budget
        if request_id:
            self.time_by_update_id[request_id] = self.now
        self.check_stagnation()

    def import_trials(self, records):
        """Return the added trials. The server generates their ids, so the caller registers them."""
        if any(record.arm not in self.arms for record in records):
            raise InvalidArgument
        added_trials = []
        for record in records:
            previous = self.imported_trial_by_source_id.get(record.id)
            if record.id not in self.trials and (not previous or previous.state == "voided"):
                state = "failed" if record.reward is None else "completed"
                trial = ModelTrial(
                    record.arm, state, record.reward, is_imported=True, params=record.params
                )
                self.imported_trial_by_source_id[record.id] = trial
                added_trials.append(trial)
        return added_trials
