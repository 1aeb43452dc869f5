"""The baseline policy: every arm gets the same number of pulls."""

from collections.abc import Sequence
from typing import override

from qomax_server.policies.allocation import ArmAllocation, allocate_evenly
from qomax_server.policies.best_reward import BestRewardPolicy
from qomax_server.policies.scores import TopScores


class RoundRobin(BestRewardPolicy, kw_only=True):
    @override
    def select_arms(self, limit: int) -> list[ArmAllocation]:
        return allocate_evenly(limit, dict.fromkeys(self.active_arms, limit), self.pull_counts)

    @override
    def _compute_subset_strides(
        self, arms: Sequence[int], top_scores: Sequence[TopScores]
    ) -> list[float]:
        return [1.0] * len(arms)
