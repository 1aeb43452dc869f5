"""Tests of `read_rewards` with CSV dialects, number formats and encodings."""

import gzip
import math

import pytest

from qomax_server.errors import InvalidArgument
from qomax_server.lab import read_rewards

BASE_CSV = "task,arm,reward\niris,svm,0.5\niris,forêt,-1250.25\niris,svm,\nwine,svm,1e-3\n"
EXPECTED = {"iris": {"svm": [0.5, math.nan], "forêt": [-1250.25]}, "wine": {"svm": [0.001]}}
EUROPEAN_CSV = BASE_CSV.replace(",", ";").replace(".", ",")

CSV_VARIANTS = {
    "clean": BASE_CSV,
    "semicolons": BASE_CSV.replace(",", ";"),
    "decimal commas": EUROPEAN_CSV,
    "tabs and decimal commas": EUROPEAN_CSV.replace(";", "\t"),
    "quoted decimal commas": BASE_CSV.replace("0.5", '"0,5"').replace("-1250.25", '"-1250,25"'),
    "thousands": BASE_CSV.replace("-1250.25", '"-1,250.25"'),
    "European thousands": EUROPEAN_CSV.replace("1250", "1.250"),
    "Unicode minus and space": EUROPEAN_CSV.replace(
        "-1250", "\N{MINUS SIGN}1\N{NARROW NO-BREAK SPACE}250"
    ),
    "byte-order mark": "\N{BYTE ORDER MARK}" + BASE_CSV,
    "header case": BASE_CSV.replace("task,arm,reward", "Task, ARM ,Reward"),
    "empty rows": "\n" + BASE_CSV.replace("\n", "\n\n,,\n  \n"),
    "title": 'Reward by arm, "March\nsep=;\n\n' + EUROPEAN_CSV,
    "CRLF": BASE_CSV.replace("\n", "\r\n"),
    "CR": BASE_CSV.replace("\n", "\r"),
    "concatenated": BASE_CSV.replace("wine", "task,arm,reward\nwine"),
    "extra columns": "".join(f"7,{line},\n" for line in BASE_CSV.splitlines()),
    "combining accents": BASE_CSV.replace("ê", "e\N{COMBINING CIRCUMFLEX ACCENT}"),
    **{
        marker: BASE_CSV.replace("svm,\n", f"svm,{marker}\n")
        for marker in ("NaN", "NA", "#N/A", "-inf")
    },
}


@pytest.fixture
def read_content(tmp_path):
    def write_and_read(content, name="rewards.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_rewards(path, **options)

    return write_and_read


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_identical_rewards(read_content, variant):
    assert read_content(CSV_VARIANTS[variant]) == EXPECTED


def test_reads_gzip_and_utf_16(read_content):
    assert read_content(gzip.compress(BASE_CSV.encode()), "rewards.csv.GZ") == EXPECTED
    assert read_content(BASE_CSV.encode("utf-16"), encoding="utf-16") == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "UTF8", "utf-8-sig"])
def test_byte_order_mark_is_accepted_with_any_utf_8_alias(read_content, encoding):
    assert read_content(BASE_CSV.encode("utf-8-sig"), encoding=encoding) == EXPECTED


def test_byte_order_mark_with_explicit_byte_order_is_rejected(read_content):
    content = ("\N{BYTE ORDER MARK}" + BASE_CSV).encode("utf-16-le")
    with pytest.raises(InvalidArgument, match=r"line 1: .* give --encoding utf-16 "):
        read_content(content, encoding="utf-16-le")


def test_reads_custom_column_names(read_content):
    text = "Loss,Model,Data set\n2,a,x\n3,a,y\n"
    columns = {"arm_column": "model", "reward_column": "LOSS"}
    assert read_content(text, **columns) == {"": {"a": [2, 3]}}
    assert read_content(text, **columns, task_column="data set") == {
        "x": {"a": [2]},
        "y": {"a": [3]},
    }


@pytest.mark.parametrize(
    ("text", "decimal", "expected_reward"),
    [
        ("arm,reward\na,1.234", None, 1.234),
        ("arm;reward\na;1,234", None, 1.234),
        ("arm;reward\na;1.234\na;0.234", None, 1.234),
        ("arm;reward\na;1.234\na;1.234.567", None, 1234),
        ("arm;reward\na;1.234", ".", 1.234),
        ("arm;reward\na;1.234", ",", 1234),
    ],
)
def test_decimal_separator_is_detected_from_whole_column(
    read_content, text, decimal, expected_reward
):
    assert read_content(text, decimal=decimal)[""]["a"][0] == expected_reward


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("arm,reward\n\n", "no rows below the header in line 1"),
        ("Title\nmodel,score\na,1", r"line 2 has \['model', 'score'\].*--arm-column"),
        ("arm,reward,Reward\na,1,2", "'reward' names more than one column in the header"),
        ("arm;reward\na;7\na;1.234", "line 3: the '.' in '1.234' may mark .*--decimal"),
        ('arm,reward\na,"1,234"', "line 2: the ',' in '1,234' may mark"),
        ("arm;reward\na;0,5\n\na;0.5", "line 4: '0.5' .* ',', which line 2 has"),
        ("Title\narm,reward\na,0,5", "line 3: .* more cells"),
        ('arm,reward\n"a\nb",1\na,high', "line 4: 'high' is not a number"),
        ("arm,reward\na,1 2", "line 2: '1 2' is not a number"),
        ("arm,reward\na,-", "line 2: '-' is not a number"),
        ("arm,reward\na,1\nExported today", "line 3: .* ends before the column 'reward'"),
        ("arm,reward\na,1\nb,2\nTotal,3", "line 4: 'Total' looks like a summary"),
        ("arm,reward\n,1", "line 2: the column 'arm' is empty"),
        ("arm,reward\nsvm,1\nSVM,2", "line 3: 'SVM' and 'svm' differ only in letter case"),
        ('arm,reward\na,1\n"b,2\nc,3', "line 3: .*quotes"),
        (BASE_CSV.encode("cp1252"), "byte 0xea is not valid utf-8.*--encoding"),
    ],
)
def test_invalid_or_ambiguous_file_is_rejected_with_cause(read_content, content, message):
    with pytest.raises(InvalidArgument, match=f"rewards.csv: .*{message}"):
        read_content(content)


def test_truncated_or_oversized_gzip_file_is_rejected(read_content, monkeypatch):
    with pytest.raises(InvalidArgument, match="ended before"):
        read_content(gzip.compress(BASE_CSV.encode())[:-9], "truncated.csv.gz")
    monkeypatch.setattr("qomax_server.lab.recordings.MAX_FILE_CHARACTERS", 2**20)
    with pytest.raises(InvalidArgument, match="limit of 1 MiB"):
        read_content(gzip.compress(b"arm,reward\n" + (b"a" * 999 + b",1\n") * 2000), "large.csv.gz")
