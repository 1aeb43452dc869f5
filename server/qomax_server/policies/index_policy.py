"""The base class of policies that pull each arm once, then the arm with the largest index."""

import heapq
from collections.abc import Callable
from typing import override

from qomax_server.policies.allocation import ArmAllocation
from qomax_server.policies.best_reward import BestRewardPolicy
from qomax_server.policies.prng import argmax_random_tie

type IndexFunction = Callable[[int, int], float]
"""Maps an arm and its pull count (at least 1) to an index, non-increasing in the pull count."""


class IndexPolicy(BestRewardPolicy, kw_only=True):
    """A pending pull counts as a failure, which distributes parallel workers over the arms."""

    @override
    def select_arms(self, limit: int) -> list[ArmAllocation]:
        pull_counts = self.pull_counts
        arms = self.active_arms
        if 0 in pull_counts and (untried := [(arm, 1) for arm in arms if not pull_counts[arm]]):
            return untried[:limit]
        total_pull_count = sum(pull_counts)
        compute_index = self._build_index_function(total_pull_count)
        if any(self.pending_counts):
            return self._select_in_bulk(limit, compute_index)
        indices = [compute_index(arm, pull_counts[arm]) for arm in arms]
        return [(argmax_random_tie(arms, indices, self.seed, total_pull_count), 1)]

    def _build_index_function(self, total_pull_count: int) -> IndexFunction:
        raise NotImplementedError

    def _select_in_bulk(self, limit: int, compute_index: IndexFunction) -> list[ArmAllocation]:
        """Select `limit` pulls with no scores between them, so each changes only one index."""
        heap = [
            (-compute_index(arm, self.pull_counts[arm]), self.pull_counts[arm], order, arm)
            for order, arm in enumerate(self.active_arms)
        ]
        heapq.heapify(heap)
        counts: dict[int, int] = {}
        for _ in range(limit):
            _, pull_count, order, arm = heap[0]
            counts[arm] = counts.get(arm, 0) + 1
            pull_count += 1
            heapq.heapreplace(heap, (-compute_index(arm, pull_count), pull_count, order, arm))
        return list(counts.items())
