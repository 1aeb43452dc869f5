"""Tests of `qomax export`, `qomax import` and the file readers and writers."""

import csv
import io
import math

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qomax_server.errors import InvalidArgument
from qomax_server.files.csv_escaping import escape_formula, unescape_formula
from qomax_server.lab import read_rewards
from tests.cli.importing import run_import

ARMS = ["=1+1", "'quoted", "1e-3", " padded ", "SVM", "svm", "日本;@x", "Total"]
METADATA = {"big": 2**70, "text": "a;=b", "list": [0.1, None], "n": -3, "digits": "07", "on": True}
FAILURE_REASON = '-x, "y"\r\n=HYPERLINK(1)\t+2\u2028'


@pytest.fixture
def source_study(client, study_name):
    study = client.create_study(study_name, ARMS, policy="round-robin")
    for index, trial in enumerate(study.next_arms(len(ARMS))):
        trial.report((index - 1) * -7.5e-05, METADATA, cost=index or None)
    failed, voided, released, _ = study.next_arms(4)
    failed.metadata["long"] = "x" * 200_000
    failed.fail(FAILURE_REASON)
    voided.report(99)
    study.void([voided.id])
    released.release()
    return study


def list_results(study):
    records = [record for record in study.history() if record.state in ("completed", "failed")]
    return [
        record._replace(
            id=record.source_id or record.id, source_id="", seconds=round(record.seconds, 2)
        )
        for record in records
    ]


@pytest.mark.parametrize("options", [(), ("--flat",)], ids=["plain", "flat"])
@pytest.mark.parametrize("file_name", ["out.csv", "out.JSONL.gz", "out.parquet"])
def test_export_round_trips_and_import_is_idempotent(
    shared_server, client, source_study, tmp_path, file_name, options
):
    path = tmp_path / file_name
    assert "12 trials" in shared_server.run_cli("export", source_study.name, path, *options).stdout
    target_study = client.create_study(f"{source_study.name}-copy", ARMS, budget=1)
    assert "Imported 9 results" in run_import(shared_server, target_study, path)
    for study in (target_study, source_study):
        assert "skipped 9 that it already has" in run_import(shared_server, study, path)
    assert list_results(target_study) == list_results(source_study)
    status = target_study.status()
    assert (status.spent, status.finished, status.best.reward) == (0, False, 7.5e-05)


def test_export_with_reordered_columns_keeps_every_field(
    shared_server, client, source_study, tmp_path
):
    second_study = client.create_study(f"{source_study.name}-second", ARMS)
    second_study.import_records(source_study.history())
    path = tmp_path / "out.csv"
    shared_server.run_cli("export", second_study.name, path, "--flat")
    pd.read_csv(path, dtype=str).iloc[:, ::-1].to_csv(path, index=False, lineterminator="\r\n")
    target_study = client.create_study(f"{source_study.name}-copy", ARMS)
    run_import(shared_server, target_study, path)
    assert list_results(target_study) == list_results(source_study)
    assert "Imported 0" in run_import(shared_server, source_study, path)


def test_csv_export_escapes_formulas_and_numeric_text(shared_server, source_study, tmp_path):
    shared_server.run_cli("export", source_study.name, tmp_path / "out.csv")
    text = (tmp_path / "out.csv").read_bytes().decode()
    csv.field_size_limit(2**21)
    rows = list(csv.DictReader(io.StringIO(text, newline="")))
    assert {"'=1+1", "'1e-3", "svm"} <= {row["arm"] for row in rows}
    assert "-0.000075" in {row["reward"] for row in rows}
    for delimiter in ",;\t":
        for row in csv.reader(io.StringIO(text, newline=""), delimiter=delimiter):
            assert not [cell for cell in row if cell.startswith(("=", "+", "@", "-x"))]


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(st.text("'=-;\t\r\n \"1e.a", max_size=8))
def test_unescape_formula_inverts_escape_formula(text):
    assert unescape_formula(escape_formula(text)) == text


