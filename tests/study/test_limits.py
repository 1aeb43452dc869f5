"""Limits in time, cost and results without improvement."""

import random

import pytest

from qomax_server.errors import Conflict, InvalidArgument
from qomax_server.study.requests import TrialResult
from qomax_server.study.updates import UpdateStudy, VoidTrials
from tests.study.harness import StudyHarness, create_spec


def test_max_seconds_counts_from_the_first_trial_and_open_trials_still_count():
    harness = StudyHarness(max_seconds=5)
    harness.advance_clock(100)
    first_trial = harness.request_trial()
    harness.advance_clock(4.9)
    harness.request_trial()
    assert harness.get_finish_reason() is None
    harness.advance_clock(0.1)
    assert harness.request_trials().is_finished
    harness.report_reward(first_trial, 3)
    assert (harness.summary.best_score, harness.get_finish_reason()) == (3, "max_seconds")

    harness.apply(UpdateStudy(new_limits={"max_seconds": 4}))
    assert harness.get_finish_reason() == "max_seconds"
    harness.apply(UpdateStudy(new_limits={"max_seconds": 6}))
    assert harness.request_trial()


def test_a_late_improvement_does_not_restart_a_stagnant_study():
    harness = StudyHarness(max_trials_without_improvement=3)
    late_trial = harness.request_trial()
    for reward in [5, 1, 5, 6, 6, 2]:
        harness.report_reward(harness.request_trial(), reward)
    assert harness.get_finish_reason() is None
    harness.report_reward(harness.request_trial(), 0)
    assert harness.get_finish_reason() == "max_trials_without_improvement"
    harness.report_reward(late_trial, 7)
    assert (harness.summary.best_score, harness.request_trials().is_finished) == (7, True)
    harness.apply(UpdateStudy(new_limits={"max_trials_without_improvement": None}))
    assert harness.get_finish_reason() is None


@pytest.mark.parametrize("limit", [5, 30])
def test_an_outage_does_not_count_as_stagnation(limit):
    harness = StudyHarness(max_trials_without_improvement=limit)
    for reward in range(40):
        harness.report_reward(harness.request_trial(), reward)
    for _ in range(100):
        harness.advance_clock(60)
        for trial in harness.request_trials().trials:
            harness.report_results(TrialResult.from_failure(trial.id, "ConnectionError"))
    assert harness.summary.outage_state.outages
    assert (harness.get_finish_reason(), harness.summary.budget_used) == (None, 40)


def test_a_study_that_keeps_failing_alone_stagnates_after_the_failures_are_confirmed():
    harness = StudyHarness(max_trials_without_improvement=3)
    harness.report_reward(harness.request_trial(), 1)
    for _ in range(2):
        harness.report_results(TrialResult.from_failure(harness.request_trial().id, "diverged"))
    for _ in range(2):
        for trial in harness.request_trials().trials:
            harness.report_reward(trial, 0)
    assert harness.get_finish_reason() == "max_trials_without_improvement"


def test_ten_costs_of_a_tenth_reach_a_limit_of_one():
    harness = StudyHarness(max_cost=1)
    for reward in range(10):
        harness.report_reward(harness.request_trial(), reward, cost=0.1)
    assert harness.get_finish_reason() == "max_cost"


@pytest.mark.parametrize("count", [1, 1000])
@pytest.mark.parametrize("seed", range(5))
def test_32_workers_overspend_by_less_than_one_trial(count, seed):
    cost_by_arm = [1, 10, 0.5]
    rng = random.Random(seed)
    harness = StudyHarness("abc", max_cost=1000, seed=seed)
    open_trials = []
    while open_trials or not harness.get_finish_reason():
        while len(open_trials) < 32 and (trials := harness.request_trials(count).trials):
            open_trials += trials
        trial = open_trials.pop(rng.randrange(min(32, len(open_trials))))
        harness.report_reward(trial, rng.random(), cost=cost_by_arm[trial.arm])
    assert 1000 - 1e-3 < harness.summary.cost_used < 1010


