"""Tests that `qomax run` withholds credentials from the command, and never stores them."""

import json

import pytest

from qomax_server.runner.credentials import (
    RedactingWriter,
    Redactor,
    find_secrets,
    remove_credentials,
)
from tests.servers import Server

TOKEN = "tok3n-0123456789abcdef0123456789abcdef"
CREDENTIALS = {
    "QOMAX_SECOND_TOKEN": "sec0nd-0123456789",
    "QOMAX_DB": "postgresql://qomax:passw0rd%21@127.0.0.1:1/qomax",
    "PGPASSWORD": "pgs3cret-0123456789",
    "QOMAX_TLS_KEY": "server.key",
}
SECRET_PREFIXES = ["tok3n", "sec0nd", "passw0rd", "pgs3cret"]


@pytest.fixture(scope="module")
def token_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), token=TOKEN) as server:
        server.env |= CREDENTIALS  # The server has started, so only client commands get these.
        yield server


@pytest.fixture
def run_failing_trial(token_server, study_name, tmp_path):
    """Return a function that runs one trial, checks it for leaks and returns its failure reason."""

    def run_and_check(*args):
        with token_server.create_client() as client:
            study = client.create_study(study_name, ["a"], budget=1)
            result = token_server.run_cli(
                "run", study_name, "--output-dir", "out", *args, code=1, cwd=tmp_path
            )
            [record] = study.history()
        texts = [result.stdout, result.stderr, repr(record)]
        texts.append(token_server.run_cli("export", study_name, "-").stdout)
        texts.extend(path.read_text() for path in tmp_path.glob("out/*/*"))
        assert [prefix for prefix in SECRET_PREFIXES if prefix in "".join(texts)] == []
        return record.reason

    return run_and_check


def test_credentials_are_withheld_from_command(run_failing_trial, tmp_path):
    run_failing_trial("--", "sh", "-c", "env | tee environment; exit 1")
    names = {line.partition("=")[0] for line in (tmp_path / "environment").read_text().split("\n")}
    assert {"QOMAX_ADDRESS", "QOMAX_ARM", "PATH"} <= names
    assert not {"QOMAX_TOKEN", *CREDENTIALS} & names


def test_json_metadata_is_redacted(run_failing_trial):
    line = json.dumps({"cost": TOKEN, "environment": [{TOKEN: f"a {TOKEN}"}]})
    run_failing_trial("--", "echo", line)


def test_json_escape_sequences_do_not_hide_secret():
    assert Redactor(["secret-é"]).redact_json(r'["secret-\u00e9", 1]') == '["[redacted]", 1]'


def test_passed_credentials_reach_command_and_are_redacted(run_failing_trial, tmp_path):
    options = [f"--pass-env={name}" for name in ["QOMAX_TOKEN", *CREDENTIALS]]
    script = 'env | tee environment; printf %s "$QOMAX_TOKEN $QOMAX_DB" >&2; exit 1'
    reason = run_failing_trial(*options, "--", "sh", "-c", script)
    assert f"QOMAX_TOKEN={TOKEN}\n" in (tmp_path / "environment").read_text()
    assert reason.endswith("stderr: [redacted] postgresql://qomax:[redacted]@127.0.0.1:1/qomax")


@pytest.mark.parametrize(
    "args",
    [
        pytest.param(["--", "echo", "x" * 70 + TOKEN], id="truncated-reward-line"),
        pytest.param(["--", "echo", "x" * 290 + TOKEN], id="truncated-output-line"),
        pytest.param(["--pattern", r"x=(\d)", "--", "echo", f"x=12 {TOKEN}"], id="match-context"),
        pytest.param(["--", f"train --token {TOKEN}"], id="start-error"),
    ],
)
def test_secret_in_arguments_is_redacted(run_failing_trial, args):
    run_failing_trial(*args)


def test_pgpassword_is_inherited_without_postgres_url():
    environment = {"QOMAX_DB": "qomax.db", "QOMAX_CLIENT_KEY": "key.pem", "PGPASSWORD": "x"}
    assert remove_credentials(environment, passed_variables=[]) == {"PGPASSWORD": "x"}


@pytest.mark.parametrize(
    ("db", "expected_secrets"),
    [
        ("qomax.db", set()),
        ("postgresql://qomax@host:5432/qomax", set()),
        ("postgres://qomax:a%40b@host1:1,host2:2/qomax", {"a%40b", "a@b"}),
        ("postgresql:///qomax?password=one&sslpassword=two", {"one", "two"}),
    ],
)
def test_finds_passwords_in_database_url(db, expected_secrets):
    assert find_secrets({"QOMAX_DB": db}) == expected_secrets


@pytest.mark.parametrize("chunk_size", [1, 2, 7, 1000])
@pytest.mark.parametrize(
    ("secrets", "output", "expected"),
    [
        ([], b"a\nb", b"a\nb"),
        ([" 12345678\n"], b"a12345678b\n1234567 12345678", b"a[redacted]b\n1234567 [redacted]"),
        (["12345678", "123456789"], b"123456789 1", b"[redacted] 1"),
        (["t"], b"that t=t\nat", b"that [redacted]=[redacted]\nat"),
    ],
)
def test_stream_is_redacted_across_chunks(secrets, output, expected, chunk_size):
    chunks = []
    writer = RedactingWriter(Redactor(secrets), [chunks.append])
    for start in range(0, len(output), chunk_size):
        writer.write(output[start : start + chunk_size])
    writer.close()
    assert b"".join(chunks) == expected
