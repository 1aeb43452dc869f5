"""The documented properties of QoMax-SDA."""

import copy
import itertools
import math
import random
import statistics
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qomax_server.policies import FAILED_SCORE, Duels, create_policy
from qomax_server.policies.batches import Batch, ceil, compute_quantile
from qomax_server.policies.qomax_sda import MAX_QUEUE_LENGTH
from tests.policies.harness import (
    REWARD_SAMPLERS,
    create_streams,
    record_scores,
    run_parallel,
    run_sequential,
)


def create_sda(arm_count, seed=0, **options):
    return create_policy("qomax-sda", arm_count, seed=seed, options=options)


def run_forced_rounds():
    """Return a policy with two arms of 4 batches of 6. Arm 0 leads, with maxima 10, 20, 30, 40."""
    policy = create_sda(2)
    # Rounds 1 to 6 take 1, 3, 5, 3, 3 and 9 rewards. These indices are the batches' first queries.
    first_query_scores = {0: 10.0, 2: 20.0, 6: 30.0, 18: 40.0}
    record_scores(policy, 0, *[first_query_scores.get(index, 1.0) for index in range(24)])
    record_scores(policy, 1, *[5.0] * 24)
    return policy


def test_qomax_is_an_order_statistic():
    assert compute_quantile([4.0, 1.0, 3.0, 2.0], 0.5) == 2.0
    assert compute_quantile([4.0, 1.0, 3.0, 2.0, 5.0], 0.5) == 3.0
    assert compute_quantile(list(range(1, 21)), 0.55) == 11
    assert compute_quantile([FAILED_SCORE, FAILED_SCORE, 1.0], 0.5) == FAILED_SCORE


def test_batch_counts_tolerate_float_rounding():
    assert [ceil(n ** (2 / 3)) for n in (1, 2, 3, 6, 8, 9, 27, 1000)] == [1, 2, 3, 4, 4, 5, 9, 100]


def test_first_six_rounds_are_forced_and_take_24_pulls_per_arm():
    policy = create_sda(3)
    for required_count in (1, 3, 5, 3, 3, 9):
        assert policy.required_by_arm == {0: required_count, 1: required_count, 2: required_count}
        for arm in range(3):
            record_scores(policy, arm, *[arm + index / 100 for index in range(required_count)])
    assert policy.pull_counts == [24, 24, 24]
    assert policy.leader == 2
    assert policy.counters.duels[0].lost == policy.counters.duels[1].lost == 1
    assert policy.required_by_arm == {2: 4}


def test_rounds_match_a_worked_example():
    policy = run_forced_rounds()
    # Round 7: 5 loses to the second smallest of 10, 20, 30, 40. The leader adds no batch.
    assert (policy.round, policy.leader, policy.required_by_arm) == (7, 0, {0: 4})
    assert policy.get_stats().qomax == [20.0, 5.0]

    # Round 8: query 1 has left the window of 6, whose maxima are now 2, 3, 8, 9. 5 beats 3.
    record_scores(policy, 0, 2.0, 3.0, 8.0, 9.0)
    assert (policy.round, policy.required_by_arm) == (8, {1: 4})

    # Round 9: both have 7 queries. The higher QoMax leads, and query 1 is back in the window.
    record_scores(policy, 1, 5.0, 5.0, 5.0, 5.0)
    assert (policy.round, policy.leader, policy.required_by_arm) == (9, 0, {0: 4})

    # Round 10: the window's maxima are 2, 5, 8, 9, a tie. Both are queried. The leader's 9 queries
    # require 5 batches, so it needs 4 + 9 scores. The challenger's 8 require 4 batches.
    record_scores(policy, 0, 1.0, 5.0, 1.0, 1.0)
    assert (policy.round, policy.required_by_arm) == (10, {0: 13, 1: 4})
    duels = policy.counters.duels[1]
    assert (duels.won, duels.tied, duels.lost) == (1, 1, 2)


def test_batch_stores_its_suffix_maxima():
    batch = Batch()
    batch.extend([3.0, 9.0, 4.0, 7.0, 7.0, 1.0, 2.0], max_pair_count=99)
    assert batch == Batch([2, 5, 7], [9.0, 7.0, 2.0])
    assert [batch.get_maximum_after(query) for query in range(7)] == [9, 9, 7, 7, 7, 2, 2]


def test_full_batch_drops_the_pair_whose_neighbours_are_closest_in_log_age():
    batch = Batch()
    batch.extend([-1.0, -2.0, -3.0, -4.0, -5.0, -6.0], max_pair_count=4)
    # Of ages 5 4 3 2 1, age 4 is dropped: 5/3 is the smallest ratio of neighbours.
    # Of ages 6 4 3 2 1, age 4 is dropped: 6/3 is the first smallest ratio.
    assert batch.queries == [1, 4, 5, 6]


