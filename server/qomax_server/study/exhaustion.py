"""Limit the trials of arms that have tried every configuration of their search space."""

import math
from collections import Counter
from collections.abc import Set

from qomax_server.policies import FAILED_SCORE
from qomax_server.samplers.arm_sampler import ArmSampler
from qomax_server.study.state import StudyState

MAX_ENUMERATION_LENGTH = 100
"""Without a budget, this many untried configurations all run before any is repeated."""


def count_useful_trials(
    study: StudyState, arms: Set[int], new_pull_counts: Counter[int]
) -> dict[int, float]:
    """Return how many more trials each of `arms` may get. An absent arm has no limit.

    An arm is limited to its untried configurations, unless no arm has any. If the study cannot try
    them all, an exhausted arm also gets one repeat, and no limit if that changes the reward.
    """
    summary = study.summary
    samplers = study.policy_state.samplers
    count_by_arm = {
        arm: sampler.unevaluated_count - summary.arms[arm].open - new_pull_counts[arm]
        for arm, sampler in samplers.items()
        if sampler.space.dimension and arm in arms
    }
    if not (untried_count := sum([count for count in count_by_arm.values() if count > 0])):
        return {}
    remaining_count = MAX_ENUMERATION_LENGTH
    if (budget := study.settings.budget) is not None:
        used_count = summary.budget_used + summary.open_trial_count + new_pull_counts.total()
        remaining_count = budget - used_count
    if untried_count > remaining_count:
        for arm in count_by_arm:
            if not samplers[arm].unevaluated_count:
                count_by_arm[arm] += _count_useful_repeats(samplers[arm])
    return count_by_arm


def _count_useful_repeats(sampler: ArmSampler) -> float:
    observations = sampler.state.observations
    if observations.total_count <= sampler.state.distinct_result_count:
        return 1
    score_by_fingerprint: dict[int | None, float] = {}
    for entry in observations.retained:
        if entry.score != FAILED_SCORE:
            fingerprint = sampler.space.get_fingerprint(entry.params)
            if score_by_fingerprint.setdefault(fingerprint, entry.score) != entry.score:
                return math.inf
    return 0
