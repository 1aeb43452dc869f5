"""Tests of the sentence that explains a study's leader."""

import re

import pytest

from qomax_server.policies import POLICIES
from tests.monitor.workers import generate_random_reward


def run_trials(study, count, get_reward=generate_random_reward):
    while count:
        trials = study.next_arms(count)
        assert trials
        study.report_many({trial.id: get_reward(trial) for trial in trials})
        count -= len(trials)


@pytest.mark.parametrize("policy", POLICIES)
def test_warm_up_lasts_for_the_stated_number_of_results(client, study_name, policy):
    study = client.create_study(study_name, ["a", "b"], policy=policy, budget=1000, seed=1)
    explanation = study.status().leader_explanation
    required_count = int(re.match(r"Warm-up: each arm needs (\d+) result", explanation)[1])

    run_trials(study, 2 * required_count - 1)
    assert study.status().leader_explanation == explanation
    run_trials(study, 1)
    status = study.status()
    assert [arm.completed for arm in status.arms.values()] == [required_count] * 2
    assert f"{status.leader} leads because" in status.leader_explanation


def test_explanation_concedes_that_another_arm_has_the_best_reward(client, study_name):
    study = client.create_study(study_name, ["lucky", "steady"], policy="qomax-sda", seed=1)
    lucky_rewards = iter([100])

    def get_reward(trial):
        noise = generate_random_reward(trial)
        return next(lucky_rewards, noise) if trial.arm == "lucky" else 10 + noise

    for _ in range(10):
        run_trials(study, 20, get_reward)
    assert study.status().leader_explanation.startswith(
        "Another arm has the best single reward, but steady leads because"
    )


def test_added_arm_does_not_restart_warm_up(client, study_name):
    study = client.create_study(study_name, ["a", "b"], policy="tail-rank")
    run_trials(study, 20)
    study.update(add_arms=["c"])
    assert "leads because" in study.status().leader_explanation


def test_paused_arm_does_not_prolong_warm_up(client, study_name):
    study = client.create_study(study_name, ["a", "b"], policy="tail-rank")
    study.pause_arm("b")
    run_trials(study, 1)
    assert study.status().leader_explanation.startswith("a leads because it has the best reward")
