"""The columns of the arm table that depend on the policy, each with a definition."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from qomax_server.policies import Policy
from qomax_server.policies.rising_rank import RisingRank
from qomax_server.policies.stride import StridePolicy
from qomax_server.policies.tail_rank import TailRank
from qomax_server.policies.threshold_ascent import ThresholdAscent
from qomax_server.store.studies import StoredStudy


class PolicyColumn(NamedTuple):
    heading: str
    definition: str
    unit: Literal["count", "fraction", "reward"]
    value_by_arm: Mapping[int, float | None]


def list_stored_columns(stored: StoredStudy, arms: Sequence[int]) -> list[PolicyColumn]:
    """Return the columns that every commit stores."""
    stats = stored.policy_stats
    columns = []
    if stats.qomax:
        definition = (
            "The arm's rewards are split into batches, and this is a quantile of the batches' best "
            "rewards. It improves with more trials, so arms with unequal counts are not comparable."
        )
        rewards = {arm: stored.settings.convert_to_reward(stats.qomax[arm]) for arm in arms}
        columns.append(PolicyColumn("QoMax", definition, "reward", rewards))
    if stored.settings.policy == "qomax-sda":
        for heading, outcome, definition in (
            (
                "Duels won",
                "won",
                "In each round, every other arm's QoMax is compared with the leader's on as many "
                "trials. An arm that wins or ties gets trials. The leader's counts do not change.",
            ),
            ("tied", "tied", ""),
            ("lost", "lost", ""),
            ("forced", "forced", "Rounds in which the arm got trials only because it had too few."),
        ):
            counts = {arm: getattr(stats.counters.duels[arm], outcome) for arm in arms}
            columns.append(PolicyColumn(heading, definition, "count", counts))
    return columns


def list_state_columns(policy: Policy, arms: Sequence[int]) -> list[PolicyColumn]:
    """Return the columns that need the policy's state."""
    columns = []

    def add_counts(heading: str, definition: str, counts: Sequence[int] | Counter[int]) -> None:
        columns.append(PolicyColumn(heading, definition, "count", {a: counts[a] for a in arms}))

    if isinstance(policy, TailRank):
        entries = policy.top_rewards.entries
        definition = f"The arm's part of the study's best rewards, of which {len(entries):,} count."
        add_counts("Top rewards", definition, Counter([arm for _, arm in entries]))
    elif isinstance(policy, ThresholdAscent):
        definition = f"How many of the study's {policy.options.s:,} best rewards the arm has."
        add_counts("Top rewards", definition, policy.hit_counts)
    elif isinstance(policy, RisingRank):
        definition = (
            "The arm's results since its best one. An arm that stagnates gets fewer trials."
        )
        add_counts("Since best", definition, policy.stale_counts)
    if isinstance(policy, StridePolicy):
        rate_by_arm = {arm: 1 / policy.strides[arm] for arm in policy.active_arms}
        total_rate = sum(rate_by_arm.values()) or 1
        shares = {arm: rate_by_arm.get(arm, 0) / total_rate for arm in arms}
        definition = "The share of all trials that the policy now steers the arm towards."
        columns.append(PolicyColumn("Target share", definition, "fraction", shares))
    return columns
