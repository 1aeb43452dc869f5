"""Per-arm pull costs, which are durations or reported costs."""

import math
from collections.abc import Sequence
from statistics import fmean

from msgspec import Struct, field

from qomax_server.policies.scores import FAILED_SCORE

MIN_RELATIVE_COST = 1e-3
"""Relative to the most expensive arm. It bounds the pull count of an arm that costs nothing."""


class PullCosts(Struct, array_like=True):
    totals: list[float] = field(default_factory=list)
    pull_counts: list[int] = field(default_factory=list)
    """By arm, the pulls with a positive cost. Imported trials may have none."""
    prior_log_costs: dict[int, float] = field(default_factory=dict)
    """By arm, the logarithm of the mean cost in the prior, in an arbitrary unit."""

    def add_arms(self, count: int) -> None:
        self.totals += [0.0] * count
        self.pull_counts += [0] * count

    def add_pulls(self, arm: int, pull_count: int, cost: float) -> None:
        if cost > 0:
            self.totals[arm] += cost
            self.pull_counts[arm] += pull_count

    def compute_relative_costs(
        self, best_scores: Sequence[float], arms: Sequence[int]
    ) -> list[float]:
        """Return each arm's mean cost, relative to that of the most expensive of `arms`.

        An arm with only failures has cost 1, so that cheap failures do not attract pulls.
        """
        means = [
            total / (count or 1) for total, count in zip(self.totals, self.pull_counts, strict=True)
        ]
        predicted_means = self._predict_unmeasured_means(means) if self.prior_log_costs else {}
        for arm, mean in predicted_means.items():
            means[arm] = mean
        max_mean = max([means[arm] for arm in arms], default=0)
        return [
            max(MIN_RELATIVE_COST, mean / max_mean)
            if mean < max_mean and (best_scores[arm] > FAILED_SCORE or arm in predicted_means)
            else 1.0
            for arm, mean in enumerate(means)
        ]

    def _predict_unmeasured_means(self, means: Sequence[float]) -> dict[int, float]:
        """Convert the prior's costs to this study's unit, using the arms that have both."""
        log_costs = self.prior_log_costs.items()
        log_ratios = [math.log(means[arm]) - log_cost for arm, log_cost in log_costs if means[arm]]
        log_ratio = fmean(log_ratios or [0])
        return {
            arm: math.exp(log_cost + log_ratio) for arm, log_cost in log_costs if not means[arm]
        }
