"""End-to-end tests of the study and trial commands."""

import json
import subprocess
import sys

import pytest

from qomax_server.cli.tables import print_status
from tests.monitor.workers import run_worker_trial
from tests.ports import reserve_port
from tests.servers import QOMAX


def test_study_lifecycle(server):
    run_cli = server.run_cli
    assert "No studies yet" in run_cli("list").stdout
    options = ["--budget", 4, "--direction", "minimize", "--policy", "qomax-sda:q=0.9"]
    run_cli("create", "s", "[bold]a b", "日本", *options, "--params", '{"日本": {"x": 1}}')
    for report_args in [
        ["--release"],
        ["--fail", "out of memory"],
        ["--fail"],
        ["0"],
        ["-7.5e-05", "--metadata", r'{"note": "\u009b2J"}'],
    ]:
        trial_id, arm, seed = run_cli("next", "s").stdout.rstrip("\n").split("\t")
        run_cli("report", "s", trial_id, *report_args)
    assert "finished" in run_cli("next", "s", code=3).stderr

    status = json.loads(run_cli("status", "s", "--json").stdout)
    assert (status["completed"], status["failed"], status["finished"]) == (2, 2, True)
    assert (status["best"]["reward"], status["best"]["seed"]) == (-7.5e-05, int(seed))
    assert (status["policy_options"]["q"], status["arms"]["日本"]["params"]) == (0.9, {"x": 1})
    assert json.loads(run_cli("list", "--json").stdout) == [status]

    table = run_cli("status", "s").stdout
    assert f"Best: -7.5e-05 by {arm}" in table
    assert f"*  {status['leader']}" in table
    assert "[bold]a b" in table
    assert "\x9b" not in table
    assert "4 of 4" in run_cli("list").stdout
    assert run_cli("watch", "s").stdout.endswith("finished (budget)\n")
    events = [json.loads(line) for line in run_cli("watch", "s", "--json").stdout.splitlines()]
    assert [event["reward"] for event in events if event["kind"] == "best"] == [0, -7.5e-05]

    run_cli("delete", "s", stdin=subprocess.DEVNULL)
    assert "no study 's'" in run_cli("status", "s", code=1).stderr


def test_limits_costs_and_best_trials(shared_server, client, study_name):
    run_cli = shared_server.run_cli
    prior = client.create_study(f"{study_name}-prior", ["a", "b"], budget=2)
    prior.optimize(lambda trial: 1)
    options = "--max-cost", 5, "--max-seconds", 600, "--max-trials-without-improvement", 9
    params = json.dumps({"a": {"rate": 1 / 3}})
    run_cli("create", study_name, "a", "b", "--params", params, "--prior", prior.name, *options)
    study = client.study(study_name)
    study.next_arm(arms=["a"]).report(7, {"note": "ok"}, cost=1.5)
    trial_id, arm, _ = run_cli("next", study_name, "--arm", "b").stdout.split("\t")
    assert arm == "b"
    assert "cost: must be" in run_cli("report", study_name, trial_id, 3, "--cost=-1", code=1).stderr
    run_cli("report", study_name, trial_id, 3, "--cost", 4)

    lines = run_cli("status", study_name).stdout.splitlines()
    assert "time limit 10.0 min, cost 5.5 of 5, 1 of 9 results without" in lines[0]
    assert lines[0].endswith("finished (max_cost)")
    assert lines[1] == f"Prior: {prior.name}"
    assert lines[-3].split() == ["arm", "trials", "failed", "open", "time", "cost", "best"]
    assert [line.split()[-2:] for line in lines[-2:]] == [["1.5", "7"], ["4", "3"]]
    [row] = [line for line in run_cli("list").stdout.splitlines() if prior.name in line[1:]]
    assert "finished (max_cost)" in row
    assert "cost 5.5 of 5" in row

    lines = [line.strip() for line in run_cli("best", study_name).stdout.splitlines()]
    assert [line.partition(" (")[0] for line in lines] == [
        "1. 7.0 by a",
        "rate = 0.333333",
        'metadata: note = "ok"',
        "2. 3.0 by b",
    ]
    [record] = json.loads(run_cli("best", study_name, "-n", 1, "--arm", "b", "--json").stdout)
    assert (record["id"], record["reward"], record["cost"]) == (trial_id, 3, 4)

    run_cli("update", study_name, "--max-cost", "none", "--target", "8", "--max-seconds", 900)
    status = study.status()
    assert (status.max_cost, status.target, status.max_seconds) == (None, 8, 900)
    assert (status.max_trials_without_improvement, status.finished) == (9, False)
    assert "first trial started" in run_cli("update", study_name, "--max-seconds", 0.001).stderr


def test_release_with_retry_after_suspends_arm(shared_server, client, study_name):
    study = client.create_study(study_name, ["a"])
    trial_id = shared_server.run_cli("next", study_name).stdout.split()[0]
    shared_server.run_cli("report", study_name, trial_id, "--release", "--retry-after", 600)
    assert [record.state for record in study.history()] == ["released"]
    with pytest.raises(TimeoutError, match="suspended"):
        study.next_arm(timeout=0.1)
    end_time = study.status().arms["a"].suspended_until.astimezone()
    expected = f"suspended until {end_time:%Y-%m-%d %H:%M:%S}"
    assert expected in shared_server.run_cli("status", study_name).stdout


