"""Run the code in the docs and in `examples/`."""

import random
import runpy
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest

import qomax
from tests.integrations.docs import build_example_env, extract_snippet, run_example
from tests.servers import ROOT, Server, wait_until

EXAMPLES_DIRECTORY = ROOT / "examples"
SLURM_TASK_ENV = {"SLURM_ARRAY_JOB_ID": "77", "SLURM_ARRAY_TASK_ID": "1"}


@pytest.mark.parametrize(
    ("page", "heading", "study_name"),
    [
        ("sdk.md", "Example", "trees"),
        ("sdk.md", "Changing a running study", "changes"),
        ("workers.md", "asyncio", "asyncio"),
        ("workers.md", "Processes and threads", "processes"),
        ("workers.md", "joblib", "joblib"),
        ("optuna.md", "Example", "wine"),
    ],
)
def test_python_example(shared_server, client, tmp_path, page, heading, study_name):
    (tmp_path / "example.py").write_text(extract_snippet(page, heading, "python"))
    stdout = run_example(shared_server, tmp_path, "python", "example.py")
    status = client.study(study_name).status()
    assert status.completed == status.budget
    assert status.best.arm in stdout


def test_shell_worker_example(shared_server, client, tmp_path):
    run_example(
        shared_server,
        tmp_path,
        "sh",
        "-ec",
        extract_snippet("cli.md", "A worker in the shell", "sh"),
    )
    records = list(client.study("script").history())
    assert [record.reward - record.seed % 100 for record in records] == [0, 0, 0]


def test_cli_update_example(shared_server, client, tmp_path):
    run_example(shared_server, tmp_path, "sh", "-ec", extract_snippet("cli.md", "Changing", "sh"))
    status = client.study("sweep").status()
    assert (status.spent, status.budget, status.arms["a"].paused) == (0, 300, True)


def test_warm_start_example(shared_server, client, tmp_path):
    source_study = client.create_study("tune", ["svm", "forest", "knn"], budget=20)
    source_study.optimize(lambda trial: trial.seed)
    run_example(shared_server, tmp_path, "sh", "-ec", extract_snippet("data.md", "Example", "sh"))
    assert client.study("tune-again").status().best.reward == source_study.status().best.reward


@pytest.mark.parametrize(
    ("heading", "file_name"),
    [("Best-of-N", "best_of_n.py"), ("Dask", "dask_cluster.py"), ("SLURM", "slurm_array.py")],
)
def test_snippet_matches_example_file(heading, file_name):
    snippet = extract_snippet("workers.md", heading, "python")
    source = (EXAMPLES_DIRECTORY / file_name).read_text()
    assert snippet in source or textwrap.indent(snippet, "    ") in source


def test_partition_example(shared_server, client, tmp_path, require_program):
    require_program(shutil.which("jq"), "jq")
    (tmp_path / "examples").symlink_to(EXAMPLES_DIRECTORY)
    script = extract_snippet("run.md", "Example", "sh").replace("--budget 400", "--budget 16")
    best_subset_line = run_example(shared_server, tmp_path, "sh", "-ec", script).splitlines()[-1]

    status = client.study("partition").status()
    solver = runpy.run_path(EXAMPLES_DIRECTORY / "partition.py")
    subset = set(map(int, best_subset_line.split()))
    assert status.completed == 16
    assert subset < set(solver["NUMBERS"])
    assert solver["compute_reward"](subset) == status.best.reward


def test_best_of_n_example(shared_server, client, tmp_path):
    stdout = run_example(shared_server, tmp_path, "python", EXAMPLES_DIRECTORY / "best_of_n.py")
    study = client.study("answers")
    status = study.status()
    records = list(study.history(state="completed"))
    assert (status.finish_reason, status.failed, status.open) == ("max_cost", 0, 0)
    assert status.cost == pytest.approx(sum(record.cost for record in records))
    assert status.cost < 0.5 + 8 * max(record.cost for record in records)
    assert any(arm.released for arm in status.arms.values())
    assert status.best.metadata["text"] in stdout


def start_and_preempt(server, directory, command, signal_number, has_started):
    """Start `command` as a SLURM array task, and signal it once `has_started` returns true."""
    with subprocess.Popen(
        command, cwd=directory, env=build_example_env(server, **SLURM_TASK_ENV)
    ) as task:
        try:
            wait_until(has_started)
        finally:
            task.send_signal(signal_number)