def test_one_call_opens_one_trial_of_unknown_cost():
    assert len(StudyHarness(max_cost=1).request_trials(1000).trials) == 1


@pytest.mark.parametrize(
    ("settings", "expected_policy", "expected_cost"),
    [
        ({"max_trials_without_improvement": 5}, "qomax-sda", None),
        ({"max_seconds": 5}, "tail-rank", "time"),
        ({"max_seconds": 5, "max_cost": 5}, "tail-rank", "reported"),
        ({"max_cost": 5, "policy_options": {"cost": "pulls"}}, "tail-rank", "pulls"),
        ({"max_cost": 5, "policy": "qomax-sda"}, "qomax-sda", None),
    ],
)
def test_default_policy_uses_the_limit_as_its_cost(settings, expected_policy, expected_cost):
    resolved = create_spec(**settings).resolve_settings(0)
    assert (resolved.policy, resolved.policy_options.get("cost")) == (
        expected_policy,
        expected_cost,
    )


@pytest.mark.parametrize(("max_cost", "is_cost_limited"), [(1e9, False), (3000, True)])
def test_cost_steers_only_while_it_is_a_closer_limit_than_the_budget(max_cost, is_cost_limited):
    rng = random.Random(0)
    harness = StudyHarness(budget=1000, max_cost=max_cost)
    while trials := harness.request_trials().trials:
        [trial] = trials
        harness.report_reward(trial, rng.gauss(), cost=[1, 100][trial.arm])
    cheap_count, expensive_count = harness.policy.pull_counts
    assert (cheap_count > 5 * expensive_count) == is_cost_limited


def test_a_script_joins_with_the_initial_or_the_current_limits():
    harness = StudyHarness(max_seconds=5, target=1)
    for max_seconds in (7, None):
        harness.apply(UpdateStudy(new_limits={"max_seconds": max_seconds, "target": 2}))
    settings = harness.study.settings
    create_spec(max_seconds=5, target=1).validate_matches_settings("s", settings)
    create_spec(target=2).validate_matches_settings("s", settings)
    with pytest.raises(Conflict, match="max_seconds: it has None, not 7"):
        create_spec(max_seconds=7, target=1).validate_matches_settings("s", settings)


@pytest.mark.parametrize("name", ["max_seconds", "max_cost", "max_trials_without_improvement"])
@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf")])
def test_invalid_limit_is_rejected_by_name(name, value):
    with pytest.raises(InvalidArgument, match=f"^{name}: "):
        create_spec(**{name: value})
    with pytest.raises(InvalidArgument, match=f"^{name}: "):
        UpdateStudy(new_limits={name: value})


def test_zero_cost_failures_do_not_lower_the_reserved_cost():
    harness = StudyHarness("a", max_cost=10)
    for _ in range(5):
        result = TrialResult.from_failure(harness.request_trial().id, "429")
        result.cost = 0
        harness.report_results(result)
    [trial] = harness.request_trials(500).trials
    harness.report_reward(trial, 1, cost=1)
    assert len(harness.request_trials(500).trials) == 9


def test_cost_weighting_is_disabled_when_its_limit_is_removed():
    harness = StudyHarness(budget=100, max_cost=10)
    harness.report_reward(harness.request_trial(), 1, cost=1)
    assert harness.policy.is_cost_enabled
    harness.apply(UpdateStudy(new_limits={"max_cost": None}))
    assert not harness.policy.is_cost_enabled


@pytest.mark.parametrize(("voided_index", "expected_count"), [(0, 3), (-1, 2)])
def test_only_voiding_a_result_after_the_best_undoes_stagnation(voided_index, expected_count):
    harness = StudyHarness(max_trials_without_improvement=3)
    trials = harness.request_trials(5).trials
    for trial, reward in zip(trials, [1, 2, 0, 0, 0], strict=True):
        harness.report_reward(trial, reward)
    harness.apply(VoidTrials([trials[voided_index].id]))
    assert harness.summary.stale_result_count == expected_count
    assert bool(harness.get_finish_reason()) == (expected_count == 3)
