"""The shortcuts for many arms give the same results as a scan of every arm."""

import random

import pytest
from msgspec import msgpack

from qomax_server.policies import create_policy, qomax_sda, stride
from qomax_server.policies.allocation import allocate_evenly


def run_random_operations(policy, step_count):
    """Return the selected arms, under pending, cancelled and late pulls, and pauses."""
    rng = random.Random(0)
    selected_arms = []
    pending_arms = []
    for step in range(step_count):
        [(arm, _)] = policy.select_arms(1)
        selected_arms.append(arm)
        if rng.random() < 0.02:
            arm = rng.randrange(len(policy.pull_counts))
        policy.start_pulls(arm, 1)
        pending_arms.append(arm)
        while len(pending_arms) > rng.randrange(60):
            arm = pending_arms.pop(rng.randrange(len(pending_arms)))
            if rng.random() < 0.3:
                policy.cancel_pulls(arm, 1)
            else:
                policy.observe_scores(arm, [rng.paretovariate(1 + arm / 10)], 0)
        if step % 700 == 699:
            policy.set_paused(rng.randrange(3), rng.random() < 0.5)
            policy.add_arms(1)
    return selected_arms


def test_qomax_sda_selects_the_same_arms_with_a_heap(monkeypatch):
    results = []
    for max_scanned_count in (1, 1000):
        monkeypatch.setattr(qomax_sda, "MAX_SCANNED_ARM_COUNT", max_scanned_count)
        policy = create_policy("qomax-sda", 40, seed=1)
        results.append((run_random_operations(policy, 4000), msgpack.encode(policy)))
    assert results[0] == results[1]

    stats = policy.get_stats()
    assert stats.qomax == [arm.qomax for arm in policy.arms]
    assert stats.stored_value_count == sum(arm.pair_count for arm in policy.arms)
    assert stats.queued_value_count == sum(map(len, policy.queues)) > 0


@pytest.mark.parametrize("name", ["tail-rank", "rising-rank"])
def test_stride_policy_selects_the_same_arms_with_a_heap(monkeypatch, name):
    results = []
    for max_scanned_count in (1, 1000):
        monkeypatch.setattr(stride, "MAX_SCANNED_ARM_COUNT", max_scanned_count)
        results.append(run_random_operations(create_policy(name, 40, seed=1), 1500))
    assert results[0] == results[1]


@pytest.mark.parametrize("limit", [2, 7, 30, 150])
def test_even_allocation_equals_single_pulls(limit):
    rng = random.Random(limit)
    pull_counts = [rng.randrange(30) for _ in range(200)]
    capacity_by_arm = {arm: rng.randint(1, 3) for arm in rng.sample(range(200), 100)}
    allocations = allocate_evenly(limit, capacity_by_arm, pull_counts)

    counts = dict.fromkeys(capacity_by_arm, 0)
    for _ in range(limit):
        arms = [arm for arm, capacity in capacity_by_arm.items() if counts[arm] < capacity]
        counts[min(arms, key=lambda arm: pull_counts[arm] + counts[arm])] += 1
    assert allocations == [(arm, count) for arm, count in counts.items() if count]
