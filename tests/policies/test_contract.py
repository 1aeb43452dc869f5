"""The contract that every policy must satisfy for the server and the lab."""

import contextlib
import itertools
import math
import random
import sys
from unittest.mock import patch

import msgspec
import pytest
from msgspec import msgpack

from qomax_server.errors import InvalidArgument
from qomax_server.policies import FAILED_SCORE, POLICIES, create_policy, parse_options
from qomax_server.store import codec
from qomax_server.study import journal
from tests.policies.harness import (
    REWARD_SAMPLERS,
    create_streams,
    record_scores,
    run_parallel,
    run_sequential,
)

pytestmark = pytest.mark.parametrize("name", POLICIES)

EXTREME_SCORES = [
    sys.float_info.max,
    -sys.float_info.max,
    1e308,
    5e-324,
    -5e-324,
    0.0,
    -1.0,
    FAILED_SCORE,
]
EDGE_CASE_SAMPLERS = REWARD_SAMPLERS | {
    "extreme": lambda rng, arm, pull: rng.choice(EXTREME_SCORES[arm % 3 :]),
    "tiny": lambda rng, arm, pull: 5e-324 * rng.randint(0, 3),
}
POLICIES_REQUIRING_BUDGET = {"qomax-etc", "extreme-hunter", "extreme-etc", "threshold-ascent"}


def create_test_policy(name, arm_count=3, budget=3000, seed=1):
    return create_policy(name, arm_count, seed=seed, budget=budget)


def sample_one_heavy_tail(rng, arm, pull):
    return rng.paretovariate(1.2 if arm == 1 else 6)


def assign_pulls(policy, pull_count):
    """Start pulls as `NextArm` does. Return their arms, and the number of `select_arms` calls."""
    arms = []
    call_count = 0
    while remaining_count := pull_count - len(arms):
        allocations = policy.select_arms(remaining_count)
        assert 1 <= sum(count for _, count in allocations) <= remaining_count
        for arm, count in allocations:
            assert count > 0
            assert arm in policy.active_arms
            policy.start_pulls(arm, count)
            arms += [arm] * count
        call_count += 1
    return arms, call_count


def create_state(name, seed):
    policy = create_test_policy(name, budget=100, seed=seed)
    return journal.PolicyState(policy, [[] for _ in policy.pull_counts])


def generate_records(policy, sample_reward, seed, step_count=400):
    """Yield the journal records of a random study. The caller must apply each one to `policy`."""
    rng = random.Random(seed)
    pending_arms = [arm for arm, count in enumerate(policy.pending_counts) for _ in range(count)]
    trial_numbers = itertools.count()

    def build_scores_record(arm, count=1):
        return journal.ScoresObserved(
            arm=arm,
            trial_numbers=list(itertools.islice(trial_numbers, count)),
            scores=[
                float(sample_reward(rng, arm, policy.pull_counts[arm] + offset))
                for offset in range(count)
            ],
            costs=[rng.choice([0.0, 0.01, 60.0]) / count] * count,
        )

    for _ in range(step_count):
        arm = rng.randrange(len(policy.pull_counts))
        draw = rng.random()
        if draw < 0.4 and policy.active_arms:
            initial_state = msgpack.encode(policy)
            limit = rng.choice([1, 1, 3, 30])
            allocations = policy.select_arms(limit)
            assert policy.select_arms(limit) == allocations
            assert msgpack.encode(policy) == initial_state
            assert 1 <= sum(count for _, count in allocations) <= limit
            for selected_arm, count in allocations:
                assert selected_arm in policy.active_arms
                pending_arms += [selected_arm] * count
                yield journal.PullsStarted([(selected_arm, count)])
        elif draw < 0.8:
            rng.shuffle(pending_arms)
            for _ in range(min(len(pending_arms), rng.choice([1, 5, 1000]))):
                yield build_scores_record(pending_arms.pop())
        elif draw < 0.85 and pending_arms:
            yield journal.PullsCancelled(pending_arms.pop(), count=1)
        elif draw < 0.93:  # A late result, or imported trials.
            count = rng.choice([1, 40])
            yield journal.PullsStarted([(arm, count)])
            yield build_scores_record(arm, count)
        elif draw < 0.985:
            yield journal.PauseSet(arm, paused=rng.random() < 0.4)
        elif draw < 0.99:
            yield journal.ArmsAdded(count=1)
        else:
            yield journal.BudgetSet(rng.choice([1, 30, 300]))
    arms = range(len(policy.pull_counts))
    assert policy.pending_counts == [pending_arms.count(arm) for arm in arms]


