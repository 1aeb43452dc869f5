"""The part of a transaction that changes the states of trials, and counts those changes."""

from collections import Counter
from collections.abc import Sequence

from qomax_server.errors import NotFound
from qomax_server.study.commit_builder import CommitBuilder
from qomax_server.study.journal import (
    FailureRetracted,
    ParamsAbandoned,
    PullsCancelled,
    TrialRequeued,
)
from qomax_server.study.limits import MAX_TRIALS_PER_STUDY, quote
from qomax_server.study.state import StudyState
from qomax_server.study.trial import Trial, TrialState, parse_trial_number


class TrialWriter(CommitBuilder):
    def __init__(self, study: StudyState, now: float, trials: dict[int, Trial]) -> None:
        super().__init__(study, now)
        self.trials = trials
        """By number: the trials of the read set, and those opened in this transaction."""
        self._opened_trials: list[Trial] = []
        self._leased_trials: dict[int, Trial] = {}
        self._sampled_trials: list[Trial] = []
        self._closed_trials: dict[int, Trial] = {}
        self._voided_numbers: list[int] = []
        self._initial_next_number = self._first_new_number = study.summary.next_number

    def find_trial(self, number: int, trial_id: str) -> Trial | None:
        trial = self.trials.get(number)
        return trial if trial is not None and trial.id == trial_id else None

    def get_trial(self, number: int, trial_id: str) -> Trial:
        if (trial := self.find_trial(number, trial_id)) is None:
            raise NotFound(f"trial_id: this study has no trial {quote(trial_id)}")
        return trial

    def add_open_trials(self, trials: Sequence[Trial]) -> None:
        """Add new trials, whose numbers continue from `summary.next_number`."""
        summary = self.study.summary
        if summary.first_trial_time is None:
            summary.first_trial_time = self.now
        summary.next_number += len(trials)
        summary.open_trial_count += len(trials)
        for arm, count in Counter([trial.arm for trial in trials]).items():
            totals = self._edit_totals(arm)
            totals.open += count
            totals.opened += count
        self.trials |= {trial.number: trial for trial in trials}
        self._opened_trials += trials

    def remove_latest_trial(self, trial: Trial) -> None:
        """Delete an open trial whose number is `summary.next_number - 1`, which is then reused."""
        summary = self.study.summary
        summary.next_number -= 1
        summary.open_trial_count -= 1
        self._edit_totals(trial.arm).open -= 1
        self._first_new_number = min(self._first_new_number, trial.number)
        del self.trials[trial.number]
        self.study.open_trials.pop(trial.number, None)
        self._leased_trials.pop(trial.number, None)
        if self._opened_trials:
            self._opened_trials.pop()

    def set_trial_params(self, trial: Trial, params: str) -> None:
        trial.params = params
        if trial.state == "open":
            trial.started = self.now  # The duration excludes the sampler's time.
        summary = self.study.summary
        summary.max_text_length = max(summary.max_text_length, len(params))
        if trial.number < self._first_new_number:
            self._sampled_trials.append(trial)

    def cancel_pull(
        self, arm: int, trial_number: int, params: str | None, *, is_expiry: bool = False
    ) -> None:
        """Tell the policy, the queue and the sampler that a trial gives no result.

        The sampler counts an expiry as a failure: the configuration may have crashed its worker.
        """
        self.apply_record(PullsCancelled(arm, 1))
        if trial_number in self.study.policy_state.trial_queue.id_by_trial_number:
            self.apply_record(TrialRequeued(trial_number))
        if params:
            self.apply_record(ParamsAbandoned(arm, trial_number, params, is_failure=is_expiry))

    def retract_expiry(self, trial: Trial) -> None:
        """Undo the sampler's failure for an expired trial that is reopened or reported late."""
        if trial.state == "expired" and trial.params:
            self.apply_record(FailureRetracted(trial.arm, trial.number, trial.params))

    def void_unobserved_failure(self, arm: int, trial_number: int, params: str | None = "") -> None:
        """Void a failed trial that the policy has not observed, which needs no rebuild."""
        if trial := self.trials.get(trial_number):
            trial.state = "voided"
        self._count_void(arm, trial_number, "failed")
        self.cancel_pull(arm, trial_number, params)

    def extend_lease(self, trial: Trial, lease_seconds: float) -> None:
        """Set the deadline of an open trial to `lease_seconds` from now, unless that is earlier."""
        if trial.deadline is None or trial.deadline < self.now + lease_seconds:
            trial.deadline = self.now + lease_seconds
            self._leased_trials[trial.number] = trial

    def transition_trial(
        self, trial: Trial, state: TrialState, seconds: float | None = None
    ) -> None:
        """Move `trial` to `state`, and update the counters. Set a result's fields first.

        `seconds` is the duration that the worker measured.
        """
        summary = self.study.summary
        totals = self._edit_totals(trial.arm)
        previous_state = trial.state
        trial.state = state
        if state == "voided":
            self._count_void(trial.arm, trial.number, previous_state)
            self._starts_epoch = True
            if trial.params and previous_state in ("failed", "expired"):
                # Only the rebuild applies it, because the policy state is now invalid.
                self._records.append(FailureRetracted(trial.arm, trial.number, trial.params))
            return
        if state == "open":
            summary.open_trial_count += 1
            totals.open += 1
            totals.opened += 1
            self._closed_trials.pop(trial.number, None)
            self.extend_lease(trial, trial.lease_seconds)
            return

        self._summary_dirty = True
        trial.finished = self.now if seconds is None else min(trial.started + seconds, self.now)
        trial.deadline = None
        self._closed_trials[trial.number] = trial
        if previous_state == "open":
            summary.open_trial_count -= 1
            totals.open -= 1
            if totals.open_probe_number == trial.number:
                totals.open_probe_number = None
        if state == "released":
            totals.released += 1
        elif state == "expired":
            totals.expired += 1
            # Trials that were open concurrently may share a cause, so they count as one expiry.
            if not totals.consecutive_expiry_count or trial.number >= totals.next_number_at_expiry:
                totals.consecutive_expiry_count += 1
                totals.next_number_at_expiry = summary.next_number
        else:
            totals.add_result(trial)
            totals.consecutive_expiry_count = 0
            summary.budget_used += 1
            if trial.cost:
                summary.cost_used += trial.cost
            if trial.reason or trial.metadata:
                summary.max_text_length = max(summary.max_text_length, trial.text_length)

    def _count_void(self, arm: int, trial_number: int, previous_state: TrialState) -> None:
        summary = self.study.summary
        totals = self._edit_totals(arm)
        if previous_state == "completed":
            totals.completed -= 1
            totals.voided_completed += 1
        elif previous_state == "failed":
            totals.failed -= 1
            totals.voided_failed += 1
        is_imported = trial_number >= MAX_TRIALS_PER_STUDY
        if previous_state in ("completed", "failed") and not is_imported:
            summary.budget_used -= 1
            precedes_best = (
                trial_number < parse_trial_number(summary.best_trial_id) < MAX_TRIALS_PER_STUDY
            )
            count_at_best = max(0, summary.budget_used_at_best - precedes_best)
            summary.budget_used_at_best = min(count_at_best, summary.budget_used)
            if summary.latched_limit == "max_trials_without_improvement" and not precedes_best:
                summary.latched_limit = None
        totals.voided += 1
        self._voided_numbers.append(trial_number)

    def _update_trial_cache(self) -> None:
        open_trials = self.study.open_trials
        for number, trial in self.trials.items():
            if trial.state == "open" and trial.params == "":
                open_trials[number] = trial
            else:
                open_trials.pop(number, None)