def run_reference_rounds(streams, arm_order, q, safeguards):
    """Run the documented algorithm, storing every reward. Yield each round's leader and duels."""
    arm_batches = [[] for _ in streams]
    leader = None
    duels = [Duels() for _ in streams]

    def count_queries(arm):
        return len(arm_batches[arm][0]) if arm_batches[arm] else 0

    def compute_qomax(batches):
        maxima = sorted(map(max, batches))
        return maxima[math.ceil(Fraction(str(q)) * len(maxima)) - 1] if maxima else FAILED_SCORE

    def add_batches(arm, count, size):
        while len(arm_batches[arm]) < count:
            arm_batches[arm].append([next(streams[arm]) for _ in range(size)])

    round_number = 0
    while True:
        round_number += 1
        score_count = max(3, sum(len(batch) for batches in arm_batches for batch in batches))
        max_batch_count = math.ceil(2 * math.log(score_count)) if safeguards else math.inf
        obligation = max(5, math.log(round_number) ** 1.5)
        leader = max(
            arm_order,
            key=lambda arm: (count_queries(arm), compute_qomax(arm_batches[arm]), arm == leader),
        )
        is_at_ceiling = (
            safeguards
            and len(arm_batches[leader]) > 1
            and len(set(map(max, arm_batches[leader]))) == 1
        )
        outcomes = {}
        for arm in set(arm_order) - {leader}:
            challenger_qomax = compute_qomax(arm_batches[arm])
            leader_qomax = compute_qomax(
                [
                    batch[-count_queries(arm) :]
                    for batch in arm_batches[leader][: len(arm_batches[arm])]
                ]
            )
            is_tied = challenger_qomax == leader_qomax or is_at_ceiling
            outcome = "won" if challenger_qomax > leader_qomax else "tied" if is_tied else "lost"
            if count_queries(arm) <= obligation:
                outcome = "forced"
            outcomes[arm] = outcome
            setattr(duels[arm], outcome, getattr(duels[arm], outcome) + 1)
        yield leader, duels
        queried_arms = [arm for arm, outcome in outcomes.items() if outcome != "lost"]
        if count_queries(leader) <= obligation or not {"forced", "won"} & set(outcomes.values()):
            queried_arms.append(leader)
        for arm in queried_arms:
            query_count = count_queries(arm) + 1
            for batch in arm_batches[arm]:
                batch.append(next(streams[arm]))
            batch_count = next(b for b in itertools.count(1) if b**3 >= query_count**2)
            add_batches(
                arm,
                1 if queried_arms == [leader] else min(max_batch_count, batch_count),
                query_count,
            )
        add_batches(leader, max(map(len, arm_batches)), count_queries(leader))
        if safeguards and all(
            max(batch) == FAILED_SCORE for batches in arm_batches for batch in batches
        ):
            arm_batches = [[] for _ in streams]
            round_number = 0


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    kind=st.sampled_from(["pareto", "identical", "discrete", "rare ceiling", "flaky", "constant"]),
    arm_count=st.integers(1, 5),
    seed=st.integers(0, 10**6),
    q=st.sampled_from([0.5, 0.9, 0.1]),
    safeguards=st.booleans(),
    max_bulk_size=st.sampled_from([1, 7, None]),
)
def test_duels_match_the_reference_implementation(
    kind, arm_count, seed, q, safeguards, max_bulk_size
):
    policy = create_sda(arm_count, seed, q=q, safeguards=safeguards)
    run_sequential(
        policy, create_streams(REWARD_SAMPLERS[kind], arm_count, seed), 4000, max_bulk_size
    )
    reference_rounds = run_reference_rounds(
        create_streams(REWARD_SAMPLERS[kind], arm_count, seed), policy.active_arms, q, safeguards
    )
    leader, duels = next(itertools.islice(reference_rounds, policy.counters.rounds - 1, None))
    assert (policy.leader, policy.counters.duels) == (leader, duels)


@pytest.mark.parametrize("kind", REWARD_SAMPLERS)
def test_rounds_and_duels_are_the_same_for_1_and_64_workers(kind):
    def record_rounds(worker_count, pull_count):
        policy = create_sda(4, seed=3)
        rounds = {}
        for _ in run_parallel(
            policy, create_streams(REWARD_SAMPLERS[kind], 4), pull_count, worker_count
        ):
            if policy.counters.rounds not in rounds:
                rounds[policy.counters.rounds] = policy.leader, copy.deepcopy(policy.counters)
            assert max(map(len, policy.queues)) <= 2 * worker_count
        return rounds

    sequential_rounds = record_rounds(worker_count=1, pull_count=8000)
    parallel_rounds = record_rounds(worker_count=64, pull_count=8000)
    assert len(parallel_rounds) > 10
    assert parallel_rounds.items() <= sequential_rounds.items()


