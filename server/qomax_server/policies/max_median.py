"""Max-Median (Bhatt, Li and Samorodnitsky, 2021): compare arms by a robust order statistic."""

import functools
from bisect import bisect_left, bisect_right, insort
from collections.abc import Sequence
from typing import override

from msgspec import field

from qomax_server.policies.allocation import ArmAllocation
from qomax_server.policies.index_policy import IndexFunction, IndexPolicy
from qomax_server.policies.prng import choose_random_arm, hash_counter
from qomax_server.policies.scores import FAILED_SCORE


@functools.lru_cache(maxsize=1024)
def generate_exploration_steps(seed: int) -> list[int]:
    """Return the total pull counts at which the next arm is random. Step t has probability 1/t.

    The interval (t, u] contains no step with probability t/u, so one draw gives the next step.
    """
    steps = [1]
    while (step := steps[-1]) < 2**63:
        steps.append(step * 2**64 // (hash_counter(~seed, step) + 1) + 1)
    return steps


class MaxMedian(IndexPolicy, kw_only=True):
    scores: list[list[float]] = field(default_factory=list)
    """By arm, in ascending order."""

    @override
    def select_arms(self, limit: int) -> list[ArmAllocation]:
        total_pull_count = sum(self.pull_counts)
        min_pull_count = self._get_min_pull_count()
        if not min_pull_count:
            return super().select_arms(limit)
        steps = generate_exploration_steps(self.seed)
        limit = min(limit, steps[bisect_left(steps, total_pull_count)] - total_pull_count)
        if not limit:
            return [(choose_random_arm(self.active_arms, self.seed, total_pull_count), 1)]
        allocations = super().select_arms(limit)
        arm = allocations[0][0]
        if limit == 1 or any(self.pending_counts) or self.pull_counts[arm] == min_pull_count:
            return allocations
        return [(arm, min(limit, self._count_certain_pulls(arm, total_pull_count, min_pull_count)))]

    @override
    def _extend_arm_state(self, count: int) -> None:
        super()._extend_arm_state(count)
        self.scores += [[] for _ in range(count)]

    @override
    def _store_scores(self, arm: int, scores: Sequence[float]) -> None:
        stored_scores = self.scores[arm]
        # A sort visits every stored score, which costs as much as a few dozen insertions.
        if len(scores) > 32:
            stored_scores += scores
            stored_scores.sort()
        else:
            for score in scores:
                insort(stored_scores, score)

    @override
    def _count_stored_scores(self) -> int:
        return sum(map(len, self.scores))

    @override
    def _build_index_function(self, total_pull_count: int) -> IndexFunction:
        scores = self.scores
        min_pull_count = self._get_min_pull_count()

        def compute_index(arm: int, pull_count: int) -> float:
            rank = -(-pull_count // min_pull_count)
            return scores[arm][-rank] if rank <= len(scores[arm]) else FAILED_SCORE

        return compute_index

    def _get_min_pull_count(self) -> int:
        return min(map(self.pull_counts.__getitem__, self.active_arms))

    def _count_certain_pulls(self, arm: int, total_pull_count: int, min_pull_count: int) -> int:
        """Return for how many pulls `arm` keeps the largest index, for any scores.

        Its pull count must exceed `min_pull_count`.
        """
        compute_index = self._build_index_function(total_pull_count)
        other_arms = [other for other in self.active_arms if other != arm]
        second_index = max([compute_index(other, self.pull_counts[other]) for other in other_arms])
        count_above = len(self.scores[arm]) - bisect_right(self.scores[arm], second_index)
        return max(1, count_above * min_pull_count - self.pull_counts[arm] + 1)
