"""The Optuna integration."""

import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import optuna
import pytest

import qomax
import qomax.optuna


def compute_distance(trial, families=("near", "far"), sign=1):
    family = trial.suggest_categorical("family", families)
    trial.set_user_attr("prior_trial_count", len(trial.study.trials) - 1)
    return sign * (abs(trial.suggest_float(f"{family}_x", -10, 10) - 3) + 5 * (family != "near"))


def run_optimize(study, objective=compute_distance, **options):
    qomax.optuna.optimize(study, objective, "family", **options)
    return list(study.history())


@pytest.fixture
def study(client, study_name):
    return client.create_study(study_name, ["near"], budget=40, direction="minimize", seed=1)


@pytest.mark.parametrize(("direction", "sign"), [("minimize", 1), ("maximize", -1)])
def test_sampler_follows_study_direction(client, study_name, direction, sign):
    study = client.create_study(study_name, ["near"], budget=50, direction=direction, seed=1)
    distances = [
        abs(record.reward) for record in run_optimize(study, partial(compute_distance, sign=sign))
    ]
    # With uniform sampling, the median distance from the optimum is 5.
    assert sorted(distances[-20:])[10] < 2.5
    best = study.status().best
    assert abs(best.reward) == min(distances) == abs(best.metadata["params"]["near_x"] - 3)


def test_processes_sample_distinct_parameters(client, study_name):
    study = client.create_study(study_name, ["near", "far"], budget=45, seed=1)
    with ProcessPoolExecutor(3, max_tasks_per_child=1) as pool:
        for worker in [pool.submit(run_optimize, study, n_trials=15) for _ in range(3)]:
            worker.result()
    records = list(study.history())
    assert len({record.worker for record in records}) == 3
    assert all(record.metadata["params"]["family"] == record.arm for record in records)
    assert len({record.metadata["params"][f"{record.arm}_x"] for record in records}) == 45


def test_cache_includes_other_workers_results_and_excludes_voided_ones(study):
    initial_records = run_optimize(study, n_trials=3)

    def void_initial_trials(trial):
        study.void([initial_records[0].id, initial_records[1].id])
        return compute_distance(trial)

    records = run_optimize(study, void_initial_trials, n_trials=3)
    prior_trial_counts = [record.metadata["user_attrs"]["prior_trial_count"] for record in records]
    assert prior_trial_counts == [0, 1, 2, 3, 2, 3]


def test_added_arm_is_optimized(study):
    run_optimize(study, n_trials=2)
    study.add_arms(["new"])
    records = run_optimize(
        study, partial(compute_distance, families=["near", "far", "new"]), n_trials=12
    )
    assert {(record.arm, record.state) for record in records[2:]} == {
        ("near", "completed"),
        ("new", "completed"),
    }


def test_pruned_trials_fail_without_stopping_worker(study):
    def report_intermediate_loss(trial, loss):
        compute_distance(trial)
        trial.report(loss, step=1)
        if trial.should_prune():
            raise optuna.TrialPruned
        return 100

    pruner = optuna.pruners.MedianPruner(n_startup_trials=1)
    run_optimize(study, partial(report_intermediate_loss, loss=1), pruner=pruner, n_trials=1)
    records = run_optimize(
        study, partial(report_intermediate_loss, loss=2), pruner=pruner, n_trials=12
    )
    assert [record.reason for record in records] == [None] + ["pruned"] * 12
    assert study.status().best.reward == 100


@pytest.mark.parametrize("failure_mode", ["exception", "nan", "infeasible"])
def test_sampler_avoids_failing_region(study, failure_mode):
    def objective(trial):
        loss = compute_distance(trial)
        if failure_mode == "infeasible":
            trial.set_constraint("positive", -trial.params["near_x"])
        elif trial.params["near_x"] < 0:
            return 1 / 0 if failure_mode == "exception" else float("nan")
        return loss

    records = run_optimize(study, objective)
    assert all(
        (record.state != "completed") == (record.metadata["params"]["near_x"] < 0)
        for record in records
    )
    assert 0 < sum(record.state == "failed" for record in records) < 14


def test_non_json_user_attr_is_stored_as_repr(study):
    def objective(trial):
        trial.set_user_attr("model", range(3))
        return compute_distance(trial)

    [record] = run_optimize(study, objective, n_trials=1)
    assert record.metadata["user_attrs"]["model"] == "range(0, 3)"
    assert "near_x" in record.metadata["params"]


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
@pytest.mark.parametrize(
    ("objective", "expected_message"),
    [
        (lambda trial: trial.suggest_float("x", 0, 1), "must suggest 'family'"),
        (partial(compute_distance, families=["Near"]), "'near' among its choices"),
        (partial(compute_distance, families=["Near", "Far"]), "'near' among its choices"),
        (lambda trial: len(trial.suggest_categorical("layers", [(1, 2)])), "choices of 'layers'"),
    ],
)
def test_invalid_objective_stops_worker_at_first_trial(study, objective, expected_message):
    with pytest.raises(qomax.InvalidArgument, match=expected_message):
        run_optimize(study, objective)
    assert [record.state for record in study.history()] == ["released"]


