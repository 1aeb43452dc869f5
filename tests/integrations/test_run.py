"""End-to-end tests of `qomax run` with real subprocesses."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.servers import QOMAX, wait_until

# Starts two children, one of them in a new process group, and writes the three PIDs to a file.
BLOCKING_SCRIPT = """
echo 1
sleep 600 & child=$!
set -m; sleep 600 & set +m
echo $$ $child $! > "$QOMAX_TRIAL.tmp"; mv "$QOMAX_TRIAL.tmp" "$QOMAX_TRIAL.pids"
wait
"""


@pytest.fixture
def run_cli(shared_server, study_name, tmp_path):
    return lambda *args, code=0: shared_server.run_cli(
        "run", study_name, *args, code=code, cwd=tmp_path
    )


@pytest.fixture
def start_cli(shared_server, study_name, tmp_path):
    processes = []

    def start_process(*args):
        command = [*QOMAX, "run", study_name, *map(str, args)]
        processes.append(subprocess.Popen(command, env=shared_server.env, cwd=tmp_path))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


def list_trial_states(study):
    return [record.state for record in study.history()]


def wait_for_pids(directory, trial_count=1):
    wait_until(lambda: len(list(directory.glob("*.pids"))) == trial_count)
    return [int(pid) for file in directory.glob("*.pids") for pid in file.read_text().split()]


def has_exited(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def wait_for_exit(pids):
    return wait_until(lambda: all(map(has_exited, pids)))


def test_placeholders_and_variables_are_passed_verbatim(client, study_name, run_cli, tmp_path):
    arms = ["../../up", "/a b/c", "$(touch x); 'é' {seed} [red]"]
    params = {"depth": 3, "my-kernel": "a b"}
    study = client.create_study(
        study_name, dict.fromkeys(arms, params), policy="round-robin", budget=3
    )
    script = """
import json, os, sys
with open(os.environ["QOMAX_TRIAL_DIR"] + "/inputs.json", "w") as file:
    json.dump([sys.argv[1:], dict(os.environ)], file)
