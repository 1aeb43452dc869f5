"""Describe in one sentence why a study's leader leads."""

import functools

from qomax_server.formatting import escape_and_truncate, format_count
from qomax_server.policies import PolicyStats, create_policy
from qomax_server.policies.batches import ceil
from qomax_server.policies.explore_then_commit import ExploreThenCommitPolicy
from qomax_server.study.settings import Settings
from qomax_server.study.summary import Summary

_SDA_FORCED_ROUND_COUNT = 6
_COMMIT_REASON_BY_POLICY = frozendict(
    {
        "qomax-etc": "it had the best QoMax when the policy committed to it",
        "extreme-etc": "its fitted tail was the most promising when the policy committed to it",
        "extreme-hunter": "its fitted tail was the most promising at the policy's latest decision",
    }
)
_ALLOCATION_RULE_BY_POLICY = frozendict(
    {
        "tail-rank": "arms with more of the top rewards get more trials",
        "rising-rank": "arms that rank higher or are still improving get more trials",
        "max-median": "trials go to the arm with the best robust estimate of its tail",
        "threshold-ascent": "trials go to the arms that most often reach the top rewards",
        "max-ucb": "trials go to the arm with the best reward plus an exploration bonus",
        "round-robin": "every arm still gets the same number of trials",
    }
)


def explain_leader(settings: Settings, summary: Summary, stats: PolicyStats) -> str:
    """Return one sentence. It starts with "Warm-up" while the policy cannot yet compare arms."""
    leader = stats.leader
    if len(settings.arms) == 1:
        return "The study has one arm, so it gets every trial."
    if warm_up_count := _find_warm_up_count(settings, summary, stats):
        return (
            f"Warm-up: each arm needs {format_count(warm_up_count, 'result')} before "
            f"{settings.policy} compares them, so any leader is provisional."
        )
    if leader is None:
        return "No arm leads, because no trial has a reward yet."
    name = escape_and_truncate(settings.arms[leader].name, 80)
    has_best_reward = summary.arms[leader].best_score == summary.best_score
    if rule := _ALLOCATION_RULE_BY_POLICY.get(settings.policy):
        return f"{name} leads because it has the best reward; {rule}."
    reason = _COMMIT_REASON_BY_POLICY.get(settings.policy) or (
        "it has had trials in the most rounds, and a challenger catches up only by winning duels "
        "over many rounds"
    )
    concession = "" if has_best_reward else "Another arm has the best single reward, but "
    return f"{concession}{name} leads because {reason}."


def _find_warm_up_count(settings: Settings, summary: Summary, stats: PolicyStats) -> int:
    """Return the number of results that each arm needs, or 0 if every enabled arm has them."""
    if settings.policy == "qomax-sda":
        # An arm that is added later has forced rounds too, but the others' duels go on.
        if any(duels.won or duels.tied or duels.lost for duels in stats.counters.duels):
            return 0
        batch_count = ceil(_SDA_FORCED_ROUND_COUNT ** settings.policy_options["gamma"])
        required_count = _SDA_FORCED_ROUND_COUNT * batch_count
    elif settings.policy in _COMMIT_REASON_BY_POLICY:
        required_count = _compute_quota(settings.policy, settings.initial_budget, settings.budget)
    else:
        required_count = 1
    if stats.leader is not None and summary.arms[stats.leader].completed > 2 * required_count:
        return 0  # The policy has moved on without an arm that is late, exhausted or ranked low.
    outage_arms = {outage.arm for outage in summary.outage_state.outages}
    is_warming_up = any(
        totals.completed + totals.failed < required_count
        and summary.is_arm_enabled(arm)
        and arm not in outage_arms
        for arm, totals in enumerate(summary.arms)
    )
    return required_count if is_warming_up else 0


@functools.lru_cache(maxsize=128)
def _compute_quota(policy_name: str, initial_budget: int | None, budget: int | None) -> int:
    """Return the number of results per arm before an explore-then-commit policy commits."""
    policy = create_policy(policy_name, 1, seed=0, budget=initial_budget)
    assert isinstance(policy, ExploreThenCommitPolicy)
    # The first score fixes the batch size of `qomax-etc`, which a later budget does not change.
    policy.start_pulls(0, 1)
    policy.observe_scores(0, [0.0], 0)
    policy.set_budget(budget)
    return policy.quota
