"""Recovery from server and worker crashes."""

import json
import random
import signal
import subprocess

from qomax_server.policies import create_policy
from tests.servers import wait_until

LOGGING_WORKER_SCRIPT = """
import json, random, sys, time, qomax
with qomax.Client() as client:
    study = client.create_study("s", list("abc"), budget=2000)
    print("[]", flush=True)
    sys.stdin.readline()
    while trial := study.next_arm():
        time.sleep(0.002)
        reward = random.Random(trial.seed).paretovariate(2)
        trial.report(reward)
        print(json.dumps([trial.id, reward]))
"""

CRASHING_WORKER_SCRIPT = """
import os, signal, sys, qomax
def objective(trial):
    if trial.arm == sys.argv[1]:
        os.kill(os.getpid(), signal.SIGKILL)
    return 1.0
qomax.Client(lease_seconds=0.5).get_study("s").optimize(objective)
"""

FORKING_WORKER_SCRIPT = """
import os, sys, threading, time, warnings, qomax
warnings.simplefilter("ignore", DeprecationWarning)
with qomax.Client(lease_seconds=3) as client:
    study = client.create_study("s", ["a"])
    stop_event = threading.Event()
    def poll_status():
        while not stop_event.is_set():
            study.status()
    poll_thread = threading.Thread(target=poll_status)
    poll_thread.start()
    with study.next_arm() as trial:
        for child in range(20):
            if not (pid := os.fork()):
                if child % 2:
                    study.next_arm().report(child)
                sys.exit()  # Exits both `with` blocks, and runs the `atexit` hooks.
            assert os.waitpid(pid, 0)[1] == 0
        stop_event.set()
        poll_thread.join()
        time.sleep(4)
        assert next(study.history()).state == "open"
        trial.report(100)
"""


def test_killing_the_server_neither_loses_nor_duplicates_results(server):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = [server.start_python(LOGGING_WORKER_SCRIPT, **pipes) for _ in range(8)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        print(file=worker.stdin, flush=True)
    with server.create_client() as client:
        study = client.get_study("s")
        for result_count in (100, 400, 700, 1000):
            wait_until(lambda result_count=result_count: study.status().completed >= result_count)
            server.restart()
        acknowledged = [
            tuple(json.loads(line))
            for worker in workers
            for line in worker.communicate()[0].splitlines()
        ]
        assert [worker.returncode for worker in workers] == [0] * 8
        assert study.status().completed == len(acknowledged) == 2000
        assert sorted(acknowledged) == sorted(
            (record.id, record.reward) for record in study.history()
        )


def test_trial_of_a_killed_worker_expires_and_the_study_finishes(server):
    with server.create_client() as client:
        study = client.create_study("s", ["a"], budget=5)
        assert server.start_python(CRASHING_WORKER_SCRIPT, "a").wait() == -signal.SIGKILL
        study.optimize(lambda trial: 1.0)
        assert [record.state for record in study.history()] == ["expired"] + ["completed"] * 5
    assert "1 trial of study 's' expired" in server.log


def test_arm_that_kills_every_worker_does_not_block_the_study(server):
    with server.create_client() as client:
        study = client.create_study("s", ["crashing", "healthy"], policy="qomax-sda", budget=3)
        for _ in range(20):
            if server.start_python(CRASHING_WORKER_SCRIPT, "crashing").wait() == 0:
                break
            wait_until(lambda: not study.status().open)
        arms = study.status().arms
    assert arms["healthy"].completed == 3
    assert arms["crashing"].expired > 3


def test_lease_renewal_keeps_a_trial_open_across_a_restart(server):
    with server.create_client(lease_seconds=1.5) as client:
        study = client.create_study("s", ["a"])
        trial = study.next_arm()
        for should_restart in (False, True):
            if should_restart:
                server.restart()
            study.next_arm(lease_seconds=6)  # A timer: it expires after four of `trial`'s leases.
            wait_until(lambda: study.status().open < 2)
        assert [record.state for record in study.history()] == ["open", "expired", "expired"]
        trial.report(1)


def test_forking_during_a_trial_does_not_affect_the_parent(server):
    assert server.start_python(FORKING_WORKER_SCRIPT).wait() == 0
    with server.create_client() as client:
        status = client.get_study("s").status()
    assert (status.completed, status.arms["a"].released, status.best.reward) == (11, 0, 100)


def test_metrics_equal_the_policy_counters_before_and_after_a_restart(server):
    arms = ['a "quoted" \\ arm', "b", "c"]
    rng = random.Random(3)
    policy = create_policy("qomax-sda", 3, seed=1)
    with server.create_client() as client:
        study = client.create_study("s", arms, seed=1)
        for _ in range(2):
            for _ in range(600):
                trial = study.next_arm()
                reward = rng.random()
                trial.report(reward)
                policy.start_pulls(arms.index(trial.arm), 1)
                policy.observe_scores(arms.index(trial.arm), [reward], 0)
            expected = {
                ("qomax_leader_changes_total", "s"): policy.counters.leader_changes,
                ("qomax_rounds_total", "s"): policy.counters.rounds,
                ("qomax_policy_stored_values", "s"): policy.get_stats().stored_value_count,
                ("qomax_leader", arms[policy.leader], "s"): 1,
            }
            for index, arm in enumerate(arms):
                expected["qomax_trials_total", arm, "completed", "s"] = policy.pull_counts[index]
                expected["qomax_arm_qomax", arm, "s"] = policy.get_stats().qomax[index]
                for outcome in ("won", "tied", "lost", "forced"):
                    count = getattr(policy.counters.duels[index], outcome)
                    expected["qomax_duels_total", arm, outcome, "s"] = count
            assert expected.items() <= server.get_metrics().items()
            server.restart()
            assert expected.items() <= server.get_metrics().items()
        assert policy.counters.leader_changes > 1
        client.delete_study("s")
    assert not [key for key in server.get_metrics() if "s" in key]
