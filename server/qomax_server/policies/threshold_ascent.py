"""ThresholdAscent (Streeter and Smith, 2006): pull the arms that produce the largest scores.

A *hit* is a finite score that is at least the s-th largest over all arms.
"""

import heapq
import math
from collections.abc import Sequence
from typing import Annotated, override

from msgspec import Meta, field

from qomax_server.policies.base import Options, require_budget
from qomax_server.policies.index_policy import IndexFunction, IndexPolicy
from qomax_server.policies.scores import FAILED_SCORE


class ThresholdOptions(Options, frozen=True):
    s: Annotated[int, Meta(ge=1, le=100_000)] = 100
    delta: Annotated[float, Meta(gt=0, lt=1)] = 0.1


class ThresholdAscent(IndexPolicy, kw_only=True):
    options: ThresholdOptions
    top_scores: list[tuple[float, int]] = field(default_factory=list)
    """A min-heap of the s largest scores, with their arms."""
    tie_counts: dict[int, int] = field(default_factory=dict)
    """By arm, the number of evicted scores that equal the heap's minimum."""
    hit_counts: list[int] = field(default_factory=list)

    @override
    def _extend_arm_state(self, count: int) -> None:
        super()._extend_arm_state(count)
        self.hit_counts += [0] * count

    @override
    def _apply_budget(self, budget: int | None) -> None:
        super()._apply_budget(require_budget(budget))

    @override
    def _store_scores(self, arm: int, scores: Sequence[float]) -> None:
        top_scores = self.top_scores
        for score in scores:
            if len(top_scores) < self.options.s:
                if score > FAILED_SCORE:
                    self.hit_counts[arm] += 1
                    heapq.heappush(top_scores, (score, arm))
            elif score >= top_scores[0][0]:
                self.hit_counts[arm] += 1
                self._handle_eviction(*heapq.heappushpop(top_scores, (score, arm)))

    @override
    def _count_stored_scores(self) -> int:
        return len(self.top_scores)

    @override
    def _build_index_function(self, total_pull_count: int) -> IndexFunction:
        assert self.budget
        hit_counts = self.hit_counts
        alpha = math.log(2 * len(hit_counts) * self.budget) - math.log(self.options.delta)

        def compute_index(arm: int, pull_count: int) -> float:
            hit_count = hit_counts[arm]
            return (hit_count + alpha + math.sqrt(alpha * (2 * hit_count + alpha))) / pull_count

        return compute_index

    def _handle_eviction(self, score: float, arm: int) -> None:
        """Count an evicted score as a hit until the heap's minimum exceeds it."""
        self.tie_counts[arm] = self.tie_counts.get(arm, 0) + 1
        if self.top_scores[0][0] > score:
            for tied_arm, count in self.tie_counts.items():
                self.hit_counts[tied_arm] -= count
            self.tie_counts.clear()
