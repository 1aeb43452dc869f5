"""MaxUCB (Balef, Vernade and Eggensperger, 2025): the best score plus an exploration bonus."""

import math
from collections.abc import Sequence
from typing import Annotated, override

from msgspec import Meta

from qomax_server.policies.base import Options
from qomax_server.policies.index_policy import IndexFunction, IndexPolicy
from qomax_server.policies.scores import FAILED_SCORE


class MaxUCBOptions(Options, frozen=True):
    alpha: Annotated[float, Meta(gt=0, le=1000)] = 0.5


class MaxUCB(IndexPolicy, kw_only=True):
    options: MaxUCBOptions
    min_score: float = math.inf
    """Excludes failures."""

    @override
    def _store_scores(self, arm: int, scores: Sequence[float]) -> None:
        for score in scores:
            if FAILED_SCORE < score < self.min_score:
                self.min_score = score

    @override
    def _build_index_function(self, total_pull_count: int) -> IndexFunction:
        best_scores = self.best_scores
        width = self.options.alpha * math.log(total_pull_count)
        # Scores are halved, because the difference of two finite floats can overflow.
        half_max = max(best_scores) / 2
        half_range = half_max - self.min_score / 2 or 1.0

        def compute_index(arm: int, pull_count: int) -> float:
            score = best_scores[arm]
            bonus = width / pull_count
            if score == FAILED_SCORE:
                return bonus * bonus
            return 0.99 - 0.98 * (half_max - score / 2) / half_range + bonus * bonus

        return compute_index
