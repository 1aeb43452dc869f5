"""The order of the arms in a prior, and the weight that the study's own results leave to it."""

import math
from collections.abc import Sequence
from statistics import fmean

from msgspec import Struct, field

from qomax_server.policies.scores import compute_ranks

RANK_EXPONENT = 2
"""At full strength, an arm's stride is multiplied by its rank in the prior to this power."""

AGREEMENT_PSEUDO_VARIANCE = 0.3
"""The assumed agreement. A reversal of the best and the worst arm about cancels it."""

HALF_STRENGTH_SCORES_PER_ARM = 1.5

MIN_DEFERRING_STRENGTH = 0.3
"""Below this strength, every arm gets its first pull at once, as it does without a prior."""


class PriorRanks(Struct, array_like=True):
    log_ranks: dict[int, float]
    """By arm, the logarithm of its rank in the prior. That of a typical arm is 0."""
    first_scores: dict[int, float] = field(default_factory=dict)
    """By arm. A best score would confirm the prior, which gives its best arms more pulls."""
    strength: float = 1
    """From 0 to 1. It falls with disagreement and with the study's score count."""

    def observe_score(self, arm: int, score: float) -> None:
        if arm in self.log_ranks:
            self.first_scores.setdefault(arm, score)

    def update_strength(self, score_count: int) -> None:
        age = score_count / (HALF_STRENGTH_SCORES_PER_ARM * len(self.log_ranks))
        self.strength = self._compute_agreement() / (1 + age * age)

    def compute_stride_factor(self, arm: int) -> float:
        return math.exp(RANK_EXPONENT * self.strength * self.log_ranks.get(arm, 0))

    def list_deferred_arms(self, arms: Sequence[int], *, has_control: bool) -> list[int]:
        """Return those of `arms` whose first pull is scheduled by stride, not immediately.

        The control is the prior's worst arm. It is not deferred, because it tests the prior best.
        """
        if self.strength < MIN_DEFERRING_STRENGTH:
            return []
        ranked_arms = [arm for arm in arms if arm in self.log_ranks]
        ranked_arms.sort(key=self.log_ranks.__getitem__, reverse=True)
        return ranked_arms[has_control:]

    def _compute_agreement(self) -> float:
        """Return the ridge regression slope of observed on prior quantiles, clamped to [0, 1]."""
        if not self.first_scores:
            return 1.0
        prior_ranks = compute_ranks({arm: -value for arm, value in self.log_ranks.items()})
        observed_ranks = compute_ranks(self.first_scores)
        predictors = [prior_ranks[arm] / len(prior_ranks) for arm in observed_ranks]
        mean = fmean(predictors)
        deviations = [predictor - mean for predictor in predictors]
        covariance = math.sumprod(deviations, observed_ranks.values()) / len(observed_ranks)
        variance = math.sumprod(deviations, deviations)
        slope = (covariance + AGREEMENT_PSEUDO_VARIANCE) / (variance + AGREEMENT_PSEUDO_VARIANCE)
        return min(max(slope, 0), 1)
