"""The properties of tail-rank beyond the policy contract."""

import math

import pytest

from qomax_server.policies import FAILED_SCORE, create_policy, parse_options
from tests.policies.harness import (
    REWARD_SAMPLERS,
    create_streams,
    record_scores,
    run_parallel,
    run_sequential,
)


def create_tail_rank(arm_count=3, seed=0, **options):
    return create_policy(
        "tail-rank", arm_count, seed=seed, options=parse_options("tail-rank", options)
    )


def run_with_durations(policy, sample_reward, seconds, pull_count=3000):
    """Run with a duration of `seconds[arm]` per pull, and return each arm's share of the time."""
    streams = create_streams(sample_reward, len(seconds))
    for _ in range(pull_count):
        [(arm, _)] = policy.select_arms(1)
        policy.start_pulls(arm, 1)
        policy.observe_scores(arm, [next(streams[arm])], seconds[arm])
    totals = [count * duration for count, duration in zip(policy.pull_counts, seconds, strict=True)]
    return [total / sum(totals) for total in totals]


@pytest.mark.parametrize("kind", ["pareto", "discrete", "rare ceiling", "flaky"])
@pytest.mark.parametrize("worker_count", [1, 16])
def test_increasing_transformation_changes_no_decision(kind, worker_count):
    def record_decisions(transform):
        def sample_reward(rng, arm, pull):
            score = REWARD_SAMPLERS[kind](rng, arm, pull)
            return FAILED_SCORE if score == FAILED_SCORE else transform(score)

        policy = create_tail_rank()
        streams = create_streams(sample_reward, 3)
        return [[*policy.pull_counts] for _ in run_parallel(policy, streams, 2000, worker_count)]

    assert (
        record_decisions(float)
        == record_decisions(math.asinh)
        == record_decisions(lambda x: x**3 - 1000)
    )
    assert record_decisions(float) != record_decisions(lambda x: -x)


@pytest.mark.parametrize("dominated_score", [FAILED_SCORE, -1.0])
def test_dominated_arm_is_pulled_rarely_but_indefinitely(dominated_score):
    def sample_reward(rng, arm, pull):
        return rng.paretovariate(1.1) if arm else dominated_score

    policy = create_tail_rank()
    streams = create_streams(sample_reward, 3)
    counts = [
        run_sequential(policy, streams, pull_count).pull_counts[0]
        for pull_count in (1000, 9000, 90_000)
    ]
    assert 2 * counts[0] < counts[1] < counts[2] / 2
    assert counts[2] < 2000


def test_every_arm_is_pulled_before_any_is_repeated():
    assert (
        run_sequential(
            create_tail_rank(20), create_streams(REWARD_SAMPLERS["pareto"], 20), 20
        ).pull_counts
        == [1] * 20
    )


@pytest.mark.parametrize("bulk_size", [1, 5000])
def test_memory_is_bounded_for_increasing_rewards(bulk_size):
    policy = create_tail_rank()
    for start in range(0, 20_000, bulk_size):
        record_scores(policy, start % 3, *map(float, range(start, start + bulk_size)))
    assert policy.get_stats().stored_value_count <= 3 + 1 + 0.6 * math.log(21_000) ** 3


def test_durations_are_ignored_when_pulls_are_the_cost():
    uneven_policy = create_tail_rank(2)
    even_policy = create_tail_rank(2)
    run_with_durations(uneven_policy, REWARD_SAMPLERS["pareto"], [0.1, 10])
    run_with_durations(even_policy, REWARD_SAMPLERS["pareto"], [1, 1])
    assert uneven_policy.pull_counts == even_policy.pull_counts


@pytest.mark.parametrize(("slow_scale", "expected_arm"), [(3, 0), (100, 1)])
def test_time_is_allocated_to_the_arm_with_more_records_per_second(slow_scale, expected_arm):
    def sample_reward(rng, arm, pull):
        return rng.paretovariate(2) * (slow_scale if arm else 1)

    assert (
        run_with_durations(create_tail_rank(2, cost="time"), sample_reward, [0.1, 10], 20_000)[
            expected_arm
        ]
        > 0.7
    )


def test_slow_arm_with_a_better_extreme_tail_is_not_starved():
    def sample_reward(rng, arm, pull):
        return rng.expovariate(1) * (2.5 if arm else 1)

    assert (
        run_with_durations(create_tail_rank(2, cost="time"), sample_reward, [0.1, 10], 20_000)[1]
        > 0.5
    )


def test_arm_that_repeats_its_best_reward_gets_fewer_pulls():
    def sample_reward(rng, arm, pull):
        return rng.random() if arm else rng.choice([0.9, 0.95, 0.99])

    assert (
        run_sequential(create_tail_rank(2), create_streams(sample_reward, 2), 100).pull_counts[1]
        > 60
    )


def test_pausing_an_arm_early_in_a_round_of_many_arms():
    policy = create_tail_rank(10_000)
    record_scores(policy, 0, *map(float, range(1000, 1130)))
    for count in range(1, 300):
        record_scores(policy, 1, 1000.0 - count)
        if count % 20 == 0:
            policy.set_paused(2, True)
            assert policy.strides[0] < policy.strides[1] < math.inf


def test_arm_that_fails_fast_gets_no_extra_pulls():
    def sample_reward(rng, arm, pull):
        return rng.random() if arm else FAILED_SCORE

    policy = create_tail_rank(2, cost="time")
    run_with_durations(policy, sample_reward, [0.001, 10])
    assert policy.pull_counts[0] < 300
