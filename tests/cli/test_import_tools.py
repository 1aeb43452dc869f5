"""Tests of `qomax import` with the exports of Optuna, scikit-learn, MLflow and W&B."""

import math

import numpy as np
import optuna
import pandas as pd
import pytest
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.tree import DecisionTreeClassifier

import qomax
from tests.cli.importing import run_import

SPACES = {
    "svm": {"C": qomax.Float(0.1, 10), "kernel": qomax.Categorical(["rbf", "poly"])},
    "knn": {"k": qomax.Int(1, 9)},
}
SVM_PARAMS = {"C": 0.5, "kernel": "rbf"}

MLFLOW_API_CSV = """\
,run_id,experiment_id,status,artifact_uri,start_time,end_time,metrics.acc,params.C,params.k,\
params.kernel,params.model,tags.mlflow.runName
0,d4,1,RUNNING,s3://d4,2026-03-01 10:09:00.100000+00:00,,0.99,,5,,knn,d
1,c3,1,KILLED,s3://c3,2026-03-01 10:05:00.100000+00:00,2026-03-01 10:05:30.100000+00:00,\
0.97,,3,,knn,c
2,b2,1,FINISHED,s3://b2,2026-03-01 10:01:00.100000+00:00,2026-03-01 10:03:00.100000+00:00,0.8,0.5,,\
rbf,svm,b
3,a1,1,FINISHED,s3://a1,2026-03-01 10:00:00.100000+00:00,2026-03-01 10:10:00.100000+00:00,\
0.8,,,,,parent
"""
MLFLOW_UI_CSV = """\
Start Time,Duration,Run ID,Name,Source Type,Source Name,User,Status,C,k,kernel,model,acc,loss,team
2026-03-01 10:09:00,,d4,d,LOCAL,train.py,ci,RUNNING,,5,,knn,0.99,0.1,ml
2026-03-01 10:05:00,30.0s,c3,c,LOCAL,train.py,ci,KILLED,,3,,knn,0.97,0.2,ml
2026-03-01 10:01:00,2.0min,b2,b,LOCAL,train.py,ci,FINISHED,0.5,,rbf,svm,0.8,0.3,ml
"""
WANDB_UI_CSV = """\
"Name","State","Notes","User","Tags","Created","Runtime","Sweep","C","k","kernel","model",\
"epoch","val"
"d","running","-","","","2026-03-01T10:09:00.000Z","4","s1","","5","","knn","1","0.99"
"c","killed","-","","","2026-03-01T10:05:00.000Z","30","s1","","3","","knn","2","0.97"
"b","finished","-","","","2026-03-01T10:01:00.000Z","120","s1","0.5","","rbf","svm","9","0.8"
"""
WANDB_API_CSV = """\
,summary,config,name,state
0,{'_wandb': {'runtime': 4}},"{'model': 'knn', 'k': 5}",d,running
1,"{'acc': 0.97, 'loss': nan, '_runtime': 30, '_timestamp': 1772359530.5}",\
"{'model': 'knn', 'k': 3}",c,killed
2,"{'acc': 0.8, '_runtime': 120, '_timestamp': 1772359380.5}",\
"{'model': 'svm', 'C': 0.5, 'kernel': 'rbf'}",b,finished
"""


@pytest.fixture(params=[SPACES, list(SPACES)], ids=["spaces", "names"])
def study(request, client, study_name):
    return client.create_study(study_name, request.param)


