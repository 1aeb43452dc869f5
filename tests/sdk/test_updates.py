"""Updates to a running study, and its event stream."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import qomax
from qomax_server.policies import POLICIES


def run_trials(study, trial_count, objective):
    """Run trials ten at a time, and return their arms."""
    arms = []
    for _ in range(trial_count // 10):
        trials = study.next_arms(10)
        study.report_many({trial.id: objective(trial) for trial in trials})
        arms += [trial.arm for trial in trials]
    return arms


def sample_reward(trial):
    """Return a random reward whose scale grows with the length of the arm's name."""
    return random.Random(trial.seed).random() * len(trial.arm) ** 3


@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_supports_study_updates(client, study_name, policy):
    settings = {"policy": policy, "budget": 100, "seed": 1}
    study = client.create_study(study_name, ["a", "bb"], **settings)
    run_trials(study, 100, sample_reward)
    assert study.next_arm() is None
    study.set_budget(300)
    study.add_arms({"cccc": {"new": True}})
    study.pause_arm("bb")
    assert {"cccc"} <= set(run_trials(study, 100, sample_reward)) <= {"a", "cccc"}
    study.resume_arm("bb")
    study.void([record.id for record in study.history() if record.arm == "cccc"])
    assert study.status().best.arm == "bb"
    joined_study = client.create_study(study_name, ["a", "bb"], **settings)
    assert "cccc" in run_trials(joined_study, 300, sample_reward)
    assert (study.status().completed, study.status().finished) == (300, True)


def test_voiding_failures_restores_leader_and_keeps_counters_monotonic(server):
    def fail_best_arm(trial):
        return float("nan") if trial.arm == "best" else sample_reward(trial)

    with server.create_client() as client:
        study = client.create_study("s", ["best", "ok"], seed=2)
        run_trials(study, 400, fail_best_arm)
        assert study.status().leader == "ok"
        metrics_before = server.get_metrics()
        study.void(record.id for record in study.history(state="failed"))
        metrics_after = server.get_metrics()
        assert all(
            metrics_after[key] >= count
            for key, count in metrics_before.items()
            if "_total" in key[0]
        )
        assert study.status().failed == 0
        assert run_trials(study, 400, sample_reward).count("best") > 300
        assert study.status().leader == "best"


def test_voided_trial_stays_voided_after_repeated_report(client, study_name):
    study = client.create_study(study_name, ["a"], target=10)
    trial = study.next_arm()
    trial.report(99)
    for _ in range(2):
        study.void([trial.id])
    trial.report(99)
    with pytest.raises(qomax.Conflict, match="voided"):
        trial.report(1)
    status = study.status()
    assert (status.finished, status.best, status.arms["a"].voided) == (False, None, 1)


def test_watch_yields_every_event_across_restarts(server):
    with server.create_client() as client, ThreadPoolExecutor() as pool:
        study = client.create_study("s", ["a", "b", "c"], budget=3000, seed=1)
        watch_future = pool.submit(list, study.watch())
        for _ in range(3):
            for _ in range(5):
                study.report_many({trial.id: trial.seed for trial in study.next_arms(200)})
            server.restart()
        events = watch_future.result()
        status = study.status()
        rewards = [record.reward for record in study.history()]
    expected_best_rewards = [
        reward for index, reward in enumerate(rewards) if reward > max([-1, *rewards[:index]])
    ]
    leaders = [event.arm for event in events if event.kind == "leader"]
    assert [event.reward for event in events if event.kind == "best"] == expected_best_rewards
    assert (len(leaders), leaders[-1]) == (status.leader_changes + 1, status.leader)
    assert [event.sequence for event in events] == list(range(1, len(events) + 1))
    assert events[-1].kind == "finished"


@pytest.mark.parametrize(
    ("budget", "policy"), [(99, "tail-rank"), (100, "qomax-sda"), (None, "qomax-sda")]
)
def test_default_policy_depends_on_initial_budget(client, study_name, budget, policy):
    updated_budget = 199 - (budget or 190)
    client.create_study(study_name, ["a", "b"], budget=budget).set_budget(updated_budget)
    for requested_budget in (budget, updated_budget):
        study = client.create_study(study_name, ["a", "b"], budget=requested_budget)
        assert study.status().policy == policy
