"""Rising-rank: share the pulls among arms whose rewards rise as a sampler tunes them.

The next pull goes to the arm with the lowest

    (pulls + stale scores + 2 * repeats) * rank ** exponent * cost / dimension.

An arm with more parameters needs proportionally more pulls to converge. An arm that has stopped
improving, or that keeps repeating its best score, has probably converged. The exponent grows with
the arm's scores per dimension and with the study's length, as the rank becomes more reliable. In a
long study, the dimension's effect decays to none. An arm's cost counts in full only once its
sampler has had enough scores.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import override

from msgspec import field

from qomax_server.policies.scores import FAILED_SCORE, TopScores
from qomax_server.policies.stride import StridePolicy

MIN_DIMENSION = 2
MAX_DIMENSION = 16
"""Clamping keeps a large space from starving a small one, or an arm that has no space."""

REPEAT_WEIGHT = 2

MIN_COST_EXPONENT = 0.5
FULL_COST_SCORES_PER_DIMENSION = 12
"""The exponent of an arm's cost rises from the minimum to 1 at this many scores per dimension.

A sampler needs the same number of results to learn, however expensive they are.
"""

COST_DIMENSION_EXPONENT = 0.5
"""Reduces the dimension's weight, because large spaces seldom converge within a cost limit."""

SCORES_PER_EXPONENT = 32
"""The rank's exponent is the logarithm, to this base, of the scores per arm, and at least 1."""

SCORES_PER_DIMENSION = 3
MAX_CONVERGED_EXPONENT = 2
"""The exponent is also at least scores / (3 * dimension) of the arm, up to this maximum."""


class RisingRank(StridePolicy, kw_only=True):
    """An arm's stride depends on its rank by best score, its stagnation and its dimension."""

    dimensions: list[int] = field(default_factory=list)
    """By arm, clamped."""
    stale_counts: list[int] = field(default_factory=list)
    """By arm, the number of scores since its best score first occurred."""

    @override
    def set_dimension(self, arm: int, dimension: int) -> None:
        dimension = min(max(dimension, MIN_DIMENSION), MAX_DIMENSION)
        dimension_ratio = self.dimensions[arm] / dimension
        self.strides[arm] *= math.pow(dimension_ratio, self._compute_dimension_exponent())
        self.pass_values[arm] = (self.pull_counts[arm] + self.offsets[arm]) * self.strides[arm]
        self.dimensions[arm] = dimension

    @override
    def _observe(self, arm: int, scores: Sequence[float], cost: float) -> None:
        previous_best_score = self.best_scores[arm]
        super()._observe(arm, scores, cost)
        best_score = self.best_scores[arm]
        if best_score > previous_best_score:
            self.stale_counts[arm] = len(scores) - 1 - scores.index(best_score)
            self.repeat_counts[arm] = scores.count(best_score) - 1
        else:
            self.stale_counts[arm] += len(scores)
            self.repeat_counts[arm] += scores.count(best_score) if best_score > FAILED_SCORE else 0
        self._advance_round(arm, scores, cost)

    @override
    def _extend_arm_state(self, count: int) -> None:
        super()._extend_arm_state(count)
        self.dimensions += [MIN_DIMENSION] * count
        self.stale_counts += [0] * count

    @override
    def _compute_strides(self) -> list[float]:
        return self._compute_strides_among(self.active_arms)

    @override
    def _compute_subset_strides(
        self, arms: Sequence[int], top_scores: Sequence[TopScores]
    ) -> list[float]:
        strides = self._compute_strides_among(arms)
        return [strides[arm] for arm in arms]

    def _compute_strides_among(self, competing_arms: Sequence[int]) -> list[float]:
        costs = self._compute_costs(competing_arms)
        min_cost = min([costs[arm] for arm in competing_arms], default=1)
        min_exponent = self._compute_min_exponent()
        dimension_exponent = self._compute_dimension_exponent()
        ascending_scores = sorted(self.best_scores[arm] for arm in competing_arms)
        strides = []
        for arm, best_score in enumerate(self.best_scores):
            # Arms with equal best scores share the worst of their ranks.
            rank = max(len(competing_arms) - bisect_left(ascending_scores, best_score), 1)
            penalty = self.stale_counts[arm] + REPEAT_WEIGHT * self.repeat_counts[arm]
            observed_count = self.pull_counts[arm] - self.pending_counts[arm]
            stagnation = 1 + penalty / (observed_count or 1)
            convergence = observed_count / (SCORES_PER_DIMENSION * self.dimensions[arm])
            exponent = max(min_exponent, min(convergence, MAX_CONVERGED_EXPONENT))
            weight = math.pow(self.dimensions[arm], dimension_exponent)
            progress = observed_count / (FULL_COST_SCORES_PER_DIMENSION * self.dimensions[arm])
            cost = math.pow(costs[arm] / min_cost, min(max(progress, MIN_COST_EXPONENT), 1))
            strides.append(stagnation * math.pow(rank, exponent) * cost / weight)
        return strides

    def _compute_min_exponent(self) -> float:
        scores_per_arm = self.score_count / (len(self.active_arms) or 1)
        return math.log(max(scores_per_arm, SCORES_PER_EXPONENT), SCORES_PER_EXPONENT)

    def _compute_dimension_exponent(self) -> float:
        """Return a value that falls from 1 at 32 scores per arm to 0 at 1,024.

        Once every sampler has converged, an arm with few parameters or none is not disadvantaged.
        """
        max_exponent = COST_DIMENSION_EXPONENT if self.uses_cost else 1
        return max_exponent * max(2 - self._compute_min_exponent(), 0)
