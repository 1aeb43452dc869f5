"""Tests of trial parameters in `qomax export` and `qomax import`."""

import json

import pandas as pd
import pytest

import qomax
import qomax.optuna
from tests.cli.importing import run_import

SVM_PARAMS = {
    "max_iter": 5000,
    "kernel": qomax.Categorical(["rbf", "poly"]),
    "C": qomax.Float(1e-3, 1e3, log=True),
    "degree": qomax.Int(2, 5, when={"kernel": ["poly"]}),
}


def list_params_json(study):
    """Return JSON text, which distinguishes 1, 1.0 and true."""
    return [json.dumps(record.params, sort_keys=True) for record in study.history()]


@pytest.mark.parametrize(
    ("file_name", "options"),
    [("out.csv", ()), ("out.jsonl", ()), ("out.csv", ("--flat",)), ("out.parquet", ("--flat",))],
)
def test_export_and_import_keep_params_exactly(
    shared_server, client, study_name, tmp_path, file_name, options
):
    choice = qomax.Categorical([1, 1.0, True, "1", None, "a;=b", [1, {"é": -0.5}]])
    arms = {"svm": SVM_PARAMS, "mixed": {"x": choice}, "none": None}
    arms |= {"zero": 0, "negative": -1.5, "text": '{"a": 1}', "list": [1, "2"]}
    source_study = client.create_study(
        study_name, arms, policy="round-robin", sampler="random", budget=49
    )
    source_study.optimize(lambda trial: trial.metadata.update(degree=3, params={"C": 1}) or 1)
    shared_server.run_cli("export", study_name, tmp_path / file_name, *options)

    for suffix, target_arms in [("same", arms), ("names", list(arms))]:
        study = client.create_study(f"{study_name}-{suffix}", target_arms)
        stdout = run_import(shared_server, study, tmp_path / file_name)
        assert ("14 of 14 rows fit" in stdout) == (suffix == "same")
        assert list_params_json(study) == list_params_json(source_study)
        assert next(study.history()).metadata == {"degree": 3, "params": {"C": 1}}


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("plain.csv", "arm,reward,kernel,C,degree\nsvm,1,poly,2,3\nsvm,2,rbf,1e-2,\n"),
        ("comma.csv", "ARM;REWARD;KERNEL;c;DEGREE\nsvm;1,5;poly;2;3\nsvm;2;rbf;0,01;\n"),
        (
            "sklearn.csv",
            "arm,reward,param_kernel,param_C,param_degree,params\n"
            "svm,1,poly,2.0,3.0,{'C': 2.0}\nsvm,2,rbf,0.01,4.0,{'C': 0.01}\n",
        ),
        (
            "metadata.jsonl",
            '{"arm": "svm", "reward": 1, "metadata": {"kernel": "poly", "C": 2, "degree": 3}}\n'
            '{"arm": "svm", "reward": 2, "metadata": {"params": {"kernel": "rbf", "C": 0.01}}}\n',
        ),
    ],
    ids=["plain", "decimal-comma", "sklearn", "metadata"],
)
def test_columns_and_metadata_become_params(client, study_name, import_text, file_name, text):
    study = client.create_study(study_name, {"svm": SVM_PARAMS})
    assert "2 of 2 rows fit" in import_text(study, file_name, text)
    assert list_params_json(study) == [
        '{"C": 2.0, "degree": 3, "kernel": "poly", "max_iter": 5000}',
        '{"C": 0.01, "kernel": "rbf", "max_iter": 5000}',
    ]


def test_optuna_table_is_imported_into_one_arm(client, study_name, import_text):
    choice = qomax.Categorical([None, True, "07", 7, [64, 32]])
    study = client.create_study(study_name, {"net": {"x": choice, "n": qomax.Int(0, 2**62)}})
    cells = ["", "True", "07", "7.0", '"(64, 32)"']
    rows = [f"{index},0.5,{cell},{2**60 + 1},COMPLETE" for index, cell in enumerate(cells)]
    text = "\n".join(["number,value,params_x,params_n,state", *rows])
    import_text(study, "optuna.csv", text, "--reward-column", "value", "--into-arm", "net")
    assert list_params_json(study) == [
        json.dumps({"n": 2**60 + 1, "x": value}) for value in choice.choices
    ]
    assert next(study.history()).metadata == {"number": "0", "state": "COMPLETE"}