def restore_from_snapshot(name, state):
    """Return a copy of `state`, made by encoding and decoding a snapshot."""
    encoded_state = codec.encode_policy_state(state)
    blob = codec.encode_snapshot(
        codec.Snapshot(study_id=1, epoch=0, sequence=1, encoded_state=encoded_state)
    )
    return codec.decode_policy_state(codec.decode_snapshot(blob).encoded_state, name)


def reject_selection(*_):
    raise AssertionError("select_arms was called during a replay")


def replay_records(state, records):
    """Encode and decode `records`, and apply them to `state` with `select_arms` disabled."""
    with patch.object(type(state.policy), "select_arms", reject_selection):
        for record in codec.decode_records(codec.encode_records(records)):
            record.apply(state)
    return state


def assert_states_equal(actual, expected):
    assert codec.encode_policy_state(actual) == codec.encode_policy_state(expected)
    # This comparison does not depend on the codec, and fails if either state contains a NaN.
    assert msgspec.to_builtins(actual) == msgspec.to_builtins(expected)


@pytest.mark.parametrize("kind", EDGE_CASE_SAMPLERS)
def test_restored_and_rebuilt_policies_equal_the_live_policy(name, kind):
    for seed in range(2):
        live = create_state(name, seed)
        rebuilt = create_state(name, seed)
        restored = restore_from_snapshot(name, live)
        new_records = []
        leader_change_count = 0
        records = generate_records(live.policy, EDGE_CASE_SAMPLERS[kind], seed)
        for index, record in enumerate(records):
            record.apply(live)
            new_records.append(record)
            stats = live.policy.get_stats()
            assert stats.leader in {None, *range(len(live.policy.pull_counts))}
            assert stats.counters.leader_changes >= leader_change_count
            assert not any(map(math.isnan, stats.qomax))
            leader_change_count = stats.counters.leader_changes
            if index % 7 == 0:
                assert_states_equal(replay_records(rebuilt, new_records), live)
                assert_states_equal(replay_records(restored, new_records), live)
                new_records.clear()
                restored = restore_from_snapshot(name, live)
                assert_states_equal(restored, live)
                if live.policy.active_arms:
                    assert restored.policy.select_arms(5) == live.policy.select_arms(5)


@pytest.mark.parametrize("kind", EDGE_CASE_SAMPLERS)
def test_restored_and_rebuilt_policies_continue_like_the_live_policy(name, kind):
    def continue_study(state, seed):
        """Run 100 steps in which `state` selects its own arms, and return their records."""
        records = []
        for record in generate_records(state.policy, EDGE_CASE_SAMPLERS[kind], seed, 100):
            record.apply(state)
            records.append(record)
        return records

    live = create_state(name, seed=0)
    all_records = continue_study(live, seed=0)
    for seed in range(1, 4):
        restored = restore_from_snapshot(name, live)
        rebuilt = replay_records(create_state(name, seed=0), all_records)
        expected_records = continue_study(live, seed)
        for recovered in restored, rebuilt:
            assert continue_study(recovered, seed) == expected_records
            assert_states_equal(recovered, live)
        all_records += expected_records


def test_mutators_return_their_leader_changes(name):
    total_change_count = 0
    for seed, sample_reward in enumerate(REWARD_SAMPLERS.values()):
        state = create_state(name, seed)
        policy = state.policy
        leaders = []
        for record in generate_records(policy, sample_reward, seed):
            leaders += record.apply(state)  # The return value of the policy's mutator.
            assert policy.leader == (leaders[-1] if leaders else None), record
            # The counter excludes the first leader.
            assert policy.get_stats().counters.leader_changes == len(leaders[1:]), record
        assert all(previous != current for previous, current in itertools.pairwise(leaders))
        total_change_count += len(leaders[1:])
    assert total_change_count > 0


@pytest.mark.parametrize("kind", EDGE_CASE_SAMPLERS)
def test_bulk_selection_equals_sequential_selection(name, kind):
    def compute_pull_counts(max_bulk_size):
        streams = create_streams(EDGE_CASE_SAMPLERS[kind], 3)
        return run_sequential(create_test_policy(name), streams, 3000, max_bulk_size).pull_counts

    assert compute_pull_counts(None) == compute_pull_counts(7) == compute_pull_counts(1)


