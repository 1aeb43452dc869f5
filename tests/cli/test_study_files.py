"""Tests of study files, and of the commands that create, change and sample search spaces."""

import json
import tomllib

import pytest

import qomax
from qomax_server.errors import InvalidArgument
from qomax_server.files.study_file import read_study_file

STUDY_TOML = """
direction = "minimize"
budget = 20

[arms.svm.params]
max_iter = 5000

[arms.svm.space]
kernel = { type = "categorical", choices = ["rbf", "poly"] }
C = { type = "float", low = 1e-3, high = 1000, log = true }
degree = { type = "int", low = 2, high = 5, when = { kernel = "poly" } }

[arms.knn.space]
k = { type = "int", low = 1, high = 5e1 }

[arms.baseline]
"""
EXPECTED_ARMS = {
    "svm": {
        "max_iter": 5000,
        "kernel": qomax.Categorical(["rbf", "poly"]),
        "C": qomax.Float(1e-3, 1e3, log=True),
        "degree": qomax.Int(2, 5, when={"kernel": ["poly"]}),
    },
    "knn": {"k": qomax.Int(1, 50)},
    "baseline": None,
}


@pytest.fixture
def study_file(tmp_path):
    (path := tmp_path / "study.toml").write_text(STUDY_TOML)
    return path


@pytest.fixture
def study(shared_server, client, study_name, study_file):
    shared_server.run_cli("create", study_name, "--file", study_file)
    return client.study(study_name)


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("study.toml", STUDY_TOML),
        ("windows.toml", "\ufeff" + STUDY_TOML.replace("\n", "\r\n")),
        ("mac.toml", STUDY_TOML.replace("\n", "\r")),
        ("float.toml", STUDY_TOML.replace("= 20", "= 2e1")),
        ("study.JSON", json.dumps(tomllib.loads(STUDY_TOML) | {"target": None})),
    ],
    ids=["toml", "windows", "mac", "float", "json"],
)
def test_file_gives_arguments_of_create_study(tmp_path, file_name, content):
    (path := tmp_path / file_name).write_bytes(content.encode())
    assert read_study_file(path) == {"direction": "minimize", "budget": 20, "arms": EXPECTED_ARMS}


