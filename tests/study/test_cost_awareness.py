"""Which arms and parameters a study selects under a limit on time or cost."""

import math
import random
from statistics import fmean

import pytest

from benchmarks.simulated_study import create_study, run_study

UNIT = {"type": "float", "low": 0, "high": 1}
with_limits = pytest.mark.parametrize("limit", ["max_seconds", "max_cost"])


def evaluate_with_wasteful_parameter(arm, params):
    """`waste` multiplies the cost by up to 150, and has no effect on the reward."""
    return -abs(params["x"] - 0.3), math.exp(5 * params["waste"])


def list_waste_values(**fields):
    study = create_study({"a": {"x": UNIT, "waste": UNIT}}, **fields)
    return [result.params["waste"] for result in run_study(study, evaluate_with_wasteful_parameter)]


@with_limits
@pytest.mark.parametrize(("scale", "better_arm"), [(1.5, "cheap"), (10, "expensive")])
def test_arm_with_more_records_per_cost_gets_most_of_the_limit(limit, scale, better_arm):
    generator = random.Random(0)
    prices = {"cheap": 0.1, "expensive": 1}
    scales = {"cheap": 1, "expensive": scale}
    study = create_study({arm: {} for arm in prices}, **{limit: 100})
    results = run_study(
        study, lambda arm, _: (scales[arm] * generator.paretovariate(2), prices[arm])
    )
    assert sum(prices[result.arm] for result in results if result.arm == better_arm) > 60


@with_limits
def test_sampler_minimizes_a_parameter_that_affects_only_cost(limit):
    values = list_waste_values(**{limit: 200})
    assert len(values) > 40
    assert fmean(values) < 0.2


def test_costs_are_ignored_unless_they_are_the_limit():
    expected = list_waste_values(budget=12)
    assert list_waste_values(budget=12, max_cost=1e9, policy_options={"cost": "pulls"}) == expected
    assert list_waste_values(budget=12, max_cost=1e9) == expected


def test_slow_arm_is_tuned_until_it_overtakes_a_fast_one():
    def evaluate(arm, params):
        distance = sum((value - 0.8) ** 2 for value in params.values())
        return (0.9 - distance / 10, 1) if arm == "fast" else (1 - distance, 20)

    spaces = {"fast": dict.fromkeys("xy", UNIT), "slow": dict.fromkeys("wxyz", UNIT)}
    results = run_study(create_study(spaces, max_seconds=500), evaluate)
    assert sum(result.arm == "slow" for result in results) >= 15
    assert max(results, key=lambda result: result.reward).arm == "slow"


def test_expensive_region_is_reached_if_all_cheap_configurations_score_alike():
    study = create_study({"a": {"x": UNIT}}, max_seconds=400)
    results = run_study(study, lambda _, p: (max(p["x"], 0.7), math.exp(4 * p["x"])))
    assert max(result.reward for result in results) > 0.9


@pytest.mark.parametrize("cost", [0, 5e-324, 1e100])
def test_sampler_accepts_extreme_costs(cost):
    costs = iter([cost, 1e-9] * 6)
    study = create_study({"a": {"x": UNIT}}, budget=12, policy_options={"cost": "reported"})
    results = run_study(study, lambda _, params: (params["x"], next(costs)))
    assert len({result.params["x"] for result in results}) == 12
