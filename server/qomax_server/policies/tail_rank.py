"""Tail-rank: allocate pulls by each arm's chance of a new best score, estimated from ranks."""

import math
from collections.abc import Sequence
from typing import override

from msgspec import field

from qomax_server.policies.stride import StridePolicy
from qomax_server.policies.tail_weights import compute_top_size, compute_weights
from qomax_server.policies.top_rewards import TopRewards


class TailRank(StridePolicy, kw_only=True):
    """An arm's weight depends on its share of the top scores, and on their ranks."""

    top_rewards: TopRewards = field(default_factory=TopRewards)

    @override
    def _observe(self, arm: int, scores: Sequence[float], cost: float) -> None:
        super()._observe(arm, scores, cost)
        self.repeat_counts[arm] += scores.count(self.best_scores[arm])
        top_size = compute_top_size(max(self.score_count + len(scores), self.round_end))
        self.top_rewards.add_scores(arm, scores, top_size)
        self._advance_round(arm, scores, cost)

    @override
    def _handle_new_best(self, arm: int) -> None:
        super()._handle_new_best(arm)
        self.repeat_counts[arm] = -1  # `_observe` then counts the new best score itself.

    @override
    def _count_stored_scores(self) -> int:
        return len(self.top_rewards.entries)

    @override
    def _apply_prior(
        self, arms: Sequence[int], strides: list[float]
    ) -> tuple[list[float], list[int]]:
        """Discount the weights by the prior's strength: early hits only show which arms ran."""
        if self.prior_ranks:
            costs = self._compute_costs(arms)
            exponent = 1 - self.prior_ranks.strength
            strides = [
                costs[arm] * math.pow(stride / costs[arm], exponent)
                for arm, stride in zip(arms, strides, strict=True)
            ]
        return super()._apply_prior(arms, strides)

    @override
    def _compute_strides(self) -> list[float]:
        costs = self._compute_costs(self.active_arms)
        min_cost = min([costs[arm] for arm in self.active_arms], default=1)
        score_count = self.score_count or 1
        weights = compute_weights(
            self.top_rewards,
            # Within a round, `top_rewards` can exceed the size for the current score count.
            top_size=max(compute_top_size(score_count), len(self.top_rewards.entries)),
            score_count=score_count,
            best_scores=self.best_scores,
            repeat_rates=[
                repeat_count / (self.pull_counts[arm] - self.pending_counts[arm] or 1)
                for arm, repeat_count in enumerate(self.repeat_counts)
            ],
            relative_costs=[cost / min_cost for cost in costs],
        )
        return [cost / weight for cost, weight in zip(costs, weights, strict=True)]