def format_parameter(fields):
    return f"[arms.a.space]\nx = {{ {fields} }}"


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("budget = ", "not valid TOML"),
        ("timeout = 600", "key 'timeout' = 600 is unknown"),
        ('max_seconds = "10m"', "max_seconds: must be a number of seconds, not '10m'"),
        ("prior = [1]", "prior: must be a list of study names, not 1"),
        ("seed = 1\nbudget =\xa09", r"the line has 'budget =\xa09'"),
        ('{"seed": 1,\n// note\n}', "the line has '// note'"),
        ("budget = 2.5", "budget: must be an integer, not 2.5"),
        ('budget = "9"', "budget: must be an integer, not '9'"),
        ("budget = true", "budget: must be an integer, not True"),
        ("seed = 2027-01-05", "seed = 2027-01-05 is a date"),
        ('arms = "a"', "arms: must be a table of arms or a list of names, not 'a'"),
        ('arms = ["a", "a"]', "arms: 'a' is repeated"),
        ('[[arms]]\nname = "a"', "or a list of names, not {'name': 'a'}"),
        ("[arms]\na = 3", "arm 'a', definition: must be a table with params or space, not 3"),
        ("[arms.a]\ndepth = 3", "arm 'a', key 'depth' = 3 is unknown; an arm takes params, space"),
        ("[arms.a]\nbudget = 3", "it must precede the first table"),
        ("[arms.a.params]\nday = [2027-01-05]", "arm 'a', params.day = 2027-01-05 is a date"),
        (
            '[arms.a.params]\nx = { type = "int", low = 1, high = 2 }',
            "arm 'a', params.x = {'type': 'int', 'low': 1, 'high': 2} would be a constant",
        ),
        ("[arms.a]\nparams.x = 1\nspace.x.type = 'int'", "arm 'a', params.x = 1 is also in space"),
        ("[arms.a]\nparams = 1\nspace.x.type = 'int'", "arm 'a', params: must be a table if"),
        ("[arms.a.space]\nx = [1, 2]", "arm 'a', parameter 'x': [1, 2] must be a table whose"),
        (format_parameter("type = 'int', low = 1"), "lacks high"),
        (format_parameter("type = 'int', low = 1, max = 2"), "max = 2 is unknown"),
        (format_parameter("type = 'int', low = 1.5"), "low: must be an integer, not 1.5"),
        (format_parameter("type = 'int', low = 1e30"), "is not a 64-bit integer"),
        (format_parameter("type = 'float', low = '1'"), "low: must be a number, not '1'"),
        (format_parameter("type = 'float', log = 1"), "log: must be true or false, not 1"),
        (format_parameter("type = 'categorical', choices = 'ab'"), "must be a list, not 'ab'"),
        (format_parameter("type = 'categorical', choices = [09:30:00]"), "09:30:00 is a date"),
        (format_parameter("type = 'int', low = 3, high = 2"), "'x': low 3 is above high 2"),
        ("[arms.a.params]\nx" + ".x" * 200 + " = 1", "levels of nesting"),
        ('{"budget": 1, "budget": 2}', "not valid JSON: the key 'budget' is repeated"),
        ('["a"]', "the top level: must be an object, not ['a']"),
        ("# caf\udce9", "byte 0xe9 is not valid UTF-8"),
    ],
    ids=lambda text: ascii(text[-30:]),
)
def test_invalid_file_error_has_path_key_and_value(tmp_path, content, expected_message):
    path = tmp_path / ("study.json" if content.startswith(('{"', '["')) else "study.toml")
    path.write_text(content, errors="surrogateescape")
    with pytest.raises(InvalidArgument) as error:
        read_study_file(path)
    assert str(error.value).startswith(f"{path}: ")
    assert expected_message in str(error.value)


def test_oversized_file_is_rejected(study_file):
    study_file.write_text("#" * (16 * 2**20 + 1))
    with pytest.raises(InvalidArgument, match="16 MiB"):
        read_study_file(study_file)


def test_script_joins_study_from_file(client, study):
    client.create_study(study.name, EXPECTED_ARMS, direction="minimize", budget=20)


def test_options_override_file(shared_server, study_name, study_file):
    run_cli = shared_server.run_cli
    study_file.write_text(
        'arms = ["a", "b"]\nbudget = 5\ndirection = "minimize"\n'
        'policy = "qomax-sda"\npolicy_options = { q = 0.9 }'
    )
    command = "create", study_name, "--file", study_file
    assert "omit ARM" in run_cli(*command, "c", code=2).stderr
    assert "Error: budget:" in run_cli(*command, "--budget", 0, code=1).stderr
    options = "--budget", 9, "--policy", "round-robin", "--sampler", "random", "--json"
    status = json.loads(run_cli(*command, *options).stdout)
    assert (status["budget"], status["policy"], status["sampler"]) == (9, "round-robin", "random")
    assert (status["direction"], list(status["arms"])) == ("minimize", ["a", "b"])

    study_file.write_text('sampler = "tpe"')
    assert f"{study_file}: sampler: 'tpe'" in run_cli(*command, "a", code=1).stderr


def test_update_applies_limits_but_not_prior(shared_server, client, study, study_file):
    command = "update", study.name, "--file", study_file
    study_file.write_text("max_seconds = 60\nmax_cost = 2.5\nprior = []" + STUDY_TOML)
    study.update(target=0)
    stderr = shared_server.run_cli(*command, "--max-seconds", 90).stderr
    assert stderr == f"{study_file} omits target, which stays; --target none removes it\n"
    status = study.status()
    assert (status.max_seconds, status.max_cost, status.budget) == (90, 2.5, 20)
    study_file.write_text('prior = "other"' + STUDY_TOML)
    stderr = shared_server.run_cli(*command, code=1).stderr
    assert "prior: cannot change from [] to ['other']" in stderr


