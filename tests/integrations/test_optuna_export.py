"""Tests of `qomax.optuna.to_optuna_study`."""

from datetime import UTC, datetime

import optuna
import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.visualization import matplotlib as plots

import qomax
import qomax.optuna
from qomax.optuna import to_optuna_study

ARMS = {
    "svm": {
        "kernel": qomax.Categorical(["rbf", "poly"]),
        "degree": qomax.Int(2, 7, step=2, when={"kernel": ["poly"]}),
        "rate": qomax.Float(0.01, 1, log=True),
        "size": qomax.Int(1, 9),
        "max_iter": 50,
    },
    "mlp": {
        "layers": qomax.Categorical([[64, 32], [8]]),
        "rate": qomax.Float(0.01, 1, log=True),
        "size": qomax.Float(0, 1, step=0.3),
        "arm": qomax.Categorical(["left", "right"]),
    },
}


def import_params(study, arm, rows):
    time = datetime.now(UTC)
    study.import_records(
        qomax.Record(f"{arm}{index}", arm, "completed", index, 0, {}, None, "", time, time, 0, row)
        for index, row in enumerate(rows)
    )


@pytest.fixture
def study(client, study_name):
    study = client.create_study(
        study_name, ARMS, direction="minimize", policy="round-robin", sampler="random", seed=1
    )
    study.report_many({trial.id: trial.params["rate"] for trial in study.next_arms(60)})
    return study


def test_spaces_become_distributions(study):
    optuna_study = to_optuna_study(study)
    assert {k: v for trial in optuna_study.trials for k, v in trial.distributions.items()} == {
        "arm": CategoricalDistribution(["svm", "mlp"]),
        "kernel": CategoricalDistribution(["rbf", "poly"]),
        "degree": IntDistribution(2, 6, step=2),
        "rate": FloatDistribution(0.01, 1, log=True),
        "svm.size": IntDistribution(1, 9),
        "layers": CategoricalDistribution(["[64, 32]", "[8]"]),
        "mlp.size": FloatDistribution(0, 1),
        "mlp.arm": CategoricalDistribution(["left", "right"]),
    }
    assert optuna_study.best_trial.user_attrs["qomax.id"] == study.status().best.id
    svm_params = [record.params for record in study.history() if record.arm == "svm"]
    svm_trials = to_optuna_study(study, arm="svm").trials
    assert [trial.params | {"max_iter": 50} for trial in svm_trials] == svm_params
    with pytest.raises(qomax.InvalidArgument, match=r"arm: .*'knn'"):
        to_optuna_study(study, arm="knn")


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_importances_and_plots_work(study):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    optuna_study = to_optuna_study(study)
    assert next(iter(optuna.importance.get_param_importances(optuna_study))) == "rate"
    assert len(plots.plot_slice(optuna_study, ["arm", "degree"])) == 2
    assert len(plots.plot_optimization_history(optuna_study).collections[0].get_offsets()) == 60
    pyplot.close("all")


def test_states_times_and_metadata(client, study_name):
    study = client.create_study(study_name, ["a"])
    completed, failed, pruned, voided, released, _ = study.next_arms(6)
    completed.report(1, {"epochs": 3}, cost=2)
    failed.fail("out of memory")
    pruned.fail("pruned: at step 3")
    voided.report(9)
    released.release()
    study.void([voided.id])
    trials = to_optuna_study(study).trials
    assert [trial.state.name for trial in trials] == ["COMPLETE", "FAIL", "PRUNED", "RUNNING"]
    record = study.status().best
    assert trials[0].user_attrs == {
        "epochs": 3,
        "qomax.id": record.id,
        "qomax.seed": record.seed,
        "qomax.cost": 2,
    }
    assert trials[0].datetime_start.astimezone(UTC) == record.started
    assert trials[0].duration == record.finished - record.started


def test_distributions_contain_values_outside_the_space(client, study_name):
    space = {
        "x": qomax.Float(1, 2, log=True),
        "n": qomax.Int(0, 4, step=2),
        "kind": qomax.Categorical(["a"]),
        "gamma": qomax.Float(0, 1),
    }
    study = client.create_study(study_name, {"a": space})
    rows = [
        {"x": 0, "n": 7, "kind": None, "gamma": "scale", "removed": 3, "flag": 1},
        {"x": 1.5, "n": 2, "kind": "a", "gamma": 0.5, "removed": 5, "flag": True},
    ]
    import_params(study, "a", rows)
    trials = to_optuna_study(study, arm="a").trials
    assert [trial.params for trial in trials] == [
        rows[0] | {"flag": "1"},
        rows[1] | {"flag": "true"},
    ]
    assert trials[0].distributions == {
        "x": FloatDistribution(0, 2),
        "n": IntDistribution(0, 7),
        "kind": CategoricalDistribution(["a", None]),
        "gamma": CategoricalDistribution(["scale", 0.5]),
        "removed": IntDistribution(3, 5),
        "flag": CategoricalDistribution(["1", "true"]),
    }


def test_bridge_trials_keep_distributions_attrs_and_intermediate_values(client, study_name):
    def objective(trial):
        trial.suggest_categorical("family", ["a", "b"])
        trial.set_user_attr("note", "text")
        trial.report(0.5, step=3)
        return trial.suggest_float("x", 1, 10, log=True)

    study = client.create_study(study_name, ["a", "b"], policy="round-robin", budget=2)
    qomax.optuna.optimize(study, objective, "family")
    for trial, record in zip(to_optuna_study(study).trials, study.history(), strict=True):
        assert trial.params == {"arm": record.arm, "x": record.reward}
        assert trial.distributions["x"] == FloatDistribution(1, 10, log=True)
        assert (trial.user_attrs["note"], trial.intermediate_values) == ("text", {3: 0.5})


def test_a_round_trip_through_optuna_counts_no_trial_twice(
    shared_server, client, study_name, tmp_path
):
    source = client.create_study(study_name, ["a"])
    source.optimize(lambda trial: trial.report(trial.seed, cost=2), n_trials=3)
    copy = client.create_study(f"{study_name}-copy", ["a"])

    def import_optuna_study(optuna_study, destination):
        path = tmp_path / "trials.csv"
        optuna_study.trials_dataframe().to_csv(path)
        options = "--arm-column", "params_arm", "--reward-column", "value"
        shared_server.run_cli("import", destination.name, path, *options)

    import_optuna_study(to_optuna_study(source), copy)
    expected = [(record.id, 2) for record in source.history()]
    assert [(record.source_id, record.cost) for record in copy.history()] == expected
    continued = to_optuna_study(copy)
    continued.enqueue_trial({}, user_attrs=continued.best_trial.user_attrs)
    continued.optimize(lambda trial: -len(trial.suggest_categorical("arm", ["a"])), n_trials=1)
    import_optuna_study(continued, source)
    assert source.status().completed == 4