def name_columns(arm_column, reward_column):
    return "--arm-column", arm_column, "--reward-column", reward_column


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        pytest.param(MLFLOW_API_CSV, ("params.model", "metrics.acc"), id="mlflow-api"),
        pytest.param(MLFLOW_UI_CSV, ("model", "acc"), id="mlflow-ui"),
        pytest.param(WANDB_UI_CSV, ("model", "val"), id="wandb-ui"),
        pytest.param(WANDB_API_CSV, ("config.model", "summary.acc"), id="wandb-api"),
    ],
)
def test_tracker_export_is_imported_once(study, import_text, text, columns):
    header, _, _, *older_rows = text.splitlines(keepends=True)
    import_text(study, "old.csv", "".join([header, *older_rows]), *name_columns(*columns))
    stdout = import_text(study, "new.csv", text, *name_columns(*columns))
    assert "Imported 1 result into" in stdout
    assert [
        (record.arm, record.reward, record.reason, record.seconds, record.params)
        for record in study.history()
    ] == [("svm", 0.8, None, 120, SVM_PARAMS), ("knn", None, "killed", 30, {"k": 3})]


def evaluate_trial(trial):
    if trial.suggest_categorical("family", ["svm", "knn"]) == "svm":
        trial.suggest_categorical("kernel", ["rbf", "poly"])
        value = trial.suggest_float("C", 0.1, 10)
    else:
        value = trial.suggest_int("k", 1, 9)
    if trial.number == 2:
        trial.report(99, step=0)
        raise optuna.TrialPruned
    return math.nan if trial.number == 3 else value


def test_mlflow_run_is_identified_by_its_id_alone(client, study_name, import_text):
    study = client.create_study(study_name, ["svm"])
    run_id = "0123456789abcdef" * 2
    # The download has local times, and some versions escape its negative numbers.
    text = f"Start Time,Run ID,Status,model,score\n2026-03-01 11:01:00,{run_id},FINISHED,svm,'-0.8"
    import_text(study, "ui.csv", text, *name_columns("model", "score"))
    text = (
        "run_id,status,start_time,params.model,metrics.score\n"
        f"{run_id},FINISHED,2026-03-01 10:01:00.1+00:00,svm,-0.8\n"
    )
    import_text(study, "api.csv", text, *name_columns("params.model", "metrics.score"))
    assert [record.reward for record in study.history()] == [-0.8]


def test_optuna_trial_is_identified_after_its_reward_is_rounded(client, study_name, import_text):
    def import_rewards(*rewards):
        rows = [f"{n},{reward},2026-03-01 10:00:00,svm\n" for n, reward in enumerate(rewards)]
        import_text(study, "in.csv", "".join(["number,reward,datetime_start,arm\n", *rows]))
        return study.status().completed

    study = client.create_study(study_name, ["svm"])
    assert import_rewards(1 / 3, 0.9123125000000001, 0.9999999999999999, 0) == 4
    assert import_rewards(0.3333333333, 0.9123125, 1, 0) == 4
    assert import_rewards(0.3334) == 5


def test_optuna_integers_are_restored_without_time_columns(client, study_name, import_text):
    study = client.create_study(study_name, ["svm", "knn"])
    text = "number,value,params_family,params_k,state\n0,1,knn,6.0,COMPLETE\n1,2,svm,,COMPLETE\n"
    import_text(study, "in.csv", text, *name_columns("params_family", "value"))
    assert repr([record.params for record in study.history()]) == "[{'k': 6}, {}]"


def test_parquet_struct_gives_a_row_only_its_own_keys(shared_server, study, tmp_path):
    configs = [{"model": "svm", **SVM_PARAMS}, {"model": "knn", "k": 3}]
    pd.DataFrame({"config": configs, "reward": 1}).to_parquet(tmp_path / "in.parquet")
    run_import(shared_server, study, tmp_path / "in.parquet", "--arm-column", "config.model")
    assert [record.params for record in study.history()] == [SVM_PARAMS, {"k": 3}]


