"""The policy interface, and the state and accounting that all policies share."""

from bisect import insort
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Protocol, final

from msgspec import Struct, field

from qomax_server.errors import InvalidArgument
from qomax_server.policies.allocation import ArmAllocation, allocate_by_stride
from qomax_server.policies.prng import hash_counter
from qomax_server.policies.scores import TopScores
from qomax_server.policies.tail_weights import compute_subset_weights

_MAX_LEADER_CHANGES = 1000

type LeaderChanges = Sequence[int]
"""The arms that became the leader during one call, in order."""


def require_budget(budget: int | None) -> int:
    """Return `budget`, or raise `InvalidArgument` if it is not a positive number."""
    if budget is None or budget < 1:
        raise InvalidArgument(f"budget: this policy requires a budget of 1 or more, not {budget}")
    return budget


class Options(Struct, frozen=True, forbid_unknown_fields=True):
    """A policy with options subclasses this, and redeclares its `options` field."""


class Duels(Struct, array_like=True, gc=False):
    """The outcome counts of an arm's duels as a challenger."""

    won: int = 0
    tied: int = 0
    lost: int = 0
    forced: int = 0


class PolicyCounters(Struct, forbid_unknown_fields=True):
    """Monotonic counters for monitoring. No decision depends on them."""

    rounds: int = 0
    leader_changes: int = 0
    duels: list[Duels] = field(default_factory=list)


class PolicyStats(Struct, frozen=True):
    """A read-only view of a policy, valid until the policy next changes."""

    leader: int | None
    counters: PolicyCounters
    stored_value_count: int = 0
    queued_value_count: int = 0
    qomax: list[float] = field(default_factory=list)
    """By arm, or empty if the policy has no QoMax estimate."""


class Policy(Protocol):
    """The operations that the server and the lab may perform on a policy."""

    @property
    def leader(self) -> int | None: ...

    @property
    def active_arms(self) -> Sequence[int]:
        """The arms that are not paused."""

    @property
    def pull_counts(self) -> Sequence[int]:
        """The started pulls by arm, including pending ones."""

    def select_arms(self, limit: int) -> list[ArmAllocation]:
        """Return the next 1 to `limit` pulls. Requires an active arm, and changes no state.

        With no pending pulls, these are the pulls that one worker would make sequentially.
        """

    def select_sequence(self, count: int) -> list[int]:
        """Return the arms that `count` calls of `select_arms(1)` give if each pull is started."""

    def select_from_subset(
        self, limit: int, arms: Sequence[int], top_scores: Sequence[TopScores]
    ) -> list[ArmAllocation]:
        """Return the next `limit` pulls of a worker that can run only `arms`. Changes no state."""

    def start_pulls(self, arm: int, count: int) -> None:
        """Record `count` pending pulls. They need not come from `select_arms`."""

    def cancel_pulls(self, arm: int, count: int) -> None:
        """Remove `count` pending pulls that ended without a score."""

    def observe_scores(self, arm: int, scores: Sequence[float], cost: float) -> LeaderChanges:
        """Record the scores of pending pulls, whose total duration or reported cost is `cost`."""

    def add_arms(self, count: int) -> LeaderChanges: ...

    def set_dimension(self, arm: int, dimension: int) -> None:
        """Record how many parameters are sampled for `arm`, which has no pulls yet."""

    def set_prior(self, log_ranks: Mapping[int, float], log_costs: Mapping[int, float]) -> None:
        """Set the prior, by arm, before any pull. Raise `InvalidArgument` if it is unsupported."""

    def set_paused(self, arm: int, paused: bool) -> LeaderChanges: ...

    def update_active_arms(
        self, paused: Collection[int], resumed: Collection[int]
    ) -> LeaderChanges:
        """Pause and resume several arms in one step."""

    def set_budget(self, budget: int | None) -> LeaderChanges:
        """Set the budget, or raise `InvalidArgument` if the policy does not support it."""

    def set_cost_enabled(self, is_enabled: bool) -> None:
        """Set whether the `cost` option applies, as it does unless the budget is the limit."""

    def get_stats(self) -> PolicyStats: ...

    def restore_counters(self, stored_stats: PolicyStats) -> None:
        """Continue from the stored counters, which a replay after a void could undercount."""


