"""ExtremeHunter (Carpentier and Valko, 2014) and ExtremeETC (Achab et al., 2017).

Both fit a Pareto tail to each arm, and pull the arm with the largest upper confidence bound on the
expected maximum.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import Annotated, override

from msgspec import Meta, field

from qomax_server.policies.base import Options
from qomax_server.policies.explore_then_commit import ExploreThenCommitPolicy

CONFIDENCE_WIDTH = 1e-4
ERROR_PROBABILITY = 0.1


def compute_pareto_index(sorted_scores: Sequence[float], budget: int) -> float:
    """Return an upper bound on the expected maximum of `budget` pulls. Scores are at least 1."""
    count = len(sorted_scores)
    root = math.cbrt(count)
    tail = sorted_scores[-max(1, math.floor(count / math.cbrt(budget) + 1e-9)) :]
    hill_estimate = math.fsum([math.log(score / tail[0]) for score in tail]) / len(tail)
    exponent = hill_estimate + CONFIDENCE_WIDTH * math.sqrt(math.log(1 / ERROR_PROBABILITY)) / root
    if exponent >= 1:
        return math.inf
    scale = root * (1 - bisect_left(sorted_scores, root**hill_estimate) / count)
    scale += (
        CONFIDENCE_WIDTH * math.sqrt(math.log(count / ERROR_PROBABILITY)) * math.log(count) / root
    )
    return math.pow(scale * budget, exponent) * math.gamma(1 - exponent)


class ParetoFitPolicy(ExploreThenCommitPolicy, kw_only=True):
    scores: list[list[float]] = field(default_factory=list)
    """By arm. Failures and scores below 1 are clamped to 1."""

    @override
    def _extend_arm_state(self, count: int) -> None:
        super()._extend_arm_state(count)
        self.scores += [[] for _ in range(count)]

    @override
    def _plan_exploration(self, budget: int) -> int:
        return max(1, math.ceil(math.log(budget) ** 3))

    @override
    def _store_scores(self, arm: int, scores: Sequence[float]) -> None:
        self.scores[arm] += [score if score > 1 else 1.0 for score in scores]

    @override
    def _count_stored_scores(self) -> int:
        return sum(map(len, self.scores))

    @override
    def _count_explored(self, arm: int) -> int:
        return len(self.scores[arm])

    @override
    def _compute_index(self, arm: int) -> float:
        assert self.budget
        self.scores[arm].sort()  # In place, so that the next sort gets nearly sorted input.
        return compute_pareto_index(self.scores[arm], self.budget)


class ExtremeETC(ParetoFitPolicy, kw_only=True):
    @override
    def _store_scores(self, arm: int, scores: Sequence[float]) -> None:
        super()._store_scores(arm, scores[: max(0, self.quota - len(self.scores[arm]))])


class HunterOptions(Options, frozen=True):
    steps: Annotated[int, Meta(ge=1, le=10**9)] = 1000


class ExtremeHunter(ParetoFitPolicy, kw_only=True):
    options: HunterOptions

    @override
    def _get_commit_length(self) -> int:
        return self.options.steps