def test_rows_outside_space_are_imported_and_reported(client, study_name, import_text):
    study = client.create_study(study_name, {"svm": SVM_PARAMS, "baseline": None})
    text = "arm,reward,kernel,C\nsvm,1,rbf,1\nsvm,9,rbf,5000\nsvm,3,poly,1\nbaseline,4,,1\n"
    stdout = import_text(study, "in.csv", text)
    assert "1 of 3 rows fit" in stdout
    assert "line 3: arm 'svm', parameter 'C': value 5000 is not a number from" in stdout
    assert study.status().best.params == {"max_iter": 5000, "kernel": "rbf", "C": 5000}
    counts = json.loads(import_text(study, "in.csv", text, "--json"))
    assert counts == {
        "imported": 0,
        "skipped": 4,
        "completed": 4,
        "failed": 0,
        "omitted": 0,
        "inside_space": 1,
        "outside_space": 2,
    }


def test_sampler_does_not_repeat_imported_configurations(client, study_name, import_text):
    study = client.create_study(study_name, {"a": {"k": qomax.Int(1, 30)}})
    rows = [f"a,{k},{k}" for k in range(1, 31) if k != 17]
    import_text(study, "in.csv", "\n".join(["arm,reward,k", *rows]))
    assert study.next_arm().params == {"k": 17}


def test_params_column_is_not_imported_again_after_space_is_added(client, study_name, import_text):
    study = client.create_study(study_name, ["a"])
    text = 'arm,reward,params,k\na,1,"{""k"": 2}",\na,2,fast,3\n'
    import_text(study, "in.csv", text)
    assert [(record.params, record.metadata) for record in study.history()] == [
        ({"k": 2}, {"params": '{"k": 2}'}),
        ({}, {"params": "fast", "k": "3"}),
    ]
    study.update_search_space("a", {"k": qomax.Int(1, 5)})
    assert "Imported 0 results" in import_text(study, "in.csv", text)


@pytest.mark.parametrize("conversion", ["history", "csv-to-jsonl", "flat"])
def test_params_survive_pandas(shared_server, client, study_name, tmp_path, conversion):
    arms = {"svm": SVM_PARAMS, "0.5": {"k": qomax.Int(1, 9)}}
    source_study = client.create_study(study_name, arms, policy="round-robin", sampler="random")
    source_study.optimize(lambda trial: 1, n_trials=4)
    path = tmp_path / "out.csv"
    shared_server.run_cli("export", study_name, path, *["--flat"] * (conversion == "flat"))
    if conversion == "history":
        pd.DataFrame(source_study.history()).to_csv(path)
    elif conversion == "flat":
        pd.read_csv(path).to_csv(path, index=False)
    else:
        pd.read_csv(path).to_json(path := tmp_path / "out.jsonl", orient="records", lines=True)
    study = client.create_study(f"{study_name}-copy", arms)
    run_import(shared_server, study, path)
    assert list_params_json(study) == list_params_json(source_study)


def test_flat_export_has_the_params_of_an_optuna_objective(
    shared_server, client, study_name, tmp_path
):
    def objective(trial):
        trial.suggest_categorical("family", ["svm"])
        return trial.suggest_int("k", 1, 1000)

    source_study = client.create_study(study_name, ["svm"], budget=2)
    qomax.optuna.optimize(source_study, objective, "family")
    shared_server.run_cli("export", study_name, tmp_path / "out.csv", "--flat")
    frame = pd.read_csv(tmp_path / "out.csv")
    assert list(frame["params.k"]) == list(frame["reward"])
    study = client.create_study(f"{study_name}-copy", ["svm"])
    run_import(shared_server, study, tmp_path / "out.csv")
    trials = qomax.optuna.to_optuna_study(study).trials
    assert [trial.params for trial in trials] == [{"arm": "svm", "k": k} for k in frame["reward"]]