@pytest.mark.parametrize("kind", ["decreasing", "constant", "identical"])
def test_stored_values_stay_under_the_bound(kind):
    policy = create_sda(3)
    streams = create_streams(REWARD_SAMPLERS[kind], 3)
    total_pull_count = 0
    for pull_count in (100, 900, 9000, 90_000):
        run_sequential(policy, streams, pull_count)
        total_pull_count += pull_count
        bound = math.ceil(2 * math.log(total_pull_count)) * (
            math.ceil(3 * math.log(total_pull_count)) + 8
        )
        for arm in policy.arms:
            assert 0 < sum(len(batch.scores) for batch in arm.batches) <= bound


def test_queue_length_is_capped():
    policy = create_sda(2)
    record_scores(policy, 0, *[1.0] * (MAX_QUEUE_LENGTH + 500))
    assert policy.get_stats().queued_value_count == MAX_QUEUE_LENGTH


@pytest.mark.parametrize("kind", ["constant", "failing"])
def test_equal_arms_share_the_pulls_and_the_leader_is_stable(kind):
    policy = run_sequential(create_sda(4), create_streams(REWARD_SAMPLERS[kind], 4), 4000)
    assert policy.counters.leader_changes == 0
    assert max(policy.pull_counts) - min(policy.pull_counts) <= 1


def test_constant_arm_does_not_starve_the_others():
    def sample_reward(rng, arm, pull):
        return 1000.0 if arm == 0 else rng.random()

    assert (
        min(run_sequential(create_sda(5), create_streams(sample_reward, 5), 10_000).pull_counts)
        > 1500
    )
    assert (
        min(
            run_sequential(
                create_sda(5, safeguards=False), create_streams(sample_reward, 5), 10_000
            ).pull_counts
        )
        < 300
    )


def test_initial_failures_do_not_consume_the_forced_rounds():
    policy = run_sequential(create_sda(2), create_streams(REWARD_SAMPLERS["failing"], 2), 500)
    run_sequential(policy, create_streams(REWARD_SAMPLERS["pareto"], 2), 46)
    assert policy.round == 6


def test_arm_without_scores_does_not_get_every_worker():
    policy = create_sda(4)
    for _ in range(40):
        [(arm, count)] = policy.select_arms(1)
        policy.start_pulls(arm, count)
    assert policy.pull_counts == [10] * 4


def test_late_arm_is_explored_and_adds_no_leader_batches():
    def sample_reward(rng, arm, pull):
        return rng.random() * (1 + arm) ** 3

    streams = create_streams(sample_reward, 3)
    policy = run_sequential(create_sda(2), streams, 5000)
    batch_count = policy.arms[1].planned_batch_count
    policy.add_arms(1)
    run_sequential(policy, streams, 3000)
    assert policy.pull_counts[2] > 2500
    assert policy.arms[1].planned_batch_count == batch_count < policy.arms[2].planned_batch_count


def test_no_round_waits_for_a_paused_arm():
    policy = create_sda(3)
    streams = create_streams(REWARD_SAMPLERS["pareto"], 3)
    run_sequential(policy, streams, 20)
    pull_count = policy.pull_counts[0]
    policy.set_paused(0, True)
    run_sequential(policy, streams, 500)
    assert policy.pull_counts[0] == pull_count
    assert policy.round > 20
    policy.set_paused(0, False)
    assert 0 in policy.required_by_arm


PAPER_PROBLEMS = {
    "paper-1": (3, 0.611, lambda rng, arm: rng.paretovariate((2.1, 2.3, 1.3, 1.1, 1.9)[arm])),
    "paper-7": (0, 0.6105, lambda rng, arm: rng.lognormvariate(*LOG_NORMAL_PARAMETERS[arm])),
}
LOG_NORMAL_PARAMETERS = [(1, 4), (1.5, 3), (2, 2), (3, 1), (3.5, 0.5)]


@pytest.mark.parametrize("problem", PAPER_PROBLEMS)
def test_best_arm_share_agrees_with_the_authors_code(problem):
    best_arm, expected_share, sample_reward = PAPER_PROBLEMS[problem]
    rng = random.Random(1)
    streams = [map(sample_reward, itertools.repeat(rng), itertools.repeat(arm)) for arm in range(5)]
    shares = [
        run_sequential(create_sda(5, seed), streams, 1000).pull_counts[best_arm] / 1000
        for seed in range(600)
    ]
    # The authors interpolate the quantile, which changes the share by up to 0.03.
    # Their standard error is 0.0066.
    assert statistics.mean(shares) == pytest.approx(expected_share, abs=0.03 + 3 * 0.0066)
