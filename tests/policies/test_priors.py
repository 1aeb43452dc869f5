"""How the policies use the ranks and the costs of a prior."""

import math
import random

import pytest
from msgspec import msgpack

from qomax_server.errors import InvalidArgument
from qomax_server.policies import POLICIES, create_policy
from tests.policies.harness import create_streams, record_scores, run_sequential

ARM_COUNT = 20
PRIOR_POLICIES = ["tail-rank", "rising-rank"]
with_prior_policies = pytest.mark.parametrize("name", PRIOR_POLICIES)


def create_with_prior(name, order, *, seed=1, log_costs=frozendict(), **options):
    """`order` lists the arms from the prior's best to its worst."""
    policy = create_policy(name, len(order), seed=seed, options=options)
    mean = math.lgamma(len(order) + 1) / len(order)
    policy.set_prior({arm: math.log(rank) - mean for rank, arm in enumerate(order, 1)}, log_costs)
    return policy


def run_pulls(policy, pull_count, max_bulk_size=None):
    """Arm 0 is the best, and each later arm is worse."""
    streams = create_streams(lambda rng, arm, pull: rng.gauss(-arm / 2, 1), ARM_COUNT)
    return run_sequential(policy, streams, pull_count, max_bulk_size).pull_counts


@with_prior_policies
def test_correct_prior_skips_most_arms_but_tries_its_worst(name):
    policy = create_with_prior(name, range(ARM_COUNT))
    assert policy.select_arms(1) == [(0, 1)]
    pull_counts = run_pulls(policy, ARM_COUNT)
    assert sum(pull_counts[:3]) >= 12
    assert [count > 0 for count in pull_counts[10:]] == [False] * 9 + [True]


@with_prior_policies
def test_reversed_prior_is_abandoned_after_its_control(name):
    pull_counts = run_pulls(create_with_prior(name, range(ARM_COUNT)[::-1]), ARM_COUNT + 6)
    assert min(pull_counts) >= 1
    assert pull_counts[-1] <= 3


@with_prior_policies
@pytest.mark.parametrize("seed", range(3))
def test_any_prior_fades(name, seed):
    order = random.Random(seed).sample(range(ARM_COUNT), ARM_COUNT) if seed else range(ARM_COUNT)
    assert min(run_pulls(create_with_prior(name, order), 4 * ARM_COUNT)) >= 1
    expected = run_pulls(create_policy(name, ARM_COUNT, seed=1), 2000)
    assert run_pulls(create_with_prior(name, order), 2000)[0] == pytest.approx(expected[0], 0.05)


@with_prior_policies
def test_prior_with_equal_ranks_changes_no_decision(name):
    policy = create_policy(name, ARM_COUNT, seed=1)
    policy.set_prior(dict.fromkeys(range(ARM_COUNT), 0.0), {})
    assert run_pulls(policy, 30) == run_pulls(create_policy(name, ARM_COUNT, seed=1), 30)


@with_prior_policies
def test_bulk_selection_and_snapshots_change_no_decision(name):
    policy = create_with_prior(name, range(ARM_COUNT))
    run_pulls(policy, 25)
    restored = msgpack.decode(msgpack.encode(policy), type=type(policy))
    sequence = policy.select_sequence(50)
    restored.start_pulls(sequence[0], 1)
    assert dict(restored.select_arms(49)) == {arm: sequence[1:].count(arm) for arm in sequence[1:]}
    bulk, single = (create_with_prior(name, range(ARM_COUNT)) for _ in range(2))
    assert run_pulls(bulk, 300) == run_pulls(single, 300, max_bulk_size=1)


@with_prior_policies
def test_added_arm_is_tried_at_once(name):
    policy = create_with_prior(name, range(ARM_COUNT))
    run_pulls(policy, 5)
    policy.add_arms(1)
    assert policy.select_arms(1) == [(ARM_COUNT, 1)]


@with_prior_policies
def test_subset_follows_the_prior(name):
    policy = create_with_prior(name, range(ARM_COUNT))
    allocations = policy.select_from_subset(4, [15, 2, 12], [[] for _ in range(ARM_COUNT)])
    assert allocations == [(2, 4)]


@with_prior_policies
@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_prior_costs_apply_to_untried_arms_in_any_unit(name, unit):
    policy = create_policy(name, 3, seed=1, options={"cost": "reported"})
    policy.set_prior({}, {0: 0.0, 1: math.log(100), 2: math.log(0.01)})
    policy.start_pulls(0, 1)
    policy.observe_scores(0, [1.0], unit)
    costs = policy.pull_costs.compute_relative_costs(policy.best_scores, [0, 1, 2])
    assert costs == pytest.approx([0.01, 1, 0.001])
    counts = dict(policy.select_from_subset(100, [1, 2], [[(1.0, 0)], [], []]))
    assert counts[2] > 10 * counts[1]


@with_prior_policies
def test_first_round_of_a_wide_study_is_not_split(name):
    policy = create_with_prior(name, range(2000))
    for arm in range(1999):
        record_scores(policy, arm, 1.0)
    assert policy.counters.rounds == 0


@pytest.mark.parametrize("name", [name for name in POLICIES if name not in PRIOR_POLICIES])
def test_other_policies_reject_a_prior(name):
    with pytest.raises(InvalidArgument, match=r"^prior: .* tail-rank or rising-rank"):
        create_policy(name, 2, seed=1, budget=100).set_prior({}, {})
