"""End-to-end tests of `qomax run` with study files, search spaces and a private server."""

import json
import shutil
import signal
import subprocess

import psutil
import pytest

from tests.integrations.docs import extract_snippet, run_example
from tests.servers import QOMAX, ROOT, wait_until

STUDY_TOML = """
budget = 6

[arms.svm.space]
kernel = { type = "categorical", choices = ["rbf", "poly"] }
degree = { type = "int", low = 2, high = 5, when = { kernel = ["poly"] } }

[arms.knn.space]
k = { type = "int", low = 1, high = 1000 }
"""


@pytest.fixture
def run_cli(shared_server, tmp_path):
    (tmp_path / "study.toml").write_text(STUDY_TOML)
    return lambda *args, code=0: shared_server.run_cli(*args, code=code, cwd=tmp_path)


def test_absent_parameters_are_omitted_defaulted_or_empty(
    shared_server, client, study_name, run_cli, tmp_path, monkeypatch
):
    monkeypatch.setitem(shared_server.env, "QOMAX_PARAM_DEGREE", "inherited")
    run_cli("create", study_name, "--file", "study.toml")
    study = client.study(study_name)
    study.enqueue_trial("svm", {"degree": 4})
    study.enqueue_trial("svm", {"kernel": "rbf"})
    study.enqueue_trial("knn", {"k": 7})
    script = 'echo "$*|${QOMAX_PARAM_DEGREE-unset}" >> arguments; echo 1'
    command = "sh", "-c", script, "sh", "--degree={params.degree}", "{params.k:-0}"
    options = "--file", "study.toml", "--max-trials", 3
    result = run_cli("run", study_name, *options, "--", *command, "<{params.kernel}>")
    assert (tmp_path / "arguments").read_text().splitlines() == [
        "--degree=4 0 <poly>|4",
        "0 <rbf>|unset",
        "7 <>|unset",
    ]
    assert result.stderr.count("is empty in trials") == 1
    assert "{params.kernel} is empty in trials" in result.stderr


def test_unknown_parameter_is_rejected_before_any_trial(client, study_name, run_cli):
    command = "echo", "{params.degre}"
    result = run_cli("run", study_name, "--file", "study.toml", "--", *command, code=1)
    assert "no such parameter. Did you mean {params.degree}?" in result.stderr
    assert not list(client.study(study_name).history())


def test_private_search_resumes_and_prints_best_params(client, study_name, run_cli):
    options = "--file", "study.toml", "--db", "search.db"
    command = "--", "echo", "{params.k:-0}"
    assert "2 of 6" in run_cli("run", study_name, *options, "--max-trials", 2, *command).stdout
    stdout = run_cli("run", study_name, *options, *command).stdout
    status = json.loads(run_cli("status", study_name, "--db", "search.db", "--json").stdout)
    assert status["completed"] == 6
    assert f"k = {status['best']['reward']:.0f}\n" in stdout
    assert study_name not in [study.name for study in client.list_studies()]


def test_ctrl_c_releases_trials_and_stops_private_server(shared_server, run_cli, tmp_path):
    command = [*QOMAX, "run", "s", "--file", "study.toml", "--db", "search.db", "--workers", "2"]
    command += ["--", "sh", "-c", "touch {trial}.started; sleep 600"]
    with subprocess.Popen(
        command, env=shared_server.env, cwd=tmp_path, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            wait_until(lambda: len(list(tmp_path.glob("*.started"))) == 2)
            children = psutil.Process(process.pid).children()
            [private_server] = [c for c in children if "qomax_server.local_server" in c.cmdline()]
        finally:
            process.send_signal(signal.SIGINT)
        assert "0 of 6" in process.communicate()[0]
    assert process.returncode == 130
    assert not private_server.is_running()
    assert run_cli("export", "s", "-", "--db", "search.db").stdout.count(",released,") == 2


def test_db_variable_starts_no_private_server(
    shared_server, client, study_name, run_cli, tmp_path, monkeypatch
):
    monkeypatch.setitem(shared_server.env, "QOMAX_DB", "other.db")
    run_cli("run", study_name, "--file", "study.toml", "--", "echo", "1")
    assert client.study(study_name).status().finished
    assert not (tmp_path / "other.db").exists()


def test_invalid_db_option_prints_an_error(shared_server, run_cli, tmp_path):
    for options, exit_code, expected_message in [
        (["--db", "typo.db"], 1, "there is no database typo.db"),
        (["--db", "typo.db", "--address", shared_server.address], 2, "omit --address"),
        (["--db", "mysql://user:secret@/db"], 2, "must be a SQLite file"),
        (["--db", shared_server.db], 1, "the server did not start"),
    ]:
        stderr = run_cli("list", *options, code=exit_code).stderr
        assert expected_message in stderr
        assert "secret" not in stderr
    assert not (tmp_path / "typo.db").exists()


def test_compression_example(shared_server, tmp_path, require_program):
    require_program(shutil.which("xz"), "xz")
    for name in ("examples", "README.md"):
        (tmp_path / name).symlink_to(ROOT / name)
    script = extract_snippet("run.md", "A search on one machine", "sh")
    stdout = run_example(shared_server, tmp_path, "sh", "-ec", script)
    assert "60 of 60 results (0 failed)" in stdout
    assert "nice = " in stdout
    assert (tmp_path / "trials.csv").exists()
