"""Compare the published policies other than QoMax-SDA with reference implementations."""

import math

import pytest

from qomax_server.policies import FAILED_SCORE, create_policy
from qomax_server.policies.extreme_hunter import compute_pareto_index
from qomax_server.policies.max_median import generate_exploration_steps
from tests.policies.harness import REWARD_SAMPLERS, create_streams, record_scores, run_sequential


def compute_max_ucb_indices(rewards):
    finite_rewards = [
        reward for arm_rewards in rewards for reward in arm_rewards if reward > FAILED_SCORE
    ]
    pull_count = sum(map(len, rewards))

    def scale_reward(best_reward):
        if best_reward == FAILED_SCORE:
            return 0
        if min(finite_rewards) == max(finite_rewards):
            return 0.99
        return 0.01 + 0.98 * (best_reward - min(finite_rewards)) / (
            max(finite_rewards) - min(finite_rewards)
        )

    return [
        scale_reward(max(arm_rewards)) + (0.5 * math.log(pull_count) / len(arm_rewards)) ** 2
        for arm_rewards in rewards
    ]


def compute_threshold_ascent_indices(rewards):
    alpha = math.log(2 * len(rewards) * 400 / 0.1)
    threshold = sorted(reward for arm_rewards in rewards for reward in arm_rewards)[-20:][0]
    indices = []
    for arm_rewards in rewards:
        share = sum(reward >= threshold and reward > FAILED_SCORE for reward in arm_rewards) / len(
            arm_rewards
        )
        bonus = (alpha + math.sqrt(2 * len(arm_rewards) * share * alpha + alpha**2)) / len(
            arm_rewards
        )
        indices.append(share + bonus)
    return indices


def compute_max_median_indices(rewards):
    pull_count = sum(map(len, rewards))
    if pull_count in generate_exploration_steps(5):
        return [0] * len(rewards)
    min_pull_count = min(map(len, rewards))
    return [
        sorted(arm_rewards)[-math.ceil(len(arm_rewards) / min_pull_count)]
        for arm_rewards in rewards
    ]


@pytest.mark.parametrize("kind", REWARD_SAMPLERS)
@pytest.mark.parametrize(
    ("name", "options", "compute_indices"),
    [
        ("max-ucb", {}, compute_max_ucb_indices),
        ("threshold-ascent", {"s": 20}, compute_threshold_ascent_indices),
        ("max-median", {}, compute_max_median_indices),
    ],
)
def test_each_arm_is_pulled_once_and_then_the_largest_index(name, options, compute_indices, kind):
    policy = create_policy(name, 4, seed=5, budget=400, options=options)
    streams = create_streams(REWARD_SAMPLERS[kind], 4)
    rewards = [[], [], [], []]
    for _ in range(400):
        [(arm, _)] = policy.select_arms(1)
        if all(rewards):
            indices = compute_indices(rewards)
            assert indices[arm] == pytest.approx(max(indices), rel=1e-12)
        else:
            assert not rewards[arm]
        rewards[arm].append(next(streams[arm]))
        record_scores(policy, arm, rewards[arm][-1])


def test_equal_indices_are_selected_with_equal_probability():
    policy = run_sequential(
        create_policy("max-median", 4, seed=0), create_streams(REWARD_SAMPLERS["constant"], 4), 4000
    )
    assert policy.pull_counts == pytest.approx([1000] * 4, abs=100)


def test_max_median_selects_a_random_arm_with_probability_one_over_t():
    for step in 2, 5, 20:
        share = sum(step in generate_exploration_steps(seed) for seed in range(4000)) / 4000
        assert share == pytest.approx(1 / step, abs=3 * math.sqrt(1 / step / 4000))


def test_max_ucb_scales_the_widest_range_of_floats():
    policy = create_policy("max-ucb", 3, seed=0)
    for arm, reward in enumerate([-1.7e308, 1.7e308, 0.0]):
        record_scores(policy, arm, *[reward] * 50)
    assert policy.select_arms(1) == [(1, 1)]


def test_qomax_etc_commits_to_the_largest_qomax_and_not_to_the_largest_reward():
    # A budget of 20 gives 9 batches of 3, and the QoMax is the fifth smallest maximum.
    policy = create_policy("qomax-etc", 2, seed=0, budget=20)
    assert sorted(policy.select_arms(99)) == [(0, 27), (1, 27)]
    record_scores(policy, 0, *[100.0] * 12, *[1.0] * 15)
    record_scores(policy, 1, *[0.0, 2.0, FAILED_SCORE] * 9)
    assert policy.get_stats().qomax == [1.0, 2.0]
    record_scores(policy, 0, *[100.0] * 50)
    assert policy.select_arms(99) == [(1, 99)]


def test_qomax_etc_keeps_its_batch_size_under_a_larger_budget():
    policy = run_sequential(
        create_policy("qomax-etc", 2, seed=0, budget=20),
        create_streams(REWARD_SAMPLERS["pareto"], 2),
        60,
    )
    policy.set_budget(1000)
    assert sorted(policy.select_arms(999)) == [(0, (48 - 9) * 3), (1, (48 - 9) * 3)]


def test_qomax_etc_returns_the_leader_changes_from_set_budget_and_set_paused():
    policy = create_policy("qomax-etc", 2, seed=0, budget=1000)
    record_scores(policy, 0, 100.0, *[1.0] * 62)
    record_scores(policy, 1, *[2.0] * 63)
    assert policy.leader == 0
    # A budget of 20 requires 9 batches, so exploration ends and the larger QoMax leads.
    assert list(policy.set_budget(20)) == [1]
    assert list(policy.set_paused(1, True)) == [0]
    assert list(policy.add_arms(1)) == []


def test_pareto_index_matches_a_worked_example():
    # N = 8 and T = 64, so s = 2, h = (1 + 0) / 2, and 3 rewards reach 8^(1/6) = 1.41: C = 2·3/8.
    sorted_scores = [1.0, 1.0, 1.0, 1.0, 1.4, 1.5, 2.0, 2 * math.e]
    b1 = 1e-4 * 1.517427 / 2
    b2 = 1e-4 * 2.093329 * 2.079442 / 2
    expected = ((0.75 + b2) * 64) ** (0.5 + b1) * math.gamma(0.5 - b1)
    assert compute_pareto_index(sorted_scores, 64) == pytest.approx(expected, rel=1e-9)
    assert compute_pareto_index([*sorted_scores[:-1], 2 * math.e**2], 64) == math.inf


@pytest.mark.parametrize(
    ("name", "options", "expected_pull_counts"),
    [("extreme-etc", {}, [470, 330]), ("extreme-hunter", {"steps": 100}, [430, 370])],
)
def test_extreme_hunter_repeats_its_decision_and_extreme_etc_does_not(
    name, options, expected_pull_counts
):
    def sample_reward(rng, arm, pull):
        if arm == 0:
            return (pull + 1) ** 0.9 if pull < 320 else 1000.0
        return rng.paretovariate(3)

    # A budget of 1,000 gives a quota of 330. Arm 0 appears heavy-tailed until its ceiling.
    policy = create_policy(name, 2, seed=0, budget=1000, options=options)
    assert (
        run_sequential(policy, create_streams(sample_reward, 2), 800).pull_counts
        == expected_pull_counts
    )