class BasePolicy(Struct, kw_only=True, forbid_unknown_fields=True):
    """Implements `Policy`. The fields are the complete state, and are stored in snapshots.

    A subclass implements `select_arms` and `_observe`, and may override the other hooks.
    """

    seed: int
    options: Options
    budget: int | None = None
    active_arms: list[int] = field(default_factory=list)
    """The arms that are not paused, in a seeded order that breaks ties."""
    pull_counts: list[int] = field(default_factory=list)
    pending_counts: list[int] = field(default_factory=list)
    leader: int | None = None
    counters: PolicyCounters = field(default_factory=PolicyCounters)
    _leader_changes: list[int] = field(default_factory=list)
    """Empty between calls."""

    def select_arms(self, limit: int) -> list[ArmAllocation]:
        raise NotImplementedError

    def select_sequence(self, count: int) -> list[int]:
        arms = []
        for _ in range(count):
            [(arm, _)] = self.select_arms(1)
            self.start_pulls(arm, 1)
            arms.append(arm)
        for arm, pull_count in Counter(arms).items():
            self.cancel_pulls(arm, pull_count)
        return arms

    def select_from_subset(
        self, limit: int, arms: Sequence[int], top_scores: Sequence[TopScores]
    ) -> list[ArmAllocation]:
        strides, offsets = self._apply_prior(arms, self._compute_subset_strides(arms, top_scores))
        pull_counts = [
            self.pull_counts[arm] + offset for arm, offset in zip(arms, offsets, strict=True)
        ]
        allocations = allocate_by_stride(limit, range(len(arms)), pull_counts, strides)
        return [(arms[index], count) for index, count in allocations]

    def start_pulls(self, arm: int, count: int) -> None:
        self.pull_counts[arm] += count
        self.pending_counts[arm] += count

    @final
    def cancel_pulls(self, arm: int, count: int) -> None:
        self.start_pulls(arm, -count)

    @final
    def observe_scores(self, arm: int, scores: Sequence[float], cost: float) -> LeaderChanges:
        self.pending_counts[arm] -= len(scores)
        self._observe(arm, scores, cost)
        return self._pop_leader_changes() if self._leader_changes else ()

    @final
    def add_arms(self, count: int) -> LeaderChanges:
        new_arms = range(len(self.pull_counts), len(self.pull_counts) + count)
        self.pull_counts += [0] * count
        self.pending_counts += [0] * count
        self.counters.duels += [Duels() for _ in range(count)]
        self._extend_arm_state(count)
        return self._activate_arms(new_arms)

    def set_dimension(self, arm: int, dimension: int) -> None:
        pass

    def set_prior(self, log_ranks: Mapping[int, float], log_costs: Mapping[int, float]) -> None:
        raise InvalidArgument(
            "prior: this policy cannot use one; omit the policy, or use tail-rank or rising-rank"
        )

    @final
    def set_paused(self, arm: int, paused: bool) -> LeaderChanges:
        return self.update_active_arms([arm], ()) if paused else self.update_active_arms((), [arm])

    @final
    def update_active_arms(
        self, paused: Collection[int], resumed: Collection[int]
    ) -> LeaderChanges:
        paused_arms = set(paused)
        new_arms = set(resumed).difference(self.active_arms, paused_arms)
        self.active_arms = [arm for arm in self.active_arms if arm not in paused_arms]
        return self._activate_arms(new_arms)

    @final
    def set_budget(self, budget: int | None) -> LeaderChanges:
        self._apply_budget(budget)
        return self._pop_leader_changes()

    def set_cost_enabled(self, is_enabled: bool) -> None:
        pass

    def get_stats(self) -> PolicyStats:
        return PolicyStats(self.leader, self.counters)

    @final
    def restore_counters(self, stored_stats: PolicyStats) -> None:
        stored = stored_stats.counters
        has_new_leader = len({stored_stats.leader, self.leader} - {None}) == 2
        self.counters = PolicyCounters(
            rounds=stored.rounds,
            leader_changes=stored.leader_changes + has_new_leader,
            duels=[Duels(d.won, d.tied, d.lost, d.forced) for d in stored.duels],
        )

    def _observe(self, arm: int, scores: Sequence[float], cost: float) -> None:
        """Update the policy's own state. `pending_counts` is already decremented."""
        raise NotImplementedError

    def _compute_costs(self, arms: Sequence[int]) -> list[float]:
        """Return every arm's cost per pull, relative to that of the most expensive of `arms`."""
        return [1.0] * len(self.pull_counts)

    def _apply_prior(
        self, arms: Sequence[int], strides: list[float]
    ) -> tuple[list[float], list[int]]:
        """Return, for each of `arms`, its adjusted stride and the offset of its pull count."""
        return strides, [0] * len(arms)

    def _compute_subset_strides(
        self, arms: Sequence[int], top_scores: Sequence[TopScores]
    ) -> list[float]:
        """Return a stride for each of `arms`, by tail-rank's rule.

        A policy's own comparisons are with the leader, which may be outside of the subset.
        """
        all_costs = self._compute_costs(arms)
        costs = [all_costs[arm] for arm in arms]
        score_counts = [self.pull_counts[arm] - self.pending_counts[arm] for arm in arms]
        weights = compute_subset_weights([top_scores[arm] for arm in arms], score_counts, costs)
        return [cost / weight for cost, weight in zip(costs, weights, strict=True)]

    def _extend_arm_state(self, count: int) -> None:
        """Append the initial state of `count` arms to the policy's per-arm lists."""

    def _handle_arms_change(self) -> None:
        """Update the state that depends on `active_arms`."""

    def _apply_budget(self, budget: int | None) -> None:
        self.budget = budget

    def _set_leader(self, arm: int) -> None:
        if self.leader != arm:
            self.counters.leader_changes += self.leader is not None
            self.leader = arm
            self._leader_changes.append(arm)
            del self._leader_changes[:-_MAX_LEADER_CHANGES]

    def _activate_arms(self, new_arms: Collection[int]) -> LeaderChanges:
        def compute_order(arm: int) -> int:
            return hash_counter(self.seed, ~arm)

        # A sort hashes every arm, and an insertion only about log2(arm count) of them.
        if len(new_arms) * len(self.active_arms).bit_length() < len(self.active_arms):
            for arm in new_arms:
                insort(self.active_arms, arm, key=compute_order)
        else:
            self.active_arms = sorted([*self.active_arms, *new_arms], key=compute_order)
        self._handle_arms_change()
        return self._pop_leader_changes()

    def _pop_leader_changes(self) -> LeaderChanges:
        leader_changes = self._leader_changes
        self._leader_changes = []
        return leader_changes
