"""The base class of policies that track each arm's best score."""

from collections.abc import Sequence
from typing import override

from msgspec import field

from qomax_server.policies.base import BasePolicy, PolicyStats
from qomax_server.policies.scores import FAILED_SCORE


class BestRewardPolicy(BasePolicy, kw_only=True):
    """The leader is the arm with the best score."""

    best_scores: list[float] = field(default_factory=list)
    """By arm."""

    @override
    def get_stats(self) -> PolicyStats:
        stored_value_count = len(self.best_scores) + self._count_stored_scores()
        return PolicyStats(self.leader, self.counters, stored_value_count)

    @override
    def _observe(self, arm: int, scores: Sequence[float], cost: float) -> None:
        if (best_score := max(scores)) > self.best_scores[arm]:
            self.best_scores[arm] = best_score
            self._handle_new_best(arm)
        self._store_scores(arm, scores)

    @override
    def _extend_arm_state(self, count: int) -> None:
        self.best_scores += [FAILED_SCORE] * count

    def _handle_new_best(self, arm: int) -> None:
        if self.leader is None or self.best_scores[arm] > self.best_scores[self.leader]:
            self._set_leader(arm)

    def _store_scores(self, arm: int, scores: Sequence[float]) -> None:
        """Store any other statistics that the policy needs."""

    def _count_stored_scores(self) -> int:
        """Return the number of values that `_store_scores` retains."""
        return 0