def test_trial_number_is_unique_across_arms_and_workers(client, study_name):
    numbers = []

    def objective(trial):
        numbers.append(trial.number)
        return compute_distance(trial)

    study = client.create_study(study_name, ["near", "far"])
    run_optimize(study, objective, n_trials=4)
    records = run_optimize(study, objective, n_trials=4)
    assert numbers == [record.metadata["number"] for record in records] == list(range(8))


@pytest.mark.filterwarnings("ignore:.*constraints_func")
def test_constraints_func_fails_infeasible_trials(study):
    sampler = partial(
        optuna.samplers.TPESampler, constraints_func=lambda trial: [trial.params["near_x"]]
    )
    records = run_optimize(study, sampler=sampler, n_trials=12)
    assert {(r.metadata["params"]["near_x"] > 0, r.reason) for r in records} == {
        (True, "infeasible"),
        (False, None),
    }


def test_oversized_trial_keeps_params_and_small_attrs(study):
    def objective(trial):
        trial.set_user_attr("predictions", [0.5] * 100_000)
        trial.set_user_attr("confusion", {(0, 1): 2})
        for step in range(12_000):
            trial.storage.get_trial(trial._trial_id).intermediate_values[step] = 1 / (step + 3)
        return compute_distance(trial)

    run_optimize(study, objective, n_trials=1)
    first_record, second_record = run_optimize(study, n_trials=1)
    assert "near_x" in first_record.metadata["params"]
    assert first_record.metadata["user_attrs"]["confusion"] == "{(0, 1): 2}"
    steps = [step for step, _ in first_record.metadata["optuna"]["intermediate_values"]]
    assert steps == [*range(0, 12_000, 2), 11_999]
    assert second_record.metadata["user_attrs"]["prior_trial_count"] == 1


@pytest.mark.filterwarnings("ignore:Choices for a categorical")
def test_integer_arms_and_numpy_choices(client, study_name):
    def objective(trial):
        depth = trial.suggest_categorical("family", [1, 2])
        return depth * trial.suggest_categorical("width", np.array([10, 20]))

    study = client.create_study(study_name, ["1", "2"])
    run_optimize(study, objective, n_trials=3)
    for record in run_optimize(study, objective, n_trials=3):
        assert record.reward == int(record.arm) * record.metadata["params"]["width"]


def test_stop_ends_worker_after_reporting(study):
    def objective(trial):
        if trial.number == 2:
            trial.study.stop()
        return compute_distance(trial)

    assert [record.state for record in run_optimize(study, objective)] == ["completed"] * 3


@pytest.mark.filterwarnings("ignore:BruteForceSampler is experimental")
def test_brute_force_evaluates_each_combination_once(client, study_name):
    def objective(trial):
        family = trial.suggest_categorical("family", ["near", "far"])
        return trial.suggest_int("x", 1, 2) if family == "near" else trial.suggest_int("y", 3, 7)

    study = client.create_study(study_name, ["near", "far"], budget=40)
    run_optimize(study, objective, sampler=optuna.samplers.BruteForceSampler, n_trials=2)
    records = run_optimize(study, objective, sampler=optuna.samplers.BruteForceSampler)
    assert sorted(record.reward for record in records) == [1, 2, 3, 4, 5, 6, 7]


def test_changed_choices_keep_results_that_still_fit(study):
    def objective(trial, choices):
        return trial.suggest_categorical("size", choices) + compute_distance(trial)

    old_records = run_optimize(study, partial(objective, choices=[1, 2]), n_trials=12)
    kept_count = sum(record.metadata["params"]["size"] == 2 for record in old_records)
    records = run_optimize(study, partial(objective, choices=[2, 3, 4]), n_trials=12)
    assert [record.state for record in records] == ["completed"] * 24
    assert records[12].metadata["user_attrs"]["prior_trial_count"] == kept_count


def test_failures_voided_by_outage_leave_sampler_history(study):
    def objective(trial):
        loss = compute_distance(trial)
        if trial.number >= 10 and not study.status().arms["near"].voided:
            raise ConnectionError
        return loss

    records = run_optimize(study, objective, n_trials=25)
    assert {record.state for record in records} == {"completed", "voided"}
    assert [
        record.metadata["user_attrs"]["prior_trial_count"]
        for record in records
        if record.state == "completed"
    ] == list(range(study.status().completed))