@pytest.mark.parametrize(
    ("signal_number", "expected_state"), [(signal.SIGTERM, "released"), (signal.SIGKILL, "open")]
)
def test_requeued_array_task_resumes_trial(server, tmp_path, signal_number, expected_state):
    def read_steps():
        return [line for file in tmp_path.glob("*.checkpoint") for line in file.read_text().split()]

    script = EXAMPLES_DIRECTORY / "slurm_array.py"
    start_and_preempt(server, tmp_path, [script, "1000000"], signal_number, read_steps)
    step_count = len(read_steps()) + 3
    with server.create_client() as client:
        [preempted] = client.study("array").history()
        run_example(server, tmp_path, script, "1", **SLURM_TASK_ENV | {"SLURM_ARRAY_TASK_ID": "2"})
        run_example(server, tmp_path, script, str(step_count), **SLURM_TASK_ENV)
        resumed, other = client.study("array").history()
        step_size = client.study("array").status().arms[resumed.arm].params["stride"]
    assert (preempted.state, resumed.state, other.state) == (
        expected_state,
        "completed",
        "completed",
    )
    expected_steps = [
        random.Random(f"{preempted.seed}/{step}").gauss(0, step_size) for step in range(step_count)
    ]
    assert (resumed.id, resumed.reward) == (preempted.id, sum(expected_steps))


def test_requeued_command_reuses_trial_directory(shared_server, client, tmp_path):
    study = client.create_study("array", ["a", "b"], budget=100)
    train_script = tmp_path / "train"
    train_script.write_text(
        '#!/bin/sh\ncat "$3/saved" && exit\necho 5 > "$3/x"; mv "$3/x" "$3/saved"; sleep 600'
    )
    train_script.chmod(0o755)
    command = ["sh", "-c", extract_snippet("workers.md", "SLURM", "sh")]
    start_and_preempt(
        shared_server, tmp_path, command, signal.SIGTERM, lambda: any(tmp_path.glob("runs/*/saved"))
    )
    run_example(shared_server, tmp_path, *command, **SLURM_TASK_ENV)
    assert [record.reward for record in study.history()] == [5]


@pytest.fixture
def require_grpcurl(require_program):
    require_program(shutil.which("grpcurl"), "grpcurl")
    require_program(shutil.which("jq"), "jq")


@pytest.mark.usefixtures("require_grpcurl")
def test_grpcurl_snippet_reports_a_sampled_trial(shared_server, client):
    stdout = run_example(
        shared_server, ROOT, "sh", "-ec", extract_snippet("workers.md", "Other languages", "sh")
    )
    best = client.study("shell").status().best
    assert best.reward == 0.93
    assert f'{{"depth":{best.params["depth"]}}}' in stdout


@pytest.mark.usefixtures("require_grpcurl")
def test_grpcurl_worker_passes_params(shared_server, client, study_name, tmp_path):
    arms = {"sampled": {"x": qomax.Int(2, 99)}, "constant": {"x": 1}, "empty": None}
    study = client.create_study(study_name, arms, policy="round-robin", budget=3)
    command = "sh", "-c", 'jq -n "$QOMAX_PARAMS | .x // 0"'
    script = EXAMPLES_DIRECTORY / "grpcurl_worker.sh"
    run_example(shared_server, tmp_path, script, study_name, *command)
    assert [record.reward - record.params.get("x", 0) for record in study.history()] == [0, 0, 0]


@pytest.mark.usefixtures("require_grpcurl")
def test_grpcurl_worker_finishes_study_with_token(tmp_path):
    with (
        Server(tmp_path, token="a-token-for-this-test") as server,
        server.create_client() as client,
    ):
        reward_by_arm = {"0": 0, "-7.5e-05": -7.5e-05, 'no "number"': None, "1 2": None}
        study = client.create_study('a "b"', list(reward_by_arm), policy="round-robin", budget=4)
        command = "sh", "-c", 'echo "seed $1"; echo "$0"'
        run_example(
            server, tmp_path, EXAMPLES_DIRECTORY / "grpcurl_worker.sh", study.name, *command
        )
        assert {record.arm: record.reward for record in study.history()} == reward_by_arm
        assert study.status().finished


@pytest.mark.usefixtures("require_grpcurl")
def test_grpcurl_worker_stops_if_command_never_works(shared_server, client, study_name):
    study = client.create_study(study_name, ["a", "b"], budget=20)
    for trial in study.next_arms(9):
        trial.fail("error")
    command = [EXAMPLES_DIRECTORY / "grpcurl_worker.sh", study_name, "sh", "-c", "echo nan"]
    result = subprocess.run(
        command, env=shared_server.env, capture_output=True, text=True, timeout=60
    )
    assert result.returncode == 1
    assert result.stderr.splitlines() == [
        'Waiting during an outage: "the command printed no reward"',
        'Stopped after 5 s without a reward: "the command printed no reward"',
    ]
    assert study.status().spent == 0


def test_other_python_version_example(shared_server, client, tmp_path):
    heading = "Libraries without Python 3.15"
    (tmp_path / "solve.py").write_text(extract_snippet("workers.md", heading, "python"))
    (tmp_path / "solver.py").write_text("def solve(strategy, seed): return seed")
    (tmp_path / "solver-env/bin").mkdir(parents=True)
    (tmp_path / "solver-env/bin/python").symlink_to(sys.executable)
    script = extract_snippet("workers.md", heading, "sh").replace("--budget 200", "--budget 3")
    run_example(shared_server, tmp_path, "sh", "-ec", script)
    assert [record.reward - record.seed for record in client.study("routes").history()] == [0] * 3
