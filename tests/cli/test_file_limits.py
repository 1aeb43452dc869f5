"""Tests of the size limits of result files."""

import gzip
import math

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from qomax_server.errors import InvalidArgument
from qomax_server.files.parquet_table import ParquetTable
from qomax_server.lab import read_rewards
from tests.cli.importing import write_workbook

MULTILINE_CELL = '"' + "x" * 1000 + '\n",'


def test_import_rejects_oversized_multiline_row(shared_server, client, study_name, tmp_path):
    study = client.create_study(study_name, ["a"])
    path = tmp_path / "results.csv.gz"
    path.write_bytes(gzip.compress(f"arm,reward\na,1\na,2,{MULTILINE_CELL * 3000}".encode()))
    stderr = shared_server.run_cli("import", study_name, path, code=1).stderr
    assert "line 3: the row exceeds the limit of 2 MiB" in stderr
    assert study.status().completed == 0


def test_row_limit_applies_to_each_row(tmp_path):
    path = tmp_path / "results.csv"
    path.write_text("arm,reward,note\n" + f"a,1,{MULTILINE_CELL}\n" * 3000)
    assert len(read_rewards(path)[""]["a"]) == 3000


def test_header_has_a_column_limit(tmp_path):
    path = tmp_path / "results.csv"
    path.write_text("arm,reward" + "," * 70_000 + "\na,1\n")
    with pytest.raises(InvalidArgument, match="70,002 columns, above the limit of 65,536"):
        read_rewards(path)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"AA700000": 1}, "extends to AA700000, above the limit of 16,777,216 cells"),
        ({f"A{number}": (0,) for number in range(2, 10_000)}, "expands to 28. MiB"),
    ],
    ids=["distant-cell", "shared-string"],
)
def test_workbook_size_is_checked_before_it_is_loaded(tmp_path, cells, message):
    path = tmp_path / "results.xlsx"
    write_workbook(path, {"Sheet": {"A1": "arm", "B1": "reward"} | cells}, ["x" * 30_000])
    with pytest.raises(InvalidArgument, match=message):
        read_rewards(path)


def test_parquet_has_row_and_file_limits(tmp_path, monkeypatch):
    path = tmp_path / "results.parquet"
    pd.DataFrame({"arm": "a", "reward": 1, "note": ["", "x" * 2**21]}).to_parquet(path)
    with pytest.raises(InvalidArgument, match="row 2 exceeds the limit of 2 MiB"):
        read_rewards(path)
    monkeypatch.setattr("qomax_server.lab.recordings.MAX_FILE_CHARACTERS", 2**20)
    pd.DataFrame({"arm": "a", "reward": 1, "note": ["x" * 1000] * 2000}).to_parquet(path)
    with pytest.raises(InvalidArgument, match="the file exceeds the limit of 1 MiB"):
        read_rewards(path)


def test_parquet_batch_is_bounded_if_rows_repeat_a_large_value(tmp_path, monkeypatch):
    path = tmp_path / "results.parquet"
    notes = pa.DictionaryArray.from_arrays([0] * 256, ["x" * 100_000])
    table = pa.table({"arm": ["a"] * 256, "reward": [1] * 256, "note": notes})
    pq.write_table(table, path, store_schema=False)
    monkeypatch.setattr("qomax_server.files.parquet_table._MAX_BATCH_BYTES", 2**20)
    baseline_bytes = pa.total_allocated_bytes()
    rows = ParquetTable(path, ["arm", "reward"], math.inf)
    assert max(pa.total_allocated_bytes() for _ in rows) - baseline_bytes < 2**22


def test_json_array_has_a_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("qomax_server.files.formats.MAX_ARRAY_CHARACTERS", 2**20)
    path = tmp_path / "results.json.gz"
    path.write_bytes(gzip.compress(b"[" + b"{}," * 2**20))
    with pytest.raises(InvalidArgument, match="limit of 1 MiB; convert it to JSON Lines"):
        read_rewards(path)
