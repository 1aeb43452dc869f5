"""QoMax-ETC (Baudry, Russac and Kaufmann, 2022): explore, then commit to the largest QoMax."""

import math
from collections.abc import Sequence
from typing import Annotated, override

from msgspec import Meta, field
from msgspec.structs import replace

from qomax_server.policies.base import Options, PolicyStats
from qomax_server.policies.batches import compute_quantile
from qomax_server.policies.explore_then_commit import ExploreThenCommitPolicy
from qomax_server.policies.scores import FAILED_SCORE


class ETCOptions(Options, frozen=True):
    q: Annotated[float, Meta(gt=0, le=1)] = 0.5


class QoMaxETC(ExploreThenCommitPolicy, kw_only=True):
    options: ETCOptions
    batch_size: int = 0
    maxima: list[list[float]] = field(default_factory=list)
    """By arm, then by batch."""
    explored_counts: list[int] = field(default_factory=list)
    qomax: list[float] = field(default_factory=list)
    """By arm, over its complete batches."""

    @override
    def get_stats(self) -> PolicyStats:
        return replace(super().get_stats(), qomax=self.qomax.copy())

    @override
    def _extend_arm_state(self, count: int) -> None:
        super()._extend_arm_state(count)
        self.maxima += [[] for _ in range(count)]
        self.explored_counts += [0] * count
        self.qomax += [FAILED_SCORE] * count

    @override
    def _plan_exploration(self, budget: int) -> int:
        # Batches of different sizes are not comparable, so the first score fixes the size.
        if not any(self.explored_counts):
            self.batch_size = math.floor(math.log(budget)) + 1
        return self.batch_size * (math.floor(math.log(budget) ** 2) + 1)

    @override
    def _store_scores(self, arm: int, scores: Sequence[float]) -> None:
        maxima = self.maxima[arm]
        previous_count = self.explored_counts[arm]
        for score in scores[: max(0, self.quota - previous_count)]:
            if self.explored_counts[arm] % self.batch_size:
                maxima[-1] = max(maxima[-1], score)
            else:
                maxima.append(score)
            self.explored_counts[arm] += 1
        complete_batch_count = self.explored_counts[arm] // self.batch_size
        if complete_batch_count > previous_count // self.batch_size:
            self.qomax[arm] = compute_quantile(maxima[:complete_batch_count], self.options.q)

    @override
    def _count_stored_scores(self) -> int:
        return sum(map(len, self.maxima))

    @override
    def _count_explored(self, arm: int) -> int:
        return self.explored_counts[arm]

    @override
    def _compute_index(self, arm: int) -> float:
        return self.qomax[arm]
