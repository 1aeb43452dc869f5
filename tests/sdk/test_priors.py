"""Priors, through a real server."""

import pytest

import qomax
from tests.integrations.docs import extract_snippet, run_example
from tests.servers import Server

ARMS = {name: {"x": qomax.Float(0, 1)} for name in "abcdef"}


def compute_reward(trial):
    trial.cost = 1 + trial.params["x"]
    return (trial.arm == "d") - abs(trial.params["x"] - 0.8)


def create_source(client, name):
    source = client.create_study(name, ARMS, budget=25, seed=1)
    source.optimize(lambda trial: 1000 + compute_reward(trial))
    return source


def list_configurations(study):
    return [(record.arm, record.params) for record in study.history()]


def test_prior_gives_the_first_trial_but_no_result(client, study_name):
    source = create_source(client, f"{study_name}-source")
    best = source.status().best
    study = client.create_study(study_name, ARMS, target=500, prior=[source.name])
    client.delete_study(source.name)
    study = client.create_study(study_name, ARMS, target=500, prior=[source.name])
    status = study.status()
    assert (status.best, status.finish_reason, list(study.history())) == (None, None, [])
    study.optimize(compute_reward, n_trials=1)
    assert list_configurations(study) == [(best.arm, best.params)]
    assert study.status().best.reward == pytest.approx(best.reward - 1000)


def test_constants_of_a_source_without_spaces_start_the_search(client, study_name):
    arms = {"a": {"x": 0.8, "unused": 1}, "b": ["not an object"]}
    source = client.create_study(f"{study_name}-source", arms, budget=2)
    source.optimize(lambda trial: float(trial.arm == "a"))
    spaces = {arm: {"x": qomax.Float(0, 1)} for arm in arms}
    trial = client.create_study(study_name, spaces, prior=[source.name]).next_arm()
    assert (trial.arm, trial.params) == ("a", {"x": 0.8})
    trial.release()


def test_invalid_prior_is_rejected_and_creates_no_study(client, study_name):
    source = client.create_study(f"{study_name}-source", ["a"])
    with pytest.raises(qomax.NotFound, match=r"^prior: .*'missing'"):
        client.create_study(study_name, ["a"], prior=[source.name, "missing"])
    with pytest.raises(qomax.InvalidArgument, match=rf"^prior: study '{source.name}' shares no"):
        client.create_study(study_name, ["b"], prior=[source.name])
    with pytest.raises(qomax.InvalidArgument, match=r"^prior: this policy cannot"):
        client.create_study(study_name, ["a"], prior=[source.name], policy="qomax-sda")
    with pytest.raises(qomax.NotFound):
        client.study(study_name).status()


def test_restarts_change_no_decision_through_voids_and_updates(tmp_path, db):
    with Server(tmp_path, db=db) as server, server.create_client() as client:
        create_source(client, "source")
        studies = [
            client.create_study(name, ARMS, seed=2, max_cost=100, prior=["source"]) for name in "xy"
        ]
        for study in studies:
            study.optimize(compute_reward, n_trials=3)
            study.void([next(iter(study.history())).id])
            study.update(add_arms={"g": ARMS["a"]})
            study.update_search_space("a", {"x": qomax.Float(0, 0.1)})
            study.optimize(compute_reward, n_trials=6)
        studies[0].optimize(compute_reward, n_trials=15)
        server.restart()
        studies[1].optimize(compute_reward, n_trials=15)
        configurations = list_configurations(studies[0])
        assert configurations == list_configurations(studies[1])
        assert configurations[0] in configurations[3:]  # A voided configuration is untried again.
        assert all(params["x"] <= 0.1 for arm, params in configurations[3:] if arm == "a")


def test_documented_example(shared_server, tmp_path):
    (tmp_path / "example.py").write_text(extract_snippet("priors.md", "Example", "python"))
    assert 400 <= float(run_example(shared_server, tmp_path, "python", "example.py")) < 420
