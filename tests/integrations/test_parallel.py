"""One study, shared by threads, processes, joblib and Dask."""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import cloudpickle
import distributed
import joblib
import pytest

from tests.integrations.docs import run_example
from tests.servers import ROOT, wait_until

WORKER_COUNT = 2
DASK_EXAMPLE = ROOT / "examples" / "dask_cluster.py"


def wait_for_all_workers(directory, trial):
    """Block until every worker has a trial, then return a reward."""
    (directory / f"{os.getpid()}-{threading.get_ident()}").touch()
    wait_until(lambda: len(list(directory.iterdir())) >= WORKER_COUNT)
    return trial.seed


def run_in_threads(worker_loop):
    with ThreadPoolExecutor(WORKER_COUNT) as pool:
        for worker in [pool.submit(worker_loop) for _ in range(WORKER_COUNT)]:
            worker.result()


def run_in_processes(start_method, worker_loop):
    processes = [
        multiprocessing.get_context(start_method).Process(target=worker_loop)
        for _ in range(WORKER_COUNT)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * WORKER_COUNT


def run_in_joblib(backend, worker_loop):
    joblib.Parallel(WORKER_COUNT, backend=backend)(
        joblib.delayed(worker_loop)() for _ in range(WORKER_COUNT)
    )


RUNNER_BY_NAME = {
    "threads": run_in_threads,
    **{method: partial(run_in_processes, method) for method in ("fork", "forkserver", "spawn")},
    **{
        f"joblib-{backend}": partial(run_in_joblib, backend)
        for backend in ("loky", "multiprocessing", "threading")
    },
}


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("runner_name", RUNNER_BY_NAME)
def test_workers_share_study(client, study_name, tmp_path, runner_name):
    study = client.create_study(study_name, ["a", "b"])
    open_trial = study.next_arm()
    RUNNER_BY_NAME[runner_name](
        partial(study.optimize, partial(wait_for_all_workers, tmp_path), n_trials=20)
    )

    first_record, *records = study.history()
    assert (first_record.id, first_record.state) == (open_trial.id, "open")
    assert len({record.seed for record in records}) == len(records) == 20 * WORKER_COUNT
    assert all(record.reward == record.seed for record in records)


def test_dask_example_completes_study(shared_server, client, tmp_path):
    stdout = run_example(shared_server, tmp_path, "python", DASK_EXAMPLE)
    status = client.study("dask").status()
    assert status.completed == 200
    assert status.best.id in stdout


def kill_one_worker(directory, trial):
    reward = wait_for_all_workers(directory, trial)
    with suppress(FileExistsError):
        (directory / "killed").touch(exist_ok=False)
        os.kill(os.getpid(), signal.SIGKILL)
    return reward


def test_dask_finishes_study_after_worker_is_killed(shared_server, study_name, tmp_path):
    run_on_cluster = runpy.run_path(DASK_EXAMPLE)["run_on_cluster"]
    with (
        shared_server.create_client(lease_seconds=2) as client,
        distributed.Client(
            n_workers=WORKER_COUNT, threads_per_worker=1, dashboard_address=None
        ) as dask,
    ):
        study = client.create_study(study_name, ["a", "b"], budget=30)
        run_on_cluster(dask, study, partial(kill_one_worker, tmp_path))
        status = study.status()
        records = list(study.history())
    assert status.finished
    assert status.failed == 0
    # On a loaded machine a live worker's lease can expire too, and its late result still counts.
    assert status.completed >= 30
    assert [record.state for record in records].count("expired") == 1
    assert len({record.worker for record in records}) >= WORKER_COUNT


def test_dask_example_resubmits_loops_and_hides_qomax_from_scheduler(client, study_name):
    submitted_tasks = []

    class FailingClient(distributed.Client):
        def submit(self, function, *args, **options):
            submitted_tasks.append((function, args))
            if len(submitted_tasks) == 1:
                return super().submit(raise_killed_worker)
            return super().submit(function, *args, **options)

    def raise_killed_worker():
        raise distributed.KilledWorker("loop", SimpleNamespace(address="worker"), 3)

    study = client.create_study(study_name, ["a"], budget=5)
    with FailingClient(
        processes=False, n_workers=1, threads_per_worker=1, dashboard_address=None
    ) as dask:
        runpy.run_path(DASK_EXAMPLE)["run_on_cluster"](dask, study, lambda trial: 1)
    assert study.status().finished
    script = "import pickle, sys; sys.modules['qomax'] = None; pickle.load(sys.stdin.buffer)"
    subprocess.run(
        [sys.executable, "-c", script], input=cloudpickle.dumps(submitted_tasks), check=True
    )