def test_status_json_has_spaces_in_file_form(shared_server, study, tmp_path):
    arms = json.loads(shared_server.run_cli("status", study.name, "--json").stdout)["arms"]
    assert arms["knn"]["space"] == {"k": {"type": "int", "low": 1, "high": 50, "log": False}}
    tables = {name: {"params": arm["params"], "space": arm["space"]} for name, arm in arms.items()}
    (path := tmp_path / "study.json").write_text(json.dumps({"arms": tables}))
    assert read_study_file(path)["arms"] == EXPECTED_ARMS | {"baseline": {}}


def test_enqueued_values_reach_next_and_status(shared_server, study):
    run_cli = shared_server.run_cli
    for _ in range(2):
        run_cli("enqueue", study.name, "svm", "C=0.25", "--params", '{"degree": 3}')
    run_cli("enqueue", study.name, "baseline")
    trial_id, arm, _, params_json = run_cli("next", study.name).stdout.split("\t")
    expected_params = {"max_iter": 5000, "kernel": "poly", "C": 0.25, "degree": 3}
    assert (arm, json.loads(params_json)) == ("svm", expected_params)
    _, arm, _ = run_cli("next", study.name).stdout.split("\t")
    assert arm == "baseline"

    run_cli("report", study.name, trial_id, 1)
    lines = [line.strip() for line in run_cli("status", study.name).stdout.splitlines()]
    assert lines[2:6] == ["max_iter = 5000", 'kernel = "poly"', "C = 0.25", "degree = 3"]

    for args, exit_code, expected_message in [
        (["svm", "C=1e9"], 1, "arm 'svm', parameter 'C': value 1000000000.0"),
        (["svm", "c=1"], 1, "not in the search space"),
        (["svm", "C"], 2, "NAME=VALUE"),
        (["tree"], 1, "no arm 'tree'"),
    ]:
        assert expected_message in run_cli("enqueue", study.name, *args, code=exit_code).stderr


def test_update_applies_edited_file_and_both_versions_join(shared_server, study, study_file):
    run_cli = shared_server.run_cli
    edited_toml = STUDY_TOML.replace("5e1", "9").replace("= 20", "= 40") + "[arms.tree]"
    study_file.write_text(edited_toml)
    assert "other settings" in run_cli("create", study.name, "--file", study_file, code=1).stderr
    assert not run_cli("update", study.name, "--file", study_file).stderr
    status = study.status()
    assert (status.budget, status.arms["knn"].space) == (40, {"k": qomax.Int(1, 9)})
    assert "tree" in status.arms
    for content in (STUDY_TOML, edited_toml):
        study_file.write_text(content)
        run_cli("create", study.name, "--file", study_file)

    study_file.write_text(STUDY_TOML.replace("max_iter = 5000", ""))
    warnings = run_cli("update", study.name, "--file", study_file, "--budget", 50).stderr
    assert "omits the arm 'tree'" in warnings
    assert "omits the constant 'max_iter'" in warnings
    assert study.status().budget == 50


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_message"),
    [
        ("5e1", "0", "arm 'knn', parameter 'k': low 1 is above high 0"),
        ("minimize", "maximize", "direction: cannot change from 'minimize' to 'maximize'"),
        ("[arms.baseline]", "[arms.baseline.params]\nx = 1", "'baseline' with other params"),
    ],
)
def test_rejected_update_changes_nothing(
    shared_server, study, study_file, old_text, new_text, expected_message
):
    original_status = study.status()
    edited_toml = STUDY_TOML.replace("high = 1000", "high = 10").replace("= 20", "= 40")
    study_file.write_text(edited_toml.replace(old_text, new_text))
    result = shared_server.run_cli("update", study.name, "--file", study_file, code=1)
    assert expected_message in result.stderr
    assert study.status() == original_status
