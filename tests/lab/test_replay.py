"""Tests of replay regret against closed-form results."""

import math

import pytest

from qomax_server.errors import InvalidArgument
from qomax_server.lab import Recording, replay

TASK = {"constant": [1, 1], "variable": [0, 0, 0, 9]}


def replay_round_robin(rewards, horizon=2, runs=50, **options):
    [result] = replay(rewards, ["round-robin"], [horizon], runs, jobs=1, **options)
    return result


def test_regret_is_normalized_by_maximum_minus_median():
    # The oracle pulls the variable arm twice. Round-robin pulls each arm once. The median is 0.5.
    oracle_maximum = 9 * (1 - 0.75**2)
    policy_maximum = 0.75 * 1 + 0.25 * 9
    result = replay_round_robin({"": TASK}, runs=4000)
    assert result.regret_se == pytest.approx(8 * math.sqrt(0.1875 / 4000) / 8.5, rel=0.05)
    assert result.regret == pytest.approx(
        (oracle_maximum - policy_maximum) / 8.5, abs=3 * result.regret_se
    )


def test_tasks_are_sampled_independently_and_degenerate_tasks_are_excluded():
    one_task = replay_round_robin({"a": TASK}, runs=500)
    four_tasks = replay_round_robin(
        {**dict.fromkeys("abcd", TASK), "flat": {"x": [1, 2, 2]}}, runs=500
    )
    assert four_tasks.tasks == 4
    assert four_tasks.regret_se == pytest.approx(one_task.regret_se / 2, rel=0.15)
    assert four_tasks.regret == pytest.approx(one_task.regret, abs=3 * one_task.regret_se)


def test_minimize_negates_rewards():
    losses = {arm: [-reward for reward in rewards] for arm, rewards in TASK.items()}
    assert replay_round_robin({"": losses}, minimize=True) == replay_round_robin({"": TASK})


def test_regret_is_invariant_to_row_order_and_scale():
    transformed = {
        arm: [(reward - 4.5) * 2.0**1021 for reward in TASK[arm][::-1]] for arm in reversed(TASK)
    }
    assert replay_round_robin({"": transformed}).regret == pytest.approx(
        replay_round_robin({"": TASK}).regret
    )


@pytest.mark.parametrize("minimize", [False, True])
def test_run_with_only_failures_scores_worst_reward(minimize):
    sign = -1 if minimize else 1
    arms = {"failing": [math.nan, math.inf], "working": [2 * sign, 2 * sign, 8 * sign]}
    # One pull: the oracle expects 4. Half of the runs fail and get 2, and the others expect 4.
    result = replay_round_robin({"": arms}, horizon=1, runs=2000, minimize=minimize)
    assert result.regret == pytest.approx((4 - 3) / 6, abs=0.025)


@pytest.mark.parametrize("rewards", [{}, {"": {"a": [1, 1]}}, {"": {"a": [math.nan]}}, {"": {}}])
def test_degenerate_rewards_are_rejected(rewards):
    with pytest.raises(InvalidArgument, match="rewards: "):
        replay_round_robin(rewards)


@pytest.fixture
def priced_file(tmp_path):
    """Both arms have the same rewards. `a` is 10 times as fast, and `b` is 10 times as cheap."""
    rows = [
        f"{arm},{n},{costs}" for arm, costs in (("a", "1,5"), ("b", "10,0.5")) for n in range(999)
    ]
    (path := tmp_path / "results.csv").write_text("\n".join(["arm,reward,seconds,cost", *rows]))
    return path


@pytest.mark.parametrize(("cost", "expected_budget"), [("time", 110), ("reported", 55)])
def test_policy_with_cost_option_gains_under_a_cost_budget(priced_file, cost, expected_budget):
    policies = ["round-robin", "tail-rank", f"tail-rank:cost={cost}"]
    round_robin, by_pulls, by_cost = replay(priced_file, policies, [20], 300, jobs=1)
    assert (by_pulls.cost, by_pulls.budget) == (cost, pytest.approx(expected_budget))
    # The oracle makes 110 pulls and round-robin 20. The maximum of n uniform draws is n / (n + 1).
    expected_regret = 2 * (110 / 111 - 20 / 21)
    assert round_robin.regret == pytest.approx(expected_regret, abs=3 * round_robin.regret_se)
    assert by_cost.regret < 0.6 * by_pulls.regret
    assert replay(priced_file, ["tail-rank"], [20], 300, cost=cost, jobs=1) == [by_pulls]


def test_unknown_or_conflicting_cost_is_rejected(priced_file):
    with pytest.raises(
        InvalidArgument, match="requires a column 'seconds', but the arm 'constant'"
    ):
        replay({"": TASK}, ["tail-rank:cost=time"], [10], 1)
    with pytest.raises(InvalidArgument, match="cost 'reported', but the budget measures 'time'"):
        replay(priced_file, ["tail-rank:cost=time", "tail-rank:cost=reported"], [10], 1)


@pytest.mark.parametrize("workers", [1, 4])
def test_free_arm_has_a_finite_pull_count(workers):
    recording = Recording({"": TASK}, costs={"": {"constant": [2], "variable": [0]}})
    [result] = replay(recording, ["tail-rank:cost=reported"], [10], 2, workers=workers)
    assert result.regret == pytest.approx(0)


def test_direction_column_selects_direction(tmp_path):
    rows = [f"{arm},{-reward},minimize" for arm in TASK for reward in TASK[arm]]
    (path := tmp_path / "losses.csv").write_text("\n".join(["arm,reward,direction", *rows]))
    assert replay_round_robin(path) == replay_round_robin({"": TASK})
    with pytest.raises(InvalidArgument, match="direction is maximize; omit --minimize"):
        replay_round_robin(Recording({"": TASK}, direction="maximize"), minimize=True)
