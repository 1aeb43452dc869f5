"""The base class of policies that pull each arm up to a quota, then commit to the largest index."""

import sys
from collections.abc import Sequence
from typing import override

from qomax_server.policies.allocation import ArmAllocation, allocate_evenly
from qomax_server.policies.base import require_budget
from qomax_server.policies.best_reward import BestRewardPolicy
from qomax_server.policies.prng import argmax_random_tie
from qomax_server.policies.scores import FAILED_SCORE


class ExploreThenCommitPolicy(BestRewardPolicy, kw_only=True):
    """Once committed, it pulls only the leader. A change of arms or budget repeats the decision."""

    quota: int = 0
    """The number of scores per arm that the decision requires."""
    is_committed: bool = False
    score_count_since_commit: int = 0

    @override
    def select_arms(self, limit: int) -> list[ArmAllocation]:
        pending_counts = self.pending_counts
        if self.is_committed:
            assert self.leader is not None
            remaining_count = self._get_commit_length() - self.score_count_since_commit
            return [(self.leader, limit if any(pending_counts) else min(limit, remaining_count))]
        capacity_by_arm = {
            arm: capacity
            for arm in self.active_arms
            if (capacity := self.quota - self._count_explored(arm) - pending_counts[arm]) > 0
        }
        if not capacity_by_arm:  # The next score may end exploration. Until then, use round-robin.
            limit = limit if any(pending_counts) else 1
            capacity_by_arm = dict.fromkeys(self.active_arms, limit)
        return allocate_evenly(limit, capacity_by_arm, self.pull_counts)

    @override
    def _observe(self, arm: int, scores: Sequence[float], cost: float) -> None:
        previous_state = self._get_exploration_state(arm)
        super()._observe(arm, scores, cost)
        self.score_count_since_commit += len(scores)
        progressed = not self.is_committed and self._get_exploration_state(arm) != previous_state
        if progressed or self.score_count_since_commit >= self._get_commit_length():
            self._commit_if_explored()

    @override
    def _apply_budget(self, budget: int | None) -> None:
        self.quota = self._plan_exploration(require_budget(budget))
        super()._apply_budget(budget)
        self._commit_if_explored()

    @override
    def _handle_arms_change(self) -> None:
        self._commit_if_explored()

    @override
    def _handle_new_best(self, arm: int) -> None:
        if not self.is_committed:
            super()._handle_new_best(arm)

    def _plan_exploration(self, budget: int) -> int:
        """Set the parameters that depend on `budget`, and return a quota of at least 1."""
        raise NotImplementedError

    def _count_explored(self, arm: int) -> int:
        """Return the number of scores that the index of `arm` is computed from."""
        raise NotImplementedError

    def _compute_index(self, arm: int) -> float:
        raise NotImplementedError

    def _get_commit_length(self) -> int:
        """Return the number of scores after which the decision is repeated."""
        return sys.maxsize

    def _get_exploration_state(self, arm: int) -> tuple[bool, bool]:
        """Return whether `arm` has reached the quota, and whether it has a finite score."""
        return self._count_explored(arm) >= self.quota, self.best_scores[arm] > FAILED_SCORE

    def _commit_if_explored(self) -> None:
        self.is_committed = False
        self.score_count_since_commit = 0
        if any(self._count_explored(arm) < self.quota for arm in self.active_arms):
            return
        if candidates := [arm for arm in self.active_arms if self.best_scores[arm] > FAILED_SCORE]:
            indices = [self._compute_index(arm) for arm in candidates]
            pull_count = sum(self.pull_counts)
            self._set_leader(argmax_random_tie(candidates, indices, self.seed, pull_count))
            self.is_committed = True
