"""Workers that can run only some arms, and arms that are suspended after a rate limit."""

import random
from collections import Counter

import pytest

from qomax_server.policies import POLICIES
from qomax_server.study.enqueuing import EnqueueTrial
from qomax_server.study.requests import TrialResult
from qomax_server.study.updates import UpdateStudy
from tests.study.harness import StudyHarness

ARMS = ["gpu", "cpu-best", "cpu-2", "cpu-3"]
CPU_ARMS = ARMS[1:]
MEANS = [20, 3, 0, 0]


def run_trial(harness, rng, arms):
    trial = harness.request_trial(arms=arms)
    harness.report_reward(trial, rng.gauss(MEANS[trial.arm]))
    return ARMS[trial.arm]


@pytest.mark.parametrize("policy", ["qomax-sda", "tail-rank", "rising-rank", "max-median"])
@pytest.mark.parametrize("gpu_trial_interval", [3, 100, 10**9])
def test_policy_steers_within_a_subset(policy, gpu_trial_interval):
    rng = random.Random(0)
    harness = StudyHarness(ARMS, policy=policy)
    counts = Counter()
    for index in range(1000):
        counts[run_trial(harness, rng, CPU_ARMS)] += 1
        if index % gpu_trial_interval == 2:
            run_trial(harness, rng, None)
    assert counts["gpu"] == 0
    assert counts["cpu-best"] > 650


@pytest.mark.parametrize("policy", POLICIES)
def test_arms_that_no_worker_offers_are_absent_for_the_policy(policy):
    rng = random.Random(0)
    harness = StudyHarness(ARMS, policy=policy, budget=400)
    assert {run_trial(harness, rng, CPU_ARMS) for _ in range(300)} == set(CPU_ARMS)
    assert harness.policy.leader == ARMS.index("cpu-best")
    assert harness.policy.get_stats().queued_value_count < 10
    assert run_trial(harness, rng, ["gpu"]) == "gpu"


def test_a_worker_waits_while_its_arms_are_paused_and_skips_others_enqueued_trials():
    harness = StudyHarness(ARMS)
    harness.apply(EnqueueTrial("gpu", ""))
    assert harness.request_trial(arms=["cpu-2"]).arm == 2
    harness.apply(UpdateStudy(pause_arms=["cpu-2"]))
    assignment = harness.request_trials(arms=["cpu-2"])
    assert (assignment.trials, assignment.is_finished) == ([], False)
    assert harness.request_trial().arm == 0


def test_a_worker_whose_only_arm_has_an_outage_gets_only_probes():
    rng = random.Random(0)
    harness = StudyHarness(ARMS)
    for _ in range(40):
        run_trial(harness, rng, None)
    failure_count = 0
    for _ in range(200):
        run_trial(harness, rng, CPU_ARMS)
        for trial in harness.request_trials(arms=["gpu"]).trials:
            harness.report_results(TrialResult.from_failure(trial.id, "CUDA error"))
            failure_count += 1
    assert failure_count < 20
    assert harness.request_trials(arms=["gpu"]).outage.arm == 0
    harness.advance_clock(1)
    assert [run_trial(harness, rng, ["gpu"]) for _ in range(5)] == ["gpu"] * 5


@pytest.mark.parametrize("policy", POLICIES)
def test_retry_after_suspends_the_arm_for_that_long(policy):
    rng = random.Random(0)
    harness = StudyHarness(ARMS, policy=policy, budget=400)
    limited_trial = harness.request_trial()
    limited_arm = ARMS[limited_trial.arm]
    harness.report_results(TrialResult.from_release(limited_trial.id, retry_after_seconds=5))
    harness.advance_clock(4.9)
    assert limited_arm not in {run_trial(harness, rng, None) for _ in range(20)}
    assert harness.request_trials(arms=[limited_arm]).trials == []
    harness.advance_clock(0.1)
    assert limited_arm in {run_trial(harness, rng, None) for _ in range(100)}
