"""Tests of how `qomax import` interprets states, costs and repeated rows."""

import json

import pytest

from qomax_server.files.cell_parsing import parse_duration
from qomax_server.files.importer import RecordFile
from qomax_server.files.options import ResultFileOptions


@pytest.fixture
def study(client, study_name):
    return client.create_study(study_name, ["svm", "knn", "forêt", "3", "None", "max"])


def list_fields(study, *names):
    return [tuple(getattr(record, name) for name in names) for record in study.history()]


@pytest.mark.parametrize("column", ["state", "Status", "runstatus"])
def test_state_column_decides_state(study, import_text, column):
    rows = "svm,1,COMPLETE\nknn,9,PRUNED\nknn,8,failed\nknn,7,Killed\nknn,6,running\n,,RUNNING\n"
    text = f"arm,reward,{column}\n{rows},,FAIL\nsvm,,FINISHED\nsvm,2,\nknn,5,voided\n"
    stdout = import_text(study, "in.csv", text)
    assert "2 completed and 4 failed, and 4 rows without a result" in stdout
    assert "--prior" in stdout
    assert list_fields(study, "state", "reward", "reason") == [
        ("completed", 1, None),
        ("failed", None, "pruned"),
        ("failed", None, None),
        ("failed", None, "killed"),
        ("failed", None, None),
        ("completed", 2, None),
    ]
    assert list(study.history())[1].metadata == {column: "PRUNED", "reward": 9}


def test_unknown_state_is_rejected_unless_its_column_is_ignored(study, import_text):
    text = "arm,reward,state\nsvm,1,ok\nsvm,2,NY\n"
    message = import_text(study, "in.csv", text, code=1)
    assert "line 3: the state 'NY' is unknown" in message
    assert "--state-column ''" in message
    assert "Imported 2" in import_text(study, "in.csv", text, "--state-column", "")


def test_failed_json_object_needs_no_reward_key(study, import_text):
    text = '{"arm": "svm", "reward": 1}\n{"arm": "knn", "State": "crashed"}\n{"state": "running"}'
    import_text(study, "in.jsonl", text)
    assert list_fields(study, "arm", "reason") == [("svm", None), ("knn", "crashed")]


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("in.csv", "Arm,Reward,Seconds,Seed,COST\nsvm,1,120,7,0.25\n"),
        ("in.csv", "arm;reward;duration;seed;cost\nsvm;1,0;0 days 00:02:00;7.0;0,25\n"),
        ("in.jsonl", '{"ARM": "svm", "Reward": 1, "Seconds": 120, "Seed": 7, "Cost": 0.25}'),
    ],
)
def test_optional_columns_ignore_letter_case(study, import_text, file_name, text):
    import_text(study, file_name, text)
    assert list_fields(study, "seconds", "seed", "cost") == [(120, 7, 0.25)]


@pytest.mark.parametrize(
    ("cell", "expected_seconds"),
    [
        ("1.5", 1.5),
        ("1 days 00:02:00.500000", 86_520.5),
        ("1:00:05", 3605),
        ("250ms", 0.25),
        ("1.5min", 90),
        ("2m 5s", 125),
        ("-1", None),
        ("soon", None),
        (True, None),
    ],
)
def test_parse_duration(cell, expected_seconds):
    assert parse_duration(cell, ".") == expected_seconds


@pytest.mark.parametrize("cell", ["-1", "inf", "$2"])
def test_invalid_cost_is_rejected(study, import_text, cell):
    text = f"arm,reward,cost\nsvm,1,\nsvm,2,{cell}\n"
    assert f"line 3: the cost '{cell}'" in import_text(study, "in.csv", text, code=1)
    assert not list(study.history())
    import_text(study, "in.csv", text, "--cost-column", "")
    assert list_fields(study, "cost", "metadata") == [(None, {}), (None, {"cost": cell})]


def test_reward_column_named_cost_is_no_cost(study, import_text):
    text = "arm,cost,time\nsvm,-5,2\nknn,TIMEOUT,9\n"
    import_text(study, "in.csv", text, "--reward-column", "cost", "--seconds-column", "time")
    assert list_fields(study, "reward", "reason", "cost", "seconds") == [
        (-5, None, None, 2),
        (None, "timeout", None, 9),
    ]


@pytest.mark.parametrize(
    ("rows", "expected_fields"),
    [
        ("svm;1;1.5;0.25;7", (1.5, 0.25, 7)),
        ("svm;1,5;1.200;0,25;1.234.567", (1200, 0.25, 1_234_567)),
    ],
)
def test_decimal_separator_applies_to_every_number(study, import_text, rows, expected_fields):
    import_text(study, "in.csv", f"arm;reward;seconds;cost;seed\n{rows}")
    assert list_fields(study, "seconds", "cost", "seed") == [expected_fields]


def test_oversized_metadata_is_rejected_by_line_and_column(study, import_text):
    text = f"arm,reward,log,note\nsvm,1,,\nsvm,2,{'x' * 2**18},short\n"
    message = import_text(study, "in.csv", text, code=1)
    assert "line 3: metadata: " in message
    assert message.endswith("its largest value, 'log'")


def test_other_direction_is_rejected(study, import_text):
    message = import_text(study, "in.csv", "arm,reward,direction\nsvm,1,MINIMIZE\n", code=1)
    assert "direction minimize, but the study has maximize" in message
    import_text(study, "in.csv", "arm,reward,direction\nsvm,1,Maximize\nsvm,1,north\n")
    assert list_fields(study, "metadata") == [({},), ({"direction": "north"},)]


