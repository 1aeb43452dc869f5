"""Outages and search spaces combined with voids, expiries, bulk calls and unusual values."""

import json
import math

import pytest

from qomax_server.errors import InvalidArgument
from qomax_server.policies import FAILED_SCORE
from qomax_server.samplers.registry import run_sampling_task
from qomax_server.store.codec import encode_policy_state
from qomax_server.study.arm import Arm
from qomax_server.study.requests import TrialResult
from qomax_server.study.sampling import AssignParams
from qomax_server.study.state import StudyState
from qomax_server.study.updates import VoidTrials
from tests.study.harness import StudyHarness, create_spec

SPACE = json.dumps({"x": {"type": "int", "low": 1, "high": 1000}})


@pytest.fixture
def harness():
    return StudyHarness([Arm("a", space=SPACE)], sampler="random")


def request_sampled_trial(harness, **fields):
    trial = harness.request_trial(**fields)
    progress = harness.apply(AssignParams([trial.id]))
    results = {arm: run_sampling_task(task) for arm, task in progress.task_by_arm.items()}
    harness.apply(AssignParams([trial.id], results, progress.epoch))
    return trial


def rebuild_policy_state(harness):
    trials = harness.transaction.trials.values()
    study = StudyState.create_initial(harness.study.settings)
    study.replay_commit(
        harness.transaction.prepare_commit().commit.records,
        {trial.number for trial in trials if trial.state == "voided"},
    )
    return study.policy_state


def list_sampler_scores(policy_state):
    return [entry.score for entry in policy_state.samplers[0].state.observations.retained]


def test_rebuilt_sampler_equals_live_sampler_after_an_outage(harness):
    harness.report_reward(request_sampled_trial(harness), 1)
    while not harness.summary.outage_state.outages:
        harness.report_reward(request_sampled_trial(harness), float("nan"))

    rebuilt = rebuild_policy_state(harness)

    assert encode_policy_state(rebuilt) == encode_policy_state(harness.study.policy_state)


def test_void_removes_failures_of_any_age_from_the_sampler(harness):
    failures = []
    for _ in range(200):
        failures.append(request_sampled_trial(harness))
        harness.report_reward(failures[-1], float("nan"))
        harness.report_reward(request_sampled_trial(harness), 1)
    harness.apply(VoidTrials([trial.id for trial in failures]))

    rebuilt = rebuild_policy_state(harness)

    assert FAILED_SCORE not in list_sampler_scores(rebuilt)
    assert rebuilt.samplers[0].unevaluated_count == 800


@pytest.mark.parametrize("is_reopened", [False, True])
def test_result_after_an_expiry_replaces_the_sampler_failure(harness, is_reopened):
    trial = request_sampled_trial(harness, key="job")
    assert harness.advance_clock(11) == [trial]
    if is_reopened:
        assert harness.request_trial(key="job") is trial

    harness.report_reward(trial, 5)

    assert list_sampler_scores(harness.study.policy_state) == [5]


def test_long_running_trial_does_not_block_the_probes_of_its_arm():
    harness = StudyHarness(policy="round-robin", budget=1000)
    failing_arm = harness.request_trial().arm
    for _ in range(20):
        harness.report_reward(harness.request_trial(), 1)
    while not harness.summary.outage_state.find_outage(arm=failing_arm):
        trial = harness.request_trial()
        harness.report_reward(trial, float("nan") if trial.arm == failing_arm else 1)

    probes = [trial for _ in range(30) if (trial := harness.request_trial()).arm == failing_arm]

    assert len(probes) == 1
    harness.report_reward(probes[0], 1)
    assert not harness.summary.outage_state.outages


def report_trials(harness, count, should_fail, worker=""):
    trials = harness.request_trials(count, worker=worker).trials
    harness.report_results(
        *(TrialResult.from_reward(t.id, math.nan if should_fail(t) else 1) for t in trials)
    )


def test_one_bulk_report_opens_or_closes_many_outages():
    harness = StudyHarness(map(str, range(1000)), policy="round-robin", budget=10**6)
    report_trials(harness, 10_000, lambda trial: False)
    report_trials(harness, 10_000, lambda trial: trial.arm != 0)
    assert len(harness.summary.outage_state.outages) == 999
    harness.request_trials(5)  # The probes are then due.
    report_trials(harness, 1000, lambda trial: False)
    assert not harness.summary.outage_state.outages


def test_earlier_false_alarms_do_not_delay_a_study_outage():
    harness = StudyHarness("ab", policy="round-robin")
    for _ in range(8):
        report_trials(harness, 100, lambda trial: False)
        report_trials(harness, 20, lambda trial: True)
        assert harness.summary.outage_state.find_outage()
        harness.advance_clock(1)
        report_trials(harness, 1, lambda trial: False)
    assert harness.summary.budget_used == 8 * 101


def test_success_of_an_earlier_trial_opens_no_host_outage():
    harness = StudyHarness("ab", policy="round-robin")
    report_trials(harness, 100, lambda trial: False, worker="first:1")
    earlier_trial = harness.request_trial(worker="first:1")
    report_trials(harness, 6, lambda trial: True, worker="second:1")
    harness.report_reward(earlier_trial, 1)
    report_trials(harness, 6, lambda trial: True, worker="second:1")
    assert not harness.summary.outage_state.outages

    report_trials(harness, 2, lambda trial: False, worker="first:1")
    report_trials(harness, 1, lambda trial: True, worker="second:1")
    assert harness.summary.outage_state.find_outage(host="second")


def test_many_arms_that_never_succeed_do_not_repeat_a_false_alarm():
    harness = StudyHarness(map(str, range(200)), policy="round-robin", budget=400)
    trial_count = 0
    while not harness.summary.is_finished(harness.study.settings):
        report_trials(
            harness,
            1,
            lambda trial: (
                trial.number > 0
                and trial.arm % 50 != 0
                and trial.arm != harness.transaction.trials[0].arm
            ),
        )
        harness.advance_clock(30)
        trial_count += 1
        assert trial_count < 1000


@pytest.mark.parametrize("choice", [10**30, [-(2**64)], "\ud800"], ids=ascii)
def test_choice_that_cannot_be_stored_is_rejected(choice):
    space = json.dumps({"x": {"type": "categorical", "choices": [1, choice]}})

    with pytest.raises(InvalidArgument, match="arm 'a', parameter 'x': choice"):
        create_spec([Arm("a", space=space)])
