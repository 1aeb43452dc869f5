"""Prefetching must not change a sole worker's study."""

import random

import pytest

from qomax_server.policies import POLICIES
from qomax_server.study.requests import TrialResult
from tests.study.harness import StudyHarness


def evaluate_trial(trial, failure_rate):
    rng = random.Random(trial.seed)
    if rng.random() < failure_rate:
        return TrialResult.from_failure(trial.id, "diverged")
    return TrialResult.from_reward(trial.id, round(rng.paretovariate(1.5 + trial.arm / 2), 1))


def run_study(max_count, failure_rate, **settings):
    """Run with random prefetch sizes and withdrawals. Return the trials and the call count."""
    harness = StudyHarness("abcde", seed=1, **settings)
    rng = random.Random(max_count)
    call_count = 0
    while trials := harness.request_trials(rng.randint(1, max_count), is_prefetch=True).trials:
        results = []
        for trial in trials:
            results.append(evaluate_trial(trial, failure_rate))
            if results[-1].state == "failed" or rng.random() < 0.02:
                break
        results += [TrialResult.from_withdrawal(trial.id) for trial in trials[len(results) :]]
        harness.report_results(*results)
        harness.report_results(*results)  # A retry.
        call_count += 1
    trials = harness.transaction.trials.values()
    return [(t.number, t.arm, t.seed, t.state, t.reward) for t in trials], call_count


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("failure_rate", [0, 0.1])
def test_a_sole_worker_gets_the_same_trials_for_any_prefetch_size(policy, failure_rate):
    expected_trials, _ = run_study(1, failure_rate, policy=policy, budget=1500)
    trials, call_count = run_study(200, failure_rate, policy=policy, budget=1500)
    assert trials == expected_trials
    if policy in ("qomax-sda", "tail-rank") and not failure_rate:
        assert call_count < 300


def test_prefetching_does_not_pass_the_stagnation_limit():
    trials, _ = run_study(200, 0, max_trials_without_improvement=500)
    assert trials == run_study(1, 0, max_trials_without_improvement=500)[0]


def test_several_workers_prefetch_a_small_fraction_of_the_history():
    harness = StudyHarness("abcde")
    harness.report_results(*[evaluate_trial(t, 0) for t in harness.request_trials(2000).trials])
    harness.request_trial()
    sizes = [len(harness.request_trials(100, is_prefetch=True).trials) for _ in range(6)]
    assert sizes == [20, 20, 20, 19, 1, 1]


def test_a_large_prefetch_is_deferred_only_after_a_recent_prefetch():
    harness = StudyHarness("abcde")
    harness.report_results(*[evaluate_trial(t, 0) for t in harness.request_trials(2000).trials])
    harness.request_trial()
    assignments = [harness.request_trials(1000, is_prefetch=True) for _ in range(5)]
    assert [len(assignment.trials) for assignment in assignments] == [20, 20, 20, 19, 0]
    assert (assignments[-1].is_deferred, assignments[-1].is_finished) == (True, False)
    assert len(harness.request_trials(100, is_prefetch=True).trials) == 1
    harness.advance_clock(0.1)
    for _ in range(3):  # The open trials now belong to slow workers.
        assert len(harness.request_trials(1000, is_prefetch=True).trials) == 1


def test_a_withdrawn_trial_that_is_not_the_latest_is_released():
    harness = StudyHarness()
    first_trial, second_trial = harness.request_trials(2).trials
    harness.report_results(TrialResult.from_withdrawal(first_trial.id))
    assert (first_trial.state, second_trial.state) == ("released", "open")
    assert sum(harness.policy.pull_counts) == 1


def test_a_single_arm_is_prefetched_without_limit():
    assert len(StudyHarness("a").request_trials(1000, is_prefetch=True).trials) == 1000


def test_a_sole_worker_prefetches_fewer_trials_of_many_arms():
    harness = StudyHarness([str(arm) for arm in range(10_000)])
    assert len(harness.request_trials(1000, is_prefetch=True).trials) == 5