def test_objective_sets_cost_of_completed_and_pruned_trials(client, study_name):
    def objective(trial):
        trial.cost = 2
        if trial.number == 1:
            raise optuna.TrialPruned
        return compute_distance(trial)

    study = client.create_study(study_name, ["near", "far"], max_cost=6)
    records = run_optimize(study, objective, arms=iter(["far"]))
    assert [(record.arm, record.cost) for record in records] == [("far", 2)] * 3


def test_timed_out_trial_keeps_params_for_other_samplers(study):
    def run_forever(trial):
        compute_distance(trial)
        while True:
            time.sleep(0.01)

    run_optimize(study, run_forever, n_trials=1, trial_timeout=0.5)
    first_record, second_record = run_optimize(study, n_trials=1, trial_timeout=60)
    assert "trial_timeout" in first_record.reason
    assert first_record.metadata["params"].keys() == {"family", "near_x"}
    assert second_record.metadata["user_attrs"]["prior_trial_count"] == 1


@pytest.mark.filterwarnings("ignore:BruteForceSampler is experimental")
def test_worker_returns_when_its_arm_subset_is_exhausted(client, study_name):
    def objective(trial):
        trial.suggest_categorical("family", ["near", "far"])
        return trial.suggest_int("x", 1, 2)

    study = client.create_study(study_name, ["near", "far"])
    sampler = optuna.samplers.BruteForceSampler
    assert len(run_optimize(study, objective, sampler=sampler, arms=["near"])) == 2


def test_sampler_knows_imported_optuna_rows(shared_server, client, study_name, tmp_path):
    known_trials = []

    def objective(trial):
        family = trial.suggest_categorical("family", ["near", "far"])
        loss = abs(trial.suggest_float("x", -10, 10) - 3)
        if family == "near":
            trial.suggest_int("depth", 1, 9)
            trial.suggest_categorical("kind", ["1", True, 2.5])
        known_trials[:] = trial.study.get_trials(False, [optuna.trial.TrialState.COMPLETE])
        return loss

    source = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
    source.optimize(objective, n_trials=60)
    source.trials_dataframe().to_csv(path := tmp_path / "optuna.csv")
    study = client.create_study(study_name, ["near", "far"], direction="minimize", seed=1)
    options = "--arm-column", "params_family", "--reward-column", "value"
    shared_server.run_cli("import", study_name, path, *options)

    run_optimize(study, objective, n_trials=1, arms=["near"])
    expected_params = [trial.params for trial in source.trials if trial.params["family"] == "near"]
    assert [trial.params | {"family": "near"} for trial in known_trials] == expected_params
    records = run_optimize(study, objective, n_trials=8, arms=["near"])
    assert sorted(record.reward for record in records[-9:])[4] < 2.5  # Uniform sampling gives 5.


def test_sampler_instance_is_rejected(study):
    with pytest.raises(qomax.InvalidArgument, match="partial"):
        run_optimize(study, sampler=optuna.samplers.TPESampler(seed=0))


def test_optuna_is_an_optional_dependency():
    script = """
import sys, qomax
assert not any("optuna" in module for module in sys.modules)
sys.modules["optuna"] = None
import qomax.optuna
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install optuna" in process.stderr


def test_suggestions_return_the_values_of_a_search_space(shared_server, client, study_name):
    arms = {"near": {"near_x": qomax.Float(0, 1), "width": 5}}
    study = client.create_study(study_name, arms, sampler="random")

    def objective(trial):
        trial.suggest_int("depth", 7, 7)
        assert trial.suggest_int("width", 1, 10**6) == 5
        return compute_distance(trial)

    for record in run_optimize(study, objective, n_trials=3):
        assert record.reward == 3 - record.params["near_x"]
    output = shared_server.run_cli("status", study_name).stdout
    assert "depth = 7" in output
    assert "distributions" not in output
    report = study.render_report()
    assert '["depth","7"]' in report
    assert "optuna.distributions" not in report

    study.update_search_space("near", {"near_x": qomax.Float(11, 12)})
    with pytest.raises(qomax.InvalidArgument, match="gave 'near_x' the value 11"):
        run_optimize(study)
    assert (study.status().completed, study.status().open) == (3, 0)


def test_stop_applies_despite_an_invalid_cost(study):
    def objective(trial):
        trial.cost = -1
        trial.study.stop()
        return compute_distance(trial)

    assert [record.state for record in run_optimize(study, objective)] == ["completed"]


def test_sampler_receives_a_timed_out_trial_once(study):
    state_names = []

    def objective(trial):
        reward = compute_distance(trial)
        while trial.number == 0:
            time.sleep(0.001)
        state_names.extend(other.state.name for other in trial.study.trials)
        return reward

    run_optimize(study, objective, n_trials=2, trial_timeout=3)
    assert state_names == ["FAIL", "PRUNED", "RUNNING"]
