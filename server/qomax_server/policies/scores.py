"""Scores: rewards with the sign that makes larger better."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping

FAILED_SCORE = -math.inf
"""The score of a failed trial. All other scores are finite."""

type TopScores = list[tuple[float, int]]
"""An arm's highest (score, negated trial number) pairs, in ascending order."""

TOP_SCORE_COUNT = 100
"""The maximum length of `TopScores`."""


def compute_ranks(value_by_arm: Mapping[int, float]) -> dict[int, float]:
    """Return each arm's rank, which is 1 for the largest value. Ties share their mean rank."""
    values = sorted(value_by_arm.values())
    return {
        arm: len(values) - (bisect_left(values, value) + bisect_right(values, value) - 1) / 2
        for arm, value in value_by_arm.items()
    }