def test_pandas_reads_history_and_both_export_formats(shared_server, client, study_name):
    study = client.create_study(study_name, ["a", "b"], policy="round-robin", budget=4)
    study.optimize(
        lambda trial: trial.metadata.update(depth=3) or {"a": 1, "b": math.nan}[trial.arm]
    )
    frame = pd.DataFrame(study.history())
    assert frame.groupby("arm").reward.count().to_dict() == {"a": 2, "b": 0}
    assert (frame.finished - frame.started).dt.total_seconds().min() >= 0
    assert pd.json_normalize(frame.metadata).depth.tolist() == [3] * 4

    def export_study(file_format):
        return io.StringIO(
            shared_server.run_cli("export", study_name, "-", "--format", file_format).stdout
        )

    for exported_frame in (
        pd.read_csv(export_study("csv")),
        pd.read_json(export_study("jsonl"), lines=True),
    ):
        assert exported_frame[["id", "arm", "state", "seed"]].equals(
            frame[["id", "arm", "state", "seed"]]
        )


def test_import_of_replay_file_warm_starts_study(shared_server, client, study_name, tmp_path):
    study = client.create_study(study_name, ["weak", "strong"], policy="max-ucb")
    path = tmp_path / "a.csv"
    rows = [
        f"{n};{arm};{n % 7 + offset},5;NY;2,5"
        for n in range(99)
        for arm, offset in (("Weak", 0), ("strong", 9))
    ]
    path.write_text("\n".join(["March runs", "id;Model;Score;state;seconds", *rows, "7;weak;"]))
    command = "import", study_name, path, "--arm-column", "model", "--reward-column", "score"
    command += "--state-column", ""
    shared_server.run_cli(*command)
    path.write_text(path.read_text().replace(";", "\t").replace(",", "."))
    assert "Imported 0" in shared_server.run_cli(*command).stdout

    status = study.status()
    assert (status.completed, status.failed, status.arms["strong"].seconds) == (198, 1, 99 * 2.5)
    assert (status.best.reward, status.best.metadata) == (15.5, {"id": "6", "state": "NY"})
    assert study.next_arm().arm == "strong"

    path.write_text("id,model,score\n0,weak,0.5\n0,weak,0.5\n")
    assert "Imported 2" in shared_server.run_cli(*command).stdout


def test_invalid_last_row_aborts_import(shared_server, client, study_name, tmp_path):
    study = client.create_study(study_name, ["a"])
    path = tmp_path / "in.csv"
    for last_row, message in [
        ("b,1,", "line 1502: the study has no arm 'b'"),
        (f"a,1,{'x' * 300_000}", "metadata"),
    ]:
        path.write_text("arm,reward,note\n" + "a,1,\n" * 1500 + last_row)
        assert message in shared_server.run_cli("import", study_name, path, code=1).stderr
    assert not list(study.history())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "not one JSON object"),
        ('{"arm": "a"}', "--reward-column"),
        ('{"arm": "a", "reward": "0,5"}', "not a number"),
        ('{"arm": [], "reward": 1}', "not a string"),
    ],
)
def test_invalid_json_line_error_includes_line_number(tmp_path, line, message):
    (tmp_path / "in.jsonl").write_text('\ufeff{"arm": "a", "reward": null}\r\n\r\n' + line)
    with pytest.raises(InvalidArgument, match=f"line 3.*{message}"):
        read_rewards(tmp_path / "in.jsonl")


def test_read_rewards_skips_states_without_result(tmp_path):
    rows = "a,completed,1\na,voided,99\na,released,\na,open,\na,expired,\na,failed,\n"
    (tmp_path / "out.csv").write_text("arm,state,reward\n" + rows)
    assert read_rewards(tmp_path / "out.csv") == {"": {"a": [1, math.nan]}}