@pytest.mark.parametrize("worker_count", [1, 32])
def test_heaviest_tail_leads_and_gets_most_pulls(name, worker_count):
    shares = []
    leaders = []
    for seed in range(5):
        policy = create_test_policy(name, seed=seed)
        for _ in run_parallel(
            policy, create_streams(sample_one_heavy_tail, 3, seed), 3000, worker_count
        ):
            pass
        shares.append(policy.pull_counts[1] / sum(policy.pull_counts))
        leaders.append(policy.get_stats().leader)
    assert leaders == [1] * 5
    median_share = sorted(shares)[2]
    assert (
        median_share == pytest.approx(1 / 3, abs=0.01)
        if name == "round-robin"
        else median_share > 0.55
    )


def test_always_failing_arm_loses_to_negative_rewards(name):
    def sample_reward(rng, arm, pull):
        return FAILED_SCORE if arm == 0 else -1e6 - rng.random()

    for seed in range(5):
        policy = run_sequential(
            create_test_policy(name, seed=seed), create_streams(sample_reward, 3, seed), 3000
        )
        assert policy.get_stats().leader != 0
        assert policy.pull_counts[0] <= (1000 if name == "round-robin" else 600)


def test_no_arm_is_preferred_when_all_pulls_fail(name):
    policy = run_sequential(
        create_test_policy(name), create_streams(REWARD_SAMPLERS["failing"], 3), 3000
    )
    assert min(policy.pull_counts) > 900


def test_arm_that_recovers_from_a_long_outage_becomes_the_leader(name):
    def sample_reward(rng, arm, pull):
        return rng.random() if arm == 1 and pull >= 600 else FAILED_SCORE

    policy = run_sequential(create_test_policy(name), create_streams(sample_reward, 3), 3000)
    assert policy.get_stats().leader == 1
    assert policy.pull_counts[1] >= (1000 if name == "round-robin" else 1500)


def test_seed_breaks_ties(name):
    assert {create_test_policy(name, seed=seed).select_arms(1)[0][0] for seed in range(30)} == {
        0,
        1,
        2,
    }


def test_leader_change_is_counted(name):
    policy = create_test_policy(name, arm_count=2)
    assert policy.get_stats().leader is None
    record_scores(policy, 0, 2.0)
    record_scores(policy, 1, 1.0)
    assert (policy.get_stats().leader, policy.get_stats().counters.leader_changes) == (0, 0)

    def sample_reward(rng, arm, pull):
        return 100 * rng.paretovariate(1.2) if arm else rng.random()

    stats = run_sequential(policy, create_streams(sample_reward, 2), 2900).get_stats()
    assert stats.leader == 1
    assert stats.counters.leader_changes % 2 == 1


