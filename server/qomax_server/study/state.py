"""The in-memory state of a study. Only the policy's own state can grow with the trial count."""

from collections.abc import Iterable, Set
from typing import Self

from msgspec import Struct, field

from qomax_server.policies import PolicyStats, create_policy
from qomax_server.policies.base import LeaderChanges
from qomax_server.study.journal import ArmsAdded, JournalRecord, PolicyState, ScoresObserved
from qomax_server.study.settings import Settings
from qomax_server.study.summary import ArmTotals, Summary
from qomax_server.study.trial import Trial


class StudyState(Struct):
    settings: Settings
    """The latest settings, even during a replay."""
    summary: Summary
    policy_state: PolicyState
    sequence: int = 0
    """The sequence number of the last applied commit."""
    committed_leader: int | None = None
    committed_round_count: int = 0
    open_trials: dict[int, Trial] = field(default_factory=dict)
    """By number, a cache of open trials without parameters. Their deadlines may be outdated."""
    cost_since_snapshot: int = 0
    """The total replay cost of the records since the last snapshot."""
    last_value_count: int = 0
    """The size of `policy_state` when a commit last considered a snapshot."""
    last_prefetch_time: float = 0
    """When this replica last served a bulk for `MIN_DEFERRED_COUNT` trials or more. Not stored."""

    @classmethod
    def create_initial(cls, settings: Settings) -> Self:
        """Return the state before the first commit, from the initial arms and budget."""
        policy = create_policy(
            settings.policy,
            settings.initial_arm_count,
            seed=settings.seed,
            budget=settings.initial_budget,
            options=settings.policy_options,
        )
        arms = range(settings.initial_arm_count)
        summary = Summary(arms=[ArmTotals() for _ in arms])
        study = cls(settings, summary, PolicyState(policy, [[] for _ in arms]))
        study._create_samplers(arms)
        if prior := settings.prior:
            policy.set_prior(
                {arm: entry.log_rank for arm, entry in prior.arms.items()},
                {arm: e.log_cost for arm, e in prior.arms.items() if e.log_cost is not None},
            )
        return study

    @property
    def has_cost_option(self) -> bool:
        """Whether the policy was created to use durations or reported costs."""
        return self.settings.policy_options.get("cost") in ("time", "reported")

    def apply_record(self, record: JournalRecord) -> LeaderChanges:
        self.cost_since_snapshot += record.replay_cost
        leader_changes = record.apply(self.policy_state)
        if type(record) is ArmsAdded:
            arm_count = len(self.policy_state.top_scores)
            self._create_samplers(range(arm_count - record.count, arm_count))
        elif type(record) is ScoresObserved and record.params:
            self._observe_costs(record)
        return leader_changes

    def replay_commit(
        self, records: Iterable[JournalRecord], voided_numbers: Set[int] = frozenset()
    ) -> None:
        """Apply the records of the next stored commit."""
        self.sequence += 1
        for record in records:
            if voided_numbers and isinstance(record, ScoresObserved):
                for replacement in record.exclude_trials(voided_numbers):
                    self.apply_record(replacement)
            else:
                self.apply_record(record)

    def restore_summary(self, summary: Summary, policy_stats: PolicyStats) -> None:
        """Continue from the stored totals and counters, after a replay."""
        self.set_committed_summary(summary, policy_stats)
        self.policy_state.policy.restore_counters(policy_stats)

    def set_committed_summary(self, summary: Summary, policy_stats: PolicyStats) -> None:
        self.summary = summary
        self.committed_leader = policy_stats.leader
        self.committed_round_count = policy_stats.counters.rounds

    def find_best_trial_number(self) -> int | None:
        """Return the lowest trial number that has the best score."""
        arm_bests = [top_scores[-1] for top_scores in self.policy_state.top_scores if top_scores]
        return -max(arm_bests)[1] if arm_bests else None

    def _observe_costs(self, record: ScoresObserved) -> None:
        sampler = self.policy_state.samplers.get(record.arm)
        if sampler and self.has_cost_option:
            for params, cost in zip(record.params, record.costs, strict=True):
                sampler.observe_cost(params, cost)

    def _create_samplers(self, arm_indices: range) -> None:
        for index in arm_indices:
            if (arm := self.settings.arms[index]).space:
                sampler = arm.create_sampler()
                self.policy_state.samplers[index] = sampler
                self.policy_state.policy.set_dimension(index, sampler.space.dimension)