print("note", file=sys.stderr)
print("-7.5e-05")
"""
    placeholders = ["{arm}", "{seed}", "{trial}", "{study}", "{params}", "{params.depth}", "{dir}"]
    result = run_cli(
        "--output-dir", "out", "--json", "--", sys.executable, "-c", script, *placeholders
    )

    assert json.loads(result.stdout)["best"]["reward"] == -7.5e-05
    assert sorted(record.arm for record in study.history()) == sorted(arms)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    for record in study.history():
        trial_directory = Path(record.metadata["output"])
        assert trial_directory == tmp_path / "out" / record.id
        received_arguments, env = json.loads((trial_directory / "inputs.json").read_text())
        values = [record.arm, str(record.seed), record.id, study_name, json.dumps(params), "3"]
        assert received_arguments == [*values, str(trial_directory)]
        variables = ["ARM", "SEED", "TRIAL", "STUDY", "PARAMS", "PARAM_DEPTH", "PARAM_MY_KERNEL"]
        assert [env[f"QOMAX_{variable}"] for variable in variables] == [*values, "a b"]
        assert (trial_directory / "stdout").read_text() == "-7.5e-05\n"
        assert (trial_directory / "stderr").read_text() == "note\n"
        assert json.loads((trial_directory / "trial.json").read_text())["arm"] == record.arm


def test_failure_reason_contains_cause_and_output(client, study_name, run_cli):
    reason_by_script = {
        "echo 1; echo oops >&2; exit 3": "exit code 3\nstdout: 1\nstderr: oops",
        "echo 1; kill -KILL $$": "terminated by signal 9",
        "echo 1; kill -TERM $$": "terminated by signal 15",
        r"printf '1\n\377\a done\n'": "stdout: \ufffd\\x07 done",
        r"printf '7\b\033[Kdone\n'": "stdout: done",
        "echo NaN": "the reward was nan",
    }
    study = client.create_study(
        study_name, list(reason_by_script), policy="round-robin", budget=len(reason_by_script)
    )
    result = run_cli("--workers", 2, "--", "sh", "-c", 'eval "$QOMAX_ARM"', code=1)
    [finish_event] = [event for event in study.watch() if event.kind == "finished"]
    assert list_trial_states(study) == ["failed"] * len(reason_by_script)
    for record in study.history():
        assert reason_by_script[record.arm] in record.reason
        if "-TERM" in record.arm:  # The report is delayed, in case `qomax run` gets SIGTERM too.
            assert record.seconds < 5 <= (finish_event.time - record.started).total_seconds()
    assert "stderr: oops" in result.stderr


def test_diverged_loss_fails_trial(client, study_name, run_cli):
    study = client.create_study(study_name, ["a"], budget=1)
    run_cli("--pattern", r"loss=([\d.]+)", "--", "printf", r"loss=0.2\nloss=nan\n", code=1)
    assert next(study.history()).reason.startswith("the reward was nan")


@pytest.mark.parametrize(
    ("command", "expected_error"),
    [
        (["no-such-program"], "cannot start 'no-such-program'"),
        (["echo {seed}"], "there is no shell"),
        (["echo", "{dir}"], "requires --output-dir"),
    ],
)
def test_command_start_error_uses_no_budget(client, study_name, run_cli, command, expected_error):
    study = client.create_study(study_name, ["a", "b"], budget=3)
    assert expected_error in run_cli("--workers", 4, "--", *command, code=1).stderr
    assert set(list_trial_states(study)) == {"released"}


def test_broken_command_stops_all_workers_and_uses_no_budget(client, study_name, run_cli):
    study = client.create_study(study_name, ["a", "b"], policy="round-robin", budget=60)
    stderr = run_cli("--workers", 8, "--", "sh", "-c", "echo typo >&2; exit 7", code=1).stderr
    assert stderr.count("Outage of the study: exit code 7") == 1
    assert re.search(r"Error: .* after 5 s without a reward: .*exit code 7.*typo", stderr)
    assert set(list_trial_states(study)) - {"released"} == {"voided"}
    status = study.status()
    assert (status.spent, status.open, status.finished) == (0, 0, False)


def test_run_continues_after_outage(client, study_name, run_cli):
    study = client.create_study(study_name, ["a", "b"], policy="round-robin", budget=20)
    script = "echo >> calls; test $(wc -l < calls) -gt 12 && echo 1"
    result = run_cli("--settle", 0, "--", "sh", "-c", script)
    assert list_trial_states(study) == ["voided"] * 12 + ["completed"] * 20
    assert "Outage of the study: exit code 1" in result.stderr
    assert "20 of 20 results (0 failed, 12 voided), finished" in result.stdout


def test_one_failing_arm_does_not_stop_workers(client, study_name, run_cli):
    study = client.create_study(study_name, ["bad", "5"], policy="round-robin", budget=26)
    study.pause_arm("bad")
    run_cli("--max-trials", 1, "--", "echo", "{arm}")
    study.resume_arm("bad")
    run_cli("--workers", 3, "--", "echo", "{arm}")
    assert study.status().finished
    assert study.status().failed >= 10


def test_concurrent_runs_do_not_exceed_budget(client, study_name, run_cli, start_cli):
    study = client.create_study(study_name, ["a", "b"], budget=25)
    run_cli("--workers", 3, "--max-trials", 4, "--", "echo", "{seed}")
    assert list_trial_states(study) == ["completed"] * 4
    command = "--workers", 6, "--pattern", r"x=(\S+)", "--", "echo", "x={seed} y=1"
    processes = [start_cli(*command), start_cli(*command)]
    assert [process.wait() for process in processes] == [0, 0]
    assert list_trial_states(study) == ["completed"] * 25
    assert all(record.reward == record.seed for record in study.history())


def test_progress_excludes_imported_results(shared_server, client, study_name, run_cli, tmp_path):
    client.create_study(study_name, ["a"], budget=3)
    (tmp_path / "results.csv").write_text("arm,reward\n" + "a,1\n" * 47)
    shared_server.run_cli("import", study_name, tmp_path / "results.csv")
    stderr = run_cli("--settle", 0.3, "--", "echo", "2").stderr
    assert re.match(r"[0-3]/3 \+ 47 imported \(0 failed", stderr)


def test_timeout_fails_trial_and_kills_children(client, study_name, run_cli, tmp_path):
    study = client.create_study(study_name, ["a"], budget=1)
    script = f"trap '' TERM; {BLOCKING_SCRIPT}"
    run_cli("--trial-timeout", 3, "--grace", 0.1, "--", "bash", "-c", script, code=1)
    assert next(study.history()).reason.startswith("timed out after 3 s\nstdout: 1")
    assert wait_for_exit(wait_for_pids(tmp_path))


def test_child_with_open_pipe_is_killed(client, study_name, run_cli, tmp_path):
    study = client.create_study(study_name, ["a"], budget=1)
    run_cli("--", "bash", "-c", BLOCKING_SCRIPT.replace("wait", "echo 2"))
    assert study.status().best.reward == 2
    assert wait_for_exit(wait_for_pids(tmp_path))


def test_large_stdout_and_stderr_do_not_block(client, study_name, run_cli):
    study = client.create_study(study_name, ["a"], budget=1)
    run_cli("--", "sh", "-c", "head -c 9000000 /dev/urandom | tee /dev/stderr; printf '\\n\\n4\\n'")
    assert study.status().best.reward == 4


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_stop_signal_releases_trials(client, study_name, start_cli, tmp_path, signal_number):
    if signal_number == signal.SIGHUP and signal.getsignal(signal_number) == signal.SIG_IGN:
        pytest.skip("the tests run under nohup")
    study = client.create_study(study_name, ["a"], budget=2)
    script = f"trap 'touch saved; echo 2; exit 0' TERM; {BLOCKING_SCRIPT}"
    process = start_cli("--workers", 3, "--grace", 60, "--", "bash", "-c", script)
    pids = wait_for_pids(tmp_path, trial_count=2)
    process.send_signal(signal_number)
    assert process.wait() == 128 + signal_number
    assert set(list_trial_states(study)) == {"released"}
    assert (tmp_path / "saved").exists()
    assert wait_for_exit(pids)


@pytest.mark.parametrize("trap", ["-", "'echo 2; exit 0'", "'exit 1'"])
def test_signal_delivered_to_command_first_releases_trial(
    client, study_name, start_cli, tmp_path, trap
):
    study = client.create_study(study_name, ["a"], budget=1)
    process = start_cli("--settle", 100, "--", "bash", "-c", f"trap {trap} TERM; {BLOCKING_SCRIPT}")
    pids = wait_for_pids(tmp_path)
    os.kill(pids[0], signal.SIGTERM)
    wait_for_exit(pids)
    process.terminate()
    assert process.wait() == 143
    assert list_trial_states(study) == ["released"]


def test_sigkill_kills_command_and_key_resumes_trial(
    client, study_name, run_cli, start_cli, tmp_path
):
    study = client.create_study(study_name, ["a"], budget=1)
    # Filling the pipe blocks until `qomax run` reads it, which it does once the reaper has the PID.
    script = f"yes | head -c 200000 >&2\n{BLOCKING_SCRIPT}"
    process = start_cli("--key", "job-1", "--", "bash", "-c", script)
    pids = wait_for_pids(tmp_path)
    process.kill()
    assert wait_for_exit(pids)
    assert list_trial_states(study) == ["open"]
    run_cli("--key", "job-1", "--", "echo", "3")
    assert list_trial_states(study) == ["completed"]