@pytest.mark.parametrize("bulk_size", [1, 40])
def test_pulls_are_balanced_before_any_score(name, bulk_size):
    policy = create_test_policy(name, arm_count=4)
    for _ in range(40 // bulk_size):
        assign_pulls(policy, bulk_size)
    assert max(policy.pull_counts) - min(policy.pull_counts) <= 2


def test_slow_arm_does_not_get_every_worker(name):
    policy = create_test_policy(name)
    streams = create_streams(REWARD_SAMPLERS["identical"], 3)
    for _ in range(300):
        [arm], _ = assign_pulls(policy, 1)
        if arm != 0:
            policy.observe_scores(arm, [next(streams[arm])], 1.0)
    assert policy.pull_counts[0] <= 200


@pytest.mark.parametrize("kind", ["pareto", "constant", "failing"])
@pytest.mark.parametrize("rewards_per_arm", [0, 1, 30])
def test_10000_trials_over_1000_arms_take_few_calls(name, kind, rewards_per_arm):
    # A call may scan every arm, so one call per trial would block the event loop.
    policy = create_test_policy(name, arm_count=1000, budget=20)
    for arm, stream in enumerate(
        create_streams(REWARD_SAMPLERS[kind], 1000) if rewards_per_arm else []
    ):
        record_scores(policy, arm, *[next(stream) for _ in range(rewards_per_arm)])
    _, call_count = assign_pulls(policy, 10_000)
    assert call_count <= 30


def test_cancelling_pulls_restores_the_previous_state(name):
    policy = run_sequential(
        create_test_policy(name), create_streams(REWARD_SAMPLERS["pareto"], 3), 100
    )
    initial_state = msgpack.encode(policy)
    for arm in assign_pulls(policy, 50)[0]:
        policy.cancel_pulls(arm, 1)
    assert msgpack.encode(policy) == initial_state


def test_pausing_the_leader_and_then_every_arm(name):
    streams = create_streams(sample_one_heavy_tail, 3)
    policy = run_sequential(create_test_policy(name), streams, 2500)
    policy.set_paused(1, True)
    initial_count = policy.pull_counts[1]
    assert run_sequential(policy, streams, 200).pull_counts[1] == initial_count

    pending_arms, _ = assign_pulls(policy, 5)
    policy.set_paused(0, True)
    policy.set_paused(2, True)
    for arm in pending_arms:
        policy.observe_scores(arm, [1.0], 1.0)
    policy.get_stats()
    policy.set_paused(1, False)
    assert run_sequential(policy, streams, 200).pull_counts[1] == initial_count + 200


def test_better_arm_added_late_becomes_the_leader(name):
    def sample_reward(rng, arm, pull):
        return 100 * rng.paretovariate(1.2) if arm == 2 else rng.paretovariate(6)

    streams = create_streams(sample_reward, 3)
    policy = run_sequential(create_test_policy(name, arm_count=2), streams, 1500)
    policy.add_arms(1)
    assert run_sequential(policy, streams, 1500).pull_counts[2] >= 1000
    assert run_sequential(policy, streams, 5000).get_stats().leader == 2


def test_policy_continues_past_its_budget_and_under_a_new_budget(name):
    streams = create_streams(sample_one_heavy_tail, 3)
    policy = run_sequential(create_test_policy(name, budget=50), streams, 400)
    policy.set_budget(4000)
    assert run_sequential(policy, streams, 3600).get_stats().leader == 1


def test_budget_can_be_removed_unless_the_policy_requires_one(name):
    policy = run_sequential(
        create_test_policy(name), create_streams(REWARD_SAMPLERS["pareto"], 3), 100
    )
    initial_state = msgpack.encode(policy)
    with contextlib.suppress(InvalidArgument):
        policy.set_budget(None)
    assert (msgpack.encode(policy) == initial_state) == (name in POLICIES_REQUIRING_BUDGET)
    if name in POLICIES_REQUIRING_BUDGET:
        with pytest.raises(InvalidArgument, match="budget"):
            create_test_policy(name, budget=None)


@pytest.mark.parametrize("kind", ["pareto", "decreasing", "constant"])
def test_memory_stays_within_the_documented_bound(name, kind):
    arm_count = 3
    pull_count = 20_000
    log_t = math.log(pull_count)
    bound = {
        "qomax-sda": arm_count * math.ceil(2 * log_t) * (math.ceil(3 * log_t) + 8),
        "rising-rank": arm_count,
        "tail-rank": arm_count + 0.61 * log_t**3,
        "qomax-etc": arm_count * (log_t**2 + 2),
        "extreme-hunter": arm_count + pull_count,
        "extreme-etc": arm_count * (log_t**3 + 2),
        "max-median": arm_count + pull_count,
        "threshold-ascent": arm_count + 100,
        "max-ucb": arm_count,
        "round-robin": arm_count,
    }[name]
    policy = run_sequential(
        create_test_policy(name, arm_count=arm_count, budget=pull_count),
        create_streams(REWARD_SAMPLERS[kind], arm_count),
        pull_count,
    )
    stored_count = policy.get_stats().stored_value_count
    assert 0 < stored_count <= bound
    # The count matches the encoded size: 9 bytes per float, and up to 4 for its paired integer.
    assert 9 * stored_count <= len(msgpack.encode(policy)) <= 13 * stored_count + 800


def test_invalid_option_is_rejected_by_name(name):
    with pytest.raises(InvalidArgument, match="unknown_option"):
        parse_options(name, {"unknown_option": 1})
    for option in parse_options(name, {}).__struct_fields__:
        for value in "many", -1, math.nan, math.inf, 10**30:
            with pytest.raises(InvalidArgument, match=option):
                parse_options(name, {option: value})
