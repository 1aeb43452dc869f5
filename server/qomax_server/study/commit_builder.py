"""The study-wide part of a transaction: journal records, settings, limits, bests and events."""

import math

from qomax_server.policies import FAILED_SCORE, PolicyStats
from qomax_server.study.events import Event, EventKind
from qomax_server.study.journal import (
    ArmsAdded,
    ArmsSuspended,
    CostEnabled,
    JournalRecord,
    ScoresObserved,
    SpaceChanged,
    TrialsImported,
)
from qomax_server.study.outages import Outage
from qomax_server.study.settings import Settings
from qomax_server.study.state import StudyState
from qomax_server.study.summary import ArmTotals
from qomax_server.study.trial import Trial, parse_trial_number
from qomax_server.study.write_set import Commit

MIN_SNAPSHOT_INTERVAL = 1000
"""In units of replay cost."""
MAX_INLINE_ARM_COUNT = 32
"""A study with more arms stores their totals in an arm table, and its commits only the changes."""


class CommitBuilder:
    def __init__(self, study: StudyState, now: float) -> None:
        self.study = study
        self.now = now
        self._records: list[JournalRecord] = []
        self._events: list[Event] = []
        self._leader = study.committed_leader
        self._initial_settings = study.settings
        self._summary_dirty = False
        self._changes_all_arms = False
        self._starts_epoch = False
        self.check_limits()

    @property
    def starts_epoch(self) -> bool:
        """Whether the policy state is now invalid, and must be rebuilt after the commit."""
        return self._starts_epoch

    def apply_record(self, record: JournalRecord) -> None:
        """Apply `record` to the policy state and the arm totals, and append it to the journal."""
        leader_changes = self.study.apply_record(record)
        self._records.append(record)
        if type(record) is ScoresObserved:
            self._update_arm_best(record.arm)
        elif type(record) is ArmsAdded:
            self.study.summary.arms += [ArmTotals() for _ in range(record.count)]
            self._changes_all_arms = True
        elif type(record) is ArmsSuspended:
            # A resumed arm consumes its queued scores, which can change its QoMax.
            self.study.summary.changed_arms.update(record.resumed_arms)
        elif type(record) in (SpaceChanged, TrialsImported):
            self._starts_epoch = True
        for leader in leader_changes:
            self._update_leader(leader)

    def update_settings(self, settings: Settings) -> None:
        if settings != self.study.settings:
            summary = self.study.summary
            if (name := summary.latched_limit) and (
                getattr(settings, name) != getattr(self.study.settings, name)
            ):
                summary.latched_limit = None
            self.study.settings = settings
            self._summary_dirty = True
            self.check_limits()

    def check_limits(self) -> None:
        """Latch a limit that is now reached, and tell the policy which limit is the closest."""
        settings = self.study.settings
        summary = self.study.summary
        if summary.first_trial_time is None or summary.is_stale or summary.is_finished(settings):
            return
        elapsed_seconds = self.now - summary.first_trial_time
        if (deadline := summary.get_deadline(settings)) is not None and self.now >= deadline:
            summary.latched_limit = "max_seconds"
        elif summary.stale_result_count >= (settings.max_trials_without_improvement or math.inf):
            summary.latched_limit = "max_trials_without_improvement"
        self._summary_dirty |= summary.latched_limit is not None
        is_cost_enabled = True
        # A limit that was removed still chose the policy's `cost` option.
        if settings.budget and settings.has_had_cost_limit:
            is_cost_enabled = summary.budget_used / settings.budget <= max(
                elapsed_seconds / (settings.max_seconds or math.inf),
                summary.cost_used / (settings.max_cost or math.inf),
            )
        if is_cost_enabled != summary.is_cost_enabled:
            summary.is_cost_enabled = is_cost_enabled
            self.apply_record(CostEnabled(is_cost_enabled))

    def update_best_trial(self, trial: Trial, reward: float) -> None:
        """Make `trial` the best trial if `reward` is better than the best so far.

        Among equal rewards, the lowest trial number is the best, as in `list_best_numbers`.
        """
        summary = self.study.summary
        if (score := self.study.settings.sign * reward) > summary.best_score:
            summary.best_score = score
            summary.best_trial_id = trial.id
            summary.budget_used_at_best = summary.budget_used
            self._emit_event("best", trial.arm, trial.id, reward)
        elif score == summary.best_score and trial.number < parse_trial_number(
            summary.best_trial_id
        ):
            summary.best_trial_id = trial.id

    def emit_outage_event(self, kind: EventKind, outage: Outage) -> None:
        self._emit_event(kind, outage.arm, host=outage.host, reason=outage.reason)

    def _refresh_bests(self, best_trial: Trial | None) -> None:
        """Update the bests and the leader after a rebuild."""
        summary = self.study.summary
        for arm in range(len(summary.arms)):
            self._update_arm_best(arm)
        if best_trial is None or best_trial.id != summary.best_trial_id:
            summary.best_score = FAILED_SCORE
            summary.best_trial_id = ""
        if best_trial is not None and best_trial.reward is not None:
            self.update_best_trial(best_trial, best_trial.reward)
        self._update_leader(self.study.policy_state.policy.leader)
        summary.is_stale = False
        self._summary_dirty = self._changes_all_arms = True
        self.check_limits()

    def _build_commit(self) -> Commit | None:
        if not (self._records or self._starts_epoch or self._summary_dirty):
            return None
        study = self.study
        summary = study.summary
        stats = study.policy_state.policy.get_stats()
        has_new_arm_table = self._advance_arm_table(stats)
        has_new_settings = study.settings is not self._initial_settings
        summary.settings_version += has_new_settings
        study.sequence += 1
        study.set_committed_summary(summary, stats)
        finish_reason = summary.get_finish_reason(study.settings)
        if finish_reason and not summary.finished_event_emitted:
            self._emit_event("finished", reason=finish_reason)
        summary.finished_event_emitted = finish_reason is not None
        snapshot = None
        if self._starts_epoch:
            summary.epoch += 1
            summary.is_stale = True
        elif self._is_snapshot_due(stats):
            snapshot = study.policy_state
            study.cost_since_snapshot = 0
        return Commit(
            sequence=study.sequence,
            time=self.now,
            records=self._records,
            events=self._events,
            summary=summary,
            policy_stats=stats,
            has_new_arm_table=has_new_arm_table,
            deadline=summary.get_deadline(study.settings),
            settings=study.settings if has_new_settings else None,
            snapshot=snapshot,
        )

    def _advance_arm_table(self, stats: PolicyStats) -> bool:
        """Start a new version of the arm table if one is due, and return whether it was."""
        summary = self.study.summary
        if len(summary.arms) <= MAX_INLINE_ARM_COUNT:
            summary.changed_arms.clear()
            return False
        is_due = (
            self._changes_all_arms
            or not summary.arm_table_version
            # Only a new round changes the duels, or the QoMax of an arm that has no new score.
            or stats.counters.rounds != self.study.committed_round_count
            # This bound minimizes the cost of the changes plus the amortized cost of the table.
            or len(summary.changed_arms) ** 2 > 2 * len(summary.arms)
        )
        if is_due:
            summary.arm_table_version += 1
            summary.changed_arms.clear()
        return is_due

    def _is_snapshot_due(self, stats: PolicyStats) -> bool:
        """The interval grows with the state's size, so the snapshot cost per trial is constant."""
        study = self.study
        # Measuring the size takes a pass over the samplers, so the last measurement is tried first.
        if study.cost_since_snapshot < max(MIN_SNAPSHOT_INTERVAL, study.last_value_count / 4):
            return False
        study.last_value_count = (
            len(study.summary.arms)
            + stats.stored_value_count
            + stats.queued_value_count
            + sum([sampler.value_count for sampler in study.policy_state.samplers.values()])
        )
        return study.cost_since_snapshot >= study.last_value_count / 4

    def _edit_totals(self, arm: int) -> ArmTotals:
        """Return the totals of `arm`, and mark them for writing. Every change must use this."""
        summary = self.study.summary
        summary.changed_arms.add(arm)
        return summary.arms[arm]

    def _update_arm_best(self, arm: int) -> None:
        top_scores = self.study.policy_state.top_scores[arm]
        self._edit_totals(arm).best_score = top_scores[-1][0] if top_scores else None

    def _update_leader(self, leader: int | None) -> None:
        if leader is not None and leader != self._leader:
            self._leader = leader
            self._emit_event("leader", leader)

    def _emit_event(
        self,
        kind: EventKind,
        arm: int | None = None,
        trial_id: str = "",
        reward: float | None = None,
        host: str | None = None,
        reason: str = "",
    ) -> None:
        summary = self.study.summary
        summary.event_count += 1
        self._events.append(
            Event(
                summary.event_count,
                kind,
                self.now,
                summary.next_number,
                arm,
                trial_id,
                reward,
                host,
                reason,
            )
        )