@pytest.mark.parametrize("file_format", ["csv", "parquet", "json"])
def test_optuna_dataframe_is_imported_once(shared_server, study, tmp_path, file_format):
    source = optuna.create_study(direction="maximize", sampler=optuna.samplers.RandomSampler(1))
    path = tmp_path / f"trials.{file_format}"

    def export_and_import():
        options = {"orient": "records", "date_format": "iso", "double_precision": 15}
        write = getattr(source.trials_dataframe(), f"to_{file_format}")
        write(path, **options if file_format == "json" else {})
        run_import(shared_server, study, path, *name_columns("params_family", "value"))

    source.optimize(evaluate_trial, n_trials=4)
    running_trial = source.ask()
    export_and_import()
    source.tell(running_trial, evaluate_trial(running_trial))
    source.optimize(evaluate_trial, n_trials=8)
    export_and_import()

    assert study.status().best.reward == pytest.approx(source.best_value)
    assert (study.status().completed, study.status().failed) == (11, 2)
    for record, trial in zip(study.history(), source.trials, strict=True):
        params = record.params | {"family": record.arm}
        assert params == pytest.approx(trial.params)
        assert record.seconds == pytest.approx(trial.duration.total_seconds(), abs=2e-3)
        assert type(params.get("k", 0)) is int


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::sklearn.exceptions.FitFailedWarning")
def test_cv_results_keep_parameter_types(shared_server, client, study_name, tmp_path):
    grid = {
        "criterion": ["gini", "entropy"],
        "max_depth": [None, 2, -1],
        "max_features": np.array([1.0]),
    }
    search = GridSearchCV(DecisionTreeClassifier(), grid, cv=2).fit(*load_iris(return_X_y=True))
    frame = pd.DataFrame(search.cv_results_)
    frame.to_csv(tmp_path / "cv.csv")
    study = client.create_study(study_name, grid["criterion"])
    columns = name_columns("param_criterion", "mean_test_score")
    assert "4 completed and 2 failed" in run_import(
        shared_server, study, tmp_path / "cv.csv", *columns
    )
    records = list(study.history())
    assert [repr(sorted(record.params.items())) for record in records] == [
        repr([("max_depth", depth), ("max_features", 1.0)]) for depth in grid["max_depth"] * 2
    ]
    expected_seconds = 2 * (frame.mean_fit_time + frame.mean_score_time)
    assert [record.seconds for record in records] == pytest.approx(list(expected_seconds), abs=1e-5)


@pytest.mark.parametrize("file_name", ["trials.csv", "trials.json", "trials.parquet"])
def test_infeasible_optuna_trials_fail(shared_server, client, study_name, tmp_path, file_name):
    source = optuna.create_study(direction="maximize")
    for value, constraints in enumerate(
        [
            {"constraints": (np.float64(-1), 0), "constraints:size": 0},
            {"constraints:flag": False},
            {"constraints:flag": True},
            {"constraints": (-1, np.float64(0.5))},
            {"constraints:size": 1e-9},
            {"constraints": (1e9 if "json" in file_name else math.inf, 0)},  # pandas writes null.
        ]
    ):
        source.add_trial(optuna.trial.create_trial(value=value, system_attrs=constraints))
    frame = source.trials_dataframe()
    path = tmp_path / file_name
    write = getattr(frame, f"to_{path.suffix[1:]}")
    write(path, **({"orient": "records", "date_format": "iso"} if "json" in file_name else {}))
    study = client.create_study(study_name, ["a"])
    output = run_import(shared_server, study, path, "--into-arm", "a", "--reward-column", "value")
    assert "The study maximizes, so its best reward is 1.0" in output
    assert [record.reason for record in study.history()] == [None] * 2 + ["infeasible"] * 4


def test_integer_choice_is_not_converted_to_a_float(client, study_name, import_text):
    study = client.create_study(study_name, {"a": {"features": qomax.Categorical([1.0, "sqrt"])}})
    import_text(study, "cv.csv", "arm,reward,params\na,1,{'features': 1}\n")
    assert repr(study.status().best.params) == "{'features': 1}"


def test_margins_of_a_pivot_table_are_rejected(client, study_name, import_text):
    study = client.create_study(study_name, ["a", "b"])
    text = "instance,a,b\nx,1,2\nAll,1,2\n"
    assert "'All' looks like a summary" in import_text(
        study, "t.csv", text, "--wide", "a,b", code=1
    )
