"""Tests of `read_recording` with the formats and table shapes other than plain CSV."""

import json
import math
import sys

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from qomax_server.errors import InvalidArgument
from qomax_server.lab import read_recording, read_rewards
from tests.cli.importing import write_workbook

OBJECTS = [
    {"arm": "svm", "reward": 0.5},
    {"arm": "3", "reward": 2.0},
    {"arm": "svm", "reward": math.nan},
]
EXPECTED = {"": {"svm": [0.5, math.nan], "3": [2]}}
SHEET = {"B2": "Results", "B3": "Arm", "C3": "Reward", "B4": "svm", "C4": 0.5, "B6": 3, "C6": 2}
SHEET |= {"B7": (0,)}


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("in.json", json.dumps(OBJECTS, indent=1)),
        ("in.jsonl", json.dumps(OBJECTS)),
        ("in.json", "\n".join(map(json.dumps, OBJECTS))),
        ("in.txt", "Results\n  arm   reward\n  svm   0.5\n    3   2 \n  svm   TIMEOUT\n"),
    ],
    ids=["array", "array-on-one-line", "lines", "spaces"],
)
def test_text_formats_give_identical_rewards(tmp_path, file_name, text):
    (tmp_path / file_name).write_text(text)
    assert read_rewards(tmp_path / file_name) == EXPECTED


def test_reads_parquet_with_times(tmp_path):
    started = pd.Timestamp("2026-03-01 10:00:00.000000001", tz="Asia/Tokyo")
    frame = pd.DataFrame(OBJECTS).assign(started=started, duration=pd.Timedelta(minutes=2))
    frame.astype({"arm": "category"}).to_parquet(tmp_path / "in.parquet")
    recording = read_recording(tmp_path / "in.parquet")
    assert recording.rewards == EXPECTED
    assert recording.seconds == {"": {"svm": [120, 120], "3": [120]}}


def test_reads_parquet_with_binary_text_and_empty_rows(tmp_path):
    columns = {"arm": [b"svm", None, b"3", b"svm"], " reward": [0.5, None, 2, None]}
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    assert repr(read_rewards(tmp_path / "in.parquet")) == repr(
        {"": {"svm": [0.5, math.nan], "3": [2.0]}}
    )


def test_parquet_with_invalid_text_is_rejected(tmp_path):
    columns = {"arm": pa.array([b"\xff"]).view(pa.string()), "reward": [1]}
    pq.write_table(pa.table(columns), tmp_path / "in.parquet")
    with pytest.raises(InvalidArgument, match="not valid Parquet"):
        read_rewards(tmp_path / "in.parquet")


def test_reads_the_sheet_that_has_results(tmp_path):
    path = tmp_path / "in.xlsx"
    write_workbook(path, {"Empty": {}, "Notes": {"A1": "x"}, "March": SHEET}, ["svm"])
    assert read_rewards(path) == EXPECTED
    write_workbook(path, {"March": SHEET, "April": SHEET | {"C6": "high"}}, ["svm"])
    assert read_rewards(path, sheet="March") == EXPECTED
    for sheet, message in [
        (None, "'March' and 'April' both have results; select one with --sheet"),
        ("April", "row 6: 'high' is not a number"),
        ("May", "'May' is not one of"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            read_rewards(path, sheet=sheet)


def test_reads_nested_keys(tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_text(
        '{"config": {"model": {"name": "svm"}}, "metrics": {"val.acc": 0.5}}\n'
        '{"config": {"model": {"name": "svm"}}, "metrics": {}}\n'
    )
    rewards = read_rewards(path, arm_column="config.model.name", reward_column="metrics.val.acc")
    assert rewards == {"": {"svm": [0.5, math.nan]}}
    with pytest.raises(InvalidArgument, match=r"no row has 'metrics.acc'; .* {'val.acc': 0.5}"):
        read_rewards(path, arm_column="config.model.name", reward_column="metrics.acc")


def test_reads_wide_table(tmp_path):
    path = tmp_path / "in.csv"
    text = "instance;Walk;tabu\np1;12,5;TIMEOUT\np2;7;\n"
    path.write_text(text)
    with pytest.raises(InvalidArgument, match="--wide"):
        read_rewards(path)
    arms = ["walk", "tabu"]
    assert read_rewards(path, wide_columns=arms) == {"": {"Walk": [12.5, 7], "tabu": [math.nan]}}
    assert read_rewards(path, wide_columns=arms, task_column="instance") == {
        "p1": {"Walk": [12.5], "tabu": [math.nan]},
        "p2": {"Walk": [7]},
    }
    path.write_text(f"{text}Mean;9,75;1\n")
    with pytest.raises(InvalidArgument, match="line 4: 'Mean' looks like a summary"):
        read_rewards(path, wide_columns=arms)


@pytest.mark.parametrize(
    ("file_name", "text", "message"),
    [
        ("in.arff", "@RELATION runs", r"format \.arff is not supported; replace the lines"),
        ("in.xls", "", r"format \.xls is not supported; save the sheet as \.xlsx"),
        ("in.csv.zip", "", r"format \.zip is not supported; extract"),
        ("in.xlsx", "arm,reward", "not a readable workbook"),
        ("in.parquet", "arm,reward", "not valid Parquet"),
        ("in.json", pd.DataFrame(OBJECTS).to_json(), 'orient="records"'),
        ("in.json", json.dumps({"runs": OBJECTS}, indent=1), "array of objects"),
        ("in.json", "[[1, 2]]", r"object 1 is \[1, 2\]"),
        ("in.json", "[{}", "not valid JSON"),
    ],
)
def test_unreadable_format_is_named(tmp_path, file_name, text, message):
    (tmp_path / file_name).write_text(text)
    with pytest.raises(InvalidArgument, match=message):
        read_rewards(tmp_path / file_name)


@pytest.mark.parametrize(
    ("file_name", "module"), [("in.xlsx", "python_calamine"), ("in.parquet", "pyarrow")]
)
def test_missing_tables_extra_is_named(tmp_path, monkeypatch, file_name, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InvalidArgument, match=rf"requires {module}.*\[tables\]"):
        read_rewards(tmp_path / file_name)
