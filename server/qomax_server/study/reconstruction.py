"""Reconstruct the policy state from a study's trials, for a study whose journal was pruned.

The result has every score, pending pull and enqueued trial. Its decisions can differ from those of
a journal replay, because the trials do not show the order in which their results arrived.
"""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from qomax_server.study.journal import (
    ArmsAdded,
    ArmsSuspended,
    CostEnabled,
    JournalRecord,
    ParamsAbandoned,
    ParamsAssigned,
    PullsStarted,
    ScoresObserved,
    TrialDequeued,
    TrialEnqueued,
)
from qomax_server.study.settings import Settings
from qomax_server.study.state import StudyState
from qomax_server.study.summary import Summary
from qomax_server.study.trial import Trial
from qomax_server.study.trial_queue import MAX_ATTEMPT_COUNT


def filter_queue_records(records: Iterable[JournalRecord]) -> list[JournalRecord]:
    """Return the records that neither the trials nor the summary can replace."""
    return [record for record in records if type(record) in (TrialEnqueued, TrialDequeued)]


class Reconstruction:
    """Call `add_records` for every commit, then `add_trials` for every trial, then `finish`."""

    def __init__(self, settings: Settings, summary: Summary) -> None:
        self._summary = summary
        self._study = StudyState.create_initial(replace(settings, initial_budget=settings.budget))
        self._study.settings = settings
        self._state = self._study.policy_state
        self._held_numbers = {failure.number for failure in summary.outage_state.held_failures}
        self._running_entry_ids: set[int] = set()
        self._finished_entry_ids: set[int] = set()
        failing_arms = {outage.arm for outage in summary.outage_state.outages}
        self._disabled_arms = {
            arm
            for arm in range(len(summary.arms))
            if arm in failing_arms or not summary.is_arm_enabled(arm)
        }
        self._study.apply_record(CostEnabled(summary.is_cost_enabled))

    def add_records(self, records: Iterable[JournalRecord]) -> None:
        for record in filter_queue_records(records):
            self._study.apply_record(record)

    def add_trials(self, trials: Sequence[Trial]) -> None:
        """Add the next trials, in the order of `Summary.list_number_ranges`."""
        apply_record = self._study.apply_record
        self._add_arms(max([trial.arm + 1 for trial in trials], default=0))
        entry_id_by_number = self._state.trial_queue.id_by_trial_number
        results_by_arm: dict[int, list[Trial]] = {}
        pending_arms = []
        for trial in trials:
            is_held = trial.number in self._held_numbers
            entry_id = entry_id_by_number.get(trial.number)
            if is_held or trial.state == "open":
                pending_arms.append(trial.arm)
                if entry_id is not None:
                    self._running_entry_ids.add(entry_id)
            elif trial.state in ("completed", "failed"):
                results_by_arm.setdefault(trial.arm, []).append(trial)
                if entry_id is not None:
                    self._finished_entry_ids.add(entry_id)
            if trial.params and trial.arm in self._state.samplers:
                if trial.state == "open":
                    apply_record(ParamsAssigned(trial.arm, [trial.params]))
                elif is_held or trial.state == "expired":
                    apply_record(ParamsAbandoned(trial.arm, trial.number, trial.params, True))
        result_counts = Counter({arm: len(results) for arm, results in results_by_arm.items()})
        apply_record(PullsStarted(list((result_counts + Counter(pending_arms)).items())))
        for results in results_by_arm.values():
            apply_record(ScoresObserved.from_trials(results, self._study.settings))
        self._suspend_finished_arms()

    def finish(self) -> StudyState:
        self._add_arms(len(self._summary.arms))
        if self._disabled_arms:
            self._study.apply_record(ArmsSuspended(sorted(self._disabled_arms), []))
        queue = self._state.trial_queue
        for entry_id, entry in list(queue.entries.items()):
            entry.is_running = entry_id in self._running_entry_ids
            is_abandoned = not entry.is_running and entry.attempt_count >= MAX_ATTEMPT_COUNT
            if is_abandoned or entry_id in self._finished_entry_ids:
                del queue.entries[entry_id]
        # The next commit saves a snapshot, from which the other replicas continue.
        self._study.cost_since_snapshot = sys.maxsize
        return self._study

    def _add_arms(self, arm_count: int) -> None:
        """Arms join at their first trial, because a policy may wait for the scores of all arms."""
        if (new_count := arm_count - len(self._state.top_scores)) > 0:
            self._study.apply_record(ArmsAdded(new_count))

    def _suspend_finished_arms(self) -> None:
        """For the same reason, a disabled or exhausted arm leaves after its last result.

        The next selection resumes an exhausted arm if it should run.
        """
        pull_counts = self._state.policy.pull_counts
        all_totals = self._summary.arms
        exhausted_arms = {
            arm
            for arm, sampler in self._state.samplers.items()
            if sampler.space.dimension and not sampler.unevaluated_count
        }.intersection(self._state.policy.active_arms)
        if arms := sorted(
            arm
            for arm in self._disabled_arms | exhausted_arms
            if arm < len(pull_counts)
            and pull_counts[arm] >= all_totals[arm].completed + all_totals[arm].failed
        ):
            self._disabled_arms.difference_update(arms)
            self._study.apply_record(ArmsSuspended(arms, []))