def test_arm_names_that_pandas_changed_are_matched(study, import_text):
    text = "param_depth,reward\n3.0,1\n,2\n"
    import_text(study, "in.csv", text, "--arm-column", "param_depth")
    assert list_fields(study, "arm") == [("3",), ("None",)]


def test_nan_in_json_is_an_empty_cell(study, import_text):
    text = """[
        {"arm": "svm", "reward": 1, "state": NaN, "params_k": NaN, "params_C": 2},
        {"arm": NaN, "reward": NaN, "state": "FAIL"}
    ]"""
    import_text(study, "in.json", text)
    assert list_fields(study, "arm", "params") == [("svm", {"C": 2})]


def test_cells_that_a_spreadsheet_reformatted_are_read(study, import_text):
    text = (
        "number,arm,reward,datetime_start,duration,seed\n"
        '0,svm,0.5,01/03/2026 10:00,0 days 00:02:00,"1,234,567"\n'
    )
    import_text(study, "optuna.csv", text)
    import_text(study, "flat.csv", "Id,Arm,Reward,Params.x\n1-0123456789ab,svm,1,3\n")
    assert list_fields(study, "seconds", "seed", "params") == [
        (120, 1_234_567, {}),
        (0, None, {"x": 3}),
    ]


def test_summary_rows_are_rejected_unless_they_name_an_arm(study, import_text):
    text = "arm,reward\nsvm,1\nknn,2\n"
    message = import_text(study, "in.csv", f"{text}Mean,1.5\nStd,0.5\n", code=1)
    assert "line 4: 'Mean' looks like a summary" in message
    assert "Imported 3" in import_text(study, "in.csv", f"{text}max,2\n")


def test_multi_task_file_requires_task_option(study, import_text):
    text = (
        '{"dataset": "a", "arm": "svm", "reward": 1}\n{"dataset": "b", "arm": "svm", "reward": 2}'
    )
    arguments = study, "in.jsonl", text, "--task-column", "Dataset"
    message = import_text(*arguments, code=1)
    assert "line 2: the rewards of the tasks 'a' and 'b'" in message
    assert "--prior" in message
    assert "no results of the task 'c'" in import_text(*arguments, "--task", "c", code=1)
    assert "'Data' is empty" in import_text(*arguments, "--task-column", "Data", code=1)
    import_text(*arguments, "--task", "b")
    assert list_fields(study, "reward") == [(2,)]


def test_appended_rows_are_imported_once(study, import_text):
    def import_rows(rows):
        counts = json.loads(import_text(study, "in.csv", "arm,reward\n" + rows, "--json"))
        return counts["imported"], counts["skipped"]

    rows = "svm,1\n" * 100
    assert import_rows(rows) == (100, 0)
    assert import_rows(rows + "svm,1\n") == (1, 100)
    assert import_rows(rows + "svm,1\nknn,2\n") == (1, 101)
    assert import_rows(rows + "svm,1\n") == (0, 101)
    # Another file's rows are other trials, even if some are equal.
    assert import_rows("svm,1\nknn,2\n") == (2, 0)
    assert study.status().completed == 104


@pytest.mark.parametrize(
    ("file_name", "content", "expected_id"),
    [
        pytest.param(
            "in.csv",
            "\ufefftask;Arm;reward;seconds;note\r\n"
            "iris;SVM;0,5;2,5;'=a,b\r\niris;forêt;-1.250,25;;\r\niris;svm;;1;x\r\n",
            "file:9ea614552f9ef3727330e921:2",
            id="csv",
        ),
        pytest.param(
            "in.jsonl",
            '{"arm": "svm", "reward": 1, "depth": [1, 2.5], "note": null}\n'
            '{"arm": "svm", "reward": null}\n',
            "file:952f182cc0b66493cceb4026:1",
            id="jsonl",
        ),
        pytest.param(
            "in.csv",
            'arm,reward,params,params_C\nsvm,1,"{""C"": 2}",\nsvm,2,fast,3\n',
            "file:61421a678c2aa176750de9db:1",
            id="params-column",
        ),
        pytest.param(
            "in.csv",
            ",number,reward,datetime_start,arm,state\n0,0,0.1,2026-03-01 10:00:00,svm,PRUNED\n"
            "1,1,,2026-03-01 10:01:00,knn,RUNNING\n2,2,5,,knn,voided\n"
            "3,3,0.3,2026-03-01 10:02:00,knn,COMPLETE\n",
            "file:bef471cdbd8a0d9eabab2e25:2",
            id="states",
        ),
        pytest.param(
            "in.csv",
            "arm,reward,status\nsvm,1,ok\nknn,2,expired\nsvm,3,ok\n",
            "file:45a5281c638bbcee79fd9a99:2",
            id="status-column",
        ),
        pytest.param(
            "in.jsonl",
            '{"arm": "svm", "reward": 1, "Task": "x"}',
            "file:b475135d22adb9155af3920a:0",
            id="task-case",
        ),
        pytest.param(
            "in.jsonl",
            '{"arm": "svm", "reward": 1, "task": null}',
            "file:ced8a49e84fda6ad2d83f29b:0",
            id="null-task",
        ),
    ],
)
def test_row_ids_match_released_version(study, tmp_path, file_name, content, expected_id):
    """Commit 84b384c computed these ids, which databases store as idempotency keys."""
    path = tmp_path / file_name
    path.write_bytes(content.encode())
    arms = study.status().arms
    records = RecordFile(
        path, ResultFileOptions(), arms=arms, direction="maximize", read_history=study.history
    )
    assert list(records)[-1].id == expected_id