def test_void_filters_trials_and_update_changes_settings(shared_server, client, study_name):
    run_cli = shared_server.run_cli
    study = client.create_study(study_name, ["a", "b"], policy="round-robin")
    for trial in study.next_arms(6):
        trial.fail("outage")
    run_cli("void", study_name, "--failed", "--until", "2020-01-01")
    assert study.status().failed == 6
    assert (
        "3 of"
        in run_cli("void", study_name, "--failed", "--arm", "a", "--since", "2020-01-01").stdout
    )
    run_cli("void", study_name, next(study.history(state="failed")).id)
    assert (study.status().arms["a"].failed, study.status().arms["b"].failed) == (0, 2)

    run_cli("update", study_name, "--add", "c", "--pause", "a", "--pause", "b", "--budget", "9")
    assert study.status().budget == 9
    assert json.loads(run_cli("next", study_name, "--json").stdout)["arm"] == "c"
    assert (
        json.loads(run_cli("update", study_name, "--budget", "none", "--json").stdout)["budget"]
        is None
    )


def test_void_selects_by_worker_or_host(shared_server, client, study_name):
    study = client.create_study(study_name, ["a"])
    stub = shared_server.create_stub()
    for worker in ("gpu:1", "gpu:2", "gpu-2:1"):
        run_worker_trial(stub, study_name, worker, failure="error")
        run_worker_trial(stub, study_name, worker, reward=1)

    shared_server.run_cli("void", study_name, "--worker", "gpu:1", "--failed", "--arm", "a")
    assert [record.state for record in study.history()][:3] == ["voided", "completed", "failed"]
    shared_server.run_cli("void", study_name, "--worker", "gpu")
    assert [record.state for record in study.history()] == ["voided"] * 4 + ["failed", "completed"]


def test_next_prints_wait_cause(shared_server, client, study_name):
    def start_next(name):
        command = [*QOMAX, "next", name, "--timeout", "30"]
        return subprocess.Popen(command, env=shared_server.env, stderr=subprocess.PIPE, text=True)

    paused_study = client.create_study(f"{study_name}-paused", ["a"])
    paused_study.pause_arm("a")
    trial = client.create_study(study_name, ["a"], budget=1).next_arm()
    with start_next(study_name) as reserved, start_next(paused_study.name) as paused:
        assert "budget is reserved by 1 open trial" in reserved.stderr.readline()
        assert "all arms are paused" in paused.stderr.readline()
        trial.release()
        paused_study.resume_arm("a")
    assert (reserved.returncode, paused.returncode) == (0, 0)


def test_invalid_arguments_print_an_error(shared_server, client, study_name):
    client.create_study(study_name, ["a"])
    for args, exit_code, message in [
        (["create", "x"], 1, "arms: give at least one"),
        (["create", "x", "a", "a"], 1, "repeated"),
        (["create", "x", "a", "--policy", "qomax-sda:q"], 1, "q=0.9"),
        (["create", study_name, "b"], 1, "it has no 'b'"),
        (["report", study_name, "0-x"], 2, "REWARD"),
        (["report", study_name, "0-x", "0,95"], 2, "'0,95' is not a valid"),
        (["report", study_name, "0-x", "1"], 1, "no trial"),
        (["update", study_name], 2, "--budget"),
        (["void", study_name], 2, "--failed"),
        (["void", study_name, "--failed", "--worker", ""], 2, "a worker name or a host"),
        (
            ["list", "--address", f"127.0.0.1:{reserve_port()}", "--connect-seconds", 0],
            1,
            "qomax serve",
        ),
    ]:
        assert message in shared_server.run_cli(*args, code=exit_code).stderr


def test_next_imports_no_server_dependencies(shared_server, client, study_name):
    client.create_study(study_name, ["a"])
    command = [sys.executable, "-X", "importtime", "-m", "qomax_server", "next", study_name]
    process = subprocess.run(
        command, env=shared_server.env, capture_output=True, text=True, check=True
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "grpc" in imported_modules
    assert not imported_modules & {"numpy", "rich", "aiohttp", "sqlite3", "msgspec", "uvloop"}


def test_expected_failures_open_no_outage(shared_server, client, study_name):
    study = client.create_study(study_name, ["a"], budget=10)
    *trials, last_trial = study.next_arms(10)
    for trial in trials:
        trial.fail("timeout")
    shared_server.run_cli("report", study_name, last_trial.id, "--fail", "pruned", "--expected")
    assert (study.status().failed, study.status().outages) == (10, [])


def test_arm_table_precision_distinguishes_close_rewards(client, study_name, capsys):
    study = client.create_study(study_name, ["a", "b"])
    for trial in study.next_arms(2):
        trial.report({"a": 0.99999991, "b": 0.99999992}[trial.arm])
    print_status(study.status())
    rows = capsys.readouterr().out.splitlines()[-2:]
    assert ["0.99999991" in rows[0], "0.99999992" in rows[1]] == [True, True]


def test_command_lookup_imports_only_that_commands_module():
    script = """
import sys
from qomax_server.cli import main
main.commands["next"]
print(*sys.modules)
assert all(name == command.name for name, command in main.commands.items())
"""
    imported_modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "qomax_server.cli.trials" in imported_modules
    assert not {"qomax_server.cli.run", "qomax_server.cli.serve"} & set(imported_modules)


def test_json_output_escapes_an_undecodable_file_name(shared_server, client, study_name):
    study = client.create_study(study_name, ["a"])
    study.next_arm().report(1, {"path": "caf\udce9", "loss": float("nan")})
    status = json.loads(shared_server.run_cli("status", study_name, "--json").stdout)
    assert status["best"]["metadata"] == {"path": "caf\udce9", "loss": None}


def test_status_lists_the_most_used_of_many_arms(shared_server, client, study_name):
    study = client.create_study(study_name, [f"arm-{index}" for index in range(1002)])
    study.next_arm(arms=["arm-1001"]).report(1)
    lines = shared_server.run_cli("status", study_name).stdout.splitlines()
    assert lines[-1] == "… 2 more arms; --json prints all"
    assert "arm-1001" in lines[-1001]
