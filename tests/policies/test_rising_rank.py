"""Rising-rank's use of dimensions, ranks and stagnation."""

import math
import random
from collections import deque

import pytest
from msgspec import msgpack

from qomax_server.policies.rising_rank import RisingRank
from qomax_server.policies.scores import FAILED_SCORE
from qomax_server.policies.stride import StrideOptions


def create_policy(dimensions, cost="pulls"):
    policy = RisingRank(seed=1, options=StrideOptions(cost=cost))
    policy.add_arms(len(dimensions))
    for arm, dimension in enumerate(dimensions):
        policy.set_dimension(arm, dimension)
    return policy


def run_pulls(policy, get_score, pull_count, worker_count=1, get_seconds=lambda arm: 1.0):
    pending = deque()
    for _ in range(pull_count):
        while len(pending) < worker_count:
            [(arm, _)] = policy.select_arms(1)
            pending.append((arm, get_score(arm, policy.pull_counts[arm])))
            policy.start_pulls(arm, 1)
        arm, score = pending.popleft()
        policy.observe_scores(arm, [score], get_seconds(arm))
    return policy


def get_rising_score(arm, pull):
    """Arm 0 starts high and converges at once. Arm 1 starts last and overtakes it at pull 42."""
    return [0.8 - 0.1 / min(pull + 1, 3), 1 - math.exp(-pull / 28), 0.5][arm]


@pytest.mark.parametrize("worker_count", [1, 8, 32])
def test_slowly_rising_arm_overtakes_a_converged_one(worker_count):
    policy = run_pulls(create_policy([2, 10, 4]), get_rising_score, 100, worker_count)
    assert policy.leader == 1
    assert policy.pull_counts[1] > 60


def test_monotonic_transform_of_scores_changes_nothing():
    def get_transformed_score(arm, pull):
        return 1e200 * math.exp(9 * get_rising_score(arm, pull))

    expected = run_pulls(create_policy([2, 10, 4]), get_rising_score, 300)
    actual = run_pulls(create_policy([2, 10, 4]), get_transformed_score, 300)
    assert actual.pull_counts == expected.pull_counts


def test_unreported_pulls_spread_in_proportion_to_clamped_dimensions():
    policy = create_policy([0, 4, 200])
    policy.start_pulls(0, 1)
    assert dict(policy.select_arms(21)) == {0: 1, 1: 4, 2: 16}


def test_best_arm_without_a_space_gets_most_pulls_in_a_long_study():
    generator = random.Random(0)
    policy = run_pulls(
        create_policy([0, 5, 5]), lambda arm, pull: generator.random() + (arm == 0), 6000
    )
    assert policy.pull_counts[0] > 3000


def test_failing_arm_gets_few_pulls_but_is_retried():
    policy = create_policy([5, 5])
    run_pulls(policy, lambda arm, pull: float(pull) if arm else FAILED_SCORE, 1000)
    assert 10 < policy.pull_counts[0] < 150


def test_time_cost_favours_the_faster_arm():
    generator = random.Random(0)
    policy = create_policy([5, 5], cost="time")
    run_pulls(policy, lambda arm, pull: generator.random(), 300, 1, lambda arm: 1.0 + 49 * arm)
    assert policy.pull_counts[0] > 5 * policy.pull_counts[1]


def test_bulk_scores_count_stale_scores_and_repeats():
    policy = create_policy([3])
    policy.start_pulls(0, 8)
    policy.observe_scores(0, [FAILED_SCORE], 0.0)
    policy.observe_scores(0, [1.0, 3.0, 2.0, 3.0, FAILED_SCORE], 0.0)
    policy.observe_scores(0, [3.0, 0.0], 0.0)
    assert (policy.stale_counts, policy.repeat_counts) == ([5], [2])
    assert msgpack.decode(msgpack.encode(policy), type=RisingRank) == policy


def test_bulk_selection_over_10000_arms_reaches_every_arm():
    policy = create_policy([arm % 20 for arm in range(10_000)])
    for _ in range(2):
        allocations = policy.select_arms(10_000)
        for arm, count in allocations:
            policy.start_pulls(arm, count)
            policy.observe_scores(arm, [float(arm)] * count, 1.0)
    assert min(policy.pull_counts) >= 1


def test_converged_runner_up_yields_pulls_to_the_leader():
    policy = run_pulls(create_policy([2, 2]), lambda arm, pull: arm - 1 / (pull + 2), 60)
    assert policy.pull_counts[1] > 3.5 * policy.pull_counts[0]


def test_dimension_has_no_effect_in_a_long_study():
    policy = run_pulls(create_policy([0, 16]), lambda arm, pull: 1.0, 4000)
    assert policy.pull_counts[0] == pytest.approx(policy.pull_counts[1], rel=0.05)
