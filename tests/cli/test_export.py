"""Tests of the formats and options of `qomax export`."""

import csv
import gzip
import io
import json
import math
import signal
import subprocess
import sys
from datetime import UTC, datetime

import pandas as pd
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from qomax import Record
from qomax.v1 import qomax_pb2 as pb
from qomax_server.cli import main
from qomax_server.files.csv_escaping import unescape_formula
from qomax_server.files.export_columns import TRIAL_SCHEMA, build_columns
from qomax_server.files.exporter import write_csv, write_json_lines
from qomax_server.files.flat_columns import MAX_FLAT_COLUMN_COUNT
from qomax_server.files.output import open_output
from tests.servers import QOMAX, wait_until

START_TIME = datetime(2026, 1, 2, tzinfo=UTC)
FLAT_ROWS = [
    (
        {"C": 1, "gamma": "scale", "layers": [64, 32], "depth": None},
        {
            "epochs": 3,
            "ok": True,
            "curve": [1, 2],
            "x,y": "=2",
            "x;=1": 0,
            "note": "",
            "big": 2**70,
        },
    ),
    ({"C": 0.5, "gamma": 0.1}, {"loss": math.inf, "path": "\udc80", "a\nb": 1, "code": "007"}),
    (7, {}),
]


@pytest.fixture
def export(shared_server, study_name, tmp_path, monkeypatch):
    """Return a function that runs `qomax export` in this process, and returns the file's path."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "setswitchinterval", lambda _: None)

    def run_export(file_name, *options, error=None):
        path = tmp_path / file_name
        args = "export", study_name, str(path), "--address", shared_server.address, *options
        result = CliRunner().invoke(main, args, catch_exceptions=False)
        assert bool(result.exit_code) == bool(error), result.output
        assert (error or "Exported") in result.output
        return path

    return run_export


def import_rows(study, rows):
    """Import one completed trial of arm `a` for each pair of params and metadata."""
    study.import_records(
        Record(f"={index}", "a", "completed", 1, 0, metadata, None, "", START_TIME, None, 0, params)
        for index, (params, metadata) in enumerate(rows)
    )


def read_csv_rows(data):
    return list(csv.DictReader(io.StringIO(data.decode(), newline="")))


@pytest.fixture
def study(client, study_name):
    """A minimizing study with an imported, a completed, a failed and an open trial."""
    study = client.create_study(study_name, {"a": {"n": 1}}, direction="minimize")
    import_rows(study, [({"n": 2}, {})])
    completed, failed, _ = study.next_arms(3)
    completed.report(0, {"text": 'é,"\n'}, cost=0)
    failed.fail("-1", cost=2.5)
    return study


def list_expected_rows(study):
    return [record._asdict() | {"direction": "minimize"} for record in study.history()]


def test_json_lines_equals_history(study, export):
    lines = gzip.decompress(export("out.jsonl.gz").read_bytes()).splitlines()
    rows = [json.loads(line) for line in lines]
    for row in rows:
        for name in ("started", "finished"):
            row[name] = row[name] and datetime.fromisoformat(row[name])
    assert rows == list_expected_rows(study)


def test_parquet_equals_history(study, export):
    rows = pq.read_table(export("out.parquet")).to_pylist()
    for row in rows:
        for name in ("params", "metadata"):
            row[name] = json.loads(row[name] or "{}")
    assert rows == list_expected_rows(study)


def test_csv_has_trailing_columns_and_one_time_format(study, export):
    frame = pd.read_csv(export("out.csv"), dtype=str, keep_default_na=False)
    assert list(frame) == [*Record._fields, "direction"]
    assert frame.iloc[:, -3:].to_numpy().tolist() == [
        ["", "'=0", "minimize"],
        ["0.0", "", "minimize"],
        ["2.5", "", "minimize"],
        ["", "", "minimize"],
    ]
    assert list(pd.to_datetime(frame.started)) == [record.started for record in study.history()]


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.text(),
    st.floats(0, 4e9),
    st.floats(0, 1e6),
    st.floats(allow_nan=False, allow_infinity=False),
)
def test_csv_cells_equal_record_fields(text, started, seconds, reward):
    message = pb.TrialRecord(
        state=pb.TRIAL_STATE_COMPLETED,
        arm=text,
        reward=reward,
        started=started,
        finished=started + seconds,
    )
    page = build_columns(pb.ListTrialsResponse(trials=[message]), "maximize")
    write_csv(TRIAL_SCHEMA, [page], file := io.BytesIO())
    [row] = read_csv_rows(file.getvalue())
    record = Record.from_message(message)
    assert (unescape_formula(row["arm"]), float(row["reward"])) == (text, reward)
    assert datetime.fromisoformat(row["finished"]) == record.finished
    assert float(row["seconds"]) == pytest.approx(record.seconds, abs=1.1e-6)


def test_indented_metadata_stays_on_one_json_line():
    message = pb.TrialRecord(state=pb.TRIAL_STATE_FAILED, metadata_json='{\r\n "a": "\\n"\n}')
    page = build_columns(pb.ListTrialsResponse(trials=[message]), "maximize")
    write_json_lines(TRIAL_SCHEMA, [page], file := io.BytesIO())
    [line] = file.getvalue().splitlines()
    assert json.loads(line)["metadata"] == {"a": "\n"}


def test_flat_csv_has_one_column_per_key(client, study_name, export):
    import_rows(client.create_study(study_name, ["a"]), FLAT_ROWS)
    rows = read_csv_rows(export("out.csv", "--flat").read_bytes())
    names = ["params", "metadata", *list(rows[0])[len(TRIAL_SCHEMA) :]]
    assert {name: [row[name] for row in rows] for name in names} == {
        "params": ['{"layers":[64,32],"depth":null}', "", "'7"],
        "metadata": [
            '{"curve":[1,2],"x;\'=1":0,"note":""}',
            '{"loss":Infinity,"path":"\\udc80","a\\nb":1}',
            "",
        ],
        "params.C": ["1", "0.5", ""],
        "params.gamma": ["scale", "0.1", ""],
        "params.layers": ["[64,32]", "", ""],
        "metadata.epochs": ["3", "", ""],
        "metadata.ok": ["true", "", ""],
        "metadata.x,y": ["'=2", "", ""],
        "metadata.big": [str(2**70), "", ""],
        "metadata.code": ["", "'007", ""],
    }


def test_flat_json_lines_omits_missing_keys(client, study_name, export):
    import_rows(client.create_study(study_name, ["a"]), FLAT_ROWS)
    rows = map(json.loads, export("out.jsonl", "--flat").read_text().splitlines())
    assert [{k: v for k, v in row.items() if k.startswith("params.")} for row in rows] == [
        {"params.C": 1, "params.gamma": "scale", "params.layers": [64, 32]},
        {"params.C": 0.5, "params.gamma": 0.1},
        {},
    ]


@pytest.mark.parametrize("file_name", ["out.csv", "out.jsonl", "out.parquet"])
def test_import_of_flat_export_keeps_values_and_types(
    shared_server, client, study_name, export, file_name
):
    import_rows(client.create_study(study_name, ["a"]), FLAT_ROWS)
    target = client.create_study(f"{study_name}-target", ["a"])
    shared_server.run_cli("import", target.name, export(file_name, "--flat"))
    rows = [(record.params, record.metadata) for record in target.history()]
    assert json.dumps(rows, sort_keys=True) == json.dumps(FLAT_ROWS, sort_keys=True)


def test_flat_parquet_types_cover_every_page(client, study_name, export):
    rows = [({"C": 1, "gamma": 1, "n": 1}, {})] * 5500 + FLAT_ROWS
    import_rows(client.create_study(study_name, ["a"]), rows)
    table = pq.read_table(export("out.parquet", "--flat"))
    names = "params.C", "params.gamma", "params.n", "params.layers", "metadata.ok", "metadata.big"
    types = [str(table.schema.field(name).type) for name in names]
    assert types == ["double", "string", "int64", "string", "bool", "string"]
    assert table["params.gamma"].to_pylist() == ["1"] * 5500 + ["scale", "0.1", None]


def test_flat_export_rejects_too_many_keys(client, study_name, export, tmp_path):
    rows = [({}, {f"key{index}": 1}) for index in range(MAX_FLAT_COLUMN_COUNT + 1)]
    import_rows(client.create_study(study_name, ["a"]), rows)
    export("out.csv", "--flat", error="over 1,000 parameter and metadata keys")
    assert not list(tmp_path.iterdir())


def test_empty_study_has_all_columns(client, study_name, export):
    client.create_study(study_name, ["a"])
    assert list(pd.read_csv(export("out.csv", "--flat"))) == list(TRIAL_SCHEMA)
    assert pq.read_table(export("out.parquet")).column_names == list(TRIAL_SCHEMA)
    assert export("out.jsonl").read_text() == ""


def test_html_export_is_the_report(study, export):
    html = export("report.html").read_text()
    assert html.lower().startswith("<!doctype html>")
    assert study.name in html
    export("report.html", "--flat", error="not for an HTML report")


def test_unsupported_file_name_is_rejected(export):
    export("out.xlsx", error="cannot infer the format")
    export("out.parquet.gz", error="omit .gz")


def test_failed_write_preserves_existing_file(tmp_path):
    (path := tmp_path / "out.csv").write_text("old")

    def write_and_interrupt():
        with open_output(path) as file:
            file.write(b"new")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_sigterm_leaves_no_file(server, tmp_path_factory):
    directory = tmp_path_factory.mktemp("output")
    server.process.send_signal(signal.SIGSTOP)
    command = [*QOMAX, "export", "study", directory / "out.csv", "--connect-seconds", "60"]
    with subprocess.Popen(command, env=server.env) as process:
        try:
            wait_until(lambda: list(directory.iterdir()))
        finally:
            process.terminate()
    assert (process.returncode, list(directory.iterdir())) == (128 + signal.SIGTERM, [])
