"""The base class of policies that share pulls among arms by stride scheduling."""

from collections.abc import Mapping, Sequence
from operator import add, mul
from typing import Literal, cast, override

from msgspec import field

from qomax_server.policies.allocation import (
    MAX_SCANNED_ARM_COUNT,
    ArmAllocation,
    ArmHeap,
    allocate_by_stride,
)
from qomax_server.policies.base import Options
from qomax_server.policies.best_reward import BestRewardPolicy
from qomax_server.policies.prior_ranks import PriorRanks
from qomax_server.policies.pull_costs import PullCosts

ROUND_LENGTH_DIVISOR = 24
"""A round's length is the score count divided by this. Longer rounds cost less but adapt later."""

PRIOR_ROUND_ARM_COUNT = 1024
"""With a prior and K arms, a round has at least min(K, K² / this) scores, to bound the work."""

UNCONTROLLED_SCORE_COUNT = 2
"""A prior's best arms get this many pulls before its control arm does."""


class StrideOptions(Options, frozen=True):
    cost: Literal["pulls", "time", "reported"] = "pulls"


class StridePolicy(BestRewardPolicy, kw_only=True, dict=True):
    """The next pull goes to the arm with the lowest pull count times stride.

    The strides are constant within a round, so its pulls do not depend on its scores.
    """

    options: StrideOptions
    is_cost_enabled: bool = True
    pull_costs: PullCosts = field(default_factory=PullCosts)
    repeat_counts: list[int] = field(default_factory=list)
    """By arm, the number of times that its best score has recurred. The subclass counts them."""
    score_count: int = 0
    round_end: int = 1
    """The `score_count` at which the strides are recomputed."""
    strides: list[float] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    """By arm, 1 if the prior defers its first pull, and otherwise 0. It adds to the pull count."""
    pass_values: list[float] = field(default_factory=list)
    """By arm, the pull count times the stride. Cached, so that selection is a single `min`."""
    prior_ranks: PriorRanks | None = None
    _heap = cast("ArmHeap | None", None)
    """An index of `pass_values`. It has no annotation, so that it is not a stored field."""

    @property
    def uses_cost(self) -> bool:
        return self.options.cost != "pulls" and self.is_cost_enabled

    @override
    def select_arms(self, limit: int) -> list[ArmAllocation]:
        if limit > 1 and not any(self.pending_counts):
            limit = min(limit, self.round_end - self.score_count)
        if limit == 1:
            get_pass_value = self.pass_values.__getitem__
            if len(self.active_arms) > MAX_SCANNED_ARM_COUNT:
                self._heap = self._heap or ArmHeap(self.active_arms, get_pass_value)
                if (arm := self._heap.find_min_arm(get_pass_value)) is not None:
                    return [(arm, 1)]
            return [(min(self.active_arms, key=get_pass_value), 1)]
        pull_counts = self.pull_counts
        if self.prior_ranks:
            pull_counts = list(map(add, pull_counts, self.offsets, strict=True))
        return allocate_by_stride(limit, self.active_arms, pull_counts, self.strides)

    @override
    def start_pulls(self, arm: int, count: int) -> None:
        super().start_pulls(arm, count)
        self.pass_values[arm] = (self.pull_counts[arm] + self.offsets[arm]) * self.strides[arm]
        if count < 0 and self._heap:
            self._heap.update_arm(arm, self.pass_values.__getitem__)

    @override
    def set_prior(self, log_ranks: Mapping[int, float], log_costs: Mapping[int, float]) -> None:
        if len(set(log_ranks.values())) > 1:
            self.prior_ranks = PriorRanks(dict(log_ranks))
        self.pull_costs.prior_log_costs = dict(log_costs)
        self._start_round()

    @override
    def set_cost_enabled(self, is_enabled: bool) -> None:
        self.is_cost_enabled = is_enabled

    @override
    def _extend_arm_state(self, count: int) -> None:
        super()._extend_arm_state(count)
        self.pull_costs.add_arms(count)
        self.repeat_counts += [0] * count

    @override
    def _handle_arms_change(self) -> None:
        self._start_round()

    def _advance_round(self, arm: int, scores: Sequence[float], cost: float) -> None:
        """Count `scores`, and start a round if they end one. Call this last in `_observe`."""
        self.pull_costs.add_pulls(arm, len(scores), cost)
        if self.prior_ranks:
            self.prior_ranks.observe_score(arm, scores[0])
        self.score_count += len(scores)
        if self.score_count >= self.round_end:
            self.counters.rounds += 1
            self._start_round()

    def _start_round(self) -> None:
        self._heap = None
        round_length = 1 + self.score_count // ROUND_LENGTH_DIVISOR
        arm_count = len(self.active_arms)
        self.round_end = max(self.score_count + round_length, arm_count)
        self.strides = self._compute_strides()
        self.offsets = [0] * len(self.strides)
        if self.prior_ranks:
            # Without a prior, the first round pulls each arm once, and has nothing to adapt to.
            min_length = min(arm_count, arm_count**2 // PRIOR_ROUND_ARM_COUNT)
            self.round_end = self.score_count + max(round_length, min_length)
            self.prior_ranks.update_strength(self.score_count)
            arms = self.active_arms
            strides, offsets = self._apply_prior(arms, [self.strides[arm] for arm in arms])
            for arm, stride, offset in zip(arms, strides, offsets, strict=True):
                self.strides[arm] = stride
                self.offsets[arm] = offset
        pull_counts = map(add, self.pull_counts, self.offsets, strict=True)
        self.pass_values = list(map(mul, pull_counts, self.strides, strict=True))

    @override
    def _apply_prior(
        self, arms: Sequence[int], strides: list[float]
    ) -> tuple[list[float], list[int]]:
        if not (prior := self.prior_ranks):
            return super()._apply_prior(arms, strides)
        has_control = self.round_end > UNCONTROLLED_SCORE_COUNT
        deferred_arms = set(prior.list_deferred_arms(arms, has_control=has_control))
        factors = [prior.compute_stride_factor(arm) for arm in arms]
        strides = list(map(mul, strides, factors, strict=True))
        return strides, [int(arm in deferred_arms) for arm in arms]

    @override
    def _compute_costs(self, arms: Sequence[int]) -> list[float]:
        if self.uses_cost:
            return self.pull_costs.compute_relative_costs(self.best_scores, arms)
        return super()._compute_costs(arms)

    def _compute_strides(self) -> list[float]:
        """Return, by arm, the cost of a pull divided by the arm's weight."""
        raise NotImplementedError
