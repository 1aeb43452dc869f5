"""Weight arms by their chance of a new best score, estimated from the ranks of the top scores."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import islice, repeat

from qomax_server.policies.scores import FAILED_SCORE, TOP_SCORE_COUNT, TopScores
from qomax_server.policies.top_rewards import TopRewards


def compute_top_size(score_count: int) -> int:
    """Return the number of top scores to retain out of `score_count`."""
    return 1 + int(0.6 * math.log(score_count) ** 3)


def compute_weight(
    hit_count: int, log_rank_sum: float, exploration_bonus: float, repeat_rate: float, log_t: float
) -> float:
    """Return an arm's weight. Both exponents grow with `log_t`, which concentrates the pulls.

    `exploration_bonus` is a pseudo-count that is added to `hit_count`.
    """
    tail_index = (log_rank_sum + 4) / (hit_count + 4)
    hit_factor = math.pow(hit_count + 2.5 * exploration_bonus, math.sqrt(log_t / 14))
    return hit_factor * math.exp(-0.4 * log_t / tail_index - repeat_rate)


def compute_weights(
    top_rewards: TopRewards,
    *,
    top_size: int,
    score_count: int,
    best_scores: Sequence[float],
    repeat_rates: Sequence[float],
    relative_costs: Sequence[float],
) -> list[float]:
    """Return each arm's weight. `relative_costs` are multiples of the lowest cost."""
    arm_count = len(best_scores)
    log_top_size = math.log(top_size + 1)
    hit_counts = [0] * arm_count
    log_rank_sums = [0.0] * arm_count
    for arm, rank in top_rewards.iterate_ranks():
        hit_counts[arm] += 1
        log_rank_sums[arm] += log_top_size - math.log(rank)
    sorted_best_scores = sorted(best_scores)
    log_t = math.log(score_count)
    weights = []
    for arm, best_score in enumerate(best_scores):
        arm_rank = arm_count - bisect_left(sorted_best_scores, best_score)
        # A slow arm yields fewer scores per second, so it gets a larger bonus.
        bonus = math.pow(relative_costs[arm], 0.75) / arm_rank
        weights.append(
            compute_weight(hit_counts[arm], log_rank_sums[arm], bonus, repeat_rates[arm], log_t)
        )
    return weights


def compute_subset_weights(
    top_scores: Sequence[TopScores], score_counts: Sequence[int], costs: Sequence[float]
) -> list[float]:
    """Return the weights that the given arms would have if the study had no others."""
    score_count = sum(score_counts) or 1
    top_size = min(compute_top_size(score_count), TOP_SCORE_COUNT - 1)
    descending_scores: list[Iterable[tuple[tuple[float, int], int]]] = [
        zip(reversed(scores), repeat(index)) for index, scores in enumerate(top_scores)
    ]
    merged_scores = islice(heapq.merge(*descending_scores, reverse=True), top_size + 1)
    top_rewards = TopRewards(entries=sorted([(score, arm) for (score, _), arm in merged_scores]))
    top_rewards.evict_scores(top_size)
    min_cost = min(costs)
    return compute_weights(
        top_rewards,
        top_size=top_size,
        score_count=score_count,
        best_scores=[scores[-1][0] if scores else FAILED_SCORE for scores in top_scores],
        repeat_rates=[_compute_repeat_rate(scores) for scores in top_scores],
        relative_costs=[cost / min_cost for cost in costs],
    )


def _compute_repeat_rate(scores: TopScores) -> float:
    if not scores:
        return 0
    return (len(scores) - 1 - bisect_left(scores, (scores[-1][0],))) / len(scores)
