"""End-to-end tests of `qomax run` with the conventions of real solvers, and with limits."""

import json
import re

import pytest


@pytest.fixture
def run_cli(shared_server, study_name, tmp_path):
    return lambda *args, code=0: shared_server.run_cli(
        "run", study_name, "--settle", 0, *args, code=code, cwd=tmp_path
    )


@pytest.fixture
def run_scripts(client, study_name, run_cli):
    """Return a function that runs each shell script as one trial, and returns their records."""

    def run_each_script(scripts, *options):
        arms = {str(index): {"script": script} for index, script in enumerate(scripts)}
        study = client.create_study(study_name, arms, policy="round-robin", budget=len(arms))
        run_cli(*options, "--workers", len(arms), "--", "sh", "-c", 'eval "$QOMAX_PARAM_SCRIPT"')
        return sorted(study.history(), key=lambda record: int(record.arm))

    return run_each_script


def test_timeout_reports_last_complete_line(run_scripts):
    scripts = [
        "trap 'echo o 99; exit 0' TERM; echo o 123; sleep 600 & wait",
        "trap '' TERM; echo o 123; sleep 600",
        r"printf 'o 123\no 11'; sleep 600",
        "echo c starting; sleep 600",
        "echo o 7; exit 30",
        "echo o 7; exit 20",
    ]
    options = "--pattern", r"^o (\S+)", "--success-exit-codes", "10,30", "--grace", 0.5
    records = run_scripts(scripts, *options, "--trial-timeout", 1, "--on-timeout", "report")
    assert [record.reward for record in records] == [99, 123, 123, None, 7, None]
    assert [record.metadata for record in records] == [{"timed_out": True}] * 4 + [
        {"exit_code": 30},
        {},
    ]
    assert records[3].reason.startswith("timed out after 1 s, and --pattern")
    assert records[5].reason.startswith("exit code 20; if that means success")


def test_pattern_reads_only_the_selected_stream(run_scripts):
    scripts = ["echo loss=5; echo 'INFO [loss=0.31]' >&2", "echo loss=5"]
    first, second = run_scripts(scripts, "--pattern", r"loss=(\S+)", "--reward-stream", "stderr")
    assert (first.reward, second.reward) == (0.31, None)
    assert "no line of standard error; to read standard output, pass" in second.reason


def test_json_line_gives_reward_cost_and_metadata(run_scripts, tmp_path):
    scripts = [
        """echo '{"loss": 0.31, "cost": 2, "output": "text", "metadata": {"epoch": 3}}'""",
        """echo '{"loss": 0.5, "cost": -1, "epoch": 4}'""",
        """echo '{"loss": 0.5, "cost": 3}'; exit 1""",
        """echo '{"loss": null, "cost": 4}'""",
        """printf '{"loss": 1, "cost": 5, "log": "%0300000d"}' 0""",
    ]
    records = run_scripts(scripts, "--reward-key", "loss", "--output-dir", "out")
    assert [record.reward for record in records] == [0.31, 0.5, None, None, 1]
    assert [record.cost for record in records] == [2, None, 3, 4, 5]
    for record in records:
        assert record.metadata.pop("output") == str(tmp_path / "out" / record.id)
    assert records[0].metadata == {"command_output": "text", "epoch": 3}
    assert records[1].metadata["epoch"] == 4
    assert "not -1.0" in records[1].metadata["cost_error"]
    assert "over the limit" in records[4].metadata["metadata_error"]


def test_concurrent_commands_have_distinct_worker_indices(client, study_name, run_cli):
    study = client.create_study(study_name, ["cpu", "gpu"], budget=6)
    script = """
mkdir "device-$1" && touch "seen-$1" || exit
until [ -e seen-0 -a -e seen-1 -a -e seen-2 ]; do sleep 0.02; done
rmdir "device-$1"; echo "$QOMAX_WORKER_INDEX"
"""
    run_cli("--workers", 3, "--arm", "gpu", "--", "sh", "-c", script, "sh", "{worker_index}")
    results = {(record.arm, record.reward) for record in study.history()}
    assert results == {("gpu", 0), ("gpu", 1), ("gpu", 2)}


def test_run_timeout_ends_waiting_workers_and_keeps_running_trial(client, study_name, run_cli):
    study = client.create_study(study_name, ["a"], budget=2)
    with study.next_arm():
        result = run_cli("--workers", 2, "--timeout", 1, "--", "sh", "-c", "sleep 1.2; echo 4")
    assert "1 of 2 results (0 failed), 1 open" in result.stdout
    assert study.status().best.reward == 4


def test_command_that_runs_across_study_deadline_counts(client, study_name, run_cli, tmp_path):
    prior = client.create_study(f"{study_name}-prior", ["a"], budget=1)
    prior.optimize(lambda trial: 1)
    (tmp_path / "study.toml").write_text('arms = ["a"]\nmax_seconds = 600\nmax_cost = 9')
    options = "--file", "study.toml", "--max-seconds", 0.2, "--prior", prior.name, "--json"
    script = """sleep 0.5; echo '{"reward": 4, "cost": 1}'"""
    result = run_cli(*options, "--", "sh", "-c", script)
    status = json.loads(result.stdout)
    assert (status["finish_reason"], status["prior"]) == ("max_seconds", [prior.name])
    assert (status["completed"], status["cost"], status["max_cost"]) == (1, 1, 9)
    assert re.search(r"time 0.[0-2] s of 0.2 s, cost [01] of 9", result.stderr)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--max-seconds", 5], "requires --file"),
        (["--on-timeout", "report"], "requires --trial-timeout"),
        (["--keep-best", 1], "requires --output-dir"),
        (["--success-exit-codes", "10,300"], "from 0 to 255"),
    ],
)
def test_invalid_options_are_rejected(run_cli, options, expected_message):
    assert expected_message in run_cli(*options, "--", "true", code=2).stderr


def test_duration_excludes_the_settle_wait(client, study_name, run_cli):
    study = client.create_study(study_name, ["a"], budget=1)
    run_cli("--settle", 1, "--", "echo", 1)
    assert 0 < study.status().best.seconds < 1
